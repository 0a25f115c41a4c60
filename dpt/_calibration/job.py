"""`dpt.calibrate`."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import warp as wp
from numpy.typing import ArrayLike

from dpt._arguments import Floats, flag
from dpt._calibration.cameras import ROLL, SHIFT, SLANT, TILT, Arc, Cameras, Frame, fit_frame
from dpt._calibration.fit import Estimate, Fit
from dpt._calibration.model import find_region
from dpt._calibration.motion import MotionPrior
from dpt._calibration.opposite_rays import polish_axis, search_axis
from dpt._calibration.reduction import Level, Reader, spread
from dpt._calibration.result import Calibration
from dpt._reconstruction.images import Images, check_images
from dpt._reconstruction.orbit import UnfitTrajectoryError
from dpt._runtime.devices import DeviceLike, resolve_device
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.geometry._views import as_views

_FITTED_VIEWS = 128
_FEWEST_VIEWS, _FEWEST_COLUMNS, _FEWEST_ROWS = 24, 24, 8
_WIDEST_GAP = np.radians(30)
# Decisions are taken on the first level that is this wide.
_DECIDING_COLUMNS = 48
_LEAST_AGREEMENT = 0.6
# One direction of rotation is believed if its mismatch is under this share of the other's.
_CLEAR_DIRECTION = 0.6
_LEAST_EXPLAINED = 0.75
# The tilt and the slant are sought only if this share of their effect differs between views, unlike a ring's.
_LEAST_VARIATION = 0.5
_MOST_STEPS, _SETTLED_PIXELS = 6, 0.03
_SIGNIFICANT = 3.0
# For the shift (in pixels of the deciding level) and the three angles: the largest standard error that still
# says that there is no error.
_PRECISE = np.array([0.25, *np.radians([0.2, 0.3, 0.6])])
# What the coarse volume and beam hardening add to each standard error, alike in all parts of a scan.
_MODEL_ERRORS = np.radians([0, 0.01, 0.04, 0.12])
# An error is left alone if it moves the image by less than about this many pixels.
_NEGLIGIBLE_PIXELS = 0.1
# Motion is believed if it leaves under this share of the misfit that a still object leaves.
_CLEAR_MOTION = 0.9
_NAMES = ("the axis's shift", "the roll", "the tilt", "the slant")


class _UntrustedError(Exception):
    """The scan does not support a calibration. The message says why."""


def calibrate(
    depths: ArrayLike, views: Iterable[View], *, motion: bool = False, device: DeviceLike = None
) -> Calibration:
    """Correct the views of a scan from its own projections, with no phantom.

    It finds the axis's shift, the detector's roll, tilt and slant, and the direction of rotation. What the scan
    does not show clearly is left alone. The volume stays where the given views put it, on average.

    Args:
        depths: Optical depths, (V, rows, columns), over at least half a turn. They may have rings, drift and
            beam hardening, and the object may be larger than the detector. An array on disk is read a view at
            a time.
        views: One for each image: cone, fan or parallel beams on a flat detector.
        motion: Also find a rigid motion of the object for each view. The views must be in order of time.
        device: By default CUDA when present, else the CPU.

    Returns:
        A `Calibration`, whose `views` go to `reconstruct`. If it is not `trusted`, they are the given ones,
        and `reason` says why.

    Raises:
        ContractError: For depths that are not finite or do not match the views, a cylindrical detector, or a
            mixture of cone and parallel beams.
    """
    listed, motion = as_views("views", views), flag("motion", motion)
    images = check_images("depths", depths, listed)
    if any(view.curvature for view in listed):
        raise ContractError(
            "views holds a CylindricalGeometry, and calibration needs a flat detector; "
            "resample the images onto a plane first"
        )
    try:
        frame = fit_frame(listed)
    except UnfitTrajectoryError as reason:
        raise ContractError(f"calibration needs one kind of beam, but {reason}") from None
    try:
        return _Job(images, listed, frame, resolve_device(device, None, None)).run(motion)
    except _UntrustedError as reason:
        return Calibration(listed, False, str(reason))


def _check_coverage(cameras: Cameras) -> Arc:
    arc = Arc.of(cameras)
    if arc.length < np.pi - max(arc.step / 2, 1e-3):
        raise _UntrustedError(
            f"the views cover {np.degrees(arc.length):.0f} degrees, and half a turn is needed"
        )
    if len(arc.order) < _FEWEST_VIEWS:
        raise _UntrustedError(f"the scan has {len(arc.order)} angles, and {_FEWEST_VIEWS} are needed")
    if (gap := np.diff(arc.angles).max()) > _WIDEST_GAP:
        raise _UntrustedError(
            f"the arc has a gap of {np.degrees(gap):.0f} degrees; calibrate one unbroken arc"
        )
    if cameras.shape[1] < _FEWEST_COLUMNS:
        raise _UntrustedError(
            f"the images are {cameras.shape[1]} pixels wide, and {_FEWEST_COLUMNS} are needed"
        )
    return arc


class _Job:
    """One calibration, as stages that each improve `_estimate`."""

    def __init__(self, images: Images, views: tuple[View, ...], frame: Frame, device: wp.Device) -> None:
        self._views, self._frame, self._device = views, frame, device
        self._all_cameras = frame.to_cameras(views)
        try:
            self._all_cameras.detectors.image_of(np.zeros(3))
        except UnfitTrajectoryError:
            raise _UntrustedError("the views do not go round the object, and half a turn is needed") from None
        self._arc = _check_coverage(self._all_cameras)
        self._chosen = np.union1d(spread(len(views), _FITTED_VIEWS - 2), self._arc.order[[0, -1]])
        if len(views) <= _FITTED_VIEWS:
            self._chosen = np.arange(len(views))
        self._reader = Reader(images, self._all_cameras, frame.transposed)
        self._levels = self._reader.read_levels(self._chosen)
        self._estimate = Estimate(np.zeros(4), np.zeros((len(self._chosen), 6)))
        self._prior: MotionPrior | None = None
        self._undetermined: list[str] = []
        self._unknown: set[int] = set()

    @property
    def _cameras(self) -> Cameras:
        return self._all_cameras[self._chosen]

    def _make_fit(self, level: Level) -> Fit:
        return Fit(level, self._cameras, self._region, self._device)

    def run(self, motion: bool) -> Calibration:
        if not np.ptp(self._levels[0].images, axis=2).any():
            raise _UntrustedError("the images are blank")
        is_reversed = self._search(motion)
        searched_shift = self._estimate.errors[SHIFT]
        self._region = find_region(
            self._estimate.apply(self._cameras).bin(*self._levels[0].binning), self._levels[0].images
        )
        free = [SHIFT, ROLL] if self._all_cameras.shape[0] >= _FEWEST_ROWS else [SHIFT]
        coarse = sum(level.images.shape[2] < _DECIDING_COLUMNS for level in self._levels[:-1])
        fits = [self._make_fit(level) for level in self._levels[: coarse + 1]]
        self._descend(fits, free, None)
        if angles := self._list_determinable_angles(fits[-1]):
            free += angles
            self._converge(fits[-1], free, None)
        if motion:
            self._try_motion(fits, free)
        explained = self._require_prediction()
        deviations = np.zeros(4)
        deviations[free] = np.hypot(fits[-1].measure_errors(self._estimate, free, 5), _MODEL_ERRORS[free])
        self._drop_insignificant([index for index in free if index in (TILT, SLANT)], deviations, coarse)
        free = [index for index in free if index in (SHIFT, ROLL) or self._estimate.errors[index]]
        fit = fits[-1]
        for level in self._levels[coarse + 1 :]:
            fit = self._make_fit(level)
            fit.start(self._estimate, 3)
        for _ in range(2 if self._prior else 1):
            fit.step(self._estimate, free, self._prior, 6)
        if self._prior is None and self._frame.irregularity is None:
            deviations[SHIFT] = self._polish(searched_shift, deviations[SHIFT])
        self._drop_insignificant([index for index in free if index in (SHIFT, ROLL)], deviations, coarse)
        twists = (
            None
            if self._prior is None
            else fit.extend_twists(self._estimate, self._prior, self._reader, self._all_cameras, self._chosen)
        )
        return self._report(explained, is_reversed, motion, twists)

    def _search(self, motion: bool) -> bool | None:
        """Place the axis roughly, and return whether the scan turned the other way."""
        if self._frame.irregularity is not None:
            self._undetermined.append(f"the direction of rotation, since {self._frame.irregularity}")
            return None
        given, other = search_axis(self._levels[-1], self._cameras)
        is_reversed = None
        if self._all_cameras.parallel:
            self._undetermined.append(
                "the direction of rotation, which in a parallel beam only mirrors the volume"
            )
        elif other.mismatch < _CLEAR_DIRECTION * given.mismatch and other.agreement >= _LEAST_AGREEMENT:
            is_reversed, given, self._all_cameras = True, other, self._all_cameras.reverse()
        elif given.mismatch < _CLEAR_DIRECTION * other.mismatch:
            is_reversed = False
        else:
            self._undetermined.append("the direction of rotation, since both fit about equally well")
        if given.agreement >= _LEAST_AGREEMENT:
            self._estimate.errors[SHIFT] = given.shift
        elif not motion and not self._arc.is_full:
            raise _UntrustedError(
                "no place for the axis makes opposite rays agree; check that the object is in view and stands "
                "out from the noise, and that the angles are right, or pass motion=True if it moved"
            )
        return is_reversed

    def _list_determinable_angles(self, fit: Fit) -> list[int]:
        """Return those of the tilt and the slant that this beam and this object can show at all."""
        if self._all_cameras.shape[0] < _FEWEST_ROWS:
            self._unknown |= {ROLL, TILT, SLANT}
            self._undetermined.append(f"the roll, the tilt and the slant, which need {_FEWEST_ROWS} rows")
        elif self._all_cameras.parallel:
            self._unknown.add(SLANT)
            self._undetermined.append("the slant, which in a parallel beam only scales the volume")
        angles = [index for index in (TILT, SLANT) if index not in self._unknown]
        for index, variation in zip(angles, fit.measure_variations(self._estimate, angles), strict=True):
            if variation < _LEAST_VARIATION:
                self._unknown.add(index)
                self._undetermined.append(
                    f"{_NAMES[index]}, since the object looks too much alike from all sides"
                )
        return [index for index in angles if index not in self._unknown]

    def _descend(self, fits: list[Fit], free: list[int], prior: MotionPrior | None) -> None:
        for fit in fits:
            fit.start(self._estimate, 6)
            # The coarsest level is too blurred for the tilt and the slant.
            self._converge(fit, free if fit is fits[-1] else free[:2], prior)

    def _converge(self, fit: Fit, free: list[int], prior: MotionPrior | None) -> None:
        """Take steps until they no longer move the images."""
        for _ in range(_MOST_STEPS):
            before = self._estimate.apply(self._cameras)
            fit.step(self._estimate, free, prior, 8)
            moved = self._measure_motion(before, self._estimate.apply(self._cameras)) / fit.units[SHIFT]
            if moved < _SETTLED_PIXELS:
                break

    def _try_motion(self, fits: list[Fit], free: list[int]) -> None:
        """Fit a motion, and keep it if it explains the images clearly better."""
        still, still_misfit, still_residuals = (
            replace(self._estimate),
            fits[-1].varying_misfit,
            fits[-1].residuals,
        )
        prior = MotionPrior(self._cameras, self._region.radius)
        self._descend(fits, free, prior)
        size = self._measure_motion(
            self._cameras.adjust(self._estimate.errors), self._estimate.apply(self._cameras)
        )
        if (
            fits[-1].varying_misfit < _CLEAR_MOTION * still_misfit
            and size > _NEGLIGIBLE_PIXELS * self._levels[-1].binning[1]
        ):
            self._prior = prior
        else:
            self._estimate, fits[-1].residuals = still, still_residuals

    def _measure_motion(self, first: Cameras, second: Cameras) -> float:
        """Return the mean distance in pixels between two images of points in the field of view."""
        halves = 0.3 * np.array(first.shape)[[1, 1, 0]] * first.pixel_mm[[0, 0, 1]]
        points = halves * (np.indices((3, 3, 3)).reshape(3, -1).T - 1) * (0.8, 0.8, 1)
        return float(np.linalg.norm(first.project(points) - second.project(points), axis=-1).mean())

    def _require_prediction(self) -> float:
        """Return the share of some views' detail that a volume fitted to the others predicts."""
        level, is_held = self._levels[0], np.arange(len(self._chosen)) % 8 == 4
        (fitted, estimate), (held, held_estimate) = (
            (
                Fit(
                    replace(level, images=level.images[part]), self._cameras[part], self._region, self._device
                ),
                Estimate(self._estimate.errors, self._estimate.twists[part]),
            )
            for part in (~is_held, is_held)
        )
        fitted.start(estimate, 16)
        held_estimate.volume = estimate.volume
        held.residuals = held.data - held.predict(held_estimate)
        if not held.misfit < 1 - _LEAST_EXPLAINED:
            raise _UntrustedError(
                f"a volume fitted to most views predicts {max(1 - held.misfit, 0):.0%} of the others' detail, and "
                f"{_LEAST_EXPLAINED:.0%} is needed; check that the object is in view and stands out from the "
                "noise, and that the angles and distances are right"
            )
        return 1 - held.misfit

    def _drop_insignificant(self, indices: list[int], deviations: Floats, level: int) -> None:
        rows, columns = self._all_cameras.shape
        precise = _PRECISE * [self._levels[level].binning[1], 1, 1, 1]
        negligible = _NEGLIGIBLE_PIXELS * np.array([1, 2 / max(rows, columns), 0, 0])
        for index in indices:
            if abs(self._estimate.errors[index]) > max(_SIGNIFICANT * deviations[index], negligible[index]):
                continue
            self._estimate.errors[index] = 0
            if deviations[index] > precise[index]:
                self._unknown.add(index)
                bound = (
                    f"{deviations[index]:.1f} pixels"
                    if index == SHIFT
                    else f"{np.degrees(deviations[index]):.1f} degrees"
                )
                self._undetermined.append(f"{_NAMES[index]}, whose standard error is {bound}")

    def _polish(self, searched_shift: float, deviation: float) -> float:
        """Place the axis by opposite rays where they beat the volume, and return its standard error."""
        errors, binning = self._estimate.errors, self._levels[-1].binning[1]
        # Without a full turn, a volume can take up most of a shift.
        if self._arc.is_full and binning <= 4:
            return deviation
        if not self._arc.is_full:
            errors[SHIFT], deviation = searched_shift, 0.05 * binning
        match = polish_axis(self._reader, self._all_cameras.adjust(errors), 2 * binning)
        if match.agreement < 0.9:
            return deviation
        errors[SHIFT] += match.shift
        return 0.0

    def _report(
        self, explained: float, is_reversed: bool | None, motion: bool, twists: Floats | None
    ) -> Calibration:
        errors, views = self._estimate.errors, self._views
        cameras, size = self._all_cameras.adjust(errors), 0.0 if motion else None
        if twists is not None:
            size, cameras = self._measure_motion(cameras, cameras.move(twists)), cameras.move(twists)
        if errors.any() or is_reversed or twists is not None:
            views = self._frame.to_views(cameras, views)
        sizes = [
            None if index in self._unknown else float(value)
            for index, value in enumerate([errors[0], *np.degrees(errors[1:])])
        ]
        return Calibration(
            views,
            True,
            f"a volume fitted to most views predicts {explained:.1%} of the others' coarse detail",
            *sizes,
            reversed=is_reversed,
            motion_pixels=size,
            motion=None if twists is None else self._frame.to_poses(twists),
            undetermined=tuple(self._undetermined),
        )
