"""The simd form of patches.py. It has its own module because importing those kernels generates their code."""

import warp as wp

from dpt.kernels import patch_constants
from dpt.kernels.shifts import Images
from dpt.kernels.simd import simd_kernel, simd_options

_CONSTANTS = {name: value for name, value in vars(patch_constants).items() if isinstance(value, int | float)}


@simd_kernel(
    """
    dpt::patches::sum_blocks(
        ticket,
        {depths.data, jacobian.data, targets.data, weights.data, floors.c,
         depths.shape[0], depths.shape[1], depths.shape[2], cell, sharpness},
        out_sums.data);
    """,
    simd_options("patches.h", **_CONSTANTS),
)
def simd_patch_sums(
    depths: Images,
    jacobian: wp.array[wp.float64],
    targets: wp.array[wp.float32],
    weights: wp.array[wp.float32],
    floors: wp.vec2,
    cell: int,
    sharpness: float,
    out_sums: wp.array[wp.float64],
) -> None: ...
