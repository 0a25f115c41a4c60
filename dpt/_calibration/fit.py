"""Gauss-Newton steps that fit the volume and the geometry together.

Fitting the two in turn stalls or drifts, because the volume takes up much of any error in the geometry. Here
each step solves for both: conjugate gradients run over the volume, and the geometry, which has few numbers, is
eliminated from their equations exactly.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import scipy.linalg
import warp as wp
from numpy.typing import NDArray

from dpt._arguments import Floats, ceil_div
from dpt._calibration.cameras import Cameras
from dpt._calibration.model import (
    STATIONARY_WEIGHT,
    BandPass,
    Projector,
    Region,
    damp_stationary,
    make_support,
    resample,
)
from dpt._calibration.motion import MotionPrior, invert
from dpt._calibration.reduction import Level, Reader, Stack

# Residuals are correlated between pixels and between views, so this many count as one measurement.
CORRELATED_PIXELS = 30
_OUTLIER_RMS = 6
# The weight of the penalty on differences between voxels where the volume is flat, against the data's.
_SMOOTHING = 0.1
# A difference counts as an edge, and is spared, from this share of the strong edges' size.
_EDGE_SHARE = 0.1
# The standard deviation of the angles' prior, which only keeps undetermined ones in bounds.
_LIKELY_ANGLE = np.radians(3)
_DIFFERENCE_PIXELS = 0.25
_SECTORS, _BANDS = 8, 4
_MATCHING_STEPS = 4


@dataclass
class Estimate:
    """The errors that all views share (4,), the twists of the object (V, 6), and the volume."""

    errors: Floats
    twists: Floats
    volume: Stack | None = None

    def apply(self, cameras: Cameras) -> Cameras:
        return cameras.adjust(self.errors).move(self.twists)


def _dot(first: NDArray, second: NDArray) -> float:
    return float(np.vdot(first, second))


def measure_variation(images: Stack) -> float:
    """Return the share of the images' energy that is not in their mean."""
    mean = images.mean(axis=0)
    return 1 - len(images) * _dot(mean, mean) / (_dot(images, images) + 1e-30)


