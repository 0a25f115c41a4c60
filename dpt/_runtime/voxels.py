"""Volumes as they are stored, and their conversion to FP32 fields on each back end."""

from __future__ import annotations

import math
from functools import lru_cache

import numpy as np
import warp as wp
from numpy.typing import NDArray

from dpt._arguments import ceil_div
from dpt._runtime.buffers import to_device
from dpt._runtime.launcher import Launcher
from dpt.backends import Backend
from dpt.kernels.densities import VOXELS_PER_JOB, VoxelMap, convert_kernel, simd_convert_kernel


@lru_cache(maxsize=64)
def make_voxel_map(
    offset: float = 0.0,
    scale: float = 1.0,
    least: float = -math.inf,
    *,
    tent_end: float = 0.0,
    tent_fall: float = 0.0,
    of_tent: float = 0.0,
    of_rest: float = 1.0,
) -> VoxelMap:
    """Return a `VoxelMap`, which must not be changed. The default is the identity."""
    mapping = VoxelMap()
    mapping.offset, mapping.scale, mapping.least = offset, scale, least
    mapping.tent_end, mapping.tent_fall = tent_end, tent_fall
    mapping.of_tent, mapping.of_rest = of_tent, of_rest
    return mapping


def as_stored(values: NDArray) -> NDArray:
    """Return contiguous int16 or FP32, the two types that kernels read. It copies only if it must."""
    dtype = np.int16 if np.can_cast(values.dtype, np.int16) else np.float32
    # A value beyond FP32 becomes infinite, and the check of the values then names it.
    with np.errstate(over="ignore"):
        return np.require(values, dtype, ("C", "A"))


class StoredVolume:
    """A volume on a device, as it is stored. On the CPU it shares the caller's memory, so it lasts one job.

    Attributes:
        array: Flat int16 or FP32.
    """

    def __init__(self, values: NDArray, device: wp.Device, backend: Backend) -> None:
        self.array = to_device(as_stored(values), device)
        self._backend = backend

    def convert(self, mapping: VoxelMap, out: wp.array, run: Launcher) -> bool:
        """Write the mapped values to flat FP32. Returns whether all the stored ones are finite."""
        stored, status = self.array, run.zeros(1, wp.int32)
        if self._backend is Backend.SIMD:
            jobs = ceil_div(stored.size, VOXELS_PER_JOB)
            run.workers(simd_convert_kernel(stored.dtype), jobs, stored, mapping, out, status)
        else:
            run.each(convert_kernel(stored.dtype), stored.size, stored, mapping, out, status)
        return self.array.dtype is wp.int16 or not run.download(status)[0]
