"""The volume and the geometry, fitted together to band-passed depths."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import scipy.linalg
import warp as wp
from numpy.typing import NDArray

from dpt._arguments import Floats, ceil_div
from dpt._model.alignment import SLANT, adjust, find_equivalent_twists, to_poses
from dpt._model.coarse_volume import (
    STATIONARY_WEIGHT,
    BandPass,
    Region,
    Roughness,
    damp_stationary,
    make_support,
    resample,
)
from dpt._model.motion import FEWEST_ROWS, MotionPrior
from dpt._model.pyramid import Level
from dpt._scan import Stack
from dpt._solvers.evidence import Evidence, weigh_evidence
from dpt._solvers.gauss_newton import LargeBlock, dot, estimate_covariance, invert, solve_step
from dpt._solvers.projector import Projector
from dpt.geometry._trajectory import Trajectory

# Residuals are correlated between pixels and between views, so this many count as one measurement.
_CORRELATED_PIXELS = 30
_OUTLIER_RMS = 6
# The standard deviation of the angles' prior, which only keeps undetermined ones in bounds.
_LIKELY_ANGLE = np.radians(3)
_DIFFERENCE_PIXELS = 0.04
# What the coarse volume gets wrong imitates an error that removes up to this share of the misfit.
_LEAST_SHARE = 0.025
_SECTORS, _BANDS = 8, 4
_GAUGE_ITERATIONS = 5
_MATCHING_STEPS, _MATCHED_VOXELS = 4, 0.2


@dataclass
class Estimate:
    """The errors that all views share (4,), the twists of the object (V, 6), and the volume.

    `curved` is that of `adjust`.
    """

    errors: Floats
    twists: Floats
    volume: NDArray = field(default_factory=lambda: np.zeros((1, 1, 1), np.float32))
    curved: bool = False

    def apply(self, views: Trajectory, *, moves: bool = True) -> Trajectory:
        still = adjust(views, self.errors, curved=self.curved)
        return still.move(to_poses(self.twists)) if moves else still


def _lengthen(views: Trajectory) -> Trajectory:
    """Rays end at their pixels, so a detector near the axis is moved out along them."""
    if views.parallel:
        return views
    anchors = views.vectors[:, :1] * np.array([1, 1, 0, 0])[:, None]
    scale = max(2 * float(views.image_of(np.zeros(3))[2].max()), 1.0)
    return views.with_vectors(anchors + scale * (views.vectors - anchors))


def _measure_variation(images: NDArray) -> float:
    """Return the share of the images' energy that is not in their mean."""
    mean = images.mean(axis=0)
    return 1 - len(images) * dot(mean, mean) / (dot(images, images) + 1e-30)


