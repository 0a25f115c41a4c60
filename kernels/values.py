"""A kernel that looks for values that are not finite, or are too low."""

from functools import cache

import warp as wp


@cache
def scan_kernel(dtype: type) -> wp.Kernel:
    @wp.kernel(module="unique", enable_backward=False)
    def scan_values(
        first: int, values: wp.array[dtype], least: wp.float64, slot: int, out_status: wp.array[wp.int32]
    ) -> None:
        value = values[first + wp.tid()]
        if not wp.isfinite(value) or value < dtype(least):
            out_status[slot] = 1

    return scan_values
