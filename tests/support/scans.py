"""Analytic scans of balls, and the measured scans."""

import numpy as np
import scipy.io

from dpt.geometry import DetectorGeometry, circular_views, pack_views, unpack_views
from dpt.io import load_scan
from dpt.volumes import GridSpec

MU = 0.02
CONE = {"source_to_isocentre_mm": 200, "source_to_detector_mm": 320}


def centred_grid(shape, spacing_mm, orientation=None):
    axes = np.eye(3) if orientation is None else np.asarray(orientation)
    spacing = np.broadcast_to(spacing_mm, 3)
    return GridSpec(shape, spacing, -axes @ (spacing * (np.array(shape[::-1]) - 1) / 2), axes)


def distances_from(grid, centre):
    indices = np.moveaxis(np.indices(grid.shape)[::-1], 0, -1)
    return np.linalg.norm(indices @ grid.affine[:3, :3].T + grid.origin_mm - centre, axis=-1)


def ball_depths(views, centre, radius, mu=MU):
    """Return mu times each ray's chord through a ball."""
    images = []
    for view in views:
        starts, rays = view.rays(*np.indices(view.shape))
        rays = rays / np.linalg.norm(rays, axis=-1, keepdims=True)
        missed_by = np.sum(np.cross(starts - centre, rays) ** 2, axis=-1)
        images.append(2 * mu * np.sqrt(np.maximum(radius**2 - missed_by, 0)))
    return np.array(images, np.float32)


def moved_views(views, rotation, shift=(0, 0, 0)):
    """Return the views after a rigid motion of the world."""
    moved = []
    for view in views:
        numbers = pack_views(view).reshape(4, 3) @ np.transpose(rotation)
        numbers[1 if view.parallel else 0 : 2] += shift
        moved += unpack_views(numbers.ravel(), view)
    return moved


def small_scan(count=24):
    """Return depths, views and a grid: a ball with a denser bead, small enough to solve many times."""
    views = circular_views(np.arange(count) * 360 / count, shape=(20, 24), spacing_mm=(2.4, 2.4), **CONE)
    depths = ball_depths(views, (1, -1, 0), 11) + ball_depths(views, (4, 2, 1), 4)
    return depths, views, centred_grid((14, 16, 18), (1.7, 1.8, 1.9))


def htc_disc(data):
    """Return the depths, views, grid, published reconstruction and segmentation of HTC2022's disc `ta`."""
    folder = data / "scans" / "htc2022"

    def only_array(suffix):
        variables = scipy.io.loadmat(folder / f"htc2022_ta_full_{suffix}.mat")
        return next(value for name, value in variables.items() if name[0] != "_")[None, ::-1]

    scan, pixel_mm = load_scan(folder / "htc2022_ta_full.mat"), 0.1483223
    published, segmented = only_array("recon_fbp") / pixel_mm, only_array("recon_fbp_seg") > 0
    return scan.depths, scan.views, centred_grid((1, 512, 512), pixel_mm), published, segmented


def exact_scan():
    """Return depths, views and a grid made of small whole numbers, so they are the same on every machine."""
    views = [
        DetectorGeometry(
            (50 * s, -50 * c, 0), (-25 * s - 4 * c, 25 * c - 4 * s, 1), (c, s, 0), (0, 0, -1), (2, 2), (2, 5)
        )
        for c, s in ((1, 0), (0.6, 0.8), (0, 1), (-0.8, 0.6), (-1, 0), (0, -1))
    ]
    depths = (np.arange(60).reshape(6, 2, 5) * 7 % 11 + 5) / 16
    return depths, views, GridSpec((2, 3, 4), (2, 2, 1), (-3, -2, -0.5))


def save_scan(path, depths, angles_deg, pitch_mm):
    """Write a cone-beam scan with the distances of CONE, in diffct's layout."""
    distances = {"sid": CONE["source_to_isocentre_mm"], "sdd": CONE["source_to_detector_mm"]}
    np.savez(path, sinogram=depths, angles=-np.radians(angles_deg), du=pitch_mm, dv=pitch_mm, **distances)
    return path


def rod_depths(views, centre, radius, mu=MU):
    """Return mu times each ray's chord through an endless rod along z."""
    images = []
    for view in views:
        starts, rays = view.rays(*np.indices(view.shape))
        level = np.linalg.norm(rays[..., :2], axis=-1)
        missed_by = np.cross(starts - (*centre, 0), rays)[..., 2] / level
        chords = 2 * np.sqrt(np.maximum(radius**2 - missed_by**2, 0))
        images.append(mu * chords * np.linalg.norm(rays, axis=-1) / level)
    return np.array(images, np.float32)
