"""Starts that are no pose: anywhere, roughly a named view, or a few picked points.

Each gives a set of poses that covers what is unknown. The search scores them all, and returns the best few.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from dpt._arguments import Floats, finite_array, real_array
from dpt._registration import stages
from dpt._registration.anatomy import Anatomy
from dpt._registration.calibration import beam_axes
from dpt._registration.problem import (
    Limits,
    Placed,
    PoseProblem,
    across_rays,
    make_poses,
    step_metric,
    transform_points,
    triangulate,
)
from dpt._registration.search import RANGE_FACTOR, SearchSettings, all_rotations
from dpt._registration.targets import Target, pitch_at
from dpt.contracts import ContractError
from dpt.geometry import View

# The directions in which the first view's beam may run through a patient in LPS.
_BEAMS = {"ap": [(0, 1, 0)], "pa": [(0, -1, 0)], "lateral": [(1, 0, 0), (-1, 0, 0)]}
NAMES = ("anywhere", *_BEAMS)
_ROUGHLY_DEG = 45
# Where one view may hold the anatomy, as shares of the way from the source to the detector. An image that is
# a tenth too large or small still finds its match.
_DEPTHS = (0.72, 0.87, 0.59, 0.48)
# The most pixels across the field, and across the anatomy. The cost grows with the square of each.
_FIELD_PIXELS, _ANATOMY_PIXELS = 128, 48
# How well a point can be picked, as a share of the anatomy's radius, and at least in mm.
_PICKING_SHARE, _PICKING_MM = 0.08, 3.0
PASSES = (SearchSettings(1600, 48), SearchSettings(4500, 96, pixel=0.75, detail=True))
_ALONG_BEAM = SearchSettings(15, 12, detail=True)
# A body is slender if it is this many times as long as wide. So many of its best poses are then rolled.
_SLENDER, _SHAFTS, _ROLLS, _TILT_DEG = 2.0, 4, 16, 6.0


@dataclass(frozen=True, eq=False)
class PickedPoints:
    """A start for `register`: points of the volume, and where they are in the images.

    One point fixes the place and leaves all rotations to the search. Three or more fix the rotation too.

    Attributes:
        points_mm: (N, 3), in the volume's own frame.
        pixels: (views, N, 2), as (row, column), with NaN where a point was not picked. (N, 2) for one view.
    """

    points_mm: ArrayLike
    pixels: ArrayLike


class Picks:
    """Checked `PickedPoints`, as pairs of a point and a ray."""

    def __init__(self, picked: PickedPoints, views: Sequence[View]) -> None:
        points = np.atleast_2d(finite_array("points_mm", picked.points_mm))
        if points.shape[1:] != (3,) or not len(points):
            raise ContractError(f"points_mm has shape {points.shape}; (points, 3) is needed")
        pixels = np.array(real_array("pixels", picked.pixels), np.float64, ndmin=3)
        if pixels.shape != (len(views), len(points), 2):
            raise ContractError(
                f"pixels has shape {np.shape(picked.pixels)}; {(len(views), len(points), 2)} is needed: "
                "a (row, column) for each view and point, with NaN where a point was not picked"
            )
        used = np.asarray(~np.isnan(pixels).all(axis=2))
        if not used.any():
            raise ContractError("pixels is NaN throughout; at least one picked point is needed")
        for index, view in enumerate(views):
            own = pixels[index, used[index]]
            if not ((own >= -0.5) & (own <= np.array(view.shape) - 0.5)).all():
                raise ContractError(
                    f"pixels[{index}] has a point outside its image of {view.shape}; (row, column) is needed"
                )
        rays = [view.rays(*own[kept].T) for view, own, kept in zip(views, pixels, used, strict=True)]
        self._starts, self._rays = (np.concatenate(part) for part in zip(*rays, strict=True))
        self._points = points[np.nonzero(used)[1]]
        self.spread_mm = float(np.sqrt(self._points.var(axis=0).sum()))

    def misses_mm(self, poses: Floats) -> Floats:
        """Return the RMS distance of the points from their rays, for each pose."""
        offsets = transform_points(poses, self._points) - self._starts
        squares = np.einsum("...ni,nij,...nj->...n", offsets, across_rays(self._rays), offsets)
        return np.sqrt(np.abs(squares).mean(axis=-1))

    def place(self, rotations: Floats, anchor: Floats) -> Floats:
        """Return the poses that put the points nearest their rays, and then nearest `anchor`."""
        turned, weight = self._points @ rotations.swapaxes(1, 2), 1e-3 * len(self._points)
        across = across_rays(self._rays)
        sums = np.einsum("nij,knj->ki", across, self._starts - turned) + weight * (
            anchor - turned.mean(axis=1)
        )
        return make_poses(rotations, np.linalg.solve(across.sum(axis=0) + weight * np.eye(3), sums.T).T)


Start = str | Picks


def picking_error_mm(anatomy: Anatomy) -> float:
    return max(_PICKING_MM, _PICKING_SHARE * float(np.sqrt(anatomy.points.var(axis=0).sum())))


def likely_places(views: Sequence[View]) -> Floats:
    """Return (K, 3): the point where the views' middle rays meet, or points along them if they do not."""
    starts, rays = np.array([view.rays(*(np.array(view.shape) - 1) / 2) for view in views]).swapaxes(0, 1)
    if (place := triangulate(starts, rays)) is not None:
        return place[None]
    return starts[:1] if views[0].parallel else starts[0] + np.outer(_DEPTHS, rays[0])


