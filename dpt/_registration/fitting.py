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
from dpt._registration.refinement import refine
from dpt._registration.significance import STRONG_SIGMAS, Rival
from dpt._registration.solver import Fits, optimise, scatter_mm
from dpt._registration.stages import FOUND
from dpt._registration.targets import Target
from dpt._registration.verdict import Attempt
from dpt.geometry import se3_log

# Below this similarity of the whole CT, something has moved or is missing, and only the bone is fitted.
_MAY_BE_RIGID = 0.55
# Below this similarity a body is looked for in whitened images, which would weaken strong edges of its own.
_FAINT = 0.4
# The rival of a closer match is a true look-alike, and the matched filter would favour the less cluttered.
_FAINT_IF_UNCLEAR = 0.6
# The most that the bone's pose may differ from the whole CT's, however uncertain it is.
_AGREED_PIXELS = 0.3
# This only confirms a pose, so it saves the cost of finding the scan's cut faces.
_CHECK = replace(stages.EXACT, exact=False)
_NARROW = replace(stages.DENSE, rotations=200, starts=24)
_WIDE = replace(stages.DENSE, rotations=1000, pixel=1.0)
# A distant rival counts this much against a part that is best where its assembly puts it.
_UNEXPECTED_SHARE = 0.6
# The bone's pose is that of the whole CT if they differ by less than this many times the blocks' scatter.
_AGREED_SCATTERS = 6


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
    limits: Limits
    degrees: float = 0.0
    mm: float | None = 0.0
    candidates: Floats = field(default_factory=lambda: np.empty((0, 4, 4)))
    looks_around: bool = True
    others: Sequence[Placed] = ()
    report: Callable[[str], object] = lambda stage: None

    @property
    def searches(self) -> bool:
        return self.degrees > 0 or self.mm != 0

    def problem(
        self, anatomy: Anatomy, targets: Sequence[Target], start: Floats, *tissue: Placed
    ) -> PoseProblem:
        return PoseProblem(anatomy, targets, start, self.mm, (*self.others, *tissue), self.limits)


def _rank_first(problem: PoseProblem, plan: SearchPlan) -> Fits:
    candidates = problem.centred(plan.candidates)
    if not plan.searches:
        return stages.rank(problem, stages.follow_start(problem), candidates)
    plan.report("searching")
    fits = stages.search(problem, plan.degrees)
    return stages.rank(problem, stages.leaders(problem, fits), candidates) if len(candidates) else fits


def _look_around(problem: PoseProblem, ranked: Fits, plan: SearchPlan) -> tuple[Fits, Rival | None]:
    """Compare the best pose with its look-alikes. Returns those in range, and a better one that is not."""
    for _ in range(2):
        best = ranked.poses[0]
        both = stages.rank(problem, stages.leaders(problem, ranked), stages.find_look_alikes(problem, best))
        apart = problem.distance_mm(both.poses, best)
        is_same = apart <= max(problem.gap_mm, apart.min())
        inside = np.flatnonzero(is_same | (problem.allows(both.poses) & plan.searches))
        ranked = both.select(inside)
        if inside[0] > 0:
            return ranked, Rival(both.sigmas[0], apart[0], is_outside=True)
        is_strong = ranked.significance[0] > STRONG_SIGMAS and stages.leads_clearly(problem, ranked)
        if apart[0] < 2 * problem.gap_mm or (is_strong and stages.stands_alone(problem, ranked.poses[0])):
            break
    return ranked, None


def _settle(
    problem: PoseProblem, ranked: Fits, plan: SearchPlan, near: Floats | None = None
) -> tuple[Fits, Rival | None]:
    """Search densely while there is doubt: around the centred pose `near`, if any, and out from the start.

    Returns as `_look_around` does.
    """
    if not plan.looks_around or stages.is_convincing(problem, ranked):
        return ranked, None
    ranked, outsider = _look_around(problem, ranked, plan)
    start, mm = problem.centred(plan.initial), problem.search_mm
    # The smaller a range is, the finer its lattice can be, and the less chance can match in it.
    searches = (
        (stages.NEARBY_DEG, _NARROW, start if near is None else near, 0.5 * mm),
        (plan.degrees / 2, stages.DENSE, start, 0.55 * mm),
        (plan.degrees, _WIDE, start, mm),
    )
    for search in searches if plan.searches else ():
        if stages.leads_clearly(problem, ranked) or problem.expects(ranked.poses[0]):
            break
        # One view that holds beyond doubt leaves only its beam to search, which has been done.
        if len(problem.views) > 1 and ranked.sigmas[0].max() > STRONG_SIGMAS and problem.whitens:
            break
        plan.report("searching further")
        best, found = ranked.poses[0], problem.confine(stages.find_candidates(problem, *search))
        ranked = stages.rank(problem, stages.leaders(problem, ranked), found)
        if problem.distance_mm(best, ranked.poses[0]) > problem.gap_mm:
            ranked, outsider = _look_around(problem, ranked, plan)
    return ranked, outsider


def _refine(problem: PoseProblem, ranked: Fits, outsider: Rival | None, plan: SearchPlan) -> Attempt:
    plan.report("refining")
    if problem.anatomy.is_metal:
        problem, refinement = refine_outline(problem, ranked)
    else:
        refinement = refine(problem, ranked)
    rival = outsider or refinement.rival
    if problem.expects(refinement.finest.poses[0]) and rival.mm > 2 * problem.gap_mm:
        rival = Rival(_UNEXPECTED_SHARE * rival.sigmas, rival.mm)
    numbers, centre = np.zeros((len(problem.views), NUMBERS)), refinement.finest.poses[0, :3, 3]
    correction = Correction(problem.views, plan.sigmas, numbers, centre)
    return Attempt(problem, replace(refinement, rival=rival), correction, plan.searches or plan.looks_around)


