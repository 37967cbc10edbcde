"""Priors and the NumPyro programs. Nothing here fits anything."""
