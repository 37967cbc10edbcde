"""Questions put to a posterior: predictions, summaries, checks and scores."""
