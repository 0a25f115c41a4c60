"""Gauss-Newton steps that fit the volume and the geometry together.

Fitting the two in turn stalls or drifts, because the volume takes up much of any error in the geometry.
Here each step solves for both: conjugate gradients run over the volume, and the geometry, which has few
numbers, is eliminated from their equations exactly.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import scipy.linalg
import warp as wp
from numpy.typing import NDArray

from dpt._arguments import Floats, ceil_div
from dpt._calibration.cameras import SLANT, Cameras, find_mimicking_twists
from dpt._calibration.model import (
    STATIONARY_WEIGHT,
    BandPass,
    Projector,
    Region,
    Roughness,
    damp_stationary,
    make_support,
    resample,
)
from dpt._calibration.motion import MotionPrior, invert
from dpt._calibration.reduction import Level, Reader, Stack

# Residuals are correlated between pixels and between views, so this many count as one measurement.
_CORRELATED_PIXELS = 30
_OUTLIER_RMS = 6
# The standard deviation of the angles' prior, which only keeps undetermined ones in bounds.
_LIKELY_ANGLE = np.radians(3)
_DIFFERENCE_PIXELS = 0.04
_SECTORS, _BANDS = 8, 4
_MIMICKING_ITERATIONS = 5
_MATCHING_STEPS, _MATCHED_VOXELS = 4, 0.2


@dataclass
class Estimate:
    """The errors that all views share (4,), the twists of the object (V, 6), and the volume."""

    errors: Floats
    twists: Floats
    volume: Stack = field(default_factory=lambda: np.zeros((1, 1, 1), np.float32))

    def apply(self, cameras: Cameras) -> Cameras:
        return cameras.adjust(self.errors).move(self.twists)


def _dot(first: NDArray, second: NDArray) -> float:
    return float(np.vdot(first, second))


def _measure_variation(images: Stack) -> float:
    """Return the share of the images' energy that is not in their mean."""
    mean = images.mean(axis=0)
    return 1 - len(images) * _dot(mean, mean) / (_dot(images, images) + 1e-30)


class _Jacobian:
    """The derivatives of the filtered images.

    Args:
        shared: (K, V, pixels), by the errors that all views share.
        own: (V, 6, pixels), by each view's twist, before `damp_stationary`. (V, 0, pixels) holds them fixed.
    """

    def __init__(self, shared: Stack, own: Stack) -> None:
        self._shared, self._own = shared, own

    def apply(self, change: Floats) -> Stack:
        shared, own = np.split(change.astype(np.float32), [len(self._shared)])
        images = np.tensordot(shared, self._shared, 1)
        if own.size:
            images += damp_stationary((own.reshape(-1, 1, 6) @ self._own)[:, 0])
        return images

    def transpose(self, images: Stack) -> Floats:
        flat = images.reshape(len(images), -1)
        parts = [np.tensordot(self._shared, flat, 2), (self._own @ damp_stationary(flat)[:, :, None]).ravel()]
        return np.concatenate(parts, dtype=np.float64)

    def make_normal_matrix(self) -> Floats:
        count, rows = len(self._shared), self._own.reshape(-1, self._own.shape[2])
        matrix = scipy.linalg.block_diag(np.zeros((count, count)), *(self._own @ self._own.swapaxes(1, 2)))
        matrix[count:, count:] -= (1 - STATIONARY_WEIGHT**2) / len(self._own) * (rows @ rows.T)
        for index, images in enumerate(self._shared):
            matrix[index] = matrix[:, index] = self.transpose(images)
        return matrix


