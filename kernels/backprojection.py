"""The voxel-driven back projector of FDK. Images are stored column by column."""

from functools import cache

import warp as wp

from dpt.kernels.simd import simd_options

# Voxels that one thread sums. They share each view's matrix, and their loads are in flight together.
THREAD_RUN = 8
_Run = wp.types.vector(THREAD_RUN, wp.float32)


@wp.func
def _bilinear(images: wp.array[wp.float32], start: int, columns: int, rows: int, at: wp.vec2) -> float:
    column = wp.clamp(at[0], 0.0, float(columns - 1))
    row = wp.clamp(at[1], 0.0, float(rows - 1))
    c = wp.clamp(int(column), 0, columns - 2)
    r = wp.clamp(int(row), 0, rows - 2)
    corner = start + c * rows + r
    left = wp.lerp(images[corner], images[corner + 1], row - float(r))
    right = wp.lerp(images[corner + rows], images[corner + rows + 1], row - float(r))
    return wp.lerp(left, right, column - float(c))


@cache
def backprojection_kernel() -> wp.Kernel:
    """Neighbouring threads differ along the lines, so that they read neighbouring rows of an image."""

    @wp.kernel(module="unique", enable_backward=False)
    def backproject_runs(
        first: int,
        images: wp.array[wp.float32],
        matrices: wp.array[wp.vec4],
        views: int,
        columns: int,
        rows: int,
        sizes: wp.vec3i,
        strides: wp.vec3i,
        out_volume: wp.array[wp.float32],
    ) -> None:
        thread = first + wp.tid()
        runs = (sizes[1] + THREAD_RUN - 1) // THREAD_RUN
        k = thread % sizes[0]
        a = thread // sizes[0] % runs * THREAD_RUN
        b = thread // sizes[0] // runs
        voxel = wp.vec4(float(k), float(a), float(b), 1.0)
        sums = _Run()
        for view in range(views):
            to_column, to_row, to_depth = matrices[3 * view], matrices[3 * view + 1], matrices[3 * view + 2]
            start = wp.vec3(wp.dot(to_column, voxel), wp.dot(to_row, voxel), wp.dot(to_depth, voxel))
            step = wp.vec3(to_column[1], to_row[1], to_depth[1])
            for i in range(THREAD_RUN):
                point = start + float(i) * step
                inverse = wp.where(point[2] > 0.0, 1.0 / point[2], 0.0)
                at = wp.vec2(point[0], point[1]) * inverse
                sums[i] += inverse * inverse * _bilinear(images, view * columns * rows, columns, rows, at)
        for i in range(THREAD_RUN):
            if a + i < sizes[1]:
                index = k * strides[0] + (a + i) * strides[1] + b * strides[2]
                out_volume[index] = out_volume[index] + sums[i]

    return backproject_runs


@cache
def simd_backprojection_kernel() -> wp.Kernel:
    @wp.func_native(
        "dpt::back::add_views(ticket, images.data, matrices.data, upright.data, views, columns, rows,"
        " sizes, strides, out_volume.data);"
    )
    def add_views(
        ticket: wp.array[wp.int64],
        images: wp.array[wp.float32],
        matrices: wp.array[wp.float64],
        upright: wp.array[wp.int32],
        views: int,
        columns: int,
        rows: int,
        sizes: wp.vec3i,
        strides: wp.vec3i,
        out_volume: wp.array[wp.float32],
    ) -> None: ...

    @wp.kernel(module="unique", module_options=simd_options("backprojection.h"))
    def simd_backproject(
        worker: int,
        ticket: wp.array[wp.int64],
        images: wp.array[wp.float32],
        matrices: wp.array[wp.float64],
        upright: wp.array[wp.int32],
        views: int,
        columns: int,
        rows: int,
        sizes: wp.vec3i,
        strides: wp.vec3i,
        out_volume: wp.array[wp.float32],
    ) -> None:
        add_views(ticket, images, matrices, upright, views, columns, rows, sizes, strides, out_volume)

    return simd_backproject
