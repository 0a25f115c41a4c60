"""Bundle adjustment: fitting the views' faults together with the pose, where the images show some."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.spatial.transform import Rotation

from dpt._arguments import Floats
from dpt._registration import stages
from dpt._registration.anatomy import Anatomy
from dpt._registration.calibration import Correction, beam_axes, with_perspective
from dpt._registration.evidence import SIGNIFICANT, Freedom, weigh_evidence
from dpt._registration.fitting import SearchPlan, fit_body
from dpt._registration.problem import PoseProblem, make_poses, triangulate
from dpt._registration.search import RANGE_FACTOR
from dpt._registration.solver import apply_steps, optimise
from dpt._registration.targets import Target
from dpt._registration.verdict import Attempt

# Views whose magnifications seem to be off by more than this show something else.
_MAX_SCALE = 0.13
# Views that raise the score this many times when each has a pose of its own do not just fit noise.
_REAL_GAIN = 1.05
# The source is tried this much nearer and further, and is moved only if that costs this share of the score.
_TRIAL_DISTANCE, _MIN_LOSS = 0.05, 0.002
# Whole steps overshoot near the peak, which is sharper than its flanks.
_STEP_SHARES, _SETTLED_PIXELS = (0.8, 0.6, 0.6, 0.6), 0.12
# A fault that moves the images by less than this many pixels stays in the error bars.
_HARMLESS_PIXELS = 0.3
# A pose that matches no view this well says nothing about them.
_MIN_SIMILARITY = 0.15


def _move_to(
    problem: PoseProblem, targets: Sequence[Target], correction: Correction, pose: Floats
) -> PoseProblem:
    """Return the problem that starts at a pose in corrected targets. The soft tissue moves with its bone."""
    motion = pose @ np.linalg.inv(problem.initial)
    others = [replace(other, pose=motion @ other.pose) for other in problem.others]
    return problem.with_targets(correction.apply(targets), pose, others)


def _register_apart(attempt: Attempt) -> tuple[Correction, Floats] | None:
    """Register each view alone, and return the pose and the views that explain them all.

    Together, views that disagree by several pixels lead to a pose that suits one and loses the others.
    """
    problem, found, score = attempt.problem, [], 0.0
    for target in problem.targets:
        own = problem.with_targets([target], attempt.pose, problem.others)
        range_mm = _MAX_SCALE * beam_axes(target.view, own.start[:3, 3])[1] / RANGE_FACTOR
        candidates = stages.find_candidates(
            own, 4, stages.NEARBY, own.start, max(range_mm, own.usual_search_mm)
        )
        fits = stages.rank(own, own.start[None], candidates)
        found.append(problem.centred(own.uncentred(fits.poses[0])))
        score += fits.scores[0]
    poses = np.array(found)
    centres, turn = poses[:, :3, 3], Rotation.from_matrix(poses[:, :3, :3]).mean().as_matrix()
    frames, distances = map(np.array, zip(*map(beam_axes, problem.views, centres), strict=True))
    place = triangulate(centres, frames[:, 0])
    turned_mm = problem.distance_mm(poses, make_poses(np.tile(turn, (len(poses), 1, 1)), centres)).max()
    if (
        place is None
        or score < _REAL_GAIN * attempt.refinement.middle.scores[0]
        or turned_mm > stages.gap_mm(problem)
    ):
        return None
    numbers = np.zeros_like(attempt.correction.numbers)
    numbers[:, :3] = np.einsum("vij,vj->vi", frames, centres - place)
    numbers[:, 0] /= np.where(distances > 0, distances, np.inf)
    if np.abs(numbers[:, 0]).max() > _MAX_SCALE:
        return None
    return replace(attempt.correction, centre=place, numbers=numbers), problem.uncentred(
        make_poses(turn, place)
    )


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


def correct_views(body: Anatomy, attempt: Attempt, plan: SearchPlan, *, asked: bool) -> Attempt:
    """Return the attempt in views that are fitted with the pose, if `asked` or if they are faulty."""
    targets, refinement, evidence = attempt.problem.targets, attempt.refinement, attempt.evidence
    problem = attempt.problem.with_targets(targets, attempt.pose, attempt.problem.others)
    correction = replace(attempt.correction, centre=problem.start[:3, 3])
    # A fault that is too large for one step to show looks like anatomy that is not rigid.
    is_gross = evidence.field_mm > _HARMLESS_PIXELS * problem.pixels_mm[2]
    is_likely = evidence.fault > 0.5 and evidence.moved_pixels > _HARMLESS_PIXELS
    is_suspect = (is_gross or is_likely) and refinement.similarity.max() > _MIN_SIMILARITY
    # With many views no single one decides the depth, and each would cost a search.
    may_part = plan.searches and 1 < len(targets) <= 3 and (is_gross or not refinement.is_clear)
    apart = (may_part or attempt.conflicts) and _register_apart(attempt)
    if not (asked or apart or is_suspect):
        return attempt
    plan.report("calibrating")
    if apart:
        correction, problem = apart[0], _move_to(problem, targets, *apart)
    problem, correction, fault = _iterate(problem, targets, correction, 1, "all")
    # Views that no rigid pose suits are corrected even if their stated errors allow for that.
    if not (asked or apart) and fault < 0.5:
        return attempt
    if refinement.is_clear:
        again = replace(plan, initial=problem.initial, degrees=0, mm=0, looks_around=False)
    else:
        # Wrong views blur the difference between the best pose and its rivals, so those are compared again.
        rivals = attempt.problem.uncentred(stages.leaders(attempt.problem, refinement.middle))
        again = replace(plan, initial=problem.initial, degrees=min(plan.degrees, 10), candidates=rivals)
    fitted = fit_body(body, problem.targets, again)
    problem = fitted.problem.with_targets(problem.targets, fitted.pose, fitted.problem.others)
    problem, correction, fault = _iterate(problem, targets, correction, 2, "views" if asked else "shown")
    if asked:
        correction = _fit_perspective(problem, correction)
        problem = _move_to(problem, targets, correction, problem.initial)
        problem, correction, _ = _iterate(problem, targets, correction, 3, "views")
    elif not apart and fault < SIGNIFICANT:
        return attempt
    new = stages.refine(problem, stages.rank(problem, problem.start[None]))
    kept = refinement if refinement.is_clear else fitted.refinement
    kept = replace(new, rival=kept.rival)
    if not asked and kept.similarity.mean() <= refinement.similarity.mean():
        return attempt
    return replace(fitted, problem=problem, refinement=kept, correction=correction, searched=attempt.searched)
