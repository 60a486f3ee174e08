"""NumPy and SciPy: the baseline without a framework."""
