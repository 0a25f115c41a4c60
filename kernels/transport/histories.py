"""One thread per history: the cuda and portable back ends, for the image and for its VJP."""

import warp as wp

from dpt.kernels.noise import random_bits
from dpt.kernels.transport import constants as c
from dpt.kernels.transport.physics import (
    deflect,
    draw,
    draw_bits,
    draw_material,
    draw_turn,
    energy_bin,
    energy_ratio,
    factor_index,
    fly,
    skip,
)
from dpt.kernels.transport.scene import (
    Beam,
    Medium,
    Tally,
    cell_of,
    clearance,
    clip,
    from_bits,
    hit,
    on_detector,
    read,
    unskew,
    voxel_at,
)

u32 = wp.uint32

_BRANCH = wp.constant(u32(c.BRANCH))
_FACTORS = wp.constant(2 * c.TRANSFER_BINS)
_TRACK_SAMPLES = wp.constant(float(c.TRACK_SAMPLES))


@wp.struct
class Photon:
    """A photon about to fly. `plane` and `event` tell of its last collision, `event` as a `factor_index`."""

    position: wp.vec3
    direction: wp.vec3
    energy: float
    weight: float
    stream: wp.vec2ui
    plane: int
    event: int


@wp.func_native(
    """
    #ifdef __CUDA_ARCH__
    atomicAdd((unsigned long long*)sums.data + index, (unsigned long long)steps);
    #else
    __atomic_fetch_add(sums.data + index, steps, __ATOMIC_RELAXED);
    #endif
    """
)
def add_steps(sums: wp.array[wp.int64], index: int, steps: wp.int64) -> None:
    """Add atomically on the CPU too, which Warp does not."""


@wp.func
def add(sums: wp.array[wp.int64], index: int, steps: float) -> None:
    add_steps(sums, index, wp.int64(wp.rint(wp.clamp(steps, -c.MOST_STEPS, c.MOST_STEPS))))


@wp.func
def emit(medium: Medium, beam: Beam, bits: wp.uint64) -> Photon:
    stream = wp.vec2ui(u32(bits), u32(bits >> wp.uint64(32)))
    shares = wp.vec2(draw(stream, 0) - 0.5, draw(stream, 1) - 0.5)
    target, _normal = on_detector(beam, beam.field_centre + wp.cw_mul(shares, beam.field_size))
    start = wp.where(beam.lead_mm > 0.0, target - beam.lead_mm * beam.source, beam.source)
    lines = medium.lines.shape[0] // 4
    line = 4 * wp.min(int(draw(stream, 2) * float(lines)), lines - 1)
    photon = Photon()
    photon.position = beam.to_index * (start - beam.corner)
    photon.direction = wp.normalize(target - start)
    photon.energy = read(medium.lines, line + wp.where(draw(stream, 3) < read(medium.lines, line), 1, 2))
    photon.weight = 1.0
    photon.stream = skip(stream, 4)
    return photon


@wp.func
def plan_trials(medium: Medium, beam: Beam, collided: Photon, material: int, kind: int) -> wp.vec3:
    """The mean number of one kind's trials, that kind's share, and the most weight that aiming could give."""
    at = 4 * (energy_bin(collided.energy) * medium.materials + material) + kind
    share = read(medium.kinds, at)
    gap = wp.max(clearance(beam, unskew(beam, beam.corner + beam.to_frame * collided.position)), 0.0)
    heaviest = read(medium.kinds, at + 2) * beam.size[0] * beam.size[1] / (gap * gap)
    cell = cell_of(medium.sizes, voxel_at(medium.sizes, collided.position), medium.importance_shift)
    mean = beam.trials * read(medium.importance, cell) * share * wp.min(heaviest, 1.0)
    return wp.vec3(wp.min(mean, c.MOST_TRIALS), share, heaviest)


