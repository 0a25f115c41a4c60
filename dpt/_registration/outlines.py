"""The last steps for metal. An outline hardly shows tilts, so it has near rivals that tissue does not."""

from copy import copy
from dataclasses import replace

import numpy as np

from dpt._arguments import Floats
from dpt._registration import stages
from dpt._registration.calibration import beam_axes
from dpt._registration.metal import Metal
from dpt._registration.problem import PoseProblem, make_poses
from dpt._registration.solver import Fits, optimise, weakest_moves

_VOXELS = replace(stages.EXACT, exact=False)
# Poses that are this share of the body's width apart are different answers.
_GAP = 1 / 30
# Even a wrong pose matches most of an outline, so a rival's share of the score is raised to this power.
_RIVAL_POWER = 4


def _near_rivals(problem: PoseProblem, fits: Fits) -> Floats:
    """Return the best pose moved along its weakest directions, and with its near and far sides swapped.

    A body that is nearly symmetric about a plane has almost the same outline when it is reflected in both
    that plane and the image's.
    """
    pose, poses = fits.poses[0], [weakest_moves(problem, fits, 2, 2 * _GAP * problem.size_mm)]
    if problem.limits.turns:
        normals = np.r_[
            beam_axes(problem.views[0], pose[:3, 3])[0][:1], np.linalg.eigh(np.cov(problem.points.T))[1].T
        ]
        image, *planes = np.eye(3) - 2 * normals[:, :, None] * normals[:, None]
        poses.append(make_poses(image @ pose[:3, :3] @ planes, pose[:3, 3]))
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


def refine_outline(problem: PoseProblem, middle: Fits) -> tuple[PoseProblem, stages.Refinement]:
    """`stages.refine` for metal. Also returns the problem with the saturation that was found."""
    level, gap_mm = problem.level(problem.pixels_mm[1]), _GAP * problem.size_mm
    fits = optimise(problem, level, np.r_[middle.poses, problem.start[None]], _VOXELS, 10, 0.02)
    poses = fits.poses[problem.pick_distinct(fits.poses, gap_mm, 4)]
    fits = optimise(problem, level, np.r_[poses, _near_rivals(problem, fits)], _VOXELS, 12, 0.02)
    # Voxels blur the outline too much to choose between its near rivals.
    close = fits.poses[fits.scores >= min(0.9 * fits.scores[0], fits.scores[0])]
    fits = _climb(problem, close[problem.pick_distinct(close, gap_mm, 3)], 7)
    problem = _fit_saturation(problem, fits)
    fits = _climb(problem, fits.poses[problem.pick_distinct(fits.poses, gap_mm, 2)], 6)
    apart_mm = float(problem.distance_mm(fits.poses[0], fits.poses[-1]))
    share = max(fits.scores[-1], 0) / max(fits.scores[0], 1e-9) * (apart_mm > gap_mm)
    rival = stages.Rival(max(share**_RIVAL_POWER * fits.significance[0], stages.chance(problem)), apart_mm)
    return problem, stages.Refinement(middle, fits, fits, fits.sigmas[0], rival)
