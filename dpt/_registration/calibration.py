"""Errors in the views: how the caller states them, and how two or more views correct each other.

A view that is out of place sees what the right view would see of an anatomy that has moved. So each view gets
six numbers that move the anatomy for it alone: along its axis, as a share of the distance from the source,
which changes the magnification; two ways across it, in mm; and three turns, in radians.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy.linalg import block_diag
from scipy.spatial.transform import Rotation

from dpt._arguments import Floats, finite_number
from dpt._registration.objective import Similarity, prepare_objective
from dpt._registration.operators import NormalEquations
from dpt._registration.problem import Problem
from dpt._registration.solver import Fits, apply_steps, optimise, update_curvature
from dpt.contracts import ContractError
from dpt.geometry import DetectorGeometry, View
from dpt.kernels.patch_constants import CURVATURE, GRADIENT, SCORE

# In pixels: moving the edges this far costs as much as an error of a view by its whole allowance.
_EDGE_PIXELS = 0.1
# The source is tried this much nearer and further, and is moved only if that costs this share of the score.
_TRIAL_DISTANCE, _MIN_LOSS = 0.05, 0.002


@dataclass(frozen=True, kw_only=True)
class ViewErrors:
    """How well the views are calibrated: one sigma of each view's own error.

    The defaults suit nominal distances, such as those in a DICOM file.

    Attributes:
        distances: Of the distances from the source to the detector and to the isocentre, as a share of each.
        shift_mm: Of the view's place across its beam, along each axis, measured at the anatomy.
        angle_deg: Of the view's direction, about each axis.
    """

    distances: float = 0.005
    shift_mm: float = 0.0
    angle_deg: float = 0.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if finite_number(name, value) < 0:
                raise ContractError(f"{name} is {value:g}; an error that is not negative is needed")
        if self.distances > 0.2:
            raise ContractError(f"distances is {self.distances:g}; a share is needed, such as 0.02 for 2%")


def sigmas_of(errors: ViewErrors) -> Floats:
    """Return one sigma of a view's six numbers. The magnification has the errors of two distances."""
    return np.repeat(
        [np.sqrt(2) * errors.distances, errors.shift_mm, np.radians(errors.angle_deg)], (1, 2, 3)
    )


def beam_axes(view: View, point: Floats) -> tuple[Floats, float]:
    """Return unit rows along and across the view's axis, and the point's distance along it from the source.

    A parallel beam has no source, and its distance is 0.
    """
    axis = np.array(view._beam) if view.parallel else np.cross(view._across, view.v)
    axis = axis / np.linalg.norm(axis)
    distance = 0.0 if view.parallel else float((point - view._beam) @ axis)
    axis = -axis if distance < 0 else axis
    across = np.cross(axis, view.v) / np.linalg.norm(np.cross(axis, view.v))
    return np.array([axis, across, np.cross(axis, across)]), abs(distance)


def _world_moves(views: Sequence[View], centre: Floats) -> Floats:
    """Return (V, 6, 6), from a view's six numbers to a shift and a turn about `centre`, in the world."""
    frames = (beam_axes(view, centre) for view in views)
    return np.array([block_diag(axes.T * (distance, 1, 1), np.eye(3)) for axes, distance in frames])


def view_steps(problem: Problem, pose: Floats) -> Floats:
    """Return (V, 6, 6), from each view's six numbers to a step from a centred pose."""
    moves = _world_moves([target.view for target in problem.targets], pose[:3, 3])
    return block_diag(pose[:3, :3].T, pose[:3, :3].T) @ moves


def stiffest(problem: Problem, curvatures: Floats) -> Floats:
    """Return each view's curvature against a step that moves the anatomy 1 mm across its beam, (V,)."""
    whiten = np.linalg.inv(np.linalg.cholesky(problem.metric))
    return np.maximum(np.linalg.eigvalsh(whiten @ curvatures @ whiten.T)[:, -3:].mean(axis=1), 1e-12)


def view_curvatures(sums: Floats) -> Floats:
    """Return the symmetric (V, 6, 6) of each view's sums."""
    curvatures = sums[:, CURVATURE].reshape(-1, 6, 6)
    return (curvatures + curvatures.swapaxes(1, 2)) / 2


