"""CT numbers to the density of one basis material. Volumes are NumPy arrays, so this runs on the CPU."""

from functools import cache

import warp as wp

from dpt.kernels.simd import simd_options

VOXELS_PER_JOB = 1 << 19


@cache
def simd_density_kernel(dtype: type) -> wp.Kernel:
    @wp.func_native(
        f"return dpt::density_jobs(ticket, hu, all_bone, fade, of_water, of_rest, out, {VOXELS_PER_JOB});"
    )
    def density_jobs(
        ticket: wp.array[wp.int64],
        hu: wp.array[dtype],
        all_bone: float,
        fade: float,
        of_water: float,
        of_rest: float,
        out: wp.array[wp.float32],
    ) -> bool: ...

    @wp.kernel(module="unique", module_options=simd_options("exponential.h", "densities.h"))
    def simd_basis_density(
        worker: int,
        ticket: wp.array[wp.int64],
        hu: wp.array[dtype],
        all_bone: float,
        fade: float,
        of_water: float,
        of_rest: float,
        out_density: wp.array[wp.float32],
        out_status: wp.array[wp.int32],
    ) -> None:
        if not density_jobs(ticket, hu, all_bone, fade, of_water, of_rest, out_density):
            out_status[0] = 1

    return simd_basis_density
