"""The normal equations of patch correlation, from rendered depths and their pose derivatives.

dpt/_reference/registration.py defines the formula. A pixel has eight channels: rendered depth, measured
depth and six derivatives. Everything about a patch follows from the covariance of the channels' edges.
"""

from typing import Literal

import warp as wp

from dpt.kernels.patch_constants import (
    BLOCK,
    CORRELATION,
    CURVATURE_START,
    GRADIENT_START,
    MIN_CORRELATION,
    SCORE,
    SUPPORT,
)

wp.set_module_options({"enable_backward": False})

Images = wp.array[wp.float32, Literal[3]]
Channels = wp.types.vector(8, wp.float32)
Products = wp.types.matrix((8, 8), wp.float32)
# A cell's moments are weighted sums over its edges: a triangle of the channels' products, the two diagonal
# differences of each channel, and the weight.
_DOWN, _UP, _WEIGHT, MOMENTS = 36, 44, 52, 53
CellMoments = wp.array[wp.float32, Literal[4]]


@wp.func
def _channels(
    depth: float, jacobian: wp.array[wp.float64], targets: wp.array[wp.float32], pixel: int
) -> Channels:
    values = Channels()
    values[0] = depth
    values[1] = targets[pixel]
    for axis in range(6):
        values[2 + axis] = wp.float32(jacobian[6 * pixel + axis])
    return values


@wp.kernel(module="unique", enable_backward=False)
def cell_moments(
    first: int,
    depths: Images,
    jacobian: wp.array[wp.float64],
    targets: wp.array[wp.float32],
    weights: wp.array[wp.float32],
    cell: int,
    out_moments: CellMoments,
) -> None:
    """One thread per cell, which four patches share. `out_moments` is (V, down, across, MOMENTS)."""
    line = (first + wp.tid()) // out_moments.shape[2]
    image = line // out_moments.shape[1]
    y = line % out_moments.shape[1]
    x = (first + wp.tid()) % out_moments.shape[2]
    products = Products()
    sum_down = Channels()
    sum_up = Channels()
    weight = float(0.0)
    for r in range(y * cell, (y + 1) * cell):
        top = (image * depths.shape[1] + r) * depths.shape[2]
        low = top + depths.shape[2]
        # The right-hand pixels of one edge are the left-hand ones of the next.
        top_left = _channels(depths[image, r, x * cell], jacobian, targets, top + x * cell)
        low_left = _channels(depths[image, r + 1, x * cell], jacobian, targets, low + x * cell)
        left_weight = wp.min(weights[top + x * cell], weights[low + x * cell])
        for c in range(x * cell + 1, (x + 1) * cell + 1):
            top_right = _channels(depths[image, r, c], jacobian, targets, top + c)
            low_right = _channels(depths[image, r + 1, c], jacobian, targets, low + c)
            right_weight = wp.min(weights[top + c], weights[low + c])
            w = wp.min(left_weight, right_weight)
            down = low_right - top_left
            up = top_right - low_left
            products += wp.outer(w * down, down)
            products += wp.outer(w * up, up)
            sum_down += w * down
            sum_up += w * up
            weight += w
            top_left = top_right
            low_left = low_right
            left_weight = right_weight
    out = out_moments[image, y, x]
    for i in range(8):
        for j in range(wp.static(i + 1)):
            out[wp.static(i * (i + 1) // 2 + j)] = products[i, j]
        out[_DOWN + i] = sum_down[i]
        out[_UP + i] = sum_up[i]
    out[_WEIGHT] = weight


@wp.kernel(module="unique", enable_backward=False)
def patch_terms(
    first: int,
    moments: CellMoments,
    floors: wp.vec2,
    cell: int,
    sharpness: float,
    out_terms: wp.array3d[wp.float64],
) -> None:
    """One thread per patch. `out_terms` is (blocks, SUMS, BLOCK * BLOCK)."""
    block = (first + wp.tid()) // (BLOCK * BLOCK)
    slot = (first + wp.tid()) % (BLOCK * BLOCK)
    patches = wp.vec2i(moments.shape[1] - 1, moments.shape[2] - 1)
    blocks = wp.vec2i((patches[0] - 1) // BLOCK + 1, (patches[1] - 1) // BLOCK + 1)
    image = block // (blocks[0] * blocks[1])
    y = block // blocks[1] % blocks[0] * BLOCK + slot // BLOCK
    x = block % blocks[1] * BLOCK + slot % BLOCK

    products = Products()
    mean_down = Channels()
    mean_up = Channels()
    weight = float(0.0)
    for corner in range(wp.where(y < patches[0] and x < patches[1], 4, 0)):
        own = moments[image, y + corner // 2, x + corner % 2]
        for i in range(8):
            for j in range(8):
                products[i, j] += own[wp.static(max(i, j) * (max(i, j) + 1) // 2 + min(i, j))]
            mean_down[i] += own[_DOWN + i]
            mean_up[i] += own[_UP + i]
        weight += own[_WEIGHT]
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
    boost = 1.0 / (1.0 - sharpness * correlation)
    # The derivative of the score: a patch that matches counts for more than one that an instrument crosses.
    influence = share * boost * boost
    factor = influence * per_moving * wp.max(correlation, MIN_CORRELATION * most)
    out_terms[block, SCORE, slot] = wp.float64(share * correlation * boost)
    out_terms[block, CORRELATION, slot] = wp.float64(share * correlation)
    out_terms[block, SUPPORT, slot] = wp.float64(share * most)
    for i in range(6):
        along = covariance[0, 2 + i] * per_moving
        gradient = scale * (covariance[1, 2 + i] - covariance[0, 1] * along)
        out_terms[block, GRADIENT_START + i, slot] = wp.float64(influence * gradient)
        for j in range(6):
            curvature = covariance[2 + i, 2 + j] - along * covariance[0, 2 + j]
            out_terms[block, CURVATURE_START + 6 * i + j, slot] = wp.float64(factor * curvature)
    # endregion book:registration-patch
