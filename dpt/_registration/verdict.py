"""How well a pose is known, and whether to trust it."""

from dataclasses import replace

import numpy as np

from dpt._arguments import Floats
from dpt._registration.operators import CURVATURE, GRADIENT, SCORE, SUPPORT
from dpt._registration.problem import Problem
from dpt._registration.solver import Fits
from dpt._registration.stages import Outcome, candidates, shortlisted

# What the model leaves out (hardening, scatter, interpolation) pulls distant blocks the same way, which
# their scatter cannot show. On simulated X-rays of several anatomies the errors are this much wider.
_WIDENING = 2.5
_LEAST_SIMILARITY = 0.15
# Without a search there is no rival to measure against, so the match itself must convince.
_LEAST_SIMILARITY_ALONE = 0.45
# The share of the best score that a rival may have, at two similarities: a faint match needs a longer lead.
_RIVAL_LIMITS = ((_LEAST_SIMILARITY, 0.6), (0.55, 0.85))
_LEAST_PATCHES = 4
_MOST_UNCERTAIN_MM = 3.0
# Nearly symmetric anatomy matches its own mirror image, but not as well as this.
_BEYOND_MIRRORS = 0.8


def covariance(problem: Problem, fits: Fits) -> Floats:
    """Return the covariance of a centred step from the first pose.

    It is the sandwich estimate over blocks of patches: each block alone would move the pose by
    inv(curvature) @ its gradient, and those moves scatter as far as the images disagree with the model.
    """
    blocks = np.vstack([each[0].reshape(-1, each.shape[-1]) for each in fits.blocks])
    curvature = fits.sums[0, CURVATURE].reshape(6, 6)
    curvature = (curvature + curvature.T) / 2
    # In these axes a unit step moves the anatomy by 1 mm. What the images do not show gets a finite, vast variance.
    whiten = np.linalg.inv(np.linalg.cholesky(problem.metric))
    stiffness, axes = np.linalg.eigh(whiten @ curvature @ whiten.T)
    stiffness = np.where(stiffness > 1e-6 * stiffness[-1] + 1e-9, stiffness, 1e-9)
    root = whiten.T @ axes / np.sqrt(stiffness)
    pulls = blocks[:, GRADIENT] @ root
    # Noise that is independent from pixel to pixel sets a floor, for images with only a few blocks.
    floor = 0.1 * max(1 - fits.similarity.min(), 0.01)
    result = _WIDENING**2 * root @ (pulls.T @ pulls + floor * np.eye(6)) @ root.T
    return (result + result.T) / 2


def doubt(problem: Problem, outcome: Outcome, uncertainty_mm: float, *, vouched: bool) -> str | None:
    """Return the first reason not to trust an outcome. It is `vouched` for by a search, its own or an earlier frame's."""
    worst = int(outcome.similarity.argmin())
    similarity = float(outcome.similarity[worst])
    patches = outcome.finest.best_by_view[:, SUPPORT] + outcome.middle.best_by_view[:, SUPPORT]
    if patches.min() < _LEAST_PATCHES:
        return f"view {patches.argmin()} shows too little of the volume where its image has detail"
    if similarity < (_LEAST_SIMILARITY if vouched else _LEAST_SIMILARITY_ALONE):
        return (
            f"image {worst} matches the volume poorly (similarity {similarity:.2f}); the start may be too "
            "far off, the image may not belong to its view, or its bone may be dark instead of bright"
        )
    if outcome.rival > np.interp(similarity, *_RIVAL_LIMITS):
        return (
            f"another pose, {outcome.rival_mm:.0f} mm away, matches almost as well ({outcome.rival:.0%} of "
            f"the score, at similarity {similarity:.2f}); add a view, or narrow the search"
        )
    if uncertainty_mm > min(_MOST_UNCERTAIN_MM, problem.size_mm / 15):
        within = (
            f"only to about {uncertainty_mm:.2g} mm" if uncertainty_mm < 100 else "in some directions only"
        )
        return f"the images fix the pose {within}; add a view from another direction"
    if outcome.finest.remaining_mm[0] > problem.pixels_mm[-1] / 2:
        return f"the pose had not settled: its next step was {outcome.finest.remaining_mm[0]:.2g} mm"
    return None


def mirror_doubt(problem: Problem, outcome: Outcome, degrees: float) -> str | None:
    """Register the worst-matching images mirrored, the commonest mistake, to see whether they match better."""
    for index in np.argsort(outcome.middle.similarity)[:2]:
        if outcome.middle.similarity[index] > _BEYOND_MIRRORS:
            break
        shot = problem.shots[index]
        mirrored = replace(shot, image=shot.image[:, ::-1].copy(), weights=shot.weights[:, ::-1].copy())
        other = Problem(problem.anatomy, [mirrored], problem.initial, problem.search_mm)
        # The same pixels make the scores comparable.
        other.pixels_mm = problem.pixels_mm
        fits = shortlisted(other, candidates(other, degrees))
        if fits.sums[0, SCORE] > 1.15 * outcome.middle.best_by_view[index, SCORE]:
            return (
                f"image {index} matches better when mirrored left to right; it may be flipped, or the start "
                "may face the wrong way (AP for PA)"
            )
    return None
