"""`dpt.calibrate`, as stages that each improve one estimate."""

from collections.abc import Iterable
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
import warp as wp
from numpy.typing import ArrayLike

from dpt._arguments import Floats, flag
from dpt._calibration import opposites
from dpt._calibration.findings import NEGLIGIBLE_PIXELS, Findings, is_offset
from dpt._calibration.opposites import CLOSE_AGREEMENT, LEAST_AGREEMENT, NEAR
from dpt._calibration.result import Calibration
from dpt._model import alignment
from dpt._model.alignment import ROLL, SHIFT, SLANT, TILT, adjust, measure_distance, split_motion
from dpt._model.geometry_fit import SETTLED_PIXELS, Fit
from dpt._model.pyramid import read_levels
from dpt._model.statistics import spread
from dpt._model.trials import suits_fdk
from dpt._model.zingers import remove_zingers
from dpt._reconstruction.opposite_rays import Match, OppositeRays
from dpt._reconstruction.rebinning import Rebinning
from dpt._runtime.devices import DeviceLike, resolve_device
from dpt._scan import Scan, Stack, as_scan
from dpt._solvers.evidence import SIGMAS
from dpt.contracts import ContractError, ResultNotice, warn
from dpt.geometry import View
from dpt.geometry._trajectory import Trajectory, UnfitTrajectoryError

_FEWEST_ANGLES, _FEWEST_COLUMNS, _WIDEST_GAP = 12, 24, np.radians(30.1)
# With fewer views there is no volume, and so no angle and no motion.
_FEWEST_VIEWS, _FITTED_VIEWS = 24, 128
# Coarse images whose neighbouring views and columns correlate less than this are mostly noise.
_NOISE = 0.3
# Decisions are taken on the first level that is this wide.
_DECIDING_COLUMNS = 48
_TRIED_AGREEMENT = 0.2
# The standard error of a match of opposite rays, in their pixels.
_MATCHING_ERROR = 0.05
_LEAST_EXPLAINED = 0.75
# A still object's fit has gone astray if its last step is longer than this, or it needs a larger angle.
_UNSETTLED_PIXELS, _LARGEST_ANGLE = 0.2, np.radians(10)
# Motion is believed if it leaves under this share of a still object's misfit: on a level that is coarser than
# the deciding one, and on that one.
_GROSS_MOTION, _CLEAR_MOTION = 0.5, 0.85
_HINTED_MOTION = 0.15
# Rotations that move the images by more than this many of the deciding level's pixels are real.
_SLIGHT_TURNS = 0.3
# A motion of this many of those pixels gets more steps.
_LARGE_MOTION, _STRAIGHTENING_STEPS = 0.6, 6
#: A part of a motion passes for a misalignment of this many standard errors in one scan of a hundred.
LIKELIER = 2.58
# On a full turn, the volume places the axis well enough unless its pixels are binned more than this.
_POLISHED_BINNING = 4


class _UntrustedError(Exception):
    """The scan does not support a calibration. The message says why."""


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
    except _UntrustedError as reason:
        return Calibration(scan.views, False, str(reason))
    is_changed = for_fdk and found.views != scan.views
    if not is_changed or suits_fdk(Trajectory.of(found.views)) or not suits_fdk(scan.trajectory):
        return found
    advice = "FDK cannot follow; an iterative method can"
    if found.motion is None:
        return Calibration(scan.views, False, f"the views that fit best are ones that {advice}")
    still = calibrate_scan(scan, sought - {"motion"}, asserted, device, for_fdk=True)
    clause = f"a motion of {found.motion_pixels:.1f} pixels, which {advice}"
    warn(ResultNotice(f"the volume is blurred by {clause}"))
    return replace(still, undetermined=(clause, *still.undetermined))


def _require(is_met: object, reason: str) -> None:
    if not is_met:
        raise _UntrustedError(reason)


