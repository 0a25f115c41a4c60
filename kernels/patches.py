"""The normal equations of patch correlation, from rendered depths and their pose derivatives.

dpt/_reference/registration.py defines the formula. A pixel has eight channels: rendered depth, measured
depth and six derivatives. Everything about a patch follows from the covariance of the channels' edges.
"""

import warp as wp

from dpt.kernels.simd import simd_options

wp.set_module_options({"enable_backward": False})

# Patches along the side of a block, and the widest cell. A patch is 2x2 cells.
BLOCK, MOST_CELL = 8, 4
# A block's numbers: score, correlation, support, the gradient (6) and the curvature (6x6).
SUMS = 45
# A patch that does not match yet still resists a step, as if its correlation were this share of the most.
LEAST_STIFFNESS = 0.3

Channels = wp.types.vector(8, wp.float32)
Products = wp.types.matrix((8, 8), wp.float32)


@wp.func
def channels(
    depths: wp.array[wp.float32], jacobian: wp.array[wp.float64], targets: wp.array[wp.float32], pixel: int
) -> Channels:
    values = Channels()
    values[0] = depths[pixel]
    values[1] = targets[pixel]
    for axis in range(6):
        values[2 + axis] = wp.float32(jacobian[6 * pixel + axis])
    return values


@wp.kernel(module="unique", enable_backward=False)
def patch_terms(
    first: int,
    depths: wp.array[wp.float32],
    jacobian: wp.array[wp.float64],
    targets: wp.array[wp.float32],
    weights: wp.array[wp.float32],
    shape: wp.vec2i,
    floors: wp.vec2,
    cell: int,
    sharpness: float,
    out_terms: wp.array3d[wp.float64],
) -> None:
    """A thread a patch. `out_terms` is (blocks, SUMS, BLOCK * BLOCK)."""
    block = (first + wp.tid()) // (BLOCK * BLOCK)
    slot = (first + wp.tid()) % (BLOCK * BLOCK)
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
    stiffness = pull * per_moving * wp.max(correlation, LEAST_STIFFNESS * most)
    out_terms[block, 0, slot] = wp.float64(share * correlation * slack)
    out_terms[block, 1, slot] = wp.float64(share * correlation)
    out_terms[block, 2, slot] = wp.float64(share * most)
    for i in range(6):
        along = covariance[0, 2 + i] * per_moving
        slope = scale * (covariance[1, 2 + i] - covariance[0, 1] * along)
        out_terms[block, 3 + i, slot] = wp.float64(pull * slope)
        for j in range(6):
            bend = covariance[2 + i, 2 + j] - along * covariance[0, 2 + j]
            out_terms[block, 9 + 6 * i + j, slot] = wp.float64(stiffness * bend)
    # endregion book:registration-patch


@wp.func_native(
    """
    const int count = depths.shape[0] / (shape[0] * shape[1]);
    return dpt::patches::sum_blocks(
        ticket,
        {depths.data, jacobian.data, targets.data, weights.data, floors.c,
         count, shape[0], shape[1], cell, sharpness},
        sums.data);
    """
)
def _sum_blocks(
    ticket: wp.array[wp.int64],
    depths: wp.array[wp.float32],
    jacobian: wp.array[wp.float64],
    targets: wp.array[wp.float32],
    weights: wp.array[wp.float32],
    shape: wp.vec2i,
    floors: wp.vec2,
    cell: int,
    sharpness: float,
    sums: wp.array[wp.float64],
) -> bool: ...


@wp.kernel(module="unique", module_options=simd_options("patches.h"))
def simd_patch_sums(
    worker: int,
    ticket: wp.array[wp.int64],
    depths: wp.array[wp.float32],
    jacobian: wp.array[wp.float64],
    targets: wp.array[wp.float32],
    weights: wp.array[wp.float32],
    shape: wp.vec2i,
    floors: wp.vec2,
    cell: int,
    sharpness: float,
    out_sums: wp.array[wp.float64],
    out_status: wp.array[wp.int32],
) -> None:
    if not _sum_blocks(ticket, depths, jacobian, targets, weights, shape, floors, cell, sharpness, out_sums):
        out_status[0] = 1
