"""One body in one frame: its best pose near a start, which is that of the bone, with views that agree."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial

import numpy as np

from dpt._arguments import Floats
from dpt._registration import stages
from dpt._registration.anatomy import Anatomy
from dpt._registration.bone import Bone
from dpt._registration.calibration import (
    Correction,
    beam_axes,
    fit_perspective,
    fit_views,
    join_poses,
    predict_numbers,
)
from dpt._registration.covariance import edge_errors_mm, scatter_mm
from dpt._registration.problem import Placed, PoseProblem, is_in_view, transform_points
from dpt._registration.search import RANGE_FACTOR, SearchSettings
from dpt._registration.solver import Fits, optimise
from dpt._registration.targets import Target, pitch_at
from dpt._registration.verdict import Attempt
from dpt.geometry import View, se3_log

# Below this similarity of the whole CT, something has moved or is missing, and only the bone is fitted.
_MAY_BE_RIGID = 0.55
# The most that the bone's pose may differ from the whole CT's, however uncertain it is.
_AGREED_PIXELS = 0.3
# This only confirms a pose, so it saves the cost of finding the scan's cut faces.
_CHECK = replace(stages.EXACT, discounts_cuts=False)
_DENSER = replace(stages.DENSE, starts=48)
# A pose outside the caller's range replaces the best inside it only if it scores this many times as much.
_CLEAR_LEAD = 1.2
# How free a view's six numbers are when only its magnification is fitted, and when all of them are.
_MAGNIFICATION = np.array([0.05, 0, 0, 0, 0, 0])
_EVERYTHING = np.array([0.03, 3, 3, 0.02, 0.02, 0.02])
# A rigid fit copes with magnifications that are this far off, as nominal ones may be.
_HARMLESS_SCALE = 0.015
# Views that seem to be off by more than this show something else.
_MAX_SCALE = 0.13
# Other views that raise the score this many times are not just fitting noise.
_REAL_GAIN = 1.05


@dataclass(frozen=True)
class RigidBody:
    """A volume, and its bone if that is what must match."""

    whole: Anatomy
    bone: Bone | None


@dataclass(frozen=True)
class SearchPlan:
    """Where to look. Poses are in the volume's own frame.

    Attributes:
        sigmas: One sigma of each of a view's six numbers.
        degrees, mm: The range of the search, as `register` takes it.
        candidates: (K, 4, 4), more poses to compare.
        looks_around: Whether to look for look-alikes of the best pose, outside the range too.
        others: The other bodies whose places are known.
    """

    initial: Floats
    sigmas: Floats
    degrees: float = 0.0
    mm: float | None = 0.0
    candidates: Floats = field(default_factory=lambda: np.empty((0, 4, 4)))
    looks_around: bool = True
    others: Sequence[Placed] = ()
    report: Callable[[str], object] = lambda stage: None

    @property
    def searches(self) -> bool:
        return self.degrees > 0 or self.mm != 0


def _rank_first(problem: PoseProblem, plan: SearchPlan) -> Fits:
    candidates = problem.centred(plan.candidates)
    if not plan.searches:
        return stages.rank(problem, stages.follow_start(problem), candidates)
    plan.report("searching")
    fits = stages.search(problem, plan.degrees)
    return stages.rank(problem, stages.leaders(problem, fits), candidates) if len(candidates) else fits


def _look_around(
    problem: PoseProblem, ranked: Fits, plan: SearchPlan
) -> tuple[Fits, tuple[float, float] | None]:
    """Compare the best pose with its look-alikes.

    Returns the new ranking, and the share and distance of a better pose that is left out as out of range.
    """
    for _ in range(2):
        best = ranked.poses[0]
        both = stages.rank(problem, stages.leaders(problem, ranked), stages.find_look_alikes(problem, best))
        apart = problem.distance_mm(both.poses, best)
        if apart[0] <= stages.gap_mm(problem):
            return both, None
        lead = float(both.scores[0] / max(both.scores[apart.argmin()], 1e-9))
        moved_mm = np.abs(both.poses[0] - problem.centred(plan.initial))[:3, 3].max()
        if not plan.searches or (moved_mm > RANGE_FACTOR * problem.search_mm and lead < _CLEAR_LEAD):
            return ranked, (max(lead, 1.001), float(apart[0]))
        ranked = both
    return ranked, None


def _settle(
    problem: PoseProblem,
    ranked: Fits,
    plan: SearchPlan,
    denser: Sequence[SearchSettings],
    near: Floats | None = None,
) -> tuple[Fits, tuple[float, float] | None]:
    """Search more densely for as long as there is doubt, first around the centred pose `near`.

    Returns as `_look_around` does.
    """
    if not plan.looks_around or stages.is_convincing(problem, ranked):
        return ranked, None
    ranked, outsider = _look_around(problem, ranked, plan)
    start = problem.centred(plan.initial)
    searches = [partial(stages.find_candidates, problem, plan.degrees, each, start) for each in denser]
    if near is not None:
        searches.insert(0, partial(stages.find_look_alikes, problem, near, stages.CLOSE))
    for search in searches if plan.searches else ():
        if stages.leads_clearly(problem, ranked):
            break
        plan.report("searching further")
        best, ranked = ranked.poses[0], stages.rank(problem, stages.leaders(problem, ranked), search())
        if problem.distance_mm(best, ranked.poses[0]) > stages.gap_mm(problem):
            ranked, outsider = _look_around(problem, ranked, plan)
    return ranked, outsider


def _refine(
    problem: PoseProblem, ranked: Fits, outsider: tuple[float, float] | None, plan: SearchPlan
) -> Attempt:
    plan.report("refining")
    refinement = stages.refine(problem, ranked)
    if outsider:
        refinement = replace(refinement, rival=outsider[0], rival_mm=outsider[1], rival_is_outside=True)
    return Attempt(problem, refinement, plan.sigmas, plan.searches)


def _bone_problem(
    bone: Bone,
    body: RigidBody,
    targets: Sequence[Target],
    plan: SearchPlan,
    soft: Floats,
    start: Floats | None = None,
) -> PoseProblem:
    """Return the problem of the bone alone, in images without the soft tissue at the pose `soft`."""
    tissue = (Placed(body.whole, soft, solid=False), Placed(bone, soft, sign=-1, solid=False))
    return PoseProblem(bone, targets, soft if start is None else start, plan.mm, (*plan.others, *tissue))


def _if_bone_agrees(refine_whole: Callable[[], Attempt], bones: PoseProblem, fits: Fits) -> Attempt | None:
    """Return the fit of the whole CT, which is the more exact, if the bone's own is within its scatter."""
    pose, limit_mm = bones.uncentred(fits.poses[0]), _AGREED_PIXELS * bones.pixels_mm[2]
    # Refining the whole CT, whose rough pose the soft tissue has, would not close so wide a gap.
    if bones.distance_mm(fits.poses[0], bones.centred(bones.others[-1].pose)) > 3 * limit_mm:
        return None
    whole, spread_mm = refine_whole(), scatter_mm(bones, fits)
    apart_mm = float(bones.distance_mm(fits.poses[0], bones.centred(whole.pose)))
    if apart_mm > min(max(2.5 * spread_mm, limit_mm / 2), limit_mm):
        return None
    if not whole.refinement.is_clear:
        return None
    step = se3_log(np.linalg.inv(whole.refinement.finest.poses[0]) @ whole.problem.centred(pose))
    # The part of the difference that the bone's scatter does not explain may be a motion of the organs.
    unexplained = np.sqrt(max(1 - (spread_mm / max(apart_mm, 1e-9)) ** 2, 0))
    agreed = replace(whole, matched="bone", offset=unexplained * step)
    return agreed.noting("the bone and the soft tissue agree")


