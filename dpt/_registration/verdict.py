"""Whether to trust a pose."""

from dataclasses import replace

import numpy as np

from dpt._registration.covariance import principal_stiffness
from dpt._registration.operators import SCORE, SUPPORT
from dpt._registration.problem import Problem
from dpt._registration.stages import CONVINCING, GLANCE, USUAL, Outcome, candidates, shortlisted

_LEAST_SIMILARITY = 0.15
# Without a search there is no rival to measure against, so the match itself must convince.
_LEAST_SIMILARITY_ALONE = 0.45
# The share of the best score that a rival may have, at two similarities: a faint match needs a longer lead.
_RIVAL_LIMITS = ((_LEAST_SIMILARITY, 0.6), (0.55, 0.85))
_LEAST_SHARE_OF_BEST_VIEW = 0.4
_LEAST_PATCHES = 4
_MOST_UNCERTAIN_MM = 3.0
# One view gets depth from magnification. For a small bone, a mask that is a tenth of a voxel too wide then
# costs millimetres, and no scatter shows it. This is the most that such an error may be multiplied by.
_MOST_LEVERAGE = 45


def doubt(problem: Problem, outcome: Outcome, uncertainty_mm: float, *, vouched: bool) -> str | None:
    """Return the first reason for distrust. A search, in this frame or an earlier one, makes it `vouched`."""
    worst = int(outcome.similarity.argmin())
    similarity = float(outcome.similarity[worst])
    patches = outcome.finest.best_by_view[:, SUPPORT] + outcome.middle.best_by_view[:, SUPPORT]
    if patches.min() < _LEAST_PATCHES:
        return f"view {patches.argmin()} shows too little of the volume where its image has detail"
    least = _LEAST_SIMILARITY if vouched else _LEAST_SIMILARITY_ALONE
    if similarity < max(least, _LEAST_SHARE_OF_BEST_VIEW * outcome.similarity.max()):
        return (
            f"image {worst} matches the volume poorly (similarity {similarity:.2f}); the start may be too "
            "far off, the image may not belong to its view, or its bone may be dark instead of bright"
        )
    if outcome.rival > np.interp(outcome.similarity.mean(), *_RIVAL_LIMITS):
        return (
            f"another pose, {outcome.rival_mm:.0f} mm away, matches almost as well ({outcome.rival:.0%} of "
            f"the score, at similarity {similarity:.2f}); add a view, or narrow the search"
        )
    if uncertainty_mm > min(_MOST_UNCERTAIN_MM, problem.size_mm / 15):
        within = (
            f"only to about {uncertainty_mm:.2g} mm" if uncertainty_mm < 100 else "in some directions only"
        )
        return f"the images fix the pose {within}; add a view from another direction"
    stiffness = principal_stiffness(problem, outcome.finest)[0]
    if (leverage := np.sqrt(stiffness[-1] / stiffness[0])) > _MOST_LEVERAGE and similarity < CONVINCING:
        return (
            f"the anatomy can move {leverage:.0f} times as far along one direction as its image does, so a "
            "small flaw in the model is a large error; add a view from another direction"
        )
    if outcome.finest.remaining_mm[0] > problem.pixels_mm[-1] / 2:
        return f"the pose had not settled: its next step was {outcome.finest.remaining_mm[0]:.2g} mm"
    return None


def mirror_doubt(problem: Problem, outcome: Outcome, degrees: float) -> str | None:
    """Try whether the worst-matching images match better mirrored, which is a common mistake."""
    alone = len(problem.shots) == 1
    for index in np.argsort(outcome.middle.similarity)[:2]:
        convincing = outcome.middle.similarity[index] > CONVINCING
        if convincing and not alone:
            break
        shot = problem.shots[index]
        mirrored = replace(shot, image=shot.image[:, ::-1].copy(), weights=shot.weights[:, ::-1].copy())
        other = Problem(problem.anatomy, [mirrored], problem.initial, problem.search_mm)
        # The same pixels make the scores comparable.
        other.pixels_mm = problem.pixels_mm
        fits = shortlisted(other, candidates(other, degrees, GLANCE if convincing else USUAL))
        # An image that is freed from the other views gains a little by that alone.
        if fits.sums[0, SCORE] > (1.04 if alone else 1.15) * outcome.middle.best_by_view[index, SCORE]:
            return (
                f"image {index} matches better when mirrored left to right; it may be flipped, or the start "
                "may face the wrong way (AP for PA)"
            )
    return None
