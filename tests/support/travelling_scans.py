"""Helices and stacked scans of a few balls."""

import numpy as np

from dpt.geometry import circular_views, helical_views
from dpt.geometry._trajectory import Trajectory
from support.scans import MU, centred_grid, distances_from

CONE = {"source_to_isocentre_mm": 100, "source_to_detector_mm": 180, "spacing_mm": (1.08, 1.44)}
BEAMS = {
    "flat": CONE,
    "curved": {**CONE, "detector_radius_mm": 180},
    "parallel": {"parallel": True, "spacing_mm": (0.6, 0.8)},
}
BALLS = [((1, -1, 0), 22, MU), ((9, 3, 4), 7, MU), ((-8, -7, -5), 6, -MU / 2)]
GRID = centred_grid((30, 40, 40), (1.1, 1.1, 1.0))


def balls(views, listed=BALLS):
    """Return the chords of all views at once, which a helix of a thousand needs."""
    path, (rows, columns) = Trajectory.of(views), np.indices(views[0].shape)[..., None]
    pixels = np.float32(path.points(rows[:, :1], 0) + path.points(0, columns[:1]) - path.origins)
    rays = np.float32(path.rays_to(pixels))
    depths = 0
    for centre, radius, mu in listed:
        offsets = pixels - np.float32(centre) if path.parallel else np.float32(path.beams - centre)
        misses = np.einsum("...i,...i", offsets, offsets) - np.einsum("...i,...i", offsets, rays) ** 2
        depths += 2 * mu * np.sqrt(np.maximum(radius**2 - misses, 0))
    return np.moveaxis(depths, -1, 0)


def errors(volume):
    """The relative errors inside the large ball, 2.5 mm or more from every edge."""
    gaps = [distances_from(volume.grid, centre) - radius for centre, radius, _ in BALLS]
    truth = sum(mu * (gap < 0) for gap, (_, _, mu) in zip(gaps, BALLS, strict=True))
    return np.ma.masked_array((volume.values - truth) / MU, (np.abs(gaps) < 2.5).any(axis=0) | (gaps[0] > 0))


def rms(values):
    return np.sqrt(np.mean(values**2))


def helix(pitch, beam="flat", rows=24, columns=96, step=3.0, length=46, **options):
    rise = pitch * 0.8 * rows
    angles = np.arange(0, 360 * length / abs(rise), abs(step)) * np.sign(step)
    return helical_views(angles, rise_per_turn_mm=rise, shape=(rows, columns), **BEAMS[beam], **options)


def stacks(beam, shifts=((0, 0, 0),) * 3, angles=range(0, 360, 3)):
    places = np.array([(0, 0, -13), (0, 0, 0), (0, 0, 13)]) + shifts
    return [
        v
        for place in places
        for v in circular_views(angles, shape=(28, 96), isocentre_mm=place, **BEAMS[beam])
    ]
