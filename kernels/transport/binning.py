"""Stored voxels to one material's density on a coarser grid. Its work is done in kernels/simd/binning.h."""

from functools import cache

import warp as wp

from dpt.kernels.densities import VoxelMap
from dpt.kernels.simd import simd_options


@cache
def simd_bin_kernel(dtype: type) -> wp.Kernel:
    @wp.func_native(
        "return dpt::bin_jobs(ticket, stored.data, sizes, factors, dpt::VoxelMap(mapping), out.data);"
    )
    def bin_jobs(
        ticket: wp.array[wp.int64],
        stored: wp.array[dtype],
        sizes: wp.vec3i,
        factors: wp.vec3i,
        mapping: VoxelMap,
        out: wp.array[wp.float32],
    ) -> bool: ...

    @wp.kernel(module="unique", module_options=simd_options("exponential.h", "voxel_map.h", "binning.h"))
    def simd_bin_voxels(
        worker: int,
        ticket: wp.array[wp.int64],
        stored: wp.array[dtype],
        sizes: wp.vec3i,
        factors: wp.vec3i,
        mapping: VoxelMap,
        out_means: wp.array[wp.float32],
        out_status: wp.array[wp.int32],
    ) -> None:
        if not bin_jobs(ticket, stored, sizes, factors, mapping, out_means):
            out_status[0] = 1

    return simd_bin_voxels
