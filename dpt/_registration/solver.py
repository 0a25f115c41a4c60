"""Levenberg-Marquardt on a batch of poses, which maximise the similarity side by side."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import eigh
from scipy.spatial.transform import Rotation

from dpt._arguments import Floats
from dpt._registration.objective import Similarity, prepare_objective
from dpt._registration.problem import PoseProblem, PyramidLevel, make_poses, step_metric
from dpt._solvers.gauss_newton import estimate_covariance
from dpt.geometry import View
from dpt.kernels.patch_constants import CORRELATION, CURVATURE, GRADIENT, SCORE, SUMS, SUPPORT

# In pixels: the longest step, beyond which the images no longer change linearly.
_LONGEST_STEP = 3.0
# Between unrelated radiographs, the sum of N patches' correlations has a standard deviation of this times
# sqrt(N), over half the side of a patch. That is measured: patches overlap, and their edges are not white.
_CHANCE = 0.9
# The share of a bone's significance that may be the organs' own, at a pose that suits them.
_ORGANS_SHARE = 0.3


@dataclass(frozen=True)
class Fits:
    """Poses with their similarity.

    Attributes:
        poses: (K, 4, 4), centred.
        scores: (K,), over all views.
        sigmas: (K, V), how many standard deviations of a chance match each has in each view.
        remaining_mm: (K,) how far each would move in its next step.
        blocks: For each view, the sums of `NormalEquations` at those poses.
        windows: For each view, the part of it that each pose's blocks cover.
    """

    poses: Floats
    scores: Floats
    sigmas: Floats
    remaining_mm: Floats
    blocks: list[Floats]
    windows: Sequence[Sequence[View]]

    @property
    def significance(self) -> Floats:
        """(K,), the `sigmas` of all views together, by Stouffer's method."""
        return self.sigmas.sum(axis=1) / np.sqrt(len(self.blocks))

    def select(self, which: NDArray) -> "Fits":
        own = self.poses[which], self.scores[which], self.sigmas[which], self.remaining_mm[which]
        windows = [[each[index] for index in which] for each in self.windows]
        return Fits(*own, [each[which] for each in self.blocks], windows)

    @property
    def best_by_view(self) -> Floats:
        """The first pose's sums in each view, (V, SUMS)."""
        return np.array([blocks[0].sum(axis=(0, 1)) for blocks in self.blocks])

    @property
    def similarity(self) -> Floats:
        """The first pose's mean correlation in each view, (V,), over the patches that hold edges."""
        return self.best_by_view[:, CORRELATION] / np.maximum(self.best_by_view[:, SUPPORT], 1e-9)


def apply_steps(poses: Floats, steps: Floats) -> Floats:
    """Move each pose in its own frame. To first order this is `pose @ exp(step^)`."""
    return poses @ make_poses(Rotation.from_rotvec(steps[:, 3:]).as_matrix(), steps[:, :3])


def weakest_moves(problem: PoseProblem, fits: Fits, count: int, mm: float) -> Floats:
    """Return the first pose moved by `mm` both ways along the directions that change its images least."""
    basis, curvature = problem.basis, split_sums(fits.best_by_view.sum(axis=0))[2]
    weakest = (basis @ eigh(basis.T @ curvature @ basis, basis.T @ problem.metric @ basis)[1][:, :count]).T
    return problem.confine(apply_steps(fits.poses[0], mm * np.r_[weakest, -weakest]))


def scatter_mm(problem: PoseProblem, fits: Fits) -> float:
    """Return the RMS error of the first pose by the cluster sandwich estimate over its blocks of patches.

    This is cheap, but leaves out what distant blocks share, so it only steers the work.
    """
    basis = problem.basis
    _, gradients, curvatures = split_sums(np.vstack([each[0].reshape(-1, SUMS) for each in fits.blocks]))
    inverse = np.linalg.inv(basis.T @ (curvatures.sum(axis=0) + 1e-9 * problem.metric) @ basis)
    # Noise that is independent from pixel to pixel sets a floor, for images with only a few blocks.
    floor = 0.1 * max(1 - fits.similarity.min(), 0.01) * inverse
    covariance = estimate_covariance(inverse, gradients @ basis) + floor
    return float(np.sqrt(abs(np.trace(basis.T @ step_metric(problem.points) @ basis @ covariance))))


def _update_curvature(curvature: Floats, steps: Floats, drops: Floats) -> Floats:
    """Match the curvature to how the gradient dropped over the last step, by Powell's damped BFGS update.

    Gauss-Newton takes all rendered detail to be in the measured image too, so its own steps fall short.
    """
    pushed = np.einsum("kij,kj->ki", curvature, steps)
    expected = np.maximum((pushed * steps).sum(axis=1, keepdims=True), 1e-30)
    blend = 0.7 / np.maximum(1 - (drops * steps).sum(axis=1, keepdims=True) / expected, 0.7)
    drops = blend * drops + (1 - blend) * pushed
    observed = np.maximum((drops * steps).sum(axis=1, keepdims=True), 1e-30)
    return (
        curvature
        - pushed[..., None] * (pushed / expected)[:, None]
        + drops[..., None] * (drops / observed)[:, None]
    )


