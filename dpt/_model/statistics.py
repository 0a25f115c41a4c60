"""Measures of spread that outliers do not move."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

# The median of a standard normal variable's size.
_MEDIAN_SIZE = 0.6745


def estimate_spread(values: NDArray | Sequence[float]) -> float:
    """Return the standard deviation of values about zero, from their median size."""
    return float(np.median(np.abs(values))) / _MEDIAN_SIZE if np.size(values) else 0.0


def estimate_noise(values: NDArray, axis: int = -1) -> float:
    """Return the standard deviation of white noise, from second differences along an axis."""
    return estimate_spread(np.diff(values, 2, axis)) / np.sqrt(6)
