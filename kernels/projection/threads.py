"""The projector's kernels with a thread a ray, for CUDA and for the portable back end.

Values a ray come as an FP32 and an FP64 array of which one is given, so precision needs no variants.
"""

from functools import cache

import warp as wp

from dpt.kernels.projection.rays import ZERO, Scene, Twelve, local_gradient, pose_partials, trace, view_pose
from dpt.kernels.projection.rules import integrator
from dpt.kernels.reductions import GROUP, store_block_sum

wp.set_module_options({"enable_backward": False})


@wp.func
def read_ray(single: wp.array[wp.float32], wide: wp.array[wp.float64], ray: int) -> wp.float64:
    if single.shape[0] > 0:
        return wp.float64(single[ray])
    return wide[ray]


@wp.func
def write_ray(single: wp.array[wp.float32], wide: wp.array[wp.float64], ray: int, value: wp.float64) -> bool:
    """Store a value if either array is given, and return whether it is finite as stored."""
    if single.shape[0] > 0:
        single[ray] = wp.float32(value)
        return wp.isfinite(wp.float32(value))
    if wide.shape[0] > 0:
        wide[ray] = value
    return wp.isfinite(value)


@cache
def depth_kernel(rule: str, real: type) -> wp.Kernel:
    integrate = integrator(rule, real, "sum")

    @wp.kernel(module="unique", enable_backward=False)
    def depths(
        first: int,
        scene: Scene,
        pose: wp.array[wp.float64],
        mu: wp.array[wp.float32],
        out_depths32: wp.array[wp.float32],
        out_depths64: wp.array[wp.float64],
        out_status: wp.array[wp.int32],
    ) -> None:
        ray = first + wp.tid()
        chord = trace(scene, pose, ray)
        depth = chord.poison
        if chord.hit:
            depth = chord.mm_per_step * integrate(mu, chord, scene.samples, ZERO).value
        if not write_ray(out_depths32, out_depths64, ray, depth):
            out_status[0] = 1

    return depths


@cache
def ray_derivatives(rule: str, real: type) -> wp.Function:
    integrate = integrator(rule, real, "gradient")

    @wp.func
    def depth_and_partials(
        scene: Scene, pose: wp.array[wp.float64], mu: wp.array[wp.float32], ray: int, seed: wp.float64
    ) -> tuple[wp.float64, Twelve]:
        chord = trace(scene, pose, ray)
        depth = chord.poison
        partials = Twelve(chord.poison)
        if chord.hit:
            integral = integrate(mu, chord, scene.samples, ZERO)
            depth = chord.mm_per_step * integral.value
            if seed != ZERO:
                partials = seed * pose_partials(scene, pose, ray, chord, integral)
        return depth, partials

    return depth_and_partials


@cache
def partials_kernel(rule: str, real: type) -> wp.Kernel:
    """A tiled kernel: each block sums the twelve partials of GROUP rays of one view."""
    derivatives = ray_derivatives(rule, real)

    @wp.kernel(module="unique", enable_backward=False)
    def block_partials(
        scene: Scene,
        pose: wp.array[wp.float64],
        mu: wp.array[wp.float32],
        seeds32: wp.array[wp.float32],
        seeds64: wp.array[wp.float64],
        out_partials: wp.array2d[wp.float64],
    ) -> None:
        block, lane = wp.tid()
        pixels = scene.rows * scene.columns
        blocks = (pixels - 1) // GROUP + 1
        view = block // blocks
        first = (block - view * blocks) * GROUP
        sums = Twelve()
        for offset in range(lane, wp.min(GROUP, pixels - first), wp.block_dim()):
            ray = view * pixels + first + offset
            seed = read_ray(seeds32, seeds64, ray)
            if seed != ZERO:
                _depth, partials = derivatives(scene, pose, mu, ray, seed)
                sums += partials
        store_block_sum(sums, block, lane, out_partials)

    return block_partials


@cache
def sensitivity_kernel(rule: str, real: type) -> wp.Kernel:
    derivatives = ray_derivatives(rule, real)

    # region book:projection-pose-sensitivities
    @wp.kernel(module="unique", enable_backward=False)
    def sensitivities(
        first: int,
        scene: Scene,
        pose: wp.array[wp.float64],
        mu: wp.array[wp.float32],
        seeds32: wp.array[wp.float32],
        seeds64: wp.array[wp.float64],
        out_depths32: wp.array[wp.float32],
        out_depths64: wp.array[wp.float64],
        out_jacobian: wp.array[wp.float64],
        out_status: wp.array[wp.int32],
    ) -> None:
        ray = first + wp.tid()
        depth, partials = derivatives(scene, pose, mu, ray, read_ray(seeds32, seeds64, ray))
        rotation, _translation = view_pose(pose, ray // (scene.rows * scene.columns))
        local = local_gradient(rotation, partials)
        for axis in range(6):
            out_jacobian[6 * ray + axis] = local[axis]
        if not write_ray(out_depths32, out_depths64, ray, depth) or not wp.isfinite(local):
            out_status[1] = 1

    # endregion book:projection-pose-sensitivities

    return sensitivities


@cache
def volume_kernel(rule: str, real: type) -> wp.Kernel:
    scatter = integrator(rule, real, "scatter")

    @wp.kernel(module="unique", enable_backward=False)
    def volume_vjp(
        first: int,
        scene: Scene,
        pose: wp.array[wp.float64],
        seeds32: wp.array[wp.float32],
        seeds64: wp.array[wp.float64],
        out_mu: wp.array[wp.float32],
        out_status: wp.array[wp.int32],
    ) -> None:
        ray = first + wp.tid()
        chord = trace(scene, pose, ray)
        seed = read_ray(seeds32, seeds64, ray)
        if chord.poison != ZERO:
            out_status[2] = 1
        if chord.hit and seed != ZERO:
            scatter(out_mu, chord, scene.samples, seed * chord.mm_per_step)

    return volume_vjp


@wp.kernel(module="unique", enable_backward=False)
def finish_pose(
    first: int,
    pose: wp.array[wp.float64],
    sums: wp.array2d[wp.float64],
    local: bool,
    accumulate: bool,
    out_gradient: wp.array[wp.float64],
    out_status: wp.array[wp.int32],
) -> None:
    """Write each pose's twelve summed partials, or their six local derivatives."""
    index = first + wp.tid()
    values = Twelve()
    for k in range(12):
        values[k] = sums[index, k]
    count = int(12)
    if local:
        rotation, _translation = view_pose(pose, index)
        six = local_gradient(rotation, values)
        count = 6
        for k in range(6):
            values[k] = six[k]
    for k in range(12):
        if k < count:
            value = values[k]
            if accumulate:
                value += out_gradient[count * index + k]
            out_gradient[count * index + k] = value
            if not wp.isfinite(value):
                out_status[1] = 1
