"""Exchanging values between the lanes of a CUDA warp. On the CPU a warp has one lane.

Every lane of a warp must make each of these calls.
"""

from functools import cache

import warp as wp

WARP = 32


def _by_device(on_cuda: str, on_cpu: str) -> str:
    return f"#ifdef __CUDA_ARCH__\nreturn {on_cuda};\n#else\nreturn {on_cpu};\n#endif\n"


@wp.func_native(_by_device(str(WARP), "1"))
def lane_count() -> int: ...


@wp.func_native(_by_device(f"threadIdx.x % {WARP}", "0"))
def lane_index() -> int: ...


@wp.func_native(_by_device("__ballot_sync(~0u, condition) != 0", "condition"))
def any_lane(condition: bool) -> bool: ...


@cache
def shuffler(dtype: type) -> wp.Function:
    """Return `shuffle(value, lane)`, which gives the `value` that `lane` passed."""

    @wp.func_native(_by_device("__shfl_sync(~0u, value, lane)", "value"))
    def shuffle(value: dtype, lane: int) -> dtype: ...

    return shuffle
