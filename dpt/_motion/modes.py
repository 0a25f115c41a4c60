"""Motion as a few smooth fields, each times its own signal, and the prior on such fields."""

from __future__ import annotations

from dataclasses import dataclass, replace
from numbers import Integral

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.linalg import cg

from dpt._arguments import Floats
from dpt._motion.field import Field, gather
from dpt._solvers.gauss_newton import Linear
from dpt.contracts import ContractError
from dpt.volumes import GridSpec

# What it costs that neighbours differ, against moving a typical control point out of place.
_STIFFNESS = 0.01
_INNER_ITERATIONS = 40


@dataclass(frozen=True, eq=False)
class Motion:
    """The field of a view is the sum of the modes (K, cz, cy, cx, 3) times its signals (V, K)."""

    grid: GridSpec
    signals: Floats
    modes: Floats

    def mix(self, signals: Floats) -> Floats:
        return np.tensordot(signals, self.modes, 1)

    def at(self, view: int | None) -> Field:
        """Return the field of a view, or else that of the mean position, which is zero."""
        count = len(self.signals)
        if view is not None and not (isinstance(view, Integral) and -count <= view < count):
            raise ContractError(f"view is {view!r}; the number of one of the {count} views is needed")
        return Field(self.grid, 0 * self.modes[0] if view is None else self.mix(self.signals[int(view)]))

    def normalise(self, tensors: Floats) -> Motion:
        """Return the principal components: signals of mean 0 and variance 1, the most visible first."""
        left, sizes, right = np.linalg.svd(self.signals - self.signals.mean(0), full_matrices=False)
        root = np.sqrt(len(left))
        modes = self.mix(sizes[:, None] * right / root)
        turn = np.linalg.eigh(np.einsum("kzyxi,zyxij,lzyxj->kl", modes, tensors, modes))[1][:, ::-1]
        return replace(self, signals=root * left @ turn, modes=np.tensordot(turn.T, modes, 1))


def sum_tensors(values: NDArray, grid: GridSpec, weights: NDArray, controls: tuple[int, ...]) -> Floats:
    """Return the structure tensor about each control point, (cz, cy, cx, 3, 3): how well its shift shows."""
    slopes = np.stack(np.gradient(values)[::-1], -1) @ np.float32(np.linalg.inv(grid.affine[:3, :3]))
    rows = [gather(slopes * (weights * slopes[..., axis])[..., None], controls) for axis in range(3)]
    return np.stack(rows, -1).astype(np.float64)


def make_membrane(tensors: Floats) -> tuple[Linear, Linear]:
    """Return a penalty that keeps modes smooth, and a preconditioner for a fit under it.

    The normal matrix is dear, and near to the tensors. So the same problem with the tensors in its place
    preconditions the conjugate gradients, and a few of them are enough.
    """
    blocks, laplacian = tensors.reshape(-1, 3, 3), sparse.csr_array((3, 3))
    for count in tensors.shape[2::-1]:
        steps = sparse.csr_array(np.diff(np.eye(count), axis=0))
        laplacian = sparse.kronsum(laplacian, steps.T @ steps)
    # The mean is weighted by the tensors themselves, so that the air round a body does not count.
    traces = np.einsum("nii->n", blocks) + 1e-30
    penalty = _STIFFNESS * (traces @ traces) / (3 * traces.sum()) * laplacian.tocsr()
    rough = (penalty + sparse.bsr_array((blocks, np.arange(len(blocks)), np.arange(len(blocks) + 1)))).tocsr()
    inner: dict = {"M": sparse.diags_array(1 / rough.diagonal()), "maxiter": _INNER_ITERATIONS, "rtol": 1e-2}

    def for_each_mode(function: Linear) -> Linear:
        return lambda modes: np.reshape([function(mode.ravel()) for mode in modes], modes.shape)

    return for_each_mode(penalty.dot), for_each_mode(lambda side: cg(rough, side, **inner)[0])
