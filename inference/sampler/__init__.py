"""NUTS, run on the NumPyro programs."""
