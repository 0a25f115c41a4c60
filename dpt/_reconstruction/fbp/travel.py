"""The weights of scans whose source travels along the axis: helices, and circles that are stacked.

Which views see a voxel then depends on its height. So a ray's weight is a window on its row, over the sum of
that window for all the rays that cross the same voxel in the same direction about the axis. It is applied to
each voxel as it is back-projected, after the filter.
"""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dpt._arguments import Floats
from dpt._reconstruction.fbp.backprojector import TableLayout
from dpt._reconstruction.fbp.redundancy import LEAST_PRESENCE, WIDEST_BRIDGE, find_wanted_fan, rise
from dpt.contracts import GeometryNotice
from dpt.geometry._trajectory import Trajectory, UnfitTrajectoryError
from dpt.geometry._vectors import across, lengths
from dpt.volumes import GridSpec

# The window falls over this share of the rows at each end.
_ROW_TAPER = 0.35
# Past this half angle the cone's error nears 1%, and the window narrows, at a cost in noise.
WIDE_CONE = np.radians(7)
_END_TAPER = np.radians(20)
_DEPTH_NODES, _COLUMN_NODES = 13, 9
# A helix whose detector's short side is under this share of the field is taken for an offset scan.
_OFFSET = 0.75
# A pitch is refused if it leaves lines unmeasured within this share of the fan.
_INNER_FAN = 0.8


