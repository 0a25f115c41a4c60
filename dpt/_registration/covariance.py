"""How well a pose is known."""

import numpy as np

from dpt._arguments import Floats
from dpt._registration.problem import Problem, step_metric
from dpt._registration.solver import Fits
from dpt.kernels.patch_constants import CURVATURE, GRADIENT

# What the model leaves out (hardening, scatter, interpolation) pulls distant blocks the same way, which
# their scatter cannot show. On simulated X-rays of several anatomies the errors are this much wider.
_WIDENING = 2.5


def principal_stiffness(problem: Problem, fits: Fits) -> tuple[Floats, Floats]:
    """Return the first pose's curvatures, least first, along steps (columns) that move the anatomy 1 mm."""
    curvature = fits.sums[0, CURVATURE].reshape(6, 6)
    whiten = np.linalg.inv(np.linalg.cholesky(problem.metric))
    stiffness, axes = np.linalg.eigh(whiten @ (curvature + curvature.T) @ whiten.T / 2)
    # A direction that the images do not show gets a vast but finite variance.
    return np.where(stiffness > 1e-6 * stiffness[-1] + 1e-9, stiffness, 1e-9), whiten.T @ axes


def covariance(problem: Problem, fits: Fits) -> Floats:
    """Return the covariance of a centred step from the first pose.

    It is the sandwich estimate over blocks of patches: each block alone would move the pose by
    inv(curvature) @ its gradient, and those moves scatter as far as the images disagree with the model.
    """
    blocks = np.vstack([each[0].reshape(-1, each.shape[-1]) for each in fits.blocks])
    stiffness, axes = principal_stiffness(problem, fits)
    root = axes / np.sqrt(stiffness)
    pulls = blocks[:, GRADIENT] @ root
    # Noise that is independent from pixel to pixel sets a floor, for images with only a few blocks.
    floor = 0.1 * max(1 - fits.similarity.min(), 0.01)
    result = _WIDENING**2 * root @ (pulls.T @ pulls + floor * np.eye(6)) @ root.T
    return (result + result.T) / 2


def uncertainty_mm(problem: Problem, centred: Floats) -> float:
    """Return the RMS error over the whole anatomy that a centred covariance predicts."""
    return float(np.sqrt(np.trace(step_metric(problem.points) @ centred)))
