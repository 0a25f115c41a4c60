"""Correlating the edge directions of rendered images with those of a measured one, at every shift.

An edge is the pair of diagonal differences of a 2x2 block of pixels, divided by sqrt(its square + floor).
"""

from typing import Literal

import warp as wp

from dpt.kernels.simd import simd_options

Images = wp.array[wp.float32, Literal[3]]
# The simd kernel works on this many rows and columns of shifts at once.
SHIFT_ROWS, SHIFT_COLUMNS = 4, 16


@wp.kernel(module="unique", enable_backward=False)
def shift_scores(
    first: int,
    depths: Images,
    measured: Images,
    floor: float,
    out_scores: Images,
) -> None:
    """Score (image, y, x) lays the image's edges on the `measured` ones, from row y and column x."""
    index = first + wp.tid()
    line = index // out_scores.shape[2]
    image = line // out_scores.shape[1]
    y = line - image * out_scores.shape[1]
    x = index - line * out_scores.shape[2]
    score = float(0.0)
    for r in range(depths.shape[1] - 1):
        for c in range(depths.shape[2] - 1):
            down = depths[image, r + 1, c + 1] - depths[image, r, c]
            up = depths[image, r, c + 1] - depths[image, r + 1, c]
            if down != 0.0 or up != 0.0:
                along = down * measured[0, y + r, x + c] + up * measured[1, y + r, x + c]
                score += along / wp.sqrt(down * down + up * up + floor)
    out_scores[image, y, x] = score


@wp.func_native("dpt::shifts::correlate(ticket, depths, measured, floor, scores);")
def _correlate(
    ticket: wp.array[wp.int64],
    depths: Images,
    measured: Images,
    floor: float,
    scores: Images,
) -> None: ...


@wp.kernel(module="unique", module_options=simd_options("shifts.h", SHIFT_ROWS=SHIFT_ROWS))
def simd_shift_scores(
    worker: int,
    ticket: wp.array[wp.int64],
    depths: Images,
    measured: Images,
    floor: float,
    out_scores: Images,
) -> None:
    _correlate(ticket, depths, measured, floor, out_scores)
