"""Photon transport in NumPy and FP64. The kernels draw the same random numbers, and so take the same paths.

Positions are in voxels, with voxel i from i to i + 1. Directions are unit vectors in the detector's frame,
whose origin is its middle, whose x follows its rows and whose z points back at the beam.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dpt._arguments import Floats, ceil_div
from dpt.kernels.transport import constants as c

Integers = NDArray[np.int64]
# (photons, 2): a counter, and the history's key.
Streams = NDArray[np.uint32]


class Tables(NamedTuple):
    """The M materials at 1 g/cm^3, the spectrum and the detector's response.

    Attributes:
        attenuation: (energy bins, M) in 1/mm.
        kinds: (energy bins, M, 4): each kind's share of the collisions, then its phase function's peak.
        quantiles: (M, 2, energy nodes + 1, QUANTILES + 1) of 1 - cos, at even steps of `spread_quantile`.
        factors: (M, 2, transfer bins): what turns `free_electron_shape` into a cross-section in 1/(mm sr).
        lines: (E, 3), Walker's alias table: a chance, the energy taken with it, and the one taken otherwise.
        typical: (M,), the attenuation by which cells and importance are chosen.
        response: A photon of energy E scores `response[0] + response[1] * E`, which is at most 1.
    """

    attenuation: NDArray[np.float32]
    kinds: NDArray[np.float32]
    quantiles: NDArray[np.float32]
    factors: NDArray[np.float32]
    lines: NDArray[np.float32]
    typical: NDArray[np.float32]
    response: Floats


class Lattice(NamedTuple):
    """The grid's sizes (x, y, z), a voxel's width, how far ahead a photon looks, and importance's cells."""

    sizes: Integers
    voxel_mm: float
    nudge_mm: float
    importance_shift: int

    def count_cells(self, shift: int) -> Integers:
        """Return how many cells of 2^shift voxels lie along x, y and z."""
        return ((self.sizes - 1) >> shift) + 1

    @property
    def shifts(self) -> range:
        """The widths of cells as powers of two, from a block to the whole grid."""
        return range(c.BLOCK_SHIFT, max(c.BLOCK_SHIFT, int(self.sizes.max() - 1).bit_length()) + 1)


class Beam(NamedTuple):
    """One view in its detector's frame. Pairs are along the rows first, and lengths are mm.

    Attributes:
        corner: Where the position (0, 0, 0) is.
        source: The source, or a parallel beam's direction.
        lead_mm: How far ahead of the detector a parallel beam starts; 0 for a cone.
        upward: The unit vector along which the row index grows.
        trials: The connections tried for a collision of importance 1; 0 for the analogue estimator.
    """

    to_index: Floats
    to_frame: Floats
    corner: Floats
    source: Floats
    lead_mm: float
    upward: Floats
    curvature: float
    size: Floats
    pixels: Integers
    field_centre: Floats
    field_size: Floats
    trials: float


class _Photons(NamedTuple):
    history: Integers
    position: Floats
    direction: Floats
    energy: Floats
    stream: Streams
    # The plane of a split tally that the photon would score in.
    plane: Integers
    # The voxel of its last collision, and that event's kind and transfer bin.
    event: Integers

    def take(self, which: NDArray) -> "_Photons":
        return _Photons(*(values[which] for values in self))


class Flights(NamedTuple):
    """Photons from where they start in the grid to where they collide, or leave it, `length` mm further.

    `weight` is 0 unless the photon scores in `pixel`. A connection is a dead end, and others are `walking`.
    """

    photons: _Photons
    order: int
    walking: bool
    length: Floats
    voxel: Integers
    pixel: Integers
    weight: Floats


def spread_quantile(share: Floats) -> Floats:
    """Return a share's place in the table of angles, from 0 to 1. Both tails get more than their due."""
    return (np.sqrt(share) + 1 - np.sqrt(1 - share)) / 2


def energy_ratio(energy: Floats, turn: Floats, kind: Integers | int) -> Floats:
    """Return the share of its energy that a photon keeps when it scatters by `turn`, which is 1 - cos."""
    return 1 / (1 + np.equal(kind, c.COMPTON) * energy * turn / c.ELECTRON_KEV)


