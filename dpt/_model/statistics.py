"""Even samples, and measures of spread that outliers do not move."""

import numpy as np
from numpy.typing import NDArray

# The median of a standard normal variable's size.
_MEDIAN_SIZE = 0.6745


def spread(count: int, most: int) -> NDArray:
    """Return at most `most` indices below `count`, evenly spaced, with the first and the last."""
    return np.rint(np.linspace(0, count - 1, min(count, most))).astype(int)


def estimate_spread(values: NDArray) -> float:
    """Return the standard deviation of values about zero, from their median size."""
    return float(np.median(np.abs(values))) / _MEDIAN_SIZE if values.size else 0.0


def estimate_noise(values: NDArray, axis: int = -1) -> float:
    """Return the standard deviation of white noise, from second differences along an axis."""
    return estimate_spread(np.diff(values, 2, axis)) / np.sqrt(6)