class _Jacobian:
    """The derivatives of the filtered images.

    Args:
        shared: (K, V, pixels), by the errors that all views share.
        own: (V, 6, pixels), by each view's twist, before `damp_stationary`. (V, 0, pixels) holds them fixed.
    """

    def __init__(self, shared: NDArray, own: NDArray) -> None:
        self._shared, self._own = shared, own

    def apply(self, change: Floats) -> NDArray:
        shared, own = np.split(change.astype(np.float32), [len(self._shared)])
        images = np.tensordot(shared, self._shared, 1)
        if own.size:
            images += damp_stationary((own.reshape(-1, 1, 6) @ self._own)[:, 0])
        return images

    def transpose(self, images: NDArray) -> Floats:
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

    def __init__(self, level: Level, views: Trajectory, region: Region, device: wp.Device) -> None:
        self.level, self._views, self._device = level, views, device
        binned = views.bin(*level.binning)
        self._grid, self._band_pass = region.make_grid(binned), BandPass(binned.shape)
        self._support, self._projector = make_support(self._grid), self._prepare(binned)
        self._data = self.residuals = self._band_pass(level.images)
        rows, columns = binned.shape
        # For each shared error, the size that moves the image by about one of this level's pixels.
        self._units = np.array([level.binning[1], 4 / max(rows, columns), 4 / columns, 16 / columns])
        self._curvature, self._damping, self._last_change = 0.0, np.ones(4), np.zeros(4)

    @property
    def varying_misfit(self) -> float:
        """The residuals' energy, without the part that all views share, over the filtered images'."""
        misfit = dot(self.residuals, self.residuals) / dot(self._data, self._data)
        return misfit * _measure_variation(self.residuals)

    def measure_explained(self, estimate: Estimate) -> float:
        """Return the share of the filtered images' energy that an estimate explains."""
        residuals = self._data - self._predict(estimate)
        return 1 - dot(residuals, residuals) / (dot(self._data, self._data) + 1e-30)

    def measure_variations(self, estimate: Estimate, indices: Sequence[int]) -> dict[int, float]:
        """Return for some errors how much of their effect differs between views."""
        derivatives = self._differentiate_errors(estimate, indices, self._predict(estimate))
        return dict(zip(indices, map(_measure_variation, derivatives), strict=True))

    def _prepare(self, views: Trajectory) -> Projector:
        return Projector(self._grid, _lengthen(views), self._device, active_pose=True)

    def _place(self, estimate: Estimate) -> Trajectory:
        return estimate.apply(self._views).bin(*self.level.binning)

    def _aim(self, estimate: Estimate) -> Projector:
        self._projector.aim(views=_lengthen(self._place(estimate)).vectors)
        return self._projector

    def _predict(self, estimate: Estimate) -> NDArray:
        return self._band_pass(self._aim(estimate).apply(estimate.volume))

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
        variance = dot(residuals, residuals) / residuals.size
        limit = _OUTLIER_RMS * variance**0.5
        np.clip(residuals, -limit, limit, out=residuals)

        precision = np.diag([1e-6, *[_LIKELY_ANGLE**-2] * 3])[np.ix_(free, free)]
        values = estimate.errors[list(free)]
        if prior is not None:
            precision = scipy.linalg.block_diag(precision, prior.make_precision())
            values = np.append(values, estimate.twists)
        jacobian = self._differentiate(estimate, free, predicted, moves=prior is not None)
        noise = _CORRELATED_PIXELS * variance + 1e-30
        volume = self._model_volume(estimate, estimate.volume)
        step = solve_step(
            residuals, jacobian if values.size else None, noise * precision, values, volume, iterations
        )
        self.residuals, estimate.volume, change = step.residuals, step.values, step.change
        errors = np.zeros(4)
        errors[list(free)] = change[: len(free)]
        # The interpolation has kinks, about which a weakly determined error would swing for ever.
        self._damping[errors * self._last_change < 0] /= 2 if prior is None else 1
        estimate.errors, self._last_change = estimate.errors + self._damping * errors, errors
        if prior is not None:
            estimate.twists = estimate.twists + change[len(free) :].reshape(-1, 6)
            prior.learn(estimate.twists, noise * step.covariance[len(free) :, len(free) :])

    def _differentiate(
        self, estimate: Estimate, free: Sequence[int], predicted: NDArray, *, moves: bool
    ) -> _Jacobian:
        if not moves:
            own = np.zeros((len(predicted), 0, predicted[0].size), np.float32)
            return _Jacobian(self._differentiate_errors(estimate, free, predicted), own)
        own = self._differentiate_twists(self._aim(estimate), estimate.volume)[1]
        # Twists mimic all errors but the slant, so only the prior can tell them apart. If the two derivatives
        # were computed separately, the fit would run away along the slight difference between them.
        twists = find_equivalent_twists(estimate.apply(self._views), curved=estimate.curved).astype(
            np.float32
        )
        shared = [
            self._differentiate_errors(estimate, [index], predicted)[0]
            if index == SLANT
            else damp_stationary((twists[:, None, :, index] @ own)[:, 0])
            for index in free
        ]
        return _Jacobian(np.reshape(shared, (len(free), len(own), own.shape[2])).astype(np.float32), own)

    def _differentiate_twists(self, projector: Projector, volume: NDArray) -> tuple[NDArray, NDArray]:
        """Return the images, and the derivatives of each filtered image, (V, 6, pixels)."""
        images, derivatives = projector.differentiate(volume)
        derivatives = np.moveaxis(derivatives, -1, 1).astype(np.float32, order="C")
        return images, self._band_pass.filter_each(derivatives).reshape(len(images), 6, -1)

    def _differentiate_errors(self, estimate: Estimate, free: Sequence[int], predicted: NDArray) -> NDArray:
        """Return the derivatives of the `predicted` images, (K, V, pixels).

        A difference costs one projection, which is less than an exact derivative does.
        """
        derivatives = np.empty((len(free), *predicted.shape), np.float32)
        for images, index in zip(derivatives, free, strict=True):
            change = _DIFFERENCE_PIXELS * self._units * (np.arange(4) == index)
            changed = self._predict(replace(estimate, errors=estimate.errors + change))
            images[:] = (changed - predicted) / float(change[index])
        return derivatives.reshape(len(free), len(predicted), predicted[0].size)

    def _model_volume(self, estimate: Estimate, values: NDArray) -> LargeBlock:
        """Return the volume as a block of unknowns, with the estimate's views and edges."""
        projector, edges = self._aim(estimate), estimate.volume

        def apply(volume: NDArray) -> NDArray:
            return self._band_pass(projector.apply(volume))

        def transpose(images: NDArray) -> NDArray:
            return projector.transpose(self._band_pass(images)) * self._support

        if not self._curvature:
            descent = transpose(self._data - apply(edges))
            images, edges = apply(descent), edges if edges.any() else descent
            self._curvature = dot(images, images) / (dot(descent, descent) + 1e-30)
        roughness = Roughness(edges, self._curvature)
        return LargeBlock(values, apply, transpose, lambda volume: roughness(volume) * self._support)

    def weigh_motion(self, estimate: Estimate) -> Evidence:
        """Test whether the shift of each image, fitted to most of its columns, predicts the others."""
        predicted = self._band_pass.filter_each(self._aim(estimate).apply(estimate.volume))
        count, rows, _ = predicted.shape
        slopes = [np.gradient(predicted, axis=axis) for axis in ((2, 1) if rows >= FEWEST_ROWS else (2,))]
        images = np.stack([*slopes, self.residuals - self.residuals.mean(axis=0)], axis=1)
        zones = [
            part.reshape(count, len(slopes) + 1, -1) for part in np.array_split(images, _SECTORS, axis=3)
        ]
        products = np.array([zone @ zone.swapaxes(1, 2) for zone in zones], np.float64)
        return weigh_evidence(products[..., :-1, :-1], products[..., :-1, -1])

    def weigh_errors(self, estimate: Estimate, free: Sequence[int]) -> dict[int, tuple[float, bool]]:
        """Return for the `free` errors, after a step, the standard error and whether the scan shows them.

        Only the part of an error's effect that no volume can mimic says anything about it. Flaws of the scan
        are far from white noise, so the standard errors come from the disagreement among parts of the scan.
        """
        if not free:
            return {}
        effects = self._differentiate_errors(estimate, free, self._predict(estimate))
        effects = effects.reshape(-1, *self._data.shape)
        volume = self._model_volume(estimate, np.zeros_like(estimate.volume))
        for images in effects:
            images[:] = solve_step(images, large=volume, iterations=_GAUGE_ITERATIONS).residuals
        information = np.tensordot(effects, effects, ((1, 2, 3), (1, 2, 3))).astype(np.float64)
        inverse = invert(
            information + np.diag(1e-9 * dot(self._data, self._data) / self._units[list(free)] ** 2)
        )
        # What is left of each effect once the other errors have explained all that they can.
        effects = np.tensordot((inverse / np.diag(inverse)[:, None]).astype(np.float32), effects, 1)
        count, rows, columns = self._data.shape
        distances = np.abs(np.arange(columns) - self._place(estimate).image_of(np.zeros(3))[1].mean())
        bands = np.arange(rows)[:, None] * _BANDS // rows
        sectors = np.arange(count)[:, None, None] * _SECTORS // count
        radii = (distances * _SECTORS / (distances.max() + 1)).astype(int)
        # Motion differs between sectors of the orbit. Rings are the same in all, and differ between radii.
        partitions = [
            np.broadcast_to(part * _BANDS + bands, self._data.shape).ravel() for part in (sectors, radii)
        ]
        found, least_gain = {}, _LEAST_SHARE * dot(self.residuals, self.residuals)
        for index, effect in zip(free, effects, strict=True):
            size, variance, is_shown = estimate.errors[index], 0.0, True
            for parts in partitions:
                normals, gradients = (
                    np.bincount(parts, (effect * other).ravel()).astype(float)
                    for other in (effect, self.residuals)
                )
                variance += estimate_covariance(
                    np.array([[1 / (normals.sum() + 1e-30)]]), gradients[:, None]
                ).item()
                evidence = weigh_evidence(normals[:, None, None], (gradients + size * normals)[:, None])
                is_shown = is_shown and evidence.is_shown and evidence.gain > least_gain
            found[index] = float(np.sqrt(variance)), is_shown
        return found

    def extend_twists(
        self, estimate: Estimate, prior: MotionPrior, finest: Stack, views: Trajectory, fitted: NDArray
    ) -> Floats:
        """Return twists for all of the scan's `views`, which have the shared errors already.

        Those that are not among the `fitted` indices are interpolated, and then matched with the volume.
        """
        everyone, binning = np.arange(len(views)), self.level.binning
        twists = np.column_stack([np.interp(everyone, fitted, part) for part in estimate.twists.T])
        others = np.setdiff1d(everyone, fitted)
        if not others.size:
            return twists
        stationary = (self.level.images - self._aim(estimate).apply(estimate.volume)).mean(axis=0)
        precision = np.diag(_CORRELATED_PIXELS * np.mean(self.residuals**2) / prior.jitter)
        for block in np.array_split(others, ceil_div(len(others), len(fitted))):
            images, start = finest[block] - stationary, twists[block]
            projector = self._prepare(views[block].bin(*binning))
            for _ in range(_MATCHING_STEPS):
                projector.aim(
                    views=_lengthen(views[block].move(to_poses(twists[block])).bin(*binning)).vectors
                )
                predicted, own = self._differentiate_twists(projector, estimate.volume)
                residuals = self._band_pass.filter_each(images - predicted).reshape(len(block), -1, 1)
                gradients = own @ residuals - precision @ (twists[block] - start)[..., None]
                change = np.linalg.solve(own @ own.swapaxes(1, 2) + precision, gradients)[..., 0]
                twists[block] += change
                if np.abs(change[:, :3]).max() < _MATCHED_VOXELS * self._grid.spacing_mm[0]:
                    break
        return twists
