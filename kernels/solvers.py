"""The vector updates and the data terms of the iterative solvers.

Each thread takes a share of the items. A kernel that sums leaves one partial sum per thread, and those are
added on the host in a fixed order, so a result does not depend on the number of threads.
"""

from functools import cache

import warp as wp


@wp.struct
class Shares:
    """Thread t takes items t * apart + i * stride: a run on the CPU, interleaved on a GPU."""

    length: int
    apart: int
    stride: int


@wp.func
def _count_items(shares: Shares, thread: int, size: int) -> int:
    return wp.min(shares.length, (size - 1 - thread * shares.apart) // shares.stride + 1)


@cache
def combine_kernel() -> wp.Kernel:
    @wp.kernel(module="unique", enable_backward=False)
    def combine(
        first: int,
        shares: Shares,
        a: float,
        x: wp.array[wp.float32],
        b: float,
        y: wp.array[wp.float32],
        out: wp.array[wp.float32],
    ) -> None:
        thread = first + wp.tid()
        for item in range(_count_items(shares, thread, out.shape[0])):
            i = thread * shares.apart + item * shares.stride
            out[i] = a * x[i] + b * y[i]

    return combine


@cache
def descend_kernel() -> wp.Kernel:
    @wp.kernel(module="unique", enable_backward=False)
    def descend(
        first: int,
        shares: Shares,
        x: wp.array[wp.float32],
        steps: wp.array[wp.float32],
        gradient: wp.array[wp.float32],
        out: wp.array[wp.float32],
    ) -> None:
        thread = first + wp.tid()
        for item in range(_count_items(shares, thread, out.shape[0])):
            i = thread * shares.apart + item * shares.stride
            moved = x[i] - steps[i] * gradient[i]
            out[i] = wp.where(moved < 0.0, 0.0, moved)  # wp.max would hide a NaN

    return descend


@cache
def fp64_sum_kernel() -> wp.Kernel:
    """Adds `part` to an FP64 total, or starts the total with it, and leaves the rounded total in `part`."""

    @wp.kernel(module="unique", enable_backward=False)
    def fp64_sum(
        first: int, shares: Shares, part: wp.array[wp.float32], starts: bool, total: wp.array[wp.float64]
    ) -> None:
        thread = first + wp.tid()
        for item in range(_count_items(shares, thread, part.shape[0])):
            i = thread * shares.apart + item * shares.stride
            value = wp.float64(part[i]) + wp.where(starts, wp.float64(0.0), total[i])
            total[i] = value
            part[i] = wp.float32(value)

    return fp64_sum


@cache
def dot_kernel() -> wp.Kernel:
    @wp.kernel(module="unique", enable_backward=False)
    def dot(
        first: int,
        shares: Shares,
        x: wp.array[wp.float32],
        y: wp.array[wp.float32],
        out_sums: wp.array[wp.float64],
    ) -> None:
        thread = first + wp.tid()
        total = wp.float64(0.0)
        for item in range(_count_items(shares, thread, x.shape[0])):
            i = thread * shares.apart + item * shares.stride
            total += wp.float64(x[i]) * wp.float64(y[i])
        out_sums[thread] = total

    return dot


@cache
def squares_kernel() -> wp.Kernel:
    """Turns projected depths into the gradient of half their weighted squared error, which it sums whole."""

    @wp.kernel(module="unique", enable_backward=False)
    def weighted_squares(
        first: int,
        shares: Shares,
        depths: wp.array[wp.float32],
        measured: wp.array[wp.float32],
        weights: wp.array[wp.float32],
        out_sums: wp.array[wp.float64],
    ) -> None:
        thread = first + wp.tid()
        total = wp.float64(0.0)
        for item in range(_count_items(shares, thread, depths.shape[0])):
            i = thread * shares.apart + item * shares.stride
            error = depths[i] - measured[i]
            gradient = weights[i] * error
            depths[i] = gradient
            total += wp.float64(gradient) * wp.float64(error)
        out_sums[thread] = total

    return weighted_squares


@cache
def poisson_kernel() -> wp.Kernel:
    """Turns expected counts into the gradient, in depth, of minus the log likelihood. Sums the deviance."""

    @wp.kernel(module="unique", enable_backward=False)
    def poisson_deviance(
        first: int,
        shares: Shares,
        expected: wp.array[wp.float32],
        counts: wp.array[wp.float32],
        trust: float,
        out_sums: wp.array[wp.float64],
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
            total += excess + excess
            # Step sizes assume a mean near the count. Far above it, follow the tangent in depth.
            limit = trust * wp.max(count, 1.0)
            if mean > limit:
                mean = limit * (1.0 + wp.log(mean / limit))
            expected[i] = count - mean
        out_sums[thread] = total

    return poisson_deviance