class Travel(ABC):
    """The part that helices and stacks share.

    An elevation is a ray's rise along the axis per mm across it, or a parallel ray's height over the
    detector's middle.

    Attributes:
        differentiates: Whether the weights need the Hilbert transform of a derivative in place of the ramp.
    """

    differentiates = False

    def __init__(self, views: Trajectory, measured: Trajectory) -> None:
        """`views` are flat, and `measured` holds the detector whose rows bound the window."""
        self.views, self._radius = views, 1.0 if views.parallel else float(np.median(views.radii))
        one = measured[[len(measured) // 2]]
        edges = one.points(
            np.array([-0.5, one.rows - 0.5])[:, None, None], np.linspace(0, one.columns - 1, 33)[:, None]
        )
        fans, elevations = (
            one.fan_coordinates(edges)[..., 0].mean(axis=0),
            np.divide(*_split_rays(one, edges))[..., 0],
        )
        self._edges = np.sort(fans), np.sort(elevations, axis=0)[:, np.argsort(fans)]
        self._height = self._radius * np.ptp(self._bound(0.0))
        cone = 0.0 if views.parallel else np.arctan(np.ptp(self._bound(0.0)) / 2)
        self._taper, self._power = (0.5, min(cone / WIDE_CONE, 3)) if cone > WIDE_CONE else (_ROW_TAPER, 1)
        # Views that are further apart than the beam is high, at the far side of the field, share no voxel.
        self._span = self._height * (1 if views.parallel else 1 + np.sin(np.abs(fans).max()))

    def _bound(self, fans: Floats | float) -> tuple[Floats, Floats]:
        """Return the lowest and the highest elevation that is measured."""
        nodes, (low, high) = self._edges
        return np.asarray(np.interp(fans, nodes, low)), np.asarray(np.interp(fans, nodes, high))

    @abstractmethod
    def _list_rivals(self, chosen: range, fans: Floats) -> tuple[Floats, Floats, NDArray]:
        """Return the views that measure the same directions as the rays `fans`, (views, columns).

        The first is the ray's own. They are given by their heights over it and by their presence, which
        broadcast to (views, columns, rivals), and by which of them run the opposite way.
        """

    def lay_out(self, reach: float) -> TableLayout:
        """Return the nodes of the tables for a field whose widest fan coordinate is `reach`."""
        views = self.views
        if views.parallel:
            return TableLayout(1, 2, 1.0, 1.0)
        middle = np.median(views.image_of(views.axis.centre)[2])
        return TableLayout(_DEPTH_NODES, _COLUMN_NODES, *(middle * (1 + np.sin(reach) * np.array([-1, 1]))))

    def tabulate(self, layout: TableLayout, chosen: range, columns: tuple[int, int], rows: range) -> NDArray:
        """Return the weights (views, depths, columns, rows), from the first of `columns` to the last."""
        views = self.views[chosen.start : chosen.stop]
        points = views.points(np.arange(2)[:, None, None], np.linspace(*columns, layout.columns)[:, None])
        fans = views.fan_coordinates(points)[0].T
        heights, presences, are_opposite = self._list_rivals(chosen, fans)
        # Both parts of a ray change evenly from row to row.
        parts = [part.T for top, below in _split_rays(views, points) for part in (top, below - top)]
        rays = np.stack([fans, *parts], axis=-1)
        rivals = np.broadcast_arrays(heights, presences, fans[..., None])[:2]
        # Away from the ends of an even helix, and within a stack, all views have the same table.
        cases, kinds = np.unique(
            np.concatenate([rays, *rivals], -1).round(7) + 0, axis=0, return_inverse=True
        )
        cases = np.moveaxis(cases, -1, 0)[:, :, None, :, None].astype(np.float32)
        fans, (heights, presences) = cases[0], np.split(cases[5:], 2)
        lifts, distances = cases[[1, 3]] + cases[[2, 4]] * np.array(rows, np.float32)

        depths = np.linspace(layout.nearest, layout.farthest, layout.depths, dtype=np.float32)[:, None, None]
        elevations, near = lifts / distances, depths * distances
        far = near if views.parallel else np.maximum(2 * self._radius * np.cos(fans) - near, 1e-3 * near)
        own = presences[0] * (np.maximum(self._window(elevations, fans), LEAST_PRESENCE))
        total, lift = own + np.zeros_like(near), elevations * near
        for height, presence, is_opposite in zip(heights[1:], presences[1:], are_opposite[1:], strict=True):
            if presence.any():
                distance, fan = (far, -fans) if is_opposite else (near, fans)
                total += presence * self._window((lift - height) / distance, fan)
        is_inside = (np.array(rows) >= -1) & (np.array(rows) <= views.rows)
        return (own / total * is_inside * (depths if self.differentiates else np.float32(1)))[kinds]

    def _window(self, elevations: NDArray, fans: NDArray) -> NDArray:
        low, high = np.asarray(self._bound(fans), np.float32)
        window = rise(np.minimum(elevations - low, high - elevations) / (self._taper * (high - low)))
        return window ** np.float32(self._power) + LEAST_PRESENCE * (window > 0)


def _split_rays(views: Trajectory, points: Floats) -> tuple[Floats, Floats]:
    """Return the lengths along the axis and across it of the rays to points (..., V, 3)."""
    lifts = (points - views.axis.centre) @ views.axis.direction - views.heights
    distances = (
        np.ones_like(lifts) if views.parallel else lengths(across(points - views.beams, views.axis.direction))
    )
    return lifts, distances


class Stacks(Travel):
    """Circles at several heights. A voxel is shared among the views of the same angle."""

    def __init__(self, views: Trajectory, circles: Sequence[NDArray]) -> None:
        super().__init__(views, views)
        self._levels, self._own = (
            np.array([views.heights[circle].mean() for circle in circles]),
            np.zeros(len(views), int),
        )
        for index, circle in enumerate(circles):
            self._own[circle] = index
        step, height = np.diff(self._levels).max(), self._height
        if step > height:
            text = (
                f"the scans are {step:.4g} mm apart and each is {height:.4g} mm high, so nothing between them"
            )
            warnings.warn(GeometryNotice(f"{text} is measured"), stacklevel=2)

    def _list_rivals(self, chosen: range, fans: Floats) -> tuple[Floats, Floats, NDArray]:
        own, count = self._own[chosen.start : chosen.stop, None, None], len(self._levels)
        heights = self._levels[(own + np.arange(count)) % count] - self._levels[own]
        return (
            heights,
            (np.abs(heights) < self._span) * 1.0,
            np.zeros(count, bool),
        )


class Helix(Travel):
    """A source that rises as it turns, not always evenly. Too steep a pitch raises `UnfitTrajectoryError`.

    Opposite rays share a voxel. An offset detector's overlap is weighted before the filter instead.

    Attributes:
        angles: The views', which run on from turn to turn.
        reach: The widest fan coordinate of the field of view.
    """

    def __init__(self, views: Trajectory, measured: Trajectory, grid: GridSpec) -> None:
        super().__init__(views, measured)
        self.angles, heights = np.unwrap(views.angles), views.heights
        turns, climbs = np.diff(self.angles), heights * np.sign(heights[-1] - heights[0])
        height, highest = self._height, np.maximum.accumulate(climbs)
        if (
            (turns * np.median(turns) < 0).any()
            or not np.median(turns)
            or (highest - climbs).max() > _ROW_TAPER * height
        ):
            raise UnfitTrajectoryError("the views travel along the axis and are not in the order of a helix")
        if (gap := np.abs(turns).max()) > max(WIDEST_BRIDGE, 5 * abs(np.median(turns))):
            raise UnfitTrajectoryError(f"the helix has a gap of {np.degrees(gap):.0f} degrees")
        furthest = np.minimum(np.searchsorted(highest, highest + self._span), len(views) - 1)
        self._turns = math.ceil(np.abs(self.angles[furthest] - self.angles).max() / (2 * np.pi))
        short, long = np.sort(np.abs(np.median(views.fan_edges(), axis=1)))
        self.is_offset = short < _OFFSET * find_wanted_fan(views, grid, long)
        self.differentiates = not (self.is_offset or views.parallel)
        self.reach = long if self.is_offset else short
        wanted, self._arc = find_wanted_fan(views, grid, self.reach), np.pi * (1 + self.is_offset)
        if (length := np.ptp(self.angles)) < (least := self._arc + 2 * wanted * self.differentiates):
            raise UnfitTrajectoryError(
                f"the helix covers {np.degrees(length):.0f} degrees, and needs {np.degrees(least):.0f}"
            )

        order = np.argsort(self.angles)
        self._path = self.angles[order], heights[order]
        starts = self._path[0][self._path[0] <= self._path[0][-1] - self._arc]
        self._rise = (
            np.abs(np.interp(starts + self._arc, *self._path) - heights[order][: len(starts)]).max()
            / self._arc
        )
        if self._rise > (steepest := self._find_steepest(wanted)):
            rise_mm, most_mm = 2 * np.pi * self._rise, 2 * np.pi * steepest
            text = (
                f"the pitch is {rise_mm / height:.2f}, and the largest that works is "
                f"{math.floor(100 * most_mm / height) / 100:.2f} (a rise of {0.9995 * most_mm:.4g} mm a turn)"
            )
            if self._rise > self._find_steepest(_INNER_FAN * wanted):
                raise UnfitTrajectoryError(text)
            warnings.warn(
                GeometryNotice(f"{text}; the rim of the field of view lacks some rays"), stacklevel=2
            )

    def _find_steepest(self, wanted: float) -> float:
        """Return the most rise per radian at which every voxel within a fan is seen from every direction."""
        fans = np.linspace(-wanted, wanted, 33)
        # The outermost half row at each end has next to no weight.
        low, high = np.array(self._bound(fans)) * (1 - 1 / self.views.rows)
        if self.views.parallel:
            return float((high - low).min() / self._arc)
        middles, half_chords = self._radius * np.array(
            [np.cos(fans), np.sqrt(np.abs(np.sin(wanted) ** 2 - np.sin(fans) ** 2))]
        )
        if self.is_offset:
            return float(((high - low) * (middles - half_chords)).min() / self._arc)
        # A voxel must come into the opposite view before it leaves this one.
        return float(
            (((high - low) * middles - np.abs(high + low) * half_chords) / (np.pi + 2 * np.abs(fans))).min()
        )

    def bound_ends(self) -> Floats:
        """Return the bounds, as in `FieldOfView`, past which a voxel is seen over too short an arc."""
        (low, high), heights, climb = self._bound(0.0), self._path[1], self._rise * self._arc
        widening = 2 * self._rise / self._radius * self.differentiates
        slopes = np.hypot(widening, (low, high)) * (not self.views.parallel)
        bottom, top = heights.min() + climb + low * self._radius, heights.max() - climb + high * self._radius
        return np.array([(slopes[0], -1, -bottom), (slopes[1], 1, top)])

    def _list_rivals(self, chosen: range, fans: Floats) -> tuple[Floats, Floats, NDArray]:
        half_turns = np.arange(-2 * self._turns, 2 * self._turns + 1, 1 + self.is_offset)
        half_turns = half_turns[np.argsort(np.abs(half_turns), kind="stable")]
        are_opposite, own = half_turns % 2 == 1, self.angles[chosen.start : chosen.stop, None, None]
        angles = own + np.pi * half_turns + 2 * fans[..., None] * are_opposite * (not self.views.parallel)
        heights = np.interp(angles, *self._path) - np.interp(own, *self._path)
        inside = np.minimum(angles - self._path[0][0], self._path[0][-1] - angles)
        is_near = (inside >= 0) & (np.abs(heights) < self._span)
        return heights * is_near, (rise(inside / _END_TAPER) + LEAST_PRESENCE) * is_near, are_opposite
