"""The projector as one object: apply, transpose and derivatives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import warp as wp
from numpy.typing import NDArray

from dpt._arguments import Floats
from dpt._runtime.buffers import allocate, to_device
from dpt._runtime.devices import DeviceLike
from dpt.backends import Backend
from dpt.geometry import View
from dpt.projection import (
    ProjectionSpec,
    prepare_projection,
    project_optical_depth,
    projection_pose_sensitivities,
    projection_vjp,
)
from dpt.volumes import GridSpec

# A shaped NumPy array, or a flat Warp array on the device. A result is of the same kind as its argument.
Array = TypeVar("Array", NDArray, wp.array)

_SPEC = ProjectionSpec(
    1, active_pose=False, active_volume=True, integration="joseph", numerics="fast", signed=True
)


class Projector:
    """The matrix A from attenuation (nz, ny, nx) in 1/mm to depths (V, rows, columns), prepared once.

    Values are not checked, and calls on Warp arrays do not wait for the device.

    Args:
        spec: Fields of `ProjectionSpec` that differ from the solvers' own: Joseph's rule with fast numerics
            on a signed, active volume. `active_pose` allows `differentiate`.

    Attributes:
        shape: (V, rows, columns).
        rays: The number of rows of A.
    """

    def __init__(
        self,
        grid: GridSpec,
        views: Sequence[View],
        device: DeviceLike = None,
        backend: Backend | str | None = None,
        **spec: Any,
    ) -> None:
        self.workspace = prepare_projection(
            grid, views, replace(_SPEC, **spec), device=device, backend=backend
        )
        self.grid, self.shape = grid, (len(views), *views[0].shape)
        self.device, self.rays = self.workspace.device, self.workspace.rays
        self._call: dict[str, Any] = {"workspace": self.workspace, "validate": False}
        self.aim(pose=np.eye(4))

    def aim(self, *, pose: Floats | None = None, views: Floats | None = None) -> None:
        """Move the object to a pose, (4, 4) or (V, 4, 4), or the views to `pack_views`' numbers, (V, 12)."""
        if pose is not None:
            poses = np.asarray(pose, np.float64).reshape(-1, 4, 4)
            self._pose = to_device(np.hstack([poses[:, :3, :3].reshape(-1, 9), poses[:, :3, 3]]), self.device)
        if views is not None:
            self._call["views"] = to_device(np.asarray(views, np.float64), self.device)

    def apply(self, volume: Array, *, out: wp.array | None = None) -> Array:
        """Return A volume."""
        out = allocate(self.rays, wp.float32, self.device) if out is None else out
        project_optical_depth(self._upload(volume), self._pose, out_L=out, **self._call)
        return _like(volume, out, self.shape)

    def transpose(self, rays: Array, *, out: wp.array | None = None, accumulate: bool = False) -> Array:
        """Return A' rays, the exact transpose. With `accumulate` it is added to `out`."""
        out = allocate(self.grid.voxels, wp.float32, self.device) if out is None else out
        seeds = self._upload(rays)
        projection_vjp(None, self._pose, adj_L=seeds, out_mu=out, accumulate=accumulate, **self._call)
        return _like(rays, out, self.grid.shape)

    def differentiate(
        self, volume: Array, *, out: wp.array | None = None, out_jacobian: wp.array | None = None
    ) -> tuple[Array, Array]:
        """Return A volume, and its FP64 derivatives by each view's local twist, (V, rows, columns, 6)."""
        out = allocate(self.rays, wp.float32, self.device) if out is None else out
        jacobian = allocate(6 * self.rays, wp.float64, self.device) if out_jacobian is None else out_jacobian
        projection_pose_sensitivities(
            self._upload(volume), self._pose, self._ones, out_jacobian=jacobian, out_L=out, **self._call
        )
        return _like(volume, out, self.shape), _like(volume, jacobian, (*self.shape, 6))

    @cached_property
    def _ones(self) -> wp.array:
        return self._upload(np.ones(self.rays, np.float32))

    def _upload(self, values: NDArray | wp.array) -> wp.array:
        if isinstance(values, wp.array):
            return values
        return to_device(np.asarray(values, np.float32), self.device)


def _like(given: NDArray | wp.array, result: wp.array, shape: tuple[int, ...]) -> Any:
    return result if isinstance(given, wp.array) else result.numpy().reshape(shape)
