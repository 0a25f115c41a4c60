"""Preparing a projection, and describing the buffers that its calls take."""

from collections.abc import Sequence

import warp as wp

from dpt._arguments import MAX_ELEMENTS, finite_array
from dpt._runtime.buffers import STORAGE, Buffer
from dpt._runtime.devices import DeviceLike, resolve_device
from dpt._runtime.workspace import Workspace
from dpt.backends import Backend, Choice, Formula
from dpt.backends._table import choose
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.geometry._se3 import check_rotations
from dpt.geometry._views import as_views
from dpt.projection._engines import Engine, ReferenceEngine, ThreadEngine
from dpt.projection._simd_engine import SimdEngine
from dpt.projection._spec import ProjectionSpec
from dpt.volumes import GridSpec

_ENGINES: dict[Backend, type[Engine]] = {
    Backend.REFERENCE: ReferenceEngine,
    Backend.CUDA: ThreadEngine,
    Backend.PORTABLE: ThreadEngine,
    Backend.SIMD: SimdEngine,
}


class ProjectionWorkspace(Workspace):
    """All that projection calls need besides the caller's buffers. `prepare_projection` makes one.

    Attributes:
        grid: The voxel grid.
        geometry: The view, or the tuple of views.
        spec: What is computed.
        dtype: The Warp type of depths and their cotangents.
        rays: The number of depths: views times pixels.
    """

    _FAULTS = (
        "an optical depth is not finite",
        "a pose derivative is not finite",
        "the volume gradient is not finite",
    )

    def __init__(
        self,
        grid: GridSpec,
        geometry: View | tuple[View, ...],
        spec: ProjectionSpec,
        device: wp.Device,
        stream: wp.Stream | None,
        choice: Choice,
    ) -> None:
        super().__init__(device, stream, choice)
        self.grid, self.geometry, self.spec = grid, geometry, spec
        self.dtype = STORAGE[spec.precision]
        self._views = geometry if isinstance(geometry, tuple) else (geometry,)
        self.rays = len(self._views) * self._views[0].pixels
        self._engine = _ENGINES[choice.backend](grid, self._views, spec, self._run, self._scratch)
        if device.is_cuda and spec.active_volume:
            self._load_scan(wp.float32)

    def _per_voxel(self, name: str, array: wp.array) -> Buffer:
        return Buffer(name, array, wp.float32, [(self.grid.voxels,)])

    def _per_ray(self, name: str, array: wp.array) -> Buffer:
        return Buffer(name, array, self.dtype, [(self.rays,)])

    def _per_pose(self, name: str, array: wp.array, numbers: int, poses: int) -> Buffer:
        return Buffer(
            name, array, wp.float64, [(poses * numbers,), *([(poses, numbers)] if poses > 1 else [])]
        )

    def _pose_count(self, pose: wp.array) -> int:
        return len(self._views) if isinstance(pose, wp.array) and pose.size > 12 else 1

    def _scene_buffers(self, mu: wp.array, pose: wp.array) -> list[Buffer]:
        shapes = [(12,), *self._per_pose("pose", pose, 12, len(self._views)).shapes]
        return [self._per_voxel("mu", mu), Buffer("pose", pose, wp.float64, shapes)]

    def _require_scene_values(self, mu: wp.array, pose: wp.array) -> None:
        poses = finite_array("pose", self._run.download(pose)).reshape(-1, 12)
        check_rotations("pose", poses[:, :9])
        self._require_values("mu", mu, signed=self.spec.signed)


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
    if not isinstance(grid, GridSpec):
        raise ContractError(f"grid is a {type(grid).__name__}; a GridSpec is needed")
    if not isinstance(spec, ProjectionSpec):
        raise ContractError(f"spec is a {type(spec).__name__}; a ProjectionSpec is needed")
    views = as_views("geometry", geometry)
    for name, count in (("voxels", grid.voxels), ("rays", len(views) * views[0].pixels)):
        if count > MAX_ELEMENTS:
            raise ContractError(
                f"a call would hold {count:,} {name}; the limit is {MAX_ELEMENTS:,}, so split it"
            )
    resolved = resolve_device(device, stream, backend)
    formulas = [Formula.PROJECTION]
    if spec.active_pose:
        formulas += [Formula.PROJECTION_POSE_VJP, Formula.PROJECTION_SENSITIVITIES]
    if spec.active_volume:
        formulas += [Formula.PROJECTION_VOLUME_VJP]
    choice = choose(
        formulas, spec.precision, on_cuda=resolved.is_cuda, numerics=spec.numerics, forced=backend
    )
    return ProjectionWorkspace(
        grid, geometry if isinstance(geometry, View) else views, spec, resolved, stream, choice
    )