@wp.func
def scatter(
    medium: Medium, beam: Beam, collided: Photon, material: int, kind: int, aimed: bool, shares: wp.vec2
) -> Photon:
    """The photon after an event. An `aimed` one goes to a point of the detector, weighted by that chance."""
    photon = Photon()
    photon.position = collided.position
    photon.weight = 1.0
    turn = float(0.0)
    if aimed:
        target, normal = on_detector(beam, wp.cw_mul(shares - wp.vec2(0.5), beam.size))
        way = target - (beam.corner + beam.to_frame * collided.position)
        photon.direction = wp.normalize(way)
        turn = 0.5 * wp.length_sq(photon.direction - collided.direction)
        facing = wp.max(-wp.dot(photon.direction, normal), 0.0)
        photon.weight = beam.size[0] * beam.size[1] * facing / wp.length_sq(way)
    else:
        turn = draw_turn(medium, material, kind, collided.energy, shares[0])
        photon.direction = deflect(collided.direction, turn, shares[1])
    ratio = energy_ratio(kind, collided.energy, turn)
    photon.energy = wp.max(collided.energy * ratio, c.LOWEST_KEV)
    photon.event = factor_index(kind, collided.energy, turn)
    if aimed:
        shape = 0.5 * ratio * (1.0 + ratio * (ratio - turn * (2.0 - turn)))
        total = read(medium.attenuation, energy_bin(collided.energy) * medium.stride + material)
        photon.weight = (
            photon.weight * shape * read(medium.factors, material * _FACTORS + photon.event) / total
        )
    return photon


@wp.func
def add_event(
    medium: Medium, densities: wp.array[float], tally: Tally, voxel: int, event: int, worth: float
) -> None:
    """Add the derivative of the log of the cross-section for an event's kind and angle."""
    total = float(0.0)
    for material in range(medium.materials):
        density = read(densities, material * medium.voxels + voxel)
        total += density * read(medium.factors, material * _FACTORS + event)
    for material in range(medium.materials):
        part = read(medium.factors, material * _FACTORS + event) / total
        add(tally.gradient, material * medium.voxels + voxel, worth * part)


@wp.func
def add_track(
    medium: Medium, tally: Tally, origin: wp.vec3, step: wp.vec3, row: int, stream: wp.vec2ui, worth: float
) -> None:
    """Take away a flight's attenuation at evenly spaced points with a random start. `worth` is for each."""
    along = draw(wp.vec2ui(stream[0], ~stream[1]), 0)
    while along < _TRACK_SAMPLES:
        voxel = cell_of(medium.sizes, voxel_at(medium.sizes, origin + along * step), 0)
        for material in range(medium.materials):
            add(
                tally.gradient,
                material * medium.voxels + voxel,
                -worth * read(medium.attenuation, row + material),
            )
        along += 1.0


