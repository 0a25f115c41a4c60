"""From a pixel to its ray in the world, and from a ray's gradient back to the pose and the view.

A view is twelve numbers: the source (or a parallel beam's direction), the centre of pixel (0, 0), and the
steps per column and per row. An explicit ray is six: its start and its end.
"""

import warp as wp

from dpt.kernels.indexing import Twelve, read_vector

wp.set_module_options({"enable_backward": False})

Six = wp.types.vector(6, wp.float64)

ZERO = wp.constant(wp.float64(0.0))
ONE = wp.constant(wp.float64(1.0))


@wp.struct
class Scene:
    """The views and the grid."""

    cameras: wp.array[wp.float64]  # twelve numbers per view, or six per explicit ray
    # For each view: 1 for a parallel beam, else 0; and the curvature of its rows in 1/mm. Explicit rays have
    # no entry, and count as one view with one row.
    beams: wp.array[wp.vec2d]
    to_index: wp.mat33d
    origin: wp.vec3d
    size: wp.vec3i
    rows: int
    columns: int
    samples: int


@wp.struct
class Camera:
    """One view and its pose."""

    rotation: wp.mat33d
    translation: wp.vec3d
    beam: wp.vec3d
    origin: wp.vec3d
    column_step: wp.vec3d
    row_step: wp.vec3d
    parallel: bool
    curvature: wp.float64


@wp.struct
class Ray:
    """The points `start + s * direction`, less the pose's translation: s from 0 to 1, or the whole line."""

    start: wp.vec3d
    direction: wp.vec3d


@wp.struct
class Arc:
    """Where a column lies on a cylindrical detector, in the frame of column 0."""

    tangent: wp.vec3d
    normal: wp.vec3d  # toward the axis
    inverse_area: wp.float64  # the normal is this times cross(column_step, row_step)
    sine: wp.float64
    versine: wp.float64  # 1 - cosine


@wp.func
def read_pose(pose: wp.array[wp.float64], view: int) -> tuple[wp.mat33d, wp.vec3d]:
    first = wp.where(pose.shape[0] > 12, 12 * view, 0)
    rotation = wp.matrix_from_rows(
        read_vector(pose, first), read_vector(pose, first + 3), read_vector(pose, first + 6)
    )
    return rotation, read_vector(pose, first + 9)


@wp.func
def read_camera(scene: Scene, pose: wp.array[wp.float64], view: int, pixel: int) -> Camera:
    """An explicit ray is read as a view whose pixels all lie at its end."""
    camera = Camera()
    rotation, translation = read_pose(pose, view)
    camera.rotation = rotation
    camera.translation = translation
    explicit = scene.beams.shape[0] == 0
    first = wp.where(explicit, 6 * pixel, 12 * view)
    camera.beam = read_vector(scene.cameras, first)
    camera.origin = read_vector(scene.cameras, first + 3)
    if not explicit:
        camera.column_step = read_vector(scene.cameras, first + 6)
        camera.row_step = read_vector(scene.cameras, first + 9)
        constants = scene.beams[view]
        camera.parallel = constants[0] != ZERO
        camera.curvature = constants[1]
    return camera


@wp.func
def sine_and_cosine(angle: wp.float64) -> wp.vec2d:
    """Hold to rounding within [-pi, pi]. CUDA's own functions would need local memory for large angles."""
    square = angle * angle
    result = wp.vec2d(ONE)
    for n in range(28, 0, -2):
        factors = wp.vec2d(wp.float64(wp.static(1 / (n * (n + 1)))), wp.float64(wp.static(1 / (n * (n - 1)))))
        result = wp.vec2d(ONE) - square * wp.cw_mul(factors, result)
    return wp.vec2d(angle * result[0], result[1])


@wp.func
def find_arc(camera: Camera, column: wp.float64) -> Arc:
    arc = Arc()
    pitch = wp.length(camera.column_step)
    across = wp.cross(camera.column_step, camera.row_step)
    arc.tangent = camera.column_step / pitch
    arc.inverse_area = wp.where(wp.dot(across, camera.beam - camera.origin) < ZERO, -ONE, ONE) / wp.length(
        across
    )
    arc.normal = arc.inverse_area * across
    half = sine_and_cosine(wp.float64(0.5) * column * pitch * camera.curvature)
    arc.sine = wp.float64(2.0) * half[0] * half[1]
    arc.versine = wp.float64(2.0) * half[0] * half[0]
    return arc


@wp.func
def cast_ray(camera: Camera, row: wp.float64, column: wp.float64) -> Ray:
    offset = column * camera.column_step
    if camera.curvature != ZERO:
        arc = find_arc(camera, column)
        offset = (arc.sine * arc.tangent + arc.versine * arc.normal) / camera.curvature
    offset += row * camera.row_step
    if camera.parallel:
        return Ray(camera.origin - camera.translation + offset, camera.beam)
    return Ray(camera.beam - camera.translation, camera.origin - camera.beam + offset)


@wp.func
def pose_partials(camera: Camera, ray: Ray, gradient: Ray) -> Twelve:
    """Return the partials for R, row-major and unconstrained, and t. `gradient` is in the object frame."""
    by_translation = -(camera.rotation * gradient.start)
    partials = Twelve()
    for i in range(3):
        partials[9 + i] = by_translation[i]
        for j in range(3):
            partials[3 * i + j] = ray.start[i] * gradient.start[j] + ray.direction[i] * gradient.direction[j]
    return partials


@wp.func
def view_partials(
    camera: Camera, row: wp.float64, column: wp.float64, ray: Ray, gradient: Ray, depth: wp.float64
) -> Twelve:
    """Return the partials for the view's numbers. Unlike a pose, they can change the ray's length."""
    by_start = camera.rotation * gradient.start
    by_direction = camera.rotation * gradient.direction
    if depth != ZERO:
        by_direction += ray.direction * (depth / wp.length_sq(ray.direction))
    by_beam = wp.where(camera.parallel, by_direction, by_start - by_direction)
    by_pixel = wp.where(camera.parallel, by_start, by_direction)
    by_column = column * by_pixel
    by_row = row * by_pixel
    if camera.curvature != ZERO:
        # The column step sets the angle and the tangent, and both steps set the normal.
        arc = find_arc(camera, column)
        along = wp.dot(by_pixel, arc.tangent)
        inward = wp.dot(by_pixel, arc.normal)
        by_across = (by_pixel - inward * arc.normal) * (arc.inverse_area * arc.versine / camera.curvature)
        by_column = (
            arc.tangent * (column * ((ONE - arc.versine) * along + arc.sine * inward))
            + (by_pixel - along * arc.tangent)
            * (arc.sine / (camera.curvature * wp.length(camera.column_step)))
            + wp.cross(camera.row_step, by_across)
        )
        by_row += wp.cross(by_across, camera.column_step)
    partials = Twelve()
    for i in range(3):
        partials[i] = by_beam[i]
        partials[3 + i] = by_pixel[i]
        partials[6 + i] = by_column[i]
        partials[9 + i] = by_row[i]
    return partials


@wp.func
def local_gradient(rotation: wp.mat33d, partials: Twelve) -> Six:
    """Convert twelve partials into the gradient for `pose @ exp(delta^)`."""
    local = Six()
    for i in range(3):
        row = wp.vec3d(rotation[i, 0], rotation[i, 1], rotation[i, 2])
        turn = wp.cross(wp.vec3d(partials[3 * i], partials[3 * i + 1], partials[3 * i + 2]), row)
        for k in range(3):
            local[k] = local[k] + row[k] * partials[9 + i]
            local[3 + k] = local[3 + k] + turn[k]
    return local
