"""How well a pose is known."""

import numpy as np

from dpt._arguments import Floats
from dpt._registration.operators import CURVATURE, GRADIENT
from dpt._registration.problem import Problem, step_metric
from dpt._registration.solver import Fits

# What the model leaves out (hardening, scatter, interpolation) pulls distant blocks the same way, which
# their scatter cannot show. On simulated X-rays of several anatomies the errors are this much wider.
_WIDENING = 2.5


def covariance(problem: Problem, fits: Fits) -> Floats:
    """Return the covariance of a centred step from the first pose.

    It is the sandwich estimate over blocks of patches: each block alone would move the pose by
    inv(curvature) @ its gradient, and those moves scatter as far as the images disagree with the model.
    """
    blocks = np.vstack([each[0].reshape(-1, each.shape[-1]) for each in fits.blocks])
    curvature = fits.sums[0, CURVATURE].reshape(6, 6)
    curvature = (curvature + curvature.T) / 2
    # In these axes a unit step moves the anatomy by 1 mm.
    whiten = np.linalg.inv(np.linalg.cholesky(problem.metric))
    stiffness, axes = np.linalg.eigh(whiten @ curvature @ whiten.T)
    # A direction that the images do not show gets a vast but finite variance.
    stiffness = np.where(stiffness > 1e-6 * stiffness[-1] + 1e-9, stiffness, 1e-9)
    root = whiten.T @ axes / np.sqrt(stiffness)
    pulls = blocks[:, GRADIENT] @ root
    # Noise that is independent from pixel to pixel sets a floor, for images with only a few blocks.
    floor = 0.1 * max(1 - fits.similarity.min(), 0.01)
    result = _WIDENING**2 * root @ (pulls.T @ pulls + floor * np.eye(6)) @ root.T
    return (result + result.T) / 2


def uncertainty_mm(problem: Problem, centred: Floats) -> float:
    """Return the RMS error over the whole anatomy that a centred covariance predicts."""
    return float(np.sqrt(np.trace(step_metric(problem.points) @ centred)))
