"""Whether to trust a pose.

No reason advises a narrower search or a smaller field. Those hide a rival without making it wrong.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dpt._arguments import Floats
from dpt._registration.calibration import Correction, beam_axes
from dpt._registration.conflicts import fit_views_apart, may_conflict
from dpt._registration.evidence import Evidence, weigh_evidence
from dpt._registration.outlines import measure_overhang
from dpt._registration.problem import PoseProblem, point_moves, transform_points
from dpt._registration.refinement import Refinement
from dpt._registration.result import Registration
from dpt._registration.significance import chance, is_clear
from dpt.geometry._se3 import cross_matrix
from dpt.kernels.patch_constants import SUPPORT

# Above this similarity nearly all rendered detail is in the images. If the last fit also has this many blocks
# in each view, it needs no second survey.
_CLOSE, _MIN_BLOCKS = 0.65, 12
_MIN_PATCHES = 4
_MAX_ACROSS_MM = 3.0
# The similarity that metal needs in some view, and the share of its rim that may lie where there is none.
_MIN_OUTLINE, _MAX_OVERHANG = 0.6, 0.01
# The most doubt that the images may leave, as a share of the anatomy's width. One view gets its depth from
# magnification, so that may be in doubt by the whole width, as long as the turns are not.
_MAX_SHARE, _MAX_TURN = 1 / 15, np.radians(5)
# Anatomy under this share of the image's width is a small part of what casts it.
_FAINT_SHARE = 0.5
# No C-arm sags further than this. Views that disagree by more do not belong together.
_MAX_ASIDE_MM = 15.0
# The variance of a pose that nothing is known of.
_UNKNOWN = 1e12


@dataclass(frozen=True)
class Attempt:
    """A fit, with what its verdict needs to know of how it was found.

    Attributes:
        correction: What has been done to the stated views.
        searched: Whether a search compared it with other poses.
        matched: As in `Registration`.
        doubt: A reason for distrust that the fit itself does not show.
        mistake: What is wrong with the image that matches worst, if that is known.
        note: A clause for the reason of a trusted pose.
        offset: A centred step by which another sound fit differs, and which adds to the covariance.
        organs: The pose at which the whole CT matches best, if the fit is that of its bone.
    """

    problem: PoseProblem
    refinement: Refinement
    correction: Correction
    searched: bool
    matched: str = "all"
    doubt: str | None = None
    mistake: str | None = None
    note: str = ""
    offset: Floats | None = None
    organs: Floats | None = None

    @property
    def pose(self) -> Floats:
        """The best pose, in the volume's own frame."""
        return self.problem.uncentred(self.problem.confine(self.refinement.finest.poses[:1])[0])

    @property
    def stands_out(self) -> bool:
        """Whether the match is beyond doubt. It may still be too loose to trust, which no search mends."""
        return self.doubt is None and self.refinement.is_clear

    @cached_property
    def evidence(self) -> Evidence:
        problem, finest = self.problem, self.refinement.finest
        is_close = self.refinement.similarity.min() > _CLOSE
        has_blocks = min(np.count_nonzero(each[0, ..., SUPPORT]) for each in finest.blocks) >= _MIN_BLOCKS
        close = finest if is_close and has_blocks else None
        return weigh_evidence(problem, finest.poses[0], self.correction, problem.pixels_mm[2], close=close)

    @cached_property
    def conflicts(self) -> bool:
        """Whether the views disagree by more than the evidence can measure."""
        return may_conflict(self.problem, self.refinement.finest) and self.apart is not None

    @cached_property
    def apart(self) -> Floats | None:
        """Each view's own centred pose, if those match clearly better than one for all."""
        return fit_views_apart(self.problem, self.refinement.finest.poses[0])

    @cached_property
    def result(self) -> Registration:
        return _judge(self)

    def doubting(self, doubt: str) -> "Attempt":
        return replace(self, doubt=self.doubt or doubt)


def _likeliest_cause(attempt: Attempt) -> str:
    """Say why an image matches poorly."""
    problem = attempt.problem
    points = transform_points(attempt.refinement.finest.poses[0], problem.points)
    seen = min(target.sees(points).mean() for target in problem.targets)
    if attempt.mistake:
        return attempt.mistake
    if seen < 0.1:
        return f"only {seen:.0%} of it lies in the image's field; use a larger one, or a nearer start"
    if problem.size_mm < _FAINT_SHARE * np.sqrt(problem.views[0].pixels * problem.pitches[0].prod()):
        return "it is faint among what else the image shows; keep more of the CT, or give the rest as a body"
    return "the start may be too far off, or the image may show other anatomy"


