"""Cone-beam scans of bodies of water, with and without their scatter."""

import numpy as np

import dpt
from dpt.geometry import circular_views
from dpt.volumes import GridSpec


def make_body(width_mm=300.0, depth_mm=300.0, length_mm=300.0, voxel_mm=3.0, bones=False):
    """An elliptical cylinder of water along z, whose edge voxels are partly filled."""
    nx, ny, nz = int(width_mm / voxel_mm) + 4, int(depth_mm / voxel_mm) + 4, 10
    y, x = ((np.arange(4 * n) - (4 * n - 1) / 2) * voxel_mm / 4 for n in (ny, nx))
    section = np.where(np.hypot(2 * x / width_mm, 2 * y[:, None] / depth_mm) < 1, 0.0, -1000)
    for side in (-1, 1) if bones else ():
        section[np.hypot(x - side * 0.3 * width_mm, y[:, None] - 0.1 * depth_mm) < 22] = 1000
    values = np.tile(section.reshape(ny, 4, nx, 4).mean(axis=(1, 3), dtype="f4"), (nz, 1, 1))
    spacing = np.array([voxel_mm, voxel_mm, length_mm / nz])
    return dpt.Volume(
        values, GridSpec(values.shape, spacing, -spacing * (np.array([nx, ny, nz]) - 1) / 2), "hu"
    )


def make_orbit(angles_deg, shape=(30, 52), pitch_mm=10.0, **options):
    distances = {"source_to_isocentre_mm": 1000, "source_to_detector_mm": 1500}
    return circular_views(angles_deg, shape=shape, spacing_mm=(pitch_mm, pitch_mm), **distances | options)


def to_depths(signal, spectrum, detector="integrating"):
    return dpt.counts_to_depths(signal, spectrum.open_beam(detector), floor=1e-20)


def reconstruct_plane(depths, views):
    """Return FDK's middle slice, of 81x81 voxels of 5 mm."""
    return dpt.reconstruct(depths, views, dpt.grid_for(views, voxel_mm=5.0, sizes=(81, 81, 1))).values[0]


def measure_cupping(plane):
    """Return the share by which the middle of the body of 300 mm is below its rim, in such a slice."""
    radii = 5.0 * np.hypot(*np.indices(plane.shape) - 40)
    return float(1 - plane[radii < 40].mean() / plane[(radii > 110) & (radii < 130)].mean())
