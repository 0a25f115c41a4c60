"""Cone-beam scans with a laboratory's flaws, from exact chords through ellipsoids and boxes.

Nothing here uses dpt's projector. The field of view has a radius of about 10 mm at any resolution.
"""

from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from scipy.spatial.transform import Rotation

from dpt.geometry import circular_views
from dpt.volumes import GridSpec

FLAWS = ("axis", "roll", "rings", "bad_pixels", "drift", "hardening", "wide", "motion")
FIELD_MM, TO_AXIS_MM, TO_DETECTOR_MM = 20.0, 90.0, 270.0
AXIS_OF_WIDTH, ROLL_DEG, GAIN_ERROR, FLUX_LOSS, WIDENING = -0.021, -0.7, 0.012, 0.07, 1.4
LONG = 1e3

# Three energies: their shares of the beam, and each material's attenuation in 1/mm.
SHARES = np.array([0.3, 0.45, 0.25])
MATERIALS = {
    "air": np.zeros(3),
    "polymer": 0.035 * np.array([1.6, 0.85, 0.55]),
    "mineral": 0.07 * np.array([1.75, 0.8, 0.46]),
    "metal": 0.15 * np.array([1.85, 0.77, 0.39]),
}


@dataclass(frozen=True)
class Solid:
    """An ellipsoid or a box, turned about z, which takes the place of the material that it lies `within`."""

    centre: tuple
    half_sizes: tuple
    material: str
    within: str = "air"
    turn_deg: float = 0.0
    is_box: bool = False

    @property
    def to_unit(self):
        turn = Rotation.from_euler("z", -self.turn_deg, degrees=True).as_matrix()
        return turn / np.array(self.half_sizes)[:, None]

    @property
    def corners(self):
        corners = np.array(list(product((-1, 1), repeat=3))) @ np.linalg.inv(self.to_unit).T + self.centre
        return np.clip(corners, -3 * FIELD_MM, 3 * FIELD_MM)

    @property
    def contrast(self):
        return MATERIALS[self.material] - MATERIALS[self.within]

    def measure_chords(self, source, directions):
        start, steps = self.to_unit @ (source - self.centre), directions @ self.to_unit.T
        if self.is_box:
            inverse = 1 / np.where(steps == 0, 1e-30, steps)
            middles, halves = -start * inverse, np.abs(inverse)
            return np.maximum((middles + halves).min(-1) - (middles - halves).max(-1), 0)
        squares = np.einsum("...i,...i", steps, steps)
        return 2 * np.sqrt(np.maximum((steps @ start) ** 2 - squares * (start @ start - 1), 0)) / squares

    def contains(self, points):
        unit = (points - self.centre) @ self.to_unit.T
        return (np.abs(unit).max(-1) if self.is_box else np.square(unit).sum(-1)) <= 1


def _scatter_grains(count, centre, reach, within, materials):
    rng, grains = np.random.default_rng(5), []
    while len(grains) < count:
        offset, radius = rng.uniform(-1, 1, 3), rng.uniform(0.25, 0.9)
        place = centre + offset * reach
        is_apart = all(np.linalg.norm(place - g.centre) > radius + g.half_sizes[0] for g in grains)
        if is_apart and np.hypot(*offset[:2]) < 1:
            grains.append(Solid(tuple(place), (radius,) * 3, materials[len(grains) % len(materials)], within))
    return grains


PHANTOMS = {
    # An oval rock core, off the axis, with pores and grains.
    "core": [
        Solid((1.0, -0.7, 0), (7.6, 6.2, LONG), "mineral", turn_deg=25),
        *_scatter_grains(45, np.array([1.0, -0.7, 0]), (5.2, 5.2, 4), "mineral", ("air", "metal", "polymer")),
    ],
    # A moulded block with a bore, a pin, a plate and voids.
    "part": [
        Solid((-0.8, 0.6, 0), (6.4, 4.6, LONG), "polymer", turn_deg=-15, is_box=True),
        Solid((-4.0, 2.2, 0), (1.6, 1.6, LONG), "air", "polymer"),
        Solid((3.2, 1.4, 0.5), (0.9, 0.9, 3.5), "metal", "polymer"),
        Solid((-0.6, -2.2, -0.5), (3.2, 0.7, 2.6), "mineral", "polymer", -15, is_box=True),
        *_scatter_grains(8, np.array([0, 1.6, 0]), (1.3, 1.3, 4), "polymer", ("air", "mineral")),
    ],
    # A fruit that ends within the detector's height, with a skin, a stone, a cavity and seeds.
    "fruit": [
        Solid((-1.0, -1.2, 0.2), (7.4, 6.6, 3.4), "mineral", turn_deg=70),
        Solid((-1.0, -1.2, 0.2), (6.9, 6.1, 3.0), "polymer", "mineral", 70),
        Solid((-3.6, -2.6, 0.3), (2.2, 1.5, 1.4), "mineral", "polymer", -40),
        Solid((-3.2, 1.6, -0.2), (1.0, 1.4, 1.0), "air", "polymer"),
        *_scatter_grains(9, np.array([1.7, -0.6, 0.2]), (1.7, 2.4, 1.1), "polymer", ("mineral", "metal")),
    ],
    # Two tubes and a wire, all on the axis, so that every view is the same.
    "tube": [
        Solid((0, 0, 0), (8.0, 8.0, LONG), "mineral"),
        Solid((0, 0, 0), (6.8, 6.8, LONG), "air", "mineral"),
        Solid((0, 0, 0), (4.0, 4.0, LONG), "metal"),
        Solid((0, 0, 0), (3.85, 3.85, LONG), "air", "metal"),
        Solid((0, 0, 0), (0.15, 0.15, LONG), "metal"),
    ],
    "nothing": [],
}


