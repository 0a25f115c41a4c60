"""Preparing a projection, and what the calls for views and for explicit rays have in common."""

from __future__ import annotations

from collections.abc import Sequence

import warp as wp

from dpt._arguments import MAX_ELEMENTS, finite_array
from dpt._runtime.buffers import STORAGE, Buffer, flat
from dpt._runtime.devices import DeviceLike, resolve_device
from dpt._runtime.workspace import Workspace
from dpt.backends import Backend, Choice, Formula
from dpt.backends._names import by_backend
from dpt.backends._table import choose
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.geometry._packing import check_view_numbers
from dpt.geometry._se3 import check_rotations
from dpt.geometry._views import as_views
from dpt.kernels.projection.rays import DEPTH_FAULT, POSE_FAULT, VOLUME_FAULT
from dpt.projection._engines import Engine, RayList
from dpt.projection._reference_engine import ReferenceEngine
from dpt.projection._simd_engine import SimdEngine
from dpt.projection._spec import ProjectionSpec
from dpt.projection._thread_engine import ThreadEngine
from dpt.volumes import GridSpec

_ENGINES: dict[Backend, type[Engine]] = by_backend(ReferenceEngine, ThreadEngine, SimdEngine)
_MESSAGES = {
    DEPTH_FAULT: "an optical depth is not finite",
    POSE_FAULT: "a pose derivative, or one for a view or a ray, is not finite",
    VOLUME_FAULT: "the volume gradient is not finite",
}


class TraversalWorkspace(Workspace):
    """A grid, a spec, and an engine that takes rays through the grid."""

    _FAULTS = tuple(message for _, message in sorted(_MESSAGES.items()))

    def __init__(
        self,
        grid: GridSpec,
        views: Sequence[View] | Sequence[RayList],
        spec: ProjectionSpec,
        device: wp.Device,
        stream: wp.Stream | None,
        choice: Choice,
    ) -> None:
        super().__init__(device, stream, choice)
        self.grid, self.spec = grid, spec
        self.dtype = STORAGE[spec.precision]
        self.rays = len(views) * views[0].pixels
        self._engine = _ENGINES[choice.backend](grid, views, spec, self._run, self._scratch)
        if device.is_cuda and spec.active_volume:
            self._load_scan(wp.float32)

    def _per_voxel(self, name: str, array: wp.array) -> Buffer:
        return Buffer(name, array, wp.float32, [(self.grid.voxels,)])

    def _per_ray(self, name: str, array: wp.array) -> Buffer:
        return Buffer(name, array, self.dtype, [(self.rays,)])

    def _require_active(self, name: str, setting: str) -> None:
        if not getattr(self.spec, setting):
            raise ContractError(
                f"{name} was given but the spec holds that input fixed; {setting}=True is needed"
            )

    def _require_mu(self, mu: wp.array | None) -> None:
        if mu is not None:
            self._require_values("mu", mu, signed=self.spec.signed)

    def _volume_vjp(
        self, pose: wp.array, seeds: wp.array, out_mu: wp.array, accumulate: bool, status: wp.array
    ) -> None:
        if not accumulate:
            self._run.zero(out_mu)
        self._engine.add_volume_vjp(flat(pose), seeds, out_mu, status)
        # Overflow can happen in any add, so only the finished sums show it.
        self._scan(out_mu, status, VOLUME_FAULT)


def require_volume(mu: wp.array | None) -> wp.array:
    if mu is None:
        raise ContractError("mu is None; a wp.array is needed, except for the volume gradient alone")
    return mu


def fp64_rows(name: str, array: wp.array, rows: int, numbers: int) -> Buffer:
    """Describe a table of FP64 numbers, which may be flat."""
    return Buffer(name, array, wp.float64, [(rows * numbers,), (rows, numbers)])


