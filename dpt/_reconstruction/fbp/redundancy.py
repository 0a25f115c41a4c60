"""How much each measured ray counts, so that every line through the object counts once."""

import warnings
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dpt._arguments import Floats
from dpt.geometry._trajectory import Trajectory, UnfitTrajectoryError
from dpt.volumes import GridSpec

# A gap between views is a missing arc when it is both this wide and far wider than the others.
_NOTICED_GAP = np.radians(5)
_WIDEST_BRIDGE = np.radians(20)
# A detector is offset when its short side is under this share of its long side.
_OFFSET = 1 / 3
_SHORTEST_BLEND_PIXELS = 16
# With less detector beyond the axis, the weights change too fast for the pixels to follow.
_NARROW_OVERLAP_PIXELS = 8


def _rise(share: NDArray) -> NDArray:
    return np.sin(np.pi / 2 * np.clip(share, 0, 1)) ** 2


@dataclass(frozen=True)
class Redundancy:
    """The weights of a scan: the angle that each view stands for, times a share for each ray.

    Attributes:
        kind: "full", "offset" (a full turn, with more detector on one side), "short" (Parker's
            weights), or "folded" (parallel views, counted modulo half a turn).
        widths: The angle that each view stands for.
        travelled: For a short scan, each view's angle from the start of the arc.
        arc: For a short scan, its whole angle.
        short_side: The fan coordinate of the detector's edge that is nearer the axis.
        long_side: That of the other edge.
        blend: For an offset scan, the fan width over which a weight changes.
    """

    kind: str
    widths: Floats
    short_side: float
    long_side: float
    travelled: Floats | None = None
    arc: float = 0.0
    blend: float = 0.0

    # region book:redundancy
    def shares(self, view: int | NDArray, fan: NDArray) -> NDArray | float:
        """Return the share of rays at fan coordinates `fan`. Rays along one line add up to 1."""
        if self.travelled is not None:
            before, spare = self.travelled[view], (self.arc - np.pi) / 2
            opening = _rise(before / np.maximum(2 * (spare - fan), 1e-6))
            return opening * _rise((self.arc - before) / np.maximum(2 * (spare + fan), 1e-6))
        if self.kind == "offset":
            # Half a step inside each end of the overlap. When it is narrow, the two become one.
            along = fan if self.long_side > 0 else -fan
            overlap = abs(self.short_side)
            return (_rise((along + overlap) / self.blend) + _rise((along - overlap) / self.blend + 1)) / 2
        return 1.0 if self.kind == "folded" else 0.5

    # endregion book:redundancy


class _Circle:
    """Angles in order round a circle of length `period`, starting after the widest gap."""

    def __init__(self, angles: Floats, period: float) -> None:
        order = np.argsort(angles % period, kind="stable")
        ordered = angles[order] % period
        gaps = np.diff(ordered, append=ordered[0] + period)
        start = int(np.argmax(gaps)) + 1
        self._order, self.gaps = np.roll(order, -start), np.roll(gaps, -start)
        self.widest = float(self.gaps[-1])
        inner = self.gaps[:-1][self.gaps[:-1] > 1e-6]
        self.step = float(np.median(inner)) if inner.size else 0.0
        self.is_open = self.widest > max(_NOTICED_GAP, 2.5 * self.gaps[:-1].max())

    def refuse_holes(self, gaps: Floats) -> None:
        if gaps.max() > max(_WIDEST_BRIDGE, 5 * self.step):
            raise UnfitTrajectoryError(f"the orbit has a gap of {np.degrees(gaps.max()):.0f} degrees")

    def _by_view(self, ordered: Floats) -> Floats:
        return ordered[np.argsort(self._order)]

    def widths(self, widest: float) -> Floats:
        """Give each view half of the gap on either side, with the widest gap counted as `widest`."""
        gaps = np.append(self.gaps[:-1], widest)
        # Repeats of one view share its angle evenly, which averages their noise.
        place = np.cumsum(np.append(0, gaps[:-1] > 1e-6))
        shared = np.bincount(place, (gaps + np.roll(gaps, 1)) / 2) / np.bincount(place)
        return self._by_view(shared[place])

    def travelled(self) -> Floats:
        return self._by_view(np.cumsum(np.append(self.step / 2, self.gaps[:-1])))


def classify_scan(orbit: Trajectory, grid: GridSpec | None = None) -> Redundancy:
    """Classify a scan by its arc and its detector, or raise `UnfitTrajectoryError`."""
    low, high = orbit.fan_edges().min(axis=0).max(), orbit.fan_edges().max(axis=0).min()
    if not low < 0 < high:
        raise UnfitTrajectoryError("the rotation axis does not fall on the detector in every view")
    short, long = sorted((low, high), key=abs)
    offset = abs(short) < _OFFSET * abs(long)
    circle = _Circle(orbit.angles, 2 * np.pi)
    if not circle.is_open or (offset and circle.widest <= _WIDEST_BRIDGE):
        circle.refuse_holes(circle.gaps)
        pixel, excess = (high - low) / orbit.columns, abs(long) - abs(short)
        if offset and abs(short) < _NARROW_OVERLAP_PIXELS * pixel:
            warnings.warn(
                f"the detector reaches only {abs(short) / pixel:.1f} pixels past the rotation axis, so FDK "
                "may be off by several percent or more near the axis; the iterative methods are not",
                stacklevel=2,
            )
        blend = min(2 * abs(short), max(2 * excess, _SHORTEST_BLEND_PIXELS * pixel))
        kind = "offset" if excess > 2 * pixel else "full"
        return Redundancy(kind, circle.widths(circle.widest), short, long, blend=blend)

    arc = 2 * np.pi - circle.widest + circle.step
    covered = f"the views cover {np.degrees(arc):.0f} degrees"
    if offset:
        raise UnfitTrajectoryError(f"{covered}, and an offset detector needs a full turn")
    if orbit.parallel:
        folded = _Circle(orbit.angles, np.pi)
        if folded.is_open:
            raise UnfitTrajectoryError(f"{covered}, and a parallel beam needs 180")
        folded.refuse_holes(folded.gaps)
        return Redundancy("folded", folded.widths(folded.widest), short, long)

    circle.refuse_holes(circle.gaps[:-1])
    fan = 2 * min(abs(short), _half_fan_of(grid, orbit))
    needs = f"{covered}, and 180 plus the fan angle is {np.degrees(np.pi + fan):.0f}"
    if arc < np.pi + fan / 2:
        raise UnfitTrajectoryError(needs)
    if arc < np.pi + fan - circle.step:
        warnings.warn(f"{needs}; the rim of the field of view lacks some rays", stacklevel=2)
    return Redundancy("short", circle.widths(circle.step), short, long, circle.travelled(), arc)


def _half_fan_of(grid: GridSpec | None, orbit: Trajectory) -> float:
    if grid is None:
        return np.inf
    reach = np.linalg.norm(np.cross(grid.corners_mm - orbit.axis.centre, orbit.axis.direction), axis=1).max()
    radius = np.linalg.norm(orbit.beams - orbit.axis.centre, axis=1).min()
    return float(np.arcsin(min(reach / radius, 1)))