@dataclass(frozen=True)
class FlawedScan:
    """Depths with their nominal views, the views that made them, and the solids in the beam."""

    depths: np.ndarray
    views: tuple
    true_views: tuple
    grid: GridSpec
    solids: list

    @property
    def truth(self):
        """The attenuation of a thin sample, in 1/mm, averaged over eight points in each voxel."""
        voxel, origin = self.grid.spacing_mm[0], np.array(self.grid.origin_mm)
        points = origin + voxel * np.stack(np.indices(self.grid.shape)[::-1], -1)
        values = np.zeros(self.grid.shape, np.float32)
        for solid in self.solids:
            box = _enclose((solid.corners - origin)[:, ::-1] / voxel)
            for offset in product((-voxel / 4, voxel / 4), repeat=3):
                values[box] += SHARES @ solid.contrast / 8 * solid.contains(points[box] + offset)
        return values


def _enclose(indices):
    lows, highs = np.maximum([indices.min(0), indices.max(0) + 2], 0).astype(int)
    return tuple(map(slice, lows, highs))


def _disturb(view, time, flaws):
    u, v, centre = np.array(view.u), np.array(view.v), view.centre_mm
    rows, columns = view.shape
    pitch, shift = view.spacing_mm[0], np.zeros(3)
    if "axis" in flaws:
        centre = centre + AXIS_OF_WIDTH * columns * pitch * u
    if "roll" in flaws:
        u, v = Rotation.from_rotvec(ROLL_DEG * np.cross(u, v), degrees=True).apply([u, v])
    if "motion" in flaws:
        # The sample settles, and sways once. Its mean position is the nominal one.
        settling = np.exp(-3 * time) - (1 - np.exp(-3)) / 3
        shift = settling * np.array([0.1, -0.15, 0.2]) + np.sin(4 * np.pi * time) * np.array([0.04, 0, 0.03])
    origin = centre - pitch * ((columns - 1) * u + (rows - 1) * v) / 2
    return replace(view, source_mm=view.source_mm - shift, origin_mm=origin - shift, u=u, v=v)


def _transmit(solids, view, is_polychromatic):
    _, directions = view.rays(*np.indices(view.shape))
    directions /= np.linalg.norm(directions, axis=-1, keepdims=True)
    depths = np.zeros((*view.shape, len(SHARES)))
    for solid in solids:
        box = _enclose(view.project(solid.corners))
        chords = solid.measure_chords(np.array(view.source_mm), directions[box])
        depths[box] += chords[..., None] * solid.contrast
    return np.exp(-depths) @ SHARES if is_polychromatic else np.exp(-depths @ SHARES)


def flawed_scan(
    phantom, flaws=FLAWS, *, columns=96, rows=48, views=120, arc_deg=360, photons=30000, seed=0, margin=0
):
    """Scan one of `PHANTOMS`, or a list of solids, with some of `FLAWS`. Photon noise is always there.

    `margin` adds so many columns on each side of the detector, and leaves the grid as it is.
    """
    assert set(flaws) <= set(FLAWS)
    rng, voxel = np.random.default_rng(seed), FIELD_MM / columns
    shape, columns = (rows, columns, columns), columns + 2 * margin
    solids = PHANTOMS[phantom] if isinstance(phantom, str) else phantom
    if "wide" in flaws:
        scale = np.array([WIDENING, WIDENING, 1])
        solids = [replace(s, centre=s.centre * scale, half_sizes=s.half_sizes * scale) for s in solids]
    nominal = circular_views(
        np.arange(views) * arc_deg / views,
        shape=(rows, columns),
        spacing_mm=(voxel * TO_DETECTOR_MM / TO_AXIS_MM,) * 2,
        source_to_isocentre_mm=TO_AXIS_MM,
        source_to_detector_mm=TO_DETECTOR_MM,
    )
    times = (np.arange(views) + 0.5) / views
    true_views = tuple(_disturb(view, time, flaws) for view, time in zip(nominal, times, strict=True))
    signal = np.stack([_transmit(solids, view, "hardening" in flaws) for view in true_views])
    if "drift" in flaws:
        signal *= (1 - FLUX_LOSS * times**0.7 + 0.004 * rng.standard_normal(views))[:, None, None]
    signal = np.maximum(rng.poisson(photons * signal), 0.5) / photons
    if "rings" in flaws:
        # Each pixel has its own error, and each column's amplifier adds one.
        signal *= 1 + GAIN_ERROR * (rng.standard_normal((rows, columns)) + 0.3 * rng.standard_normal(columns))
    if "bad_pixels" in flaws:
        for level in np.resize([1e-3, 1.5], max(rows * columns // 1000, 2)):
            signal[:, rng.integers(rows), rng.integers(columns)] = level
        signal[:, :, int(0.37 * columns)] *= 0.85
    grid = GridSpec(shape, (voxel,) * 3, -voxel * (np.array(shape[::-1]) - 1) / 2)
    return FlawedScan(-np.log(signal).astype(np.float32), nominal, true_views, grid, solids)


def measure_error(values, truth):
    """Return the RMS error after one scale factor, over the truth's RMS, where every view sees the volume."""
    z, y, x = np.ogrid[tuple(slice(-1, 1, size * 1j) for size in truth.shape)]
    seen = (np.hypot(x, y) < 0.94) & (np.abs(z) < 0.8)
    found, wanted = values[seen].astype(np.float64), truth[seen].astype(np.float64)
    return np.linalg.norm(found * (found @ wanted) / (found @ found) - wanted) / np.linalg.norm(wanted)