class ProjectionWorkspace(TraversalWorkspace):
    """All that projection calls need besides the caller's buffers. `prepare_projection` makes one.

    Attributes:
        grid: The voxel grid.
        geometry: The view, or the tuple of views.
        spec: What is computed.
        dtype: The Warp type of depths and their cotangents.
        rays: The number of depths: views times pixels.
    """

    def __init__(
        self,
        grid: GridSpec,
        geometry: View | tuple[View, ...],
        spec: ProjectionSpec,
        device: wp.Device,
        stream: wp.Stream | None,
        choice: Choice,
    ) -> None:
        self.geometry = geometry
        self._views = geometry if isinstance(geometry, tuple) else (geometry,)
        super().__init__(grid, self._views, spec, device, stream, choice)

    def _per_pose(self, name: str, array: wp.array, numbers: int, pose: wp.array) -> Buffer:
        """Describe a buffer with `numbers` for each pose in `pose`."""
        return fp64_rows(name, array, len(self._views) if getattr(pose, "size", 0) > 12 else 1, numbers)

    def _per_view(self, name: str, array: wp.array) -> Buffer:
        return fp64_rows(name, array, len(self._views), 12)

    def _begin(
        self,
        stream: wp.Stream | None,
        mu: wp.array | None,
        pose: wp.array,
        views: wp.array | None,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
    ) -> None:
        """Make the checks that every call makes, and point the engine at the call's views."""
        scene = [Buffer("pose", pose, wp.float64, [(12,), *self._per_view("pose", pose).shapes])]
        if mu is not None:
            scene.insert(0, self._per_voxel("mu", mu))
        if views is not None:
            scene.append(self._per_view("views", views))
        self._check_call(stream, [*scene, *inputs], outputs)
        self._engine.select_cameras(None if views is None else flat(views))

    def _require_values_of(
        self, mu: wp.array | None, pose: wp.array, views: wp.array | None, inputs: Sequence[Buffer]
    ) -> None:
        poses = finite_array("pose", self._run.download(pose)).reshape(-1, 12)
        check_rotations("pose", poses[:, :9])
        if views is not None:
            check_view_numbers("views", self._run.download(views), self._views)
        self._require_mu(mu)
        for buffer in inputs:
            self._require_values(buffer.name, buffer.array)


def choose_backend(
    grid: GridSpec,
    rays: int,
    spec: ProjectionSpec,
    formulas: dict[Formula, str | None],
    device: wp.Device,
    backend: Backend | str | None,
) -> Choice:
    """Check what is being prepared. `formulas` gives the setting of the spec that needs each, if any."""
    if not isinstance(grid, GridSpec):
        raise ContractError(f"grid is a {type(grid).__name__}; a GridSpec is needed")
    if not isinstance(spec, ProjectionSpec):
        raise ContractError(f"spec is a {type(spec).__name__}; a ProjectionSpec is needed")
    for name, count in (("voxels", grid.voxels), ("rays", rays)):
        if count > MAX_ELEMENTS:
            raise ContractError(
                f"a call would hold {count:,} {name}; the limit is {MAX_ELEMENTS:,}, so split it"
            )
    needed = [formula for formula, setting in formulas.items() if setting is None or getattr(spec, setting)]
    return choose(needed, spec.precision, on_cuda=device.is_cuda, numerics=spec.numerics, forced=backend)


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
    resolved = resolve_device(device, stream, backend)
    formulas = {
        Formula.PROJECTION: None,
        Formula.PROJECTION_POSE_VJP: "active_pose",
        Formula.PROJECTION_SENSITIVITIES: "active_pose",
        Formula.PROJECTION_VIEW_VJP: "active_views",
        Formula.PROJECTION_VOLUME_VJP: "active_volume",
    }
    choice = choose_backend(grid, len(views) * views[0].pixels, spec, formulas, resolved, backend)
    return ProjectionWorkspace(
        grid, geometry if isinstance(geometry, View) else views, spec, resolved, stream, choice
    )
