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
from dpt._registration.significance import apply_priors, combine, count_sigmas
from dpt._solvers.gauss_newton import estimate_covariance
from dpt.geometry import View
from dpt.kernels.patch_constants import CORRELATION, CURVATURE, GRADIENT, SCORE, SUMS, SUPPORT

# In pixels: the longest step, beyond which the images no longer change linearly.
_LONGEST_STEP = 3.0
# A pose is given up when it would stay under this share of the best score, even if its last gain came
# again so many times.
_HOPELESS_SHARE, _HOPED_GAINS = 0.55, 4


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
        """(K,), the `sigmas` of all views together."""
        return combine(self.sigmas)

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


def optimise(
    problem: PoseProblem,
    level: PyramidLevel,
    poses: Floats,
    similarity: Similarity,
    iterations: int,
    tolerance: float,
    *,
    sorts: bool = True,
) -> Fits:
    """Maximise the similarity of centred poses, and return the fits with the best first if it `sorts`.

    Each stops after `iterations`, when its step would be under `tolerance` pixels, or when it is hopeless.
    """
    views, corners = zip(*prepare_objective(problem, level, poses, similarity), strict=True)
    basis = problem.basis
    metric = basis.T @ problem.metric @ basis / level.pixel_mm**2
    is_faint = problem.whitens and similarity.whitens and similarity.judges
    # Poses outside the stated range are only rivals, and go where they will.
    inside = problem.allows(poses)[:, None, None]

    def evaluate(poses: Floats, which: NDArray) -> list[NDArray]:
        blocks = [view(poses, which) for view in views]
        sums = np.sum([each.sum(axis=(1, 2)) for each in blocks], axis=0)
        scores, gradients, curvatures = split_sums(sums)
        # Patches that match by chance have a curvature too, so a faint match would take short steps.
        curvatures *= np.clip(sums[:, CORRELATION] / (0.4 * sums[:, SUPPORT] + 1e-9), 0.3, 1)[:, None, None]
        shadows = [view.rendered.copy_depths() for view in views if is_faint]
        return [poses, scores, gradients @ basis, basis.T @ curvatures @ basis, *blocks, *shadows]

    # region book:registration-levenberg-marquardt
    moving = np.arange(len(poses))
    poses, scores, gradients, curvatures, *by_view = kept = evaluate(poses.copy(), moving)
    damping, reach, gains = np.outer([1e-3, 2, np.inf], np.ones(len(poses)))
    steps, drops = np.zeros((2, *gradients.shape))
    for iteration in range(iterations + 1):
        curvature = _update_curvature(curvatures, steps, drops)
        # Damping by the metric treats a turn and a shift alike if they move the anatomy as far.
        typical = np.abs(np.einsum("ij,kji->k", np.linalg.inv(metric), curvature)) / len(metric) + 1e-20
        damped = curvature + (damping * typical)[:, None, None] * metric
        proposed = np.linalg.solve(damped, gradients[..., None])[..., 0]
        lengths = np.sqrt(np.einsum("ki,ij,kj->k", proposed, metric, proposed))
        allowed = np.minimum(lengths, reach)
        has_hope = scores + _HOPED_GAINS * gains >= _HOPELESS_SHARE * scores.max()
        moving = np.flatnonzero((allowed >= tolerance) & has_hope)
        if iteration == iterations or not len(moving):
            break

        steps[moving] = (proposed * (allowed / np.maximum(lengths, 1e-30))[:, None])[moving]
        moved = apply_steps(poses[moving], steps[moving] @ basis.T)
        trial = evaluate(np.where(inside[moving], problem.confine(moved), moved), moving)
        gains[moving], drops[moving] = np.abs(trial[1] - scores[moving]), gradients[moving] - trial[2]
        better = trial[1] > scores[moving]
        for old, new in zip(kept, trial, strict=True):
            old[moving[better]] = new[better]
        damping[moving] = np.where(better, np.maximum(damping[moving] / 4, 1e-6), damping[moving] * 4)
        reach[moving] = np.where(better, np.minimum(2 * reach[moving], _LONGEST_STEP), allowed[moving] / 2)
    # endregion book:registration-levenberg-marquardt

    blocks, shadows = by_view[: len(views)], by_view[len(views) :]
    sigmas = count_sigmas(np.stack([each.sum(axis=(1, 2)) for each in blocks], axis=1), similarity.cell)
    for index, own in enumerate(shadows):
        sigmas[:, index] = level.targets[index].clutter.count_sigmas(corners[index], own)
    windows = [each.rendered.views for each in views]
    fits = Fits(
        poses, scores, apply_priors(problem, poses, sigmas), allowed * level.pixel_mm, blocks, windows
    )
    merits = scores if problem.anatomy.is_metal else fits.significance
    return fits.select(np.argsort(-merits, kind="stable")) if sorts else fits
