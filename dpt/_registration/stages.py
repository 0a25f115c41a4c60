"""From many rough poses to one exact pose: each stage optimises, and hands its best few to a finer one."""

from dataclasses import dataclass, replace

import numpy as np

from dpt._arguments import Floats
from dpt._registration.covariance import covariance, uncertainty_mm
from dpt._registration.objective import Similarity
from dpt._registration.problem import Problem
from dpt._registration.search import SearchSettings, search_lattice
from dpt._registration.solver import Fits, optimise
from dpt.kernels.patch_constants import SCORE

# Small patches that count alike reach furthest. Large ones that reward a close match are the most exact.
_WIDE = Similarity(cell=2, sharpness=0.3)
_MIDDLE = Similarity(cell=2, sharpness=0.5)
_EXACT = Similarity(cell=4, sharpness=0.7, discounts_cuts=True)

SPARSE = SearchSettings(step_deg=22, starts=12)
STANDARD = SearchSettings(step_deg=15.5, starts=32)
# For anatomy that is faint among clutter.
DENSE = SearchSettings(step_deg=12, starts=96, pixel=0.7, detail=2.0)

# Wrong poses stay below this similarity, unless the anatomy is nearly symmetric.
CONVINCING = 0.8
# An error under this share of the anatomy's width is less than a view's calibration leaves.
_CLOSE_ENOUGH = 1 / 3000
# A rival with less of the best score than this has no chance at a finer level.
_MIN_RIVAL_SHARE = 0.5


@dataclass(frozen=True)
class Refinement:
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
        """One number per view. The finest level is left out, as noise dominates it in a real image."""
        return (self.middle.similarity + self.fine.similarity) / 2


def find_candidates(problem: Problem, degrees: float, settings: SearchSettings) -> Floats:
    """Search, optimise at the coarsest level, and return the best few distinct poses."""
    level = problem.level(max(problem.pixels_mm[0] * settings.pixel, problem.finest_mm))
    poses = search_lattice(problem, level, degrees, settings)
    for iterations, share in ((4, 3), (5, 6)):
        poses = optimise(problem, level, poses, _WIDE, iterations, 0.05).poses
        poses = poses[problem.pick_distinct(poses, level.pixel_mm, max(settings.starts // share, 3))]
    return poses


def follow_start(problem: Problem) -> Floats:
    """Return the start as optimised at the coarsest level, and the start itself in case that misleads."""
    level = problem.level(problem.pixels_mm[0])
    optimised = optimise(problem, level, problem.start[None], _WIDE, 12, 0.05).poses
    poses = np.concatenate([optimised, problem.start[None]])
    return poses[problem.pick_distinct(poses, level.pixel_mm, 2)]


def rank(problem: Problem, poses: Floats) -> Fits:
    """Optimise poses at the middle level, where their scores can be compared."""
    return optimise(problem, problem.level(problem.pixels_mm[1]), poses, _MIDDLE, 6, 0.03)


def _score_share(fits: Fits, index: int) -> float:
    scores = fits.sums[:, SCORE]
    return float(scores[index] / scores[0]) if scores[0] > 0 else 1.0


def _rivals(problem: Problem, fits: Fits) -> list[int]:
    """Return the indices of the next two fits that are other answers than the best."""
    return problem.pick_distinct(fits.poses, _gap_mm(problem), 3)[1:]


def _gap_mm(problem: Problem) -> float:
    """Closer poses count as the same answer, whose spread the covariance describes."""
    return min(8.0, problem.size_mm / 6)


def search(problem: Problem, degrees: float) -> Fits:
    """Return the ranked poses of a sparse search and, unless its best is convincing, of a denser one."""
    fits = rank(problem, find_candidates(problem, degrees, SPARSE))
    if fits.similarity.min() > CONVINCING and all(
        _score_share(fits, index) < 0.7 for index in _rivals(problem, fits)
    ):
        return fits
    return rank(problem, np.concatenate([fits.poses[:1], find_candidates(problem, degrees, STANDARD)]))


def refine(problem: Problem, middle: Fits) -> Refinement:
    """Take the best pose to the finest level, and its closest rival to the fine level if it has a chance."""
    indices = _rivals(problem, middle)
    close = [index for index in indices[:1] if _score_share(middle, index) > _MIN_RIVAL_SHARE]
    fine = optimise(problem, problem.level(problem.pixels_mm[2]), middle.poses[[0, *close]], _EXACT, 6, 0.02)
    finest = fine
    if uncertainty_mm(problem, covariance(problem, fine)) > _CLOSE_ENOUGH * problem.size_mm:
        finest = optimise(problem, problem.level(problem.pixels_mm[3]), fine.poses[:1], _EXACT, 10, 0.01)

    rivals = [
        (_score_share(middle, index), float(problem.distance_mm(*middle.poses[[0, index]])))
        for index in indices
    ]
    if close and (apart_mm := float(problem.distance_mm(*fine.poses))) > _gap_mm(problem):
        rivals[0] = ((rivals[0][0] + _score_share(fine, 1)) / 2, apart_mm)
    elif close:
        # It was only on its way to the best.
        del rivals[0]
    return Refinement(middle, fine, finest, *(rivals[0] if rivals else (0.0, 0.0)))


def find_mirrored_image(problem: Problem, refinement: Refinement, degrees: float) -> int | None:
    """Return the index of a poorly matching image that matches better when mirrored, a common mistake."""
    alone, middle = len(problem.targets) == 1, refinement.middle
    for index in np.argsort(middle.similarity)[:2]:
        convincing = middle.similarity[index] > CONVINCING
        if convincing and not alone:
            break
        target = problem.targets[index]
        mirrored = replace(target, image=target.image[:, ::-1].copy(), weights=target.weights[:, ::-1].copy())
        other = Problem(problem.anatomy, [mirrored], problem.initial, problem.search_mm)
        # The same pixels make the scores comparable.
        other.pixels_mm = problem.pixels_mm
        fits = rank(other, find_candidates(other, degrees, SPARSE if convincing else STANDARD))
        # An image that is freed from the other views gains a little by that alone.
        if fits.sums[0, SCORE] > (1.04 if alone else 1.15) * middle.best_by_view[index, SCORE]:
            return int(index)
    return None