@wp.kernel(module="unique", enable_backward=False)
def follow_histories(
    first: int,
    medium: Medium,
    beam: Beam,
    densities: wp.array[float],
    key: wp.uint64,
    first_batch: int,
    seeds: wp.array[float],
    first_seed: int,
    steps: float,
    tally: Tally,
) -> None:
    """Adds the scores in `steps` to the tally or, given `seeds`, their gradient.

    For that each history runs twice. The first run finds what all its scores are worth. The second pays each
    flight and event the worth that still lies ahead of it. One loop makes all the flights, of the walk and of
    the trials in between, so a warp's threads track together, and the tracker is compiled once.
    """
    history = first + wp.tid()
    batch = (first_batch + history) % tally.batches
    pixels = beam.pixels[0] * beam.pixels[1]
    differentiating = seeds.shape[0] > 0
    ahead = wp.float64(0.0)
    scores_ahead = int(0)
    for replay in range(wp.where(differentiating, 2, 1)):
        photon = emit(medium, beam, random_bits(key, history))
        collided = Photon()
        absorbed = float(0.0)
        moments = wp.vec3()
        plan = wp.vec3()
        order = int(0)
        site = int(0)
        material = int(0)
        # The kind and number of the trial in flight. The walk's own flights come after both kinds.
        kind = int(c.MULTIPLE)
        trial = int(0)
        alive = int(1)
        while alive != 0 and (replay == 0 or scores_ahead > 0):
            walking = kind == c.MULTIPLE
            velocity = beam.to_index * photon.direction
            distance, pixel = hit(beam, photon.position, photon.direction)
            if walking or pixel >= 0:
                span = clip(medium.sizes, photon.position, velocity)
                origin = photon.position + span[0] * velocity
                row = energy_bin(photon.energy) * medium.stride
                end = wp.min(span[1], distance) - span[0]
                least = wp.where(walking, 1.0, c.LEAST_WEIGHT / beam.trials)
                length, voxel, found, stream = fly(
                    medium, densities, origin, velocity, end, row, photon.stream, photon.weight / least
                )
                worth = float(0.0)
                if voxel < 0 and pixel >= 0 and (not walking or (order > 0 and beam.trials == 0.0)):
                    weight = wp.where(walking, 1.0, found * least) * steps
                    score = weight * (medium.response[0] + medium.response[1] * photon.energy)
                    slot = (photon.plane % tally.planes) * pixels + pixel
                    if differentiating:
                        worth = score * (read(seeds, first_seed + slot) / from_bits(tally.largest[0]))
                    else:
                        add(tally.images, batch * tally.planes * pixels + slot, score)
                        hardness = photon.energy * medium.hardness_per_kev
                        moments += weight * wp.vec3(1.0, hardness, hardness * hardness)
                paid = wp.where(walking, float(ahead), worth)
                if replay == 1 and paid != 0.0:
                    if order > 0:
                        add_event(medium, densities, tally, site, photon.event, paid)
                    piece = length / _TRACK_SAMPLES
                    add_track(medium, tally, origin, piece * velocity, row, stream, paid * piece)
                if worth != 0.0:
                    ahead += wp.float64(wp.where(replay == 0, worth, -worth))
                    scores_ahead += 1 - 2 * replay
                if walking and voxel < 0:
                    alive = 0
                    if not differentiating:
                        fate = wp.where(order == 0, c.UNSCATTERED, c.ESCAPED)
                        add(tally.totals, batch * c.TOTALS + fate, photon.energy * c.ENERGY_STEPS)
                elif walking:
                    collided.position = origin + length * velocity
                    collided.direction = photon.direction
                    collided.energy = photon.energy
                    collided.stream = stream
                    site = voxel
                    material = draw_material(medium, densities, voxel, row, draw(stream, 0) * found)
                    order += 1
                    kind = wp.where(beam.trials > 0.0, c.COMPTON, c.MULTIPLE)
                    trial = -1
            if alive != 0:
                trial += 1
                while kind < c.MULTIPLE:
                    if trial == 0:
                        plan = plan_trials(medium, beam, collided, material, kind)
                    if trial < int(plan[0] + draw(collided.stream, 4)):
                        break
                    kind += 1
                    trial = 0
                # A trial has a stream of its own. The walk takes numbers 1 to 3 of the collision's.
                trying = kind < c.MULTIPLE
                counter = draw_bits(collided.stream, 5) + u32(2 * trial + kind) * _BRANCH
                draws = wp.where(trying, wp.vec2ui(counter, collided.stream[1]), skip(collided.stream, 2))
                at = 4 * (energy_bin(collided.energy) * medium.materials + material)
                outcome = draw(collided.stream, 1)
                event = wp.where(
                    trying, kind, wp.where(outcome < read(medium.kinds, at), c.COMPTON, c.RAYLEIGH)
                )
                aimed = trying and plan[2] < 1.0
                shares = wp.vec2(draw(draws, 0), draw(draws, 1))
                photon = scatter(medium, beam, collided, material, event, aimed, shares)
                photon.plane = wp.where(order > 1, c.MULTIPLE, event)
                photon.stream = skip(draws, wp.where(trying, 2, 4))
                if trying:
                    photon.weight = wp.where(aimed, photon.weight, plan[1]) / plan[0]
                else:
                    alive = wp.where(outcome < read(medium.kinds, at) + read(medium.kinds, at + 1), 1, 0)
                    absorbed += collided.energy - float(alive) * photon.energy
        if not differentiating:
            add(tally.totals, batch * c.TOTALS + c.ABSORBED, absorbed * c.ENERGY_STEPS)
            if moments[0] > 0.0:
                for power in range(3):
                    add(tally.totals, batch * c.TOTALS + c.MOMENTS + power, moments[power])
