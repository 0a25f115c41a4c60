"""Bodies in frame after frame: when to search, how bodies make room for each other, and what to remember."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dpt._arguments import Floats
from dpt._registration import stages, starts
from dpt._registration.covariance import Calibration
from dpt._registration.fitting import Body, Plan, correct_views, fit_body, with_views
from dpt._registration.problem import MAX_OVERLAP, Placed, Problem, is_in_view, transform_points
from dpt._registration.result import Registration
from dpt._registration.targets import Target
from dpt._registration.verdict import Attempt, is_clear, judge, without_evidence
from dpt.geometry import View

# A frame that keeps this share of the last searched frame's similarity has not lost the anatomy.
_STILL_ON_TRACK = 0.9
# The range of the search that follows on from one of all rotations.
_LOCATED_DEG = 12.0
# Picked points that a pose misses by this many picking errors speak against it.
_MAX_PICKING_ERRORS = 2.0
# Bodies that overlap in the images pull on each other, so they take turns until none moves this far.
_ROUNDS, _SETTLED_PIXELS = 5, 0.07


@dataclass(frozen=True)
class Settings:
    """What the caller asked for.

    Attributes:
        sigmas: One sigma of each of a view's six numbers.
        corrects_views: Whether views that disagree in scale may be corrected.
        refines_views: Whether all of their numbers are to be fitted.
    """

    search_deg: float
    search_mm: float | None
    sigmas: Floats
    corrects_views: bool
    refines_views: bool
    report: Callable[[str], object]


@dataclass(frozen=True)
class Finding:
    """An attempt, the calibration that it ended with, and its verdict."""

    attempt: Attempt
    calibration: Calibration
    result: Registration

    @property
    def stands_out(self) -> bool:
        """Whether the match is beyond doubt. It may still be too loose to trust, which no search mends."""
        refinement = self.attempt.refinement
        return self.attempt.doubt is None and is_clear(refinement.similarity, refinement.rival)

    def doubting(self, doubt: str) -> "Finding":
        result = replace(self.result, trusted=False, reason=doubt) if self.result.trusted else self.result
        return replace(self, attempt=self.attempt.doubting(doubt), result=result)


class Tracker:
    """Registers one body in frame after frame.

    Attributes:
        pose: The last trusted pose, or the initial one. None if that was no pose and none is trusted yet.
    """

    def __init__(self, body: Body, initial: Floats | starts.Start, settings: Settings) -> None:
        self.body, self._settings = body, settings
        self.pose = initial if isinstance(initial, np.ndarray) else None
        self._start = None if isinstance(initial, np.ndarray) else initial
        self._calibration = Calibration(settings.sigmas, np.zeros(6))
        self._views: tuple[View, ...] | None = None
        # What each view must reach for a frame to need no search.
        self._min_similarity: Floats | None = None

    @property
    def last_seen(self) -> Floats | None:
        """The last trusted pose."""
        return None if self._min_similarity is None else self.pose

    def find(
        self, targets: Sequence[Target], others: Sequence[Placed] = (), hint: Floats | None = None
    ) -> Finding:
        """Try the last pose alone, then a search around it or around `hint`, then one from no pose."""
        targets = with_views(targets, self._views) if self._views else targets
        settings, pose = self._settings, self.pose if hint is None else hint
        found: list[Finding] = []
        if pose is not None and (self._start is None or self._is_seen(targets, pose)):
            plan = Plan(pose, settings.search_deg, settings.search_mm, others=others, report=settings.report)
            if self._min_similarity is not None:
                attempt = fit_body(self.body, targets, replace(plan, degrees=0, mm=0, looks_around=False))[0]
                if (attempt.refinement.similarity >= self._min_similarity).all():
                    finding = self._judge(replace(attempt, tracked=True), self._calibration)
                    if finding.result.trusted:
                        return finding
            found.append(self._search(targets, plan))
        # Points were picked in the first frame, and say nothing of a body that was lost later.
        start = "anywhere" if isinstance(self._start, starts.Picks) and self.pose is not None else self._start
        for search in starts.PASSES:
            if start is None or (found and found[-1].stands_out):
                break
            settings.report("locating")
            poses = starts.locate(self.body.whole, targets, start, search, others)
            earlier = np.reshape([finding.attempt.pose for finding in found], (-1, 4, 4))
            plan = Plan(poses[0], _LOCATED_DEG, None, np.concatenate([poses, earlier]), others=others)
            found.append(
                self._check_points(self._search(targets, replace(plan, report=settings.report)), start)
            )
        return found[-1]

    def polish(self, finding: Finding, others: Sequence[Placed]) -> Finding:
        """Refine a pose and weigh its rivals again, among bodies that have been placed since it was found."""
        old = finding.attempt
        rivals = old.problem.uncentred(stages.leaders(old.problem, old.refinement.middle))
        plan = Plan(old.pose, candidates=rivals, looks_around=False, others=others)
        attempt = fit_body(self.body, old.problem.targets, plan)[0]
        attempt = replace(attempt, searched=old.searched, tracked=old.tracked, doubt=old.doubt)
        return self._judge(attempt, finding.calibration)

    def accept(self, finding: Finding) -> Registration:
        """Remember a frame's finding if it is trusted, and return its result."""
        result = finding.result
        if result.trusted:
            self.pose, self._views, self._calibration = (
                result.pose.copy(),
                result.refined_views,
                finding.calibration,
            )
            if finding.attempt.searched or self._min_similarity is None:
                self._min_similarity = _STILL_ON_TRACK * np.array(result.similarity)
        return result

    def skip(self, views: Sequence[View], reason: str) -> Registration:
        """Return the result of a frame that shows nothing."""
        pose = (
            self.pose
            if self.pose is not None
            else starts.pose_at(self.body.whole, starts.likely_places(views)[0])
        )
        return without_evidence(pose, len(views), reason)

    def _is_seen(self, targets: Sequence[Target], pose: Floats) -> bool:
        points = transform_points(pose, self.body.whole.points)
        return all(is_in_view(target.view, points).any() for target in targets)

    def _judge(self, attempt: Attempt, calibration: Calibration) -> Finding:
        views = (
            tuple(target.view for target in attempt.problem.targets) if calibration.allowances.any() else None
        )
        return Finding(attempt, calibration, replace(judge(attempt, calibration), refined_views=views))

    def _search(self, targets: Sequence[Target], plan: Plan) -> Finding:
        settings, calibration = self._settings, self._calibration
        attempt, whole = fit_body(self.body, targets, plan)
        if len(targets) > 1 and settings.corrects_views and not self._views:
            corrected = correct_views(self.body, attempt, plan, settings.sigmas, asked=settings.refines_views)
            if corrected:
                attempt, calibration = corrected
                whole = Problem(self.body.whole, attempt.problem.targets, attempt.pose, plan.mm, plan.others)
        finding = self._judge(attempt, calibration)
        if not (finding.result.trusted and plan.searches):
            return finding
        settings.report("checking")
        if attempt.problem.anatomy is self.body.whole:
            whole, middle = attempt.problem, attempt.refinement.middle
        else:
            # The organs tell left from right better than the skeleton does.
            poses = [attempt.pose, *(other.pose for other in attempt.problem.others if other.sign < 0)]
            middle = stages.rank(whole, whole.centred(np.array(poses)))
        if (index := stages.find_mirrored_image(whole, middle, plan.degrees)) is not None:
            return finding.doubting(
                f"image {index} matches better when mirrored left to right; it may be flipped, or the start "
                "may face the wrong way (AP for PA)"
            )
        return finding

    def _check_points(self, finding: Finding, start: starts.Start) -> Finding:
        if isinstance(start, starts.Picks):
            miss_mm = float(start.misses_mm(finding.result.pose))
            if miss_mm > _MAX_PICKING_ERRORS * starts.picking_error_mm(self.body.whole):
                return finding.doubting(
                    f"the best match puts the picked points {miss_mm:.0f} mm from their pixels; check them"
                )
        return finding


