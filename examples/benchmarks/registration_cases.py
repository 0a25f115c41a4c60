"""Registration problems with a known answer, whose X-rays RTK makes, with the faults of real ones."""

from dataclasses import dataclass

import numpy as np
from peers import rtk_projector
from scipy.ndimage import gaussian_filter
from scipy.spatial.transform import Rotation

from dpt.geometry import carm_view

# A 90 kVp beam in five bins: 30, 40, 50, 60 and 80 keV. Mass attenuation is NIST's, in cm^2/g.
SHARES = np.array([0.12, 0.25, 0.25, 0.24, 0.14])
WATER = np.array([0.3756, 0.2683, 0.2269, 0.2059, 0.1837])
BONE = np.array([1.331, 0.6655, 0.4242, 0.3148, 0.2229])
IRON = np.array([8.176, 3.629, 1.958, 1.205, 0.5952])
PHOTONS = 100_000


@dataclass
class Case:
    """`paths` is (views, 3, rows, columns): the g/cm^2 of water, bone and steel that made the images."""

    views: list
    images: np.ndarray
    truth: np.ndarray
    start: np.ndarray
    paths: np.ndarray


def motion(rng, centre, degrees, mm):
    """A turn about `centre` and a shift, each uniform on every axis."""
    pose = np.eye(4)
    pose[:3, :3] = Rotation.from_euler("xyz", rng.uniform(-degrees, degrees, 3), degrees=True).as_matrix()
    pose[:3, 3] = centre - pose[:3, :3] @ centre + rng.uniform(-mm, mm, 3)
    return pose


def points_of(mask, grid, most=20_000):
    indices = np.argwhere(mask)[:, ::-1]
    return indices[:: len(indices) // most + 1] @ grid.affine[:3, :3].T + grid.origin_mm


def distance(points, first, second):
    """The mean distance in mm between the points under two poses."""
    difference = first - second
    return float(np.linalg.norm(points @ difference[:3, :3].T + difference[:3, 3], axis=1).mean())


def steel(view, rods):
    """Return the mm of steel on each ray, for rods given as (middle, axis, radius, half length)."""
    rays = view.pixel_centre(*np.indices(view.shape)) - view.source_mm
    rays /= np.linalg.norm(rays, axis=-1, keepdims=True)
    total = np.zeros(view.shape)
    for middle, axis, radius, half_length in rods:
        offset, normal = middle - view.source_mm, np.cross(rays, axis)
        sine = np.linalg.norm(normal, axis=-1)
        gap = normal @ offset / sine
        along = (np.cross(offset, rays) * normal).sum(axis=-1) / sine**2
        total += 2 * np.sqrt(np.maximum(radius**2 - gap**2, 0)) / sine * (np.abs(along) < half_length)
    return total


def exposure(rng, water, bone, metal, pitch_mm, opening=1.0):
    """Turn g/cm^2 of each material into depths with an unknown gain and offset. `opening` dims the beam."""
    primary = sum(
        share * np.exp(-(a * water + b * bone + c * metal))
        for share, a, b, c in zip(SHARES, WATER, BONE, IRON, strict=True)
    )
    # Scatter arises where the beam is both strong and attenuated, and spreads over centimetres.
    scatter = gaussian_filter(-primary * np.log(primary + 1e-30), 40 / pitch_mm, truncate=3)
    behind = water > np.percentile(water[water > 0], 50)
    scatter *= 0.5 / np.median(scatter[behind] / primary[behind])
    if np.ndim(opening):
        scatter *= gaussian_filter(opening, 40 / pitch_mm, truncate=3)
    counts = rng.poisson(PHOTONS * (primary * opening + scatter))
    return np.float32(rng.uniform(0.7, 1.4) * -np.log(np.maximum(counts, 0.5) / PHOTONS) + rng.uniform(-1, 1))


def project_tissue(volume, views, pose):
    """Return the g/cm^2 of water and of bone in a volume in HU, (2, views, rows, columns), by RTK."""
    hu = np.maximum(volume.values, -1000, dtype=np.float32)
    bone_share = np.maximum(hu - 100, 0) / 1400
    densities = (np.minimum(1 + hu / 1000, 1.1) * np.maximum(1 - bone_share, 0), 1.92 * bone_share)
    placed = pose @ volume.grid.affine
    grid = type(volume.grid)(
        volume.grid.shape, volume.grid.spacing_mm, placed[:3, 3], placed[:3, :3] / volume.grid.spacing_mm
    )
    return np.array([np.maximum(rtk_projector(density, grid, views)(), 0) / 10 for density in densities])


def make_case(volume, seed, *, centre=None, degrees=30, mm=50, **detector):
    """Two views 60 to 90 degrees apart, the first within 30 degrees of PA, of a volume in HU."""
    rng = np.random.default_rng(seed)
    centre = volume.grid.centre_mm if centre is None else centre
    truth = motion(rng, centre, 5, 10)
    start = truth @ motion(rng, centre, degrees, mm)
    first = rng.uniform(-30, 30)
    angles = (first, first + rng.choice([-1, 1]) * rng.uniform(60, 90))
    views = [carm_view(angle, rng.uniform(-10, 10), isocentre_mm=centre, **detector) for angle in angles]
    water, bone = project_tissue(volume, views, truth)

    field = views[0].shape[0] * views[0].spacing_mm[1]
    rods = [
        (
            centre + field * rng.uniform(-0.12, 0.12, 3),
            Rotation.random(rng=rng).apply([0, 0, 1]),
            radius,
            field * length,
        )
        for radius, length in ((field / 80, 0.3), (field / 400, 0.4))
    ]
    paths = [(water[i], bone[i], 0.787 * steel(view, rods)) for i, view in enumerate(views)]
    images = [exposure(rng, *own, view.spacing_mm[0]) for own, view in zip(paths, views, strict=True)]
    return Case(views, np.array(images), truth, start, np.float32(paths))
