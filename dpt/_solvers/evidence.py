"""The one test of whether data show an effect: it must be significant, and predict what was held out."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, stdtrit

from dpt._arguments import Floats

#: An effect is significant if chance gives it no more often than it gives this many standard deviations.
SIGMAS = 3.0


@dataclass(frozen=True)
class Evidence:
    """How a block of unknowns that was fitted without some data fares on those data.

    Attributes:
        confirmed: The factor on its predictions that suits the held-out data best: about 1 for a real effect
            and 0 for none. Above one half, they fit better with it than without.
        error: The standard error of that factor, from the disagreement among the parts.
        gain: By how much the held-out misfit falls.
        parts: How many parts had a say.
    """

    confirmed: float
    error: float
    gain: float
    parts: int

    def differs_from(self, factor: float) -> bool:
        """Whether `confirmed` is significantly another number, by Student's test."""
        limit = stdtrit(self.parts - 1, ndtr(SIGMAS)) if self.parts > 1 else np.inf
        return bool(abs(self.confirmed - factor) > limit * self.error)

    @property
    def is_shown(self) -> bool:
        return bool(self.gain > 0) and self.differs_from(0)


def weigh_predictions(found: NDArray, expected: NDArray) -> Evidence:
    """Judge held-out predictions c of residuals r, given c . r and c . c in each part of the data."""
    found, expected = (np.ravel(sums)[np.ravel(expected) > 0].astype(float) for sums in (found, expected))
    if len(found) < 2:
        return Evidence(0.0, np.inf, 0.0, 0)
    total = expected.sum()
    confirmed = found.sum() / total
    # The jackknife, which does not let a part that decides the matter alone vouch for itself.
    changes = (found - confirmed * expected) / np.maximum(total - expected, 1e-12 * total)
    return Evidence(confirmed, float(np.linalg.norm(changes)), 2 * found.sum() - total, len(found))


def weigh_evidence(normals: Floats, gradients: Floats, precision: Floats | float = 0.0) -> Evidence:
    """Fit a linear block to all parts of the data but one, and judge it on that one, for each part in turn.

    The parts' errors must be independent. Other explanations must have been fitted, and their share taken
    from the block's derivatives J. Axes between the first and the last hold separate blocks of one kind.

    Args:
        normals: (parts, ..., K, K), J^T J in each part.
        gradients: (parts, ..., K), J^T r, with the residuals r of the fit without the block.
        precision: (K, K), of the block's prior.
    """
    others = np.linalg.pinv(normals.sum(axis=0) - normals + precision, hermitian=True)
    steps = others @ (gradients.sum(axis=0) - gradients)[..., None]
    return weigh_predictions((steps[..., 0] * gradients).sum(-1), (steps * (normals @ steps)).sum((-1, -2)))
