"""Views that disagree by several pixels. Together they lead to a pose that suits one and loses the others."""

import numpy as np

from dpt._arguments import Floats
from dpt._registration.calibration import beam_axes
from dpt._registration.problem import PoseProblem
from dpt._registration.search import RANGE_FACTOR, shifted_share
from dpt._registration.significance import ODDS, STRONG_SIGMAS, Rival, chance, is_clear, log_likelihood
from dpt._registration.solver import Fits
from dpt._registration.stages import NEARBY, find_candidates, rank

# Views that raise the significance this many times when each has a pose of its own do not just fit noise.
_REAL_GAIN = 1.025
# An image that is a few pixels out of place never has this similarity.
_IN_PLACE = 0.5
# Views whose magnifications seem to be off by more than this show something else.
MAX_SCALE = 0.13


def may_conflict(problem: PoseProblem, fits: Fits) -> bool:
    """Whether one of several views might match better if its image were shifted a few pixels."""
    # An outline that is shifted matches so poorly that it needs no such test.
    if len(problem.targets) == 1 or problem.anatomy.is_metal or fits.similarity.min() > _IN_PLACE:
        return False
    level = problem.level(problem.pixels_mm[2])
    return 1.1 < shifted_share(problem, level, fits.poses[0], 6 * level.pixel_mm, 0) < np.inf


def _fit_alone(problem: PoseProblem, index: int, poses: Floats) -> tuple[Floats, float]:
    """Return one view's own pose near the first of some centred ones, and its significance."""
    own = problem.with_targets([problem.targets[index]], problem.uncentred(poses[0]), problem.others)
    fits = near = rank(own, own.centred(problem.uncentred(poses)))
    if near.significance[0] < 2 * STRONG_SIGMAS:
        range_mm = MAX_SCALE * beam_axes(own.views[0], poses[0, :3, 3])[1] / RANGE_FACTOR
        found = find_candidates(own, 3, NEARBY, own.start, max(range_mm, own.usual_search_mm))
        far = rank(own, near.poses[:1], found)
        if is_clear(far.sigmas[0], Rival(near.sigmas[0]), chance(own, far.poses[0], far.sigmas[0])):
            fits = far
    return problem.centred(own.uncentred(fits.poses[0])), fits.sigmas[0, 0]


def fit_views_apart(problem: PoseProblem, pose: Floats) -> Floats | None:
    """Register each view alone near a centred pose. Returns (V, 4, 4) if that matches clearly better."""
    together = rank(problem, pose[None]).sigmas[0]
    poses, sigmas = np.tile(pose, (len(together), 1, 1)), np.zeros(len(together))
    # Each is searched from the strongest view's pose so far, whose rotation is the best. So the first one is
    # searched again if it stays faint and another has overtaken it.
    order = np.argsort(-together)
    for index in [*order, order[0]]:
        if sigmas[index] <= min(STRONG_SIGMAS, 0.99 * sigmas.max()):
            starts = np.array([poses[sigmas.argmax()], pose, poses[index]])
            poses[index], sigmas[index] = _fit_alone(problem, index, starts)
    gain = log_likelihood(sigmas).sum() - log_likelihood(_REAL_GAIN * together).sum()
    return poses if gain > np.log(ODDS) else None
