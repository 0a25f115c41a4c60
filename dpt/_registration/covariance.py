"""How well a pose is known: from the images' scatter, the model's faults and the views' calibration."""

from dataclasses import dataclass

import numpy as np

from dpt._arguments import Floats
from dpt._registration.calibration import Freedom, beam_axes, stiffest, view_curvatures, view_steps
from dpt._registration.problem import Problem, point_moves, step_metric
from dpt._registration.solver import Fits
from dpt.kernels.patch_constants import GRADIENT

# What the model leaves out (hardening, scatter, interpolation) pulls distant blocks the same way, which
# their scatter cannot show. On simulated X-rays of several anatomies the errors are this much wider.
_WIDENING = 2.5


@dataclass(frozen=True)
class Calibration:
    """What is known of the views.

    Attributes:
        sigmas: One sigma of each of a view's six numbers, before any fit.
        allowances: How free each number was in a fit of the views, or 0 if it was held.
    """

    sigmas: Floats
    allowances: Floats


@dataclass(frozen=True)
class Spread:
    """The covariances of a centred step from a pose, by cause."""

    scatter: Floats
    model: Floats
    calibration: Floats

    @property
    def of_images(self) -> Floats:
        """What would remain with exact views."""
        return self.scatter + self.model

    @property
    def total(self) -> Floats:
        return self.scatter + self.model + self.calibration


def _inverse_curvature(problem: Problem, fits: Fits) -> Floats:
    """A direction that the images do not show gets a vast but finite variance."""
    whiten = np.linalg.inv(np.linalg.cholesky(problem.metric))
    stiffness, axes = np.linalg.eigh(whiten @ view_curvatures(fits.best_by_view).sum(axis=0) @ whiten.T)
    root = whiten.T @ axes / np.sqrt(np.where(stiffness > 1e-6 * stiffness[-1] + 1e-9, stiffness, 1e-9))
    return root @ root.T


def _scatter(problem: Problem, fits: Fits, gains: Floats) -> Floats:
    """The sandwich estimate over blocks of patches. `gains` (V, 6, 6) turn each view's gradient into a step.

    Each block alone would move the pose, and the moves scatter as far as images and model disagree.
    """
    pairs = zip(fits.blocks, gains, strict=True)
    pulls = np.vstack([blocks[0, ..., GRADIENT].reshape(-1, 6) @ gain.T for blocks, gain in pairs])
    # Noise that is independent from pixel to pixel sets a floor, for images with only a few blocks.
    floor = 0.1 * max(1 - fits.similarity.min(), 0.01)
    return _WIDENING**2 * (pulls.T @ pulls + floor * _inverse_curvature(problem, fits))


def scatter_mm(problem: Problem, fits: Fits) -> float:
    """Return the RMS error of the first pose that the images' scatter alone predicts."""
    gains = np.tile(_inverse_curvature(problem, fits), (len(fits.blocks), 1, 1))
    return uncertainty_mm(problem, _scatter(problem, fits, gains))


def edge_errors_mm(problem: Problem, similarity: Floats) -> Floats:
    """Return how far each view's edges may be out of place together, as with a mask that is too wide."""
    voxel_mm = float(np.prod(problem.anatomy.grid.spacing_mm)) ** (1 / 3)
    return problem.anatomy.edge_voxels * voxel_mm * np.clip(1 - similarity, 0, 1) ** 1.5


def estimate_spread(problem: Problem, fits: Fits, similarity: Floats, calibration: Calibration) -> Spread:
    """Return the covariances of the first pose. Each cause pulls on a view, and the pose gives way."""
    sums, inverse = fits.best_by_view, _inverse_curvature(problem, fits)
    curvatures = view_curvatures(sums)
    gains = np.tile(inverse, (len(sums), 1, 1))
    if calibration.allowances.any():
        freedom = Freedom(problem, fits, calibration.allowances)
        gains = np.linalg.inv(freedom.curvature(sums))[:6] @ freedom.chains.swapaxes(1, 2)
    # Displaced edges can imitate any step, and the less a step shows in an image, the longer it can be.
    sizes = np.square(edge_errors_mm(problem, similarity)) * stiffest(problem, curvatures)
    pulls = curvatures @ view_steps(problem, fits.poses[0]) * calibration.sigmas
    model, views = (
        (gains @ each @ gains.swapaxes(1, 2)).sum(axis=0)
        for each in (sizes[:, None, None] * curvatures, pulls @ pulls.swapaxes(1, 2))
    )
    return Spread(_scatter(problem, fits, gains), model, views)


def uncertainty_mm(problem: Problem, centred: Floats) -> float:
    """Return the RMS error over the whole anatomy that a centred covariance predicts."""
    return float(np.sqrt(abs(np.trace(step_metric(problem.points) @ centred))))


def across_and_depth_mm(problem: Problem, pose: Floats, centred: Floats) -> tuple[float, float]:
    """Split `uncertainty_mm` about the beam of one view, or about the least certain direction of several."""
    moves = point_moves(problem.points)
    spread = (moves @ centred @ moves.swapaxes(1, 2)).mean(axis=0)
    beam = np.linalg.eigh(spread)[1][:, -1]
    if len(problem.targets) == 1:
        view, centre = problem.targets[0].view, pose[:3, 3]
        beam = pose[:3, :3].T @ (beam_axes(view, centre)[0][0] if view.parallel else centre - view._beam)
        beam /= np.linalg.norm(beam)
    depth = abs(beam @ spread @ beam)
    return float(np.sqrt(abs(np.trace(spread) - depth))), float(np.sqrt(depth))
