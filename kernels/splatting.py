"""The transpose of FDK's back projector: each voxel is added to the four pixels round its image."""

from functools import cache

import warp as wp

from dpt.kernels.backprojection import Layout
from dpt.kernels.simd import simd_options


@cache
def splat_kernel() -> wp.Kernel:
    """A thread takes one voxel. Neighbours differ along the lines, so they add to neighbouring rows."""

    @wp.kernel(module="unique", enable_backward=False)
    def splat_voxels(
        first: int,
        volume: wp.array[wp.float32],
        matrices: wp.array[wp.vec4],
        first_view: int,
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
            matrix = 3 * (first_view + view)
            inverse = 1.0 / wp.dot(matrices[matrix + 2], voxel)
            column = wp.dot(matrices[matrix], voxel) * inverse
            row = wp.dot(matrices[matrix + 1], voxel) * inverse
            if (
                inverse > 0.0
                and column > 0.0
                and column < float(last_column)
                and row > 0.0
                and row < float(last_row)
            ):
                for right in range(2):
                    for down in range(2):
                        c, r = int(column) + right, int(row) + down
                        share = (1.0 - wp.abs(column - float(c))) * (1.0 - wp.abs(row - float(r)))
                        if c > 0 and c < last_column and r > 0 and r < last_row:
                            pixel = (view * layout.columns + c) * layout.rows + r
                            wp.atomic_add(out_images, pixel, share * inverse * inverse * value)

    return splat_voxels


@cache
def simd_splat_kernel() -> wp.Kernel:
    @wp.func_native(
        "dpt::back::splat_views(ticket, volume.data, matrices.data + 12 * dpt::i64(first_view), "
        "upright.data + first_view, views, group, layout, out_images.data);"
    )
    def splat_views(
        ticket: wp.array[wp.int64],
        volume: wp.array[wp.float32],
        matrices: wp.array[wp.float64],
        upright: wp.array[wp.int32],
        first_view: int,
        views: int,
        group: int,
        layout: Layout,
        out_images: wp.array[wp.float32],
    ) -> None: ...

    @wp.kernel(module="unique", module_options=simd_options("backprojection.h", "splatting.h"))
    def simd_splat(
        worker: int,
        ticket: wp.array[wp.int64],
        volume: wp.array[wp.float32],
        matrices: wp.array[wp.float64],
        upright: wp.array[wp.int32],
        first_view: int,
        views: int,
        group: int,
        layout: Layout,
        out_images: wp.array[wp.float32],
    ) -> None:
        splat_views(ticket, volume, matrices, upright, first_view, views, group, layout, out_images)

    return simd_splat
