"""`dpt.calibrate`, as stages that each improve one estimate."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import numpy as np
import warp as wp
from numpy.typing import ArrayLike

from dpt._arguments import Floats, flag
from dpt._calibration.checks import UntrustedError, check_contrast, check_coverage
from dpt._calibration.findings import LIKELIER, NEGLIGIBLE_PIXELS, Findings, is_offset
from dpt._calibration.mirror_images import fit_roll
from dpt._calibration.result import Calibration
from dpt._calibration.search import LEAST_AGREEMENT, NEAR, search_axis
from dpt._model.alignment import (
    ROLL,
    SHIFT,
    SLANT,
    TILT,
    adjust,
    measure_distance,
    reverse,
    split_motion,
    to_poses,
    to_world,
)
from dpt._model.coarse_volume import Region, find_region
from dpt._model.geometry_fit import Estimate, Fit
from dpt._model.motion import MotionPrior
from dpt._model.pyramid import read_levels, spread
from dpt._model.trials import suits_fdk
from dpt._model.zingers import remove_zingers
from dpt._reconstruction.opposite_rays import Match, polish_axis
from dpt._reconstruction.rebinning import Rebinning
from dpt._runtime.devices import DeviceLike, resolve_device
from dpt._scan import Scan, Stack, as_scan
from dpt.contracts import ContractError, ResultNotice
from dpt.geometry import View
from dpt.geometry._trajectory import Trajectory, UnfitTrajectoryError

_FEWEST_VIEWS, _FITTED_VIEWS = 24, 128
# Decisions are taken on the first level that is this wide.
_DECIDING_COLUMNS = 48
_TRIED_AGREEMENT, _POLISHING_AGREEMENT = 0.2, 0.9
# The standard error of a match of opposite rays, in their pixels.
_MATCHING_ERROR = 0.05
_LEAST_EXPLAINED = 0.75
# The tilt and the slant are sought only if this share of their effect differs between views, unlike a ring's.
_LEAST_VARIATION = 0.5
_MOST_STILL_STEPS, _MOST_MOVING_STEPS, _SETTLED_PIXELS = 5, 8, 0.03
# A still object's fit has gone astray if its last step is longer than this, or it needs a larger angle.
_UNSETTLED_PIXELS, _LARGEST_ANGLE = 0.2, np.radians(10)
# Motion is believed if it leaves under this share of a still object's misfit: on a level that is coarser than
# the deciding one, and on that one.
_GROSS_MOTION, _CLEAR_MOTION = 0.5, 0.9
_HINTED_MOTION = 0.15
# Rotations that move the images by more than this many of the deciding level's pixels are real.
_SLIGHT_TURNS = 0.3
# A motion of this many of those pixels gets more steps.
_LARGE_MOTION, _STRAIGHTENING_STEPS = 0.6, 6
# On a full turn, the volume places the axis well enough unless its pixels are binned more than this.
_POLISHED_BINNING = 4


def calibrate(
    depths: ArrayLike | Scan,
    views: Iterable[View] | None = None,
    *,
    motion: bool = False,
    device: DeviceLike = None,
) -> Calibration:
    """Correct the views of a scan from its own projections, with no phantom.

    It finds the axis's shift, the detector's roll, tilt and slant, and the direction of rotation. What the
    scan does not show clearly is left alone. The volume stays where the given views put it, on average.

    Args:
        depths: Optical depths, (V, rows, columns), over at least half a turn. They may have rings, drift and
            beam hardening, and the object may be larger than the detector. An array on disk is read a view at
            a time. A scan may stand for the depths and the views.
        views: One for each image, on one orbit: cone, fan or parallel beams, on flat or cylindrical
            detectors.
        motion: Also find a rigid motion of the object for each view. The views must be in order of time.
        device: By default CUDA when present, else the CPU.

    Returns:
        A `Calibration`, whose `views` go to `reconstruct`. If it is not `trusted`, they are the given ones,
        and `reason` says why.

    Raises:
        ContractError: For depths that are not finite or do not match the views, or views of several kinds.
    """
    scan, sought = as_scan(depths, views), {"geometry", "motion"} if flag("motion", motion) else {"geometry"}
    cleaned, _ = remove_zingers(Scan(scan.depths, scan.views), False)
    return calibrate_scan(cleaned, sought, set(), resolve_device(device), for_fdk=False)


def calibrate_scan(
    scan: Scan, sought: set[str], asserted: set[str], device: wp.Device, *, for_fdk: bool
) -> Calibration:
    """Look for "geometry" and "motion", if they are `sought`. What is `asserted` is kept without a test."""
    try:
        found = _Job(scan, sought, asserted, device).run()
    except UntrustedError as reason:
        return Calibration(scan.views, False, str(reason))
    if (
        not for_fdk
        or found.views == scan.views
        or suits_fdk(Trajectory.of(found.views))
        or not suits_fdk(scan.trajectory)
    ):
        return found
    advice = "FDK cannot follow; an iterative method can"
    if found.motion is None:
        return Calibration(scan.views, False, f"the views that fit best are ones that {advice}")
    still = calibrate_scan(scan, sought - {"motion"}, asserted, device, for_fdk=True)
    clause = f"a motion of {found.motion_pixels:.1f} pixels, which {advice}"
    warnings.warn(ResultNotice(f"the volume is blurred by {clause}"), stacklevel=5)
    return replace(still, undetermined=(clause, *still.undetermined))


class _Job:
    """Works on flat images in the frame of their orbit. Those of a cylindrical detector are rebinned."""

    def __init__(self, scan: Scan, sought: set[str], asserted: set[str], device: wp.Device) -> None:
        self._given, self._asserted, self._device = scan.trajectory, asserted, device
        self._seeks_motion = "motion" in sought and len(scan.views) >= _FEWEST_VIEWS
        try:
            self._flat = self._given.flatten()
            views = self._all_views = self._flat.upright()
        except UnfitTrajectoryError as error:
            raise ContractError(f"views cannot be calibrated, because {error}") from None
        check_coverage(views)
        curved, self._fitted = self._given.curved, np.arange(len(views))
        if len(views) > _FITTED_VIEWS:
            # An arc's only opposite rays are at its ends.
            self._fitted = np.union1d(spread(len(views), _FITTED_VIEWS - 2), views.arc.order[[0, -1]])
        depths = Stack.of(Rebinning(self._given).wrap(scan.depths) if curved else scan.depths)
        self._depths = depths.transpose() if self._flat.axis.transposed else depths
        self._levels, self._finest = read_levels(self._depths, views, self._fitted)
        check_contrast(self._levels[0].images[np.argsort(views.angles[self._fitted])])

        self._findings = Findings(views, curved=curved, aligns="geometry" in sought)
        self._estimate = Estimate(np.zeros(4), np.zeros((len(self._fitted), 6)), curved=curved)
        # There is a prior once the object is known to move.
        self._prior: MotionPrior | None = None
        self._last_step = 0.0
        self._match, self._reversed = Match(), None
        if "geometry" in sought:
            self._match, self._reversed, reason = search_axis(self._levels[-1], views[self._fitted])
            if self._reversed is None:
                self._findings.undetermined.append(f"the direction of rotation, {reason}")
        self._all_views = reverse(views) if self._reversed else views
        self._views = self._all_views[self._fitted]

    def _trust_opposite_rays(self) -> Calibration:
        """Place the axis of a scan whose views are too few for a volume."""
        findings, errors = self._findings, self._estimate.errors
        if self._match.agreement < _POLISHING_AGREEMENT:
            raise UntrustedError(f"no place for the axis makes opposite rays agree; {self._advise()}")
        if findings.free[1:]:
            findings.give_up(findings.free[1:], f"since the scan has fewer than {_FEWEST_VIEWS} views")
        errors[SHIFT] = self._match.shift
        # The opposite of a ray lies between two views, which are far apart.
        deviation = self._polish_shift(_MATCHING_ERROR * self._levels[-1].binning[1])
        findings.judge(SHIFT, errors, 2 * deviation, True, self._levels[-1].binning[1])
        return self._report(None, f"opposite rays agree to {self._match.agreement:.1%}")

    def run(self) -> Calibration:
        findings, views, match = self._findings, self._all_views, self._match
        if len(views.arc.order) < _FEWEST_VIEWS:
            return self._trust_opposite_rays()
        is_searched = SHIFT in findings.free and views.axis.irregularity is None
        if (
            is_searched
            and match.agreement < LEAST_AGREEMENT
            and not (self._seeks_motion or views.arc.is_full)
        ):
            raise UntrustedError(f"no place for the axis makes opposite rays agree; {self._advise()}")
        self._estimate.errors[SHIFT] = self._choose_start(match)
        if views.parallel and not views.arc.is_full and ROLL in findings.free:
            self._fix_roll()
        self._region = self._find_region(self._estimate)
        count = 1 + sum(level.images.shape[2] < _DECIDING_COLUMNS for level in self._levels[:-1])
        for index, level in enumerate(self._levels[:count]):
            fit = Fit(level, self._views, self._region, self._device)
            fit.start(self._estimate, 6)
            if index == 0:
                self._give_up_symmetric_angles(fit)
            self._fit_level(fit, decides=index == count - 1)
        self._try_without_turns(fit)
        explained = self._require_prediction()
        self._require_convergence()

        binning = self._levels[count - 1].binning[1]
        tests = fit.weigh_errors(self._estimate, findings.free)
        for index in findings.free[1:]:
            findings.judge(index, self._estimate.errors, *tests[index], binning)
        # A large motion leaves the volume distorted, which small steps undo after the images have settled.
        is_shaken = self._measure_motion() > _LARGE_MOTION * binning
        for _ in range(_STRAIGHTENING_STEPS if is_shaken else 0):
            fit.step(self._estimate, findings.free, self._prior, 8)
        # A still object's few errors gain nothing from the step from two pixels to one.
        if count < len(self._levels) and (self._prior or binning > 2):
            fit = Fit(self._levels[-1], self._views, self._region, self._device)
            fit.start(self._estimate, 3)
        for _ in range(3 if is_shaken else 2 if self._prior else 1):
            fit.step(self._estimate, findings.free, self._prior, 6)
        if SHIFT in findings.free:
            least = _MATCHING_ERROR * binning * (1 if is_offset(views) else 0.25)
            deviation = self._polish_shift(max(tests[SHIFT][0], least))
            findings.judge(
                SHIFT, self._estimate.errors, deviation, True, binning, "geometry" in self._asserted
            )
        reason = f"a volume fitted to most views predicts {explained:.1%} of the others' coarse detail"
        return self._report(fit, reason)

    def _fix_roll(self) -> None:
        """Take the roll from opposite views, or else leave it to the volume and say what that costs."""
        findings, errors, binning = self._findings, self._estimate.errors, self._levels[-1].binning
        found = fit_roll(self._finest, self._all_views, errors, binning)
        if found is None:
            findings.undetermined.append(
                "the roll to better than a third of its size, since the parallel beam makes no full turn and "
                "opposite views are no mirror images"
            )
            return
        errors[ROLL], deviation = found
        findings.judge(ROLL, errors, deviation, True, binning[1])
        findings.free = [index for index in findings.free if index != ROLL]

    def _find_region(self, estimate: Estimate) -> Region:
        coarsest = self._levels[0]
        placed = estimate.apply(self._views).bin(*coarsest.binning)
        return find_region(placed, coarsest.images)

    def _choose_start(self, match: Match) -> float:
        """Return the shift to start from. A doubtful match must fit a volume better than the given axis."""
        coarsest = self._levels[0]
        if match.agreement >= LEAST_AGREEMENT:
            return match.shift
        if match.agreement >= _TRIED_AGREEMENT and is_offset(self._views):
            # A volume fits the better the fewer lines are measured twice, so it is no judge here.
            return match.shift if abs(match.shift) < NEAR * self._views.columns else 0.0
        if match.agreement < _TRIED_AGREEMENT or abs(match.shift) < coarsest.binning[1]:
            return 0.0

        def measure_misfit(shift: float) -> float:
            estimate = replace(self._estimate, errors=shift * np.eye(4)[SHIFT])
            fit = Fit(coarsest, self._views, self._find_region(estimate), self._device)
            fit.start(estimate, 8)
            return fit.varying_misfit

        return min(0.0, match.shift, key=measure_misfit)

    def _advise(self) -> str:
        advice = "check that the object is in view and stands out from the noise, and that the angles and "
        return (
            advice + "distances are right" + ("" if self._seeks_motion else "; if it moved, pass motion=True")
        )

    def _give_up_symmetric_angles(self, fit: Fit) -> None:
        angles = [index for index in self._findings.free if index in (TILT, SLANT)]
        variations = fit.measure_variations(self._estimate, angles)
        if hidden := [index for index in angles if variations[index] < _LEAST_VARIATION]:
            self._findings.give_up(hidden, "since the object looks too much alike from all sides")

    def _fit_level(self, fit: Fit, *, decides: bool) -> None:
        """Converge on one level, and keep a motion if it explains the images clearly better."""
        # A coarser level is too blurred for the slant.
        free = [index for index in self._findings.free if decides or index != SLANT]
        start = self._estimate.errors
        self._converge(fit, free, self._prior)
        if self._prior or not self._seeks_motion:
            return
        is_asserted = "motion" in self._asserted
        evidence = fit.weigh_motion(self._estimate)
        # The volume takes up much of a motion, above all of lines that are measured once, so a hint will do.
        is_hinted = decides and (evidence.confirmed > _HINTED_MOTION or is_offset(self._views))
        if not (is_asserted or is_hinted or evidence.is_shown):
            return
        still, still_misfit, still_residuals = replace(self._estimate), fit.varying_misfit, fit.residuals
        if self._last_step > _SETTLED_PIXELS:
            # A large motion leads the still fit astray.
            self._estimate.errors = start
        prior = MotionPrior(self._views, self._region.radius)
        self._converge(fit, free, prior)
        is_clear = fit.varying_misfit < (_CLEAR_MOTION if decides else _GROSS_MOTION) * still_misfit
        if is_asserted or (
            is_clear and self._measure_motion() > NEGLIGIBLE_PIXELS * self._levels[-1].binning[1]
        ):
            self._prior = prior
        else:
            self._estimate, fit.residuals = still, still_residuals

    def _measure_motion(self) -> float:
        """Return how far the estimate's motion moves the images beyond any errors, in the scan's pixels."""
        moved, curved = self._estimate.apply(self._views), self._given.curved
        errors = split_motion(self._views, moved, self._findings.free, curved=curved)[0]
        held = self._estimate.errors * ~np.isin(range(4), self._findings.free)
        return measure_distance(adjust(self._views, errors + held, curved=curved), moved)

    def _try_without_turns(self, fit: Fit) -> None:
        """Keep only the translations of a motion if they explain the images as well.

        Slight rotations mimic a distorted volume, so other flaws of the scan make them up.
        """
        turning = self._estimate
        straight = replace(turning, twists=turning.twists * (1, 1, 1, 0, 0, 0))
        size = measure_distance(turning.apply(self._views), straight.apply(self._views))
        if self._prior is None or size > _SLIGHT_TURNS * fit.level.binning[1]:
            return
        misfit, residuals = fit.varying_misfit, fit.residuals
        self._estimate, prior = straight, MotionPrior(self._views, self._region.radius, turns=False)
        self._converge(fit, self._findings.free, prior)
        if _CLEAR_MOTION * fit.varying_misfit < misfit:
            self._prior = prior
        else:
            self._estimate, fit.residuals = turning, residuals

    def _converge(self, fit: Fit, free: list[int], prior: MotionPrior | None) -> None:
        """Take steps until they no longer move the images."""
        for _ in range(_MOST_MOVING_STEPS if prior else _MOST_STILL_STEPS):
            before = self._estimate.apply(self._views)
            fit.step(self._estimate, free, prior, 8)
            moved = measure_distance(before, self._estimate.apply(self._views)) / fit.level.binning[1]
            if prior is None:
                self._last_step = moved
            if moved < _SETTLED_PIXELS:
                break

    def _require_convergence(self) -> None:
        if (angle := np.abs(self._estimate.errors[ROLL:]).max()) > _LARGEST_ANGLE:
            raise UntrustedError(
                f"the fit turns the detector by {np.degrees(angle):.0f} degrees, which is more than a "
                f"misalignment; {self._advise()}"
            )
        if self._prior is None and self._last_step > _UNSETTLED_PIXELS:
            raise UntrustedError(f"the fit does not settle; {self._advise()}")

    def _require_prediction(self) -> float:
        """Return the share of some views' detail that a volume fitted to the others predicts."""
        level, is_held = self._levels[0], np.arange(len(self._views)) % 8 == 4
        fitted, held = (
            Fit(replace(level, images=level.images[part]), self._views[part], self._region, self._device)
            for part in (~is_held, is_held)
        )
        estimate = Estimate(self._estimate.errors, self._estimate.twists[~is_held], curved=self._given.curved)
        fitted.start(estimate, 16)
        explained = held.measure_explained(replace(estimate, twists=self._estimate.twists[is_held]))
        if not explained >= _LEAST_EXPLAINED:
            raise UntrustedError(
                f"a volume fitted to most views predicts {max(explained, 0):.0%} of the others' coarse "
                f"detail, and {_LEAST_EXPLAINED:.0%} is needed; {self._advise()}"
            )
        return explained

    def _polish_shift(self, deviation: float) -> float:
        """Place the axis by opposite rays where they beat the volume, and return its standard error."""
        errors, binning = self._estimate.errors, self._levels[-1].binning[1]
        if self._prior or self._match.agreement < LEAST_AGREEMENT:
            return deviation
        if not self._all_views.arc.is_full or is_offset(self._views):
            # Where most lines are measured once, a volume can take up most of a shift.
            errors[SHIFT], deviation = self._match.shift, _MATCHING_ERROR * binning
        elif binning <= _POLISHED_BINNING:
            return deviation
        match = polish_axis(self._depths, self._estimate.apply(self._all_views, moves=False), 2 * binning)
        if match.agreement < _POLISHING_AGREEMENT:
            return deviation
        errors[SHIFT] += match.shift
        return _MATCHING_ERROR

    def _tell_errors_from_motion(self, still: Trajectory, poses: Floats) -> tuple[Floats, Floats]:
        """Return the errors that stand out from a motion, and its poses."""
        findings, errors = self._findings, self._estimate.errors
        split = partial(split_motion, self._all_views, still.move(poses), curved=self._given.curved)
        free = [index for index in findings.deviations if errors[index] or index == SHIFT]
        errors, deviations, _ = split(free)
        for index in free:
            findings.deviations[index] = float(np.hypot(findings.deviations[index], deviations[index]))
        kept = [index for index in free if abs(errors[index]) > LIKELIER * deviations[index]]
        if SHIFT in free and SHIFT not in kept and not still.arc.is_full:
            # In an arc, the volume had moved to make up for the shift.
            errors, _, place = split(kept)
            return errors, poses @ np.linalg.inv(place)
        return errors * np.isin(range(4), [SHIFT, *kept]), poses

    def _report(self, fit: Fit | None, reason: str) -> Calibration:
        errors, views = self._estimate.errors, self._estimate.apply(self._all_views, moves=False)
        findings, size, poses = self._findings, 0.0 if self._seeks_motion else None, None
        if self._prior and fit:
            twists = fit.extend_twists(self._estimate, self._prior, self._finest, views, self._fitted)
            errors, poses = self._tell_errors_from_motion(views, to_poses(twists))
            views, frame = views.move(poses), self._flat.axis.frame
            size = measure_distance(adjust(self._all_views, errors, curved=self._given.curved), views)
            poses = np.linalg.inv(frame) @ poses @ frame
        if not views.parallel:
            findings.undetermined.append(
                "the distances and the detector's lean towards the source, which mainly scale and taper the "
                "volume"
            )
        found = (
            to_world(self._given, views)
            if errors.any() or self._reversed or self._prior
            else tuple(self._given)
        )
        return Calibration(
            found,
            True,
            reason,
            reversed=self._reversed,
            motion_pixels=size,
            motion=poses,
            **findings.report(errors),
        )
