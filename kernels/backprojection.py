"""The voxel-driven back projector of FDK, and its transpose. Images are stored column by column."""

from functools import cache

import warp as wp

from dpt.kernels.indexing import read_square
from dpt.kernels.simd import simd_kernel, simd_options

# Voxels that one thread sums. They share each view's matrix, and their loads are in flight together.
THREAD_RUN = 8
BLOCK_THREADS = 128
# The least width of a window's ramps, in its frame. A sharper step would show their rounding.
NARROWEST_RAMP = 0.25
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
    # The kernels leave out the lines that this takes from (wide, deep, 1) to outside the unit circle.
    field: wp.types.matrix((2, 3), wp.float32)
    # Those of the reference's `Window`, and how its nodes lie.
    frame: wp.types.matrix((3, 4), wp.float32)
    ramp: wp.vec2
    gain: wp.vec2
    nodes: int
    nodes_per_column: float


@wp.func
def _weigh(
    bounds: wp.array[wp.vec4], view: int, layout: Layout, column: float, depth: float, voxel: wp.vec4
) -> float:
    """Return the window's weight of a voxel."""
    node = bounds[view * layout.nodes + int(column * layout.nodes_per_column + 0.5)]
    place = layout.frame * voxel
    low, high = node[0] * depth + node[1], node[2] * depth + node[3]
    ramp = wp.max(layout.ramp[0] * wp.length(wp.vec2(place[0], place[1])) + layout.ramp[1], NARROWEST_RAMP)
    inside = wp.min(wp.min(place[2] - low, high - place[2]) + 0.5 * ramp, high - low)
    return (layout.gain[0] * depth + layout.gain[1]) * wp.clamp(inside / ramp, 0.0, 1.0)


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

    @wp.kernel(module="unique", enable_backward=False)
    def backproject_runs(
        first: int,
        images: wp.array[wp.float32],
        bounds: wp.array[wp.vec4],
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
        place, pace = layout.field * wp.vec3(voxel[1], voxel[2], 1.0), layout.field * wp.vec3(1.0, 0.0, 0.0)
        nearest = wp.clamp(-wp.dot(place, pace) / (wp.dot(pace, pace) + 1e-30), 0.0, float(THREAD_RUN - 1))
        inside = b < sizes[2] and wp.length_sq(place + nearest * pace) <= 1.0
        last_column, last_row = layout.columns - 1, layout.first_row + layout.rows - 1
        sums = _Run()
        for view in range(wp.where(inside, views, 0)):
            to_column, to_row, to_depth = matrices[3 * view], matrices[3 * view + 1], matrices[3 * view + 2]
            start = wp.vec3(wp.dot(to_column, voxel), wp.dot(to_row, voxel), wp.dot(to_depth, voxel))
            step = wp.vec3(to_column[1], to_row[1], to_depth[1])
            image = view * layout.columns * layout.rows - layout.first_row
            for i in range(THREAD_RUN):
                point = start + float(i) * step
                inverse = wp.where(point[2] > 0.0, 1.0 / point[2], 0.0)
                column = wp.clamp(point[0] * inverse, 0.0, float(last_column))
                row = wp.clamp(point[1] * inverse, float(layout.first_row), float(last_row))
                c = wp.clamp(int(column), 0, last_column - 1)
                r = wp.clamp(int(row), layout.first_row, last_row - 1)
                square = read_square(images, image + c * layout.rows + r, layout.rows, 1)
                right, scale = column - float(c), inverse * inverse
                above, below = wp.lerp(square[0], square[2], right), wp.lerp(square[1], square[3], right)
                if wp.static(weighted):
                    scale *= _weigh(
                        bounds, view, layout, column, point[2], voxel + wp.vec4(0.0, float(i), 0.0, 0.0)
                    )
                sums[i] += scale * wp.lerp(above, below, row - float(r))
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
        bounds: wp.array[wp.vec4],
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
                seed = inverse * inverse * value
                if wp.static(weighted):
                    seed *= _weigh(bounds, view, layout, column, 1.0 / inverse, voxel)
                for right in range(2):
                    for down in range(2):
                        c, r = int(column) + right, int(row) + down
                        share = (1.0 - wp.abs(column - float(c))) * (1.0 - wp.abs(row - float(r)))
                        if c > 0 and c < last_column and r > 0 and r < last_row:
                            wp.atomic_add(
                                out_images, (view * layout.columns + c) * layout.rows + r, share * seed
                            )

    return splat_voxels


@cache
def simd_backprojection_kernel(transposed: bool, upright: bool, weighted: bool) -> wp.Kernel:
    """Add images into a volume or, if `transposed`, a volume into images.

    Lines are `upright` if each keeps to one column and one depth in every view.
    """
    function, headers = ("splat_views", ["splatting.h"]) if transposed else ("add_views", [])
    constants = {"UPRIGHT": int(upright), "WEIGHTED": int(weighted), "NARROWEST_RAMP": NARROWEST_RAMP}
    options = simd_options("pairs.h", "backprojection.h", *headers, **constants)
    arguments = "ticket, given.data, bounds.data->c, matrices.data->c, views, layout, out.data"

    @simd_kernel(f"dpt::back::{function}({arguments});", options)
    def simd_backproject(
        given: wp.array[wp.float32],
        bounds: wp.array[wp.vec4],
        matrices: wp.array[wp.vec4],
        views: int,
        layout: Layout,
        out: wp.array[wp.float32],
    ) -> None: ...

    return simd_backproject
