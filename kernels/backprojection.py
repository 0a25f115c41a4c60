"""The voxel-driven back projector of FDK, and its transpose. Images are stored column by column."""

from functools import cache

import warp as wp

from dpt.kernels.indexing import read_square
from dpt.kernels.simd import simd_kernel, simd_options

# Voxels that one thread sums. They share each view's matrix, and their loads are in flight together.
THREAD_RUN = 8
BLOCK_THREADS = 128
_Run = wp.types.vector(THREAD_RUN, wp.float32)


@wp.struct
class Layout:
    """The part of the images and of the grid that a call works on.

    The vectors, and the columns of the matrices, are in the order (along a line, wide, deep).
    """

    columns: int
    rows: int
    first_row: int
    sizes: wp.vec3i
    strides: wp.vec3i
    first_voxel: wp.vec3i
    # Only the simd kernel, which may see the images transposed, takes part of the columns.
    first_column: int
    # It leaves out the lines that this takes from (wide, deep, 1) to outside the unit circle.
    field: wp.types.matrix((2, 3), wp.float32)
    # A view's weights are (depths, columns, rows). These count the first two, and give their nodes per unit.
    nodes: wp.vec2i
    node_scales: wp.vec2
    nearest: float


@wp.func
def _weigh(
    weights: wp.array[wp.float32], view: int, layout: Layout, depth: float, column: float, row: int
) -> float:
    """Return the weight of a ray at one row."""
    depths, columns, rows = layout.nodes[0], layout.nodes[1], layout.rows
    d = wp.clamp((depth - layout.nearest) * layout.node_scales[0], 0.0, float(depths - 1))
    c = column * layout.node_scales[1]
    near, left = int(d), wp.min(int(c), columns - 2)
    first = ((view * depths + near) * columns + left) * rows + row - layout.first_row
    square = read_square(weights, first, wp.min(depths - 1 - near, 1) * columns * rows, rows)
    far, right = d - float(near), c - float(left)
    return wp.lerp(wp.lerp(square[0], square[1], right), wp.lerp(square[2], square[3], right), far)


@cache
def _sampler(weighted: bool) -> wp.Function:
    @wp.func
    def sample(
        images: wp.array[wp.float32], weights: wp.array[wp.float32], view: int, layout: Layout, point: wp.vec3
    ) -> float:
        inverse = wp.where(point[2] > 0.0, 1.0 / point[2], 0.0)
        last_row = layout.first_row + layout.rows - 1
        column = wp.clamp(point[0] * inverse, 0.0, float(layout.columns - 1))
        row = wp.clamp(point[1] * inverse, float(layout.first_row), float(last_row))
        c = wp.clamp(int(column), 0, layout.columns - 2)
        r = wp.clamp(int(row), layout.first_row, last_row - 1)
        image = view * layout.columns * layout.rows - layout.first_row
        square, right = read_square(images, image + c * layout.rows + r, layout.rows, 1), column - float(c)
        above, below = wp.lerp(square[0], square[2], right), wp.lerp(square[1], square[3], right)
        if wp.static(weighted):
            above *= _weigh(weights, view, layout, point[2], column, r)
            below *= _weigh(weights, view, layout, point[2], column, r + 1)
        return inverse * inverse * wp.lerp(above, below, row - float(r))

    return sample


@wp.func_native(
    f"""
#ifdef __CUDA_ARCH__
    if (stride == 1) {{
        // The lanes of a warp hold runs that lie far apart. They swap them, so that neighbouring lanes
        // write neighbouring voxels. The spare item keeps the runs in different banks.
        constexpr int RUN = {THREAD_RUN};
        __shared__ float staged[{BLOCK_THREADS}][RUN + 1];
        __shared__ int starts[{BLOCK_THREADS}], counts[{BLOCK_THREADS}];
        for (int i = 0; i < RUN; ++i) staged[threadIdx.x][i] = sums[i];
        starts[threadIdx.x] = start;
        counts[threadIdx.x] = count;
        __syncthreads();
        for (int item = threadIdx.x; item < {BLOCK_THREADS} * RUN; item += {BLOCK_THREADS}) {{
            const int owner = item / RUN, i = item % RUN;
            if (i < counts[owner]) volume.data[starts[owner] + i] += staged[owner][i];
        }}
        __syncthreads();
        return;
    }}
#endif
    for (int i = 0; i < {THREAD_RUN}; ++i)
        if (i < count) volume.data[start + i * stride] += sums[i];
    """
)
def _add_run(volume: wp.array[wp.float32], start: int, stride: int, count: int, sums: _Run) -> None:
    """Add the first `count` sums to the volume. Every thread of a block must call it."""