def _has_moved(before: Finding, after: Finding) -> bool:
    problem = after.attempt.problem
    apart_mm = problem.apart_in_images_mm(*problem.centred(np.array([before.result.pose, after.result.pose])))
    return apart_mm > _SETTLED_PIXELS * problem.pixels_mm[2]


def _separate(trackers: Sequence[Tracker], findings: list[Finding]) -> list[Finding]:
    """Distrust a body that has ended in the place of a trusted one."""
    checked = list(findings)
    for index, (tracker, finding) in enumerate(zip(trackers, findings, strict=True)):
        for other, (neighbour, found) in enumerate(zip(trackers, findings, strict=True)):
            if other == index or not found.result.trusted:
                continue
            overlap = Placed(neighbour.body.whole, found.result.pose).overlap(
                tracker.body.whole, finding.result.pose
            )
            if overlap > MAX_OVERLAP:
                doubt = f"it takes the place of body {other}: {overlap:.0%} of one is inside the other"
                checked[index] = replace(finding, result=replace(finding.result, trusted=False, reason=doubt))
    return checked


def register_together(
    trackers: Sequence[Tracker], targets: Sequence[Target], assembly: Tracker | None
) -> list[Registration]:
    """Register several bodies in one frame.

    Each is searched for in images without those found so far, and outside their places. `assembly` holds all
    of them as they were scanned. It says which look-alike is which, where they have moved little since.
    """
    hint = None
    if assembly is not None and (together := assembly.find(targets)).result.trusted:
        hint = together.result.pose
    findings: dict[int, Finding] = {}

    def others_of(index: int) -> list[Placed]:
        placed = []
        for other, tracker in enumerate(trackers):
            if other != index and other in findings and findings[other].result.trusted:
                placed.append(Placed(tracker.body.whole, findings[other].result.pose))
            elif other != index and (likely := tracker.last_seen if hint is None else hint) is not None:
                # It may have moved, so it keeps nothing out. Where it has, its gain is fitted as zero.
                placed.append(Placed(tracker.body.whole, likely, solid=False))
        return placed

    def count_trusted() -> int:
        return sum(finding.result.trusted for finding in findings.values())

    # A large body has the fewest look-alikes.
    order = sorted(
        range(len(trackers)), key=lambda index: -trackers[index].body.whole.points.var(axis=0).prod()
    )
    known_before: dict[int, int] = {}
    for index in order * 2:
        if index not in findings or (
            not findings[index].result.trusted and count_trusted() > known_before[index]
        ):
            known_before[index] = count_trusted()
            findings[index] = trackers[index].find(targets, others_of(index), hint)
    for _ in range(_ROUNDS):
        before = dict(findings)
        for index in order:
            if findings[index].stands_out and (others := others_of(index)):
                findings[index] = trackers[index].polish(findings[index], others)
        if not any(_has_moved(before[index], findings[index]) for index in order):
            break
    checked = _separate(trackers, [findings[index] for index in range(len(trackers))])
    return [tracker.accept(finding) for tracker, finding in zip(trackers, checked, strict=True)]
