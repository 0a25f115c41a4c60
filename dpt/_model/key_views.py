"""Choosing a few views that stand for all, and interpolating between them, in any order of the views."""

import numpy as np
from scipy.interpolate import RBFInterpolator

from dpt._arguments import Floats
from dpt.geometry._trajectory import Trajectory

# Travelling one detector's height along the axis counts as turning by this many radians.
_TURN_PER_HEIGHT = 0.3


def locate_views(views: Trajectory) -> Floats:
    """Return a point for each view. The distance between two is about the angle between the views."""
    rays, centres = views.central_rays, views.middles
    across, down = np.array([view._across for view in views]), np.array([view.v for view in views])
    width, height = np.multiply(views[0].shape[::-1], views[0].spacing_mm)
    moves = centres - np.mean(centres, axis=0)
    # A detector of a few rows sees much the same until it has moved by far more than its height.
    rise = moves @ down.mean(axis=0) * _TURN_PER_HEIGHT / max(height, width / 20)
    sideways = np.einsum("vi,vi->v", moves, across) / width
    return np.column_stack([np.hstack([rays, across, down]) / np.sqrt(2), rise, sideways])


def spread_views(places: Floats, reach: float, most: int) -> list[int]:
    """Return the sorted indices of views, taken farthest first until every other is within `reach` of one."""
    chosen, distances = [0], np.linalg.norm(places - places[0], axis=1)
    while distances.max() > reach and len(chosen) < most:
        chosen.append(int(np.argmax(distances)))
        distances = np.minimum(distances, np.linalg.norm(places - places[chosen[-1]], axis=1))
    return sorted(chosen)


def weigh_keys(keys: Floats, places: Floats) -> Floats:
    """Return the (places, keys) weights of a smooth interpolation. Each row adds up to 1."""
    if len(keys) == 1:
        return np.ones((len(places), 1))
    spacing = np.median(np.sort(np.linalg.norm(keys[:, None] - keys, axis=-1), axis=1)[:, 1])
    return RBFInterpolator(keys, np.eye(len(keys)), kernel="multiquadric", epsilon=1 / spacing)(places)
