"""Bodies in frame after frame: when to search, how bodies make room for each other, and what to remember."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import permutations

import numpy as np

from dpt._arguments import Floats
from dpt._registration import stages, starts
from dpt._registration.adjustment import correct_views
from dpt._registration.anatomy import Anatomy
from dpt._registration.calibration import Correction
from dpt._registration.fitting import SearchPlan, fit_body
from dpt._registration.mistakes import find_mirrored_image, name_mistake
from dpt._registration.options import Options
from dpt._registration.problem import MAX_OVERLAP, Placed, transform_points
from dpt._registration.result import Registration
from dpt._registration.significance import WEAK_SIGMAS, Rival
from dpt._registration.targets import Target
from dpt._registration.verdict import Attempt
from dpt.geometry import View

# A frame that keeps this share of the last searched frame's similarity has not lost the anatomy.
_STILL_ON_TRACK = 0.9
# The range of the search that follows on from one of all rotations.
_LOCATED_DEG = 12.0
# Picked points that a pose misses by this many picking errors speak against it.
_MAX_PICKING_ERRORS = 2.0
# The evidence by which a bone must prefer an image as it is, to overrule organs that prefer it mirrored.
_UNMIRRORED_LOG_ODDS = 10.0
# Bodies that overlap in the images pull on each other, so they take turns until none moves this far.
_ROUNDS, _SETTLED_PIXELS = 5, 0.07


class Tracker:
    """Registers one body in frame after frame.

    Attributes:
        pose: The last trusted pose, or the initial one. None if that was no pose and none is trusted yet.
    """

    def __init__(
        self, body: Anatomy, initial: Floats | starts.Start, options: Options, *, alone: bool
    ) -> None:
        """Only a body that is `alone` may correct the views."""
        self.body, self._options, self._alone = body, options, alone
        self.pose = initial if isinstance(initial, np.ndarray) else None
        self._start = None if isinstance(initial, np.ndarray) else initial
        self._correction: Correction | None = None
        self._views: list[View] = []
        # What each view must reach for a frame to need no search.
        self._min_similarity: Floats | None = None

    @property
    def last_seen(self) -> Floats | None:
        """The last trusted pose."""
        return None if self._min_similarity is None else self.pose

    def find(
        self, targets: Sequence[Target], others: Sequence[Placed] = (), hint: Floats | None = None
    ) -> Attempt:
        """Try the last pose alone, then a search around it or around `hint`, then one from no pose."""
        if (views := [target.view for target in targets]) != self._views:
            self._views, self._correction = views, None
        targets = self._correction.apply(targets) if self._correction else targets
        options, pose = self._options, self.pose if hint is None else hint
        limits, unlimited = (replace(options.limits_at(each), expected=hint) for each in (self.pose, None))
        base = SearchPlan(np.eye(4), options.sigmas, limits, others=others, report=options.report)
        found: list[Attempt] = []
        if pose is not None and (self._start is None or self._is_seen(targets, pose)):
            plan = replace(base, initial=pose, degrees=options.degrees, mm=options.search_mm)
            if self._min_similarity is not None and len(self._min_similarity) == len(targets):
                attempt = fit_body(self.body, targets, replace(plan, degrees=0, mm=0, looks_around=False))
                attempt = replace(attempt, correction=self._correction or attempt.correction)
                if (attempt.refinement.similarity >= self._min_similarity).all() and attempt.result.trusted:
                    return attempt
            found.append(self._search(targets, plan))
        # Points were picked in the first frame, and say nothing of a body that was lost later.
        start = "anywhere" if isinstance(self._start, starts.Picks) and self.pose is not None else self._start
        for search in starts.PASSES:
            if start is None or (found and found[-1].stands_out):
                break
            options.report("locating")
            poses = starts.locate(self.body, targets, start, search, others, unlimited)
            candidates = np.array([*poses, *(attempt.pose for attempt in found)])
            plan = replace(base, initial=poses[0], degrees=_LOCATED_DEG, mm=None, candidates=candidates)
            found.append(self._check_points(self._search(targets, replace(plan, limits=unlimited)), start))
        return found[-1]

    def polish(self, old: Attempt, others: Sequence[Placed]) -> Attempt:
        """Refine a pose and weigh its rivals again, among bodies that have been placed since it was found."""
        rivals = old.problem.uncentred(stages.leaders(old.problem, old.refinement.middle))
        plan = SearchPlan(old.pose, old.correction.sigmas, old.problem.limits, others=others)
        attempt = fit_body(
            self.body, old.problem.targets, replace(plan, candidates=rivals, looks_around=False)
        )
        return replace(attempt, searched=old.searched, doubt=old.doubt)

    def accept(self, attempt: Attempt) -> Registration:
        """Remember a frame's fit if it is trusted, and return its result."""
        result = attempt.result
        if result.trusted:
            self.pose = result.pose.copy()
            self._correction = attempt.correction if attempt.correction.numbers.any() else None
            if attempt.searched or self._min_similarity is None:
                self._min_similarity = _STILL_ON_TRACK * np.array(result.similarity)
        return result

    def likely_pose(self, views: Sequence[View]) -> Floats:
        """Return the last trusted pose or the initial one, or else one in the middle of the views."""
        if self.pose is not None:
            return self.pose
        return starts.pose_at(self.body, starts.likely_places(views)[0])

    def _is_seen(self, targets: Sequence[Target], pose: Floats) -> bool:
        points = transform_points(pose, self.body.points)
        return all(target.sees(points).any() for target in targets)

    def _search(self, targets: Sequence[Target], plan: SearchPlan) -> Attempt:
        attempt = fit_body(self.body, targets, plan)
        if self._correction:
            attempt = replace(attempt, correction=self._correction)
        elif self._alone:
            attempt = correct_views(self.body, attempt, plan, asked=self._options.refine_views)
        similarity = attempt.refinement.similarity
        is_poor = self._alone and self._start is None and similarity.min() < stages.FOUND
        # An assembly has had the check for a mirrored image, and a round target is its own.
        may_be_mirrored = plan.searches and plan.limits.expected is None and plan.limits.turns
        if len(targets) > 1 and similarity.min() > stages.CONVINCING:
            return attempt
        # The organs tell left from right better than the skeleton does.
        whole = plan.problem(self.body, attempt.problem.targets, plan.initial)
        if is_poor and not attempt.refinement.is_clear:
            return replace(attempt, mistake=name_mistake(whole, int(similarity.argmin()), plan.degrees))
        if may_be_mirrored and attempt.result.trusted:
            plan.report("checking")
            poses = np.array([pose for pose in (attempt.pose, attempt.organs) if pose is not None])
            is_weak = attempt.refinement.significance < WEAK_SIGMAS
            if mirrored := find_mirrored_image(whole, whole.centred(poses), plan.degrees, is_weak=is_weak):
                return self._weigh_mirrored(attempt, plan, *mirrored)
        return attempt

    def _weigh_mirrored(self, attempt: Attempt, plan: SearchPlan, index: int, pose: Floats) -> Attempt:
        """Organs that have moved may suit a mirrored image by chance, so a bone that is faint decides."""
        if attempt.matched == "bone" and attempt.problem.whitens:
            near = replace(plan, initial=pose, degrees=0, mm=0, limits=self._options.limits_at(None))
            other = fit_body(self.body, [attempt.problem.targets[index].flip(1)], near).refinement
            sigmas = np.maximum(other.sigmas, other.rival.sigmas)
            if Rival(sigmas).log_odds(attempt.refinement.sigmas[[index]]) > _UNMIRRORED_LOG_ODDS:
                return attempt
        return attempt.doubting(
            f"image {index} matches better when mirrored left to right; it may be flipped, or the start may "
            "face the wrong way (AP for PA)"
        )

    def _check_points(self, attempt: Attempt, start: starts.Start) -> Attempt:
        if isinstance(start, starts.Picks):
            miss_mm = float(start.misses_mm(attempt.pose))
            if miss_mm > _MAX_PICKING_ERRORS * starts.picking_error_mm(self.body):
                return attempt.doubting(
                    f"the best match puts the picked points {miss_mm:.0f} mm from their pixels; check them"
                )
        return attempt


