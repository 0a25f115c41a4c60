"""Trial reconstructions of a few coarse slices, and the correction that makes each material uniform."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from dpt._arguments import Floats, ceil_div
from dpt._model.statistics import estimate_noise, estimate_spread
from dpt._reconstruction.fbp.design import FdkDesign
from dpt._reconstruction.field_of_view import grid_for
from dpt._reconstruction.job import reconstruct
from dpt._runtime.devices import DeviceLike
from dpt._scan import Scan
from dpt.contracts import ContractError, GeometryNotice
from dpt.corrections._extension import estimate_extension, is_circular

_VIEWS, _COLUMNS, _SLICES = 200, 128, 8
_FEWEST_COLUMNS = 32
# Further from the orbit's plane, FDK's own shading would be taken for a flaw.
_STEEPEST_CONE = np.radians(3)
_ROUNDS, _STEP = 4, 0.1
_FEWEST_VOXELS = 20
# A region under this share of the usual material's attenuation is taken for air.
_AIR = 0.05
MOST_GAIN = 1.5
_SCALES = (0.1, 2.5)
NEEDS_CIRCLE = "that takes a flat detector on a circular orbit, over half a turn and the fan"


def ignore_repeated_notices() -> warnings.catch_warnings[None]:
    """Silence what a trial says of the views, which the caller's own reconstruction says again."""
    return warnings.catch_warnings(action="ignore", category=GeometryNotice)


def suits_fdk(scan: Scan) -> bool:
    """Whether a circular scan measures every line through its field of view."""
    try:
        with ignore_repeated_notices():
            return is_circular(scan) and bool(FdkDesign(scan.views, grid_for(scan.views), "ramp"))
    except ContractError:
        return False


