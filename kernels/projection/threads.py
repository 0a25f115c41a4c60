"""The projector's kernels with one thread per ray, for CUDA and for the portable back end.

Each view has a whole number of warps, and threads beyond its pixels only help the others.
The voxels are an argument of their own, since CUDA would read their address from the task at every step.
"""

from functools import cache

import warp as wp

from dpt.kernels.indexing import Twelve, conceal
from dpt.kernels.lanes import lane_count
from dpt.kernels.projection.cameras import (
    ZERO,
    Camera,
    Ray,
    Scene,
    cast_ray,
    local_gradient,
    pose_partials,
    read_camera,
    read_pose,
    view_partials,
)
from dpt.kernels.projection.rays import DEPTH_FAULT, POSE_FAULT, VOLUME_FAULT, Chord, ray_gradient, trace
from dpt.kernels.projection.rules import line_type, make_rule
from dpt.kernels.projection.sampling import LabelSums, make_box
from dpt.kernels.projection.task import Task
from dpt.kernels.projection.traversal import integrator
from dpt.kernels.reductions import GROUP, add_block_sum

wp.set_module_options({"enable_backward": False})


@wp.struct
class Pixel:
    exists: bool
    view: int
    row: int
    column: int
    number: int  # of its ray, among all views


@wp.func
def read_ray(single: wp.array[wp.float32], wide: wp.array[wp.float64], pixel: Pixel) -> wp.float64:
    if not pixel.exists:
        return ZERO
    if single.shape[0] > 0:
        return wp.float64(single[pixel.number])
    return wide[pixel.number]


@wp.func
def write_ray(single: wp.array[wp.float32], wide: wp.array[wp.float64], ray: int, value: wp.float64) -> bool:
    """Store a value if either array is given, and return whether it is finite as stored."""
    if single.shape[0] > 0:
        single[ray] = wp.float32(value)
        return wp.isfinite(wp.float32(value))
    if wide.shape[0] > 0:
        wide[ray] = value
    return wp.isfinite(value)


