"""Prim's algorithm on point clouds in vectors, with squared distances computed as they are needed."""

from functools import cache

import warp as wp

from dpt.kernels.h0_prim import SMALL_SIZES
from dpt.kernels.simd import simd_kernel, simd_options

# The simd kernel numbers the points of two tiles with 16 bits, and pads a tile to whole groups of vectors.
SIMD_MAX_TILE = 32768
SIMD_PADDING = 64
# The rows of a tile's scratch, besides one for each axis.
SIMD_ROWS = 5


@cache
def simd_point_prim_kernel(dtype: type) -> wp.Kernel:
    headers = ("h0_keys.h", "h0_sorting.h", "h0_point_prim.h")

    @simd_kernel(
        "dpt::point_prim_jobs(worker, ticket, staged.data, size[0], size[1], slots, tile, tiles, lists, "
        "parents, forests, counters, out_edges.data);",
        simd_options(*headers, SIMD_ROWS=SIMD_ROWS, SIMD_PADDING=SIMD_PADDING),
    )
    def simd_point_prim(
        staged: wp.array[dtype],
        size: wp.vec2i,
        slots: int,
        tile: int,
        tiles: wp.array3d[dtype],
        lists: wp.array2d[wp.vec2l],
        parents: wp.array2d[wp.int32],
        forests: wp.array3d[wp.vec2l],
        counters: wp.array2d[wp.int64],
        out_edges: wp.array[wp.int64],
    ) -> None: ...

    return simd_point_prim


@cache
def small_clouds_kernel(dtype: type) -> wp.Kernel:
    """Writes the sorted edges of small Euclidean clouds, or sets `out_declined`."""

    options = simd_options("h0_keys.h", "h0_small.h", "h0_small_clouds.h", **SMALL_SIZES)

    @simd_kernel(
        "if (!dpt::small_cloud_jobs(ticket, points.data, points.shape[0], points.shape[1], "
        "points.shape[2], scratch.data + worker * scratch.shape[1], out_edges.data)) "
        "out_declined.data[0] = 1;",
        options,
    )
    def span_small_clouds(
        points: wp.array3d[dtype],
        scratch: wp.array2d[dtype],
        out_edges: wp.array3d[wp.int32],
        out_declined: wp.array[wp.int32],
    ) -> None: ...

    return span_small_clouds
