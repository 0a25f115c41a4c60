"""Preparing a projection, and what the calls for views and for explicit rays have in common."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from typing import Any, ClassVar

import numpy as np
import warp as wp

from dpt._arguments import finite_array
from dpt._limits import Limit
from dpt._runtime.buffers import STORAGE, Buffer, flat
from dpt._runtime.devices import DeviceLike, resolve_device
from dpt._runtime.workspace import Workspace
from dpt.backends import Backend, Formula
from dpt.backends._names import by_backend
from dpt.backends._table import choose
from dpt.contracts import ContractError
from dpt.geometry import View, pack_pose
from dpt.geometry._packing import check_view_numbers
from dpt.geometry._se3 import check_rotations
from dpt.geometry._views import as_views
from dpt.kernels.projection.rays import DEPTH_FAULT, POSE_FAULT, VOLUME_FAULT
from dpt.kernels.values import scan_kernel
from dpt.projection._engines import Call, Engine, RayDerivatives, RayList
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


def require_volume(mu: wp.array | None) -> wp.array:
    if mu is None:
        raise ContractError("mu is None; a wp.array is needed, except for the volume gradient alone")
    return mu


def flat_if_given(array: wp.array | None) -> wp.array | None:
    return None if array is None else flat(array)


class TraversalWorkspace(Workspace):
    """A grid, a spec, and an engine that takes rays through the grid.

    A call's `beams` say where its rays are: twelve numbers per view, or six per explicit ray.
    """

    _FAULTS = tuple(message for _, message in sorted(_MESSAGES.items()))
    # What the public calls name the beams.
    _BEAMS: ClassVar[str]
    # The formulas, each with the setting of the spec that needs it, if any.
    _FORMULAS: ClassVar[dict[Formula, str | None]]

    def __init__(
        self,
        grid: GridSpec,
        views: Sequence[View] | Sequence[RayList],
        spec: ProjectionSpec,
        device: DeviceLike,
        stream: wp.Stream | None,
        backend: Backend | str | None,
    ) -> None:
        device = resolve_device(device, stream, backend)
        for name, given, kind in (("grid", grid, GridSpec), ("spec", spec, ProjectionSpec)):
            if not isinstance(given, kind):
                raise ContractError(f"{name} is a {type(given).__name__}; a {kind.__name__} is needed")
        Limit.VOXELS.check(grid.voxels, "the grid", "split it")
        self.rays = Limit.RAYS.check(len(views) * views[0].pixels, "a call", "split it")
        needed = [each for each, setting in self._FORMULAS.items() if not setting or getattr(spec, setting)]
        choice = choose(
            needed, spec.precision, on_cuda=device.is_cuda, numerics=spec.numerics, forced=backend
        )
        super().__init__(device, stream, choice)
        self.grid, self.spec, self.dtype = grid, spec, STORAGE[spec.precision]
        self._explicit = isinstance(views[0], RayList)
        self._beams_shape = (self.rays, 6) if self._explicit else (len(views), 12)
        self._identity = self._scratch(12, wp.float64)
        self._run.upload(self._identity, pack_pose(np.eye(4)).ravel())
        self._engine = _ENGINES[choice.backend](grid, views, spec, self._run, self._scratch)
        if device.is_cuda and spec.active_volume:
            self._run.load(scan_kernel(wp.float32))

    def _per_voxel(self, name: str, array: Any) -> Buffer:
        return Buffer(name, array, wp.float32, [(self.grid.voxels,)])

    def _per_ray(self, name: str, array: Any) -> Buffer:
        return Buffer(name, array, self.dtype, [(self.rays,)])

    def _per_beam(self, name: str, array: Any) -> Buffer:
        return _fp64_rows(name, array, *self._beams_shape)

    def _per_pose(self, name: str, array: Any, numbers: int, pose: wp.array) -> Buffer:
        """Describe a buffer with `numbers` for each pose in `pose`."""
        return _fp64_rows(name, array, self._beams_shape[0] if getattr(pose, "size", 0) > 12 else 1, numbers)

    def _active(self, setting: str, *buffers: Buffer) -> list[Buffer]:
        """Return those of the buffers that were given, or refuse them unless the spec has `setting`."""
        given = [buffer for buffer in buffers if buffer.array is not None]
        if given and not getattr(self.spec, setting):
            raise ContractError(
                f"{given[0].name} was given but the spec holds that input fixed; {setting}=True is needed"
            )
        return given

    def _begin(
        self,
        mu: wp.array | None,
        pose: wp.array,
        beams: wp.array | None,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        stream: wp.Stream | None = None,
        validate: bool = False,
    ) -> Call:
        """Check a call's buffers, and their values if it validates. Point the engine at its beams."""
        scene = [] if mu is None else [self._per_voxel("mu", mu)]
        scene.append(Buffer("pose", pose, wp.float64, [(12,), *self._per_beam("pose", pose).shapes]))
        if beams is not None or self._explicit:
            scene.append(self._per_beam(self._BEAMS, beams))
        self._check_call(stream, [*scene, *inputs], outputs)
        self._engine.select_cameras(flat_if_given(beams))
        if validate:
            self._require_geometry(pose, beams)
            if mu is not None:
                self._require_values("mu", mu, signed=self.spec.signed)
            for buffer in inputs:
                self._require_values(buffer.name, buffer.array)
        return Call(mu, flat(pose), self._status(validate))

    def _require_geometry(self, pose: wp.array, beams: wp.array | None) -> None:
        raise NotImplementedError

    # region book:projection-public-operator
    def _project(
        self,
        mu: wp.array,
        pose: wp.array,
        beams: wp.array | None,
        out_L: wp.array,
        stream: wp.Stream | None,
        tape: wp.Tape | None,
        validate: bool,
    ) -> None:
        spec, output = self.spec, self._per_ray("out_L", out_L)
        call = self._begin(require_volume(mu), pose, beams, [], [output], stream, validate)
        if tape is not None and spec.active_views and beams is None:
            raise ContractError("the spec makes the views active, so a tape needs them as views=")
        inputs = {"pose": pose, self._BEAMS: beams, "mu": mu}
        settings = spec.active_pose and not self._explicit, spec.active_views, spec.active_volume
        given = {name: array for name, array in inputs.items() if array is not None}
        active = {name: given[name] for name in compress(inputs, settings) if name in given}
        self._check_tape(tape, active, output)
        self._engine.project(call, out_L)
        self._finish(validate)

        def add_gradients() -> None:
            if validate:
                self._require_values("out_L.grad", out_L.grad)
            by_pose, by_beams, by_mu = (active[name].grad if name in active else None for name in inputs)
            self._vjp(call, out_L.grad, by_pose, by_beams, by_mu, add=True)
            self._finish(validate)

        self._record(tape, add_gradients, list(given.values()), active, out_L)

    # endregion book:projection-public-operator

    def _vjp(
        self,
        call: Call,
        seeds: wp.array,
        out_pose: wp.array | None,
        out_beams: wp.array | None,
        out_mu: wp.array | None,
        add: bool = False,
    ) -> None:
        if self._explicit and out_beams is not None:
            if not add:
                self._run.zero(out_beams)
            self._engine.differentiate(call, RayDerivatives(seeds, out_six=flat(out_beams)))
        elif out_pose is not None or out_beams is not None:
            self._engine.camera_vjp(call, seeds, flat_if_given(out_pose), flat_if_given(out_beams), add)
        if out_mu is not None:
            if not add:
                self._run.zero(out_mu)
            self._engine.add_volume_vjp(call, seeds, out_mu)
            # Overflow can happen in any add, so only the finished sums show it.
            self._scan(out_mu, call.status, VOLUME_FAULT)


def _fp64_rows(name: str, array: wp.array, rows: int, numbers: int) -> Buffer:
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

    geometry: View | tuple[View, ...]
    _BEAMS = "views"
    _FORMULAS: ClassVar = {
        Formula.PROJECTION: None,
        Formula.PROJECTION_POSE_VJP: "active_pose",
        Formula.PROJECTION_SENSITIVITIES: "active_pose",
        Formula.PROJECTION_VIEW_VJP: "active_views",
        Formula.PROJECTION_VOLUME_VJP: "active_volume",
    }

    def _require_geometry(self, pose: wp.array, beams: wp.array | None) -> None:
        poses = finite_array("pose", self._run.download(pose)).reshape(-1, 12)
        check_rotations("pose", poses[:, :9])
        if beams is not None:
            check_view_numbers("views", self._run.download(beams), as_views("geometry", self.geometry))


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
    workspace = ProjectionWorkspace(grid, views, spec, device, stream, backend)
    workspace.geometry = geometry if isinstance(geometry, View) else views
    return workspace
