"""Whether to trust a pose. This only reads the fits: it starts no search.

No reason advises a narrower search or a smaller field. Those hide a rival without making it wrong.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dpt._arguments import Floats
from dpt._registration.covariance import across_and_depth_mm, estimate_covariances
from dpt._registration.problem import PoseProblem
from dpt._registration.result import Registration
from dpt._registration.stages import Refinement, is_clear
from dpt.geometry._se3 import cross_matrix
from dpt.kernels.patch_constants import SUPPORT

# Without a search there is no rival to measure against, so the match itself must convince.
_MIN_SIMILARITY_WITHOUT_SEARCH = 0.45
_MIN_PATCHES = 4
_MAX_ACROSS_MM = 3.0
# One view gets depth from magnification, and a small bone shows too little of it. Its turns out of the
# image's plane are then in doubt too. This is the most doubt in depth, as a share of the anatomy's width.
_MAX_DEPTH = 1 / 15
# The variance of a pose that nothing is known of.
_UNKNOWN = 1e12


@dataclass(frozen=True)
class Attempt:
    """A fit, with what its verdict needs to know of how it was found.

    Attributes:
        sigmas: One sigma of each of a view's six numbers, before any fit.
        allowances: How free each of them was, if the views were fitted.
        searched: Whether a search compared it with other poses.
        tracked: Whether it follows on from a frame in which one did.
        matched: As in `Registration`.
        doubt: A reason for distrust that the fit itself does not show.
        notes: Clauses for the reason of a trusted pose.
        offset: A centred step by which another sound fit differs, and which adds to the covariance.
    """

    problem: PoseProblem
    refinement: Refinement
    sigmas: Floats
    searched: bool
    allowances: Floats | None = None
    tracked: bool = False
    matched: str = "all"
    doubt: str | None = None
    notes: tuple[str, ...] = ()
    offset: Floats | None = None

    @property
    def pose(self) -> Floats:
        """The best pose, in the volume's own frame."""
        return self.problem.uncentred(self.refinement.finest.poses[0])

    @property
    def stands_out(self) -> bool:
        """Whether the match is beyond doubt. It may still be too loose to trust, which no search mends."""
        return self.doubt is None and self.refinement.is_clear

    @cached_property
    def result(self) -> Registration:
        return _judge(self)

    def doubting(self, doubt: str) -> "Attempt":
        return replace(self, doubt=self.doubt or doubt)

    def noting(self, note: str) -> "Attempt":
        return replace(self, notes=(*self.notes, note))


def _doubt_of_match(attempt: Attempt) -> str | None:
    refinement, what = attempt.refinement, "the bone" if attempt.matched == "bone" else "the volume"
    worst = int(refinement.similarity.argmin())
    similarity = float(refinement.similarity[worst])
    patches = refinement.finest.best_by_view[:, SUPPORT] + refinement.middle.best_by_view[:, SUPPORT]
    if patches.min() < _MIN_PATCHES:
        return f"view {patches.argmin()} shows too little of {what} where its image has detail"
    compared = attempt.searched or attempt.tracked
    if not is_clear(refinement.similarity, 0) or (
        not compared and similarity < _MIN_SIMILARITY_WITHOUT_SEARCH
    ):
        return (
            f"image {worst} matches {what} poorly (similarity {similarity:.2f}); the start may be too "
            "far off, the image may not belong to its view, or its bone may be dark instead of bright"
        )
    if refinement.rival > 1 and refinement.rival_is_outside:
        return (
            f"another pose, {refinement.rival_mm:.0f} mm away and outside the search, matches {what} better "
            f"({refinement.rival:.0%} of the score); widen the search"
        )
    if not refinement.is_clear:
        return (
            f"another pose, {refinement.rival_mm:.0f} mm away, matches {what} almost as well "
            f"({refinement.rival:.0%} of the score, at similarity {similarity:.2f}); "
            "add a view, or use a larger field"
        )
    return None


def _doubt_of_precision(attempt: Attempt, of_images: Floats, across_mm: float) -> str | None:
    problem, finest = attempt.problem, attempt.refinement.finest
    across, depth = across_and_depth_mm(problem, finest.poses[0], of_images)
    if across > min(_MAX_ACROSS_MM, problem.size_mm / 15) or depth > _MAX_DEPTH * problem.size_mm:
        spread_mm = np.hypot(across, depth)
        within = f"only to about {spread_mm:.2g} mm" if spread_mm < 100 else "in some directions only"
        return f"the images fix the pose {within}; add a view from another direction"
    if across_mm > _MAX_ACROSS_MM:
        return f"the views' calibration leaves {across_mm:.2g} mm of doubt across the beam; calibrate them"
    if finest.remaining_mm[0] > problem.pixels_mm[-1] / 2 + (depth if len(problem.targets) == 1 else 0):
        return f"the pose had not settled: its next step was {finest.remaining_mm[0]:.2g} mm"
    return None


def _judge(attempt: Attempt) -> Registration:
    """Return the best pose in the volume's own frame, with its covariance and verdict."""
    problem, refinement = attempt.problem, attempt.refinement
    of_images, of_views = estimate_covariances(
        problem, refinement.finest, refinement.similarity, attempt.sigmas, attempt.allowances
    )
    centred = (
        of_images + of_views + (0 if attempt.offset is None else np.outer(attempt.offset, attempt.offset))
    )
    across_mm, depth_mm = across_and_depth_mm(problem, refinement.finest.poses[0], centred)
    doubt = _doubt_of_match(attempt) or attempt.doubt or _doubt_of_precision(attempt, of_images, across_mm)
    reason = f"every image matches (similarity {refinement.similarity.min():.2f} or more)"
    if attempt.searched:
        reason += ", and no other pose in the search comes close"
    notes = list(attempt.notes)
    if len(problem.targets) == 1 or depth_mm > 3 * across_mm:
        notes.append(
            f"it holds to {across_mm:.2g} mm across the beam, and to {depth_mm:.2g} mm in depth "
            "(add a view from another direction to fix that)"
        )
    to_own_frame = np.eye(6)
    to_own_frame[:3, 3:] = cross_matrix(problem.centre)
    own = to_own_frame @ centred @ to_own_frame.T
    return Registration(
        pose=attempt.pose,
        covariance=(own + own.T) / 2,
        trusted=doubt is None,
        reason=doubt or "; ".join([reason, *notes]),
        similarity=tuple(refinement.similarity.tolist()),
        across_mm=across_mm,
        depth_mm=depth_mm,
        matched=attempt.matched,
        refined_views=None if attempt.allowances is None else tuple(problem.views),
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