class Freedom:
    """The unknowns of a joint fit: a step of the pose, then the free numbers of each view in turn.

    Attributes:
        chains: (V, 6, unknowns), from the unknowns to the step that each view sees.
        prior: The curvature that holds each unknown near zero. It also fixes the world, on average.
    """

    def __init__(self, problem: Problem, fits: Fits, allowances: Floats) -> None:
        """`allowances` says how far each of a view's six numbers may well move. Those with 0 are held."""
        self.free, count = np.flatnonzero(allowances), len(problem.targets)
        own = block_diag(*view_steps(problem, fits.poses[0])[:, :, self.free]).reshape(count, 6, -1)
        self.chains = np.concatenate([np.tile(np.eye(6), (count, 1, 1)), own], axis=2)
        cost = stiffest(problem, view_curvatures(fits.best_by_view)).mean()
        cost *= (_EDGE_PIXELS * problem.pixels_mm[2]) ** 2
        self.prior = np.diag(np.r_[np.zeros(6), np.tile(cost / allowances[self.free] ** 2, count)])
        self._regular = block_diag(1e-9 * cost * problem.metric, 0 * self.prior[6:, 6:])

    def curvature(self, sums: Floats) -> Floats:
        joint = self.chains.swapaxes(1, 2) @ view_curvatures(sums) @ self.chains
        return joint.sum(axis=0) + self.prior + self._regular

    def gradient(self, sums: Floats, unknowns: Floats) -> Floats:
        return np.einsum("vij,vi->j", self.chains, sums[:, GRADIENT]) - self.prior @ unknowns

    def numbers(self, unknowns: Floats) -> Floats:
        """Return each view's six numbers, (V, 6)."""
        numbers = np.zeros((len(self.chains), 6))
        numbers[:, self.free] = unknowns[6:].reshape(len(self.chains), -1)
        return numbers


@dataclass(frozen=True)
class Correction:
    """Views that were fitted together with a pose.

    Attributes:
        pose: Centred.
        numbers: (V, 6), by which the views were off.
        gain: The score with these views, over that with the views before.
    """

    views: list[View]
    pose: Floats
    numbers: Floats
    gain: float


def predict_numbers(problem: Problem, fits: Fits, allowances: Floats) -> Floats:
    """Return each view's six numbers as one Gauss-Newton step gives them, which needs no rendering."""
    freedom, sums = Freedom(problem, fits, allowances), fits.best_by_view
    gradient = freedom.gradient(sums, np.zeros(len(freedom.prior)))
    return freedom.numbers(np.linalg.solve(freedom.curvature(sums), gradient).astype(np.float64))


def _moved_view(view: View, motion: Floats) -> View:
    turn, shift = motion[:3, :3], motion[:3, 3]
    beam = {"direction": turn @ view._beam} if view.parallel else {"source_mm": turn @ view._beam + shift}
    axes = {"u": turn @ view.u, "v": turn @ view.v}
    changes: dict[str, Any] = {"origin_mm": turn @ view.origin_mm + shift, **axes, **beam}
    return replace(view, **changes)


def join_poses(views: Sequence[View], poses: Floats, gain: float) -> Correction | None:
    """Return the one pose, and the magnifications, that best explain each view's own centred pose.

    There are none if the views look the same way.
    """
    centres = poses[:, :3, 3]
    frames = [beam_axes(view, centre) for view, centre in zip(views, centres, strict=True)]
    across = np.array([axes[1:].T @ axes[1:] for axes, _ in frames])
    if np.linalg.eigvalsh(across.sum(axis=0))[0] < 0.03:
        return None
    pose, numbers, moved = np.eye(4), np.zeros((len(views), 6)), []
    pose[:3, :3] = Rotation.from_matrix(poses[:, :3, :3]).mean().as_matrix()
    pose[:3, 3] = np.linalg.solve(across.sum(axis=0), np.einsum("vij,vj->i", across, centres))
    for index, ((axis, *_), distance) in enumerate(frames):
        along, motion = (centres[index] - pose[:3, 3]) @ axis, np.eye(4)
        numbers[index, 0], motion[:3, 3] = along / distance if distance else 0, -along * axis
        moved.append(_moved_view(views[index], motion))
    return Correction(moved, pose, numbers, gain)


