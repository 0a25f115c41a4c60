"""Whether to trust a pose. This only reads the fits: it starts no search."""

import numpy as np

from dpt._registration.covariance import covariance, principal_stiffness, uncertainty_mm
from dpt._registration.problem import Problem, move_origin
from dpt._registration.result import Registration
from dpt._registration.stages import CONVINCING, Refinement
from dpt.geometry._se3 import cross_matrix
from dpt.kernels.patch_constants import SUPPORT

_MIN_SIMILARITY = 0.15
# Without a search there is no rival to measure against, so the match itself must convince.
_MIN_SIMILARITY_WITHOUT_SEARCH = 0.45
# The share of the best score that a rival may have, at two similarities: a faint match needs a longer lead.
_RIVAL_LIMITS = ((_MIN_SIMILARITY, 0.6), (0.55, 0.85))
_MIN_SHARE_OF_BEST_VIEW = 0.4
_MIN_PATCHES = 4
_MAX_UNCERTAINTY_MM = 3.0
# One view gets depth from magnification. For a small bone, a mask that is a tenth of a voxel too wide then
# costs millimetres, and no scatter shows it. This is the most that such an error may be multiplied by.
_MAX_LEVERAGE = 45


def _find_doubt(
    problem: Problem, refinement: Refinement, spread_mm: float, min_similarity: float
) -> str | None:
    """Return the first reason for distrust."""
    worst = int(refinement.similarity.argmin())
    similarity = float(refinement.similarity[worst])
    patches = refinement.finest.best_by_view[:, SUPPORT] + refinement.middle.best_by_view[:, SUPPORT]
    if patches.min() < _MIN_PATCHES:
        return f"view {patches.argmin()} shows too little of the volume where its image has detail"
    if similarity < max(min_similarity, _MIN_SHARE_OF_BEST_VIEW * refinement.similarity.max()):
        return (
            f"image {worst} matches the volume poorly (similarity {similarity:.2f}); the start may be too "
            "far off, the image may not belong to its view, or its bone may be dark instead of bright"
        )
    if refinement.rival > np.interp(refinement.similarity.mean(), *_RIVAL_LIMITS):
        return (
            f"another pose, {refinement.rival_mm:.0f} mm away, matches almost as well "
            f"({refinement.rival:.0%} of the score, at similarity {similarity:.2f}); "
            "add a view, or narrow the search"
        )
    if spread_mm > min(_MAX_UNCERTAINTY_MM, problem.size_mm / 15):
        within = f"only to about {spread_mm:.2g} mm" if spread_mm < 100 else "in some directions only"
        return f"the images fix the pose {within}; add a view from another direction"
    stiffness = principal_stiffness(problem, refinement.finest)[0]
    if (leverage := np.sqrt(stiffness[-1] / stiffness[0])) > _MAX_LEVERAGE and similarity < CONVINCING:
        return (
            f"the anatomy can move {leverage:.0f} times as far along one direction as its image does, so a "
            "small flaw in the model is a large error; add a view from another direction"
        )
    if refinement.finest.remaining_mm[0] > problem.pixels_mm[-1] / 2:
        return f"the pose had not settled: its next step was {refinement.finest.remaining_mm[0]:.2g} mm"
    return None


def judge(problem: Problem, refinement: Refinement, *, searched: bool, tracked: bool = False) -> Registration:
    """Return the best pose in the volume's own frame, with its covariance and verdict.

    `searched` says that a search compared it with other poses, and `tracked` that it follows on from a frame
    in which one did.
    """
    centred = covariance(problem, refinement.finest)
    spread_mm = uncertainty_mm(problem, centred)
    min_similarity = _MIN_SIMILARITY if searched or tracked else _MIN_SIMILARITY_WITHOUT_SEARCH
    doubt = _find_doubt(problem, refinement, spread_mm, min_similarity)
    reason = doubt or f"every image matches (similarity {refinement.similarity.min():.2f} or more)"
    if searched and not doubt:
        reason += ", and no other pose in the search comes close"
    to_own_frame = np.eye(6)
    to_own_frame[:3, 3:] = cross_matrix(problem.centre)
    own = to_own_frame @ centred @ to_own_frame.T
    return Registration(
        pose=move_origin(refinement.finest.poses[0], -problem.centre),
        covariance=(own + own.T) / 2,
        trusted=doubt is None,
        reason=reason,
        similarity=tuple(refinement.similarity.tolist()),
        uncertainty_mm=spread_mm,
    )