class Slab:
    """A reduced copy of the rows about the orbit's plane, for a scan that `suits_fdk`.

    Attributes:
        deepest: The depth that few rays exceed.
        fault: A clause on why trials would show nothing, or None.
    """

    def __init__(self, scan: Scan, device: DeviceLike) -> None:
        views, (_, height, width) = scan.trajectory, scan.depths.shape
        across = ceil_div(width, _COLUMNS)
        reach = min(height, _SLICES * 4 * across) / 2
        if not views.parallel:
            distance = np.linalg.norm(views.middles[0] - views.beams[0])
            reach = max(min(reach, _STEEPEST_CONE * distance / np.linalg.norm(views.row_steps[0])), 1)
        middle = np.median(views.middle_row()) + 0.5
        rows = slice(max(round(middle - reach), 0), min(round(middle + reach), height))
        self.reduced = Scan(scan.depths, scan.views).select(rows=rows).shrink(_VIEWS, _SLICES, _COLUMNS)
        self.depths, self._device = np.maximum(np.asarray(self.reduced.depths), 0), device
        self.deepest = float(np.quantile(self.depths, 0.995))
        self.fault = None
        if self.depths.shape[2] < _FEWEST_COLUMNS:
            self.fault = f"that takes {_FEWEST_COLUMNS} columns"
        elif not suits_fdk(self.reduced):
            self.fault = "the scan has too few views, or the object moves too far along the axis"
        elif self.deepest <= 10 * estimate_noise(np.asarray(self.reduced.depths)) + 1e-6:
            self.fault = "no object stands out from the noise near the orbit's plane"
        self.is_cut_off = estimate_extension(self.reduced) is not None

    def reconstruct(self, gain: float, scale: float) -> Floats:
        """Return slices, with the deepest rays raised by `gain`, and cut-off rows `scale` times as long."""
        squares = np.square(self.depths) / self.deepest
        trial = replace(self.reduced, depths=np.asarray(self.reduced.depths) + gain * squares)
        if self.is_cut_off and (extension := estimate_extension(trial, scale)) is not None:
            trial = extension.apply(trial)
        grid = grid_for(self.reduced.views)
        with ignore_repeated_notices():
            volume = reconstruct(trial.depths[:], trial.views, grid, filter="hann", device=self._device)
        along = 2 - int(
            np.argmax(np.abs(self.reduced.trajectory.axis.direction @ np.reshape(grid.orientation, (3, 3))))
        )
        # Dividing by the mean slope keeps noise and streaks at one size, so that they favour no trial.
        slices = np.moveaxis(volume.values, along, 0) / (1 + 2 * gain * squares.mean() / self.depths.mean())
        # Some views miss the outermost slices.
        return (slices[1:-1] if len(slices) > 4 else slices[len(slices) // 2, None]).astype(np.float64)


class _Regions:
    """The connected parts of each slice that hold no edge, each taken to be one material."""

    def __init__(self, slices: Floats) -> None:
        y, x = np.ogrid[tuple(slice(-1, 1, size * 1j) for size in slices.shape[1:])]
        inside = np.broadcast_to(np.hypot(x, y) < 0.92, slices.shape)
        smooth = _smooth(slices)
        is_matter = inside & (smooth > 0.15 * max(np.quantile(smooth[inside], 0.99), 0))
        self._usual = np.median(smooth[is_matter]) if is_matter.any() else np.inf
        slopes = np.hypot(*np.gradient(smooth, axis=(1, 2)))
        is_edge = slopes > max(0.025 * self._usual, 2.5 * np.quantile(slopes[inside], 0.3))
        within_slice = ndimage.generate_binary_structure(2, 1)[None]
        is_flat = inside & ~ndimage.binary_dilation(is_edge, within_slice)
        labels = ndimage.label(is_flat, np.pad(within_slice, ((1, 1), (0, 0), (0, 0))))[0]
        self._mask = is_flat & (np.bincount(labels.ravel())[labels] >= _FEWEST_VOXELS)
        self._labels = np.unique(labels[self._mask], return_inverse=True)[1]
        self.count, self.matter_count = len(self._labels), int(is_matter[self._mask].sum())
        self._is_air = self._average(smooth[self._mask], np.ones(self.count)) < _AIR * self._usual

    def _average(self, values: Floats, weights: Floats) -> Floats:
        return (np.bincount(self._labels, weights * values) / np.bincount(self._labels, weights))[
            self._labels
        ]

    def _measure_deviations(self, slices: Floats, weights: Floats) -> Floats:
        """Return each voxel's difference from its region's mean, or in air from 0, over the usual value."""
        values = slices[self._mask] / self._usual
        return values - np.where(self._is_air, 0, self._average(values, weights))

    def measure_unevenness(self, slices: Floats) -> float:
        return float(np.abs(self._measure_deviations(_smooth(slices), np.ones(self.count))).mean())

    def solve(self, slices: Floats, changed: list[Floats]) -> NDArray:
        """Return how far to go towards each of `changed` for the least absolute deviation."""
        weights = np.ones(self.count)
        for _ in range(6):
            start, *ends = (self._measure_deviations(volume, weights) for volume in (slices, *changed))
            terms = np.transpose(ends - start)
            weighted = terms.T * weights
            steps = np.linalg.lstsq(weighted @ terms, -weighted @ start)[0]
            left = start + terms @ steps
            weights = 1 / np.hypot(left, estimate_spread(left) + 1e-9)
        return steps


def _smooth(slices: Floats) -> NDArray:
    return ndimage.gaussian_filter(slices, (0, 0.8, 0.8))


@dataclass(frozen=True)
class Trial:
    """The arguments of `Slab.reconstruct`, and how uneven the materials are, as a share of their value."""

    gain: float
    scale: float
    unevenness: float
    unevenness_without_gain: float


def find_most_uniform(slab: Slab, *, fits_gain: bool) -> Trial | None:
    """Return the best trial, or None if no region is large and uniform enough to judge by."""
    # The unknowns are the gain and the logarithm of the scale.
    free, point = np.flatnonzero([fits_gain, slab.is_cut_off]), np.zeros(2)
    limits = np.transpose([(0, MOST_GAIN), np.log(_SCALES)])

    def reconstruct_at(point: Floats) -> Floats:
        return slab.reconstruct(float(point[0]), float(np.exp(point[1])))

    slices = reconstruct_at(point)
    for _ in range(_ROUNDS):
        regions = _Regions(slices)
        if (regions.matter_count if fits_gain else regions.count) < 8 * _FEWEST_VOXELS:
            return None
        moved = point.copy()
        steps = regions.solve(slices, [reconstruct_at(point + _STEP * np.eye(2)[index]) for index in free])
        moved[free] += np.clip(_STEP * steps, -1, 1)
        moved = np.clip(moved, *limits)
        if np.abs(moved - point).max() < _STEP / 10:
            break
        point, slices = moved, reconstruct_at(moved)
    plain = reconstruct_at(point * (0, 1)) if point[0] else slices
    return Trial(float(point[0]), float(np.exp(point[1])), *map(regions.measure_unevenness, (slices, plain)))
