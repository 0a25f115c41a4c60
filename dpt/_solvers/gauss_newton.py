"""Gauss-Newton steps for one large block of unknowns and a small one.

Fitting the two in turn stalls or drifts, because the large block, such as a volume, takes up much of any
error in the small one. Here a step solves for both: conjugate gradients run over the large block, and the
small one is eliminated from their equations exactly (its Schur complement).

Residuals are what was measured less what is predicted, weighted so that their squares add up to the misfit.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import scipy.linalg
from numpy.typing import NDArray

from dpt._arguments import Floats

Linear = Callable[[NDArray], NDArray]


def dot(first: NDArray, second: NDArray) -> float:
    return float(np.vdot(first, second))


def invert(matrix: Floats) -> Floats:
    """Invert a positive definite matrix whose rows have different units."""
    scales = 1 / np.sqrt(np.diag(matrix))
    scales = np.outer(scales, scales)
    return scales * scipy.linalg.inv(scales * matrix + 1e-9 * np.eye(len(matrix)))


class Jacobian(Protocol):
    """The derivatives J of the prediction by the K unknowns of the small block."""

    def apply(self, change: Floats) -> NDArray: ...

    def transpose(self, residuals: NDArray) -> Floats: ...

    def make_normal_matrix(self) -> Floats: ...


@dataclass(frozen=True)
class LargeBlock:
    """Unknowns that are too many for a matrix.

    Attributes:
        apply: The derivative of the prediction, from a change of the values to one of the residuals' shape.
        penalty: Multiplies by the prior's precision. The prior's mean is zero.
        precondition: Symmetric, and near the inverse of the normal matrix plus the penalty.
    """

    values: NDArray
    apply: Linear
    transpose: Linear
    penalty: Linear
    precondition: Linear | None = None


@dataclass(frozen=True)
class Step:
    """The minimum of a linearised fit.

    Attributes:
        change: Of the small block, (K,).
        covariance: Of the small block, if the residuals have unit variance and the large block is known.
        values: The new values of the large block, if there is one.
        residuals: Those that the linearised model leaves.
    """

    change: Floats
    covariance: Floats
    values: NDArray
    residuals: NDArray


def solve_step(
    residuals: NDArray,
    jacobian: Jacobian | None = None,
    precision: Floats | float = 0.0,
    offsets: Floats | float = 0.0,
    large: LargeBlock | None = None,
    iterations: int = 0,
) -> Step:
    """Minimise the misfit and both blocks' priors. Either block may be left out.

    Args:
        precision: (K, K), of the small block's Gaussian prior.
        offsets: (K,), its present values less that prior's mean.
        iterations: Of conjugate gradients, each of which applies the large block and its transpose once.
    """
    residuals, change, inverse = residuals.copy(), np.zeros(0), np.zeros((0, 0))

    def eliminate(images: NDArray, prior_gradient: Floats | float = 0.0) -> Floats:
        """Take from the images, in place, what the small block explains of them."""
        if jacobian is None:
            return np.zeros(0)
        taken = inverse @ (jacobian.transpose(images) - prior_gradient)
        images -= jacobian.apply(taken).reshape(images.shape)
        return taken

    if jacobian is not None:
        inverse = invert(jacobian.make_normal_matrix() + precision)
        change = eliminate(residuals, np.dot(precision, offsets))
    if large is None:
        return Step(change, inverse, np.zeros(0), residuals)
    values, prior_gradient = large.values.copy(), large.penalty(large.values)
    direction, last_square = np.zeros_like(values), np.inf
    for _ in range(iterations):
        descent = large.transpose(residuals) - prior_gradient
        turned = large.precondition(descent) if large.precondition else descent
        square = dot(descent, turned)
        if square == 0:
            break
        direction *= square / last_square
        direction += turned
        whole, penalised = large.apply(direction), large.penalty(direction)
        images = whole if jacobian is None else whole.copy()
        taken = eliminate(images)
        length, last_square = square / (dot(whole, images) + dot(direction, penalised)), square
        values += length * direction
        prior_gradient += length * penalised
        residuals -= length * images
        change -= length * taken
    return Step(change, inverse, values, residuals)


def estimate_covariance(inverse: Floats, gradients: Floats) -> Floats:
    """Return the sandwich estimate of a covariance, which also holds if the noise is not white.

    Args:
        inverse: (K, K), the inverse of the normal matrix.
        gradients: (P, K), J^T r at the minimum over each of some parts of the data, whose errors are
            independent of each other.
    """
    steps = (gradients - gradients.mean(axis=0)) @ inverse
    return steps.T @ steps


@dataclass(frozen=True)
class DenseJacobian:
    """Derivatives that are held as rows, (K, residuals)."""

    rows: NDArray

    def apply(self, change: Floats) -> NDArray:
        return change @ self.rows

    def transpose(self, residuals: NDArray) -> Floats:
        return self.rows @ residuals

    def make_normal_matrix(self) -> Floats:
        return self.rows @ self.rows.T
