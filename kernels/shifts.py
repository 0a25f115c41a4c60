"""Correlating the edge directions of rendered images with those of a measured one, at every shift.

An edge is the pair of diagonal differences of a 2x2 block of pixels, divided by sqrt(its square + floor).
"""

import warp as wp

from dpt.kernels.simd import simd_options

# The simd kernel works on this many rows and columns of shifts at once.
ROW_MULTIPLE, COLUMN_MULTIPLE = 4, 16


@wp.kernel(module="unique", enable_backward=False)
def shift_scores(
    first: int,
    shape: wp.vec2i,
    shifts: wp.vec2i,
    depths: wp.array3d[wp.float32],
    field: wp.array3d[wp.float32],
    floor: float,
    out_scores: wp.array3d[wp.float32],
) -> None:
    """Score (image, y, x) lays the image's edges on the measured ones, `field`, from row y and column x."""
    index = first + wp.tid()
    line = index // shifts[1]
    image = line // shifts[0]
    y = line - image * shifts[0]
    x = index - line * shifts[1]
    score = float(0.0)
    for r in range(shape[0] - 1):
        for c in range(shape[1] - 1):
            down = depths[image, r + 1, c + 1] - depths[image, r, c]
            up = depths[image, r, c + 1] - depths[image, r + 1, c]
            if down != 0.0 or up != 0.0:
                along = down * field[0, y + r, x + c] + up * field[1, y + r, x + c]
                score += along / wp.sqrt(down * down + up * up + floor)
    out_scores[image, y, x] = score


@wp.func_native("dpt::shifts::correlate(ticket, depths, field, floor, scores);")
def _correlate(
    ticket: wp.array[wp.int64],
    depths: wp.array3d[wp.float32],
    field: wp.array3d[wp.float32],
    floor: float,
    scores: wp.array3d[wp.float32],
) -> None: ...


@wp.kernel(module="unique", module_options=simd_options("shifts.h"))
def simd_shift_scores(
    worker: int,
    ticket: wp.array[wp.int64],
    depths: wp.array3d[wp.float32],
    field: wp.array3d[wp.float32],
    floor: float,
    out_scores: wp.array3d[wp.float32],
) -> None:
    _correlate(ticket, depths, field, floor, out_scores)