def _fit_bone(body: RigidBody, problem: PoseProblem, ranked: Fits, plan: SearchPlan) -> Attempt:
    """Find the bone's pose, given the whole CT's ranking, whose best may well follow the organs."""
    assert body.bone is not None
    targets, soft = problem.targets, problem.uncentred(ranked.poses[0])
    refine_whole = cache(partial(_refine, problem, ranked, None, plan))
    points = transform_points(soft, body.bone.points)
    if not all(is_in_view(target.view, points).any() for target in targets):
        doubt = "no bone is in view at the best pose, and soft tissue may have moved; use a larger field"
        return refine_whole().doubting(doubt)
    # Organs stay within centimetres of the bone, so if they are found, the look-alikes include its pose.
    near = ranked.similarity.min() > 0.3 and stages.leads_clearly(problem, ranked)
    rigid = near and ranked.similarity.min() > _MAY_BE_RIGID
    if rigid and stages.stands_alone(
        bones := _bone_problem(body.bone, body, targets, plan, soft), bones.start
    ):
        # The coarser level has a quarter of the rays, and is usually exact enough to confirm the pose.
        for pixel_mm, tolerance in zip(bones.pixels_mm[1:], (0.04, 0.1), strict=False):
            check = optimise(bones, bones.level(pixel_mm), bones.start[None], _CHECK, 2, tolerance)
            if agreed := _if_bone_agrees(refine_whole, bones, check):
                return agreed

    plan.report("matching the bone")
    starts = [problem.uncentred(stages.leaders(problem, ranked)), plan.initial[None], plan.candidates]
    if not plan.searches:
        # Without a search the bone goes from the start, and not from where the organs have led.
        moved_mm = problem.distance_mm(problem.centred(starts[0]), problem.start)
        starts[0] = starts[0][moved_mm < problem.size_mm / 6]
    bones = _bone_problem(body.bone.sharper, body, targets, plan, soft)
    first = stages.rank(bones, bones.centred(np.concatenate(starts)))
    found, outsider = _settle(bones, first, plan, [stages.STANDARD if near else _DENSER], bones.start)
    apart_mm = bones.apart_in_images_mm(found.poses[0], bones.start)
    if apart_mm > bones.pixels_mm[1]:
        # The soft tissue's gain is fitted beside the bone, which is now known to be elsewhere.
        poses = bones.uncentred(stages.leaders(bones, found))
        bones = _bone_problem(body.bone.sharper, body, targets, plan, soft, poses[0])
        found = stages.rank(bones, bones.centred(poses[:1] if outsider else poses))
    attempt = replace(_refine(bones, found, outsider, plan), matched="bone")
    refinement = attempt.refinement
    if rigid and refinement.is_clear and (agreed := _if_bone_agrees(refine_whole, bones, refinement.finest)):
        return agreed
    if apart_mm > bones.pixels_mm[2] and ranked.similarity.min() > 0.3:
        return attempt.noting(
            f"the pose is that of the bone, and the soft tissue lies {apart_mm:.0f} mm from it"
        )
    return attempt.noting("the pose is that of the bone")


