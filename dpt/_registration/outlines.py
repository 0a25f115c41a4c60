"""The last steps for metal. An outline hardly shows tilts, so it has near rivals that tissue does not."""

from copy import copy
from dataclasses import replace

import numpy as np
from scipy.ndimage import maximum_filter, minimum_filter

from dpt._arguments import Floats
from dpt._registration import stages
from dpt._registration.calibration import beam_axes
from dpt._registration.metal import Metal
from dpt._registration.problem import PoseProblem, make_poses, reflect_twice
from dpt._registration.refinement import Refinement
from dpt._registration.significance import closest_rival, measure_spread, turn_cost
from dpt._registration.solver import Fits, optimise, weakest_moves

_VOXELS = replace(stages.EXACT, exact=False)
# Poses that are this share of the body's width apart are different answers.
_GAP = 1 / 30
# Even a wrong pose matches nearly all of an outline, and other edges can give it the lead. So the log odds of
# a pose rise by only the first value times the log of its score. A rival's significance falls e-fold over the
# second.
_LOG_ODDS, _SIGMAS_LOG_ODDS = 120.0, 40.0
# In pixels: the side of the squares in which the rim is compared with both sides of the outline.
_RIM = 9
# A start speaks against a pose by at most these log odds.
_MOST_PRIOR = 9.0


def _near_rivals(problem: PoseProblem, fits: Fits) -> Floats:
    """Return the best pose moved along its weakest directions, and with its near and far sides swapped.

    A body that is nearly symmetric about a plane has almost the same outline when it is reflected in both
    that plane and the image's.
    """
    pose, poses = fits.poses[0], [weakest_moves(problem, fits, 2, 2 * _GAP * problem.size_mm)]
    if problem.limits.turns:
        beam = beam_axes(problem.views[0], pose[:3, 3])[0][0]
        turns = reflect_twice(pose[:3, :3], beam, np.linalg.eigh(np.cov(problem.points.T))[1].T)
        poses.append(make_poses(turns, pose[:3, 3]))
    return problem.confine(np.concatenate(poses))


def _saturating(problem: PoseProblem, doublings: float) -> PoseProblem:
    other, metal = copy(problem), copy(problem.anatomy)
    assert isinstance(metal, Metal)
    metal.saturation_mm *= 2**doublings
    other.anatomy, other.levels = metal, {}
    return other


def _climb(problem: PoseProblem, poses: Floats, iterations: int) -> Fits:
    return optimise(problem, problem.level(problem.pixels_mm[3]), poses, stages.EXACT, iterations, 0.01)


def _fit_saturation(problem: PoseProblem, fits: Fits) -> PoseProblem:
    """Take a Newton step in the saturation's logarithm. It looks like a tilt, so the pose must follow."""
    trials = (_saturating(problem, doublings) for doublings in (-0.6, 0, 0.6))
    less, same, more = (_climb(trial, fits.poses[:1], 4).scores[0] for trial in trials)
    return _saturating(
        problem, np.clip(0.6 * (more - less) / max(2 * (2 * same - less - more), 1e-9), -0.8, 1.2)
    )


def measure_overhang(problem: PoseProblem, pose: Floats) -> float:
    """Return the share of a body's rim that lies where the image shows no metal, in the worst view.

    Other metal can hide an edge, but nothing can lighten the inside of a shadow.
    """
    level, shares = problem.level(problem.pixels_mm[2]), [0.0]
    for target in level.targets:
        shadow = level.volume.render([target.view], pose[None])[0]
        inside = (shadow > 0.9 * shadow.max()) & (minimum_filter(target.weights, _RIM) > 0.5)
        rim = inside & (minimum_filter(shadow, _RIM) < 0.1 * shadow.max())
        if rim.any():
            densest = maximum_filter(np.where(inside, target.image, -np.inf), _RIM)[rim]
            steps = densest - minimum_filter(target.image, _RIM)[rim]
            shares.append(np.mean(densest - target.image[rim] > np.maximum(steps, np.median(steps)) / 2))
    return float(max(shares))


def refine_outline(problem: PoseProblem, middle: Fits) -> tuple[PoseProblem, Refinement]:
    """`refine` for metal. Also returns the problem with the saturation that was found."""
    level, gap_mm = problem.level(problem.pixels_mm[1]), _GAP * problem.size_mm
    fits = optimise(problem, level, np.r_[middle.poses, problem.start[None]], _VOXELS, 10, 0.02)
    poses = fits.poses[problem.pick_distinct(fits.poses, gap_mm, 4)]
    fits = optimise(problem, level, np.r_[poses, _near_rivals(problem, fits)], _VOXELS, 12, 0.02)
    # Voxels blur the outline too much to choose between its near rivals.
    close = fits.poses[fits.scores >= min(0.9 * fits.scores[0], fits.scores[0])]
    fits = _climb(problem, close[problem.pick_distinct(close, gap_mm, 3)], 7)
    problem = _fit_saturation(problem, fits)
    fits = _climb(problem, fits.poses[problem.pick_distinct(fits.poses, gap_mm, 2)], 6)
    prior = np.minimum(turn_cost(problem, fits.poses, problem.limits.usual_degrees) / 2, _MOST_PRIOR)
    log_odds = _LOG_ODDS * np.log(np.maximum(fits.scores, 1e-9)) - prior
    order = np.argsort(-log_odds)
    fits, shares = fits.select(order), np.exp((log_odds[order] - log_odds.max()) / _SIGMAS_LOG_ODDS)
    found = problem, fits.poses, np.outer(shares, fits.sigmas[0])
    rival, spread = closest_rival(*found), measure_spread(*found)
    return problem, Refinement(middle, fits, fits, fits.sigmas[0], rival, spread)