def _climb(
    problem: Problem,
    freedom: Freedom,
    evaluate: Callable[[Floats], tuple[float, Floats]],
    unknowns: Floats,
    pixel_mm: float,
) -> tuple[Floats, float]:
    """Return the unknowns at the nearest peak of the score, and its height."""
    step, drop = np.zeros((2, len(unknowns)))
    (score, sums), reach = evaluate(unknowns), 1.0
    for _ in range(10):
        curvature = update_curvature(freedom.curvature(sums)[None], step[None], drop[None])[0]
        gradient = freedom.gradient(sums, unknowns)
        step = np.linalg.solve(curvature, gradient)
        stiffness = stiffest(problem, view_curvatures(sums)).sum()
        # This is how far the step moves the edges. A step that moves none needs no limit.
        pixels = np.sqrt(abs(step @ curvature @ step) / stiffness) / pixel_mm
        if min(pixels, reach) < 0.005:
            break
        step *= min(reach / pixels, 1)
        tried, tried_sums = evaluate(unknowns + step)
        drop = gradient - freedom.gradient(tried_sums, unknowns + step)
        if tried > score:
            unknowns, score, sums = unknowns + step, tried, tried_sums
        else:
            reach = min(pixels, reach) / 2
    return unknowns, score


def fit_views(
    problem: Problem, levels: Sequence[tuple[float, Similarity]], fits: Fits, allowances: Floats
) -> Correction:
    """Fit the views together with the best pose of `fits`, at each level's pixel size in turn."""
    start, freedom = fits.poses[:1], Freedom(problem, fits, allowances)
    views = [target.view for target in problem.targets]
    moves = _world_moves(views, start[0, :3, 3])

    def place(unknowns: Floats) -> Floats:
        """Return the pose that each view sees."""
        poses = np.repeat(apply_steps(start, unknowns[None, :6]), len(views), axis=0)
        own = np.einsum("vij,vj->vi", moves, freedom.numbers(unknowns))
        poses[:, :3, :3] = Rotation.from_rotvec(own[:, 3:]).as_matrix() @ poses[:, :3, :3]
        poses[:, :3, 3] += own[:, :3]
        return poses

    def evaluate(operators: list[NormalEquations], unknowns: Floats) -> tuple[float, Floats]:
        pairs = zip(operators, place(unknowns), strict=True)
        sums = np.array([operator(pose[None]).sum(axis=(0, 1, 2)) for operator, pose in pairs])
        return sums[:, SCORE].sum() - unknowns @ freedom.prior @ unknowns / 2, sums

    unknowns = np.zeros(len(freedom.prior))
    for pixel_mm, similarity in levels:
        at_level = partial(evaluate, prepare_objective(problem, problem.level(pixel_mm), start, similarity))
        unknowns, score = _climb(problem, freedom, at_level, unknowns, pixel_mm)
    first_score = at_level(0 * unknowns)[0]

    pose = apply_steps(start, unknowns[None, :6])[0]
    pairs = zip(views, place(unknowns), strict=True)
    fitted = [_moved_view(view, pose @ np.linalg.inv(seen)) for view, seen in pairs]
    return Correction(fitted, pose, freedom.numbers(unknowns), score / first_score if first_score > 0 else 1)


def _with_perspective(view: View, centre: Floats, change: float) -> View:
    """Move the source `change` further from `centre`, and the detector so that the magnification stays."""
    if not isinstance(view, DetectorGeometry):
        return view
    (axis, *_), distance = beam_axes(view, centre)
    beyond = (view.origin_mm - centre) @ axis
    source, origin = view.source_mm - change * distance * axis, view.origin_mm + change * beyond * axis
    return replace(view, source_mm=source, origin_mm=origin)


def fit_perspective(problem: Problem, pose: Floats, similarity: Similarity) -> list[View]:
    """Return the views with their two distances told apart, where the anatomy is deep enough to show that.

    Both distances change the magnification alike. They differ in how it grows through the anatomy, so each
    view's score is taken at three perspectives, and the peak of the parabola through them is the answer.
    """
    level, scores = problem.level(problem.pixels_mm[2]), []
    for change in (-_TRIAL_DISTANCE, 0, _TRIAL_DISTANCE):
        targets = [
            replace(each, view=_with_perspective(each.view, pose[:3, 3], change)) for each in level.targets
        ]
        alone = (
            optimise(problem, replace(level, targets=[target]), pose[None], similarity, 3, 0.005)
            for target in targets
        )
        scores.append([fits.sums[0, SCORE] for fits in alone])
    nearer, same, further = np.array(scores)
    loss = same - (nearer + further) / 2
    peaks = np.where(loss > _MIN_LOSS * np.abs(same), (further - nearer) / np.maximum(4 * loss, 1e-30), 0)
    return [
        _with_perspective(target.view, pose[:3, 3], _TRIAL_DISTANCE * peak)
        for target, peak in zip(problem.targets, np.clip(peaks, -2, 2), strict=True)
    ]
