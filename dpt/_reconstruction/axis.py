"""Finding where the rotation axis falls on the detector, from rays that were measured twice."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.ndimage import gaussian_filter1d

from dpt._arguments import Floats
from dpt._reconstruction.images import Images, check_images, split_views
from dpt._reconstruction.orbit import Orbit, UnfitTrajectoryError, dots, fit_orbit
from dpt._reconstruction.rebinning import flatten_views
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.geometry._views import as_views

_COMPARED_VIEWS = 48
_PARALLEL_BANDS = 8
_BAND_ROWS = 16
_FEWEST_COLUMNS = 8
_LEAST_OVERLAP = 0.04
# Unrelated values have a mismatch of 1.
_WORST_MISMATCH = 0.25


@dataclass(frozen=True)
class RotationAxis:
    """What `find_axis` found.

    Attributes:
        column: Where the axis falls, counted from the centre of the first pixel. It is a row if the
            axis runs along the rows.
        shift_pixels: `column`, less where the given views had the axis.
        views: The views, with each detector slid in its plane, or along its arc, to agree.
    """

    column: float
    shift_pixels: float
    views: tuple[View, ...] = field(repr=False)


def _average_band(depths: Images, band: NDArray, transposed: bool) -> Floats:
    """Return the mean of some adjacent rows, (V, columns). No other rows are read."""
    rows = slice(int(band[0]), int(band[-1]) + 1)
    window = (slice(None), rows) if transposed else (rows,)
    blocks = split_views(range(len(depths)), len(band) * max(depths.shape[1:]))
    return np.concatenate([depths[views, *window].mean(len(window), dtype=np.float64) for views in blocks])


def _locate_axis(views: Sequence[View], orbit: Orbit) -> Floats:
    """Return the rows and the columns, (2, V), of the orbit's centre. Columns are counted along the orbit."""
    if not views[0].curvature:
        return np.array(orbit.detectors.image_of(orbit.centre)[:2])
    places = np.transpose([view.project(orbit.centre) for view in views])
    return places[::-1] if orbit.transposed else places