def _if_bone_agrees(refine_whole: Callable[[], Attempt], bones: PoseProblem) -> Attempt | None:
    """Return the fit of the whole CT, which is the more exact, if the bone's own is within its scatter."""
    limit_mm = _AGREED_PIXELS * bones.pixels_mm[2]
    # The coarser level has a quarter of the rays, and is usually exact enough to confirm the pose.
    for pixel_mm, tolerance in zip(bones.pixels_mm[1:], (0.04, 0.1), strict=False):
        fits = optimise(bones, bones.level(pixel_mm), bones.start[None], _CHECK, 2, tolerance)
        # Refining the whole CT would not close so wide a gap.
        if bones.distance_mm(fits.poses[0], bones.start) > 5 * limit_mm:
            return None
        whole, spread_mm = refine_whole(), _AGREED_SCATTERS * scatter_mm(bones, fits)
        # A single view's depth is in far more doubt than any difference that the image hardly shows.
        both = fits.poses[0], bones.centred(whole.pose)
        apart_mm = min(float(bones.distance_mm(*both)), 1.5 * bones.apart_in_images_mm(*both).max())
        if apart_mm <= np.clip(spread_mm, limit_mm / 2, limit_mm) and whole.refinement.is_clear:
            own = whole.problem.centred(bones.uncentred(fits.poses[0]))
            step = se3_log(np.linalg.inv(whole.refinement.finest.poses[0]) @ own)
            # The part of the difference that the scatter does not explain may be a motion of the organs.
            step *= np.sqrt(max(1 - (spread_mm / 2 / max(apart_mm, 1e-9)) ** 2, 0))
            return replace(whole, matched="bone", offset=step, note="the bone and the soft tissue agree")
    return None


def _fit_bone(bone: Bone, problem: PoseProblem, ranked: Fits, plan: SearchPlan) -> Attempt:
    """Find the bone's pose, given the whole CT's ranking, whose best may well follow the organs."""
    targets, soft = problem.targets, problem.uncentred(ranked.poses[0])
    refine_whole = cache(partial(_refine, problem, ranked, None, plan))
    # Where the whole CT is not found, as a thin slab may not be, it says nothing of the bone.
    is_found = ranked.similarity.min() > FOUND and stages.leads_clearly(problem, ranked)
    if is_found and not all(target.sees(transform_points(soft, bone.points)).any() for target in targets):
        doubt = "no bone is in view at the best pose, and soft tissue may have moved; use a larger field"
        return refine_whole().doubting(doubt)
    tissue = (Placed(problem.anatomy, soft, solid=False), Placed(bone, soft, sign=-1, solid=False))
    bare = plan.problem(bone, targets, soft, *tissue)
    confirm = cache(partial(_if_bone_agrees, refine_whole, bare))
    is_rigid = is_found and ranked.similarity.min() > _MAY_BE_RIGID
    if is_rigid and stages.stands_alone(bare, bare.start) and (agreed := confirm()):
        return agreed

    plan.report("matching the bone")
    # Without a search the bone goes from the start, and not from where the organs have led.
    starts = stages.leaders(problem, ranked)
    starts = starts[plan.searches | (problem.distance_mm(starts, problem.start) < problem.size_mm / 6)]
    starts = np.r_[problem.uncentred(starts), [plan.initial], plan.candidates]
    # Soft tissue has the shape of the bone that it was scanned with, so it would pass for it if left in.
    tissue = tissue[0], replace(tissue[1], anatomy=bone.sharper)
    start, others = (soft, tissue) if is_found else (plan.initial, ())
    bones = plan.problem(bone.sharper, targets, start, *others).as_faint()
    # Organs stay within centimetres of the bone, so if they are found, it is looked for there first.
    found = _settle(bones, stages.rank(bones, bones.centred(starts)), plan, bones.start if is_found else None)
    note = "the pose is that of the bone"
    apart_mm = bones.apart_in_images_mm(found[0].poses[0], bones.start).max()
    if is_found and apart_mm > bones.pixels_mm[1]:
        note += f", and the soft tissue lies {apart_mm:.0f} mm from it"
    elif is_rigid and stages.leads_clearly(bones, found[0]) and (agreed := confirm()):
        return agreed
    return replace(_refine(bones, *found, plan), matched="bone", note=note)


def fit_body(body: Anatomy, targets: Sequence[Target], plan: SearchPlan) -> Attempt:
    """Return the best fit with the views as they are."""
    problem = plan.problem(body, targets, plan.initial)
    ranked = _rank_first(problem, plan)
    if isinstance(body.bone, Bone):
        return replace(_fit_bone(body.bone, problem, ranked, plan), organs=problem.uncentred(ranked.poses[0]))
    is_unclear = not (body.is_metal or stages.leads_clearly(problem, ranked))
    if ranked.similarity.min() < (_FAINT_IF_UNCLEAR if is_unclear else _FAINT):
        problem = problem.as_faint()
        ranked = stages.rank(problem, problem.start[None], stages.leaders(problem, ranked))
    elif plan.searches and plan.looks_around and stages.leads_clearly(problem, ranked):
        plan = replace(plan, looks_around=not stages.stands_alone(problem, ranked.poses[0]))
    return _refine(problem, *_settle(problem, ranked, plan), plan)
