"""Bundle adjustment: fitting the views' faults together with the pose, where the images show some."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial.transform import Rotation

from dpt._arguments import Floats
from dpt._registration import stages
from dpt._registration.anatomy import Anatomy
from dpt._registration.calibration import Correction, beam_axes, with_perspective
from dpt._registration.conflicts import MAX_SCALE, fit_views_apart
from dpt._registration.evidence import Freedom, weigh_evidence
from dpt._registration.fitting import SearchPlan, fit_body
from dpt._registration.problem import PoseProblem, make_poses, triangulate
from dpt._registration.refinement import refine
from dpt._registration.significance import STRONG_SIGMAS, WEAK_SIGMAS
from dpt._registration.solver import apply_steps, optimise
from dpt._registration.targets import Target
from dpt._registration.verdict import Attempt

# The source is tried this much nearer and further, and is moved only if that costs this share of the score.
_TRIAL_DISTANCE, _MIN_LOSS = 0.05, 0.002
# Whole steps overshoot near the peak, which is sharper than its flanks.
_STEP_SHARES, _SETTLED_PIXELS = (0.8, 0.6, 0.6, 0.6), 0.12
# A fault that moves the images by less than this many pixels stays in the error bars.
_HARMLESS_PIXELS = 0.3
# A pose that matches no view this well says nothing about them.
_MIN_SIMILARITY = 0.15
# Corrected views, and a pose in them.
_Start = tuple[Correction, Floats]


def _move_to(
    problem: PoseProblem, targets: Sequence[Target], correction: Correction, pose: Floats
) -> PoseProblem:
    """Return the problem that starts at a pose in corrected targets. The soft tissue moves with its bone."""
    motion = pose @ np.linalg.inv(problem.initial)
    others = [replace(other, pose=motion @ other.pose) for other in problem.others]
    return problem.with_targets(correction.apply(targets), pose, others)


def _reconcile(problem: PoseProblem, stated: Correction, poses: Floats | None) -> _Start | None:
    """Return the views and the one pose that explain a centred pose for each view, if there are any."""
    if poses is None:
        return None
    centres, turn = poses[:, :3, 3], Rotation.from_matrix(poses[:, :3, :3]).mean().as_matrix()
    frames, distances = map(np.array, zip(*map(beam_axes, problem.views, centres), strict=True))
    place = triangulate(centres, frames[:, 0])
    turned_mm = problem.distance_mm(poses, make_poses(np.tile(turn, (len(poses), 1, 1)), centres)).max()
    if place is None or turned_mm > problem.gap_mm:
        return None
    numbers = np.zeros_like(stated.numbers)
    numbers[:, :3] = np.einsum("vij,vj->vi", frames, centres - place)
    numbers[:, 0] /= np.where(distances > 0, distances, np.inf)
    if np.abs(numbers[:, 0]).max() > MAX_SCALE:
        return None
    return replace(stated, centre=place, numbers=numbers), problem.uncentred(make_poses(turn, place))


def _iterate(
    problem: PoseProblem, targets: Sequence[Target], correction: Correction, level: int, frees: Freedom
) -> tuple[PoseProblem, Correction, float]:
    """Take Gauss-Newton steps from the problem's start, each under the explanation that is then chosen.

    Also returns the probability that the views are not as stated.
    """
    for share in _STEP_SHARES:
        found = weigh_evidence(problem, problem.start, correction, problem.pixels_mm[level], frees=frees)
        pose = problem.uncentred(apply_steps(problem.start, share * found.step[None])[0])
        numbers = correction.numbers + share * (found.numbers - correction.numbers)
        correction = replace(correction, numbers=numbers * (found.numbers != 0))
        problem = _move_to(problem, targets, correction, pose)
        if found.moved_pixels < _SETTLED_PIXELS:
            break
    return problem, correction, found.fault


def _fit_perspective(problem: PoseProblem, correction: Correction) -> Correction:
    """Tell each view's two distances apart, where the anatomy is deep enough to show that.

    Both distances change the magnification alike. They differ in how it grows through the anatomy, so each
    view's score is taken at three perspectives, and the peak of the parabola through them is the answer.
    """
    level, centre, stated = problem.level(problem.pixels_mm[2]), problem.start[:3, 3], []
    for target, view in zip(level.targets, correction.stated, strict=True):
        trials = (with_perspective(target.view, centre, _TRIAL_DISTANCE * side) for side in (-1, 0, 1))
        levels = (replace(level, targets=[replace(target, view=trial)]) for trial in trials)
        nearer, same, further = (
            optimise(problem, each, problem.start[None], stages.EXACT, 3, 0.005).scores[0] for each in levels
        )
        loss = same - (nearer + further) / 2
        peak = np.clip((further - nearer) / (4 * loss), -2, 2) if loss > _MIN_LOSS * abs(same) else 0
        stated.append(with_perspective(view, centre, _TRIAL_DISTANCE * peak))
    return replace(correction, stated=stated)


def _refit(body: Anatomy, attempt: Attempt, problem: PoseProblem, plan: SearchPlan) -> Attempt:
    """Fit the body again in the corrected views of a problem, and from its start."""
    plan = replace(plan, initial=problem.initial)
    if attempt.refinement.is_clear:
        fitted = fit_body(body, problem.targets, replace(plan, degrees=0, mm=0, looks_around=False))
        refinement = replace(fitted.refinement, rival=attempt.refinement.rival)
        return replace(fitted, refinement=refinement, searched=attempt.searched)
    # Wrong views blur the difference between the best pose and its rivals, so those are compared again.
    rivals = attempt.problem.uncentred(stages.leaders(attempt.problem, attempt.refinement.middle))
    return fit_body(body, problem.targets, replace(plan, degrees=min(plan.degrees, 10), candidates=rivals))


def _is_better(new: Attempt, old: Attempt) -> bool:
    if new.refinement.is_clear != old.refinement.is_clear:
        return new.refinement.is_clear
    # A match that needs no whitening has a significance of another kind, and is the closer one.
    if new.problem.whitens != old.problem.whitens:
        return old.problem.whitens
    return new.refinement.significance > old.refinement.significance


@dataclass(frozen=True)
class _Adjustment:
    """Fits a body with its views. The `targets` have the stated ones."""

    body: Anatomy
    targets: Sequence[Target]
    plan: SearchPlan
    asked: bool

    def adjust(self, attempt: Attempt, apart: _Start | None) -> Attempt | None:
        """Return the fit in corrected views, or None if they prove to be as stated."""
        targets, problem = self.targets, attempt.problem
        problem = problem.with_targets(targets, attempt.pose, problem.others)
        correction = replace(attempt.correction, centre=problem.start[:3, 3])
        if apart:
            correction, problem = apart[0], _move_to(problem, targets, *apart)
        problem, correction, fault = _iterate(problem, targets, correction, 1, "all")
        # Views that no rigid pose suits are corrected even if their stated errors allow for that.
        is_moved = np.abs(correction.numbers[:, 0]).max() * problem.size_mm / 2 > problem.pixels_mm[2]
        if not (self.asked or apart or fault > 0.5 or is_moved):
            return None
        # For a strong match the middle level is usually enough, unless there is a distortion.
        is_quick = attempt.refinement.sigmas.min() > STRONG_SIGMAS and not self.asked
        if is_quick:
            problem, correction, _ = _iterate(problem, targets, correction, 1, "shown")
        fitted = replace(_refit(self.body, attempt, problem, self.plan), correction=correction)
        if (
            is_quick
            and not correction.numbers[:, 6:].any()
            and fitted.evidence.moved_pixels < _HARMLESS_PIXELS
        ):
            return fitted
        return self._polish(fitted)

    def _polish(self, fitted: Attempt) -> Attempt | None:
        targets, problem = self.targets, fitted.problem
        problem = problem.with_targets(problem.targets, fitted.pose, problem.others)
        problem, correction, _ = _iterate(
            problem, targets, fitted.correction, 2, "views" if self.asked else "shown"
        )
        if self.asked:
            correction = _fit_perspective(problem, correction)
            problem = _move_to(problem, targets, correction, problem.initial)
            problem, correction, _ = _iterate(problem, targets, correction, 3, "views")
        elif not correction.numbers.any():
            return None
        refinement = refine(problem, stages.rank(problem, problem.start[None]))
        refinement = replace(refinement, rival=fitted.refinement.rival)
        return replace(fitted, problem=problem, refinement=refinement, correction=correction)

    @property
    def may_part(self) -> bool:
        """With many views no single one decides the depth, and each would cost a search."""
        return 1 < len(self.targets) <= 3

    def correct(self, attempt: Attempt) -> Attempt:
        """Return the better of an attempt and its adjustment, which is tried on signs of a fault."""
        problem, refinement, evidence = attempt.problem, attempt.refinement, attempt.evidence
        # A fault that is too large for one step to show looks like anatomy that is not rigid.
        is_gross = evidence.field_mm > _HARMLESS_PIXELS * problem.pixels_mm[2]
        is_likely = evidence.fault > 0.5 and evidence.moved_pixels > _HARMLESS_PIXELS
        is_suspect = (is_gross or is_likely) and refinement.similarity.max() > _MIN_SIMILARITY
        # A whole skeleton that is faint may be so only because its edges cannot all fit at once.
        is_weak = refinement.sigmas.min() < WEAK_SIGMAS and (is_gross or attempt.matched == "bone")
        is_lost = is_weak or not refinement.is_clear
        parts = (self.may_part and is_lost) or attempt.conflicts
        apart = _reconcile(problem, attempt.correction, attempt.apart if parts else None)
        if not (self.asked or apart or is_suspect):
            return attempt
        self.plan.report("calibrating")
        if (adjusted := self.adjust(attempt, apart)) and (self.asked or _is_better(adjusted, attempt)):
            return adjusted
        if is_gross and problem.whitens and refinement.is_clear and refinement.significance > STRONG_SIGMAS:
            # A pose at which only a part of the anatomy fits looks the same.
            return replace(attempt, refinement=refine(problem, refinement.middle, is_rugged=True))
        return attempt

    def follow_organs(self, organs: Floats, stated: Correction) -> Attempt | None:
        """Search again in views that suit the whole CT, which can be found where its bone is too faint."""
        whole = self.plan.problem(self.body, self.targets, organs)
        if not (found := _reconcile(whole, stated, fit_views_apart(whole, whole.start))):
            return None
        correction, pose = found
        fitted = fit_body(
            self.body, correction.apply(self.targets), replace(self.plan, candidates=pose[None])
        )
        return self.adjust(fitted, (correction, fitted.pose)) if fitted.refinement.is_clear else None


def correct_views(body: Anatomy, attempt: Attempt, plan: SearchPlan, *, asked: bool) -> Attempt:
    """Return the attempt in views that are fitted with the pose, if `asked` or if they are faulty."""
    adjustment = _Adjustment(body, attempt.problem.targets, plan, asked)
    best = adjustment.correct(attempt)
    if best.stands_out or attempt.organs is None or not (plan.searches and adjustment.may_part):
        return best
    other = adjustment.follow_organs(attempt.organs, attempt.correction)
    return other if other and _is_better(other, best) else best
