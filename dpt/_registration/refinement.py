"""From the ranked poses of a search to one exact pose, and what came closest to it."""

from dataclasses import dataclass, replace

import numpy as np

from dpt._arguments import Floats
from dpt._registration.problem import PoseProblem
from dpt._registration.search import SearchSettings
from dpt._registration.significance import (
    STRONG_SIGMAS,
    Rival,
    closest_rival,
    combine,
    is_clear,
    measure_spread,
)
from dpt._registration.solver import Fits, optimise, scatter_mm, weakest_moves
from dpt._registration.stages import EXACT, find_candidates, leaders, rank

# For a peak next to the one that was found.
_CLOSE, _CLOSE_DEG = SearchSettings(150, 16, pixel=0.6, detail=True), 4.0
# A pose with less than this share of the best one's significance has no chance at a finer level.
_CHANCE_SHARE = 0.6
# A level at which a faint match keeps less than this share of its significance shows more noise than detail.
_NOISIER = 0.9
# A scatter under this share of the anatomy's width is less than a view's calibration leaves.
_CLOSE_ENOUGH = 1 / 7500
# Below this similarity, still smaller pixels would show only more noise.
_NOISY = 0.3


@dataclass(frozen=True)
class Refinement:
    """The fits of the last three levels, each with the best pose first.

    Attributes:
        sigmas: Its significance in each view.
        spread: (6, 6), the mean square of the steps to other peaks that count as the same answer.
    """

    middle: Fits
    fine: Fits
    finest: Fits
    sigmas: Floats
    rival: Rival
    spread: Floats

    @property
    def similarity(self) -> Floats:
        """One number per view. The finest level is left out, as noise dominates it in a real image."""
        return (self.middle.similarity + self.fine.similarity) / 2

    @property
    def significance(self) -> float:
        return float(combine(self.sigmas))

    @property
    def is_clear(self) -> bool:
        return not self.rival.is_outside and is_clear(self.sigmas, self.rival)


def _climb(problem: PoseProblem, fits: Fits) -> Fits:
    """Search closely around the best pose until it stays."""
    for _ in range(3):
        best, moved = fits.poses[0], weakest_moves(problem, fits, 4, 2 * problem.pixels_mm[1])
        close = find_candidates(problem, _CLOSE_DEG, _CLOSE, best, problem.gap_mm)
        fits = rank(problem, leaders(problem, fits), moved, problem.confine(close))
        if problem.distance_mm(best, fits.poses[0]) < problem.pixels_mm[1]:
            break
    return fits


def _fit_finely(problem: PoseProblem, middle: Fits, *, judges: bool) -> tuple[Fits, Floats]:
    """Return finer fits in the same order, and their significance: that of both levels if it `judges`."""
    similarity, tolerance = replace(EXACT, judges=judges), 0.05 if problem.whitens else 0.02
    fine = optimise(
        problem, problem.level(problem.pixels_mm[2]), middle.poses, similarity, 6, tolerance, sorts=False
    )
    if not judges:
        return fine, middle.sigmas
    sigmas = (middle.sigmas + fine.sigmas) / 2
    if problem.whitens and fine.significance.max() < _NOISIER * middle.significance[0]:
        fine = optimise(
            problem, problem.level(problem.pixels_mm[1]), middle.poses, EXACT, 3, tolerance, sorts=False
        )
    return fine, sigmas


def refine(problem: PoseProblem, middle: Fits, *, is_rugged: bool = False) -> Refinement:
    """Take the best pose to the finest level, and those that have a chance against it to the fine level.

    A faint match `is_rugged`: it has several peaks close together, at each of which only a part fits.
    """
    is_rugged |= problem.whitens and middle.significance[0] < STRONG_SIGMAS
    middle = _climb(problem, middle) if is_rugged else middle
    gap, count = (problem.pixels_mm[1], 4) if is_rugged else (problem.gap_mm, 2)
    close = middle.poses[middle.significance >= _CHANCE_SHARE * middle.significance[0]]
    picked = np.array(problem.pick_distinct(close, gap, count))
    fine, sigmas = _fit_finely(problem, middle.select(picked), judges=is_rugged or len(picked) > 1)
    order = np.argsort(-combine(sigmas), kind="stable")
    rest = np.flatnonzero(problem.distance_mm(middle.poses[:, None], close[picked]).min(axis=1) > gap)
    # What the best pose has lost at the fine level, those that were left behind would have lost too.
    kept = min(combine(sigmas).max() / middle.significance[0], 1)
    finest = fine = fine.select(order)
    poses, sigmas = np.r_[fine.poses, middle.poses[rest]], np.r_[sigmas[order], kept * middle.sigmas[rest]]
    if scatter_mm(problem, fine) > _CLOSE_ENOUGH * problem.size_mm and fine.similarity.max() > _NOISY:
        level, plain = problem.level(problem.pixels_mm[3]), replace(EXACT, whitens=False)
        finest = optimise(problem, level, fine.poses[:1], plain, 10, 0.01)
    rival, spread = closest_rival(problem, poses, sigmas), measure_spread(problem, poses, sigmas)
    return Refinement(middle.select(np.r_[picked[order], rest]), fine, finest, sigmas[0], rival, spread)
