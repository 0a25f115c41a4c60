"""Trial reconstructions of a few coarse slices, and the correction that makes each material uniform."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from dpt._arguments import Floats, ceil_div
from dpt._reconstruction.field_of_view import grid_for
from dpt._reconstruction.job import reconstruct
from dpt._runtime.devices import DeviceLike
from dpt.corrections._extension import estimate_extension
from dpt.corrections._stage import Stage, estimate_noise, estimate_spread, ignore_repeated_warnings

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


class Slab:
    """A reduced copy of the rows about the orbit's plane, for a stage that has a `redundancy`.

    Attributes:
        deepest: The depth that few rays exceed.
        fault: A clause on why trials would show nothing, or None.
    """

    def __init__(self, stage: Stage, device: DeviceLike) -> None:
        assert stage.orbit is not None
        detectors, (_, height, width) = stage.orbit.detectors, stage.images.shape
        step, across = ceil_div(len(stage.views), _VIEWS), ceil_div(width, _COLUMNS)
        reach = min(height, _SLICES * 4 * across) / 2
        if not detectors.parallel:
            distance = np.linalg.norm(detectors.middles[0] - detectors.beams[0])
            reach = max(min(reach, _STEEPEST_CONE * distance / np.linalg.norm(detectors.row_steps[0])), 1)
        middle = np.median(stage.orbit.middle_row()) + 0.5
        rows = slice(max(round(middle - reach), 0), min(round(middle + reach), height))
        self.reduced = stage.reduce(step, ceil_div(rows.stop - rows.start, _SLICES), across, rows)
        self.depths, self._device = np.maximum(np.asarray(self.reduced.images), 0), device
        self.deepest = float(np.quantile(self.depths, 0.995))
        self.fault = None
        if self.depths.shape[2] < _FEWEST_COLUMNS:
            self.fault = f"that takes {_FEWEST_COLUMNS} columns"
        elif self.reduced.redundancy is None:
            self.fault = "the scan has too few views, or the object moves too far along the axis"
        elif self.deepest <= 10 * estimate_noise(np.asarray(self.reduced.images)) + 1e-6:
            self.fault = "no object stands out from the noise near the orbit's plane"
        self.is_cut_off = estimate_extension(self.reduced) is not None

    def reconstruct(self, gain: float, scale: float) -> Floats:
        """Return slices, with the deepest rays raised by `gain`, and cut-off rows `scale` times as long."""
        assert self.reduced.orbit is not None
        squares = np.square(self.depths) / self.deepest
        trial = replace(self.reduced, images=np.asarray(self.reduced.images) + gain * squares)
        if self.is_cut_off and (extension := estimate_extension(trial, scale)) is not None:
            trial = extension.apply(trial)
        grid = grid_for(self.reduced.views)
        with ignore_repeated_warnings():
            volume = reconstruct(trial.images[:], trial.views, grid, filter="hann", device=self._device)
        along = 2 - int(np.argmax(np.abs(self.reduced.orbit.axis @ np.reshape(grid.orientation, (3, 3)))))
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
