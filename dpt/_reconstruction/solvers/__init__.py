"""The iterative methods."""
