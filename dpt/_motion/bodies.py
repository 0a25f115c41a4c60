"""Parts of a volume that stay rigid while the rest deforms."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import ndimage, sparse
from scipy.spatial.transform import Rotation

from dpt._arguments import Floats, real_array
from dpt._motion.field import Field
from dpt._registration.problem import make_poses, point_moves, transform_points
from dpt.contracts import ContractError
from dpt.deformation._lattice import find_indices, make_spline
from dpt.volumes import GridSpec, Volume

_MOST_BODIES = 256
_POINTS = 64
# How far the points of a body may stray from a rigid motion, as one sigma.
_STRAY_MM = 0.3


def sample_bodies(bodies: Volume | ArrayLike | None, grid: GridSpec) -> dict[int, Floats]:
    """Return some points of each label but 0, in mm, which lie inside the grid."""
    if bodies is None:
        return {}
    if not isinstance(bodies, Volume):
        values = real_array("bodies", bodies, booleans=True)
        if values.shape != grid.shape:
            raise ContractError(
                f"bodies has shape {values.shape}; the volume's {grid.shape}, or a dpt.Volume, is needed"
            )
        bodies = Volume(values, grid, "unknown")
    places = np.flatnonzero(bodies.values)
    labels = bodies.values.ravel()[places].astype(np.float64)
    if (labels % 1 != 0).any() or len(np.unique(labels)) > _MOST_BODIES:
        raise ContractError(
            f"bodies is not a label map; at most {_MOST_BODIES} whole numbers besides 0 are needed"
        )
    found, random = {}, np.random.default_rng(0)
    for label, (members,) in ndimage.value_indices(labels.astype(np.int64)).items():
        chosen = places[random.choice(members, min(len(members), 8 * _POINTS), replace=False)]
        indices = np.transpose(np.unravel_index(chosen, bodies.grid.shape)[::-1])
        points = transform_points(bodies.grid.affine, indices)
        inside = (np.abs((find_indices(points, grid) + 0.5) / grid.shape - 0.5) <= 0.5).all(1)
        if inside.sum() >= 4:
            found[int(label)] = points[inside][:_POINTS]
    if not found:
        raise ContractError("bodies labels no part of the volume; both must be in one frame")
    return found


class Rigidity:
    """How far a field takes each body's points from a rigid motion. It is linear about that field.

    Attributes:
        poses: The rigid motion that is nearest to each body's.
    """

    def __init__(self, field: Field, bodies: Sequence[Floats]) -> None:
        moved, self._shape = field.carry(np.vstack(bodies)), field.coefficients.shape
        self._spline = make_spline(field.grid, self._shape, moved)
        self.poses, residuals, bases = [], [], []
        ends = np.cumsum([len(points) for points in bodies])
        for points, there in zip(bodies, np.split(moved, ends[:-1]), strict=True):
            turn = Rotation.align_vectors(there - there.mean(0), points - points.mean(0))[0].as_matrix()
            self.poses.append(make_poses(turn, there.mean(0) - turn @ points.mean(0)))
            residuals.append((there - there.mean(0)) @ turn + points.mean(0) - points)
            bases.append(np.linalg.qr(point_moves(points - points.mean(0)).reshape(-1, 6))[0])
        self.residuals = np.vstack(residuals).ravel() / _STRAY_MM
        self._rigid = sparse.block_diag(bases, "csr")

    def _drop_rigid(self, shifts: Floats) -> Floats:
        return (shifts - self._rigid @ (shifts @ self._rigid)) / _STRAY_MM

    def apply(self, change: Floats) -> NDArray:
        return self._drop_rigid((self._spline @ change.reshape(-1, 3)).ravel())

    def transpose(self, residuals: NDArray) -> Floats:
        return (self._spline.T @ self._drop_rigid(residuals).reshape(-1, 3)).reshape(self._shape)
