"""One ray in FP64: from its pixel to a clipped chord, and from sums along the chord back to the pose.

A ray is described along its major axis m, the one on which it crosses most voxels. Vectors of a chord
are in the order (m, a, b). It starts at its end with the lower m, and t is the distance from there on m.
"""

import warp as wp

wp.set_module_options({"enable_backward": False})

Twelve = wp.types.vector(12, wp.float64)
Six = wp.types.vector(6, wp.float64)

# The slots of the status.
DEPTH_FAULT, POSE_FAULT, VOLUME_FAULT = range(3)

ZERO = wp.constant(wp.float64(0.0))
HALF = wp.constant(wp.float64(0.5))
# Rounding must not decide the major axis of a ray at 45 degrees.
TIE = wp.constant(wp.float64(1 + 1e-12))
# A slope below this is the rounding of zero, as in cos(pi / 2).
PARALLEL = wp.constant(wp.float64(1e-14))
# A chord of fewer voxels is a miss, so that its reciprocal fits FP32.
SHORTEST = wp.constant(wp.float64(1e-20))


@wp.struct
class Scene:
    # A row a view: the start and the direction of pixel (0, 0), each followed by its steps per column and
    # per row; then the range of s in `start + s * direction`.
    views: wp.array2d[wp.float64]
    to_index: wp.mat33d
    origin: wp.vec3d
    size: wp.vec3i
    rows: int
    columns: int
    samples: int


@wp.struct
class Chord:
    hit: bool
    poison: wp.float64  # 0, or NaN when the ray is not finite
    major: int
    size: wp.vec3i
    stride: wp.vec3i
    low: wp.vec3d
    slope: wp.vec3d
    length: wp.float64
    high_m: wp.float64
    inverse_m: wp.float64
    mm_per_step: wp.float64
    s: wp.vec2d  # the ray parameter of each end
    face: wp.vec2i  # the axis of the face that clips each end, or -1


@wp.struct
class Integral:
    """The integral over t, and its derivatives."""

    value: wp.float64
    gradient: wp.vec3d  # the sum of grad f
    moment: wp.vec3d  # the sum of t grad f
    slide: wp.vec2d  # for moving each end along the ray, per unit of m


@wp.func
def view_pose(pose: wp.array[wp.float64], view: int) -> tuple[wp.mat33d, wp.vec3d]:
    first = wp.where(pose.shape[0] > 12, 12 * view, 0)
    rotation = wp.mat33d()
    translation = wp.vec3d()
    for i in range(3):
        translation[i] = pose[first + 9 + i]
        for j in range(3):
            rotation[i, j] = pose[first + 3 * i + j]
    return rotation, translation


@wp.func
def world_ray(scene: Scene, pose: wp.array[wp.float64], ray: int) -> tuple[wp.mat33d, wp.vec3d, wp.vec3d]:
    """Return R, the ray's start less the pose's translation, and its direction."""
    line = ray // scene.columns
    view = line // scene.rows
    row = wp.float64(line - view * scene.rows)
    column = wp.float64(ray - line * scene.columns)
    rotation, translation = view_pose(pose, view)
    numbers = scene.views[view]
    start = wp.vec3d()
    direction = wp.vec3d()
    for i in range(3):
        start[i] = numbers[i] - translation[i] + column * numbers[3 + i] + row * numbers[6 + i]
        direction[i] = numbers[9 + i] + column * numbers[12 + i] + row * numbers[15 + i]
    return rotation, start, direction


@wp.func
def major_first(xyz: wp.vec3d, major: int) -> wp.vec3d:
    # Selections, because an index that is not constant would put the vector in CUDA's local memory.
    others = wp.where(major == 1, wp.vec3d(xyz[1], xyz[0], xyz[2]), wp.vec3d(xyz[2], xyz[0], xyz[1]))
    return wp.where(major == 0, xyz, others)


@wp.func
def grid_order(mab: wp.vec3d, major: int) -> wp.vec3d:
    return wp.where(major == 2, wp.vec3d(mab[1], mab[2], mab[0]), major_first(mab, major))


