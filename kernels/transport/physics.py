"""A history's random numbers, and what happens to its photon in a flight and at a collision."""

import warp as wp

from dpt.kernels.transport import constants as c
from dpt.kernels.transport.scene import (
    Medium,
    bits_of,
    cell_of,
    half_angle,
    pace_of,
    read,
    room_ahead,
    voxel_at,
)

u32 = wp.uint32

_GOLDEN = wp.constant(u32(c.GOLDEN))
_FIRST_MIX = wp.constant(u32(c.FIRST_MIX))
_SECOND_MIX = wp.constant(u32(c.SECOND_MIX))
_ULP = wp.constant(2.0**-23)
_NODE_WIDTH = wp.constant(1 << c.NODE_SHIFT)


@wp.func
def draw_bits(stream: wp.vec2ui, index: int) -> u32:
    """Number `index` from here of a stream, which is a counter and the history's key."""
    x = stream[0] + u32(index) * _GOLDEN
    x = (x ^ (x >> u32(16))) * _FIRST_MIX + stream[1]
    x = (x ^ (x >> u32(15))) * _SECOND_MIX
    return x ^ (x >> u32(15))


@wp.func
def draw(stream: wp.vec2ui, index: int) -> float:
    """Strictly between 0 and 1."""
    return (float(draw_bits(stream, index) >> u32(9)) + 0.5) * _ULP


@wp.func
def skip(stream: wp.vec2ui, count: int) -> wp.vec2ui:
    return wp.vec2ui(stream[0] + u32(count) * _GOLDEN, stream[1])


@wp.func
def energy_bin(energy: float) -> int:
    return wp.clamp((bits_of(energy) - c.ENERGY_BITS) >> c.BIN_SHIFT, 0, c.ENERGY_BINS - 1)


@wp.func
def factor_index(kind: int, energy: float, turn: float) -> int:
    """The place of an event in a material's factors. `turn` is 1 - cos."""
    transfer = (bits_of(wp.abs(energy * energy * turn)) - c.TRANSFER_BITS) >> c.TRANSFER_SHIFT
    return kind * c.TRANSFER_BINS + wp.clamp(transfer, 0, c.TRANSFER_BINS - 1)


@wp.func
def energy_ratio(kind: int, energy: float, turn: float) -> float:
    return wp.where(kind == c.COMPTON, 1.0 / (1.0 + energy * turn / c.ELECTRON_KEV), 1.0)


@wp.func
def draw_turn(medium: Medium, material: int, kind: int, energy: float, share: float) -> float:
    above = bits_of(energy) - c.ENERGY_BITS
    node = wp.clamp(above >> c.NODE_SHIFT, 0, c.ENERGY_NODES - 1)
    between = float(above & (_NODE_WIDTH - 1)) / float(_NODE_WIDTH)
    place = (wp.sqrt(share) + 1.0 - wp.sqrt(1.0 - share)) * 0.5 * float(c.QUANTILES)
    at = 2 * (((2 * material + kind) * c.ENERGY_NODES + node) * (c.QUANTILES + 1) + int(place))
    low = wp.lerp(read(medium.quantiles, at), read(medium.quantiles, at + 1), between)
    high = wp.lerp(read(medium.quantiles, at + 2), read(medium.quantiles, at + 3), between)
    return wp.lerp(low, high, place - wp.floor(place))


@wp.func
def deflect(direction: wp.vec3, turn: float, azimuth: float) -> wp.vec3:
    x = direction[0]
    y = direction[1]
    sign = wp.where(direction[2] < 0.0, -1.0, 1.0)
    a = -1.0 / (sign + direction[2])
    first = wp.vec3(1.0 + sign * x * x * a, sign * x * y * a, -sign * x)
    second = wp.vec3(x * y * a, sign + y * y * a, -y)
    half = half_angle(azimuth)
    sideways = (1.0 - 2.0 * half[0] * half[0]) * first + 2.0 * half[0] * half[1] * second
    return (1.0 - turn) * direction + wp.sqrt(wp.max(turn * (2.0 - turn), 0.0)) * sideways


@wp.func
def draw_material(medium: Medium, densities: wp.array[float], voxel: int, row: int, target: float) -> int:
    """The material whose part of a voxel's attenuation holds `target`. `row` starts the photon's own."""
    chosen = int(0)
    below = float(0.0)
    for material in range(medium.materials):
        part = read(densities, material * medium.voxels + voxel) * read(medium.attenuation, row + material)
        if part > 0.0 and below <= target:
            chosen = material
        below += part
    return chosen


@wp.func
def fly(
    medium: Medium,
    densities: wp.array[float],
    origin: wp.vec3,
    velocity: wp.vec3,
    end: float,
    row: int,
    start: wp.vec2ui,
    weight: float,
) -> tuple[float, int, float, wp.vec2ui]:
    """The flight's length, its last voxel or -1 if it gets through, a number, and the stream after it.

    Each proposed collision takes its chance of being real from `weight`, and the flight stops when that
    falls under one random number. For a weight of 1, that is where a real photon would collide. The number
    returned is the attenuation there, or else the weight that gets through, which is at least 1.
    """
    pace = pace_of(velocity)
    luck = draw(start, 0)
    slack = weight / luck
    stream = skip(start, 1)
    gone = float(0.0)
    proposed = float(0.0)
    mu = float(0.0)
    voxel = int(-1)
    flying = int(1)
    while flying != 0:
        # Looking a little ahead finds the cell that a photon on a face is entering.
        probe = origin + (gone + medium.nudge_mm) * velocity
        index = voxel_at(medium.sizes, probe)
        here = cell_of(medium.sizes, index, 0)
        cell = cell_of(medium.sizes, index, c.BLOCK_SHIFT) * medium.stride
        mu = float(0.0)
        bound = float(0.0)
        for material in range(medium.materials):
            per_density = read(medium.attenuation, row + material)
            mu += per_density * read(densities, material * medium.voxels + here)
            bound += per_density * read(medium.cells, cell + material)
        if proposed > 0.0:
            slack *= 1.0 - mu / proposed
        if slack < 1.0:
            voxel = here
            flying = 0
        else:
            # Beside metal the bound's steps would be shorter than a voxel, so the voxel is the cell.
            dense = bound * medium.voxel_mm > 1.0
            bound = wp.where(dense, mu, bound)
            bound = wp.min(wp.where(bound > c.LEAST_MU, bound, c.LEAST_MU), c.MOST_MU)
            width = wp.where(dense, 1, 1 << int(read(medium.cells, cell + medium.materials)))
            low = wp.vec3(float(index[0] & -width), float(index[1] & -width), float(index[2] & -width))
            ahead = room_ahead(probe - low, wp.vec3(float(width)), velocity)
            face = medium.nudge_mm + wp.max(wp.min(wp.cw_mul(ahead, pace)), 0.0)
            free = -wp.log(draw(stream, 0)) / bound
            proposed = wp.where(free < face, bound, 0.0)
            gone += wp.min(free, face)
            # The grid's own face is a cell's too. Rounding must not decide whether one more step follows it.
            if not gone + wp.where(free < face, 0.0, 0.5 * medium.nudge_mm) < end:
                gone = wp.max(end, 0.0)
                flying = 0
        stream = skip(stream, 1)
    return gone, voxel, wp.where(voxel < 0, wp.max(slack * luck, 1.0), mu), stream
