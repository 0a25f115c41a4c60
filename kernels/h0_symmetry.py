"""How far distance matrices are from symmetric.

For each row the kernel gives two numbers, from the pairs a = D[i, j], b = D[j, i] with j > i: the largest
sqrt(|a - b|) sqrt(|a| + |b|), which is infinite for NaN, and the largest finite |a|.
"""

from functools import cache

import warp as wp


@cache
def symmetry_kernel(dtype: type) -> wp.Kernel:
    @wp.kernel(module="unique", enable_backward=False)
    def measure_asymmetry(
        first: int, rows: wp.array2d[dtype], points: int, out_measures: wp.array2d[dtype]
    ) -> None:
        row = first + wp.tid()
        i = row % points
        worst = dtype(0.0)
        largest = dtype(0.0)
        for j in range(i + 1, points):
            a = rows[row, j]
            b = rows[row - i + j, i]
            if a != b:
                gap = wp.sqrt(wp.abs(a - b)) * wp.sqrt(wp.abs(a) + wp.abs(b))
                worst = wp.max(worst, wp.where(wp.isnan(gap), dtype(wp.inf), gap))
            if wp.isfinite(a):
                largest = wp.max(largest, wp.abs(a))
        out_measures[row, 0] = worst
        out_measures[row, 1] = largest

    return measure_asymmetry
