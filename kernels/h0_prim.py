"""Prim's algorithm on a batch: a block for each distance matrix or cloud, or a CPU thread for two matrices.

An edge is a key, its value as an integer, and a code that orders it by (i, j).
"""

from functools import cache

import warp as wp

from dpt.kernels.h0_keys import total_key
from dpt.kernels.simd import simd_kernel, simd_options

# The simd kernel packs (i, j) into 32 bits, and pads its rows of scratch to whole groups of vectors.
SIMD_MAX_POINTS = 65535
SIMD_PADDING = 64
SIMD_ROWS = 8
# A thread grows this many trees in turn if they have at most this many points, one for each bit of a word.
SMALL_TREES, SMALL_POINTS = 4, 64
SMALL_SIZES = {"SMALL_TREES": SMALL_TREES, "SMALL_POINTS": SMALL_POINTS}
_HEADERS = ("h0_keys.h", "h0_sorting.h", "h0_symmetry.h", "h0_small.h", "h0_prim.h")

LAST = wp.constant(wp.int64(0x7FFFFFFFFFFFFFFF))
IN_TREE = -1


@wp.func
def earlier_edge(one: wp.vec2l, other: wp.vec2l) -> wp.vec2l:
    return wp.where(one[0] < other[0] or (one[0] == other[0] and one[1] < other[1]), one, other)


@wp.func
def edge_code(inside: int, outside: int) -> wp.int64:
    """The lowest bit says whether j is the end outside the tree."""
    low = wp.int64(wp.max(inside, outside)) * wp.int64(2) + wp.int64(wp.where(inside < outside, 1, 0))
    return (wp.int64(wp.min(inside, outside)) << wp.int64(32)) | low


@wp.func
def edge_ends(code: wp.int64) -> wp.vec2i:
    return wp.vec2i(int(code >> wp.int64(32)), int((code >> wp.int64(1)) & wp.int64(0x7FFFFFFF)))


def prim_lanes(points: int) -> int:
    """There are few sizes of block, because each is compiled apart. Lanes stride, so any size is right."""
    return 64 if points <= 128 else 256


@cache
def prim_kernel(dtype: type, of_clouds: bool = False) -> wp.Kernel:
    """`rows` holds `height` rows for each item: a distance matrix, or a cloud with a row for each axis."""

    @wp.func
    def length(rows: wp.array2d[dtype], top: int, height: int, one: int, other: int) -> dtype:
        if wp.static(not of_clouds):
            return rows[top + one, other]
        squares = dtype(0)
        for row in range(top, top + height):
            gap = rows[row, other] - rows[row, one]
            squares += gap * gap
        return squares

    # region book:h0-prim
    @wp.kernel(module="unique", enable_backward=False)
    def tiled_prim(
        rows: wp.array2d[dtype],
        height: int,
        keys: wp.array2d[wp.int64],
        nearest: wp.array2d[wp.int32],
        out_keys: wp.array2d[wp.int64],
        out_codes: wp.array2d[wp.int64],
        out_status: wp.array[wp.int32],
    ) -> None:
        item, lane = wp.tid()
        points = rows.shape[1]
        # A lane touches only its own points' state, so the reduction is the one barrier needed.
        for point in range(lane, points, wp.block_dim()):
            keys[item, point] = LAST
            nearest[item, point] = 0
        joined = int(0)
        for edge in range(points - 1):
            offer = wp.vec2l(LAST, LAST)
            for point in range(lane, points, wp.block_dim()):
                inside = nearest[item, point]
                if point == joined:
                    nearest[item, point] = IN_TREE
                elif inside != IN_TREE:
                    value = length(rows, item * height, height, joined, point)
                    if wp.isnan(value):
                        out_status[0] = 1
                    key = total_key(value)
                    held = keys[item, point]
                    if key < held or (key == held and joined < inside):
                        held = key
                        inside = joined
                        keys[item, point] = held
                        nearest[item, point] = inside
                    offer = earlier_edge(offer, wp.vec2l(held, edge_code(inside, point)))
            winner = wp.tile_reduce(earlier_edge, wp.tile(offer, preserve_type=True))
            shortest = wp.tile_extract(winner, 0)
            ends = edge_ends(shortest[1])
            joined = ends[int(shortest[1] & wp.int64(1))]
            if lane == 0:
                out_keys[item, edge] = total_key(length(rows, item * height, height, ends[0], ends[1]))
                out_codes[item, edge] = shortest[1]

    # endregion book:h0-prim
    return tiled_prim


@wp.kernel(module="unique", enable_backward=False)
def sort_edges(
    first: int, keys: wp.array2d[wp.int64], codes: wp.array2d[wp.int64], out_edges: wp.array3d[wp.int32]
) -> None:
    """Each edge counts those before it. That is no more work than Prim's, and needs no barrier."""
    edges = keys.shape[1]
    item, own = (first + wp.tid()) // edges, (first + wp.tid()) % edges
    key, code = keys[item, own], codes[item, own]
    place = int(0)
    for edge in range(edges):
        other = keys[item, edge]
        place += wp.where(other < key or (other == key and codes[item, edge] < code), 1, 0)
    ends = edge_ends(code)
    out_edges[item, place, 0] = ends[0]
    out_edges[item, place, 1] = ends[1]


@cache
def simd_prim_kernel(dtype: type) -> wp.Kernel:
    @simd_kernel(
        "if (!dpt::prim_jobs(worker, ticket, distances, together, scratch, out_edges.data, "
        "out_asymmetries.data)) out_status.data[0] = 1;",
        simd_options(*_HEADERS, SIMD_ROWS=SIMD_ROWS, SIMD_PADDING=SIMD_PADDING, **SMALL_SIZES),
    )
    def simd_prim(
        distances: wp.array3d[dtype],
        together: int,
        scratch: wp.array3d[dtype],
        out_edges: wp.array3d[wp.int32],
        out_asymmetries: wp.array[dtype],
        out_status: wp.array[wp.int32],
    ) -> None: ...

    return simd_prim
