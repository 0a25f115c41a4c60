"""The vector updates and the data terms of the iterative solvers.

In a kernel that sums, each thread takes a share of the items and adds to its own partial sum. Those are
folded in a fixed order, so a result does not depend on the number of threads.
"""

from functools import cache
from typing import TypeAlias

import warp as wp

Vector: TypeAlias = wp.array[wp.float32]
Sums: TypeAlias = wp.array[wp.float64]


@wp.struct
class Shares:
    """Thread t takes items t * apart + i * stride: a run on the CPU, interleaved on a GPU."""

    length: int
    apart: int
    stride: int


@wp.func
def _count_items(shares: Shares, thread: int, size: int) -> int:
    return wp.min(shares.length, (size - 1 - thread * shares.apart) // shares.stride + 1)


@wp.func
def clip(value: float, bounds: wp.vec2) -> float:
    # wp.clamp would hide a NaN.
    return wp.where(value < bounds[0], bounds[0], wp.where(value > bounds[1], bounds[1], value))


@cache
def fold_kernel() -> wp.Kernel:
    """Sums each thread's share of `sums` into `out`, and leaves zeros."""

    @wp.kernel(module="unique", enable_backward=False)
    def fold(first: int, shares: Shares, sums: Sums, out: Sums) -> None:
        thread = first + wp.tid()
        total = wp.float64(0.0)
        for item in range(_count_items(shares, thread, sums.shape[0])):
            i = thread * shares.apart + item * shares.stride
            total += sums[i]
            sums[i] = wp.float64(0.0)
        out[thread] = total

    return fold


@cache
def advance_kernel() -> wp.Kernel:
    """Steps from x along y, by a ratio of two numbers that are still on the device. n / 0 counts as 0."""

    @wp.kernel(module="unique", enable_backward=False)
    def advance(first: int, x: Vector, sign: float, over: Sums, under: Sums, y: Vector, out: Vector) -> None:
        i = first + wp.tid()
        length = wp.where(under[0] == wp.float64(0.0), 0.0, sign * wp.float32(over[0] / under[0]))
        out[i] = x[i] + length * y[i]

    return advance


@cache
def multiply_kernel() -> wp.Kernel:
    @wp.kernel(module="unique", enable_backward=False)
    def multiply(first: int, x: Vector, y: Vector, out: Vector) -> None:
        i = first + wp.tid()
        out[i] = x[i] * y[i]

    return multiply


@cache
def hold_kernel() -> wp.Kernel:
    """Clips x to the bounds, and zeroes `move` and `companion` where `move` would take x past one."""

    @wp.kernel(module="unique", enable_backward=False)
    def hold_at_bounds(first: int, x: Vector, bounds: wp.vec2, move: Vector, companion: Vector) -> None:
        i = first + wp.tid()
        value = clip(x[i], bounds)
        x[i] = value
        if (value == bounds[0] and move[i] < 0.0) or (value == bounds[1] and move[i] > 0.0):
            move[i] = 0.0
            companion[i] = 0.0

    return hold_at_bounds


@cache
def combine_kernel() -> wp.Kernel:
    @wp.kernel(module="unique", enable_backward=False)
    def combine(first: int, a: float, x: Vector, b: float, y: Vector, out: Vector) -> None:
        i = first + wp.tid()
        out[i] = a * x[i] + b * y[i]

    return combine


@cache
def descend_kernel() -> wp.Kernel:
    @wp.kernel(module="unique", enable_backward=False)
    def descend(first: int, x: Vector, steps: Vector, gradient: Vector, bounds: wp.vec2, out: Vector) -> None:
        i = first + wp.tid()
        out[i] = wp.where(steps[i] == 0.0, 0.0, clip(x[i] - steps[i] * gradient[i], bounds))

    return descend


@cache
def fp64_sum_kernel() -> wp.Kernel:
    """Adds `part` to an FP64 total, or starts the total with it, and leaves the rounded total in `part`."""

    @wp.kernel(module="unique", enable_backward=False)
    def fp64_sum(first: int, part: Vector, starts: bool, total: Sums) -> None:
        i = first + wp.tid()
        value = wp.float64(part[i]) + wp.where(starts, wp.float64(0.0), total[i])
        total[i] = value
        part[i] = wp.float32(value)

    return fp64_sum


@cache
def dot_kernel() -> wp.Kernel:
    @wp.kernel(module="unique", enable_backward=False)
    def dot(first: int, shares: Shares, x: Vector, y: Vector, out_sums: Sums) -> None:
        thread = first + wp.tid()
        total = wp.float64(0.0)
        for item in range(_count_items(shares, thread, x.shape[0])):
            i = thread * shares.apart + item * shares.stride
            total += wp.float64(x[i]) * wp.float64(y[i])
        out_sums[thread] = out_sums[thread] + total

    return dot


@cache
def squares_kernel() -> wp.Kernel:
    """Turns projected depths into the gradient of half their weighted squared error, which it sums whole."""

    @wp.kernel(module="unique", enable_backward=False)
    def weighted_squares(
        first: int, shares: Shares, depths: Vector, measured: Vector, weights: Vector, out_sums: Sums
    ) -> None:
        thread = first + wp.tid()
        total = wp.float64(0.0)
        for item in range(_count_items(shares, thread, depths.shape[0])):
            i = thread * shares.apart + item * shares.stride
            error = depths[i] - measured[i]
            gradient = weights[i] * error
            depths[i] = gradient
            total += wp.float64(gradient) * wp.float64(error)
        out_sums[thread] = out_sums[thread] + total

    return weighted_squares


@cache
def poisson_kernel() -> wp.Kernel:
    """Turns expected counts into the gradient, in depth, of minus the log likelihood. Sums the deviance.

    `weights` may be empty.
    """

    @wp.kernel(module="unique", enable_backward=False)
    def poisson_deviance(
        first: int,
        shares: Shares,
        expected: Vector,
        counts: Vector,
        weights: Vector,
        trust: float,
        out_sums: Sums,
    ) -> None:
        thread = first + wp.tid()
        total = wp.float64(0.0)
        for item in range(_count_items(shares, thread, expected.shape[0])):
            i = thread * shares.apart + item * shares.stride
            mean = expected[i]
            count = counts[i]
            excess = wp.float64(mean) - wp.float64(count)
            if count > 0.0:
                excess -= wp.float64(count) * wp.log(wp.float64(wp.max(mean, 1.0e-30)) / wp.float64(count))
            weight = float(1.0)
            if weights.shape[0] > 0:
                weight = weights[i]
            if weight == 0.0:
                expected[i] = 0.0
                continue
            total += wp.float64(2.0 * weight) * excess
            # Step sizes assume a mean near the count. Far above it, follow the tangent in depth.
            limit = trust * wp.max(count, 1.0)
            if mean > limit:
                mean = limit * (1.0 + wp.log(mean / limit))
            expected[i] = weight * (count - mean)
        out_sums[thread] = out_sums[thread] + total

    return poisson_deviance
