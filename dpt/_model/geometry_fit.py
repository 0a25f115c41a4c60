"""The volume and the geometry, fitted together to band-passed depths."""

import math
from copy import copy
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
import scipy.linalg
import warp as wp
from numpy.typing import NDArray
from scipy import ndimage

from dpt._arguments import Floats
from dpt._model import alignment
from dpt._model.alignment import SHIFT, SLANT, adjust, measure_distance
from dpt._model.coarse_volume import STATIONARY_WEIGHT, BandPass, Region, damp_stationary, make_penalty
from dpt._model.motion import FEWEST_ROWS, Motion
from dpt._model.pyramid import Level
from dpt._scan import Stack
from dpt._solvers.evidence import Evidence, weigh_evidence, weigh_predictions
from dpt._solvers.gauss_newton import LargeBlock, dot, invert, solve_step
from dpt._solvers.projector import Projector
from dpt.geometry._trajectory import Trajectory

# Residuals are correlated between pixels and between views, so this many count as one measurement.
_CORRELATED_PIXELS = 30
_OUTLIER_RMS = 6
# The standard deviations of the errors' prior, which only keeps undetermined ones in bounds.
_LIKELY_ERRORS = np.array([1e3, *np.radians([3, 3, 3])])
# This angle, over the number of columns, slants the ends of the rows by a small part of a pixel.
_SLANT_STEP = 0.64
#: A fit has settled when a step moves the images by less than this many of its level's pixels.
SETTLED_PIXELS = 0.03
_MOST_STEPS, _MOST_FIRST_STEPS = 5, 8
# What the coarse volume gets wrong imitates an error that removes up to this share of the misfit.
_LEAST_SHARE = 0.025
_SECTORS, _BANDS = 8, 4
_GAUGE_ITERATIONS = 5
_MATCHING_STEPS, _MATCHED_VOXELS = 4, 0.2


def _measure_variation(images: NDArray) -> float:
    """Return the share of the images' energy that is not in their mean."""
    mean = images.mean(axis=0)
    return 1 - len(images) * dot(mean, mean) / (dot(images, images) + 1e-30)


class _Jacobian(NamedTuple):
    """The derivatives of the filtered images by K unknowns.

    Attributes:
        own: (V, N, pixels), by N ways in which a view can change, before `damp_stationary`.
        basis: (V, N, K), how far each unknown changes each view in those ways.
    """

    own: NDArray
    basis: Floats

    def apply(self, change: Floats) -> NDArray:
        return damp_stationary(((self.basis @ change).astype(np.float32)[:, None] @ self.own)[:, 0])

    def transpose(self, images: NDArray) -> Floats:
        products = self.own @ damp_stationary(images).reshape(len(images), -1, 1)
        return np.tensordot(products[..., 0], self.basis, 2)

    def make_normal_matrix(self) -> Floats:
        own, basis, views = self.own, self.basis, ((0, 1), (0, 1))
        sums = np.tensordot(basis.astype(np.float32), own, views)
        stationary = (1 - STATIONARY_WEIGHT**2) / len(own) * (sums @ sums.T)
        return np.tensordot(basis, own @ own.swapaxes(1, 2) @ basis, views) - stationary


