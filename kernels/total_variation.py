"""The two halves of a dual step towards the proximal point of total variation.

`dual` holds three volumes, one for each of x, y and z. An entry on the last plane of its axis stays zero.
With `descends`, `target` comes in as a gradient, and the step against it from `volume` takes its place.
"""

from functools import cache

import warp as wp

from dpt.kernels.simd import simd_options


@cache
def primal_kernel() -> wp.Kernel:
    @wp.kernel(module="unique", enable_backward=False)
    def tv_primal(
        first: int,
        target: wp.array[wp.float32],
        steps: wp.array[wp.float32],
        dual_x: wp.array[wp.float32],
        dual_y: wp.array[wp.float32],
        dual_z: wp.array[wp.float32],
        sizes: wp.vec3i,
        scales: wp.vec3,
        volume: wp.array[wp.float32],
        descends: bool,
    ) -> None:
        i = first + wp.tid()
        plane = sizes[0] * sizes[1]
        change = wp.vec3(dual_x[i], dual_y[i], dual_z[i])
        # The entry before the start of a row or a plane is on a last plane, so it is zero.
        if i >= 1:
            change[0] -= dual_x[i - 1]
        if i >= sizes[0]:
            change[1] -= dual_y[i - sizes[0]]
        if i >= plane:
            change[2] -= dual_z[i - plane]
        if descends:
            target[i] = volume[i] - steps[i] * target[i]
        value = target[i] + steps[i] * wp.dot(scales, change)
        volume[i] = wp.where(value < 0.0, 0.0, value)

    return tv_primal


@cache
def dual_kernel() -> wp.Kernel:
    # region book:tv-dual
    @wp.kernel(module="unique", enable_backward=False)
    def tv_dual(
        first: int,
        volume: wp.array[wp.float32],
        steps: wp.array[wp.float32],
        dual_x: wp.array[wp.float32],
        dual_y: wp.array[wp.float32],
        dual_z: wp.array[wp.float32],
        sizes: wp.vec3i,
        scales: wp.vec3,
        rate: float,
        weight: float,
    ) -> None:
        i = first + wp.tid()
        plane = sizes[0] * sizes[1]
        x = wp.where(i % sizes[0] + 1 < sizes[0], i + 1, i)
        y = wp.where(i % plane + sizes[0] < plane, i + sizes[0], i)
        z = wp.where(i // plane + 1 < sizes[2], i + plane, i)
        slope = wp.cw_mul(scales, wp.vec3(volume[x], volume[y], volume[z]) - wp.vec3(volume[i]))
        reach = steps[i] + wp.max(steps[x], wp.max(steps[y], steps[z]))
        moved = wp.vec3(dual_x[i], dual_y[i], dual_z[i]) + rate / reach * slope
        moved *= weight / wp.max(weight, wp.length(moved))
        dual_x[i] = moved[0]
        dual_y[i] = moved[1]
        dual_z[i] = moved[2]

    # endregion book:tv-dual
    return tv_dual


@cache
def simd_half_step_kernel() -> wp.Kernel:
    """Both halves share one kernel, so that there is one module to compile."""

    @wp.func_native(
        "dpt::tv::half_step(ticket, {target.data, steps.data, {dual_x.data, dual_y.data, dual_z.data},"
        " volume.data, sizes, scales, rate, weight, descends}, is_dual);"
    )
    def half_step(
        ticket: wp.array[wp.int64],
        target: wp.array[wp.float32],
        steps: wp.array[wp.float32],
        dual_x: wp.array[wp.float32],
        dual_y: wp.array[wp.float32],
        dual_z: wp.array[wp.float32],
        sizes: wp.vec3i,
        scales: wp.vec3,
        volume: wp.array[wp.float32],
        rate: float,
        weight: float,
        is_dual: bool,
        descends: bool,
    ) -> None: ...

    @wp.kernel(module="unique", module_options=simd_options("total_variation.h"))
    def simd_tv_half_step(
        worker: int,
        ticket: wp.array[wp.int64],
        target: wp.array[wp.float32],
        steps: wp.array[wp.float32],
        dual_x: wp.array[wp.float32],
        dual_y: wp.array[wp.float32],
        dual_z: wp.array[wp.float32],
        sizes: wp.vec3i,
        scales: wp.vec3,
        volume: wp.array[wp.float32],
        rate: float,
        weight: float,
        is_dual: bool,
        descends: bool,
    ) -> None:
        half_step(
            ticket,
            target,
            steps,
            dual_x,
            dual_y,
            dual_z,
            sizes,
            scales,
            volume,
            rate,
            weight,
            is_dual,
            descends,
        )

    return simd_tv_half_step
