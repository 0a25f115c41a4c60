"""The specification of every formula, in NumPy and FP64, written to be read."""
