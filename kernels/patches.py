"""The normal equations of patch correlation, from rendered depths and their pose derivatives.

dpt/_reference/registration.py defines the formula. A pixel has eight channels: rendered depth, measured
depth and six derivatives. Everything about a patch follows from the covariance of the channels' edges.
"""

from typing import Literal

import warp as wp

from dpt.kernels import patch_constants
from dpt.kernels.patch_constants import (
    BLOCK,
    CORRELATION,
    CURVATURE_START,
    GRADIENT_START,
    MIN_STIFFNESS,
    SCORE,
    SUPPORT,
)
from dpt.kernels.simd import simd_options

wp.set_module_options({"enable_backward": False})

_CONSTANTS = {name: value for name, value in vars(patch_constants).items() if isinstance(value, int | float)}

Images = wp.array[wp.float32, Literal[3]]
Channels = wp.types.vector(8, wp.float32)
Products = wp.types.matrix((8, 8), wp.float32)


@wp.func
def channels(
    depths: Images, jacobian: wp.array[wp.float64], targets: wp.array[wp.float32], pixel: int
) -> Channels:
    values = Channels()
    line = pixel // depths.shape[2]
    values[0] = depths[line // depths.shape[1], line % depths.shape[1], pixel % depths.shape[2]]
    values[1] = targets[pixel]
    for axis in range(6):
        values[2 + axis] = wp.float32(jacobian[6 * pixel + axis])
    return values


@wp.kernel(module="unique", enable_backward=False)
def patch_terms(
    first: int,
    depths: Images,
    jacobian: wp.array[wp.float64],
    targets: wp.array[wp.float32],
    weights: wp.array[wp.float32],
    floors: wp.vec2,
    cell: int,
    sharpness: float,
    out_terms: wp.array3d[wp.float64],
) -> None:
    """One thread per patch. `out_terms` is (blocks, SUMS, BLOCK * BLOCK)."""
    block = (first + wp.tid()) // (BLOCK * BLOCK)
    slot = (first + wp.tid()) % (BLOCK * BLOCK)
    shape = wp.vec2i(depths.shape[1], depths.shape[2])
    columns = shape[1]
    patches = wp.vec2i((shape[0] - 1) // cell - 1, (columns - 1) // cell - 1)
    blocks = wp.vec2i((patches[0] - 1) // BLOCK + 1, (patches[1] - 1) // BLOCK + 1)
    image = block // (blocks[0] * blocks[1])
    y = block // blocks[1] % blocks[0] * BLOCK + slot // BLOCK
    x = block % blocks[1] * BLOCK + slot % BLOCK

    products = Products()
    mean_down = Channels()
    mean_up = Channels()
    weight = float(0.0)
    if y < patches[0] and x < patches[1]:
        for r in range(y * cell, (y + 2) * cell):
            for c in range(x * cell, (x + 2) * cell):
                top = (image * shape[0] + r) * columns + c
                low = top + columns
                w = wp.min(wp.min(weights[top], weights[top + 1]), wp.min(weights[low], weights[low + 1]))
                down = channels(depths, jacobian, targets, low + 1) - channels(depths, jacobian, targets, top)
                up = channels(depths, jacobian, targets, top + 1) - channels(depths, jacobian, targets, low)
                products += wp.outer(w * down, down) + wp.outer(w * up, up)
                mean_down += w * down
                mean_up += w * up
                weight += w
    inverse = 1.0 / wp.max(weight, 1e-30)
    mean_down *= inverse
    mean_up *= inverse
    covariance = products * inverse - wp.outer(mean_down, mean_down) - wp.outer(mean_up, mean_up)

    # region book:registration-patch
    moving = wp.max(covariance[0, 0], 0.0)
    fixed = wp.max(covariance[1, 1], 0.0)
    per_moving = 1.0 / (moving + floors[0])
    scale = wp.sqrt(per_moving / (fixed + floors[1]))
    most = wp.sqrt(moving * fixed) * scale
    correlation = wp.clamp(covariance[0, 1] * scale, -most, most)
    share = weight / float(4 * cell * cell)
    slack = 1.0 / (1.0 - sharpness * correlation)
    # The slope of the score: a patch that matches pulls harder than one that an instrument crosses.
    pull = share * slack * slack
    stiffness = pull * per_moving * wp.max(correlation, MIN_STIFFNESS * most)
    out_terms[block, SCORE, slot] = wp.float64(share * correlation * slack)
    out_terms[block, CORRELATION, slot] = wp.float64(share * correlation)
    out_terms[block, SUPPORT, slot] = wp.float64(share * most)
    for i in range(6):
        along = covariance[0, 2 + i] * per_moving
        slope = scale * (covariance[1, 2 + i] - covariance[0, 1] * along)
        out_terms[block, GRADIENT_START + i, slot] = wp.float64(pull * slope)
        for j in range(6):
            bend = covariance[2 + i, 2 + j] - along * covariance[0, 2 + j]
            out_terms[block, CURVATURE_START + 6 * i + j, slot] = wp.float64(stiffness * bend)
    # endregion book:registration-patch


@wp.func_native(
    """
    dpt::patches::sum_blocks(
        ticket,
        {depths.data, jacobian.data, targets.data, weights.data, floors.c,
         depths.shape[0], depths.shape[1], depths.shape[2], cell, sharpness},
        sums.data);
    """
)
def _sum_blocks(
    ticket: wp.array[wp.int64],
    depths: Images,
    jacobian: wp.array[wp.float64],
    targets: wp.array[wp.float32],
    weights: wp.array[wp.float32],
    floors: wp.vec2,
    cell: int,
    sharpness: float,
    sums: wp.array[wp.float64],
) -> None: ...


@wp.kernel(module="unique", module_options=simd_options("patches.h", **_CONSTANTS))
def simd_patch_sums(
    worker: int,
    ticket: wp.array[wp.int64],
    depths: Images,
    jacobian: wp.array[wp.float64],
    targets: wp.array[wp.float32],
    weights: wp.array[wp.float32],
    floors: wp.vec2,
    cell: int,
    sharpness: float,
    out_sums: wp.array[wp.float64],
) -> None:
    _sum_blocks(ticket, depths, jacobian, targets, weights, floors, cell, sharpness, out_sums)
