"""What a history sees, and its geometry. dpt/_reference/transport.py describes the fields and the frames."""

import math

import warp as wp

from dpt.kernels.transport import constants as c

_PI = wp.constant(math.pi)


@wp.struct
class Medium:
    """The tables, and the maps made from the densities.

    `attenuation` and `cells` have rows of `stride` numbers, a multiple of four. A block's row holds its
    cell's highest density of each material, and then the cell's width as a power of two. `quantiles` holds
    the values of two neighbouring energy nodes side by side.
    """

    attenuation: wp.array[float]
    kinds: wp.array[float]
    quantiles: wp.array[float]
    factors: wp.array[float]
    lines: wp.array[float]
    typical: wp.array[float]
    cells: wp.array[float]
    importance: wp.array[float]
    response: wp.vec2
    hardness_per_kev: float
    sizes: wp.vec3i
    voxel_mm: float
    nudge_mm: float
    importance_shift: int
    voxels: int
    materials: int
    stride: int


@wp.struct
class Beam:
    to_index: wp.mat33
    to_frame: wp.mat33
    corner: wp.vec3
    source: wp.vec3
    lead_mm: float
    upward: wp.vec3
    curvature: float
    size: wp.vec2
    pixels: wp.vec2i
    field_centre: wp.vec2
    field_size: wp.vec2
    trials: float


@wp.struct
class Tally:
    """Integer sums: `images` is (batches, planes, pixels), and `totals` is (batches, TOTALS).

    The VJP adds to `gradient`. `largest` holds the bits of the largest cotangent, which scales it.
    """

    images: wp.array[wp.int64]
    totals: wp.array[wp.int64]
    gradient: wp.array[wp.int64]
    largest: wp.array[int]
    batches: int
    planes: int


@wp.func_native("return values.data[index];")
def read(values: wp.array[float], index: int) -> float: ...


@wp.func_native("union { float number; int bits; } both = {value}; return both.bits;")
def bits_of(value: float) -> int: ...


@wp.func_native("union { int bits; float number; } both = {bits}; return both.number;")
def from_bits(bits: int) -> float: ...


@wp.func
def count_cells(sizes: wp.vec3i, shift: int) -> wp.vec3i:
    return wp.vec3i(
        ((sizes[0] - 1) >> shift) + 1, ((sizes[1] - 1) >> shift) + 1, ((sizes[2] - 1) >> shift) + 1
    )


@wp.func
def cell_of(sizes: wp.vec3i, voxel: wp.vec3i, shift: int) -> int:
    """The flat index of the cell of 2^shift voxels that holds a voxel."""
    counts = count_cells(sizes, shift)
    return ((voxel[2] >> shift) * counts[1] + (voxel[1] >> shift)) * counts[0] + (voxel[0] >> shift)


@wp.func
def voxel_at(sizes: wp.vec3i, position: wp.vec3) -> wp.vec3i:
    """The nearest voxel, whatever the position."""
    return wp.vec3i(
        wp.clamp(int(position[0]), 0, sizes[0] - 1),
        wp.clamp(int(position[1]), 0, sizes[1] - 1),
        wp.clamp(int(position[2]), 0, sizes[2] - 1),
    )


@wp.func
def pace_of(velocity: wp.vec3) -> wp.vec3:
    """The mm that it takes to cross a voxel along each axis."""
    return wp.cw_div(wp.vec3(1.0), wp.max(wp.abs(velocity), wp.vec3(c.LEAST_SPEED)))


@wp.func
def room_ahead(inside: wp.vec3, widths: wp.vec3, velocity: wp.vec3) -> wp.vec3:
    """The voxels from a position in a box to the faces that it moves toward."""
    return wp.vec3(
        wp.where(velocity[0] < 0.0, inside[0], widths[0] - inside[0]),
        wp.where(velocity[1] < 0.0, inside[1], widths[1] - inside[1]),
        wp.where(velocity[2] < 0.0, inside[2], widths[2] - inside[2]),
    )


