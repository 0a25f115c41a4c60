"""The weights of scans whose source travels along the axis: helices, and circles that are stacked.

The rays that cross a voxel in one direction about the axis come from sources at several heights. Each hands
over to the next halfway between the two, over as wide a ramp as both detectors see, so their weights add up
to 1 by construction. On a helix that is the Tam-Danielsson window, smoothed in the object and not on the
detector. It is applied to each voxel as it is back-projected, after the filter.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dpt._arguments import Floats
from dpt._reconstruction.fbp.redundancy import WIDEST_BRIDGE, find_wanted_fan
from dpt._reference.backprojection import Window
from dpt.contracts import GeometryNotice, warn
from dpt.geometry._trajectory import Trajectory, UnfitTrajectoryError
from dpt.geometry._vectors import across, lengths
from dpt.volumes import GridSpec

# The cone's error grows with the elevations that have weight. These keep it under 1%, at a cost in noise: the
# widest ramp, in distances of the source, and the steepest elevation of a helix's window's middle.
_WIDEST_RAMP, _STEEPEST_MIDDLE = 0.12, np.radians(2)
_END_TAPER = np.radians(30)
_NODES = 257
# A helix whose detector's short side is under this share of the field is taken for an offset scan.
_OFFSET = 0.75
# A pitch is refused if it leaves lines unmeasured within this share of the fan.
_INNER_FAN = 0.8


class Travel(ABC):
    """The part that helices and stacks share. Lengths are in mm.

    An elevation is a ray's rise along the axis per mm across it, or a parallel ray's height over the
    detector's middle.

    Attributes:
        differentiates: Whether the weights need the Hilbert transform of a derivative in place of the ramp.
    """

    differentiates = False
    # The widest fan coordinate of the voxels that are wanted.
    _wanted: float

    def __init__(self, views: Trajectory, measured: Trajectory) -> None:
        """`views` are flat, and `measured` holds the detector whose rows bound the window."""
        self.views, self._radius = views, 1.0 if views.parallel else float(np.median(views.radii))
        one = measured[[len(measured) // 2]]
        rows, columns = np.array([-0.5, one.rows - 0.5]), np.linspace(0, one.columns - 1, 33)
        edges = one.points(rows[:, None, None], columns[:, None])
        fans = one.fan_coordinates(edges)[..., 0].mean(axis=0)
        lifts = (edges - one.axis.centre) @ one.axis.direction - one.heights
        elevations = (lifts / _measure_distances(one, edges))[..., 0]
        self._edges = np.sort(fans), np.sort(elevations, axis=0)[:, np.argsort(fans)]
        # The beam's lowest and highest point on the axis, over the source.
        self._beam = self._radius * self._bound(0.0)
        self._height, self._middle = float(np.ptp(self._beam)), self._beam.mean()

    def _bound(self, fans: Floats | float) -> Floats:
        """Return the lowest and the highest elevation that is measured."""
        return np.array([np.interp(fans, self._edges[0], edge) for edge in self._edges[1]])

    def _measure_room(self, wanted: float) -> tuple[Floats, Floats, Floats]:
        """Return 33 fans up to `wanted`, and where their rays enter and leave that field, (2, 33).

        There, it gives the distance from the source, and how far the beam reaches on both sides of the
        window's middle.
        """
        fans, distances = np.linspace(-wanted, wanted, 33), np.ones((2, 1))
        if not self.views.parallel:
            half_chords = np.sqrt(np.abs(np.sin(wanted) ** 2 - np.sin(fans) ** 2))
            distances = self._radius * (np.cos(fans) + np.outer([-1, 1], half_chords))
        low, high = self._bound(fans)[:, None] * distances - self._middle
        return fans, distances, np.minimum(high, -low)

    @abstractmethod
    def _measure_ramp(self, fan: float) -> float:
        """Return the widest ramp that serves the voxels within a fan."""

    @abstractmethod
    def _list_heights(self, fans: Floats) -> tuple[Floats, Floats]:
        """Return the sources' heights (V, 1), and those of the rays below and above `fans`, (2, V, nodes)."""

    def make_window(self, grid: GridSpec, first_column: int, last_column: int) -> Window:
        """Return the weights for images that span those columns of the views."""
        views, row_mm = self.views, self.views.pixel_mm[1]
        one = views[[len(views) // 2]]
        points = one.points(one.rows / 2, np.linspace(first_column, last_column, _NODES)[:, None])
        fans = one.fan_coordinates(points).T
        own, rivals = self._list_heights(fans)
        bounds = np.zeros((2, 2, len(views), _NODES), np.float32)
        if self.differentiates:
            # Opposite rays hand over on the chord between their sources.
            chords = 2 * self._radius * np.cos(fans) / _measure_distances(one, points).T
            bounds[:, 0], bounds[:, 1] = (rivals - own) / chords, own
        else:
            bounds[:, 1] = (own + rivals) / 2
        bounds[:, 1] += self._middle
        # The ramp depends on the voxel alone, so that the rays which share it agree.
        on_axis, at_rim = self._measure_ramp(0), self._measure_ramp(self._wanted)
        rim = self._wanted if views.parallel else self._radius * np.sin(self._wanted)
        return Window(
            (views.axis.frame @ grid.affine)[:3] / row_mm,
            np.moveaxis(bounds.reshape(4, -1, _NODES), 0, -1) / np.float32(row_mm),
            ((at_rim - on_axis) / max(rim, 1e-9), on_axis / row_mm),
            (1.0, 0.0) if self.differentiates else (0.0, 1.0),
        )


def _measure_distances(views: Trajectory, points: Floats) -> Floats:
    """Return the lengths across the axis of the rays to points (..., V, 3); 1 in a parallel beam."""
    return np.ones(1) if views.parallel else lengths(across(points - views.beams, views.axis.direction))


class Stacks(Travel):
    """Circles at several heights, whose field reaches the fan coordinate `wanted`."""

    def __init__(self, views: Trajectory, circles: Sequence[NDArray], wanted: float) -> None:
        super().__init__(views, views)
        levels, self._own = np.array([views.heights[c].mean() for c in circles]), np.zeros(len(views), int)
        for index, circle in enumerate(circles, 1):
            self._own[circle] = index
        step, height = np.diff(levels).max(), self._height
        if step > height:
            text = f"the scans are {step:.4g} mm apart and each is {height:.4g} mm high"
            warn(GeometryNotice(f"{text}, so nothing between them is measured"))
        self._levels = np.r_[levels[0] - 9 * height, levels, levels[-1] + 9 * height]
        self._wanted, self._step = wanted, step

    def _measure_ramp(self, fan: float) -> float:
        return 2 * self._measure_room(fan)[2].min() - self._step

    def _list_heights(self, fans: Floats) -> tuple[Floats, Floats]:
        return self._levels[self._own, None], self._levels[[self._own - 1, self._own + 1], None]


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
        step, descent = np.median(turns), (np.maximum.accumulate(climbs) - climbs).max()
        if (turns * step < 0).any() or not step or descent > self._height / 3:
            raise UnfitTrajectoryError("the views travel along the axis and are not in the order of a helix")
        if (gap := np.abs(turns).max()) > max(WIDEST_BRIDGE, 5 * abs(step)):
            raise UnfitTrajectoryError(f"the helix has a gap of {np.degrees(gap):.0f} degrees")
        tilt, most = np.arcsin(np.abs(views.central_rays @ views.axis.direction).min()), _STEEPEST_MIDDLE
        if not views.parallel:
            self._middle = np.clip(self._middle, -most * self._radius, most * self._radius)
        short, long = np.sort(np.abs(np.median(views.fan_edges(), axis=1)))
        self.is_offset = short < _OFFSET * find_wanted_fan(views, grid, long)
        self.differentiates = not (self.is_offset or views.parallel)
        self.reach = long if self.is_offset else short
        wanted, self._arc = find_wanted_fan(views, grid, self.reach), np.pi * (1 + self.is_offset)
        if (length := np.ptp(self.angles)) < (least := self._arc + 2 * wanted * self.differentiates):
            raise UnfitTrajectoryError(
                f"the helix covers {np.degrees(length):.0f} degrees, and needs {np.degrees(least):.0f}"
            )
        self._wanted, self._step, self._taper = wanted, abs(step), np.clip(length - least, 1e-3, _END_TAPER)

        # The path is counted in the sense in which it rises.
        self._sense = np.sign(step * (heights[-1] - heights[0]))
        order = np.argsort(self._sense * self.angles)
        self._path = angles, highest = self._sense * self.angles[order], np.maximum.accumulate(heights[order])
        rises = np.interp(angles + self._arc, *self._path) - highest
        self._rise = rises.max() / self._arc
        self._check_pitch(tilt if tilt > most else 0)

    def _measure_handover(self, wanted: float) -> tuple[Floats, Floats]:
        """Return the room of `_measure_room`, and the angle over which the source rises to the ramp's end.

        A ramp takes at least one view.
        """
        fans, distances, room = self._measure_room(wanted)
        shares = distances / (self._radius * np.cos(fans)) if self.differentiates else 1
        return room, (shares * (self._arc + 2 * np.abs(fans) * self.differentiates) + self._step) / 2

    def _measure_ramp(self, fan: float) -> float:
        room, turns = self._measure_handover(fan)
        widest = math.inf if self.views.parallel else _WIDEST_RAMP * self._radius
        return np.clip(2 * (room - self._rise * turns).min(), 0, widest) + self._rise * self._step

    def _check_pitch(self, tilt: float) -> None:
        handovers = (self._measure_handover(share * self._wanted) for share in (_INNER_FAN, 1))
        inner, steepest = (np.min(room / turns) for room, turns in handovers)
        cause = f"the helix's beam is tilted by {np.degrees(tilt):.1f} degrees, so " if tilt else ""
        if tilt and (self.views.parallel or steepest <= 0):
            raise UnfitTrajectoryError(f"{cause}it misses frequencies, and the values would be too low")
        if self._rise <= steepest:
            return
        pitch, most = 2 * np.pi / self._height * np.array([self._rise, steepest])
        text = (
            f"the pitch is {pitch:.2f}, and {cause}the largest that works is "
            f"{math.floor(100 * most) / 100:.2f} (a rise of {0.9995 * most * self._height:.4g} mm a turn)"
        )
        if self._rise > inner:
            raise UnfitTrajectoryError(text)
        warn(GeometryNotice(f"{text}; the rim of the field of view lacks some rays"))

    def bound_ends(self) -> Floats:
        """Return the bounds, as in `FieldOfView`, past which a voxel is seen over too short an arc."""
        heights, climb = self._path[1], self._rise * (self._arc + self._taper)
        widening = 2 * self._rise * self.differentiates
        slopes = np.hypot(widening, self._beam) / self._radius * (not self.views.parallel)
        bottom, top = self._beam + np.array([heights[0] + climb, heights[-1] - climb])
        return np.array([(slopes[0], -1, -bottom), (slopes[1], 1, top)])

    def _list_heights(self, fans: Floats) -> tuple[Floats, Floats]:
        def find_heights(angles: Floats) -> Floats:
            # Towards its ends the path is taken to leave the object, so the rays there hand over all weight.
            past = angles - np.clip(angles, *self._path[0][[0, -1]] + (self._taper, -self._taper))
            return np.interp(angles, *self._path) + 3 * self._height * past * np.abs(past) / self._taper**2

        own = self._sense * self.angles[:, None]
        opposite = own + 2 * self._sense * fans if self.differentiates else own
        return find_heights(own), find_heights(np.array([opposite - self._arc, opposite + self._arc]))