def _check_coverage(views: Trajectory) -> None:
    arc, (rows, columns) = views.arc, views.shape
    is_half = arc.length >= np.pi - max(arc.step / 2, 1e-3)
    _require(is_half, f"the views cover {np.degrees(arc.length):.0f} degrees, and half a turn is needed")
    angles, gap = len(arc.order), np.diff(arc.angles).max()
    _require(angles >= _FEWEST_ANGLES, f"the scan has {angles} angles, and {_FEWEST_ANGLES} are needed")
    _require(gap <= _WIDEST_GAP, f"the arc has a gap of {np.degrees(gap):.0f} degrees; it must be unbroken")
    _require(columns >= _FEWEST_COLUMNS, f"the images have {columns} columns; {_FEWEST_COLUMNS} are needed")
    try:
        travel = np.ptp(views.image_of(np.zeros(3))[0])
    except UnfitTrajectoryError:
        raise _UntrustedError("the views do not go round the object, and half a turn is needed") from None
    helix = f"the views travel {travel:.0f} rows along the axis, as in a helix; one orbit is needed"
    _require(travel <= max(rows / 2, 1), helix)


class _Job:
    """Works on flat images in the frame of their orbit. Those of a cylindrical detector are rebinned."""

    def __init__(self, scan: Scan, sought: set[str], asserted: set[str], device: wp.Device) -> None:
        self._given, self._sought, self._asserted, self._device = scan.trajectory, sought, asserted, device
        self._curved, self._seeks_motion = self._given.curved, "motion" in sought
        # Whether the images show a motion, even if no rigid one explains them.
        self._is_restless = False
        try:
            self._flat = self._given.flatten()
            views = self._flat.upright()
        except UnfitTrajectoryError as error:
            raise ContractError(f"views cannot be calibrated, because {error}") from None
        _check_coverage(views)
        # An arc's only opposite rays are at its ends.
        fitted = np.union1d(spread(len(views), _FITTED_VIEWS), views.arc.order[[0, 1, -2, -1]])
        depths = Stack.of(Rebinning(self._given).wrap(scan.depths) if self._curved else scan.depths)
        self._depths = depths.transpose() if self._flat.axis.transposed else depths
        self._levels, self._finest = read_levels(self._depths, views, fitted)
        coarse = self._levels[0].images[np.argsort(views.angles[fitted])]
        _require(np.ptp(coarse, axis=2).any(), "the images are blank")
        coarse -= coarse.mean(axis=2, keepdims=True)
        likeness = max(np.vdot(coarse[1:], coarse[:-1]), np.vdot(coarse[..., 1:], coarse[..., :-1]))
        _require(likeness >= _NOISE * np.vdot(coarse, coarse), "no object stands out from the noise")
        self._views, self._findings = views, Findings(views, curved=self._curved, aligns="geometry" in sought)
        self._binning = self._levels[-1].binning[1]
        self._reversed: bool | None = None

    def _require(self, is_met: object, reason: str) -> None:
        advice = "check that the object is in view and stands out from the noise, and that the angles and "
        advice += f"distances are right{'' if self._seeks_motion else '; if it moved, pass motion=True'}"
        _require(is_met, f"{reason}; {advice}")

    def _search(self) -> tuple[Match, float]:
        """Settle the direction of rotation. Return where opposite rays put the axis, and a standard error."""
        views, match = self._views, Match()
        if not views.axis.irregularity:
            match, self._reversed = opposites.search_axis(self._levels[-1], views)
            self._views = alignment.reverse(views) if self._reversed else views
            is_needed = not (self._seeks_motion or views.arc.is_full)
            least = CLOSE_AGREEMENT if len(views.arc.order) < _FEWEST_VIEWS else LEAST_AGREEMENT * is_needed
            self._require(match.agreement >= least, "no place for the axis makes opposite rays agree")
        if self._reversed is None:
            reason = f"since {views.axis.irregularity or 'both fit about equally well'}"
            reason = "which in a parallel beam only mirrors the volume" if views.parallel else reason
            self._findings.undetermined.append(f"the direction of rotation, {reason}")
        if match.agreement >= LEAST_AGREEMENT:
            placed = adjust(self._views, (match.shift, 0, 0, 0), curved=self._curved)
            close = OppositeRays(self._depths, placed).search(2 * self._binning)
            if close.agreement >= CLOSE_AGREEMENT:
                return replace(match, shift=match.shift + close.shift), _MATCHING_ERROR
        return match, _MATCHING_ERROR * self._binning

    def run(self) -> Calibration:
        match, deviation = self._search() if "geometry" in self._sought else (Match(), 0.0)
        findings, views, errors = self._findings, self._views, np.zeros(4)
        if len(views.arc.order) < _FEWEST_VIEWS:
            _require(match.agreement, f"the scan has fewer than {_FEWEST_VIEWS} angles")
            findings.give_up([ROLL, TILT, SLANT], f"since the scan has fewer than {_FEWEST_VIEWS} views")
            # The opposite of a ray lies between two views, which are far apart.
            errors[SHIFT] = findings.judge(SHIFT, match.shift, 2 * deviation, True, self._binning)
            return self._report(errors, None, f"opposite rays agree to {match.agreement:.1%}")
        # A volume fits the better the fewer lines are measured twice, so it cannot refute a wrong offset.
        is_rash = is_offset(views) and abs(match.shift) > NEAR * views.columns
        errors[SHIFT] = match.shift * (match.agreement >= (LEAST_AGREEMENT if is_rash else _TRIED_AGREEMENT))
        errors[ROLL] = self._match_roll(errors) if ROLL in findings.free else 0
        start = Fit(views, errors, self._levels[0], self._curved, self._device)
        fit, count = start, 1 + sum(level.images.shape[2] < _DECIDING_COLUMNS for level in self._levels[:-1])
        for index, level in enumerate(self._levels[:count]):
            fit = fit.on(level, 6)
            if index == 0 and (angles := [angle for angle in findings.free if angle in (TILT, SLANT)]):
                findings.give_up(fit.find_steady(angles), "since the object looks too alike from all sides")
            fit = self._fit_level(fit, decides=index == count - 1)
        reason = self._check_fit(fit, start)

        binning, tests = fit.level.binning[1], fit.weigh_errors(findings.free)
        for index in [index for index in findings.free if index != SHIFT]:
            fit.errors[index] = findings.judge(index, fit.errors[index], *tests[index], binning)
        # A large motion leaves the volume distorted, which small steps undo after the images have settled.
        is_shaken = fit.measure_motion() > _LARGE_MOTION * binning
        for _ in range(_STRAIGHTENING_STEPS if is_shaken else 0):
            fit.step(findings.free, 8)
        # A still object's few errors gain nothing from the step from two pixels to one.
        if count < len(self._levels) and (fit.motion or binning > 2):
            fit = fit.on(self._levels[-1], 3)
        for _ in range(3 if is_shaken else 2 if fit.motion else 1):
            fit.step(findings.free, 6)
        if SHIFT in findings.free:
            # Where most lines are measured once, a volume can take up most of a shift.
            is_weak = not views.arc.is_full or is_offset(views) or self._binning > _POLISHED_BINNING
            if is_weak and match.agreement >= LEAST_AGREEMENT and not fit.motion:
                fit.errors[SHIFT] = match.shift
            else:
                least = _MATCHING_ERROR * binning * (1.5 if is_weak else 0.25)
                deviation = max(tests[SHIFT][0], least)
            judged = findings.judge(SHIFT, fit.errors[SHIFT], deviation, True, binning)
            if "geometry" not in self._asserted or SHIFT not in findings.deviations:
                fit.errors[SHIFT] = judged
        return self._report(fit.errors, fit, reason)

    def _match_roll(self, errors: Floats) -> float:
        """Take the roll from opposite rays if they show one. A volume fits noise best with none."""
        findings, found = self._findings, opposites.match_roll(self._levels[-1], self._views, errors)
        is_half = self._views.parallel and not self._views.arc.is_full
        if found and (is_half or abs(found[0]) > SIGMAS * found[1]):
            roll = findings.judge(ROLL, *found, True, self._binning)
            findings.free = [index for index in findings.free if index != ROLL]
            return roll
        if is_half:
            findings.undetermined.append(
                "the roll to better than a third of its size, since the parallel beam makes no full turn and "
                "opposite views are no mirror images"
            )
        return 0.0

    def _fit_level(self, fit: Fit, *, decides: bool) -> Fit:
        """Converge on one level. Keep a motion, and its rotations, if they clearly fit better."""
        # A coarser level is too blurred for the slant.
        free, start = [index for index in self._findings.free if decides or index != SLANT], fit.errors
        fit.converge(free)
        if self._seeks_motion and not fit.motion:
            is_asserted, evidence = "motion" in self._asserted, fit.weigh_motion()
            # The volume takes up much of a motion, above all on an offset detector, so a hint will do.
            is_hinted = decides and (evidence.confirmed > _HINTED_MOTION or is_offset(self._views))
            if is_asserted or is_hinted or evidence.is_shown:
                # A large motion leads the still fit astray.
                errors = start if fit.last_step > SETTLED_PIXELS else fit.errors
                moving = fit.with_motion(errors, free, turns=True)
                is_clear = moving.misfit < (_CLEAR_MOTION if decides else _GROSS_MOTION) * fit.misfit
                is_large = moving.measure_motion() > NEGLIGIBLE_PIXELS * self._binning
                fit = moving if is_asserted or (is_clear and is_large) else fit
                self._is_restless = decides and evidence.is_shown and is_large
        if not (decides and fit.motion):
            return fit
        # Slight rotations mimic a distorted volume, so other flaws of the scan make them up.
        turns = alignment.to_poses(fit.twists * (0, 0, 0, 1, 1, 1))
        if measure_distance(self._views, self._views.move(turns)) > _SLIGHT_TURNS * fit.level.binning[1]:
            return fit
        straight = fit.with_motion(fit.errors, free, turns=False)
        return straight if _CLEAR_MOTION * straight.misfit < fit.misfit else fit

    def _check_fit(self, fit: Fit, start: Fit) -> str:
        """Refuse a fit that has gone astray, and return the reason to trust any other."""
        level, fresh = self._levels[0], copy(start)
        is_held, fresh.errors, fresh.twists = np.arange(len(level.chosen)) % 8 == 4, fit.errors, fit.twists
        angle = np.abs(fit.errors[ROLL:]).max()
        share = max(fresh.on(level.select(~is_held), 16).on(level.select(is_held)).measure_explained(), 0)
        reason = f"a volume fitted to most views predicts {share:.1%} of the others' coarse detail"
        self._require(share >= _LEAST_EXPLAINED, f"{reason}, and {_LEAST_EXPLAINED:.0%} is needed")
        turn = f"the fit turns the detector by {np.degrees(angle):.0f} degrees, more than a misalignment does"
        self._require(angle <= _LARGEST_ANGLE, turn)
        self._require(fit.motion or fit.last_step <= _UNSETTLED_PIXELS, "the fit does not settle")
        return reason

    def _report(self, errors: Floats, fit: Fit | None, reason: str) -> Calibration:
        views, findings = adjust(self._views, errors, curved=self._curved), self._findings
        size, poses = 0.0 if fit and self._seeks_motion and not self._is_restless else None, None
        if fit and fit.motion:
            fit.match_other_views(self._finest, fit.motion)
            poses, frame = alignment.to_poses(fit.twists), self._flat.axis.frame
            if SHIFT in findings.deviations:
                shift, doubt, place = split_motion(self._views, views.move(poses))
                errors[SHIFT], findings.deviations[SHIFT] = shift, np.hypot(findings.deviations[SHIFT], doubt)
                if abs(shift) < LIKELIER * doubt and not views.arc.is_full:
                    # In an arc, the volume had moved to make up for the shift.
                    errors[SHIFT], poses = 0, poses @ np.linalg.inv(place)
            views = views.move(poses)
            size = measure_distance(adjust(self._views, errors, curved=self._curved), views)
            poses = np.linalg.inv(frame) @ poses @ frame
        elif self._is_restless:
            findings.undetermined.append("a motion that the images show, since no rigid one explains them")
        if not views.parallel:
            lean = "the distances and the detector's lean towards the source"
            findings.undetermined.append(f"{lean}, which mainly scale and taper the volume")
        is_changed = errors.any() or self._reversed or poses is not None
        found = alignment.to_world(self._given, views) if is_changed else tuple(self._given)
        others: dict[str, Any] = {"reversed": self._reversed, "motion_pixels": size, "motion": poses}
        return Calibration(found, True, reason, **others, **findings.report(errors))
