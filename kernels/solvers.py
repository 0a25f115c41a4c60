"""The vector updates and the data terms of the iterative solvers. An output may be one of the inputs.

In a kernel that sums, each thread takes a share of the items and adds to its own partial sum. Those are
folded in a fixed order, so a result does not depend on the number of threads.
"""

from typing import TypeAlias

import warp as wp

from dpt.kernels.lazy import on_first_use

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


@on_first_use
def fold(first: int, shares: Shares, sums: Sums, out: Sums) -> None:
    """Sum each thread's share of `sums` into `out`, and leave zeros."""
    thread, total = first + wp.tid(), wp.float64(0.0)
    for item in range(_count_items(shares, thread, sums.shape[0])):
        i = thread * shares.apart + item * shares.stride
        total += sums[i]
        sums[i] = wp.float64(0.0)
    out[thread] = total


@on_first_use
def advance(
    first: int, shares: Shares, x: Vector, sign: float, over: Sums, under: Sums, y: Vector, out: Vector
) -> None:
    """Step from x along y, by a ratio of two numbers that are still on the device. n / 0 counts as 0."""
    thread = first + wp.tid()
    length = wp.where(under[0] == wp.float64(0.0), 0.0, sign * wp.float32(over[0] / under[0]))
    for item in range(_count_items(shares, thread, x.shape[0])):
        i = thread * shares.apart + item * shares.stride
        out[i] = x[i] + length * y[i]


@on_first_use
def multiply(first: int, x: Vector, y: Vector, out: Vector) -> None:
    i = first + wp.tid()
    out[i] = x[i] * y[i]


@on_first_use
def combine(first: int, a: float, x: Vector, b: float, y: Vector, out: Vector) -> None:
    i = first + wp.tid()
    out[i] = a * x[i] + b * y[i]


@on_first_use
def hold_at_bounds(first: int, x: Vector, bounds: wp.vec2, move: Vector, companion: Vector) -> None:
    """Clip x to the bounds, and zero `move` and `companion` where `move` would take x past one."""
    i = first + wp.tid()
    value = clip(x[i], bounds)
    x[i] = value
    if (value == bounds[0] and move[i] < 0.0) or (value == bounds[1] and move[i] > 0.0):
        move[i] = 0.0
        companion[i] = 0.0


@on_first_use
def descend(first: int, steps: Vector, gradient: Vector, bounds: wp.vec2, x: Vector) -> None:
    i = first + wp.tid()
    x[i] = wp.where(steps[i] == 0.0, 0.0, clip(x[i] - steps[i] * gradient[i], bounds))


@on_first_use
def add_in_fp64(first: int, starts: bool, total: Sums, part: Vector) -> None:
    """Add `part` to an FP64 total, or start the total with it, and leave the rounded total in `part`."""
    i = first + wp.tid()
    value = wp.float64(part[i]) + wp.where(starts, wp.float64(0.0), total[i])
    total[i] = value
    part[i] = wp.float32(value)


@on_first_use
def take_sample(first: int, x: Vector, stride: int, out: Sums) -> None:
    i = first + wp.tid()
    out[i] = wp.float64(x[i * stride])


@on_first_use
def dot(first: int, shares: Shares, x: Vector, y: Vector, out_sums: Sums) -> None:
    thread, total = first + wp.tid(), wp.float64(0.0)
    for item in range(_count_items(shares, thread, x.shape[0])):
        i = thread * shares.apart + item * shares.stride
        total += wp.float64(x[i]) * wp.float64(y[i])
    out_sums[thread] = out_sums[thread] + total


@on_first_use
def square(first: int, shares: Shares, x: Vector, weights: Vector, out_sums: Sums) -> None:
    """Sum the squares of x, times `weights` unless those are empty."""
    thread, total = first + wp.tid(), wp.float64(0.0)
    for item in range(_count_items(shares, thread, x.shape[0])):
        i = thread * shares.apart + item * shares.stride
        value = wp.float64(x[i])
        value *= value
        if weights.shape[0] > 0:
            value *= wp.float64(weights[i])
        total += value
    out_sums[thread] = out_sums[thread] + total


@on_first_use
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
    """Turn projected depths into the data term's derivative less the dual, over the root of its curvature.

    It sums twice the term: weighted squares if `open_beam` is empty, and else the deviance of the measured
    counts. `open_beam` may hold one view's worth, and `weights` may be empty.
    """
    thread, total = first + wp.tid(), wp.float64(0.0)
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


@on_first_use
def high_pass(first: int, x: Vector, length: int, stride: int, shape: wp.vec3, out: Vector) -> None:
    """Take from each line of x a two-sided exponential blur of it. `shape` is (decay, strength, gain)."""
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


@on_first_use
def line_search(first: int, scale: wp.float64, sums: Sums) -> None:
    """Find the length of a dual step, which is at most 1, and add the step's square to a total.

    `sums` holds the gain along the direction, the curvatures that it meets in the rays and in the volume
    (before `scale`), the length and that total.
    """
    curvature = sums[1] + scale * sums[2]
    sums[3] = wp.where(sums[0] < curvature, sums[0] / curvature, wp.float64(1.0))
    sums[4] = sums[4] + sums[3] * sums[3] * scale * sums[2]


@on_first_use
def ascend(
    first: int, length: Sums, ahead: float, kept: float, scale: float, direction: Vector, total: Vector
) -> None:
    """Add a step along `direction` to `total` if it is `kept`, and leave there the scaled extrapolation."""
    i = first + wp.tid()
    step = wp.float32(length[0]) * direction[i]
    total[i] = total[i] + kept * step
    direction[i] = scale * (total[i] + ahead * step)
