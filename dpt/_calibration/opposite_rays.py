"""Comparing rays with those that run the opposite way, which needs no volume and no starting guess."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter1d, map_coordinates

from dpt._arguments import Floats
from dpt._calibration.cameras import Arc, Cameras
from dpt._calibration.reduction import Level, Reader, spread

_COMPARED_VIEWS = 48
_POLISHED_VIEWS = 720
_BANDS = 8
_LEAST_OVERLAP = 0.04
# This share of the whole scan's variation is counted against any overlap, so that a sliver of air cannot win.
_HANDICAP = 0.01


@dataclass(frozen=True)
class Match:
    """The best place for the axis.

    Attributes:
        shift: In the scan's columns, from where the cameras have it.
        agreement: 1 if opposite rays are equal there, and 0 if they are unrelated.
        mismatch: The mean square difference, without the part that is the same in all views.
    """

    shift: float
    agreement: float
    mismatch: float


class _Fans:
    """Rays at even steps of fan angle (or of a parallel beam's offset) and at some heights, in all views."""

    def __init__(self, cameras: Cameras, heights: Floats) -> None:
        self.cameras, self._heights = cameras, heights
        detectors, columns = cameras.detectors, cameras.shape[1]
        row = detectors.image_of(np.zeros(3))[0]
        edges = np.array([detectors.points(row, column) for column in (0, columns - 1)])
        rays = edges if cameras.parallel else edges - detectors.beams
        reach = (rays * cameras.sideways).sum(-1)
        if not cameras.parallel:
            reach = np.arctan2(reach, (rays * cameras.inward).sum(-1))
        first, last = np.median(reach, axis=1)
        self.fans = np.linspace(first, last, columns)
        self._matrices, self._inward, self._sideways = detectors.matrices(), cameras.inward, cameras.sideways

    def locate(self, view: int, fans: Floats, heights: Floats) -> Floats:
        """Return the rows and the columns of rays, (2, heights, fans)."""
        points = fans[:, None] * self._sideways[view]
        if not self.cameras.parallel:
            source = self.cameras.vectors[view, 0]
            rays = np.cos(fans)[:, None] * self._inward[view] + np.sin(fans)[:, None] * self._sideways[view]
            points = source + np.linalg.norm(source) * rays
        points = points + heights[:, None, None] * (0, 0, 1)
        scaled = np.moveaxis(points @ self._matrices[view, :, :3].T + self._matrices[view, :, 3], -1, 0)
        return scaled[1::-1] / scaled[2]

    def find_rows(self) -> slice:
        """Return the detector's rows that the rays meet."""
        rows = [self.locate(view, self.fans[[0, -1]], self._heights)[0] for view in range(len(self.cameras))]
        first = int(np.clip(np.min(rows) - 1, 0, self.cameras.shape[0] - 1))
        return slice(first, int(np.clip(np.max(rows) + 3, first + 1, self.cameras.shape[0])))

    def sample(self, images: Iterable[NDArray], first_row: int, bands: int) -> Floats:
        """Return band-passed means over groups of heights, (V, fans, bands)."""
        lines, corner = [], np.array([first_row, 0])[:, None, None]
        for view, image in enumerate(images):
            places = self.locate(view, self.fans, self._heights) - corner
            values = map_coordinates(image.astype(np.float32), places, order=1, mode="nearest")
            lines.append([band.mean(axis=0) for band in np.array_split(values, min(bands, len(values)))])
        widths = 1.5, max(len(self.fans) / 24, 4)
        # The lines keep their slope past the ends, where a cut-off object would otherwise look like an edge.
        reach = int(3 * widths[1])
        padded = np.pad(lines, ((0, 0), (0, 0), (reach, reach)), "reflect", reflect_type="odd")
        sharp, smooth = (gaussian_filter1d(padded, width, mode="nearest") for width in widths)
        return (sharp - smooth)[..., reach:-reach].swapaxes(1, 2)


class _Sinogram:
    """Lines in order of angle, compared about a centre that is counted in half steps of the fan."""

    def __init__(self, fans: _Fans, lines: Floats) -> None:
        self._fans, self._arc = fans, Arc.of(fans.cameras)
        self._lines, self._angles = lines[self._arc.order], self._arc.angles
        if self._arc.is_full:
            self._lines = np.concatenate([self._lines, self._lines[:1]])
            self._angles = np.append(self._angles, 2 * np.pi)
        self._energy = float(np.mean(lines**2))
        # In an arc, only the views near the ends have rays that were measured again.
        reach = 2 * np.ptp(fans.fans) * (not fans.cameras.parallel) + 1.5 * self._arc.step
        paired = np.flatnonzero((self._angles + np.pi + reach) % (2 * np.pi) <= self._angles[-1] + 2 * reach)
        self._compared = paired[spread(len(paired), _COMPARED_VIEWS), None]

    def _compare(self, centre: int, sign: int) -> tuple[float, float, float]:
        """Return the agreement, the mismatch, and the number of columns that were compared."""
        fans, angles = self._fans.fans, self._angles
        columns = np.arange(max(centre - len(fans) + 1, 0), min(centre + 1, len(fans)))
        turns = (fans[columns] - fans[centre - columns]) * (0 if self._fans.cameras.parallel else sign)
        # An angle up to a step beyond the arc is extrapolated, which closes a scan of half a turn.
        margin = 0 if self._arc.is_full else 1.01 * self._arc.step
        opposite = (angles[self._compared] + np.pi + turns + margin) % (2 * np.pi) - margin
        seen = (opposite <= angles[-1] + margin)[..., None]
        if not seen.any():
            return 0.0, np.inf, 0
        before = np.clip(np.searchsorted(angles, opposite) - 1, 0, len(angles) - 2)
        share = ((opposite - angles[before]) / np.diff(angles)[before])[..., None]
        there = (1 - share) * self._lines[before, centre - columns] + share * self._lines[
            before + 1, centre - columns
        ]
        here = self._lines[self._compared, columns]
        differences = here - there
        energy = np.mean(here**2 + there**2, where=seen) + _HANDICAP * self._energy * len(fans) / len(columns)
        agreement = 2 * np.mean(here * there, where=seen) / (energy + 1e-30)
        if self._arc.is_full:
            differences -= differences.mean(axis=0)
        return float(agreement), float(np.mean(differences**2, where=seen)), seen.any(axis=0).sum()

    def search(self, reach: float, sign: int = 1) -> Match:
        """Find the axis within `reach` columns. A `sign` of -1 supposes the other direction of rotation."""
        fans = self._fans.fans
        given, edge = -2 * fans[0] / (fans[1] - fans[0]), int(max(2 * _LEAST_OVERLAP * len(fans), 6))
        centres = np.arange(edge, 2 * len(fans) - 1 - edge)
        centres = centres[np.abs(centres - given) <= 2 * reach + 1]
        if len(centres) < 3:
            return Match(0.0, 0.0, np.inf)
        agreements, mismatches, overlaps = np.array([self._compare(centre, sign) for centre in centres]).T
        inner = agreements[1:-1]
        is_peak = (inner >= agreements[:-2]) & (inner >= agreements[2:]) & (inner > 0)
        if not is_peak.any():
            return Match(0.0, 0.0, np.inf)
        # One wall of a tube is symmetric too, so a wide agreement counts for more than a narrow one.
        best = 1 + int(np.argmax(is_peak * np.sqrt(overlaps[1:-1]) * -np.log(1.001 - inner)))
        before, peak, after = agreements[best - 1 : best + 2]
        centre = centres[best] + (after - before) / (2 * (2 * peak - before - after) + 1e-30)
        found = np.array([0, fans[0] + centre / 2 * (fans[1] - fans[0])])
        given_column, column = self._fans.locate(0, found, np.zeros(1))[1, 0]
        return Match(float(column - given_column), float(peak), float(mismatches[best]))


def _list_heights(cameras: Cameras, rows: int) -> Floats:
    return (np.arange(rows) - (rows - 1) / 2) * cameras.pixel_mm[1]


def search_axis(level: Level, cameras: Cameras) -> tuple[Match, Match]:
    """Search the whole detector, for the given direction of rotation and for the other."""
    binned = cameras.bin(*level.binning)
    middle = np.median(binned.detectors.middles[:, 2]) * np.median(binned.detectors.image_of(np.zeros(3))[2])
    fans = _Fans(binned, middle + _list_heights(binned, binned.shape[0]))
    sinogram = _Sinogram(fans, fans.sample(level.images, 0, _BANDS))
    given = sinogram.search(np.inf)
    other = given if cameras.parallel else sinogram.search(np.inf, -1)
    scale = level.binning[1]
    return (
        Match(scale * given.shift, given.agreement, given.mismatch),
        Match(scale * other.shift, other.agreement, other.mismatch),
    )


def polish_axis(reader: Reader, cameras: Cameras, reach: float) -> Match:
    """Search near the cameras' axis at full resolution, in the rows where opposite rays are the same line."""
    order, rows = Arc.of(cameras).order, cameras.shape[0]
    chosen = np.union1d(order[spread(len(order), _POLISHED_VIEWS)], order[[1, -2]])
    count = min(rows, 32) if cameras.parallel else min(rows, max(rows // 25, 3), 32)
    fans = _Fans(cameras[chosen], _list_heights(cameras, count))
    band = fans.find_rows()
    lines = fans.sample(reader.read_rows(chosen, band), band.start, _BANDS if cameras.parallel else 1)
    return _Sinogram(fans, lines).search(reach)