class Fit:
    """An estimate, and the level that it is fitted to. No array changes in place, so a copy is a rival.

    Args:
        views: All of the scan's, flat and upright. `curved` is that of `adjust`.

    Attributes:
        errors: (4,), those that all views share.
        twists: (V, 6), the object's poses. They are fitted if there is a `motion`.
        residuals: The filtered images that the last step left unexplained.
        last_step: How far it moved the images, in the level's pixels.
    """

    def __init__(self, views: Trajectory, errors: Floats, level: Level, curved: bool, on: wp.Device) -> None:
        self._all_views, self._curved, self._device = views, curved, on
        self.errors, self.twists, self.last_step = errors, np.zeros((len(views), 6)), 0.0
        self.motion: Motion | None = None
        self._region = Region.of(adjust(views[level.chosen], errors).bin(*level.binning), level.images)
        self._volume = np.zeros((1, 1, 1), np.float32)
        self._look_at(level)

    def _look_at(self, level: Level) -> None:
        self.level, self._views = level, self._all_views[level.chosen]
        binned = self._views.bin(*level.binning)
        self._grid, self._support = self._region.make_grid(binned)
        if self._volume.shape != self._grid.shape:
            factors = np.divide(self._grid.shape, self._volume.shape)
            self._volume = ndimage.zoom(self._volume, factors, order=1, mode="nearest", grid_mode=True)
        self._volume, self._band_pass = self._volume * self._support, BandPass(binned.shape)
        self._projector = Projector(self._grid, binned, self._device, active_pose=True)
        self._data = self.residuals = self._band_pass(level.images)
        self._curvature, self._damping, self._last_change = 0.0, np.ones(4), np.zeros(4)

    def on(self, level: Level, iterations: int = 0) -> Self:
        """Return the fit to another level, after so many iterations on the volume alone."""
        fit = copy(self)
        fit._look_at(level)
        if iterations:
            step = solve_step(fit._find_residuals(), large=fit._model_volume(), iterations=iterations)
            fit._volume, fit.residuals = step.values, step.residuals
        return fit

    def with_motion(self, errors: Floats, free: list[int], *, turns: bool) -> Self:
        """Return the fit of an object that moves, with rotations or without."""
        fit = copy(self)
        fit.motion = Motion(self._all_views, self.level.chosen, self._region.radius, turns=turns)
        fit.errors, fit.twists = errors, self.twists * np.isin(range(6), fit.motion.axes)
        fit.converge(free)
        return fit

    def place(self, slant: float = 0.0) -> Trajectory:
        """Return the level's views at the scan's own size, with the errors, the motion and more slant."""
        still = adjust(self._views, self.errors + slant * np.eye(4)[SLANT], curved=self._curved)
        return still.move(alignment.to_poses(self.twists[self.level.chosen])) if self.twists.any() else still

    def _aim(self, slant: float = 0.0) -> Projector:
        views = self.place(slant).bin(*self.level.binning)
        # Rays end at their pixels, so a detector near the axis is moved out along them.
        scale = 1 if views.parallel else max(2 * views[:1].image_of(np.zeros(3))[2][0], 1)
        anchors = views.vectors[:, :1] * np.array([1, 1, 0, 0])[:, None]
        self._projector.aim(views=anchors + scale * (views.vectors - anchors))
        return self._projector

    def _find_residuals(self) -> NDArray:
        return self._data - self._band_pass(self._aim().apply(self._volume))

    @property
    def misfit(self) -> float:
        """The residuals' energy, without the part that all views share."""
        return dot(self.residuals, self.residuals) * _measure_variation(self.residuals)

    def measure_explained(self) -> float:
        """Return the share of the filtered images' energy that the estimate explains."""
        return 1 - np.square(self._find_residuals()).sum() / (dot(self._data, self._data) + 1e-30)

    def measure_motion(self) -> float:
        """Return how far the motion moves the images beyond any shift of the axis, in the scan's pixels."""
        still, moved = adjust(self._views, self.errors, curved=self._curved), self.place()
        return measure_distance(still.crop(0, -alignment.split_motion(still, moved)[0]), moved)

    def find_steady(self, free: list[int]) -> list[int]:
        """Return the errors whose effect is mostly the same in all views, as that of rings is."""
        effects = map(self._differentiate(free)[1].apply, np.eye(len(free)))
        return [index for index in free if _measure_variation(next(effects)) < 0.5]

    def _differentiate(self, free: list[int]) -> tuple[NDArray, _Jacobian]:
        """Return the images, and their derivatives by some errors, through those by each view's twist.

        Twists mimic all errors but the slant, so only a prior can tell them apart. If the two derivatives
        were computed separately, a fit would run away along the slight difference between them.
        """
        images, own = self._aim().differentiate(self._volume)
        own = np.moveaxis(own, -1, 1)
        basis = alignment.find_equivalent_twists(self.place(), curved=self._curved)
        if SLANT in free:
            step = _SLANT_STEP / images.shape[2]
            own = np.append(own, (self._aim(step).apply(self._volume) - images)[:, None] / step, axis=1)
            basis = np.pad(basis * (np.arange(4) != SLANT), ((0, 0), (0, 1), (0, 0)))
            basis[:, -1, SLANT] = 1
        own = self._band_pass.filter_each(own.astype(np.float32, order="C"))
        return images, _Jacobian(own.reshape(*own.shape[:2], -1), basis[..., free])

    def converge(self, free: list[int]) -> None:
        """Take steps until they settle. A motion that starts from nothing may take more."""
        # A volume takes longer to settle where most lines are measured once.
        is_redundant = self._views.arc.is_full and alignment.find_open_sides(self._views).all()
        for _ in range(_MOST_FIRST_STEPS if self.motion and not self.twists.any() else _MOST_STEPS):
            self.step(free, 6 if is_redundant else 8)
            if self.last_step < SETTLED_PIXELS:
                break

    def step(self, free: list[int], iterations: int) -> None:
        """Improve the volume, the `free` errors and the motion."""
        before, motion, count = self.place(), self.motion, len(free)
        images, jacobian = self._differentiate(free)
        precision, values = np.diag(_LIKELY_ERRORS[free] ** -2), self.errors[free]
        if motion:
            cosines = motion.cosines[self.level.chosen]
            waves = np.kron(cosines[:, None], np.eye(jacobian.own.shape[1])[:, motion.axes])
            jacobian = _Jacobian(jacobian.own, np.append(jacobian.basis, waves, axis=2))
            precision = scipy.linalg.block_diag(precision, motion.make_precision())
            values = np.append(values, cosines.T @ self.twists[np.ix_(self.level.chosen, motion.axes)])
        residuals = self._data - self._band_pass(images)
        rms = (dot(residuals, residuals) / residuals.size) ** 0.5
        np.clip(residuals, -_OUTLIER_RMS * rms, _OUTLIER_RMS * rms, out=residuals)
        noise = _CORRELATED_PIXELS * rms**2 + 1e-30
        step = solve_step(residuals, jacobian, noise * precision, values, self._model_volume(), iterations)
        self.residuals, self._volume = step.residuals, step.values
        change = step.change[:count] @ np.eye(4)[free]
        if motion:
            sizes = (values + step.change)[count:]
            motion.learn(sizes, noise * np.diag(step.covariance)[count:])
            self.twists = motion.cosines @ sizes.reshape(motion.variances.shape) @ np.eye(6)[motion.axes]
        else:
            # The interpolation has kinks, about which a weakly determined error would swing for ever.
            self._damping = self._damping / (1 + (change * self._last_change < 0))
        self.errors, self._last_change = self.errors + self._damping * change, change
        self.last_step = measure_distance(before, self.place()) / self.level.binning[1]

    def _model_volume(self) -> LargeBlock:
        """Return the volume as a block of unknowns, with the estimate's views and edges."""
        projector, edges = self._aim(), self._volume

        def apply(volume: NDArray) -> NDArray:
            return self._band_pass(projector.apply(volume))

        def transpose(images: NDArray) -> NDArray:
            return projector.transpose(self._band_pass(images)) * self._support

        if not self._curvature:
            descent = transpose(self._data - apply(edges))
            images, edges = apply(descent), edges if edges.any() else descent
            self._curvature = dot(images, images) / (dot(descent, descent) + 1e-30)
        return LargeBlock(self._volume, apply, transpose, make_penalty(edges, self._curvature, self._support))

    def weigh_motion(self) -> Evidence:
        """Test whether the shift of each image, fitted to most of its columns, predicts the others."""
        predicted = self._band_pass.filter_each(self._aim().apply(self._volume))
        slopes = [np.gradient(predicted, axis=k) for k in (2, 1) if predicted.shape[k] >= FEWEST_ROWS]
        images = np.stack([*slopes, self.residuals - self.residuals.mean(axis=0)], axis=1)
        zones = [part.reshape(*images.shape[:2], -1) for part in np.array_split(images, _SECTORS, axis=3)]
        products = np.array([zone @ zone.swapaxes(1, 2) for zone in zones], np.float64)
        return weigh_evidence(products[..., :-1, :-1], products[..., :-1, -1])

    def weigh_errors(self, free: list[int]) -> dict[int, tuple[float, bool]]:
        """Return for the `free` errors, after a step, the standard error and whether the scan shows them.

        Only the part of an error's effect that no volume can mimic says anything about it. Flaws of the scan
        are far from white noise, so the standard errors come from the disagreement among parts of the scan.
        """
        count, rows, columns = shape = self._data.shape
        jacobian = self._differentiate(free)[1]
        volume = replace(self._model_volume(), values=0 * self._volume)
        effects = np.zeros((len(free), self._data.size), np.float32)
        for effect, unit in zip(effects, np.eye(len(free)), strict=True):
            images = jacobian.apply(unit).reshape(shape)
            effect[:] = solve_step(images, large=volume, iterations=_GAUGE_ITERATIONS).residuals.ravel()
        inverse = invert(effects @ effects.T + 1e-20 * np.eye(len(free)))
        # What is left of each effect once the other errors have explained all that they can.
        effects = (inverse / np.diag(inverse)[:, None]).astype(np.float32) @ effects
        middle = self.place().image_of(np.zeros(3))[1].mean() / self.level.binning[1]
        distances = np.abs(np.arange(columns) - middle)
        # Motion differs between sectors of the orbit. Rings are the same in all, and differ between radii.
        sectors, radii = np.arange(count)[:, None, None] / count, distances / (distances.max() + 1)
        bands = np.arange(rows)[:, None] * _BANDS // rows + np.zeros(shape, int)
        partitions = [((_SECTORS * part).astype(int) * _BANDS + bands).ravel() for part in (sectors, radii)]
        found, least_gain = {}, _LEAST_SHARE * dot(self.residuals, self.residuals)
        for index, effect in zip(free, effects, strict=True):
            # Each part's own estimate of the error, times its weight, and that weight.
            products = effect * [self.residuals.ravel() + self.errors[index] * effect, effect]
            tests = [weigh_predictions(*(np.bincount(parts, p) for p in products)) for parts in partitions]
            is_large = tests[0].confirmed ** 2 * dot(effect, effect) > least_gain
            # Any rotation of the object has a part that is the same as an angle.
            turning = self.twists[:, 3:].std() / 3 * (index != SHIFT)
            deviation = math.hypot(*(test.error for test in tests), turning)
            found[index] = deviation, is_large and all(test.differs_from(0) for test in tests)
        return found

    def match_other_views(self, finest: Stack, motion: Motion) -> None:
        """Improve the twists of the views that were not fitted, by matching their images with the volume."""
        others, level = np.setdiff1d(np.arange(len(self.twists)), self.level.chosen), self.level
        stationary = (level.images - self._aim().apply(self._volume)).mean(axis=0)
        precision = np.diag(_CORRELATED_PIXELS * np.mean(self.residuals**2) / motion.variances[-1])
        for first in range(0, len(others), len(level.chosen)):
            block = others[first : first + len(level.chosen)]
            fit = self.on(Level(finest[block] - stationary, block, level.binning))
            start = self.twists[where := np.ix_(block, motion.axes)]
            for _ in range(_MATCHING_STEPS):
                predicted, jacobian = fit._differentiate([])
                residuals = self._band_pass.filter_each(fit.level.images - predicted)
                own = jacobian.own[:, motion.axes]
                gradients = own @ residuals.reshape(len(block), -1, 1)
                gradients -= precision @ (self.twists[where] - start)[..., None]
                change = np.linalg.solve(own @ own.swapaxes(1, 2) + precision, gradients)[..., 0]
                self.twists[where] += change
                if np.abs(change[:, :2]).max() < _MATCHED_VOXELS * self._grid.spacing_mm[0]:
                    break