def _has_moved(before: Attempt, after: Attempt) -> bool:
    problem = after.problem
    apart_mm = problem.apart_in_images_mm(*problem.centred(np.array([before.pose, after.pose]))).max()
    return apart_mm > _SETTLED_PIXELS * problem.pixels_mm[2]


def _separate(trackers: Sequence[Tracker], attempts: list[Attempt]) -> list[Attempt]:
    """Distrust a body that has ended in the place of a trusted one."""
    checked = list(attempts)
    for index, other in permutations(range(len(trackers)), 2):
        placed = Placed(trackers[other].body, attempts[other].pose)
        overlap = placed.overlap(trackers[index].body, attempts[index].pose)
        if attempts[other].result.trusted and overlap > MAX_OVERLAP:
            checked[index] = attempts[index].doubting(
                f"it takes the place of body {other}: {overlap:.0%} of one is inside the other"
            )
    return checked


def register_together(
    trackers: Sequence[Tracker], targets: Sequence[Target], assembly: Tracker | None
) -> list[Registration]:
    """Register several bodies in one frame.

    Each is searched for in images without those found so far, and outside their places. `assembly` holds all
    of them as they were scanned. It says which look-alike is which, where they have moved little since.
    """
    hint = None
    if assembly is not None and (together := assembly.find(targets)).stands_out:
        hint = together.pose
    attempts: dict[int, Attempt] = {}

    def others_of(index: int) -> list[Placed]:
        placed = []
        for other, tracker in enumerate(trackers):
            if other != index and other in attempts and attempts[other].stands_out:
                placed.append(Placed(tracker.body, attempts[other].pose))
            elif other != index and (likely := tracker.last_seen if hint is None else hint) is not None:
                # One that was last seen may have moved, so it keeps nothing out. Where it has, its gain is
                # fitted as zero. The parts of an assembly do keep each other out, as they may look alike.
                placed.append(Placed(tracker.body, likely, solid=hint is not None))
        return placed

    def count_found() -> int:
        return sum(attempt.stands_out for attempt in attempts.values())

    # A large body has the fewest look-alikes.
    order = sorted(
        range(len(trackers)), key=lambda index: -np.linalg.det(np.cov(trackers[index].body.points.T))
    )
    known_before: dict[int, int] = {}
    for index in order * 2:
        if index not in attempts or (not attempts[index].stands_out and count_found() > known_before[index]):
            known_before[index] = count_found()
            attempts[index] = trackers[index].find(targets, others_of(index), hint)
    for _ in range(_ROUNDS):
        before = dict(attempts)
        for index in order:
            if attempts[index].stands_out and (others := others_of(index)):
                attempts[index] = trackers[index].polish(attempts[index], others)
        if not any(_has_moved(before[index], attempts[index]) for index in order):
            break
    checked = _separate(trackers, [attempts[index] for index in range(len(trackers))])
    return [tracker.accept(attempt) for tracker, attempt in zip(trackers, checked, strict=True)]
