"""Kernels that look for values that are not finite, or are too low."""

from functools import cache

import warp as wp

from dpt.kernels.simd import simd_options

SCAN_JOB = 1 << 18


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


@cache
def simd_scan_kernel(dtype: type) -> wp.Kernel:
    @wp.func_native(f"return dpt::scan_jobs(ticket, values, least, {SCAN_JOB});")
    def scan_jobs(ticket: wp.array[wp.int64], values: wp.array[dtype], least: wp.float64) -> bool: ...

    @wp.kernel(module="unique", module_options=simd_options("values.h"))
    def simd_scan_values(
        worker: int,
        ticket: wp.array[wp.int64],
        values: wp.array[dtype],
        least: wp.float64,
        slot: int,
        out_status: wp.array[wp.int32],
    ) -> None:
        if not scan_jobs(ticket, values, least):
            out_status[slot] = 1

    return simd_scan_values
