"""The arrays of one call of the projector, which all its kernels take."""

import warp as wp

from dpt.kernels.densities import VoxelMap


@wp.struct
class Task:
    """Those that are given say what is wanted, and the others are empty.

    Per-ray values have an FP32 and an FP64 array, of which one is given, so precision needs no variants.
    """

    pose: wp.array[wp.float64]
    # On the simd back end the field is `mapping` of the voxels, which may also be int16.
    mu32: wp.array[wp.float32]
    mu16: wp.array[wp.int16]
    mapping: VoxelMap
    # A factor for each ray's derivatives. Without them, a ray's value is its change along the tangents.
    seeds32: wp.array[wp.float32]
    seeds64: wp.array[wp.float64]
    d_pose: wp.array[wp.float64]
    d_views: wp.array[wp.float64]
    # The depths, those changes, or the sums of the volume gradient.
    out_values32: wp.array[wp.float32]
    out_values64: wp.array[wp.float64]
    # Gets each ray's local pose derivatives. For explicit rays, those of the ends are added to it.
    out_six: wp.array[wp.float64]
    # Twelve partials for each block or tile of rays.
    out_pose_sums: wp.array2d[wp.float64]
    out_view_sums: wp.array2d[wp.float64]
    # A byte for each voxel; each byte's image, counted from 0, or -1; and (views, images, pixels) in mm.
    labels: wp.array[wp.uint8]
    channels: wp.array[wp.int32]
    out_lengths: wp.array[wp.float32]
    out_status: wp.array[wp.int32]
    # For simd: a tile's rows and columns, the order of explicit rays, and the major axis that is scattered.
    tile: wp.vec2i
    order: wp.array[wp.uint64]
    major: int