def free_electron_shape(ratio: Floats, turn: Floats) -> Floats:
    """Return Klein and Nishina's cross-section over r_e^2, which is Thomson's at a ratio of 1."""
    return ratio * (1 + ratio * (ratio - turn * (2 - turn))) / 2


def _bits(stream: Streams, index: int) -> NDArray[np.uint32]:
    x = stream[:, 0] + np.uint32(index * c.GOLDEN % 2**32)
    x = (x ^ x >> 16) * np.uint32(c.FIRST_MIX) + stream[:, 1]
    x = (x ^ x >> 15) * np.uint32(c.SECOND_MIX)
    return np.asarray(x ^ x >> 15, np.uint32)


def _uniform(stream: Streams, index: int) -> Floats:
    return ((_bits(stream, index) >> 9) + 0.5) * 2.0**-23


def _skip(stream: Streams, count: int) -> Streams:
    return stream + np.array([count * c.GOLDEN % 2**32, 0], np.uint32)


def _start_streams(key: int, histories: Integers) -> Streams:
    """Return the SplitMix64 numbers of `key`, each as its low and its high half."""
    x = np.uint64(key) + (histories.astype(np.uint64) + 1) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> 27) * np.uint64(0x94D049BB133111EB)
    x ^= x >> 31
    return np.stack([x, x >> 32], axis=1).astype(np.uint32)


def _bits_above(values: Floats, first: int) -> Integers:
    return np.maximum(values.astype(np.float32).view(np.int32).astype(np.int64) - first, 0)


def _energy_bin(energy: Floats) -> Integers:
    return _bits_above(energy, c.ENERGY_BITS) >> c.BIN_SHIFT


def _transfer_bin(energy: Floats, turn: Floats) -> Integers:
    return _bits_above(energy**2 * turn, c.TRANSFER_BITS) >> c.TRANSFER_SHIFT


def _deflect(direction: Floats, turn: Floats, azimuth: Floats) -> Floats:
    """Turn directions about the orthonormal basis of Duff et al. (2017). `azimuth` is in turns."""
    x, y, z = direction.T
    sign = np.where(z < 0, -1.0, 1.0)
    a = -1 / (sign + z)
    first = np.stack([1 + sign * x * x * a, sign * x * y * a, -sign * x])
    second = np.stack([x * y * a, sign + y * y * a, -y])
    sideways = np.cos(2 * np.pi * azimuth) * first + np.sin(2 * np.pi * azimuth) * second
    return ((1 - turn) * direction.T + np.sqrt(np.maximum(turn * (2 - turn), 0)) * sideways).T


