"""Scans for the calibration benchmark, and the distance between two geometries of one scan."""

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter1d
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

from dpt.geometry import circular_views, pack_views, unpack_views


def shake(views, seed, shift_mm=0.5, turn=0.02, jitter_mm=0.1, smooth_views=6):
    """Move each view rigidly: smoothly by so much RMS on each axis, and with some jitter."""
    rng = np.random.default_rng(seed)
    paths = gaussian_filter1d(rng.standard_normal((len(views), 6)), smooth_views, axis=0)
    paths = (paths - paths.mean(axis=0)) / paths.std(axis=0)
    shifts = shift_mm * paths[:, :3] + jitter_mm * rng.standard_normal((len(views), 3))
    vectors = pack_views(views).reshape(-1, 4, 3) @ Rotation.from_rotvec(turn * paths[:, 3:]).as_matrix()
    vectors[:, int(views[0].parallel) : 2] += shifts[:, None]
    return unpack_views(vectors.reshape(-1, 12), views)


def fill_ball(radius_mm, count=200):
    directions = np.random.default_rng(0).standard_normal((count, 3))
    radii = radius_mm * np.linspace(0, 1, count) ** (1 / 3)
    return directions * (radii / np.linalg.norm(directions, axis=1))[:, None]


def reprojection_error(views, true_views, points, *, similarity=False):
    """Return the mean distance in pixels between two images of points, after the best similarity if asked."""
    wanted = np.array([view.project(points) for view in true_views])

    def differences(numbers):
        moved = np.exp(numbers[6]) * Rotation.from_rotvec(numbers[3:6]).apply(points) + numbers[:3]
        return (np.array([view.project(moved) for view in views]) - wanted).ravel()

    numbers = least_squares(differences, np.zeros(7), max_nfev=4).x if similarity else np.zeros(7)
    return np.linalg.norm(differences(numbers).reshape(-1, 2), axis=1).mean()


def load_lab_cylinder(data):
    """Return depths and nominal views. With no flats, the brightest pixels stand for the open beam."""
    angles = np.arange(0, 360, 2)
    folder = data / "scans" / "lab_cylinder" / "full"
    counts = np.array([np.asarray(Image.open(folder / f"Projection{angle}.png")).T for angle in angles])
    depths = -np.log(np.maximum(counts, 1) / np.quantile(counts[0], 0.99)).astype(np.float32)
    distances = {"source_to_isocentre_mm": 308.7, "source_to_detector_mm": 457.7}
    return depths, circular_views(-angles, shape=depths.shape[1:], spacing_mm=(127 / 343,) * 2, **distances)