def _doubt_of_outline(attempt: Attempt) -> str | None:
    """Metal that overlaps other metal can fill their joint shadow, usually by coming nearer the source."""
    similarity = attempt.refinement.similarity.max()
    if measure_overhang(attempt.problem, attempt.refinement.finest.poses[0]) > _MAX_OVERHANG:
        return "it reaches beyond the shadow in the image; check its size, and give other metal as a body"
    if similarity < _MIN_OUTLINE:
        return f"only part of its outline matches (similarity {similarity:.2f}); give other metal as a body"
    return None


def _doubt_of_match(attempt: Attempt) -> str | None:
    refinement, what = attempt.refinement, "the bone" if attempt.matched == "bone" else "the volume"
    worst = int(refinement.sigmas.argmin())
    similarity = float(refinement.similarity[worst])
    patches = refinement.finest.best_by_view[:, SUPPORT] + refinement.middle.best_by_view[:, SUPPORT]
    if patches.min() < _MIN_PATCHES:
        return f"view {patches.argmin()} shows too little of {what} where its image has detail"
    sigmas = refinement.sigmas
    if attempt.mistake or not is_clear(sigmas, chance(attempt.problem, refinement.fine.poses[0], sigmas)):
        return (
            f"image {worst} matches {what} poorly (similarity {similarity:.2f}); {_likeliest_cause(attempt)}"
        )
    if attempt.problem.anatomy.is_metal and (doubt := _doubt_of_outline(attempt)):
        return doubt
    if refinement.is_clear:
        return None
    rival, own = refinement.rival, refinement.significance
    if rival.is_outside:
        return f"another pose, {rival.mm:.0f} mm away and outside the search, matches {what} better; widen it"
    return (
        f"another pose, {rival.mm:.0f} mm away, matches {what} almost as well ({rival.significance:.1f} "
        f"standard deviations against {own:.1f}); add a view, or use a larger field"
    )


def _across_and_depth_mm(problem: PoseProblem, pose: Floats, centred: Floats) -> tuple[float, float]:
    """Return the RMS error across and along one view's beam, or the least certain direction of several."""
    moves = point_moves(problem.points[::4])
    spread = (moves @ centred @ moves.swapaxes(1, 2)).mean(axis=0)
    beam, fan = np.linalg.eigh(spread)[1][:, -1], 0.0
    if len(problem.targets) == 1:
        view, centre = problem.views[0], pose[:3, 3]
        beam = pose[:3, :3].T @ (beam_axes(view, centre)[0][0] if view.parallel else centre - view._beam)
        # The beam may be taken through any point near the middle, and depth then counts in part as across.
        fan = 0 if view.parallel else problem.points.var(axis=0).sum() / 12 / (beam @ beam)
        beam /= np.linalg.norm(beam)
    depth = abs(beam @ spread @ beam)
    return float(np.sqrt(abs(np.trace(spread) - depth) + fan * depth)), float(np.sqrt(depth))