class Transport:
    """The histories of one view through densities (M, voxels)."""

    def __init__(self, densities: Floats, tables: Tables, lattice: Lattice, beam: Beam) -> None:
        self._densities, self._tables, self._lattice, self._beam = densities.T, tables, lattice, beam
        self._shifts, self._bounds = self._choose_cells()
        self._importance = self._rate_cells()

    def tally(self, key: int, histories: Integers, out_images: Floats, out_totals: Floats) -> None:
        """Add the scores to images (batches, planes, pixels), and the energies in keV to the totals."""
        batches, planes, _ = out_images.shape
        for flights in self._follow(key, histories, out_totals):
            photons = flights.photons
            where = photons.history % batches, photons.plane % planes, flights.pixel
            np.add.at(out_images, where, self._score(flights))
            out_totals[c.MOMENTS :] += flights.weight @ photons.energy[:, None] ** np.arange(3)

    def differentiate(self, key: int, histories: Integers, seeds: Floats, out: Floats) -> None:
        """Add the gradient of the scores times `seeds` (planes, pixels) to `out` (M, voxels).

        A path's score is multiplied by the derivative of its log-likelihood: each event adds its material's
        part in the cross-section for that angle, and each flight takes away its attenuation.
        """
        later = np.zeros(len(histories))
        for flights in reversed(list(self._follow(key, histories, np.zeros(c.TOTALS)))):
            photons = flights.photons
            worth = self._score(flights) * seeds[photons.plane % len(seeds), flights.pixel]
            which = photons.history - histories[0]
            np.add.at(later, which, worth)
            worth = later[which] if flights.walking else worth
            if flights.order:
                voxel, kind, transfer = photons.event.T
                factors = self._tables.factors[:, kind, transfer]
                np.add.at(out.T, voxel, (worth * factors / (self._densities[voxel].T * factors).sum(0)).T)
            step = flights.length / c.TRACK_SAMPLES
            loss = (worth * step)[:, None] * self._tables.attenuation[_energy_bin(photons.energy)]
            jitter = _uniform(photons.stream ^ np.array([0, 2**32 - 1], np.uint32), 0)
            velocity = photons.direction @ self._beam.to_index.T
            for sample in range(c.TRACK_SAMPLES):
                points = photons.position + ((sample + jitter) * step)[:, None] * velocity
                np.add.at(out.T, self._cell_at(points), -loss)

    def _score(self, flights: Flights) -> Floats:
        return flights.weight * (self._tables.response[0] + self._tables.response[1] * flights.photons.energy)

    def _cell_at(self, position: Floats, shift: int = 0) -> Integers:
        index = np.clip(position, 0, self._lattice.sizes - 1).astype(np.int64) >> shift
        return np.ravel_multi_index(tuple(index.T[::-1]), tuple(self._lattice.count_cells(shift)[::-1]))

    def _cell_corners(self, shift: int) -> Integers:
        return np.indices(tuple(self._lattice.count_cells(shift)[::-1])).reshape(3, -1).T[:, ::-1] << shift

    def _choose_cells(self) -> tuple[Integers, Floats]:
        """Give each block the cell around it, with its highest densities, that takes the fewest steps."""
        lattice, blocks = self._lattice, self._cell_corners(c.BLOCK_SHIFT).astype(np.float64)
        highest = self._densities.reshape(*lattice.sizes[::-1], -1)
        bounds: list[Floats] = []
        for shift in lattice.shifts:
            for axis in range(3):
                starts = np.arange(0, highest.shape[axis], 2 if bounds else 1 << shift)
                highest = np.fmax.reduceat(highest, starts, axis)
            bounds.append(highest.reshape(-1, highest.shape[-1])[self._cell_at(blocks, shift)])
        widths = lattice.voxel_mm * 2.0 ** np.array(lattice.shifts)
        best = np.argmin(c.CROSSINGS / widths[:, None] + np.array(bounds) @ self._tables.typical, axis=0)
        return best + c.BLOCK_SHIFT, np.array(bounds)[best, np.arange(len(blocks))]

    def _rate_cells(self) -> Floats:
        """Return the root of each cell's transmission to the nearest point of the detector."""
        beam, shift = self._beam, self._lattice.importance_shift
        start = np.minimum(self._cell_corners(shift) + (1 << shift >> 1), self._lattice.sizes - 1) + 0.5
        point = beam.corner + start @ beam.to_frame.T
        reach = np.append(beam.size / 2, 0)
        way = np.clip(point, -reach, reach) - point
        velocity = way @ beam.to_index.T
        step = np.minimum(self._clip(start, velocity)[1], 1) / c.IMPORTANCE_SAMPLES
        depth = np.zeros(len(start))
        for sample in range(c.IMPORTANCE_SAMPLES):
            # An odd fraction keeps the samples off the faces of voxels, where rounding would pick the voxel.
            voxel = self._cell_at(start + ((sample + 0.4871) * step)[:, None] * velocity)
            depth += self._densities[voxel] @ self._tables.typical * step * np.linalg.norm(way, axis=1)
        return np.fmin(np.fmax(np.exp(-depth / 2), c.LEAST_IMPORTANCE), 1)

    def _clip(self, position: Floats, velocity: Floats) -> tuple[Floats, Floats]:
        pace, sizes = 1 / np.maximum(np.abs(velocity), c.LEAST_SPEED), self._lattice.sizes
        ahead = np.where(velocity < 0, position, sizes - position)
        return np.maximum(((ahead - sizes) * pace).max(axis=1), 0), (ahead * pace).min(axis=1)

    def _on_detector(self, place: Floats) -> tuple[Floats, Floats]:
        """Return the points at (photons, 2) mm from the detector's middle, and their normals per mm^2."""
        beam = self._beam
        angle = place[:, 0] * beam.curvature
        along, sag = np.sinc(angle / np.pi), angle / 2 * np.sinc(angle / (2 * np.pi)) ** 2
        points = place[:, :1] * np.stack([along, 0 * sag, sag], axis=1) + place[:, 1:] * beam.upward
        return points, np.cross(np.stack([np.cos(angle), 0 * angle, np.sin(angle)], axis=1), beam.upward)

    def _unskew(self, vectors: Floats) -> Floats:
        height = vectors[:, 1] / self._beam.upward[1]
        return (vectors - height[:, None] * (self._beam.upward - (0, 1, 0))).T

    def _clearance(self, point: Floats) -> Floats:
        """Return how far points are in front of the detector's surface; for a cylinder, a lower bound."""
        x, _, z = self._unskew(point)
        return z - self._beam.curvature * (x * x + z * z) / 2

    def _hit(self, point: Floats, direction: Floats) -> tuple[Floats, Integers]:
        """Return the distance to the detector's front and the pixel there, or infinity and -1."""
        beam, bend, twice = self._beam, self._beam.curvature, 2 * self._clearance(point)
        start, (dx, dy, dz) = self._unskew(point), self._unskew(direction)
        slope = bend * (start[0] * dx + start[2] * dz) - dz
        distance = twice / (slope + np.sqrt(slope**2 + bend * (dx * dx + dz * dz) * twice))
        x, y, z = start + distance * np.stack([dx, dy, dz])
        arc = np.arctan2(bend * x, 1 - bend * z) / bend if bend else x
        place = (np.stack([arc, y], axis=1) / beam.size + 0.5) * beam.pixels
        hits = (distance > 0) & ((place >= 0) & (place < beam.pixels)).all(axis=1)
        column, row = np.where(hits, place.T, 0).astype(np.int64)
        return np.where(hits, distance, np.inf), np.where(hits, row * beam.pixels[0] + column, -1)

    def _emit(self, key: int, histories: Integers) -> _Photons:
        beam, stream = self._beam, _start_streams(key, histories)
        shares = np.stack([_uniform(stream, 0), _uniform(stream, 1)], axis=1)
        target = self._on_detector(beam.field_centre + (shares - 0.5) * beam.field_size)[0]
        start = target - beam.lead_mm * beam.source if beam.lead_mm else 0 * target + beam.source
        direction = (target - start) / np.linalg.norm(target - start, axis=1, keepdims=True)
        lines = self._tables.lines.astype(np.float64)
        chance, first, other = lines[(_uniform(stream, 2) * len(lines)).astype(np.int64)].T
        energy = np.where(_uniform(stream, 3) < chance, first, other)
        position, none = (start - beam.corner) @ beam.to_index.T, np.zeros((len(histories), 3), np.int64)
        return _Photons(histories, position, direction, energy, _skip(stream, 4), none[:, 0], none)

    def _fly(self, photons: _Photons, order: int, weight: Floats | float, walking: bool) -> Flights:
        """Track by Woodcock's method against each cell's bound, or voxel by voxel where that is quicker.

        Each proposed collision takes its chance of being real from the weight, and a flight stops when that
        falls under one random number. For a walk, that is where a real photon collides. For a trial, it is
        ratio tracking with Russian roulette.
        """
        lattice, beam = self._lattice, self._beam
        velocity = photons.direction @ beam.to_index.T
        distance, pixel = self._hit(beam.corner + photons.position @ beam.to_frame.T, photons.direction)
        enter, leave = self._clip(photons.position, velocity)
        origin, end = photons.position + enter[:, None] * velocity, np.minimum(leave, distance) - enter
        pace = 1 / np.maximum(np.abs(velocity), c.LEAST_SPEED)
        per_density = self._tables.attenuation[_energy_bin(photons.energy)]
        gone, proposed, voxel = np.zeros(len(end)), np.zeros(len(end)), np.full(len(end), -1)
        least, luck = 1 if walking else c.LEAST_WEIGHT / beam.trials, _uniform(photons.stream, 0)
        slack, stream, on = weight / least / luck, _skip(photons.stream, 1), np.arange(len(end))
        while on.size:
            probe = origin[on] + (gone[on, None] + lattice.nudge_mm) * velocity[on]
            here, block = self._cell_at(probe), self._cell_at(probe, c.BLOCK_SHIFT)
            mu = (self._densities[here] * per_density[on]).sum(axis=1)
            slack[on] *= np.where(proposed[on] > 0, 1 - mu / proposed[on], 1)
            collides = slack[on] < 1
            bound = (self._bounds[block] * per_density[on]).sum(axis=1)
            dense = bound * lattice.voxel_mm > 1
            bound = np.fmin(np.fmax(np.where(dense, mu, bound), c.LEAST_MU), c.MOST_MU)
            shift = np.where(dense, 0, self._shifts[block])[:, None]
            inside = probe - (np.clip(probe, 0, lattice.sizes - 1).astype(np.int64) >> shift << shift)
            ahead = np.where(velocity[on] < 0, inside, (1 << shift) - inside)
            face = lattice.nudge_mm + np.maximum((ahead * pace[on]).min(axis=1), 0)
            free = -np.log(_uniform(stream[on], 0)) / bound
            stream[on], proposed[on] = _skip(stream[on], 1), np.where(free < face, bound, 0)
            voxel[on[collides]] = here[collides]
            gone[on] += np.where(collides, 0, np.minimum(free, face))
            # The grid's own face is a cell's too. Rounding must not decide whether one more step follows it.
            margin = np.where(free < face, 0, lattice.nudge_mm / 2)
            on = on[~collides & (gone[on] + margin < end[on])]
        scores = (voxel < 0) & (pixel >= 0) & (order > 0) & (walking != bool(beam.trials))
        weight = np.where(scores, least * np.maximum(slack * luck, 1), 0)
        length = np.where(voxel < 0, np.maximum(end, 0), gone)
        return Flights(
            photons._replace(position=origin, stream=stream), order, walking, length, voxel, pixel, weight
        )

    def _draw_turn(self, energy: Floats, material: Integers, kind: Integers | int, share: Floats) -> Floats:
        node, between = np.divmod(_bits_above(energy, c.ENERGY_BITS) / 2**c.NODE_SHIFT, 1)
        step, within = np.divmod(spread_quantile(share) * c.QUANTILES, 1)
        corners = [
            (between if above else 1 - between)
            * (within if further else 1 - within)
            * self._tables.quantiles[material, kind, node.astype(int) + above, step.astype(int) + further]
            for above, further in np.ndindex(2, 2)
        ]
        return np.sum(corners, axis=0)

    def _scatter(self, photons: _Photons, order: int, kind: Integers | int, turn: Floats) -> _Photons:
        """Return the photons with the energy and the record that an event gives them, not yet turned."""
        kinds = np.broadcast_to(kind, turn.shape)
        return photons._replace(
            energy=np.maximum(photons.energy * energy_ratio(photons.energy, turn, kind), c.LOWEST_KEV),
            plane=np.where(order, c.MULTIPLE, kinds),
            event=np.stack([photons.event[:, 0], kinds, _transfer_bin(photons.energy, turn)], axis=1),
        )

    def _connect(self, photons: _Photons, order: int, material: Integers, kind: int) -> Flights:
        """Send trial photons of one kind of scatter from collisions to the detector.

        Trials are aimed at random points of it while that gives each a weight under 1. Close to the
        detector, or for a narrow phase function, they follow the phase function, and some miss.
        """
        beam, tables, bins = self._beam, self._tables, _energy_bin(photons.energy)
        share, peak = tables.kinds[bins, material][:, [kind, kind + 2]].T.astype(np.float64)
        point = beam.corner + photons.position @ beam.to_frame.T
        heaviest = peak * beam.size.prod() / np.maximum(self._clearance(point), 0) ** 2
        importance = self._importance[self._cell_at(photons.position, self._lattice.importance_shift)]
        mean = np.minimum(beam.trials * importance * share * np.minimum(heaviest, 1), c.MOST_TRIALS)
        counts = (mean + _uniform(photons.stream, 4)).astype(np.int64)
        of = np.repeat(np.arange(len(counts)), counts)
        number = np.arange(len(of)) - (np.cumsum(counts) - counts)[of]
        trials, aimed, material = photons.take(of), heaviest[of] < 1, material[of]
        counter = _bits(trials.stream, 5) + (2 * number + kind).astype(np.uint32) * np.uint32(c.BRANCH)
        stream = np.stack([counter, trials.stream[:, 1]], axis=1)
        shares = np.stack([_uniform(stream, 0), _uniform(stream, 1)], axis=1)

        target, normal = self._on_detector((shares - 0.5) * beam.size)
        distance = np.linalg.norm(target - point[of], axis=1)
        way = (target - point[of]) / distance[:, None]
        drawn = self._draw_turn(trials.energy, material, kind, shares[:, 0])
        turn = np.where(aimed, ((way - trials.direction) ** 2).sum(axis=1) / 2, drawn)
        solid_angle = beam.size.prod() * np.maximum(-(way * normal).sum(axis=1), 0) / distance**2
        section = free_electron_shape(energy_ratio(trials.energy, turn, kind), turn)
        section *= tables.factors[material, kind, _transfer_bin(trials.energy, turn)]
        chance = np.where(aimed, section * solid_angle / tables.attenuation[bins[of], material], share[of])
        way = np.where(aimed[:, None], way, _deflect(trials.direction, drawn, shares[:, 1]))
        trials = self._scatter(trials, order, kind, turn)._replace(direction=way, stream=_skip(stream, 2))
        return self._fly(trials, order + 1, chance / mean[of], walking=False)

    def _follow(self, key: int, histories: Integers, out_totals: Floats) -> Iterator[Flights]:
        """Yield the flights of all the histories, order by order, each followed by its connections."""
        photons, order = self._emit(key, histories), 0
        while len(photons.energy):
            flights = self._fly(photons, order, 1.0, walking=True)
            yield flights
            collides = flights.voxel >= 0
            out_totals[c.ESCAPED if order else c.UNSCATTERED] += photons.energy[~collides].sum()
            moved = flights.length[:, None] * photons.direction @ self._beam.to_index.T
            event = np.repeat(flights.voxel[:, None], 3, axis=1)
            photons = flights.photons._replace(position=flights.photons.position + moved, event=event)
            photons = photons.take(collides)
            bins, stream = _energy_bin(photons.energy), photons.stream
            parts = np.cumsum(self._densities[photons.event[:, 0]] * self._tables.attenuation[bins], axis=1)
            material = np.argmax(parts > (_uniform(stream, 0) * parts[:, -1])[:, None], axis=1)
            for kind in (c.COMPTON, c.RAYLEIGH) if self._beam.trials else ():
                yield self._connect(photons, order, material, kind)
            limits = np.cumsum(self._tables.kinds[bins, material, :2], axis=1)
            outcome = (_uniform(stream, 1)[:, None] >= limits).sum(axis=1)
            kinds, survives = outcome % 2, outcome < 2
            turn = self._draw_turn(photons.energy, material, kinds, _uniform(stream, 2))
            direction = _deflect(photons.direction, turn, _uniform(stream, 3))
            after = self._scatter(photons, order, kinds, turn)
            out_totals[c.ABSORBED] += (photons.energy - survives * after.energy).sum()
            photons = after._replace(direction=direction, stream=_skip(stream, 6)).take(survives)
            order += 1


def deviate(sums: Floats, histories: int) -> tuple[Floats, Floats]:
    """Return the mean score of a history from the batches' sums (batches, ...), and their deviations.

    The deviations' squares add up to the mean's variance, also after any linear map of both.
    """
    # History h is in batch h % batches.
    sizes = [ceil_div(histories - batch, len(sums)) for batch in range(min(len(sums), histories))]
    counts = np.reshape(sizes, (-1, *[1] * (sums.ndim - 1)))
    mean = sums.sum(axis=0) / histories
    return mean, (sums[: len(counts)] - counts * mean) / np.sqrt(counts * (len(counts) - 1.0) * histories)
