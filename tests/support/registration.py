"""Small registration problems with a known answer."""

from functools import cache

import numpy as np
from scipy.ndimage import gaussian_filter
from scipy.spatial.transform import Rotation

import dpt
from dpt.geometry import carm_view
from dpt.io import load_demo_ct
from dpt.volumes import GridSpec, Volume


@cache
def chest():
    """The demo CT at about 5 mm, far from the origin."""
    demo = load_demo_ct()
    values = demo.values[:132].reshape(66, 2, 64, 2, 64, 2).mean(axis=(1, 3, 5))
    return Volume(
        values, GridSpec(values.shape, np.multiply(demo.grid.spacing_mm, 2), (-100, -190, -700)), "hu"
    )


def two_views(volume, side=96, width_mm=420.0):
    pitch = (width_mm / side,) * 2
    return [
        carm_view(a, 5, isocentre_mm=volume.grid.centre_mm, shape=(side, side), spacing_mm=pitch)
        for a in (10, 85)
    ]


def moved(volume, degrees, mm):
    """The pose that turns about the volume's centre, and then shifts."""
    pose, centre = np.eye(4), volume.grid.centre_mm
    pose[:3, :3] = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix()
    pose[:3, 3] = centre - pose[:3, :3] @ centre + mm
    return pose


def error_mm(volume, found, truth):
    """The mean distance over the corners of the middle half of the grid."""
    points = np.c_[(volume.grid.corners_mm + volume.grid.centre_mm) / 2, np.ones(8)]
    return np.linalg.norm(points @ (found - truth).T, axis=1).mean()


def xray(volume, view, pose=None, seed=0):
    """Depths by another rule than the job's, with hardening, scatter, noise, a rod, a gain and an offset."""
    depths = dpt.render(volume, view, pose, integration="cell_gauss")
    rows, columns = np.indices(view.shape) / np.reshape(view.shape, (2, 1, 1))
    depths = depths + 3 * ((np.abs(columns - 0.3 - 0.3 * rows) < 0.015) & (rows < 0.7))
    primary = 0.6 * np.exp(-0.8 * depths) + 0.4 * np.exp(-1.5 * depths)
    signal = primary + 0.02 * gaussian_filter(primary, view.shape[0] / 8)
    return 7 - 0.3 * np.log(np.random.default_rng(seed).poisson(3e5 * signal) + 1)


def pebble(seed, place=(0, 0, 0), size=(9, 7, 13)):
    """A lumpy ellipsoid with half axes `size` in mm, at `place` on a grid that all pebbles share."""
    grid = GridSpec((32, 24, 40), (1.5,) * 3, (-29.25, -17.25, -23.25))
    centres = np.moveaxis(np.indices(grid.shape)[::-1], 0, -1) * 1.5 + grid.origin_mm - place
    lumps = gaussian_filter(np.random.default_rng(seed).normal(size=grid.shape), 1.3)
    lumps = np.roll(lumps / lumps.std(), np.rint(np.divide(place, 1.5)).astype(int), axis=(2, 1, 0))
    inside = np.clip(4 * (1 - np.linalg.norm(centres / size, axis=-1)), 0, 1)
    return Volume(np.float32(0.03 * inside * np.maximum(1 + 0.7 * lumps, 0)), grid, "per_mm")


def shadows(volumes, views, poses, seed=0):
    """The noisy depths of several bodies together, by another rule than the job's."""
    pairs = zip(volumes, poses, strict=True)
    depths = sum(dpt.render(volume, views, pose, integration="cell_gauss") for volume, pose in pairs)
    return depths + np.random.default_rng(seed).normal(0, 0.004, depths.shape)
