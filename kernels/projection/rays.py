"""One ray in FP64: from the world to a clipped chord, and from sums along the chord back to the ray.

A ray is described along its major axis m, the one on which it crosses most voxels. Vectors of a chord
are in the order (m, a, b). It starts at its end with the lower m, and t is the distance from there on m.
"""

import warp as wp

from dpt.kernels.projection.cameras import ONE, ZERO, Camera, Ray
from dpt.kernels.projection.cameras import Scene as Scene

wp.set_module_options({"enable_backward": False})

# The slots of the status.
DEPTH_FAULT, POSE_FAULT, VOLUME_FAULT = range(3)

HALF = wp.constant(wp.float64(0.5))
# Rounding must not decide the major axis of a ray at 45 degrees.
TIE = wp.constant(wp.float64(1 + 1e-12))
# A slope below this is the rounding of zero, as in cos(pi / 2).
PARALLEL = wp.constant(wp.float64(1e-14))
# A chord of fewer voxels is a miss, so that its reciprocal fits FP32.
SHORTEST = wp.constant(wp.float64(1e-20))


@wp.struct
class Chord:
    hit: bool
    finite: bool
    major: int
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
def major_first(xyz: wp.vec3d, major: int) -> wp.vec3d:
    # Selections, because an index that is not constant would put the vector in CUDA's local memory.
    others = wp.where(major == 1, wp.vec3d(xyz[1], xyz[0], xyz[2]), wp.vec3d(xyz[2], xyz[0], xyz[1]))
    return wp.where(major == 0, xyz, others)


@wp.func
def grid_order(mab: wp.vec3d, major: int) -> wp.vec3d:
    return wp.where(major == 2, wp.vec3d(mab[1], mab[2], mab[0]), major_first(mab, major))


@wp.func
def trace(scene: Scene, camera: Camera, ray: Ray) -> Chord:
    xyz = scene.to_index * (ray.direction * camera.rotation)
    chord = Chord()
    chord.major = wp.where(wp.abs(xyz[1]) > wp.abs(xyz[0]) * TIE, 1, 0)
    if wp.abs(xyz[2]) > wp.abs(wp.where(chord.major == 1, xyz[1], xyz[0])) * TIE:
        chord.major = 2
    direction = major_first(xyz, chord.major)
    start = major_first(scene.to_index * (ray.start * camera.rotation - scene.origin), chord.major)
    size = major_first(wp.vec3d(scene.size), chord.major)
    chord.finite = wp.isfinite(start + direction)

    near = wp.where(camera.parallel, wp.float64(-wp.inf), ZERO)
    far = wp.where(camera.parallel, wp.float64(wp.inf), ONE)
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
            inverse = ONE / direction[i]
            enter = wp.min(below * inverse, above * inverse)
            leave = wp.max(below * inverse, above * inverse)
            if enter > near:
                near = enter
                near_face = i
            if leave < far:
                far = leave
                far_face = i
    length = (far - near) * wp.abs(direction[0])
    chord.hit = inside and length > SHORTEST and chord.finite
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
        chord.inverse_m = ONE / direction[0]
        chord.slope = wp.vec3d(ONE, direction[1] * chord.inverse_m, direction[2] * chord.inverse_m)
        chord.mm_per_step = wp.length(ray.direction) * wp.abs(chord.inverse_m)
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
def ray_gradient(scene: Scene, chord: Chord, integral: Integral) -> Ray:
    """Return the depth's gradient for the start and direction in the object frame, at a fixed length."""
    low_push = end_push(chord, chord.face[0], integral.slide[0])
    high_push = end_push(chord, chord.face[1], integral.slide[1])
    by_start = across_ray(chord, integral.gradient) + low_push + high_push
    by_direction = (
        across_ray(chord, chord.s[0] * integral.gradient + chord.inverse_m * integral.moment)
        + chord.s[0] * low_push
        + chord.s[1] * high_push
        - wp.vec3d(integral.value * chord.inverse_m, ZERO, ZERO)
    )
    return Ray(
        chord.mm_per_step * (grid_order(by_start, chord.major) * scene.to_index),
        chord.mm_per_step * (grid_order(by_direction, chord.major) * scene.to_index),
    )


# endregion book:projection-moving-bounds