class _Roughness:
    """A quadratic penalty that follows total variation near a given volume."""

    def __init__(self, volume: Stack, stiffness: float) -> None:
        squares = np.zeros_like(volume)
        for axis in range(3):
            np.moveaxis(squares, axis, 0)[1:] += np.moveaxis(np.diff(volume, axis=axis), axis, 0) ** 2
        edge = _EDGE_SHARE**2 * float(np.quantile(squares.ravel()[::7], 0.99)) + 1e-30
        self._weights = _SMOOTHING * stiffness * np.sqrt(edge / (squares + edge))

    def __call__(self, volume: Stack) -> Stack:
        """Return the gradient of half the penalty."""
        gradient = np.zeros_like(volume)
        for axis in range(3):
            values, weights, out = (
                np.moveaxis(array, axis, 0) for array in (volume, self._weights, gradient)
            )
            flux = values[1:] - values[:-1]
            flux *= weights[1:]
            out[1:] += flux
            out[:-1] -= flux
        return gradient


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
    """The fit to one level of a scan."""

    def __init__(self, level: Level, cameras: Cameras, region: Region, device: wp.Device) -> None:
        self._level, self._cameras = level, cameras
        binned = cameras.bin(*level.binning)
        self.grid, self.band_pass, self._device = region.make_grid(binned), BandPass(binned.shape), device
        self._support = make_support(self.grid)
        self.data = self.band_pass(level.images)
        rows, columns = binned.shape
        #: For each shared error, the size that moves the image by about one of this level's pixels.
        self.units = np.array([level.binning[1], 4 / max(rows, columns), 4 / columns, 16 / columns])
        self._stiffness = 0.0
        self.residuals = self.data

    @property
    def misfit(self) -> float:
        """The share of the filtered images' energy that the last solve left unexplained."""
        return _dot(self.residuals, self.residuals) / _dot(self.data, self.data)

    @property
    def varying_misfit(self) -> float:
        """The same, without the part that all views share."""
        return self.misfit * measure_variation(self.residuals)

    def measure_variations(self, estimate: Estimate, indices: Sequence[int]) -> list[float]:
        """Return for some errors how much of their effect differs between views."""
        return [measure_variation(images) for images in self._differentiate_errors(estimate, indices)]

    def _prepare(self, estimate: Estimate) -> Projector:
        return Projector(self.grid, estimate.apply(self._cameras).bin(*self._level.binning), self._device)

    def predict(self, estimate: Estimate) -> Stack:
        assert estimate.volume is not None
        return self.band_pass(self._prepare(estimate).project(estimate.volume))

    def start(self, estimate: Estimate, iterations: int) -> None:
        """Bring the estimate's volume to this level, and fit it with the geometry held."""
        shape = self.grid.shape
        if estimate.volume is None:
            estimate.volume = np.zeros(shape, np.float32)
        else:
            estimate.volume = resample(estimate.volume, shape) * self._support
        self.step(estimate, [], None, iterations)

    def step(
        self, estimate: Estimate, free: Sequence[int], prior: MotionPrior | None, iterations: int
    ) -> None:
        """Improve the volume, the `free` errors and, if there is a prior for them, the twists."""
        assert estimate.volume is not None
        projector = self._prepare(estimate)
        residuals = self.data - self.band_pass(projector.project(estimate.volume))
        variance = _dot(residuals, residuals) / residuals.size
        limit = _OUTLIER_RMS * variance**0.5
        np.clip(residuals, -limit, limit, out=residuals)

        own = np.zeros((len(residuals), 0, residuals[0].size), np.float32)
        precision = np.diag([1e-6, *[_LIKELY_ANGLE**-2] * 3])[np.ix_(free, free)]
        values = estimate.errors[list(free)]
        if prior is not None:
            own = self.band_pass.filter_each(projector.differentiate(estimate.volume)).reshape(
                len(own), 6, -1
            )
            precision = scipy.linalg.block_diag(precision, prior.make_precision())
            values = np.append(values, estimate.twists)
        jacobian = _Jacobian(self._differentiate_errors(estimate, free), own)
        noise = CORRELATED_PIXELS * variance + 1e-30
        inverse = invert(jacobian.make_normal_matrix() + noise * precision)
        change = inverse @ (jacobian.transpose(residuals) - noise * precision @ values)
        residuals -= jacobian.apply(change).reshape(residuals.shape)

        def eliminate(images: Stack) -> Floats:
            taken = inverse @ jacobian.transpose(images)
            images -= jacobian.apply(taken).reshape(images.shape)
            return taken

        volume = estimate.volume.copy()
        change -= self._solve(volume, residuals, projector, iterations, eliminate if change.size else None)
        self.residuals, estimate.volume = residuals, volume
        estimate.errors = estimate.errors.copy()
        estimate.errors[list(free)] += change[: len(free)]
        if prior is not None:
            estimate.twists = estimate.twists + change[len(free) :].reshape(-1, 6)
            prior.learn(estimate.twists, noise * inverse[len(free) :, len(free) :])

    def _differentiate_errors(self, estimate: Estimate, free: Sequence[int]) -> Stack:
        """Central differences over a part of a pixel, which are smoother than the exact derivatives."""
        derivatives = np.empty((len(free), *self.data.shape), np.float32)
        for images, index in zip(derivatives, free, strict=True):
            change = _DIFFERENCE_PIXELS * self.units * (np.arange(4) == index)
            after, before = (
                self.predict(Estimate(estimate.errors + sign * change, estimate.twists, estimate.volume))
                for sign in (1, -1)
            )
            images[:] = (after - before) / float(2 * change[index])
        return derivatives.reshape(len(free), len(self.data), self.data[0].size)

    def _solve(
        self,
        volume: Stack,
        residuals: Stack,
        projector: Projector,
        iterations: int,
        eliminate: Callable[[Stack], Floats] | None = None,
        edges: Stack | None = None,
    ) -> Floats | float:
        """Run conjugate gradients, in place. Returns how much less the geometry has to change after them."""
        band_pass = self.band_pass
        taken: Floats | float = 0.0
        direction, last_square, roughness = np.zeros_like(volume), np.inf, None
        for _ in range(iterations):
            descent = projector.back_project(band_pass(residuals)) * self._support
            if not self._stiffness:
                images = band_pass(projector.project(descent))
                self._stiffness = _dot(images, images) / (_dot(descent, descent) + 1e-30)
            if roughness is None:
                guide = volume if edges is None else edges
                roughness = _Roughness(guide if guide.any() else descent, self._stiffness)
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

    def measure_errors(self, estimate: Estimate, free: Sequence[int], iterations: int) -> Floats:
        """Return the standard errors of the `free` errors, after a step.

        Only the part of an error's effect that no volume can mimic says anything about it. Flaws of the scan
        are far from white noise, so the standard errors come from the disagreement among parts of the scan.
        """
        assert estimate.volume is not None
        evidence = self._differentiate_errors(estimate, free).reshape(-1, *self.data.shape)
        projector = self._prepare(estimate)
        for images in evidence:
            self._solve(np.zeros_like(estimate.volume), images, projector, iterations, edges=estimate.volume)
        information = np.tensordot(evidence, evidence, ((1, 2, 3), (1, 2, 3))).astype(np.float64)
        inverse = invert(
            information + np.diag(1e-9 * _dot(self.data, self.data) / self.units[list(free)] ** 2)
        )
        evidence *= self.residuals
        views, rows, columns = self.data.shape
        placed = estimate.apply(self._cameras).bin(*self._level.binning)
        distances = np.abs(np.arange(columns) - placed.project(np.zeros((1, 3)))[..., 0].mean())
        bands = np.arange(rows) * _BANDS // rows
        # Motion differs between sectors of the orbit. Rings are the same in all, and differ between radii.
        partitions = (
            (evidence.sum(axis=3), (np.arange(views) * _SECTORS // views)[:, None] * _BANDS + bands),
            (
                evidence.sum(axis=1),
                (distances * _SECTORS / (distances.max() + 1)).astype(int) * _BANDS + bands[:, None],
            ),
        )
        variances = np.zeros(len(free))
        for products, parts in partitions:
            scores = np.array([np.bincount(parts.ravel(), product.ravel()) for product in products])
            variances += scores.shape[1] * (inverse @ scores).var(axis=1)
        return np.sqrt(variances)

    def extend_twists(
        self, estimate: Estimate, prior: MotionPrior, reader: Reader, cameras: Cameras, fitted: NDArray
    ) -> Floats:
        """Return twists for all of the scan's `cameras`, of which those at the indices `fitted` were fitted.

        The others are interpolated, and then matched with the volume one by one.
        """
        assert estimate.volume is not None
        everyone = np.arange(len(cameras))
        twists = np.column_stack([np.interp(everyone, fitted, part) for part in estimate.twists.T])
        others = np.setdiff1d(everyone, fitted)
        if not others.size:
            return twists
        predicted = self._prepare(estimate).project(estimate.volume)
        stationary = (self._level.images - predicted).mean(axis=0)
        precision = np.diag(CORRELATED_PIXELS * np.mean(self.residuals**2) / prior.jitter)
        for block in np.array_split(others, ceil_div(len(others), len(fitted))):
            images, start = reader.read_binned(block) - stationary, twists[block]
            for _ in range(_MATCHING_STEPS):
                placed = Estimate(estimate.errors, twists[block]).apply(cameras[block])
                projector = Projector(self.grid, placed.bin(*self._level.binning), self._device)
                residuals = self.band_pass.filter_each(images - projector.project(estimate.volume))
                own = self.band_pass.filter_each(projector.differentiate(estimate.volume)).reshape(
                    len(block), 6, -1
                )
                pulls = (
                    own @ residuals.reshape(len(block), -1, 1)
                    - precision @ (twists[block] - start)[..., None]
                )
                change = np.linalg.solve(own @ own.swapaxes(1, 2) + precision, pulls)[..., 0]
                twists[block] += change
                if np.abs(change[:, :3]).max() < 0.2 * self.grid.spacing_mm[0]:
                    break
        return twists
