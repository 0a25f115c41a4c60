"""Stored voxels, such as CT numbers, to attenuation or to the density of one material."""

from functools import cache

import warp as wp

from dpt.kernels.simd import simd_kernel, simd_options


@wp.struct
class VoxelMap:
    """A piecewise linear function of a stored value v.

    ramp = max((v + offset) * scale, least)
    tent = max(min(ramp, tent_fall * (tent_end - ramp)), 0)
    result = of_tent * tent + of_rest * (ramp - tent)
    """

    offset: float
    scale: float
    least: float
    tent_end: float
    tent_fall: float
    of_tent: float
    of_rest: float


@cache
def convert_kernel(dtype: type) -> wp.Kernel:
    @wp.kernel(module="unique", enable_backward=False)
    def convert_voxels(
        first: int,
        stored: wp.array[dtype],
        mapping: VoxelMap,
        out_values: wp.array[wp.float32],
        out_status: wp.array[wp.int32],
    ) -> None:
        voxel = first + wp.tid()
        value = wp.float32(stored[voxel])
        if not wp.isfinite(value):
            out_status[0] = 1
        ramp = wp.max((value + mapping.offset) * mapping.scale, mapping.least)
        tent = wp.max(wp.min(ramp, mapping.tent_fall * (mapping.tent_end - ramp)), 0.0)
        out_values[voxel] = mapping.of_tent * tent + mapping.of_rest * (ramp - tent)

    return convert_voxels


@cache
def simd_bin_kernel(dtype: type) -> wp.Kernel:
    """Writes the means of blocks of converted voxels. Its work is done in kernels/simd/binning.h."""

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
