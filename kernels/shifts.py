"""Correlating the edge directions of rendered images with those of a measured one, at every shift.

An edge is the pair of diagonal differences of a 2x2 block of pixels, divided by sqrt(its square + floor).
"""

from typing import Literal

import warp as wp

from dpt.kernels.simd import simd_kernel, simd_options

Images = wp.array[wp.float32, Literal[3]]
# A thread scores this many rows of shifts at once, and the simd kernel also this many columns.
SHIFT_ROWS, SHIFT_COLUMNS = 4, 16
Edges = wp.array[wp.vec2, Literal[3]]
Column = wp.types.vector(SHIFT_ROWS, wp.float32)


@wp.kernel(module="unique", enable_backward=False)
def normalise_edges(first: int, depths: Images, floor: float, out_edges: Edges) -> None:
    line = (first + wp.tid()) // out_edges.shape[2]
    image = line // out_edges.shape[1]
    r = line % out_edges.shape[1]
    c = (first + wp.tid()) % out_edges.shape[2]
    edge = wp.vec2(
        depths[image, r + 1, c + 1] - depths[image, r, c], depths[image, r, c + 1] - depths[image, r + 1, c]
    )
    if edge[0] != 0.0 or edge[1] != 0.0:
        edge /= wp.sqrt(wp.dot(edge, edge) + floor)
    out_edges[image, r, c] = edge


@wp.kernel(module="unique", enable_backward=False)
def shift_scores(first: int, edges: Edges, measured: Images, out_scores: Images) -> None:
    """Score (image, y, x) lays the image's edges on the `measured` ones from row y and column x.

    A thread's shifts lie one below another, so each measured edge that it loads serves all of them in turn.
    """
    line = (first + wp.tid()) // out_scores.shape[2] * SHIFT_ROWS
    image = line // out_scores.shape[1]
    y = line % out_scores.shape[1]
    x = (first + wp.tid()) % out_scores.shape[2]
    scores = Column()
    for c in range(edges.shape[2]):
        own = edges[image, :, c]
        downs = measured[0, y:, x + c]
        ups = measured[1, y:, x + c]
        down = Column()
        up = Column()
        for k in range(1, SHIFT_ROWS):
            down[k] = downs[k - 1]
            up[k] = ups[k - 1]
        for r in range(edges.shape[1]):
            down = Column(down[1], down[2], down[3], downs[r + SHIFT_ROWS - 1])
            up = Column(up[1], up[2], up[3], ups[r + SHIFT_ROWS - 1])
            edge = own[r]
            scores += edge[0] * down
            scores += edge[1] * up
    for k in range(SHIFT_ROWS):
        out_scores[image, y + k, x] = scores[k]


@simd_kernel(
    "dpt::shifts::correlate(ticket, depths, measured, floor, out_scores);",
    simd_options("shifts.h", SHIFT_ROWS=SHIFT_ROWS),
)
def simd_shift_scores(depths: Images, measured: Images, floor: float, out_scores: Images) -> None: ...
