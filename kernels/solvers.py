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
def dot_kernel(is_weighted: bool = False) -> wp.Kernel:
    @wp.kernel(module="unique", enable_backward=False)
    def dot(first: int, shares: Shares, x: Vector, y: Vector, weights: Vector, out_sums: Sums) -> None:
        thread = first + wp.tid()
        total = wp.float64(0.0)
        for item in range(_count_items(shares, thread, x.shape[0])):
            i = thread * shares.apart + item * shares.stride
            value = x[i]
            if wp.static(is_weighted):
                value *= weights[i]
            total += wp.float64(value) * wp.float64(y[i])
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
def sample_kernel() -> wp.Kernel:
    """Brings a sample of every `stride`th item of x up to date. Writes its change, and that over the step."""

    @wp.kernel(module="unique", enable_backward=False)
    def take_sample(
        first: int, x: Vector, steps: Vector, stride: int, sample: Vector, out: Vector, out_scaled: Vector
    ) -> None:
        i = first + wp.tid()
        out[i] = x[i * stride] - sample[i]
        out_scaled[i] = wp.where(steps[i * stride] == 0.0, 0.0, out[i] / steps[i * stride])
        sample[i] = x[i * stride]

    return take_sample


@cache
def dual_residual_kernel() -> wp.Kernel:
    """Turns projected depths into the data term's derivative less the dual, over the root of its curvature.

    It sums twice the term: weighted squares if `open_beam` is empty, and else the deviance of the measured
    counts. `open_beam` may hold one view's worth, and `weights` may be empty.
    """

    @wp.kernel(module="unique", enable_backward=False)
    def dual_residuals(
        first: int,
        shares: Shares,
        depths: Vector,
        measured: Vector,
        open_beam: Vector,
        weights: Vector,
        duals: Vector,
        out_roots: Vector,
        out_sums: Sums,
    ) -> None:
        thread = first + wp.tid()
        total = wp.float64(0.0)
        for item in range(_count_items(shares, thread, depths.shape[0])):
            i = thread * shares.apart + item * shares.stride
            weight = float(1.0)
            if weights.shape[0] > 0:
                weight = weights[i]
            if weight == 0.0:
                depths[i] = 0.0
                out_roots[i] = 0.0
                continue
            derivative = depths[i] - measured[i]
            misfit = wp.float64(derivative) * wp.float64(derivative)
            curvature = float(1.0)
            if open_beam.shape[0] > 0:
                count = measured[i]
                mean = open_beam[i % open_beam.shape[0]] * wp.exp(-clip(depths[i], wp.vec2(-20.0, 40.0)))
                derivative = count - mean
                misfit = wp.float64(2.0 * (count * wp.log(wp.max(count, 1.0e-30) / mean) - derivative))
                # The secant from this mean to the one that the dual implies, so no step overshoots.
                implied = wp.max(count - duals[i] / weight, 1.0e-3 * mean)
                gap = wp.log(implied / mean)
                curvature = wp.where(wp.abs(gap) > 0.01, (implied - mean) / gap, mean)
            root = wp.sqrt(weight * curvature)
            depths[i] = wp.where(root == 0.0, 0.0, (weight * derivative - duals[i]) / root)
            out_roots[i] = root
            total += wp.float64(weight) * misfit
        out_sums[thread] = out_sums[thread] + total

    return dual_residuals


@cache
def high_pass_kernel() -> wp.Kernel:
    """Takes from each line of x a two-sided exponential blur of it. `shape` is (decay, strength, gain)."""

    @wp.kernel(module="unique", enable_backward=False)
    def high_pass(first: int, x: Vector, length: int, stride: int, shape: wp.vec3, out: Vector) -> None:
        line = first + wp.tid()
        start = line // stride * stride * length + line % stride
        running = float(0.0)
        for item in range(length):
            i = start + item * stride
            running = shape[0] * running + x[i]
            out[i] = running
        running = float(0.0)
        for item in range(length):
            i = start + (length - 1 - item) * stride
            running *= shape[0]
            out[i] = shape[2] * (x[i] - shape[1] * (out[i] + running))
            running += x[i]

    return high_pass


@cache
def line_search_kernel() -> wp.Kernel:
    """Finds the length of a dual step, which is at most 1, and adds the step's square to a total.

    `sums` holds the gain along the direction, the curvatures that it meets in the rays and in the volume
    (before `scale`), the length and that total.
    """

    @wp.kernel(module="unique", enable_backward=False)
    def line_search(first: int, scale: wp.float64, sums: Sums) -> None:
        curvature = sums[1] + scale * sums[2]
        sums[3] = wp.where(sums[0] < curvature, sums[0] / curvature, wp.float64(1.0))
        sums[4] = sums[4] + sums[3] * sums[3] * scale * sums[2]

    return line_search


@cache
def ascend_kernel() -> wp.Kernel:
    """Adds a step along `direction` to `total` if it is `kept`, and leaves there the scaled extrapolation."""

    @wp.kernel(module="unique", enable_backward=False)
    def ascend(
        first: int, length: Sums, ahead: float, kept: float, scale: float, direction: Vector, total: Vector
    ) -> None:
        i = first + wp.tid()
        step = wp.float32(length[0]) * direction[i]
        total[i] = total[i] + kept * step
        direction[i] = scale * (total[i] + ahead * step)

    return ascend