@cache
def backprojection_kernel(weighted: bool = False) -> wp.Kernel:
    """Neighbouring threads differ along the lines, so that they read neighbouring rows of an image.

    Launch whole blocks of `BLOCK_THREADS`.
    """
    sample = _sampler(weighted)

    @wp.kernel(module="unique", enable_backward=False)
    def backproject_runs(
        first: int,
        images: wp.array[wp.float32],
        weights: wp.array[wp.float32],
        matrices: wp.array[wp.vec4],
        views: int,
        layout: Layout,
        out_volume: wp.array[wp.float32],
    ) -> None:
        thread = first + wp.tid()
        sizes = layout.sizes
        runs = (sizes[1] + THREAD_RUN - 1) // THREAD_RUN
        k = thread % sizes[0]
        a = thread // sizes[0] % runs * THREAD_RUN
        b = thread // sizes[0] // runs
        index = layout.first_voxel + wp.vec3i(k, a, b)
        voxel = wp.vec4(float(index[0]), float(index[1]), float(index[2]), 1.0)
        inside = b < sizes[2]
        sums = _Run()
        for view in range(wp.where(inside, views, 0)):
            to_column, to_row, to_depth = matrices[3 * view], matrices[3 * view + 1], matrices[3 * view + 2]
            start = wp.vec3(wp.dot(to_column, voxel), wp.dot(to_row, voxel), wp.dot(to_depth, voxel))
            step = wp.vec3(to_column[1], to_row[1], to_depth[1])
            for i in range(THREAD_RUN):
                sums[i] += sample(images, weights, view, layout, start + float(i) * step)
        corner = wp.dot(wp.vec3i(k, a, wp.min(b, sizes[2] - 1)), layout.strides)
        _add_run(out_volume, corner, layout.strides[1], wp.where(inside, sizes[1] - a, 0), sums)

    return backproject_runs


@cache
def splat_kernel(weighted: bool = False) -> wp.Kernel:
    """A thread takes one voxel. Neighbours differ along the lines, so they add to neighbouring rows."""

    @wp.kernel(module="unique", enable_backward=False)
    def splat_voxels(
        first: int,
        volume: wp.array[wp.float32],
        weights: wp.array[wp.float32],
        matrices: wp.array[wp.vec4],
        views: int,
        layout: Layout,
        out_images: wp.array[wp.float32],
    ) -> None:
        thread, sizes = first + wp.tid(), layout.sizes
        place = wp.vec3i(thread % sizes[0], thread // sizes[0] % sizes[1], thread // sizes[0] // sizes[1])
        value = volume[wp.dot(place, layout.strides)]
        if value == 0.0:
            return
        index = layout.first_voxel + place
        voxel = wp.vec4(float(index[0]), float(index[1]), float(index[2]), 1.0)
        last_column, last_row = layout.columns - 1, layout.rows - 1
        for view in range(views):
            matrix = 3 * view
            inverse = 1.0 / wp.dot(matrices[matrix + 2], voxel)
            column = wp.dot(matrices[matrix], voxel) * inverse
            row = wp.dot(matrices[matrix + 1], voxel) * inverse
            is_inside = column > 0.0 and column < float(last_column) and row > 0.0 and row < float(last_row)
            if inverse > 0.0 and is_inside:
                for right in range(2):
                    for down in range(2):
                        c, r = int(column) + right, int(row) + down
                        share = (1.0 - wp.abs(column - float(c))) * (1.0 - wp.abs(row - float(r)))
                        if c > 0 and c < last_column and r > 0 and r < last_row:
                            if wp.static(weighted):
                                share *= _weigh(weights, view, layout, 1.0 / inverse, column, r)
                            pixel = (view * layout.columns + c) * layout.rows + r
                            wp.atomic_add(out_images, pixel, share * inverse * inverse * value)

    return splat_voxels


@cache
def simd_backprojection_kernel(transposed: bool, upright: bool, weighted: bool) -> wp.Kernel:
    """Add images into a volume or, if `transposed`, a volume into images.

    Lines are `upright` if each keeps to one column and one depth in every view.
    """
    function, headers = ("splat_views", ["splatting.h"]) if transposed else ("add_views", [])
    options = simd_options(
        "pairs.h", "backprojection.h", *headers, UPRIGHT=int(upright), WEIGHTED=int(weighted)
    )
    arguments = "ticket, given.data, weights.data, matrices.data->c, views, layout, out.data"

    @simd_kernel(f"dpt::back::{function}({arguments});", options)
    def simd_backproject(
        given: wp.array[wp.float32],
        weights: wp.array[wp.float32],
        matrices: wp.array[wp.vec4],
        views: int,
        layout: Layout,
        out: wp.array[wp.float32],
    ) -> None: ...

    return simd_backproject
