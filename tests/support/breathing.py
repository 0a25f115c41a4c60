"""A chest of ellipsoids that breathes, with exact line integrals."""

import numpy as np

import dpt

COUNT, TUMOUR, RADIUS = 96, np.array([40.0, 5.0, 0.0]), 14.0
SCANNER = {"spacing_mm": (7.5, 7.5), "source_to_isocentre_mm": 1000, "source_to_detector_mm": 1500}
VIEWS = dpt.geometry.circular_views(np.arange(COUNT) * 360 / COUNT, shape=(32, 44), **SCANNER)
GRID = dpt.grid_for(VIEWS)
TRAVEL = np.array([0, -0.2, -0.7])


def make_signal(breaths):
    """Return the diaphragm's descent in mm at each view, with uneven periods and depths."""
    times = np.linspace(0, 1, COUNT)
    return (15 + 4 * np.sin(9 * times)) * np.sin(np.pi * (breaths * times + 0.2 * np.sin(11 * times))) ** 2


def list_parts(depth, radius=RADIUS):
    """Return (centre, semi-axes, added attenuation) of each part."""
    lungs = [((x, 0, 20 - depth / 2), (32, 42, 65 + depth / 2), -0.016) for x in (-40, 40)]
    vessels = [((-40, y, z - depth * (85 - z) / 130), (7, 7, 7), 0.016) for y, z in ((-15, 0), (15, 40))]
    spine = [((0, 45, z), (11, 11, 9), 0.015) for z in range(-75, 76, 25)]
    tumour = (TUMOUR + depth * TRAVEL, (radius,) * 3, 0.016)
    return [((0, 0, 0), (95, 70, 400), 0.02), *lungs, *vessels, *spine, tumour]


def make_depths(signal, views=VIEWS, radius=RADIUS):
    depths = np.zeros((len(views), *views[0].shape))
    for image, view, depth in zip(depths, views, signal, strict=True):
        # Four rays to a pixel.
        starts, rays = view.rays(*np.indices(np.multiply(view.shape, 2)) / 2 - 0.25)
        rays /= np.linalg.norm(rays, axis=-1, keepdims=True)
        for centre, axes, value in list_parts(depth, radius):
            start, ray = (starts - centre) / axes, rays / axes
            a, b, c = (np.einsum("...i,...i", x, y) for x, y in ((ray, ray), (start, ray), (start, start)))
            chords = 2 * np.sqrt(np.maximum(b**2 - a * (c - 1), 0)) / a
            image += value * chords.reshape(len(image), 2, -1, 2).mean((1, 3))
    return np.float32(depths + np.random.default_rng(0).normal(0, 0.01, depths.shape))


def find_places(grid):
    return np.moveaxis(np.indices(grid.shape)[::-1], 0, -1) @ grid.affine[:3, :3].T + grid.origin_mm


def make_ct(parts, offset_mm=(0, 0, 0)):
    """Return the parts on voxels of 4 mm, in a frame where they lie further by the offset."""
    grid = dpt.grid_for(VIEWS, voxel_mm=4, sizes=(54, 44, 52), centre_mm=offset_mm)
    places, values = find_places(grid) - offset_mm, np.zeros(grid.shape, np.float32)
    for centre, axes, value in parts:
        values += value * np.clip(
            0.5 + (1 - np.linalg.norm((places - centre) / axes, axis=-1)) * min(axes) / 4, 0, 1
        )
    return dpt.Volume(values, grid, "per_mm")
