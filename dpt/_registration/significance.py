"""How far a match stands out from chance and from other poses, in standard deviations ("sigmas")."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation
from scipy.special import softmax

from dpt._arguments import Floats
from dpt._registration.problem import PoseProblem
from dpt.geometry import se3_log
from dpt.kernels.patch_constants import CORRELATION, SUPPORT

# Between unrelated radiographs, the sum of N patches' correlations has a standard deviation of this times
# sqrt(N), over half the side of a patch. That is measured: patches overlap, and their edges are not white.
_PATCH_CHANCE = 0.9
# Beyond this significance, the tails of its errors are taken to be exponential.
_NORMAL_SIGMAS = 6.0
# A mirrored image seldom reaches the first, and a pose at which only a part fits seldom the second.
WEAK_SIGMAS, STRONG_SIGMAS = 8.0, 12.0
# A pose is clear if it is so many times as likely as any rival, with only this share of its significance.
# The rest allows for look-alikes, which match by more than chance.
ODDS, _LEAD_SHARE = 20, 0.9
# Each view must show the anatomy by itself, with this share of the best view's significance. A search along
# that view's beam gives the others a few sigmas by chance, so within these limits they need a third.
_MIN_SHARE, _MIN_SIGMAS = 0.25, (2.5, 5.0)
# A part of an assembly usually stays within this share of its width of its place there. That place is so many
# times as likely as any one far away.
_PLAY, _KEPT_ODDS = 0.1, 1e5
# The share of a bone's significance that may be the organs' own, at a pose that suits them.
_ORGANS_SHARE = 0.3


def count_sigmas(sums: Floats, cell: int) -> Floats:
    """Return the significance of an image's sums of patches (..., SUMS)."""
    return sums[..., CORRELATION] * cell / (_PATCH_CHANCE * np.sqrt(sums[..., SUPPORT] + 1))


def log_likelihood(sigmas: Floats) -> Floats:
    """Return the evidence of each significance. A strong match is limited by the model more than by noise."""
    normal = np.clip(sigmas, 0, _NORMAL_SIGMAS)
    return normal * (sigmas - normal / 2)


def combine(sigmas: Floats) -> Floats:
    """Return the significance that one view would need for the evidence of all (..., V)."""
    evidence = log_likelihood(sigmas).sum(axis=-1)
    normal = np.clip(np.sqrt(2 * evidence), 1e-9, _NORMAL_SIGMAS)
    return evidence / normal + normal / 2


def turn_cost(problem: PoseProblem, poses: Floats, degrees: float) -> Floats:
    """Return the chi-square of each pose's turn from the start, if that is within `degrees` on each axis."""
    turns = Rotation.from_matrix(problem.limits.anchor[:3, :3].T @ poses[:, :3, :3]).magnitude()
    return 3 * np.square(np.degrees(turns) / degrees)


def apply_priors(problem: PoseProblem, poses: Floats, sigmas: Floats) -> Floats:
    """Return what is left of each pose's significance (K, V), given what else is known of it."""
    limits, costs = problem.limits, np.zeros(len(poses))
    anchor = problem.centred(limits.anchor)
    # A stated range counts as a normal prior of the same variance, which decides between faint matches.
    if limits.mm:
        shifted = np.tile(anchor, (len(poses), 1, 1))
        shifted[:, :3, 3] = poses[:, :3, 3]
        costs += 3 * np.minimum(problem.distance_mm(shifted, anchor) / limits.mm, 1.5) ** 2
    if limits.degrees:
        costs += np.minimum(turn_cost(problem, poses, limits.degrees), 9)
    if limits.expected is not None:
        far = problem.distance_mm(poses, problem.centred(limits.expected)) / (_PLAY * problem.size_mm)
        costs += np.minimum(6 * np.log1p(far**2), 2 * np.log(_KEPT_ODDS))
    squares = np.square(np.maximum(sigmas, 0)).sum(axis=1) + 1e-9
    sigmas = sigmas * np.sqrt(np.maximum(1 - costs / squares, 0))[:, None]
    for organs in (other.pose for other in problem.others if other.sign < 0 and problem.whitens):
        # What passes for bone includes some contrast agent, which matches wherever the organs are.
        apart = problem.apart_in_images_mm(poses, problem.centred(organs)) / (3 * problem.pixels_mm[1])
        sigmas *= 1 - _ORGANS_SHARE * np.exp(-np.square(apart))
    return sigmas


@dataclass(frozen=True)
class Rival:
    """Another pose: its significance in each view, how far away it is, and if the range rules it out."""

    sigmas: Floats
    mm: float = 0.0
    is_outside: bool = False

    @property
    def significance(self) -> float:
        return float(combine(self.sigmas))

    def log_odds(self, sigmas: Floats) -> float:
        """Return the evidence for a pose with these `sigmas`. A view that suits both alike gives none."""
        own = np.maximum(sigmas, 0)
        own = self.sigmas.clip(_LEAD_SHARE * own, own)
        return float(np.sum(log_likelihood(own) - log_likelihood(self.sigmas)))


def is_clear(sigmas: Floats, *rivals: Rival) -> bool:
    """Whether every view matches a pose, and no rival comes close."""
    least = max(_MIN_SHARE * sigmas.max(), np.clip(sigmas.max() / 3, *_MIN_SIGMAS))
    return bool(sigmas.min() >= least) and all(rival.log_odds(sigmas) >= np.log(ODDS) for rival in rivals)


def chance(problem: PoseProblem, pose: Floats, sigmas: Floats, margin: float = 0.0) -> Rival:
    """Return what a pose may reach in images of something else, shared among the views as `sigmas` are.

    The square is a fit to the best of wrong poses. It is less where there were fewer poses to choose from.
    """
    count, others, limits = problem.basis.shape[1], len(sigmas) > 1, problem.limits
    square = 2.5 * count + 4.8 + 6 * others - 5.6 * bool(limits.mm and limits.degrees)
    square = 1.7 * count + 3 * others if problem.expects(pose) else square
    shares = np.maximum(sigmas, 1e-9)
    return Rival((np.sqrt(square) + margin) * shares / np.linalg.norm(shares))


def closest_rival(problem: PoseProblem, poses: Floats, sigmas: Floats) -> Rival:
    """Return the best of some poses that is another answer than the first, or else chance."""
    apart = problem.distance_mm(poses, poses[0])
    others = (Rival(*each) for each in zip(sigmas, apart, strict=True) if each[1] > problem.gap_mm)
    return min([chance(problem, poses[0], sigmas[0]), *others], key=lambda rival: rival.log_odds(sigmas[0]))


def measure_spread(problem: PoseProblem, poses: Floats, sigmas: Floats) -> Floats:
    """Return (6, 6), the mean square of the steps from the first pose to those that are the same answer."""
    is_same = problem.distance_mm(poses, poses[0]) <= problem.gap_mm
    steps = np.array([se3_log(np.linalg.inv(poses[0]) @ pose) for pose in poses[is_same]])
    weights = softmax([-Rival(own).log_odds(sigmas[0]) for own in sigmas[is_same]])
    return steps.T * weights @ steps