def fit_body(body: RigidBody, targets: Sequence[Target], plan: SearchPlan) -> tuple[Attempt, PoseProblem]:
    """Return the best fit with the views as they are, and the problem of the whole volume."""
    problem = PoseProblem(body.whole, targets, plan.initial, plan.mm, plan.others)
    ranked = _rank_first(problem, plan)
    if body.bone is not None:
        return _fit_bone(body, problem, ranked, plan), problem
    clear = stages.leads_clearly(problem, ranked)
    if plan.looks_around and plan.searches and clear and not stages.is_convincing(problem, ranked):
        plan = replace(plan, looks_around=not stages.stands_alone(problem, ranked.poses[0]))
    return _refine(problem, *_settle(problem, ranked, plan, (stages.DENSE,)), plan), problem


def with_views(targets: Sequence[Target], views: Sequence[View]) -> list[Target]:
    return [replace(target, view=view) for target, view in zip(targets, views, strict=True)]


def _correct(attempt: Attempt, allowances: Floats) -> Correction:
    problem = attempt.problem
    levels = list(zip(problem.pixels_mm, (stages.WIDE, stages.MIDDLE, stages.EXACT), strict=False))
    levels = levels[1:] if attempt.refinement.is_clear else levels
    return fit_views(problem, levels, attempt.refinement.fine, allowances)


