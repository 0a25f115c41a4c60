"""How well a pose is known: a cluster sandwich estimate, and propagated errors of the model and the views."""

import numpy as np

from dpt._arguments import Floats
from dpt._registration.calibration import Bundle, beam_axes, lateral_curvature, view_steps
from dpt._registration.problem import PoseProblem, point_moves, step_metric
from dpt._registration.solver import Fits, split_sums
from dpt.kernels.patch_constants import GRADIENT

# What the model leaves out (hardening, scatter, interpolation) moves distant blocks the same way, which
# their scatter cannot show. On simulated X-rays of several anatomies the errors are this much wider.
_WIDENING = 2.5


def _inverse_curvature(problem: PoseProblem, fits: Fits) -> Floats:
    """A direction that the images do not show gets a vast but finite variance."""
    whiten = np.linalg.inv(np.linalg.cholesky(problem.metric))
    values, axes = np.linalg.eigh(whiten @ split_sums(fits.best_by_view.sum(axis=0))[2] @ whiten.T)
    root = whiten.T @ axes / np.sqrt(np.where(values > 1e-6 * values[-1] + 1e-9, values, 1e-9))
    return root @ root.T


def _scatter(problem: PoseProblem, fits: Fits, gains: Floats) -> Floats:
    """The sandwich estimate over blocks of patches. `gains` (V, 6, 6) turn each view's gradient into a step.

    Each block alone would move the pose, and the moves scatter as far as images and model disagree.
    """
    pairs = zip(fits.blocks, gains, strict=True)
    steps = np.vstack([blocks[0, ..., GRADIENT].reshape(-1, 6) @ gain.T for blocks, gain in pairs])
    # Noise that is independent from pixel to pixel sets a floor, for images with only a few blocks.
    floor = 0.1 * max(1 - fits.similarity.min(), 0.01)
    return _WIDENING**2 * (steps.T @ steps + floor * _inverse_curvature(problem, fits))


def scatter_mm(problem: PoseProblem, fits: Fits) -> float:
    """Return the RMS error of the first pose that the images' scatter alone predicts."""
    gains = np.tile(_inverse_curvature(problem, fits), (len(fits.blocks), 1, 1))
    return float(np.sqrt(abs(np.trace(step_metric(problem.points) @ _scatter(problem, fits, gains)))))


def edge_errors_mm(problem: PoseProblem, similarity: Floats) -> Floats:
    """Return how far each view's edges may be out of place together, as with a mask that is too wide."""
    voxel_mm = float(np.prod(problem.anatomy.grid.spacing_mm)) ** (1 / 3)
    return problem.anatomy.edge_voxels * voxel_mm * np.clip(1 - similarity, 0, 1) ** 1.5


def estimate_covariances(
    problem: PoseProblem, fits: Fits, similarity: Floats, sigmas: Floats, allowances: Floats | None
) -> tuple[Floats, Floats]:
    """Return the covariance of the first pose with exact views, and what the views' errors add to it.

    `sigmas` are those of a view's six numbers, and `allowances` those of the bundle adjustment, if any.
    """
    sums, inverse = fits.best_by_view, _inverse_curvature(problem, fits)
    curvatures, gains = split_sums(sums)[2], np.tile(inverse, (len(sums), 1, 1))
    if allowances is not None:
        bundle = Bundle(problem, fits, allowances)
        gains = np.linalg.inv(bundle.combine(sums, bundle.prior[0])[2])[:6] @ bundle.chains.swapaxes(1, 2)
    # Displaced edges can imitate any step, and the less a step shows in an image, the longer it can be.
    sizes = np.square(edge_errors_mm(problem, similarity)) * lateral_curvature(problem, curvatures)
    gradients = curvatures @ view_steps(problem, fits.poses[0]) * sigmas
    model, views = (
        (gains @ each @ gains.swapaxes(1, 2)).sum(axis=0)
        for each in (sizes[:, None, None] * curvatures, gradients @ gradients.swapaxes(1, 2))
    )
    return _scatter(problem, fits, gains) + model, views


def across_and_depth_mm(problem: PoseProblem, pose: Floats, centred: Floats) -> tuple[float, float]:
    """Return the RMS error across and along one view's beam, or the least certain direction of several."""
    moves = point_moves(problem.points)
    spread = (moves @ centred @ moves.swapaxes(1, 2)).mean(axis=0)
    beam = np.linalg.eigh(spread)[1][:, -1]
    if len(problem.targets) == 1:
        view, centre = problem.views[0], pose[:3, 3]
        beam = pose[:3, :3].T @ (beam_axes(view, centre)[0][0] if view.parallel else centre - view._beam)
        beam /= np.linalg.norm(beam)
    depth = abs(beam @ spread @ beam)
    return float(np.sqrt(abs(np.trace(spread) - depth))), float(np.sqrt(depth))
