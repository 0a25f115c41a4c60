"""Stored voxels to one material's density on a coarser grid. Its work is done in kernels/simd/binning.h."""

from functools import cache

import warp as wp

from dpt.kernels.densities import VoxelMap
from dpt.kernels.simd import simd_kernel, simd_options


@cache
def simd_bin_kernel(dtype: type) -> wp.Kernel:
    @simd_kernel(
        "if (!dpt::bin_jobs(ticket, stored.data, sizes, factors, dpt::VoxelMap(mapping), "
        "out_means.data)) out_status.data[0] = 1;",
        simd_options("exponential.h", "voxel_map.h", "binning.h"),
    )
    def simd_bin_voxels(
        stored: wp.array[dtype],
        sizes: wp.vec3i,
        factors: wp.vec3i,
        mapping: VoxelMap,
        out_means: wp.array[wp.float32],
        out_status: wp.array[wp.int32],
    ) -> None: ...

    return simd_bin_voxels
