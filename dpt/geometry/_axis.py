"""The axis that views turn about, and their angles round it."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from dpt._arguments import Floats
from dpt.contracts import ContractError
from dpt.geometry._vectors import across, dots, lengths, normalise

if TYPE_CHECKING:
    from dpt.geometry._trajectory import Trajectory

# Wide enough for the sag of a real gantry or C-arm.
_WOBBLE_OF_RADIUS = 0.01
_WOBBLE_OF_HEIGHT = 0.05
_RADIUS_SPREAD = 0.05
_PARALLEL_TILT = np.radians(1)
_STEEPEST_BEAM = np.radians(20)
# An object that moves makes the views sway about it, while its image keeps its height, unlike in a helix.
_WIDEST_SWAY = np.radians(6)
_SWAY_OF_HEIGHT = 0.1
# With fewer rows, any sway carries the middle slice off the detector.
_FEWEST_SWAYING_ROWS = 4


class UnfitTrajectoryError(ContractError):
    """The views are not what a method needs. The message is a clause that says why."""


@dataclass(frozen=True, eq=False)
class Axis:
    """The line that views turn about.

    Attributes:
        centre: The middle of the scan. For a circle, it is the point of the axis in the sources' plane.
        transposed: Whether the axis runs along the views' rows.
        irregularity: Why the views are not a circular orbit, as a clause; None if they are one.
        sways: Whether they leave a circle by a few degrees only, and keep looking at its centre.
        is_round: Whether they keep their distance from the axis, as in a helix or in laminography too.
    """

    direction: Floats
    centre: Floats
    transposed: bool
    irregularity: str | None = None
    sways: bool = False
    is_round: bool = True

    @property
    def frame(self) -> Floats:
        """The rigid 4x4 from the world to coordinates whose origin is the centre and whose z is the axis."""
        first = normalise(np.cross(np.eye(3)[np.argmin(np.abs(self.direction))], self.direction))
        axes = np.array([first, np.cross(self.direction, first), self.direction])
        return np.vstack([np.column_stack([axes, -axes @ self.centre]), (0, 0, 0, 1)])


def fit_axis(views: Trajectory) -> Axis:
    """Return the axis of the circle that the views follow, or else of their central rays."""
    try:
        return _fit_circle(views, may_sway=False)
    except UnfitTrajectoryError as reason:
        irregularity = str(reason)
    with suppress(UnfitTrajectoryError):
        axis = _fit_circle(views, may_sway=True)
        rows, height = views.image_of(axis.centre)[axis.transposed], views.shape[axis.transposed]
        if np.ptp(rows) <= max(2 * _SWAY_OF_HEIGHT * height, 1):
            return replace(axis, irregularity=irregularity, sways=True)
    rays = views.central_rays
    direction = np.linalg.eigh(np.cov(rays.T, bias=True))[1][:, 0]
    # The middle is the point that the central rays pass closest to.
    normal_matrix = len(rays) * np.eye(3) - rays.T @ rays
    centre = np.linalg.lstsq(normal_matrix, across(views.middles, rays).sum(axis=0))[0]
    transposed = _is_transposed(views, direction)
    turning = np.linalg.svd(rays - rays.mean(axis=0), compute_uv=False)
    is_round = len(views) >= 3 and turning[1] > max(1e-6 * turning[0], 1e-9, 10 * turning[2])
    if is_round:
        on_axis, radii = _place_axis(views, direction)
        if is_round := np.ptp(radii) <= _RADIUS_SPREAD * radii.mean():
            centre += across(on_axis - centre, direction)
    return Axis(direction, centre, transposed, irregularity, is_round=bool(is_round))


def _place_axis(views: Trajectory, direction: Floats) -> tuple[Floats, Floats]:
    """Return a point of the axis at the views' mean height, and the sources' distances from the axis."""
    plane = np.linalg.svd(direction[None])[2][1:]
    if views.parallel:
        # Directions alone do not place the axis. It is the point that keeps its place on the detector.
        sideways = normalise(np.cross(direction, views.beams))
        terms = np.column_stack([sideways @ plane.T, np.ones(len(views))])
        middle = np.linalg.lstsq(terms, dots(sideways, views.middles))[0][:2]
        return middle @ plane + np.mean(views.middles @ direction) * direction, np.ones(1)
    flat = (views.beams - views.beams.mean(axis=0)) @ plane.T
    middle = np.linalg.lstsq(np.column_stack([2 * flat, np.ones(len(flat))]), dots(flat, flat))[0][:2]
    return views.beams.mean(axis=0) + middle @ plane, lengths(flat - middle)


def measure_play(views: Trajectory, transposed: bool) -> float:
    """Return how far a detector may wobble along the axis, in mm."""
    row_mm = lengths(views.vectors[:, 3 - transposed]).mean()
    return float(max(_WOBBLE_OF_HEIGHT * views.shape[transposed], 0.5) * row_mm)


def _is_transposed(views: Trajectory, direction: Floats) -> bool:
    column_slope, row_slope = np.abs(normalise(views.vectors[:, 2:]) @ direction).mean(axis=0)
    return bool(column_slope > row_slope)


def _fit_circle(views: Trajectory, *, may_sway: bool) -> Axis:
    if len(views) < 3:
        raise UnfitTrajectoryError(f"{len(views)} views do not make an orbit")
    spread = views.beams if views.parallel else views.beams - views.beams.mean(axis=0)
    _, extents, frame = np.linalg.svd(spread, full_matrices=False)
    if extents[1] <= 1e-6 * extents[0]:
        raise UnfitTrajectoryError("the views do not turn")
    direction = np.cross(frame[0], frame[1])
    transposed = _is_transposed(views, direction)
    rows, play_mm = views.shape[transposed], measure_play(views, transposed)
    centre, radii = _place_axis(views, direction)
    sway = _WIDEST_SWAY if may_sway and rows >= _FEWEST_SWAYING_ROWS else 0.0
    slope = np.arcsin(min(np.abs(views.central_rays @ direction).max(), 1))

    if views.parallel:
        heights = views.middles @ direction
        if slope > max(_PARALLEL_TILT, sway):
            raise UnfitTrajectoryError(
                f"the beam leaves the plane of its orbit by {np.degrees(slope):.3g} degrees"
            )
        if not sway and np.ptp(heights) > 2 * play_mm:
            raise UnfitTrajectoryError(f"the detector travels {np.ptp(heights):.3g} mm along the axis")
        return Axis(direction, centre, transposed)

    wobble = np.abs(spread @ direction).max()
    play = min(_WOBBLE_OF_RADIUS, play_mm / lengths(views.middles - views.beams).mean())
    if wobble > max(play, sway) * radii.mean():
        raise UnfitTrajectoryError(f"the source leaves the plane of its orbit by {wobble:.3g} mm")
    if np.ptp(radii) > _RADIUS_SPREAD * radii.mean():
        raise UnfitTrajectoryError(
            f"the source's path is not a circle (its radius is {radii.min():.4g} to {radii.max():.4g} mm)"
        )
    if slope > _STEEPEST_BEAM:
        raise UnfitTrajectoryError(f"the beam is {np.degrees(slope):.0f} degrees out of the orbit's plane")
    return Axis(direction, centre, transposed)


@dataclass(frozen=True, eq=False)
class Arc:
    """The angles of a scan, in order from the end of the widest gap.

    Attributes:
        order: The views' indices. Of views at one angle, only the first is listed.
        angles: From 0, in that order.
        step: The median gap.
    """

    order: NDArray
    angles: Floats
    step: float

    @classmethod
    def of(cls, angles: Floats) -> Arc:
        angles, order = np.unique(angles.round(6), return_index=True)
        gaps = np.diff(angles, append=angles[0] + 2 * np.pi)
        start = -1 - int(np.argmax(gaps))
        angles, inner = np.roll(angles, start), np.roll(gaps, start)[:-1]
        step = float(np.median(inner)) if inner.size else 0.0
        return cls(np.roll(order, start), (angles - angles[0]) % (2 * np.pi), step)

    @property
    def length(self) -> float:
        """Each view stands for one step."""
        return float(self.angles[-1]) + self.step

    @property
    def is_full(self) -> bool:
        return self.length > 2 * np.pi - max(2 * self.step, np.radians(10))