def pose_at(anatomy: Anatomy, place: Floats) -> Floats:
    """Return the pose that puts the middle of the anatomy at a world point, without turning it."""
    return make_poses(np.eye(3), place - anatomy.points.mean(axis=0))


def _poses_through_points(problem: PoseProblem, picks: Picks, place: Floats, step_deg: float) -> Floats:
    """Return the rotations that the points allow, from a lattice that is the finer the fewer those are."""
    metric, error_mm = step_metric(problem.points), picking_error_mm(problem.anatomy)
    for step in step_deg * np.array([1, 0.6, 0.35]):
        poses = picks.place(all_rotations(metric, step) if problem.limits.turns else np.eye(3)[None], place)
        misses = picks.misses_mm(poses)
        allowed = np.flatnonzero(misses <= misses.min() + error_mm + 0.4 * np.radians(step) * picks.spread_mm)
        if len(allowed) > 150:
            break
    return problem.centred(poses[allowed])


def _turned_poses(problem: PoseProblem, name: str, place: Floats, step_deg: float) -> Floats:
    if not problem.limits.turns:
        return make_poses(np.eye(3)[None], place)
    rotations = all_rotations(step_metric(problem.points - problem.points.mean(axis=0)), step_deg)
    if name != "anywhere":
        view = problem.views[0]
        beam = view.rays(*(np.array(view.shape) - 1) / 2)[1]
        cosines = (beam / np.linalg.norm(beam)) @ rotations @ np.transpose(_BEAMS[name])
        rotations = rotations[cosines.max(axis=1) > np.cos(np.radians(_ROUGHLY_DEG))]
    return make_poses(rotations, place)


def _search_rolls(problem: PoseProblem, pose: Floats, axes: Floats, range_mm: float) -> Floats:
    """Search all turns about the last of the anatomy's `axes`, and small tilts of it.

    A long bone's shaft matches at any roll and far along itself, which hides the pose that suits its ends.
    """
    tilts = _TILT_DEG * np.array([(0, 0), (1, 0), (-1, 0), (0, 1), (0, -1)])
    angles = [(*tilt, roll) for tilt in tilts for roll in np.arange(0, 360, 360 / _ROLLS)]
    turns = axes @ Rotation.from_euler("XYZ", angles, degrees=True).as_matrix() @ axes.T
    poses = make_poses(pose[:3, :3] @ turns, pose[:3, 3])
    return stages.shortlist(problem, problem.pixels_mm[0], poses, range_mm, _ALONG_BEAM)


def locate(
    anatomy: Anatomy,
    targets: Sequence[Target],
    start: Start,
    settings: SearchSettings,
    others: Sequence[Placed],
    limits: Limits,
) -> Floats:
    """Return a few distinct poses, in the volume's own frame, that match the images well, best first."""
    views = [target.view for target in targets]
    places = likely_places(views)
    spreads, axes = np.linalg.eigh(np.cov(anatomy.points.T))
    # The pixels follow from the shadow's size, so the anatomy starts broadside to the first view.
    frame = beam_axes(views[0], places[0])[0].T
    turn = frame @ (axes * np.linalg.det(axes) * np.linalg.det(frame)).T if limits.turns else np.eye(3)
    initial = make_poses(turn, places[0] - turn @ anatomy.points.mean(axis=0))
    problem = PoseProblem(anatomy, targets, initial, None, others, limits)
    field_mm = max(float((pitch_at(view, places[0]) * view.shape).max()) for view in views)
    width_mm = float(np.sqrt(12 * spreads[1:].mean()))
    pixel_mm = max(problem.pixels_mm[0], width_mm / _ANATOMY_PIXELS)
    step_deg = np.degrees(np.cbrt(8 * np.pi**2 / settings.rotations))
    if isinstance(start, Picks):
        groups = [_poses_through_points(problem, start, place, step_deg) for place in places]
        range_mm = 1.5 * picking_error_mm(anatomy)
    else:
        groups = [_turned_poses(problem, start, place, step_deg) for place in places]
        pixel_mm, range_mm = (
            max(pixel_mm, settings.pixel * field_mm / _FIELD_PIXELS),
            field_mm / 2 / RANGE_FACTOR,
        )
    if pixel_mm > 1.3 * problem.pixels_mm[0]:
        # The anatomy is a small part of what the field shows, and many places match it by chance.
        settings = replace(settings, starts=4 * settings.starts)
    found = [stages.shortlist(problem, pixel_mm, poses, range_mm, settings) for poses in groups if len(poses)]
    fits = stages.rank(problem, *found)
    if (
        limits.turns
        and spreads[2] > _SLENDER**2 * spreads[1]
        and not stages.is_convincing(problem, fits, 0.45)
    ):
        poses = fits.poses[problem.pick_distinct(fits.poses, problem.size_mm / 3, _SHAFTS)]
        found = [_search_rolls(problem, pose, axes, np.sqrt(spreads[2])) for pose in poses]
        fits = stages.rank(problem, stages.leaders(problem, fits), *found)
    if len(views) > 1 and not stages.leads_clearly(problem, fits):
        # A pose that suits one view has the right rotation, and may lie anywhere along that view's beam.
        poses = fits.poses[np.unique(fits.sigmas.argmax(axis=0))]
        found = [stages.find_candidates(problem, 6, _ALONG_BEAM, pose, range_mm / 1.5) for pose in poses]
        fits = stages.rank(problem, stages.leaders(problem, fits), *found)
    return problem.uncentred(fits.poses[problem.pick_distinct(fits.poses, problem.gap_mm, 5)])