@wp.func
def trace(scene: Scene, pose: wp.array[wp.float64], ray: int) -> Chord:
    rotation, world_start, world_direction = world_ray(scene, pose, ray)
    xyz = scene.to_index * (world_direction * rotation)
    chord = Chord()
    chord.major = wp.where(wp.abs(xyz[1]) > wp.abs(xyz[0]) * TIE, 1, 0)
    if wp.abs(xyz[2]) > wp.abs(wp.where(chord.major == 1, xyz[1], xyz[0])) * TIE:
        chord.major = 2
    direction = major_first(xyz, chord.major)
    start = major_first(scene.to_index * (world_start * rotation - scene.origin), chord.major)
    size = major_first(wp.vec3d(scene.size), chord.major)
    chord.size = wp.vec3i(size)
    strides = wp.vec3i(1, scene.size[0], scene.size[0] * scene.size[1])
    chord.stride = wp.vec3i(major_first(wp.vec3d(strides), chord.major))
    chord.poison = wp.dot(start + direction, wp.vec3d(ZERO))

    view = ray // (scene.rows * scene.columns)
    near = scene.views[view, 18]
    far = scene.views[view, 19]
    near_face = int(-1)
    far_face = int(-1)
    inside = bool(True)
    for i in range(3):
        below = -HALF - start[i]
        above = size[i] - HALF - start[i]
        if wp.abs(direction[i]) <= wp.abs(direction[0]) * PARALLEL:
            direction[i] = ZERO
            inside = inside and below <= ZERO and above >= ZERO
        else:
            enter = wp.min(below / direction[i], above / direction[i])
            leave = wp.max(below / direction[i], above / direction[i])
            if enter > near:
                near = enter
                near_face = i
            if leave < far:
                far = leave
                far_face = i
    length = (far - near) * wp.abs(direction[0])
    chord.hit = inside and length > SHORTEST and chord.poison == ZERO
    if chord.hit:
        rising = direction[0] > ZERO
        chord.s = wp.where(rising, wp.vec2d(near, far), wp.vec2d(far, near))
        chord.face = wp.where(rising, wp.vec2i(near_face, far_face), wp.vec2i(far_face, near_face))
        top = size - wp.vec3d(HALF)
        low = wp.min(wp.max(start + chord.s[0] * direction, wp.vec3d(-HALF)), top)
        # Ends on the major faces are set exactly, so that Joseph's end pieces are then empty.
        chord.low = wp.vec3d(wp.where(chord.face[0] == 0, -HALF, low[0]), low[1], low[2])
        chord.length = wp.min(length, size[0])
        chord.high_m = wp.where(chord.face[1] == 0, top[0], wp.min(chord.low[0] + chord.length, top[0]))
        chord.inverse_m = wp.float64(1.0) / direction[0]
        chord.slope = wp.vec3d(
            wp.float64(1.0), direction[1] * chord.inverse_m, direction[2] * chord.inverse_m
        )
        chord.mm_per_step = wp.length(world_direction) * wp.abs(chord.inverse_m)
    return chord


@wp.func
def across_ray(chord: Chord, sums: wp.vec3d) -> wp.vec3d:
    """Samples keep their m, so moving the ray along m moves them sideways, against its slope."""
    return wp.vec3d(-chord.slope[1] * sums[1] - chord.slope[2] * sums[2], sums[1], sums[2])


@wp.func
def end_push(chord: Chord, face: int, slide: wp.float64) -> wp.vec3d:
    """A free end follows the ray. A clipped end stays on its face, so it slides along the ray."""
    if face == 0:
        return wp.vec3d()
    if face == 1:
        return wp.vec3d(slide, -slide / chord.slope[1], ZERO)
    if face == 2:
        return wp.vec3d(slide, ZERO, -slide / chord.slope[2])
    return wp.vec3d(slide, ZERO, ZERO)


# region book:projection-moving-bounds
@wp.func
def pose_partials(
    scene: Scene, pose: wp.array[wp.float64], ray: int, chord: Chord, integral: Integral
) -> Twelve:
    """Return the depth's partials with respect to R, row-major and unconstrained, and t."""
    low_push = end_push(chord, chord.face[0], integral.slide[0])
    high_push = end_push(chord, chord.face[1], integral.slide[1])
    by_start = across_ray(chord, integral.gradient) + low_push + high_push
    by_direction = (
        across_ray(chord, chord.s[0] * integral.gradient + chord.inverse_m * integral.moment)
        + chord.s[0] * low_push
        + chord.s[1] * high_push
        - wp.vec3d(integral.value * chord.inverse_m, ZERO, ZERO)
    )
    by_start = chord.mm_per_step * (grid_order(by_start, chord.major) * scene.to_index)
    by_direction = chord.mm_per_step * (grid_order(by_direction, chord.major) * scene.to_index)

    rotation, start, direction = world_ray(scene, pose, ray)
    by_translation = -(rotation * by_start)
    partials = Twelve()
    for i in range(3):
        partials[9 + i] = by_translation[i]
        for j in range(3):
            partials[3 * i + j] = start[i] * by_start[j] + direction[i] * by_direction[j]
    return partials


# endregion book:projection-moving-bounds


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
