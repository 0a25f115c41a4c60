"""Errors in the views: how the caller states them, and how two or more views correct each other.

A view that is out of place sees what the right view would see of an anatomy that has moved. So each view gets
six numbers that move the anatomy for it alone: along its axis, as a share of the distance from the source,
which changes the magnification; two ways across it, in mm; and three turns, in radians.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.linalg import block_diag
from scipy.spatial.transform import Rotation

from dpt._arguments import Floats, finite_number
from dpt._registration.objective import Similarity, prepare_objective
from dpt._registration.operators import NormalEquations
from dpt._registration.problem import PoseProblem, make_poses, triangulate
from dpt._registration.solver import Fits, apply_steps, maximise, optimise, split_sums
from dpt.contracts import ContractError
from dpt.geometry import DetectorGeometry, View
from dpt.geometry._trajectory import Trajectory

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


def view_steps(problem: PoseProblem, pose: Floats) -> Floats:
    """Return (V, 6, 6), from each view's six numbers to a step from a centred pose."""
    moves = _world_moves(problem.views, pose[:3, 3])
    return block_diag(pose[:3, :3].T, pose[:3, :3].T) @ moves


def lateral_curvature(problem: PoseProblem, curvatures: Floats) -> Floats:
    """Return each view's curvature against a step that moves the anatomy 1 mm across its beam, (V,)."""
    whiten = np.linalg.inv(np.linalg.cholesky(problem.metric))
    return np.maximum(np.linalg.eigvalsh(whiten @ curvatures @ whiten.T)[:, -3:].mean(axis=1), 1e-12)


class Bundle:
    """The unknowns of a bundle adjustment: a step of the pose, then the free numbers of each view in turn.

    Attributes:
        chains: (V, 6, unknowns), from the unknowns to the step that each view sees.
        prior: The precision that holds each unknown near zero. It also fixes the gauge, which is the world.
    """

    def __init__(self, problem: PoseProblem, fits: Fits, allowances: Floats) -> None:
        """`allowances` says how far each of a view's six numbers may well move. Those with 0 are held."""
        self.free, count = np.flatnonzero(allowances), len(problem.targets)
        own = block_diag(*view_steps(problem, fits.poses[0])[:, :, self.free]).reshape(count, 6, -1)
        self.chains = np.concatenate([np.tile(np.eye(6), (count, 1, 1)), own], axis=2)
        self.typical = lateral_curvature(problem, split_sums(fits.best_by_view)[2]).mean()
        cost = self.typical * (_EDGE_PIXELS * problem.pixels_mm[2]) ** 2
        self.prior = np.diag(np.r_[np.zeros(6), np.tile(cost / allowances[self.free] ** 2, count)])
        self._regular = block_diag(1e-9 * cost * problem.metric, 0 * self.prior[6:, 6:])

    def combine(self, sums: Floats, unknowns: Floats) -> list[Floats]:
        """Return the score, gradient and curvature of the unknowns, from each view's sums there."""
        scores, gradients, curvatures = split_sums(sums)
        return [
            scores.sum() - unknowns @ self.prior @ unknowns / 2,
            np.einsum("vij,vi->j", self.chains, gradients) - self.prior @ unknowns,
            (self.chains.swapaxes(1, 2) @ curvatures @ self.chains).sum(axis=0) + self.prior + self._regular,
        ]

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


def predict_numbers(problem: PoseProblem, fits: Fits, allowances: Floats) -> Floats:
    """Return each view's six numbers as one Gauss-Newton step gives them, which needs no rendering."""
    bundle = Bundle(problem, fits, allowances)
    _, gradient, curvature = bundle.combine(fits.best_by_view, np.zeros(len(bundle.prior)))
    return bundle.numbers(np.linalg.solve(curvature, gradient).astype(np.float64))


def _moved_views(views: Sequence[View], motions: Floats) -> list[View]:
    pairs = zip(views, motions, strict=True)
    return [Trajectory.of(view).transform(motion[:3, :3], motion[:3, 3])[0] for view, motion in pairs]


