"""Preparing a projection, and what the calls for views and for explicit rays have in common."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import warp as wp

from dpt._arguments import finite_array, instance_of
from dpt._limits import Limit
from dpt._runtime.buffers import Buffer
from dpt._runtime.devices import DeviceLike
from dpt._runtime.operators import OperatorWorkspace, Where
from dpt.backends import Backend, Formula
from dpt.backends._names import by_backend
from dpt.contracts import ContractError
from dpt.geometry import View, pack_pose, pack_views
from dpt.geometry._packing import check_view_numbers
from dpt.geometry._se3 import check_rotations
from dpt.geometry._views import as_views
from dpt.projection._engines import SimdEngine, ThreadEngine
from dpt.projection._reference_engine import ReferenceEngine
from dpt.projection._spec import ProjectionSpec
from dpt.volumes import GridSpec


def require_volume(mu: wp.array | None) -> wp.array:
    if mu is None:
        raise ContractError("mu is None; a wp.array is needed, except for the volume gradient alone")
    return mu


def fp64_rows(name: str, array: Any, rows: int, numbers: int, setting: str, optional: bool = True) -> Buffer:
    """Describe a table of FP64 numbers, which may be flat."""
    return Buffer(name, array, wp.float64, [(rows * numbers,), (rows, numbers)], setting, optional=optional)


class TraversalWorkspace(OperatorWorkspace):
    """A grid, and an engine that takes rays through it. Explicit rays have no views, and one row."""

    _ENGINES, _RESULT = by_backend(ReferenceEngine, ThreadEngine, SimdEngine), "L"
    # In the order of the kernels' slots.
    _FAULTS = (
        "an optical depth is not finite",
        "a pose derivative, or one for a view or a ray, is not finite",
        "the volume gradient is not finite",
    )

    def __init__(
        self,
        grid: GridSpec,
        views: Sequence[View],
        image: tuple[int, ...],
        spec: ProjectionSpec,
        where: Where,
    ) -> None:
        self.grid, self._views, self._image = instance_of("grid", grid, GridSpec), views, image
        Limit.VOXELS.check(grid.voxels, "the grid", "split it")
        self.rays = Limit.RAYS.check(max(len(views), 1) * math.prod(image), "a call", "split it")
        super().__init__(instance_of("spec", spec, ProjectionSpec), self.rays, where)
        self._identity = self._constant(pack_pose(np.eye(4)), wp.float64)
        self._prepared = self._constant(pack_views(views).ravel(), wp.float64) if views else None

    def _describe_volume(self, mu: Any) -> Buffer:
        return Buffer("mu", mu, wp.float32, [(self.grid.voxels,)], "active_volume", self.spec.signed, True)

    def _complete(self, inputs: Sequence[Any]) -> tuple[Any, Any, Any]:
        """Return mu, the beams and the pose, with the workspace's own in place of those that a call lacks."""
        mu, beams, pose = (*inputs, self._identity)[:3]
        return mu, self._prepared if beams is None else beams, pose


class ProjectionWorkspace(TraversalWorkspace):
    """All that projection calls need besides the caller's buffers. `prepare_projection` makes one.

    Attributes:
        grid: The voxel grid.
        geometry: The view, or the tuple of views.
        spec: What is computed.
        dtype: The Warp type of depths and their cotangents.
        rays: The number of depths: views times pixels.
    """

    geometry: View | tuple[View, ...]
    _FORMULAS = (Formula.PROJECTION, Formula.PROJECTION_POSE_VJP, Formula.PROJECTION_VOLUME_VJP)

    def _describe(self, inputs: Sequence[Any]) -> list[Buffer]:
        (mu, views, pose), count = inputs, len(self._views)
        return [
            self._describe_volume(mu),
            fp64_rows("views", views, count, 12, "active_views"),
            Buffer("pose", pose, wp.float64, [(12,), (12 * count,), (count, 12), (1, 12)], "active_pose"),
        ]

    def _like(self, given: Buffer, name: str, array: Any) -> Buffer:
        if name == "out_pose":
            return fp64_rows(name, array, getattr(given.array, "size", 0) // 12, 6, given.setting)
        return super()._like(given, name, array)

    def _require_input(self, given: Buffer) -> None:
        if given.name == "pose":
            check_rotations(
                "pose", finite_array("pose", self._run.download(given.array)).reshape(-1, 12)[:, :9]
            )
        elif given.name == "views":
            check_view_numbers("views", self._run.download(given.array), self._views)
        else:
            super()._require_input(given)


def prepare_projection(
    grid: GridSpec,
    geometry: View | Sequence[View],
    spec: ProjectionSpec,
    *,
    device: DeviceLike = None,
    stream: wp.Stream | None = None,
    backend: Backend | str | None = None,
) -> ProjectionWorkspace:
    """Choose a back end and allocate all the scratch that later calls need.

    Args:
        grid: Where the voxels of mu are.
        geometry: One view, or a sequence of views of one shape.
        spec: What is computed.
        device: A Warp device or its name. The default is CUDA when present, else the CPU.
        stream: The CUDA stream for all calls. The default is the device's current stream.
        backend: Use this back end, or raise if it declines. The default is the first that accepts.
    """
    views = as_views("geometry", geometry)
    workspace = ProjectionWorkspace(grid, views, views[0].shape, spec, (device, stream, backend))
    workspace.geometry = geometry if isinstance(geometry, View) else views
    return workspace
