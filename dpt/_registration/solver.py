"""Levenberg-Marquardt on a batch of poses, which maximise the similarity side by side."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

from dpt._arguments import Floats
from dpt._registration.objective import Similarity, prepare_objective
from dpt._registration.problem import Level, Problem
from dpt.kernels.patch_constants import CORRELATION, CURVATURE, GRADIENT, SCORE, SUPPORT

# In pixels: the longest step, beyond which the images no longer change linearly.
_LONGEST_STEP = 3.0


@dataclass(frozen=True)
class Fits:
    """Poses with their similarity.

    Attributes:
        poses: (K, 4, 4), centred.
        blocks: For each view, the sums of `NormalEquations` at those poses.
        remaining_mm: (K,) how far each would move in its next step.
    """

    poses: Floats
    blocks: list[Floats]
    remaining_mm: Floats

    @property
    def sums(self) -> Floats:
        """The sums over all blocks and views, (K, SUMS)."""
        return np.sum([blocks.sum(axis=(1, 2)) for blocks in self.blocks], axis=0)

    @property
    def best_by_view(self) -> Floats:
        """The first pose's sums in each view, (V, SUMS)."""
        return np.array([blocks[0].sum(axis=(0, 1)) for blocks in self.blocks])

    @property
    def similarity(self) -> Floats:
        """The first pose's mean correlation in each view, (V,), over the patches that hold edges."""
        return self.best_by_view[:, CORRELATION] / np.maximum(self.best_by_view[:, SUPPORT], 1e-9)

    def sort_by_score(self) -> "Fits":
        """Return the fits with the best first."""
        order = np.argsort(-self.sums[:, SCORE], kind="stable")
        return Fits(self.poses[order], [blocks[order] for blocks in self.blocks], self.remaining_mm[order])


def apply_steps(poses: Floats, steps: Floats) -> Floats:
    """Move each pose in its own frame. To first order this is `pose @ exp(step^)`."""
    moves = np.tile(np.eye(4), (len(steps), 1, 1))
    moves[:, :3, :3], moves[:, :3, 3] = Rotation.from_rotvec(steps[:, 3:]).as_matrix(), steps[:, :3]
    return poses @ moves


def update_curvature(curvature: Floats, steps: Floats, drops: Floats) -> Floats:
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


# region book:registration-levenberg-marquardt
def optimise(
    problem: Problem, level: Level, poses: Floats, similarity: Similarity, iterations: int, tolerance: float
) -> Fits:
    """Return the fits, best first, once no step would exceed `tolerance` pixels or after `iterations`."""
    views = prepare_objective(problem, level, poses, similarity)
    fits = Fits(poses.copy(), [view(poses) for view in views], np.zeros(len(poses)))
    damping, reach = np.full(len(poses), 1e-3), np.full(len(poses), 2 * level.pixel_mm)
    steps, drops = np.zeros((2, len(poses), 6))
    for iteration in range(iterations + 1):
        sums = fits.sums
        curvature = update_curvature(sums[:, CURVATURE].reshape(-1, 6, 6), steps, drops)
        # Damping by the metric treats a turn and a shift alike if they move the anatomy as far.
        stiffness = np.abs(np.einsum("ij,kji->k", np.linalg.inv(problem.metric), curvature)) / 6 + 1e-20
        damped = curvature + (damping * stiffness)[:, None, None] * problem.metric
        steps = np.linalg.solve(damped, sums[:, GRADIENT, None])[..., 0]
        lengths = np.sqrt(np.einsum("ki,ij,kj->k", steps, problem.metric, steps))
        fits.remaining_mm[:] = np.minimum(lengths, reach)
        if iteration == iterations or fits.remaining_mm.max() < tolerance * level.pixel_mm:
            break

        steps *= (fits.remaining_mm / np.maximum(lengths, 1e-30))[:, None]
        moved = apply_steps(fits.poses, steps)
        trial = Fits(moved, [view(moved) for view in views], lengths)
        better = trial.sums[:, SCORE] > sums[:, SCORE]
        drops = sums[:, GRADIENT] - trial.sums[:, GRADIENT]
        for kept, tried in zip([fits.poses, *fits.blocks], [trial.poses, *trial.blocks], strict=True):
            kept[better] = tried[better]
        damping = np.where(better, np.maximum(damping / 4, 1e-6), damping * 4)
        reach = np.where(better, np.minimum(2 * reach, _LONGEST_STEP * level.pixel_mm), fits.remaining_mm / 2)
    return fits.sort_by_score()


# endregion book:registration-levenberg-marquardt
