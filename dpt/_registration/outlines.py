"""The last steps for metal. An outline hardly shows tilts, so it has near rivals that tissue does not."""

from copy import copy
from dataclasses import replace

import numpy as np
from scipy.linalg import eigh

from dpt._arguments import Floats
from dpt._registration import stages
from dpt._registration.calibration import beam_axes
from dpt._registration.metal import Metal
from dpt._registration.problem import PoseProblem, make_poses
from dpt._registration.solver import Fits, apply_steps, optimise, split_sums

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
    pose, basis = fits.poses[0], problem.basis
    curvature = split_sums(fits.best_by_view.sum(axis=0))[2]
    weakest = (basis @ eigh(basis.T @ curvature @ basis, basis.T @ problem.metric @ basis)[1][:, :2]).T
    poses = [apply_steps(pose, 2 * _GAP * problem.size_mm * np.r_[weakest, -weakest])]
    if problem.limits.turns:
        normals = np.r_[
            beam_axes(problem.views[0], pose[:3, 3])[0][:1], np.linalg.eigh(np.cov(problem.points.T))[1].T
        ]
        image, *planes = np.eye(3) - 2 * normals[:, :, None] * normals[:, None]
        poses.append(make_poses(image @ pose[:3, :3] @ planes, pose[:3, 3]))
    return problem.confine(np.concatenate(poses))


def _vary(problem: PoseProblem, doublings: float = 0.0, rays: int | None = None) -> PoseProblem:
    """Return the problem with another saturation, or other rays for each pixel."""
    other, metal = copy(problem), copy(problem.anatomy)
    assert isinstance(metal, Metal)
    metal.saturation_mm, metal.rays = metal.saturation_mm * 2**doublings, rays or metal.rays
    other.anatomy, other.levels = metal, {}
    return other


def _promise(problem: PoseProblem, fits: Fits, level: int) -> float:
    """Return the score that one Gauss-Newton step from the best pose promises."""
    here = optimise(problem, problem.level(problem.pixels_mm[level]), fits.poses[:1], stages.EXACT, 0, 0)
    (score, gradient, curvature), basis = split_sums(here.best_by_view.sum(axis=0)), problem.basis
    step = np.linalg.lstsq(basis.T @ curvature @ basis, gradient @ basis, 1e-12)[0]
    return float(score + gradient @ basis @ step / 2)


def _fit_saturation(problem: PoseProblem, fits: Fits, level: int = 2) -> PoseProblem:
    """Take a Newton step in the saturation's logarithm."""
    less, same, more = (_promise(_vary(problem, doublings), fits, level) for doublings in (-0.7, 0, 0.7))
    return _vary(problem, np.clip(0.7 * (more - less) / max(2 * (2 * same - less - more), 1e-9), -1, 1.5))


def refine_outline(problem: PoseProblem, middle: Fits) -> tuple[PoseProblem, stages.Refinement]:
    """`stages.refine` for metal. Also returns the problem with the saturation that was found."""
    pixel_mm, gap_mm = problem.pixels_mm[2], _GAP * problem.size_mm
    fits = optimise(problem, problem.level(pixel_mm), stages.leaders(problem, middle), _VOXELS, 10, 0.02)
    problem = _fit_saturation(problem, fits)
    poses = np.r_[fits.poses, _near_rivals(problem, fits)]
    poses = optimise(problem, problem.level(problem.pixels_mm[1]), poses, stages.MIDDLE, 8, 0.02).poses
    fits = optimise(problem, problem.level(pixel_mm), np.r_[fits.poses[:1], poses], _VOXELS, 15, 0.01)
    problem = _fit_saturation(problem, fits)
    kept = [
        index
        for index in problem.pick_distinct(fits.poses, gap_mm, 2)
        if fits.scores[index] >= 0.85 * fits.scores[0]
    ]
    fine = optimise(problem, problem.level(pixel_mm), fits.poses[kept or [0]], stages.EXACT, 5, 0.01)
    problem, finest = max(problem, _vary(problem, rays=1), key=lambda each: _promise(each, fine, 3)), fine
    for _ in range(2):
        problem = _fit_saturation(problem, finest, 3)
        finest = optimise(
            problem, problem.level(problem.pixels_mm[3]), finest.poses[:1], stages.EXACT, 6, 0.01
        )
    problem = _vary(problem, rays=2)
    apart_mm = float(problem.distance_mm(fine.poses[0], fine.poses[-1]))
    share = max(fine.scores[-1], 0) / max(fine.scores[0], 1e-9) * (apart_mm > gap_mm)
    return problem, stages.Refinement(middle, fine, finest, float(share**_RIVAL_POWER), apart_mm)