def _doubt_of_precision(attempt: Attempt) -> str | None:
    problem, finest, evidence = attempt.problem, attempt.refinement.finest, attempt.evidence
    across, depth = _across_and_depth_mm(problem, finest.poses[0], evidence.of_images)
    # One view's depth may be pulled out of the range by its distances alone.
    pulled = _across_and_depth_mm(problem, finest.poses[0], np.outer(evidence.step, evidence.step))
    is_pulled = pulled[0] > 1.5 * across or (len(problem.targets) > 1 and pulled[1] > 1.5 * depth)
    if is_pulled and not problem.allows(finest.poses[:1], 0.99)[0]:
        return "the best pose lies at the edge of the stated range; widen the search"
    aside_mm = np.linalg.norm(evidence.numbers[:, 1:3], axis=1).max()
    if attempt.conflicts or aside_mm > _MAX_ASIDE_MM + 3 * attempt.correction.sigmas[1]:
        how = "each other" if attempt.conflicts else f"each other by {aside_mm:.0f} mm"
        return f"the views contradict {how}; one is out of place, or the patient has moved between them"
    if evidence.field_mm > _MAX_ACROSS_MM / 2:
        return (
            f"the anatomy is not rigid: its parts lie about {evidence.field_mm:.1f} mm from any one pose; "
            "register them as several bodies"
        )
    most_mm, turn = _MAX_SHARE * problem.size_mm, np.sqrt(abs(np.trace(evidence.of_images[3:, 3:])))
    suffices = len(problem.targets) == 1 and depth < problem.size_mm and turn < _MAX_TURN
    if across > min(_MAX_ACROSS_MM, most_mm) or (depth > most_mm and not suffices):
        spread_mm = np.hypot(across, depth)
        within = f"only to about {spread_mm:.2g} mm" if spread_mm < 100 else "in some directions only"
        return f"the images fix the pose {within}; add a view from another direction"
    across_mm = _across_and_depth_mm(problem, finest.poses[0], evidence.likely)[0]
    if across_mm > _MAX_ACROSS_MM:
        cause = "the views' calibration leaves"
        if attempt.correction.numbers.any():
            cause = f"the views are not as stated ({attempt.correction.describe()}), which leaves"
        return f"{cause} {across_mm:.2g} mm of doubt across the beam; calibrate them"
    if finest.remaining_mm[0] > problem.pixels_mm[-1] / 2 + np.hypot(across, depth):
        return f"the pose had not settled: its next step was {finest.remaining_mm[0]:.2g} mm"
    return None


def _judge(attempt: Attempt) -> Registration:
    """Return the best pose in the volume's own frame, with its covariance and verdict."""
    problem, refinement = attempt.problem, attempt.refinement
    evidence, correction, basis = attempt.evidence, attempt.correction, problem.basis
    # Parts that are off the rigid pose count as an error of it. A held depth is anywhere in the range.
    held = (
        np.diag([1.0, 1, 1, 0, 0, 0])
        @ (np.eye(6) - basis @ basis.T)
        * (problem.limits.mm or problem.usual_search_mm) ** 2
        / 3
    )
    bent = basis @ np.linalg.inv(basis.T @ problem.metric @ basis) @ basis.T * evidence.field_mm**2 / 4
    centred = evidence.covariance + refinement.spread + held + bent + 1e-14 * np.eye(6)
    centred += 0 if attempt.offset is None else np.outer(attempt.offset, attempt.offset)
    across_mm, depth_mm = _across_and_depth_mm(problem, refinement.finest.poses[0], centred)
    doubt = _doubt_of_match(attempt) or attempt.doubt or _doubt_of_precision(attempt)
    reason = f"every image matches (similarity {refinement.similarity.min():.2f} or more)"
    if attempt.searched:
        reason += ", and no other pose in the search comes close"
    notes = [attempt.note] if attempt.note else []
    if correction.numbers.any():
        notes.append(f"the views were not as stated, so they were corrected ({correction.describe()})")
    if evidence.field_mm > 0.5:
        notes.append(f"parts of the anatomy lie about {evidence.field_mm:.1f} mm from the rigid pose")
    if len(problem.targets) == 1 or depth_mm > 3 * across_mm:
        notes.append(
            f"it holds to {across_mm:.2g} mm across the beam, and to {depth_mm:.2g} mm in depth "
            "(add a view from another direction to fix that)"
        )
    to_own_frame = np.eye(6)
    to_own_frame[:3, 3:] = cross_matrix(problem.centre)
    own = to_own_frame @ centred @ to_own_frame.T
    places, distortions = np.hsplit(correction.numbers, [6])
    return Registration(
        pose=attempt.pose,
        covariance=(own + own.T) / 2,
        trusted=doubt is None,
        reason=doubt or "; ".join([reason, *notes]),
        similarity=tuple(refinement.similarity.tolist()),
        across_mm=across_mm,
        depth_mm=depth_mm,
        matched=attempt.matched,
        refined_views=tuple(problem.views) if places.any() and len(places) > 1 else None,
        distortion=tuple(map(tuple, distortions.tolist())) if distortions.any() else None,
    )


def without_evidence(pose: Floats, views: int, reason: str) -> Registration:
    """Return an untrusted result for a frame in which nothing could be fitted."""
    return Registration(
        pose=pose.copy(),
        covariance=_UNKNOWN * np.eye(6),
        trusted=False,
        reason=reason,
        similarity=(0.0,) * views,
        across_mm=_UNKNOWN**0.5,
        depth_mm=_UNKNOWN**0.5,
    )
