"""Motion as a few smooth fields, each times its own signal, and the step that improves such fields."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, sparse
from scipy.sparse.linalg import cg

from dpt._arguments import Floats
from dpt._motion.field import Field, multiply_axes
from dpt._reference.deformation import make_basis
from dpt._solvers.gauss_newton import dot
from dpt.deformation import control_grid
from dpt.volumes import GridSpec, Volume

_ITERATIONS, _INNER_ITERATIONS = 3, 40


def resample(volume: Volume, grid: GridSpec) -> NDArray:
    """Return the trilinear values on another grid. Beyond the volume they are those of its edge."""
    to_source = np.linalg.solve(volume.grid.affine, grid.affine)[np.ix_([2, 1, 0, 3], [2, 1, 0, 3])]
    return ndimage.affine_transform(
        volume.values, to_source, output_shape=grid.shape, output=np.float32, order=1, mode="nearest"
    )


def locate(grid: GridSpec, other: GridSpec) -> list[Floats]:
    """Return the indices in `grid`, along (z, y, x), of the voxels of a grid that has the same axes."""
    steps = np.linalg.solve(grid.affine, other.affine)
    return [steps[axis, 3] + steps[axis, axis] * np.arange(other.shape[2 - axis]) for axis in (2, 1, 0)]


def transfer(field: Field, grid: GridSpec) -> Field:
    """Return the nearest field on another grid with the same axes."""
    controls = field.coefficients.shape[:3]
    lengths = np.multiply(field.grid.shape[::-1], field.grid.spacing_mm)
    wanted = control_grid(grid, 0.7 * lengths / np.subtract(controls[::-1], 3)).shape
    old = map(make_basis, locate(field.grid, grid), field.grid.shape, controls)
    new = map(make_basis, map(np.arange, grid.shape), grid.shape, wanted)
    fits = [np.linalg.lstsq(a, b)[0] for a, b in zip(new, old, strict=True)]
    return Field(grid, multiply_axes(field.coefficients, fits))


@dataclass(frozen=True, eq=False)
class Motion:
    """The field of a view is the sum of the modes (K, cz, cy, cx, 3) times its signals (V, K)."""

    signals: Floats
    modes: Floats

    def mix(self, signals: Floats) -> Floats:
        return np.tensordot(signals, self.modes, 1)

    def normalise(self, tensors: Floats) -> Motion:
        """Return the principal components: signals of mean 0 and variance 1, the most visible first."""
        left, sizes, right = np.linalg.svd(self.signals - self.signals.mean(0), full_matrices=False)
        root = np.sqrt(len(left))
        modes = self.mix(sizes[:, None] * right / root)
        turn = np.linalg.eigh(np.einsum("kzyxi,zyxij,lzyxj->kl", modes, tensors, modes))[1][:, ::-1]
        return replace(self, signals=root * left @ turn, modes=np.tensordot(turn.T, modes, 1))


def sum_tensors(volume: Volume, weights: NDArray, controls: tuple[int, ...]) -> Floats:
    """Return the structure tensor about each control point, (cz, cy, cx, 3, 3): how well its shift shows."""
    grid = volume.grid
    slopes = np.stack(np.gradient(volume.values)[::-1], -1) @ np.float32(np.linalg.inv(grid.affine[:3, :3]))
    bases = [basis.T for basis in map(make_basis, map(np.arange, grid.shape), grid.shape, controls)]
    rows = [multiply_axes(slopes * (weights * slopes[..., axis])[..., None], bases) for axis in range(3)]
    return np.stack(rows, -1).astype(np.float64)


def improve(
    fields: Floats, descent: Floats, normal: Callable[[Floats], Floats], tensors: Floats, stiffness: float
) -> Floats:
    """Take a Gauss-Newton step on fields (K, cz, cy, cx, 3), which a membrane's energy keeps smooth.

    The normal matrix is dear, and near to the tensors. So the same problem with the tensors in its place
    preconditions the conjugate gradients, and a few of them are enough.

    Args:
        descent: J' r, shaped like the fields.
        normal: Multiplies by J' J.
        stiffness: What it costs that neighbours differ, against moving a typical control point out of place.
    """
    blocks, laplacian = tensors.reshape(-1, 3, 3), sparse.csr_array((3, 3))
    for count in tensors.shape[2::-1]:
        steps = sparse.csr_array(np.diff(np.eye(count), axis=0))
        laplacian = sparse.kronsum(laplacian, steps.T @ steps)
    traces = np.einsum("nii->n", blocks)
    if not traces.any():
        return fields
    # The mean is weighted by the tensors themselves, so that the air round a body does not count.
    penalty = stiffness * (traces @ traces) / (3 * traces.sum()) * laplacian.tocsr()
    rough = (penalty + sparse.bsr_array((blocks, np.arange(len(blocks)), np.arange(len(blocks) + 1)))).tocsr()
    inner: dict = {"M": sparse.diags_array(1 / rough.diagonal()), "maxiter": _INNER_ITERATIONS, "rtol": 1e-2}

    def each(function: Callable[[Floats], Floats], values: Floats) -> Floats:
        return np.reshape([function(field.ravel()) for field in values], fields.shape)

    descent = descent - each(penalty.dot, fields)
    earlier: list = []
    for _ in range(_ITERATIONS):
        direction = each(lambda side: cg(rough, side, **inner)[0], descent)
        for before, product in earlier:
            direction -= dot(direction, product) * before
        product = normal(direction) + each(penalty.dot, direction)
        if not (square := dot(direction, product)) > 0:
            break
        length = dot(direction, descent) / square
        fields, descent = fields + length * direction, descent - length * product
        earlier.append((direction, product / square))
    return fields
