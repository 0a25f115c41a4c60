"""From many rough poses to one exact pose: each stage climbs, and hands its best few on to a finer one."""

from dataclasses import dataclass

import numpy as np

from dpt._arguments import Floats
from dpt._registration.covariance import covariance, uncertainty_mm
from dpt._registration.objective import Similarity
from dpt._registration.operators import SCORE
from dpt._registration.problem import Problem
from dpt._registration.search import Effort, search
from dpt._registration.solver import Fits, climb

# Small patches that count alike reach furthest. Large ones that reward a close match are the most exact.
_WIDE = Similarity(cell=2, sharpness=0.3)
_MIDDLE = Similarity(cell=2, sharpness=0.5)
_EXACT = Similarity(cell=4, sharpness=0.7, discounts_cuts=True)

GLANCE = Effort(step_deg=22, starts=12)
USUAL = Effort(step_deg=15.5, starts=32)
# For anatomy that is faint among clutter.
THOROUGH = Effort(step_deg=12, starts=96, pixel=0.7, detail=2.0)

# Wrong poses stay below this similarity, unless the anatomy is nearly symmetric.
CONVINCING = 0.8
# An error under this share of the anatomy's width is less than a view's calibration leaves.
_CLOSE_ENOUGH = 1 / 3000
# A rival with less of the best score than this has no chance at a finer level.
_HOPELESS = 0.5


@dataclass(frozen=True)
class Outcome:
    """The fits of the last three levels, and the best other pose.

    Attributes:
        rival: Its score as a share of the best, or 0 if every start ended at the best.
        rival_mm: How far it is from the best.
    """

    middle: Fits
    fine: Fits
    finest: Fits
    rival: float
    rival_mm: float

    @property
    def similarity(self) -> Floats:
        """One number a view. The finest level is left out, as noise rules it in a real image."""
        return (self.middle.similarity + self.fine.similarity) / 2


def candidates(problem: Problem, degrees: float, effort: Effort) -> Floats:
    """Search, climb at the coarsest level, and return the best few distinct poses."""
    level = problem.level(max(problem.pixels_mm[0] * effort.pixel, problem.finest_mm))
    poses = search(problem, level, degrees, effort)
    for iterations, share in ((4, 3), (5, 6)):
        poses = climb(problem, level, poses, _WIDE, iterations, 0.05).poses
        poses = poses[problem.distinct(poses, level.pixel_mm, max(effort.starts // share, 3))]
    return poses


def tracked(problem: Problem) -> Floats:
    """Return where the start alone climbs to at the coarsest level, and the start, should that mislead."""
    level = problem.level(problem.pixels_mm[0])
    climbed = climb(problem, level, problem.start[None], _WIDE, 12, 0.05).poses
    poses = np.concatenate([climbed, problem.start[None]])
    return poses[problem.distinct(poses, level.pixel_mm, 2)]


def shortlisted(problem: Problem, poses: Floats) -> Fits:
    return climb(problem, problem.level(problem.pixels_mm[1]), poses, _MIDDLE, 6, 0.03)


def _share(fits: Fits, index: int) -> float:
    scores = fits.sums[:, SCORE]
    return float(scores[index] / scores[0]) if scores[0] > 0 else 1.0


def _others(problem: Problem, fits: Fits) -> list[int]:
    """Return the indices of the next two fits that are other answers than the best."""
    return problem.distinct(fits.poses, _gap_mm(problem), 3)[1:]


def _gap_mm(problem: Problem) -> float:
    """Closer poses are the same answer, and the covariance speaks for them."""
    return min(8.0, problem.size_mm / 6)


def found(problem: Problem, degrees: float) -> Fits:
    """Return the shortlist of a glance if its best is beyond doubt, and else that of the usual search too."""
    fits = shortlisted(problem, candidates(problem, degrees, GLANCE))
    if fits.similarity.min() > CONVINCING and all(
        _share(fits, index) < 0.7 for index in _others(problem, fits)
    ):
        return fits
    return shortlisted(problem, np.concatenate([fits.poses[:1], candidates(problem, degrees, USUAL)]))


def refined(problem: Problem, middle: Fits) -> Outcome:
    """Take the best pose to the finest level, with its closest rival for company while that has a chance."""
    others = _others(problem, middle)
    close = [index for index in others[:1] if _share(middle, index) > _HOPELESS]
    fine = climb(problem, problem.level(problem.pixels_mm[2]), middle.poses[[0, *close]], _EXACT, 6, 0.02)
    finest = fine
    if uncertainty_mm(problem, covariance(problem, fine)) > _CLOSE_ENOUGH * problem.size_mm:
        finest = climb(problem, problem.level(problem.pixels_mm[3]), fine.poses[:1], _EXACT, 10, 0.01)

    rivals = [(_share(middle, index), float(problem.apart(*middle.poses[[0, index]]))) for index in others]
    if close and (apart_mm := float(problem.apart(*fine.poses))) > _gap_mm(problem):
        rivals[0] = ((rivals[0][0] + _share(fine, 1)) / 2, apart_mm)
    elif close:
        # It was only on its way to the best.
        del rivals[0]
    return Outcome(middle, fine, finest, *(rivals[0] if rivals else (0.0, 0.0)))
