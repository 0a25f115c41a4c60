"""Setting up the similarity of a batch of poses: which pixels to render, and how much each counts."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import maximum_filter, uniform_filter

from dpt._arguments import Floats
from dpt._reference.registration import edges
from dpt._registration.operators import NormalEquations, Patches, Projection
from dpt._registration.problem import Level, Problem
from dpt._registration.shots import Image, Pair, Shot, part_of, typical_edge

# A patch counts half when its edges vary by this share of the image's typical edge, both squared.
_FLOOR = 0.03
# A pixel counts half when a cut face's outer half voxel makes this share of its edges, both squared.
_CUT_SHARE = 0.03
# The pixels that a shadow may move before it leaves its window.
_ROOM = 6


@dataclass(frozen=True)
class Similarity:
    """How patches are compared.

    Attributes:
        cell: Half the side of a patch, in pixels.
        sharpness: From 0 to below 1: how much more a patch counts for matching well.
        discounts_cuts: Whether to look away from where the scan cuts through the anatomy.
    """

    cell: int
    sharpness: float
    discounts_cuts: bool = False


def _windows(problem: Problem, shot: Shot, poses: Floats, cell: int) -> tuple[Pair, Pair]:
    """Return a corner for each pose and one shape, such that each window holds that pose's shadow.

    Corners are multiples of `cell`, so windows have the same patches where they overlap.
    """
    low, high = problem.shadows(shot.view, poses)
    cells = (np.array(shot.view.shape) - 1) // cell
    first = np.clip(np.floor((low - _ROOM) / cell) - 1, 0, cells).astype(int)
    last = np.clip(np.ceil((high + _ROOM) / cell) + 1, 0, cells).astype(int)
    size = np.maximum((last - first).max(axis=0), 2)
    return np.minimum(first, cells - size) * cell, size * cell + 1


def _texture(image: NDArray[np.float32]) -> Image:
    """Return the variance of the edges around each pixel."""
    own = edges(image)
    own -= uniform_filter(own, (1, 5, 5))
    return np.pad(np.maximum(uniform_filter(np.square(own).sum(axis=0), 5), 0), (0, 1), "edge")


def _without_cuts(problem: Problem, shot: Shot, poses: Floats, corners: Pair, wholes: Image) -> Shot:
    """Lower the weights where the rendered edges come from the ends of the scan.

    The patient does not end there. Those edges are strong, and even in a simulated image they sit half a
    voxel from ours, by another projector's convention, which moves a single view's depth by millimetres.
    `wholes` holds the depths at each pose, in the window at its corner.
    """
    faces = problem.anatomy.cut_faces(problem.centre)
    if not faces:
        return shot
    shape = wholes.shape[1:]
    views = [part_of(shot.view, corner, shape) for corner in corners]
    cuts = np.sum([Projection(face, views).depths(poses) for face in faces], axis=0)
    # One map for all poses keeps their scores comparable.
    shares = np.zeros(shot.view.shape, np.float32)
    for (row, column), whole, cut in zip(corners, wholes, cuts, strict=True):
        share = maximum_filter(_texture(cut) / (_texture(whole) + 1e-3 * typical_edge(whole)), 3)
        window = shares[row : row + shape[0], column : column + shape[1]]
        np.maximum(window, share, out=window)
    return replace(shot, weights=(shot.weights / (1 + shares / _CUT_SHARE)).astype(np.float32))


def objective(problem: Problem, level: Level, poses: Floats, similarity: Similarity) -> list[NormalEquations]:
    """Return an operator for each view, for poses that stay near `poses`."""
    operators = []
    for shot in level.shots:
        corners, shape = _windows(problem, shot, poses, similarity.cell)
        count = len(poses) if similarity.discounts_cuts else 1
        views = [part_of(shot.view, corner, shape) for corner in corners[:count]]
        rendered, first = Projection(level.field, views).depths(poses[:count]), shot.window(corners[0], shape)
        floors = (_FLOOR * typical_edge(rendered[0]), _FLOOR * typical_edge(first.image, first.weights))
        if similarity.discounts_cuts:
            shot = _without_cuts(problem, shot, poses, corners, rendered)
        made = {tuple(corner): shot.window(corner, shape) for corner in np.unique(corners, axis=0)}
        windows = [made[tuple(corner)] for corner in corners]
        operators.append(
            NormalEquations(
                level.field,
                [window.view for window in windows],
                np.array([window.image for window in windows]),
                np.array([window.weights for window in windows]),
                Patches(floors, similarity.cell, similarity.sharpness),
            )
        )
    return operators