class _Sinogram:
    """The rows in the plane of the orbit, (V, bands, columns), in order of angle."""

    def __init__(self, depths: Images, views: Sequence[View], orbit: Orbit) -> None:
        order_of_axes = slice(None, None, -1 if orbit.transposed else 1)
        rows, self.columns = views[0].shape[order_of_axes]
        axis_rows, axis_columns = _locate_axis(views, orbit)
        axis_rows = np.clip(axis_rows, 0, rows - 1)
        if views[0].parallel:
            parts = np.array_split(np.arange(rows), min(_PARALLEL_BANDS, rows))
            bands = [part[max(len(part) - _BAND_ROWS, 0) // 2 :][:_BAND_ROWS] for part in parts]
        else:
            bands = [np.flatnonzero(np.abs(np.arange(rows) - np.median(axis_rows)) <= max(1, rows / 100))]
        turned = orbit.angles % (2 * np.pi)
        angles, order = np.unique(turned.round(6), return_index=True)
        gaps = np.diff(angles, append=angles[0] + 2 * np.pi)
        order = np.roll(order, -1 - np.argmax(gaps))
        self._angles = (turned[order] - turned[order[0]]) % (2 * np.pi)
        self._step = float(np.median(gaps))
        lines = np.stack([_average_band(depths, band, orbit.transposed) for band in bands], 1)
        # Without smoothing, interpolation would favour half pixels, where it averages noise away.
        self._lines = gaussian_filter1d(lines[order], 1.5, mode="nearest")
        self.given_column, self._axis_columns = float(np.median(axis_columns)), axis_columns[order]

        # The fan coordinate of a point of the detector, by its distance in columns from the axis.
        self._distances = np.arange(-self.columns, self.columns + 1.0)
        self._fans = np.zeros(len(self._distances))
        self._mirrored = -self._distances
        if not views[0].parallel:
            _, rays = views[0].rays(*(axis_rows[0], axis_columns[0] + self._distances)[order_of_axes])
            fans = np.unwrap(np.arctan2(dots(rays, orbit.sideways[0]), dots(rays, orbit.inward[0])))
            fans -= 2 * np.pi * np.round(fans[self.columns] / (2 * np.pi))
            # Beyond the detector, a cylinder may curl back into the fan.
            slopes = np.gradient(fans)
            onward = slopes * slopes[self.columns] > 0
            turns_back = np.cumsum(~onward)
            onward &= turns_back == turns_back[self.columns]
            self._distances, self._fans = self._distances[onward], fans[onward]
            rising = np.argsort(self._fans)
            self._mirrored = np.interp(-self._fans, self._fans[rising], self._distances[rising])

        # Views at the ends of an arc are the ones whose rays were measured again.
        reach = 2 * np.abs(self._fans).max() + 1.5 * self._step
        opposite = (self._angles + np.pi + reach) % (2 * np.pi)
        paired = np.flatnonzero(opposite <= self._angles[-1] + 2 * reach)
        self._compared = paired[
            np.unique(np.linspace(0, len(paired) - 1, _COMPARED_VIEWS).astype(int))[: len(paired)]
        ]

    def _sample(self, views: NDArray, columns: Floats) -> Floats:
        left = np.clip(columns.astype(int), 0, self.columns - 2)
        share = (columns - left)[..., None]
        return (1 - share) * self._lines[views, :, left] + share * self._lines[views, :, left + 1]

    def mismatch(self, shift: float, stride: int) -> float:
        """Compare rays with their opposites, if the axis is `shift` columns from where it was given."""
        views, columns = self._compared[:, None], np.arange(0, self.columns, stride)
        distances = columns - self._axis_columns[views] - shift
        opposite = self._angles[views] + np.pi + 2 * np.interp(distances, self._distances, self._fans)
        # An angle up to a step beyond the arc is extrapolated, which closes a scan of half a turn.
        margin = 1.01 * self._step
        opposite = (opposite + margin) % (2 * np.pi) - margin
        before = np.clip(np.searchsorted(self._angles, opposite) - 1, 0, len(self._angles) - 2)
        mirrored = np.interp(distances, self._distances, self._mirrored) + shift
        at, next_at = mirrored + self._axis_columns[before], mirrored + self._axis_columns[before + 1]
        seen = (opposite <= self._angles[-1] + margin) & (at >= 0) & (at <= self.columns - 1)
        if np.count_nonzero(seen) < _FEWEST_COLUMNS:
            return np.inf
        before, share = before[seen], (opposite - self._angles[before]) / np.diff(self._angles)[before]
        first, second = self._sample(before, at[seen]), self._sample(before + 1, next_at[seen])
        there = first + share[seen][:, None] * (second - first)
        here = self._lines[views, :, columns][seen]
        spread = here.var(axis=0).sum() + there.var(axis=0).sum()
        return float(((here - there) ** 2).mean(axis=0).sum() / spread) if spread > 1e-20 else np.inf


def find_axis(depths: ArrayLike, views: Iterable[View]) -> RotationAxis:
    """Find the rotation axis of a circular scan of at least half a turn, anywhere on the detector.

    The axis is where rays agree best with the rays that run the opposite way. Its tilt is not sought.

    Args:
        depths: Optical depths, (V, rows, columns). Of an array on disk, only a few rows are read.
        views: One for each image.

    Returns:
        An object with `column`, where the axis falls (the first pixel's centre is 0); `shift_pixels`, how
        far that is from where `views` had it; and `views`, corrected, to pass to `reconstruct`.
    """
    listed = as_views("views", views)
    images = check_images("depths", depths, listed)
    try:
        orbit = fit_orbit(flatten_views(listed))
        sinogram = _Sinogram(images, listed, orbit)
    except UnfitTrajectoryError as reason:
        raise ContractError(f"finding the axis needs a circular orbit, but {reason}") from None

    edge = max(_LEAST_OVERLAP * sinogram.columns, _FEWEST_COLUMNS / 2)
    spacing = max(sinogram.columns // 256, 1)
    shifts = np.arange(edge, max(sinogram.columns - 1 - edge, edge + 1), spacing) - sinogram.given_column
    scores = [sinogram.mismatch(shift, spacing) for shift in shifts]
    step = float(spacing)
    while step > 0.02 and np.isfinite(min(scores)):
        step /= 4
        shifts = shifts[np.argmin(scores)] + step * np.arange(-4, 5)
        scores = [sinogram.mismatch(shift, 1) for shift in shifts]
    if min(scores) > _WORST_MISMATCH:
        raise ContractError(
            "the rotation axis was not found: no column makes opposite rays agree; "
            "the scan must cover half a turn, with the object in view"
        )
    shift = float(shifts[np.argmin(scores)])
    row, column = (-shift, 0.0) if orbit.transposed else (0.0, -shift)
    moved = (view._resample(row, column, view.shape) for view in listed)
    return RotationAxis(sinogram.given_column + shift, shift, tuple(moved))
