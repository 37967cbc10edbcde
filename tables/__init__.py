"""Frames and files, read as batches of typed columns."""
