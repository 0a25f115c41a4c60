"""Patchwise gradient correlation for a batch of poses: which pixels to render, and how much each counts."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import maximum_filter, uniform_filter

from dpt._arguments import Floats
from dpt._reference.registration import edges
from dpt._registration.engines import PatchSettings
from dpt._registration.operators import Derivatives, NormalEquations
from dpt._registration.problem import PoseProblem, PyramidLevel
from dpt._registration.targets import Image, Pair, Target, crop_view, typical_edge
from dpt.geometry import View

# A patch counts half when its edges vary by this share of the image's typical edge, both squared.
# Where the anatomy is faint, its weaker edges are lost in the clutter.
_FLOOR, _FAINT_FLOOR = 0.03, 0.7
# A pixel counts half when a cut face's outer half voxel makes this share of its edges, both squared.
_CUT_SHARE = 0.03
# The pixels that a shadow may move before it leaves its window.
_MARGIN = 6


@dataclass(frozen=True)
class Similarity:
    """How patches are compared.

    Attributes:
        cell: Half the side of a patch, in pixels.
        sharpness: From 0 to below 1: how much more a patch counts for matching well.
        exact: Whether to look away from where a scan cuts through the anatomy, and to trace a mesh itself.
        whitens: Whether the targets are whitened if the problem asks for that.
        judges: Whether the matched filter then gives the significance.
    """

    cell: int
    sharpness: float
    exact: bool = False
    whitens: bool = True
    judges: bool = True


def _windows(problem: PoseProblem, target: Target, poses: Floats, cell: int) -> tuple[Pair, Pair]:
    """Return a corner for each pose and one shape, such that each window holds that pose's shadow.

    Corners are multiples of `cell`, so windows have the same patches where they overlap.
    """
    low, high = problem.shadow_bounds(target.view, poses)
    low, high = np.maximum(low - _MARGIN, target.bounds[0]), np.minimum(high + _MARGIN, target.bounds[1])
    cells = (np.array(target.view.shape) - 1) // cell
    first = np.clip(np.floor(low / cell) - 1, 0, cells).astype(int)
    last = np.clip(np.ceil(high / cell) + 1, 0, cells).astype(int)
    size = np.maximum((last - first).max(axis=0), 2)
    return np.minimum(first, cells - size) * cell, size * cell + 1


def _texture(image: NDArray[np.float32]) -> Image:
    """Return the variance of the edges around each pixel."""
    own = edges(image)
    own -= uniform_filter(own, (1, 5, 5))
    return np.pad(np.maximum(uniform_filter(np.square(own).sum(axis=0), 5), 0), (0, 1), "edge")


def _discount_cut_faces(
    problem: PoseProblem, target: Target, poses: Floats, corners: Pair, views: list[View], rendered: Image
) -> Target:
    """Lower the weights where the rendered edges come from the ends of the scan.

    The patient does not end there. Those edges are strong, and even in a simulated image they sit half a
    voxel from ours, by another projector's convention, which moves a single view's depth by millimetres.
    `rendered` holds the depths at each pose, in the window at its corner.
    """
    faces = problem.anatomy.cut_faces(problem.centre)
    if not faces:
        return target
    shape = rendered.shape[1:]
    cuts = np.sum([face.render(views, poses) for face in faces], axis=0)
    # One map for all poses keeps their scores comparable.
    shares = np.zeros(target.view.shape, np.float32)
    for (row, column), whole, cut in zip(corners, rendered, cuts, strict=True):
        share = maximum_filter(_texture(cut) / (_texture(whole) + 1e-3 * typical_edge(whole)), 3)
        window = shares[row : row + shape[0], column : column + shape[1]]
        np.maximum(window, share, out=window)
    return replace(target, weights=(target.weights / (1 + shares / _CUT_SHARE)).astype(np.float32))


def prepare_objective(
    problem: PoseProblem, level: PyramidLevel, poses: Floats, similarity: Similarity
) -> list[tuple[NormalEquations, Pair]]:
    """Return each view's operator for poses that stay near `poses`, and the corners of its windows."""
    operators, whitens = [], problem.whitens and similarity.whitens
    floor = _FAINT_FLOOR if whitens else _FLOOR
    for target in (each.whitened if whitens else each for each in level.targets):
        corners, shape = _windows(problem, target, poses, similarity.cell)
        cropped = {
            tuple(corner): crop_view(target.view, corner, shape) for corner in np.unique(corners, axis=0)
        }
        views = [cropped[tuple(corner)] for corner in corners]
        derivatives = Derivatives(level.volume, views, similarity.exact)
        derivatives.update(poses)
        rendered = derivatives.copy_depths()
        floors = (
            floor * max(typical_edge(rendered[0]), level.volume.least_edge**2),
            floor * typical_edge(*target.cut_pixels(corners[0], shape)),
        )
        if similarity.exact:
            target = _discount_cut_faces(problem, target, poses, corners, views, rendered)
        images, weights = np.array([target.cut_pixels(corner, shape) for corner in corners]).swapaxes(0, 1)
        settings = PatchSettings(floors, similarity.cell, similarity.sharpness)
        operators.append((NormalEquations(derivatives, images, weights, settings), corners))
    return operators
