"""Where rays cross a closed mesh.

Warp's tree finds the triangles near a ray. Whether it crosses one is decided in integers, so a ray through an
edge or a vertex meets exactly one of the triangles there, and leaves the mesh as often as it enters.
"""

import warp as wp

from dpt.kernels.projection.cameras import Camera, cast_ray

f64 = wp.float64
i64 = wp.int64

# The mesh lies in the unit ball. With so many steps to the unit, no product below exceeds 2^62.
STEP_BITS = 29
_STEPS = wp.constant(float(1 << STEP_BITS))
_SHIFT = wp.constant(i64(STEP_BITS))
# The tree's boxes are tested in FP32, so they are widened by more than its rounding.
_MARGIN = wp.constant(4e-6)


@wp.struct
class Frame:
    """Two axes across a ray, and the ray's place on them, in steps."""

    across: wp.vec3i
    upward: wp.vec3i
    place: wp.vec2i


@wp.func
def to_steps(vector: wp.vec3d) -> wp.vec3i:
    scaled = vector * f64(_STEPS)
    return wp.vec3i(int(scaled[0]), int(scaled[1]), int(scaled[2]))


@wp.func
def measure(point: wp.vec3i, axis: wp.vec3i) -> int:
    total = i64(point[0]) * i64(axis[0]) + i64(point[1]) * i64(axis[1]) + i64(point[2]) * i64(axis[2])
    return int(total >> _SHIFT)


@wp.func
def make_frame(foot: wp.vec3d, direction: wp.vec3d) -> Frame:
    aside = wp.vec3d(
        wp.where(wp.abs(direction[0]) < f64(0.7), wp.vec3(1.0, 0.0, 0.0), wp.vec3(0.0, 1.0, 0.0))
    )
    across = wp.normalize(wp.cross(aside, direction))
    frame = Frame()
    frame.across = to_steps(across)
    frame.upward = to_steps(wp.cross(direction, across))
    frame.place = wp.vec2i(measure(to_steps(foot), frame.across), measure(to_steps(foot), frame.upward))
    return frame


@wp.func
def flatten(frame: Frame, point: wp.vec3) -> wp.vec2i:
    """A vertex as seen along the ray, which is then at the origin."""
    steps = wp.vec3i(int(point[0] * _STEPS), int(point[1] * _STEPS), int(point[2] * _STEPS))
    return wp.vec2i(measure(steps, frame.across), measure(steps, frame.upward)) - frame.place


@wp.func
def weigh_edge(a: wp.vec2i, b: wp.vec2i) -> tuple[float, int]:
    """Twice the area between the origin and an edge, and the side of the edge that the origin is on.

    An origin on the edge is taken to lie at (e, e^2) for a vanishing e, the same for all triangles.
    """
    area = i64(a[0]) * i64(b[1]) - i64(a[1]) * i64(b[0])
    tie = wp.where(a[1] != b[1], i64(a[1]) - i64(b[1]), i64(b[0]) - i64(a[0]))
    return float(area), int(wp.clamp(wp.where(area != i64(0), area, tie), i64(-1), i64(1)))


@wp.kernel(module="unique", enable_backward=False)
def list_crossings(
    first: int,
    mesh: wp.uint64,
    radius_mm: f64,
    camera: Camera,
    columns: int,
    pixels: wp.array[int],
    out_counts: wp.array[int],
    out_crossings: wp.array2d[int],
) -> None:
    """Counts the crossings of each listed pixel's whole line, and stores as many as its row holds, unsorted.

    A crossing is twice its steps along the ray from the point nearest the mesh's centre, plus 1 if the
    triangle faces along the ray. The camera's pose places the centre and the axes of the mesh.
    """
    item = first + wp.tid()
    ray = cast_ray(camera, f64(pixels[item] // columns), f64(pixels[item] % columns))
    direction = wp.normalize(ray.direction * camera.rotation)
    start = ray.start * camera.rotation / radius_mm
    foot = start - wp.dot(start, direction) * direction
    count = int(0)
    if wp.length_sq(foot) <= f64(1.0):
        frame = make_frame(foot, direction)
        heading = wp.vec3(direction)
        query = wp.bvh_query_capsule(wp.mesh_get_bvh(mesh), wp.vec3(foot) - 1.5 * heading, heading, _MARGIN)
        triangle = int(0)
        while wp.bvh_query_next(query, triangle):
            p = wp.mesh_get_point(mesh, 3 * triangle)
            q = wp.mesh_get_point(mesh, 3 * triangle + 1)
            r = wp.mesh_get_point(mesh, 3 * triangle + 2)
            a = flatten(frame, p)
            b = flatten(frame, q)
            c = flatten(frame, r)
            of_p, side_p = weigh_edge(b, c)
            of_q, side_q = weigh_edge(c, a)
            of_r, side_r = weigh_edge(a, b)
            if wp.abs(side_p + side_q + side_r) == 3:
                along = wp.dot(of_p * p + of_q * q + of_r * r, heading) / (of_p + of_q + of_r)
                if count < out_crossings.shape[1]:
                    out_crossings[item, count] = 2 * int(along * _STEPS) + wp.max(side_p, 0)
                count += 1
    out_counts[item] = count
