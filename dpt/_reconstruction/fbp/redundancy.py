"""How much each measured ray counts, so that every line through the object counts once.

Each ray gets a presence that falls smoothly to zero towards the ends of its arc and the edges of its
detector. Its share is its presence over the sum of those of all the rays along the same line.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dpt._arguments import Floats
from dpt.contracts import GeometryNotice, warn
from dpt.geometry._trajectory import Trajectory, UnfitTrajectoryError
from dpt.geometry._vectors import across, lengths
from dpt.volumes import GridSpec

# A gap between views is a missing arc when it is both this wide and far wider than its neighbours.
_NOTICED_GAP = np.radians(5)
# Up to this width, the views beside a gap stand in for lines that nothing else measured.
WIDEST_BRIDGE = np.radians(20)
_ARC_TAPER = np.radians(30)
# A detector is meant to be offset when its short side is under this share of its long side.
_OFFSET = 1 / 3
# Views whose detectors lie further apart than this share of their width belong to different sweeps.
_SWEEP_GAP = 0.1
_SHORTEST_BLEND_PIXELS = 16
# With less detector beyond the axis, the weights change too fast for the pixels to follow.
_NARROW_OVERLAP_PIXELS = 8
# A ray that is the only one along its line counts in full, however low its presence.
LEAST_PRESENCE = 1e-6


def rise(share: NDArray) -> NDArray:
    """A smooth step from 0 to 1. With its mirror image it adds up to 1."""
    share = np.clip(share, 0, 1)
    return share * share * (3 - 2 * share)


class _Circle:
    """Angles in order round a circle of length `period`, with the arcs that they miss."""

    def __init__(self, angles: Floats, period: float, *, bridges: bool) -> None:
        order = np.argsort(angles % period)
        ordered = angles[order] % period
        # Repeats of one view share its angle evenly, which averages their noise.
        is_new = np.diff(ordered, prepend=ordered[-1] - period) > 1e-6
        self._places = ((np.cumsum(is_new) - 1) % is_new.sum())[np.argsort(order)]
        self._angles = ordered[is_new]
        self.gaps = gaps = np.diff(self._angles, append=self._angles[0] + period)
        self.step = float(np.median(np.sort(gaps)[: max(len(gaps) - 1, 1)]))
        near = np.max([np.roll(gaps, shift) for shift in (-2, -1, 1, 2)], axis=0)
        least = WIDEST_BRIDGE if bridges else _NOTICED_GAP
        self.holes = (gaps > least) & ((gaps > 2.5 * near) | (gaps > max(WIDEST_BRIDGE, 5 * self.step)))
        self.length = period - float(np.sum(gaps[self.holes] - self.step))

    def widths(self) -> Floats:
        """Give each view half of the gap on either side, with a hole counted as one step."""
        gaps = np.where(self.holes, self.step, self.gaps)
        return ((gaps + np.roll(gaps, 1)) / (2 * np.bincount(self._places)))[self._places]

    def presence(self, angles: Floats, slack: float = 0.0) -> Floats:
        """Return 1 inside the arcs, falling to 0 at their ends, which `slack` moves outward."""
        if not self.holes.any():
            return np.ones((1, 1))
        lasts, margin = np.flatnonzero(self.holes), self.step / 2 + slack
        firsts = self._angles[(np.roll(lasts, 1) + 1) % len(self._angles)]
        arcs = (self._angles[lasts] - firsts) % (2 * np.pi) + 2 * margin
        total = np.zeros(angles.shape)
        for first, length in zip(firsts, arcs, strict=True):
            along = (angles - first + margin) % (2 * np.pi)
            inside = np.minimum(along, length - along)
            total += (inside > 0) * (rise(inside / max(_ARC_TAPER, 3 * self.step)) + LEAST_PRESENCE)
        return total


@dataclass(frozen=True)
class _Sweep:
    """Views whose detectors cover the same fan coordinates.

    Attributes:
        tapers: For each edge that other rays reach past, its fan coordinate and its fall's signed width.
    """

    views: NDArray
    circle: _Circle
    tapers: list[tuple[float, float]]

    def presence(self, angles: Floats, fans: Floats, slack: float = 0.0) -> Floats:
        presence = self.circle.presence(angles, slack)
        for edge, width in self.tapers:
            inside = (fans - edge) / width
            presence = presence * (inside > 0) * (rise(inside) + LEAST_PRESENCE)
        return presence


def find_wanted_fan(views: Trajectory, grid: GridSpec | None, reach: float) -> float:
    """Return the fan coordinate, up to `reach`, within which the rays through a grid lie."""
    if grid is None:
        return reach
    radius = lengths(across(grid.corners_mm - views.axis.centre, views.axis.direction)).max()
    return min(reach, radius if views.parallel else np.arcsin(min(radius / views.radii.min(), 1)))


class Redundancy:
    """The weights of a circular scan: the angle that each view stands for, times a share for each ray.

    It raises `UnfitTrajectoryError` if the scan misses lines through the inner half of the field or the grid.

    Attributes:
        widths: The angle that each view stands for.
        reach: The widest fan coordinate that is measured, on either side.
        is_even: Whether all views have the same shares.
    """

    def __init__(self, views: Trajectory, grid: GridSpec | None = None) -> None:
        self._views, self._is_folded, edges = views, False, np.sort(views.fan_edges(), axis=0)
        order, width = np.argsort(edges.mean(axis=0)), np.median(edges[1] - edges[0])
        groups = np.split(order, np.flatnonzero(np.diff(edges.mean(axis=0)[order]) > _SWEEP_GAP * width) + 1)
        groups = groups if min(map(len, groups)) > 2 else [order]
        spans = np.array([(edges[0, group].max(), edges[1, group].min()) for group in groups])
        if not ((spans[:, 0] < 0) & (spans[:, 1] > 0)).any():
            raise UnfitTrajectoryError("the rotation axis does not fall on the detector in every view")
        self.reach, short, pixel = np.abs(spans).max(), np.abs(spans).min(), width / views.columns
        is_offset = short < _OFFSET * self.reach or len(groups) > 1
        wanted = find_wanted_fan(views, grid, self.reach if is_offset else short)
        tapers = [_list_tapers(span, spans, pixel) for span in spans]
        for bridges in (False, True):
            circles = [_Circle(views.angles[group], 2 * np.pi, bridges=bridges) for group in groups]
            self._sweeps = list(map(_Sweep, groups, circles, tapers))
            if (complete := self._find_complete_fan(wanted)) >= wanted:
                break
        self.widths, circle = np.zeros(len(views)), circles[0]
        for sweep in self._sweeps:
            self.widths[sweep.views] = sweep.circle.widths()
        self.is_even = len(groups) == 1 and not circle.holes.any()

        lack = f"the views cover {np.degrees(circle.length):.0f} degrees"
        if circle.holes.sum() > 1:
            lack = f"the orbit has a gap of {np.degrees(circle.gaps.max()):.0f} degrees, so {lack}"
        if views.parallel and not is_offset and not self.is_even:
            # Parallel views that are half a turn apart hold the same lines, so they are counted as repeats.
            folded = _Circle(views.angles, np.pi, bridges=views.arc.length > np.pi - _NOTICED_GAP)
            if folded.holes.any():
                raise UnfitTrajectoryError(f"{lack}, and a parallel beam needs 180")
            self.widths, self.is_even, self._is_folded = folded.widths(), True, True
        elif complete < wanted:
            needs = f"180 plus the fan angle is {np.degrees(np.pi + 2 * wanted):.0f}"
            lack += f", and {'an offset detector needs a full turn' if is_offset else needs}"
            if complete < wanted / 2:
                raise UnfitTrajectoryError(lack)
            warn(GeometryNotice(f"{lack}; the rim of the field of view lacks some rays"))
        if is_offset and short < _NARROW_OVERLAP_PIXELS * pixel:
            text = (
                f"the detector reaches only {short / pixel:.1f} pixels past the rotation axis, so FDK "
                "may be off by several percent or more near the axis; the iterative methods are not"
            )
            warn(GeometryNotice(text))

    def _add_presences(self, angles: Floats, fans: Floats, slack: float = 0.0) -> Floats:
        """Return the sum over all rays along the same lines. `slack` is in steps."""
        opposite = angles + np.pi + (0 if self._views.parallel else 2 * fans)
        rays = [(sweep, *ray) for sweep in self._sweeps for ray in ((angles, fans), (opposite, -fans))]
        return np.asarray(sum(sweep.presence(a, f, slack * sweep.circle.step) for sweep, a, f in rays))

    def _find_complete_fan(self, wanted: float) -> float:
        """Return the fan coordinate, up to `wanted`, within which every line is measured."""
        fans = np.linspace(0, wanted, 33)
        total = self._add_presences(np.radians(np.arange(0.0, 360))[:, None], 0.999 * fans, slack=0.5)
        is_missed = np.broadcast_to((total == 0).any(axis=0), fans.shape)
        return float(fans[max(int(is_missed.argmax()) - 1, 0)]) if is_missed.any() else wanted

    # region book:redundancy
    def shares(self, fans: Floats) -> Floats:
        """Return the shares of the rays at fan coordinates (F,), which broadcast to (V, F)."""
        if self._is_folded:
            return np.ones((1, 1))
        shares = []
        for sweep in self._sweeps:
            angles = self._views.angles[sweep.views, None]
            shares.append(
                sweep.presence(angles, fans) / np.maximum(self._add_presences(angles, fans), 1e-300)
            )
        # endregion book:redundancy
        if self.is_even:
            return shares[0]
        table = np.zeros((len(self._views), len(fans)))
        for sweep, own in zip(self._sweeps, shares, strict=True):
            table[sweep.views] = own
        return table


def _list_tapers(span: Floats, spans: Floats, pixel: float) -> list[tuple[float, float]]:
    """Return how a detector's edges fall off where others, or their mirror images, reach past them."""
    others, tapers = np.concatenate([spans, -spans[:, ::-1]]), []
    for edge, sign in zip(span, (1, -1), strict=True):
        past, overlaps = (edge - others[:, ::sign]).T * [[sign], [-sign]]
        if (reaching := (past > 2 * pixel) & (overlaps > 0)).any():
            blend = max(2 * past[reaching].max(), _SHORTEST_BLEND_PIXELS * pixel)
            tapers.append((edge, sign * min(overlaps[reaching].max(), blend)))
    return tapers