def split_sums(sums: Floats) -> list[Floats]:
    """Return the scores (...), gradients (..., 6) and symmetric curvatures (..., 6, 6) of sums."""
    curvatures = sums[..., CURVATURE].reshape(*sums.shape[:-1], 6, 6)
    return [sums[..., SCORE], sums[..., GRADIENT], (curvatures + curvatures.swapaxes(-1, -2)) / 2]


def count_sigmas(sums: Floats, cell: int) -> Floats:
    """Return by how many standard deviations of a chance match an image's sums (..., SUMS) stand out."""
    return sums[..., CORRELATION] * cell / (_CHANCE * np.sqrt(sums[..., SUPPORT] + 1))


def optimise(
    problem: PoseProblem,
    level: PyramidLevel,
    poses: Floats,
    similarity: Similarity,
    iterations: int,
    tolerance: float,
) -> Fits:
    """Maximise the similarity of centred poses, and return the fits with the best first.

    This ends after `iterations`, or when no step would exceed `tolerance` pixels.
    """
    views, basis = prepare_objective(problem, level, poses, similarity), problem.basis
    metric = basis.T @ problem.metric @ basis / level.pixel_mm**2
    # Poses outside the stated range are only rivals, and go where they will.
    inside = problem.allows(poses)[:, None, None]

    def evaluate(poses: Floats) -> list[Floats]:
        blocks = [view(poses) for view in views]
        sums = np.sum([each.sum(axis=(1, 2)) for each in blocks], axis=0)
        scores, gradients, curvatures = split_sums(sums)
        # Patches that match by chance have a curvature too, so a faint match would take short steps.
        curvatures *= np.clip(sums[:, CORRELATION] / (0.4 * sums[:, SUPPORT] + 1e-9), 0.3, 1)[:, None, None]
        return [poses, scores, gradients @ basis, basis.T @ curvatures @ basis, *blocks]

    # region book:registration-levenberg-marquardt
    poses, scores, gradients, curvatures, *blocks = kept = evaluate(poses.copy())
    damping, reach = np.full(len(poses), 1e-3), np.full(len(poses), 2.0)
    steps, drops = np.zeros((2, *gradients.shape))
    for iteration in range(iterations + 1):
        curvature = _update_curvature(curvatures, steps, drops)
        # Damping by the metric treats a turn and a shift alike if they move the anatomy as far.
        typical = np.abs(np.einsum("ij,kji->k", np.linalg.inv(metric), curvature)) / len(metric) + 1e-20
        damped = curvature + (damping * typical)[:, None, None] * metric
        steps = np.linalg.solve(damped, gradients[..., None])[..., 0]
        lengths = np.sqrt(np.einsum("ki,ij,kj->k", steps, metric, steps))
        allowed = np.minimum(lengths, reach)
        if iteration == iterations or allowed.max() < tolerance:
            break

        steps *= (allowed / np.maximum(lengths, 1e-30))[:, None]
        moved = apply_steps(poses, steps @ basis.T)
        trial = evaluate(np.where(inside, problem.confine(moved), moved))
        better, drops = trial[1] > scores, gradients - trial[2]
        for old, new in zip(kept, trial, strict=True):
            old[better] = new[better]
        damping = np.where(better, np.maximum(damping / 4, 1e-6), damping * 4)
        reach = np.where(better, np.minimum(2 * reach, _LONGEST_STEP), allowed / 2)
    # endregion book:registration-levenberg-marquardt

    sigmas = count_sigmas(np.stack([each.sum(axis=(1, 2)) for each in blocks], axis=1), similarity.cell)
    if problem.limits.mm:
        # Within a stated range a nearer pose is the likelier, which decides between faint matches.
        far = problem.distance_mm(poses, problem.centred(problem.limits.anchor)) / problem.limits.mm
        squares = np.square(sigmas.sum(axis=1)) / len(views) + 1e-9
        sigmas *= np.sqrt(np.maximum(1 - 3 * np.minimum(far, 1.5) ** 2 / squares, 0))[:, None]
    for organs in (other.pose for other in problem.others if other.sign < 0 and problem.whitens):
        # What passes for bone includes vessels full of contrast agent, which match wherever the organs are.
        apart = problem.distance_mm(poses, problem.centred(organs)) / (5 * level.pixel_mm)
        sigmas *= 1 - _ORGANS_SHARE * np.exp(-np.square(apart))[:, None]
    fits = Fits(poses, scores, sigmas, allowed * level.pixel_mm, blocks, [each.views for each in views])
    merits = scores if problem.anatomy.is_metal else fits.significance
    return fits.select(np.argsort(-merits, kind="stable"))
