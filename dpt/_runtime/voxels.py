"""Volumes as they are stored, and the functions that turn them into fields."""

from __future__ import annotations

import math
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from dpt.kernels.densities import VoxelMap


@lru_cache(maxsize=64)
def make_voxel_map(offset: float = 0, scale: float = 1, least: float = -math.inf, **tent: float) -> VoxelMap:
    """Return a `VoxelMap`, which must not be changed. `tent` gives its other fields."""
    mapping = VoxelMap()
    for name, value in {"offset": offset, "scale": scale, "least": least, "of_rest": 1.0, **tent}.items():
        setattr(mapping, name, value)
    return mapping


def as_stored(values: NDArray) -> NDArray:
    """Return contiguous int16 or FP32, the two types that kernels read. It copies only if it must."""
    dtype = np.int16 if np.can_cast(values.dtype, np.int16) else np.float32
    # A value beyond FP32 becomes infinite, and the check of the values then names it.
    with np.errstate(over="ignore"):
        return np.require(values, dtype, ("C", "A"))
