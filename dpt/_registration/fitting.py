"""One body in one frame: its best pose near a start, which is that of the bone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial

import numpy as np

from dpt._arguments import Floats
from dpt._registration import stages
from dpt._registration.anatomy import Anatomy
from dpt._registration.bone import Bone
from dpt._registration.calibration import NUMBERS, Correction
from dpt._registration.outlines import refine_outline
from dpt._registration.problem import Limits, Placed, PoseProblem, transform_points
from dpt._registration.search import RANGE_FACTOR, SearchSettings
from dpt._registration.solver import Fits, optimise, scatter_mm
from dpt._registration.targets import Target
from dpt._registration.verdict import Attempt
from dpt.geometry import se3_log

# Below this similarity of the whole CT, something has moved or is missing, and only the bone is fitted.
_MAY_BE_RIGID = 0.55
# The most that the bone's pose may differ from the whole CT's, however uncertain it is.
_AGREED_PIXELS = 0.3
# This only confirms a pose, so it saves the cost of finding the scan's cut faces.
_CHECK = replace(stages.EXACT, exact=False)
_DENSER = replace(stages.DENSE, starts=48)
# A pose outside the caller's range replaces the best inside it only if it scores this many times as much.
_CLEAR_LEAD = 1.2
# A distant rival counts this much against a part that is best where its assembly puts it.
_UNEXPECTED_SHARE = 0.6
# The bone's pose is that of the whole CT if they differ by less than this many times the blocks' scatter.
_AGREED_SCATTERS = 6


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
        expected: Where the body is if it has kept its place in an assembly that matches the images.
    """

    initial: Floats
    sigmas: Floats
    limits: Limits
    degrees: float = 0.0
    mm: float | None = 0.0
    candidates: Floats = field(default_factory=lambda: np.empty((0, 4, 4)))
    looks_around: bool = True
    others: Sequence[Placed] = ()
    expected: Floats | None = None
    report: Callable[[str], object] = lambda stage: None

    @property
    def searches(self) -> bool:
        return self.degrees > 0 or self.mm != 0

    def expects(self, problem: PoseProblem, pose: Floats) -> bool:
        if self.expected is None:
            return False
        return bool(problem.distance_mm(pose, problem.centred(self.expected)) < stages.gap_mm(problem))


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
        is_far = moved_mm > RANGE_FACTOR * problem.search_mm and lead < _CLEAR_LEAD
        if not plan.searches or is_far or not problem.allows(both.poses[:1])[0]:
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
        # Organs that are not found say nothing of the bone, which may well be near the start.
        searches.append(partial(stages.find_look_alikes, problem, start, stages.CLOSE))
    for search in searches if plan.searches else ():
        if stages.leads_clearly(problem, ranked) or plan.expects(problem, ranked.poses[0]):
            break
        plan.report("searching further")
        best = ranked.poses[0]
        ranked = stages.rank(problem, stages.leaders(problem, ranked), problem.confine(search()))
        if problem.distance_mm(best, ranked.poses[0]) > stages.gap_mm(problem):
            ranked, outsider = _look_around(problem, ranked, plan)
    return ranked, outsider


def _refine(
    problem: PoseProblem, ranked: Fits, outsider: tuple[float, float] | None, plan: SearchPlan
) -> Attempt:
    plan.report("refining")
    if problem.anatomy.is_metal:
        problem, refinement = refine_outline(problem, ranked)
    else:
        refinement = stages.refine(problem, ranked)
    if outsider:
        refinement = replace(refinement, rival=outsider[0], rival_mm=outsider[1], rival_is_outside=True)
    elif plan.expects(problem, refinement.finest.poses[0]) and refinement.rival_mm > 2 * stages.gap_mm(
        problem
    ):
        refinement = replace(refinement, rival=_UNEXPECTED_SHARE * refinement.rival)
    numbers, centre = np.zeros((len(problem.views), NUMBERS)), refinement.finest.poses[0, :3, 3]
    correction = Correction(problem.views, plan.sigmas, numbers, centre)
    return Attempt(problem, refinement, correction, plan.searches or plan.looks_around)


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
    return PoseProblem(
        bone, targets, soft if start is None else start, plan.mm, (*plan.others, *tissue), plan.limits
    )


def _if_bone_agrees(refine_whole: Callable[[], Attempt], bones: PoseProblem, fits: Fits) -> Attempt | None:
    """Return the fit of the whole CT, which is the more exact, if the bone's own is within its scatter."""
    pose, limit_mm = bones.uncentred(fits.poses[0]), _AGREED_PIXELS * bones.pixels_mm[2]
    # Refining the whole CT, whose rough pose the soft tissue has, would not close so wide a gap.
    if bones.distance_mm(fits.poses[0], bones.centred(bones.others[-1].pose)) > 3 * limit_mm:
        return None
    whole, spread_mm = refine_whole(), scatter_mm(bones, fits)
    apart_mm = float(bones.distance_mm(fits.poses[0], bones.centred(whole.pose)))
    if apart_mm > min(max(_AGREED_SCATTERS * spread_mm, limit_mm / 2), limit_mm):
        return None
    if not whole.refinement.is_clear:
        return None
    step = se3_log(np.linalg.inv(whole.refinement.finest.poses[0]) @ whole.problem.centred(pose))
    # The part of the difference that the bone's scatter does not explain may be a motion of the organs.
    unexplained = np.sqrt(max(1 - (_AGREED_SCATTERS / 2 * spread_mm / max(apart_mm, 1e-9)) ** 2, 0))
    agreed = replace(whole, matched="bone", offset=unexplained * step)
    return agreed.noting("the bone and the soft tissue agree")


def _fit_bone(body: RigidBody, problem: PoseProblem, ranked: Fits, plan: SearchPlan) -> Attempt:
    """Find the bone's pose, given the whole CT's ranking, whose best may well follow the organs."""
    assert body.bone is not None
    targets, soft = problem.targets, problem.uncentred(ranked.poses[0])
    refine_whole = cache(partial(_refine, problem, ranked, None, plan))
    points = transform_points(soft, body.bone.points)
    if not all(target.sees(points).any() for target in targets):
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
    problem = PoseProblem(body.whole, targets, plan.initial, plan.mm, plan.others, plan.limits)
    ranked = _rank_first(problem, plan)
    if body.bone is not None:
        return _fit_bone(body, problem, ranked, plan), problem
    clear = stages.leads_clearly(problem, ranked)
    if plan.looks_around and plan.searches and clear and not stages.is_convincing(problem, ranked):
        plan = replace(plan, looks_around=not stages.stands_alone(problem, ranked.poses[0]))
    return _refine(problem, *_settle(problem, ranked, plan, (stages.DENSE,)), plan), problem
