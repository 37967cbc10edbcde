"""The exact posterior, in NumPy. It knows nothing of the NumPyro programs."""
