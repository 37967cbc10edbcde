"""From tables and formulas to columns and their sums. Nothing here imports JAX."""