@wp.func
def split_thread(scene: Scene, thread: int) -> tuple[int, int]:
    """Return a thread's view, and its index within the view."""
    per_view = ((scene.rows * scene.columns - 1) // lane_count() + 1) * lane_count()
    view = thread // per_view
    return view, thread - view * per_view


@wp.func
def find_pixel(scene: Scene, pose: wp.array[wp.float64], view: int, index: int) -> tuple[Pixel, Camera]:
    """Consecutive threads follow the detector's axis that moves further along x, as memory does."""
    pixels = scene.rows * scene.columns
    within = wp.min(index, pixels - 1)
    camera = read_camera(scene, pose, view, within)
    x_axis = camera.rotation * scene.to_index[0]
    down = wp.abs(wp.dot(x_axis, camera.row_step)) > wp.abs(wp.dot(x_axis, camera.column_step))
    length = wp.where(down, scene.rows, scene.columns)
    slow = within // length
    row = wp.where(down, within - slow * length, slow)
    column = wp.where(down, slow, within - slow * length)
    return Pixel(index < pixels, view, row, column, view * pixels + row * scene.columns + column), camera


@wp.func
def reread_camera(scene: Scene, pose: wp.array[wp.float64], pixel: Pixel) -> Camera:
    """Reading the camera again after the march frees the fifty registers that would hold it throughout."""
    return read_camera(scene, pose, conceal(pixel.view), pixel.column)


@wp.func
def ray_of(camera: Camera, pixel: Pixel) -> Ray:
    return cast_ray(camera, wp.float64(pixel.row), wp.float64(pixel.column))


@wp.func
def trace_if(wanted: bool, scene: Scene, camera: Camera, pixel: Pixel) -> Chord:
    chord = trace(scene, camera, ray_of(camera, pixel))
    chord.hit = chord.hit and wanted
    return chord


@wp.func
def nan_unless(finite: bool) -> wp.float64:
    return wp.where(finite, ZERO, wp.float64(wp.nan))


@cache
def depth_kernel(rule: str, real: type, labelled: bool = False) -> wp.Kernel:
    """Writes the depths and, if `labelled`, adds to the lengths in the labels."""
    integrate, Line, vec3 = integrator(rule, real, "sum"), line_type(real), wp.types.vector(3, real)
    Sums, list_steps, take_step, finish = (
        make_rule(rule, real, LabelSums, True, False) if labelled else [None] * 4
    )

    @wp.kernel(module="unique", enable_backward=False)
    def depths(first: int, scene: Scene, task: Task, mu: wp.array[wp.float32]) -> None:
        view, index = split_thread(scene, first + wp.tid())
        pixel, camera = find_pixel(scene, task.pose, view, index)
        chord = trace_if(pixel.exists, scene, camera, pixel)
        depth = chord.mm_per_step * integrate(mu, scene, chord, ZERO).value + nan_unless(chord.finite)
        if pixel.exists and not write_ray(task.out_values32, task.out_values64, pixel.number, depth):
            task.out_status[DEPTH_FAULT] = 1
        if wp.static(labelled):
            if not chord.hit:
                return
            pixels, box = scene.rows * scene.columns, make_box(scene.size, chord.major)
            place = pixel.number + view * (task.out_lengths.shape[0] // scene.beams.shape[0] - pixels)
            sums = LabelSums(task.labels, task.channels, task.out_lengths, place, pixels)
            steps, pitch = list_steps(chord, scene.samples)
            line = Line(
                vec3(chord.low), vec3(chord.slope), real(chord.length), real(pitch), real(chord.mm_per_step)
            )
            for k in range(steps[0], steps[1]):
                take_step(sums, box, line, k)
            finish(sums, box, chord, line, Sums())

    return depths


@cache
def _differentiator(rule: str, real: type) -> wp.Function:
    integrate = integrator(rule, real, "gradient")

    @wp.func
    def differentiate(
        scene: Scene, mu: wp.array[wp.float32], chord: Chord, seed: wp.float64
    ) -> tuple[wp.float64, Ray]:
        """Return the depth, and `seed` times its gradient for the ray."""
        integral = integrate(mu, scene, chord, ZERO)
        fault = nan_unless(chord.finite)
        gradient = Ray(wp.vec3d(fault), wp.vec3d(fault))
        if chord.hit and seed != ZERO:
            unit = ray_gradient(scene, chord, integral)
            gradient = Ray(seed * unit.start, seed * unit.direction)
        return chord.mm_per_step * integral.value + fault, gradient

    return differentiate


@cache
def partials_kernel(rule: str, real: type) -> wp.Kernel:
    """A tiled kernel: each block sums the partials of GROUP rays of one view, into each output given."""
    differentiate = _differentiator(rule, real)

    @wp.kernel(module="unique", enable_backward=False)
    def block_partials(scene: Scene, task: Task, mu: wp.array[wp.float32]) -> None:
        block, lane = wp.tid()
        blocks = (scene.rows * scene.columns - 1) // GROUP + 1
        view = block // blocks
        # A block on the CPU may have fewer lanes than rays.
        for turn in range(GROUP // wp.block_dim()):
            index = (block - view * blocks) * GROUP + turn * wp.block_dim() + lane
            pixel, camera = find_pixel(scene, task.pose, view, index)
            seed = read_ray(task.seeds32, task.seeds64, pixel)
            chord = trace_if(seed != ZERO, scene, camera, pixel)
            depth, gradient = differentiate(scene, mu, chord, seed)
            camera = reread_camera(scene, task.pose, pixel)
            ray = ray_of(camera, pixel)
            if task.out_pose_sums.shape[0] > 0:
                add_block_sum(
                    pose_partials(camera, ray, gradient), block, lane, turn == 0, task.out_pose_sums
                )
            if task.out_view_sums.shape[0] > 0:
                row, column = wp.float64(pixel.row), wp.float64(pixel.column)
                partials = view_partials(camera, row, column, ray, gradient, seed * depth)
                add_block_sum(partials, block, lane, turn == 0, task.out_view_sums)

    return block_partials


@wp.func
def tangent_of(partials: Twelve, tangents: wp.array[wp.float64], view: int) -> wp.float64:
    """Return the change along twelve tangents, given once or once per view; none stand for zeros."""
    change = wp.float64(0.0)
    if tangents.shape[0] > 0:
        for k in range(12):
            change += partials[k] * tangents[wp.where(tangents.shape[0] > 12, 12 * view, 0) + k]
    return change


@cache
def ray_derivative_kernel(rule: str, real: type) -> wp.Kernel:
    """Writes six sensitivities per ray and the depths, or adds six end gradients, or writes a tangent."""
    differentiate = _differentiator(rule, real)

    # region book:projection-pose-sensitivities
    @wp.kernel(module="unique", enable_backward=False)
    def ray_derivatives(first: int, scene: Scene, task: Task, mu: wp.array[wp.float32]) -> None:
        view, index = split_thread(scene, first + wp.tid())
        pixel, camera = find_pixel(scene, task.pose, view, index)
        seeded = task.out_six.shape[0] > 0
        seed = wp.float64(1.0)
        if seeded:
            seed = read_ray(task.seeds32, task.seeds64, pixel)
        value, gradient = differentiate(scene, mu, trace_if(pixel.exists, scene, camera, pixel), seed)
        if not pixel.exists:
            return
        camera = reread_camera(scene, task.pose, pixel)
        ray = ray_of(camera, pixel)
        by_pose = pose_partials(camera, ray, gradient)
        six = local_gradient(camera.rotation, by_pose)
        change = tangent_of(by_pose, task.d_pose, view)
        if not seeded or scene.beams.shape[0] == 0:
            row, column = wp.float64(pixel.row), wp.float64(pixel.column)
            by_view = view_partials(camera, row, column, ray, gradient, seed * value)
            if not seeded:
                value = change + tangent_of(by_view, task.d_views, view)
            else:
                for k in range(6):
                    six[k] = task.out_six[6 * pixel.number + k] + by_view[k]
        if seeded:
            for k in range(6):
                task.out_six[6 * pixel.number + k] = six[k]
        if not write_ray(task.out_values32, task.out_values64, pixel.number, value) or not wp.isfinite(six):
            task.out_status[POSE_FAULT] = 1

    # endregion book:projection-pose-sensitivities

    return ray_derivatives


@cache
def volume_kernel(rule: str, real: type, stored: type = wp.float32) -> wp.Kernel:
    scatter = integrator(rule, real, "scatter", stored)

    @wp.kernel(module="unique", enable_backward=False)
    def volume_vjp(first: int, scene: Scene, task: Task, out_mu: wp.array[stored]) -> None:
        view, index = split_thread(scene, first + wp.tid())
        pixel, camera = find_pixel(scene, task.pose, view, index)
        seed = read_ray(task.seeds32, task.seeds64, pixel)
        chord = trace_if(seed != ZERO, scene, camera, pixel)
        if not chord.finite:
            task.out_status[VOLUME_FAULT] = 1
        scatter(out_mu, scene, chord, seed * chord.mm_per_step)

    return volume_vjp


@wp.kernel(module="unique", enable_backward=False)
def add_rounded(first: int, sums: wp.array[wp.float64], out_mu: wp.array[wp.float32]) -> None:
    voxel = first + wp.tid()
    out_mu[voxel] = wp.float32(wp.float64(out_mu[voxel]) + sums[voxel])


@wp.kernel(module="unique", enable_backward=False)
def finish_sums(
    first: int,
    pose: wp.array[wp.float64],
    sums: wp.array2d[wp.float64],
    local: bool,
    accumulate: bool,
    out_gradient: wp.array[wp.float64],
    out_status: wp.array[wp.int32],
) -> None:
    """Write each row of twelve summed partials, or for a pose their six local derivatives."""
    index = first + wp.tid()
    values = Twelve()
    for k in range(12):
        values[k] = sums[index, k]
    count = int(12)
    if local:
        rotation, _translation = read_pose(pose, index)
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
                out_status[POSE_FAULT] = 1
