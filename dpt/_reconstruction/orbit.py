"""Recognising a circular orbit in a list of views."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from dpt._arguments import Floats
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.geometry._steps import steps_of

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


def dots(first: Floats, second: Floats) -> Floats:
    return np.sum(first * second, axis=-1)


def normalise(vectors: Floats) -> Floats:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-300)


@dataclass(frozen=True)
class Detectors:
    """Views of one kind and shape as (V, 3) arrays. `beams` holds sources, or parallel directions."""

    parallel: bool
    beams: Floats
    origins: Floats
    column_steps: Floats
    row_steps: Floats
    rows: int
    columns: int

    @classmethod
    def of(cls, views: Sequence[View]) -> "Detectors":
        if len({view.parallel for view in views}) > 1:
            raise UnfitTrajectoryError("the views mix cone and parallel beams")
        if any(view.curvature for view in views):
            raise UnfitTrajectoryError("the detector is curved, and a flat one is needed")
        beams, origins, column_steps, row_steps = np.stack([steps_of(view) for view in views], axis=1)
        return cls(views[0].parallel, beams, origins, column_steps, row_steps, *views[0].shape)

    def transposed(self) -> "Detectors":
        steps = {"column_steps": self.row_steps, "row_steps": self.column_steps}
        return replace(self, parallel=self.parallel, rows=self.columns, columns=self.rows, **steps)

    def points(self, row: ArrayLike, column: ArrayLike) -> Floats:
        """Return the world position, in each view, of one pixel or of a pixel for each view."""
        down, across = np.asarray(row)[..., None], np.asarray(column)[..., None]
        return self.origins + down * self.row_steps + across * self.column_steps

    @property
    def middles(self) -> Floats:
        return self.points((self.rows - 1) / 2, (self.columns - 1) / 2)

    @property
    def central_rays(self) -> Floats:
        return self.beams if self.parallel else normalise(self.middles - self.beams)

    def matrices(self) -> Floats:
        """Return (V, 3, 4), from the world to (column * depth, row * depth, depth).

        Depth is 1 on the detector and 0 at the source; in a parallel beam it is 1 everywhere.
        """
        third = self.beams if self.parallel else self.origins - self.beams
        bases = np.stack([self.column_steps, self.row_steps, third], axis=-1)
        flat = np.flatnonzero(np.linalg.matrix_rank(bases) < 3)
        if flat.size:
            raise ContractError(f"the rays of view {flat[0]} lie in its detector's plane")
        inverse = np.linalg.inv(bases)
        anchors = self.origins if self.parallel else self.beams
        matrices = np.concatenate([inverse, -inverse @ anchors[:, :, None]], axis=-1)
        if self.parallel:
            matrices[:, 2] = (0, 0, 0, 1)
        return matrices

    def image_of(self, point: Floats) -> tuple[Floats, Floats, Floats]:
        """Return the row, the column and the depth of a world point in each view."""
        column, row, depth = (self.matrices() @ [*point, 1]).T
        if (depth <= 0).any():
            raise UnfitTrajectoryError(f"view {np.argmax(depth <= 0)} looks away from the middle of the scan")
        return row / depth, column / depth, depth


@dataclass(frozen=True)
class Orbit:
    """Views round one axis.

    Attributes:
        detectors: With the columns counted along the orbit, which may be the views' rows.
        transposed: Whether that swapped rows and columns.
        centre: On the axis, in the plane of the sources.
        inward: For each view, the unit vector from the source towards the axis.
        angles: Of the sources, right-handed about `axis`.
    """

    detectors: Detectors
    transposed: bool
    axis: Floats
    centre: Floats
    inward: Floats
    angles: Floats

    @property
    def sideways(self) -> Floats:
        """For each view, the unit vector of positive fan coordinates."""
        return np.cross(self.axis, self.inward)

    def fan_coordinates(self, points: Floats) -> Floats:
        """Return the fan angle of the ray to one point in each view, or a parallel ray's offset in mm.

        The ray at (angle, fan) is the ray at (angle + pi + 2 fan, -fan); in a parallel beam, at
        (angle + pi, -fan).
        """
        if self.detectors.parallel:
            return dots(points - self.centre, self.sideways)
        rays = points - self.detectors.beams
        return np.arctan2(dots(rays, self.sideways), dots(rays, self.inward))

    def middle_row(self) -> Floats:
        """For each view, the row nearest to the plane of the orbit."""
        return np.clip(self.detectors.image_of(self.centre)[0], 0, self.detectors.rows - 1)

    def fan_reach(self) -> tuple[float, float]:
        """Return the lowest and the highest fan coordinate that every view covers."""
        edges = (-0.5, self.detectors.columns - 0.5)
        reach = np.array([self.fan_coordinates(self.detectors.points(self.middle_row(), c)) for c in edges])
        return float(reach.min(axis=0).max()), float(reach.max(axis=0).min())


def fit_orbit(views: Sequence[View], *, may_sway: bool = False) -> Orbit:
    """Return the circle that the views follow, or raise `UnfitTrajectoryError`.

    With `may_sway` they may leave its plane by a few degrees, if they keep looking at its centre.
    """
    detectors = Detectors.of(views)
    if len(views) < 3:
        raise UnfitTrajectoryError(f"{len(views)} views do not make an orbit")
    spread = detectors.beams if detectors.parallel else detectors.beams - detectors.beams.mean(axis=0)
    _, extents, frame = np.linalg.svd(spread, full_matrices=False)
    if extents[1] <= 1e-6 * extents[0]:
        raise UnfitTrajectoryError("the views do not turn")
    axis = np.cross(frame[0], frame[1])
    transposed = bool(
        np.abs(normalise(detectors.column_steps) @ axis).mean()
        > np.abs(normalise(detectors.row_steps) @ axis).mean()
    )
    if transposed:
        detectors = detectors.transposed()
    sway = _WIDEST_SWAY if may_sway and detectors.rows >= _FEWEST_SWAYING_ROWS else 0.0
    fit_circle = _parallel_circle if detectors.parallel else _source_circle
    centre, inward = fit_circle(detectors, frame[:2], axis, sway)
    if may_sway and np.ptp(detectors.image_of(centre)[0]) > max(2 * _SWAY_OF_HEIGHT * detectors.rows, 1):
        raise UnfitTrajectoryError("the beam travels along the axis")
    angles = np.arctan2(-inward @ frame[1], -inward @ frame[0])
    return Orbit(detectors, transposed, axis, centre, inward, angles)


def _source_circle(detectors: Detectors, plane: Floats, axis: Floats, sway: float) -> tuple[Floats, Floats]:
    mean = detectors.beams.mean(axis=0)
    flat = (detectors.beams - mean) @ plane.T
    solved = np.linalg.lstsq(np.column_stack([2 * flat, np.ones(len(flat))]), dots(flat, flat))[0]
    centre = mean + solved[:2] @ plane
    spokes = (solved[:2] - flat) @ plane
    radii = np.linalg.norm(spokes, axis=1)
    wobble = np.abs((detectors.beams - centre) @ axis).max()
    magnification = np.linalg.norm(detectors.middles - detectors.beams, axis=1).mean() / radii.mean()
    row_mm = np.linalg.norm(detectors.row_steps, axis=1).mean() / magnification
    allowed = min(_WOBBLE_OF_RADIUS * radii.mean(), max(_WOBBLE_OF_HEIGHT * detectors.rows, 0.5) * row_mm)
    if wobble > max(allowed, sway * radii.mean()):
        raise UnfitTrajectoryError(f"the source leaves the plane of its orbit by {wobble:.3g} mm")
    if np.ptp(radii) > _RADIUS_SPREAD * radii.mean():
        raise UnfitTrajectoryError(
            f"the source's path is not a circle (its radius is {radii.min():.4g} to {radii.max():.4g} mm)"
        )
    slope = np.arcsin(min(np.abs(detectors.central_rays @ axis).max(), 1))
    if slope > _STEEPEST_BEAM:
        raise UnfitTrajectoryError(f"the beam is {np.degrees(slope):.0f} degrees out of the orbit's plane")
    return centre, normalise(spokes)


def _parallel_circle(detectors: Detectors, plane: Floats, axis: Floats, sway: float) -> tuple[Floats, Floats]:
    tilt = np.arcsin(min(np.abs(detectors.beams @ axis).max(), 1))
    if tilt > max(_PARALLEL_TILT, sway):
        raise UnfitTrajectoryError(
            f"the beam leaves the plane of its orbit by {np.degrees(tilt):.3g} degrees"
        )
    heights = detectors.middles @ axis
    row_mm = np.linalg.norm(detectors.row_steps, axis=1).mean()
    if not sway and np.ptp(heights) > 2 * max(_WOBBLE_OF_HEIGHT * detectors.rows, 0.5) * row_mm:
        raise UnfitTrajectoryError(f"the detector travels {np.ptp(heights):.3g} mm along the axis")
    # Directions alone do not place the axis. It is the point that keeps its place on the detector.
    inward = normalise(detectors.beams @ plane.T @ plane)
    sideways = np.cross(axis, inward)
    terms = np.column_stack([sideways @ plane.T, np.ones(len(inward))])
    solved = np.linalg.lstsq(terms, dots(sideways, detectors.middles))[0]
    return solved[:2] @ plane + heights.mean() * axis, inward
