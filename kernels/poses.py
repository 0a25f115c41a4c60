"""Kernels between the 4x4 matrices that torch holds and the twelve FP64 numbers that operators take."""

from functools import cache

import warp as wp


@cache
def pack_kernel(dtype: type) -> wp.Kernel:
    @wp.kernel(module="unique", enable_backward=False)
    def pack_poses(
        first: int,
        matrices: wp.array[dtype],
        tolerance: wp.float64,
        slot: int,
        out_poses: wp.array[wp.float64],
        out_status: wp.array[wp.int32],
    ) -> None:
        """Also sets `out_status[slot]` for a matrix that is not finite, or not rigid within `tolerance`."""
        pose = first + wp.tid()
        matrix = wp.mat44d()
        rotation = wp.mat33d()
        for row in range(4):
            for column in range(4):
                matrix[row, column] = wp.float64(matrices[16 * pose + 4 * row + column])
        for row in range(3):
            out_poses[12 * pose + 9 + row] = matrix[row, 3]
            for column in range(3):
                rotation[row, column] = matrix[row, column]
                out_poses[12 * pose + 3 * row + column] = matrix[row, column]

        errors = wp.transpose(rotation) * rotation - wp.identity(3, dtype=wp.float64)
        worst = wp.abs(matrix[3, 3] - wp.float64(1.0))
        for row in range(3):
            worst = wp.max(worst, wp.abs(matrix[3, row]))
            for column in range(3):
                worst = wp.max(worst, wp.abs(errors[row, column]))
        finite = wp.isfinite(wp.ddot(matrix, matrix))
        if not finite or worst > tolerance or wp.determinant(rotation) < wp.float64(0.0):
            out_status[slot] = 1

    return pack_poses


@cache
def unpack_kernel(dtype: type) -> wp.Kernel:
    @wp.kernel(module="unique", enable_backward=False)
    def unpack_partials(first: int, partials: wp.array[wp.float64], out_matrices: wp.array[dtype]) -> None:
        """The last row of a pose is not read, so its partials are zero."""
        pose = first + wp.tid()
        for row in range(3):
            out_matrices[16 * pose + 4 * row + 3] = dtype(partials[12 * pose + 9 + row])
            for column in range(3):
                out_matrices[16 * pose + 4 * row + column] = dtype(partials[12 * pose + 3 * row + column])
        for column in range(4):
            out_matrices[16 * pose + 12 + column] = dtype(0.0)

    return unpack_partials
