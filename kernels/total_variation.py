"""The two halves of a dual step towards the proximal point of total variation."""

from functools import cache

import warp as wp

from dpt.kernels.lazy import on_first_use
from dpt.kernels.simd import simd_kernel, simd_options
from dpt.kernels.solvers import clip

# Outside the support, steps and slopes are both zero.
LEAST_REACH = 1e-30


@wp.struct
class Fields:
    """Flat volumes, with `sizes` and `scales` along x, y and z.

    A dual's entries on the last plane of its axis stay zero. With `descends`, `target` comes in as a
    gradient, and the step against it from `volume` takes its place. A voxel whose step is zero stays zero.
    """

    volume: wp.array[wp.float32]
    target: wp.array[wp.float32]
    steps: wp.array[wp.float32]
    dual_x: wp.array[wp.float32]
    dual_y: wp.array[wp.float32]
    dual_z: wp.array[wp.float32]
    sizes: wp.vec3i
    scales: wp.vec3
    bounds: wp.vec2
    rate: float
    weight: float
    descends: bool


@on_first_use
def tv_primal(first: int, f: Fields) -> None:
    i = first + wp.tid()
    plane = f.sizes[0] * f.sizes[1]
    change = wp.vec3(f.dual_x[i], f.dual_y[i], f.dual_z[i])
    # The entry before the start of a row or a plane is on a last plane, so it is zero.
    if i >= 1:
        change[0] -= f.dual_x[i - 1]
    if i >= f.sizes[0]:
        change[1] -= f.dual_y[i - f.sizes[0]]
    if i >= plane:
        change[2] -= f.dual_z[i - plane]
    if f.descends:
        f.target[i] = f.volume[i] - f.steps[i] * f.target[i]
    value = f.target[i] + f.steps[i] * wp.dot(f.scales, change)
    f.volume[i] = wp.where(f.steps[i] == 0.0, 0.0, clip(value, f.bounds))


# region book:tv-dual
@on_first_use
def tv_dual(first: int, f: Fields) -> None:
    i = first + wp.tid()
    plane = f.sizes[0] * f.sizes[1]
    x = wp.where(i % f.sizes[0] + 1 < f.sizes[0], i + 1, i)
    y = wp.where(i % plane + f.sizes[0] < plane, i + f.sizes[0], i)
    z = wp.where(i // plane + 1 < f.sizes[2], i + plane, i)
    slope = wp.cw_mul(f.scales, wp.vec3(f.volume[x], f.volume[y], f.volume[z]) - wp.vec3(f.volume[i]))
    reach = f.steps[i] + wp.max(f.steps[x], wp.max(f.steps[y], f.steps[z]))
    moved = wp.vec3(f.dual_x[i], f.dual_y[i], f.dual_z[i]) + f.rate / wp.max(reach, LEAST_REACH) * slope
    moved *= f.weight / wp.max(f.weight, wp.length(moved))
    f.dual_x[i] = moved[0]
    f.dual_y[i] = moved[1]
    f.dual_z[i] = moved[2]


# endregion book:tv-dual


@cache
def simd_half_step_kernel() -> wp.Kernel:
    """Both halves share one kernel, so that there is one module to compile."""

    @simd_kernel(
        "dpt::tv::half_step(ticket, {f.target.data, f.steps.data, {f.dual_x.data, f.dual_y.data, "
        "f.dual_z.data}, f.volume.data, f.sizes, f.scales, f.bounds, f.rate, f.weight, f.descends}, "
        "is_dual);",
        simd_options("total_variation.h", LEAST_REACH=LEAST_REACH),
    )
    def simd_tv_half_step(f: Fields, is_dual: bool) -> None: ...

    return simd_tv_half_step
