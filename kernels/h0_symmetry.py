"""How far distance matrices are from symmetric.

For each band of rows the kernels give two numbers, from the pairs a = D[i, j], b = D[j, i] with j > i: the
largest sqrt(|a - b|) sqrt(|a| + |b|), which is infinite for NaN, and the largest finite |a|.
"""

from functools import cache

import warp as wp

from dpt.kernels.simd import simd_options

SIMD_BAND = 128


@cache
def symmetry_kernel(dtype: type) -> wp.Kernel:
    """A band is one row."""

    @wp.kernel(module="unique", enable_backward=False)
    def measure_asymmetry(first: int, rows: wp.array2d[dtype], out_bands: wp.array2d[dtype]) -> None:
        row = first + wp.tid()
        i = row % rows.shape[1]
        worst = dtype(0.0)
        largest = dtype(0.0)
        for j in range(i + 1, rows.shape[1]):
            a = rows[row, j]
            b = rows[row - i + j, i]
            if a != b:
                gap = wp.sqrt(wp.abs(a - b)) * wp.sqrt(wp.abs(a) + wp.abs(b))
                worst = wp.max(worst, wp.where(wp.isnan(gap), dtype(wp.inf), gap))
            if wp.isfinite(a):
                largest = wp.max(largest, wp.abs(a))
        out_bands[row, 0] = worst
        out_bands[row, 1] = largest

    return measure_asymmetry


@cache
def simd_symmetry_kernel(dtype: type) -> wp.Kernel:
    @wp.func_native(f"dpt::symmetry_jobs(ticket, distances, {SIMD_BAND}, bands.data);")
    def symmetry_jobs(
        ticket: wp.array[wp.int64], distances: wp.array3d[dtype], bands: wp.array2d[dtype]
    ) -> None: ...

    @wp.kernel(module="unique", module_options=simd_options("h0_symmetry.h"))
    def simd_measure_asymmetry(
        worker: int, ticket: wp.array[wp.int64], distances: wp.array3d[dtype], out_bands: wp.array2d[dtype]
    ) -> None:
        symmetry_jobs(ticket, distances, out_bands)

    return simd_measure_asymmetry