class Fit:
    """The fit to one level of a scan.

    Attributes:
        residuals: The filtered images that the last step left unexplained.
    """

    def __init__(self, level: Level, cameras: Cameras, region: Region, device: wp.Device) -> None:
        self.level, self._cameras, self._device = level, cameras, device
        binned = cameras.bin(*level.binning)
        self._grid, self._band_pass = region.make_grid(binned), BandPass(binned.shape)
        self._support, self._projector = make_support(self._grid), Projector(self._grid, binned, device)
        self._data = self.residuals = self._band_pass(level.images)
        rows, columns = binned.shape
        # For each shared error, the size that moves the image by about one of this level's pixels.
        self._units = np.array([level.binning[1], 4 / max(rows, columns), 4 / columns, 16 / columns])
        self._stiffness = 0.0

    @property
    def varying_misfit(self) -> float:
        """The residuals' energy, without the part that all views share, over the filtered images'."""
        misfit = _dot(self.residuals, self.residuals) / _dot(self._data, self._data)
        return misfit * _measure_variation(self.residuals)

    def measure_explained(self, estimate: Estimate) -> float:
        """Return the share of the filtered images' energy that an estimate explains."""
        residuals = self._data - self._predict(estimate)
        return 1 - _dot(residuals, residuals) / (_dot(self._data, self._data) + 1e-30)

    def measure_variations(self, estimate: Estimate, indices: Sequence[int]) -> dict[int, float]:
        """Return for some errors how much of their effect differs between views."""
        derivatives = self._differentiate_errors(estimate, indices, self._predict(estimate))
        return dict(zip(indices, map(_measure_variation, derivatives), strict=True))

    def _place(self, estimate: Estimate) -> Cameras:
        return estimate.apply(self._cameras).bin(*self.level.binning)

    def _aim(self, estimate: Estimate) -> Projector:
        self._projector.aim(self._place(estimate))
        return self._projector

    def _predict(self, estimate: Estimate) -> Stack:
        return self._band_pass(self._aim(estimate).project(estimate.volume))

    def start(self, estimate: Estimate, iterations: int) -> None:
        """Bring the estimate's volume to this level, and fit it with the geometry held."""
        estimate.volume = resample(estimate.volume, self._grid.shape) * self._support
        self.step(estimate, [], None, iterations)

    def step(
        self, estimate: Estimate, free: Sequence[int], prior: MotionPrior | None, iterations: int
    ) -> None:
        """Improve the volume, the `free` errors and, if there is a prior for them, the twists."""
        predicted = self._predict(estimate)
        residuals = self._data - predicted
        variance = _dot(residuals, residuals) / residuals.size
        limit = _OUTLIER_RMS * variance**0.5
        np.clip(residuals, -limit, limit, out=residuals)

        precision = np.diag([1e-6, *[_LIKELY_ANGLE**-2] * 3])[np.ix_(free, free)]
        values = estimate.errors[list(free)]
        if prior is not None:
            precision = scipy.linalg.block_diag(precision, prior.make_precision())
            values = np.append(values, estimate.twists)
        jacobian = self._differentiate(estimate, free, predicted, moves=prior is not None)
        noise = _CORRELATED_PIXELS * variance + 1e-30
        inverse = invert(jacobian.make_normal_matrix() + noise * precision)
        change = inverse @ (jacobian.transpose(residuals) - noise * precision @ values)
        residuals -= jacobian.apply(change).reshape(residuals.shape)

        def eliminate(images: Stack) -> Floats:
            taken = inverse @ jacobian.transpose(images)
            images -= jacobian.apply(taken).reshape(images.shape)
            return taken

        volume = estimate.volume.copy()
        change -= self._solve(estimate, volume, residuals, iterations, eliminate if change.size else None)
        self.residuals, estimate.volume = residuals, volume
        estimate.errors = estimate.errors.copy()
        estimate.errors[list(free)] += change[: len(free)]
        if prior is not None:
            estimate.twists = estimate.twists + change[len(free) :].reshape(-1, 6)
            prior.learn(estimate.twists, noise * inverse[len(free) :, len(free) :])

    def _differentiate(
        self, estimate: Estimate, free: Sequence[int], predicted: Stack, *, moves: bool
    ) -> _Jacobian:
        if not moves:
            own = np.zeros((len(predicted), 0, predicted[0].size), np.float32)
            return _Jacobian(self._differentiate_errors(estimate, free, predicted), own)
        own = self._differentiate_twists(self._aim(estimate), estimate.volume)[1]
        # Twists mimic all errors but the slant, so only the prior can tell them apart. If the two derivatives
        # were computed separately, the fit would run away along the slight difference between them.
        twists = find_mimicking_twists(estimate.apply(self._cameras)).astype(np.float32)
        shared = [
            self._differentiate_errors(estimate, [index], predicted)[0]
            if index == SLANT
            else damp_stationary((twists[:, None, :, index] @ own)[:, 0])
            for index in free
        ]
        return _Jacobian(np.array(shared), own)

    def _differentiate_twists(self, projector: Projector, volume: Stack) -> tuple[Stack, Stack]:
        """Return the images, and the derivatives of each filtered image, (V, 6, pixels)."""
        images, derivatives = projector.differentiate(volume)
        return images, self._band_pass.filter_each(derivatives).reshape(len(images), 6, -1)

    def _differentiate_errors(self, estimate: Estimate, free: Sequence[int], predicted: Stack) -> Stack:
        """Return the derivatives of the `predicted` images, (K, V, pixels).

        A difference costs one projection, which is less than an exact derivative does.
        """
        derivatives = np.empty((len(free), *predicted.shape), np.float32)
        for images, index in zip(derivatives, free, strict=True):
            change = _DIFFERENCE_PIXELS * self._units * (np.arange(4) == index)
            changed = self._predict(replace(estimate, errors=estimate.errors + change))
            images[:] = (changed - predicted) / float(change[index])
        return derivatives.reshape(len(free), len(predicted), predicted[0].size)

    def _solve(
        self,
        estimate: Estimate,
        volume: Stack,
        residuals: Stack,
        iterations: int,
        eliminate: Callable[[Stack], Floats] | None = None,
    ) -> Floats | float:
        """Run conjugate gradients on `volume` and `residuals`, in place, with the estimate's views and edges.

        Returns how much less the geometry has to change after them.
        """
        band_pass, projector = self._band_pass, self._aim(estimate)
        taken: Floats | float = 0.0
        direction, last_square, roughness = np.zeros_like(volume), np.inf, None
        for _ in range(iterations):
            descent = projector.back_project(band_pass(residuals)) * self._support
            if not self._stiffness:
                images = band_pass(projector.project(descent))
                self._stiffness = _dot(images, images) / (_dot(descent, descent) + 1e-30)
            if roughness is None:
                roughness = Roughness(estimate.volume if estimate.volume.any() else descent, self._stiffness)
                slope = roughness(volume)
            descent -= slope * self._support
            square = _dot(descent, descent)
            if square == 0:
                break
            direction *= square / last_square
            direction += descent
            images, bend = band_pass(projector.project(direction)), roughness(direction)
            whole = images.copy() if eliminate else images
            change = eliminate(images) if eliminate else 0.0
            length, last_square = square / (_dot(whole, images) + _dot(direction, bend)), square
            volume += length * direction
            slope += length * bend
            residuals -= length * images
            taken = taken + length * change
        return taken

    def measure_errors(self, estimate: Estimate, free: Sequence[int]) -> Floats:
        """Return the standard errors of the `free` errors, after a step.

        Only the part of an error's effect that no volume can mimic says anything about it. Flaws of the scan
        are far from white noise, so the standard errors come from the disagreement among parts of the scan.
        """
        evidence = self._differentiate_errors(estimate, free, self._predict(estimate))
        evidence = evidence.reshape(-1, *self._data.shape)
        for images in evidence:
            self._solve(estimate, np.zeros_like(estimate.volume), images, _MIMICKING_ITERATIONS)
        information = np.tensordot(evidence, evidence, ((1, 2, 3), (1, 2, 3))).astype(np.float64)
        least = 1e-9 * _dot(self._data, self._data) / self._units[list(free)] ** 2
        inverse = invert(information + np.diag(least))
        evidence *= self.residuals
        views, rows, columns = self._data.shape
        distances = np.abs(
            np.arange(columns) - self._place(estimate).project(np.zeros((1, 3)))[..., 0].mean()
        )
        bands = np.arange(rows) * _BANDS // rows
        sectors = np.arange(views) * _SECTORS // views
        radii = (distances * _SECTORS / (distances.max() + 1)).astype(int)
        # Motion differs between sectors of the orbit. Rings are the same in all, and differ between radii.
        partitions = (
            (evidence.sum(axis=3), sectors[:, None] * _BANDS + bands),
            (evidence.sum(axis=1), radii * _BANDS + bands[:, None]),
        )
        variances = np.zeros(len(free))
        for products, parts in partitions:
            scores = np.array([np.bincount(parts.ravel(), product.ravel()) for product in products])
            variances += scores.shape[1] * (inverse @ scores).var(axis=1)
        return np.sqrt(variances)

    def extend_twists(
        self, estimate: Estimate, prior: MotionPrior, reader: Reader, cameras: Cameras, fitted: NDArray
    ) -> Floats:
        """Return twists for all of the scan's `cameras`, which have the shared errors already.

        Those that are not among the `fitted` indices are interpolated, and then matched with the volume.
        """
        everyone, binning = np.arange(len(cameras)), self.level.binning
        twists = np.column_stack([np.interp(everyone, fitted, part) for part in estimate.twists.T])
        others = np.setdiff1d(everyone, fitted)
        if not others.size:
            return twists
        stationary = (self.level.images - self._aim(estimate).project(estimate.volume)).mean(axis=0)
        precision = np.diag(_CORRELATED_PIXELS * np.mean(self.residuals**2) / prior.jitter)
        for block in np.array_split(others, ceil_div(len(others), len(fitted))):
            images, start = reader.read_binned(block) - stationary, twists[block]
            projector = Projector(self._grid, cameras[block].bin(*binning), self._device)
            for _ in range(_MATCHING_STEPS):
                projector.aim(cameras[block].move(twists[block]).bin(*binning))
                predicted, own = self._differentiate_twists(projector, estimate.volume)
                residuals = self._band_pass.filter_each(images - predicted).reshape(len(block), -1, 1)
                pulls = own @ residuals - precision @ (twists[block] - start)[..., None]
                change = np.linalg.solve(own @ own.swapaxes(1, 2) + precision, pulls)[..., 0]
                twists[block] += change
                if np.abs(change[:, :3]).max() < _MATCHED_VOXELS * self._grid.spacing_mm[0]:
                    break
        return twists