@wp.func
def clip(sizes: wp.vec3i, position: wp.vec3, velocity: wp.vec3) -> wp.vec2:
    """The distances at which a ray enters and leaves the grid."""
    pace = pace_of(velocity)
    ahead = room_ahead(position, wp.vec3(sizes), velocity)
    enter = wp.max(wp.cw_mul(ahead - wp.vec3(sizes), pace))
    return wp.vec2(wp.max(enter, 0.0), wp.min(wp.cw_mul(ahead, pace)))


@wp.func
def half_angle(turns: float) -> wp.vec2:
    """The sine and cosine of half an angle, up to one sign. CUDA's own sine needs local memory."""
    x = _PI * (turns - wp.floor(turns + 0.5))
    s = x * x
    sine = 1.0 - s / 6.0 * (1.0 - s / 20.0 * (1.0 - s / 42.0 * (1.0 - s / 72.0 * (1.0 - s / 110.0))))
    cosine = 1.0 - s / 12.0 * (1.0 - s / 30.0 * (1.0 - s / 56.0 * (1.0 - s / 90.0 * (1.0 - s / 132.0))))
    return wp.vec2(x * sine, 1.0 - 0.5 * s * cosine)


@wp.func
def on_detector(beam: Beam, place: wp.vec2) -> tuple[wp.vec3, wp.vec3]:
    """The point at `place` mm from the detector's middle, and its normal per mm^2."""
    point = wp.vec3(place[0], 0.0, 0.0)
    tangent = wp.vec3(1.0, 0.0, 0.0)
    if beam.curvature != 0.0:
        half = half_angle(place[0] * beam.curvature / (2.0 * _PI))
        chord = 2.0 * half[0] * wp.vec3(half[1], 0.0, half[0])
        point = chord / beam.curvature
        tangent = wp.vec3(1.0 - chord[2], 0.0, chord[0])
    return point + place[1] * beam.upward, wp.cross(tangent, beam.upward)


@wp.func
def unskew(beam: Beam, vector: wp.vec3) -> wp.vec3:
    height = vector[1] / beam.upward[1]
    return wp.vec3(vector[0] - height * beam.upward[0], height, vector[2] - height * beam.upward[2])


@wp.func
def clearance(beam: Beam, unskewed: wp.vec3) -> float:
    """How far a point is in front of the detector's surface; for a cylinder, a lower bound."""
    return unskewed[2] - 0.5 * beam.curvature * (unskewed[0] * unskewed[0] + unskewed[2] * unskewed[2])


@wp.func
def hit(beam: Beam, position: wp.vec3, direction: wp.vec3) -> tuple[float, int]:
    """The distance to the detector's front and the pixel there, or infinity and -1."""
    start = unskew(beam, beam.corner + beam.to_frame * position)
    way = unskew(beam, direction)
    bend = beam.curvature
    twice = 2.0 * clearance(beam, start)
    slope = bend * (start[0] * way[0] + start[2] * way[2]) - way[2]
    distance = twice / (slope + wp.sqrt(slope * slope + bend * (way[0] * way[0] + way[2] * way[2]) * twice))
    end = start + distance * way
    arc = end[0]
    if bend != 0.0:
        arc = wp.atan2(bend * end[0], 1.0 - bend * end[2]) / bend
    column = (arc / beam.size[0] + 0.5) * float(beam.pixels[0])
    row = (end[1] / beam.size[1] + 0.5) * float(beam.pixels[1])
    pixel = int(-1)
    if distance > 0.0 and column >= 0.0 and column < float(beam.pixels[0]):
        pixel = wp.where(
            row >= 0.0 and row < float(beam.pixels[1]), int(row) * beam.pixels[0] + int(column), -1
        )
    return wp.where(pixel < 0, wp.inf, distance), pixel