def _correct_apart(attempt: Attempt) -> Correction | None:
    """Register each view alone, where a wrong magnification only changes the depth, and join the poses.

    Together, views that disagree by several percent lead to a pose that suits one and loses the others.
    """
    problem, poses, score = attempt.problem, [], 0.0
    for target in problem.targets:
        own = problem.with_targets([target], attempt.pose, None, problem.others)
        range_mm = _MAX_SCALE * beam_axes(target.view, own.start[:3, 3])[1] / RANGE_FACTOR
        found = stages.find_candidates(own, 4, stages.CLOSE, own.start, max(range_mm, own.search_mm))
        fits = stages.rank(own, own.start[None], found)
        poses.append(problem.centred(own.uncentred(fits.poses[0])))
        score += fits.scores[0]
    gain = score / max(attempt.refinement.middle.scores[0], 1e-9)
    joined = join_poses(problem.views, np.array(poses), gain)
    if joined is None or np.abs(joined.numbers).max() > _MAX_SCALE:
        return None
    pairs = zip(joined.views, problem.targets, poses, strict=True)
    for view, target, pose in pairs:
        here, there = transform_points(np.array([joined.pose, pose]), problem.points[::10])
        shifts = (view.project(here) - target.view.project(there)) * pitch_at(target.view, pose[:3, 3])
        if not np.linalg.norm(shifts, axis=1).mean() < stages.gap_mm(problem):
            return None
    return joined


def _move_to(attempt: Attempt, views: Sequence[View], pose: Floats) -> Attempt:
    """Refine a centred pose in views that have changed too little to change its rivals."""
    old = attempt.problem
    problem = PoseProblem(old.anatomy, with_views(old.targets, views), old.uncentred(pose), 0, old.others)
    new = stages.refine(problem, stages.rank(problem, problem.start[None]))
    refinement = replace(attempt.refinement, middle=new.middle, fine=new.fine, finest=new.finest)
    return replace(attempt, problem=problem, refinement=refinement)


def correct_views(body: RigidBody, attempt: Attempt, plan: SearchPlan, *, asked: bool) -> Attempt | None:
    """Fit two or more views with the pose, and return the attempt in those views.

    Unless that is `asked` for, only magnifications are fitted, and None is returned if they agree.
    A rigid fit to views that disagree in scale would settle on one end of the anatomy.
    """
    problem, refinement = attempt.problem, attempt.refinement
    allowances = np.maximum(_EVERYTHING, plan.sigmas) if asked else _MAGNIFICATION
    # A model that is a little too wide looks magnified too.
    of_model = edge_errors_mm(problem, refinement.similarity) / (problem.size_mm / 3)
    limits = np.hypot(_HARMLESS_SCALE, 2.5 * of_model)
    # One Gauss-Newton step falls short of a large error.
    predicted = 3 * np.abs(predict_numbers(problem, refinement.fine, allowances)[:, 0])
    if not asked and refinement.is_clear and (predicted < limits).all():
        return None
    plan.report("calibrating")
    correction = _correct(attempt, allowances)
    # With many views no single one decides the depth, and each would cost a search.
    if not refinement.is_clear and plan.searches and len(problem.targets) <= 3:
        apart = _correct_apart(attempt)
        correction = apart if apart and apart.gain > correction.gain else correction
    numbers = correction.numbers
    if not asked and (correction.gain < _REAL_GAIN or (np.abs(numbers[:, 0]) < limits).all()):
        return None
    if correction.gain > _REAL_GAIN:
        # Wrong views blur the difference between the best pose and its rivals, so those are compared again.
        again = replace(
            plan,
            initial=problem.uncentred(correction.pose),
            degrees=min(plan.degrees, 10),
            candidates=problem.uncentred(stages.leaders(problem, refinement.middle)),
        )
        attempt = fit_body(body, with_views(problem.targets, correction.views), again)[0]
        correction = _correct(attempt, allowances)
        numbers = numbers + correction.numbers
    attempt = _move_to(attempt, correction.views, correction.pose)
    if asked:
        pose = attempt.refinement.fine.poses[0]
        attempt = _move_to(attempt, fit_perspective(attempt.problem, pose, stages.EXACT), pose)
        correction = _correct(attempt, allowances)
        attempt, numbers = _move_to(attempt, correction.views, correction.pose), numbers + correction.numbers

    # What the views have in common cannot be seen, and is taken to be as large as what they differ by.
    seen = [np.sqrt(2 * np.mean(np.square(part))) for part in np.split(numbers, (1, 3), axis=1)]
    sigmas = np.maximum(plan.sigmas, np.repeat(seen, (1, 2, 3)))
    attempt = replace(attempt, sigmas=sigmas, allowances=allowances)
    changes = ", ".join(f"{1 / (1 + change) - 1:+.1%}" for change in numbers[:, 0])
    what = "were refined" if asked else "disagree in scale, so they were corrected"
    return attempt.noting(f"the views {what} (magnification {changes})")