def join_poses(views: Sequence[View], poses: Floats, gain: float) -> Correction | None:
    """Return the one pose, and the magnifications, that best explain each view's own centred pose.

    There are none if the views look the same way.
    """
    centres = poses[:, :3, 3]
    frames, distances = zip(*map(beam_axes, views, centres), strict=True)
    axes, numbers = np.array(frames)[:, 0], np.zeros((len(views), 6))
    if (place := triangulate(centres, axes)) is None:
        return None
    along = ((centres - place) * axes).sum(axis=1)
    np.divide(along, distances, out=numbers[:, 0], where=np.not_equal(distances, 0))
    moved = _moved_views(views, make_poses(np.tile(np.eye(3), (len(views), 1, 1)), -along[:, None] * axes))
    return Correction(
        moved, make_poses(Rotation.from_matrix(poses[:, :3, :3]).mean().as_matrix(), place), numbers, gain
    )


def fit_views(
    problem: PoseProblem, levels: Sequence[tuple[float, Similarity]], fits: Fits, allowances: Floats
) -> Correction:
    """Fit the views together with the best pose of `fits`, at each level's pixel size in turn."""
    start, bundle = fits.poses[:1], Bundle(problem, fits, allowances)
    views = problem.views
    moves = _world_moves(views, start[0, :3, 3])

    def place(unknowns: Floats) -> Floats:
        """Return the pose that each view sees."""
        pose = apply_steps(start, unknowns[None, :6])[0]
        own = np.einsum("vij,vj->vi", moves, bundle.numbers(unknowns))
        return make_poses(
            Rotation.from_rotvec(own[:, 3:]).as_matrix() @ pose[:3, :3], pose[:3, 3] + own[:, :3]
        )

    def evaluate(operators: list[NormalEquations], unknowns: Floats) -> list[Floats]:
        pairs = zip(operators, place(unknowns[0]), strict=True)
        sums = np.array([operator(pose[None]).sum(axis=(0, 1, 2)) for operator, pose in pairs])
        return [np.array([each]) for each in bundle.combine(sums, unknowns[0])]

    unknowns = np.zeros(len(bundle.prior))
    # A step's length is how far it moves the edges, so one that moves none has no limit.
    metric = bundle.combine(fits.best_by_view, unknowns)[2] / (len(views) * bundle.typical)
    for pixel_mm, similarity in levels:
        at_level = partial(evaluate, prepare_objective(problem, problem.level(pixel_mm), start, similarity))
        found = maximise(at_level, np.add, unknowns[None], metric / pixel_mm**2, 10, 0.005)
        unknowns, score = found[1][0], found[2][0]
    first_score = at_level(0 * unknowns[None])[0][0]

    pose = apply_steps(start, unknowns[None, :6])[0]
    fitted = _moved_views(views, pose @ np.linalg.inv(place(unknowns)))
    return Correction(fitted, pose, bundle.numbers(unknowns), score / first_score if first_score > 0 else 1)


def _with_perspective(view: View, centre: Floats, change: float) -> View:
    """Move the source `change` further from `centre`, and the detector so that the magnification stays."""
    if not isinstance(view, DetectorGeometry):
        return view
    (axis, *_), distance = beam_axes(view, centre)
    beyond = (view.origin_mm - centre) @ axis
    source, origin = view.source_mm - change * distance * axis, view.origin_mm + change * beyond * axis
    return replace(view, source_mm=source, origin_mm=origin)


def fit_perspective(problem: PoseProblem, pose: Floats, similarity: Similarity) -> list[View]:
    """Return the views with their two distances told apart, where the anatomy is deep enough to show that.

    Both distances change the magnification alike. They differ in how it grows through the anatomy, so each
    view's score is taken at three perspectives, and the peak of the parabola through them is the answer.
    """
    level, scores = problem.level(problem.pixels_mm[2]), []
    for change in (-_TRIAL_DISTANCE, 0, _TRIAL_DISTANCE):
        for target in level.targets:
            moved = [replace(target, view=_with_perspective(target.view, pose[:3, 3], change))]
            scores.append(
                optimise(problem, replace(level, targets=moved), pose[None], similarity, 3, 0.005).scores
            )
    nearer, same, further = np.reshape(scores, (3, -1))
    loss = same - (nearer + further) / 2
    peaks = np.where(loss > _MIN_LOSS * np.abs(same), (further - nearer) / np.maximum(4 * loss, 1e-30), 0)
    return [
        _with_perspective(target.view, pose[:3, 3], _TRIAL_DISTANCE * peak)
        for target, peak in zip(problem.targets, np.clip(peaks, -2, 2), strict=True)
    ]
