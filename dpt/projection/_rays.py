"""The projector's public calls, for explicit rays."""

from __future__ import annotations

import numpy as np
import warp as wp

from dpt._arguments import MAX_ELEMENTS, whole_number
from dpt._runtime.buffers import Buffer, flat
from dpt._runtime.devices import DeviceLike, resolve_device
from dpt._runtime.workspace import require_workspace
from dpt.backends import Backend, Choice, Formula
from dpt.contracts import ContractError
from dpt.geometry import pack_pose
from dpt.projection._engines import RayList
from dpt.projection._spec import ProjectionSpec
from dpt.projection._workspace import TraversalWorkspace, choose_backend, fp64_rows, require_volume
from dpt.volumes import GridSpec


class RayWorkspace(TraversalWorkspace):
    """All that calls on explicit rays need besides the caller's buffers. `prepare_rays` makes one.

    Attributes:
        grid: The voxel grid.
        spec: What is computed.
        dtype: The Warp type of depths and their cotangents.
        rays: The number of rays.
    """

    def __init__(
        self,
        grid: GridSpec,
        count: int,
        spec: ProjectionSpec,
        device: wp.Device,
        stream: wp.Stream | None,
        choice: Choice,
    ) -> None:
        super().__init__(grid, [RayList(count)], spec, device, stream, choice)
        self._identity = self._scratch(12, wp.float64)
        self._run.upload(self._identity, pack_pose(np.eye(4)).ravel())

    def _begin(
        self,
        stream: wp.Stream | None,
        mu: wp.array | None,
        rays: wp.array,
        inputs: list[Buffer],
        outputs: list[Buffer],
    ) -> None:
        volume = [] if mu is None else [self._per_voxel("mu", mu)]
        self._check_call(stream, [*volume, fp64_rows("rays", rays, self.rays, 6), *inputs], outputs)
        self._engine.select_cameras(flat(rays))

    def _require_rays(self, rays: wp.array) -> None:
        try:
            self._require_values("rays", rays)
        except ContractError:
            ends = self._run.download(rays).reshape(-1, 2, 3)
            ray, end, _ = np.argwhere(~np.isfinite(ends))[0]
            point = f"the {('start', 'end')[end]} of ray {ray} is {tuple(ends[ray, end].tolist())}"
            raise ContractError(f"{point}; finite rays are needed") from None

    def _vjp(
        self,
        mu: wp.array | None,
        seeds: wp.array,
        out_rays: wp.array | None,
        out_mu: wp.array | None,
        accumulate: bool,
        validate: bool,
    ) -> None:
        status = self._status(validate)
        if mu is not None and out_rays is not None:
            if not accumulate:
                self._run.zero(out_rays)
            self._engine.add_ends_vjp(mu, self._identity, seeds, flat(out_rays), status)
        if out_mu is not None:
            self._volume_vjp(self._identity, seeds, out_mu, accumulate, status)
        self._finish(validate)


def prepare_rays(
    grid: GridSpec,
    count: int,
    spec: ProjectionSpec,
    *,
    device: DeviceLike = None,
    stream: wp.Stream | None = None,
    backend: Backend | str | None = None,
) -> RayWorkspace:
    """Choose a back end for `count` explicit rays. The other arguments are those of `prepare_projection`.

    The rays are in the grid's frame, so there is no pose, and `spec.active_pose` has no effect.
    `spec.active_views` makes the rays active.
    """
    count = whole_number("count", count, most=MAX_ELEMENTS // 6)
    resolved = resolve_device(device, stream, backend)
    formulas = {
        Formula.RAY_PROJECTION: None,
        Formula.RAY_ENDS_VJP: "active_views",
        Formula.RAY_VOLUME_VJP: "active_volume",
    }
    choice = choose_backend(grid, count, spec, formulas, resolved, backend)
    return RayWorkspace(grid, count, spec, resolved, stream, choice)


def project_rays(
    mu: wp.array,
    rays: wp.array,
    *,
    workspace: RayWorkspace,
    out_L: wp.array,
    stream: wp.Stream | None = None,
    tape: wp.Tape | None = None,
    validate: bool = True,
) -> None:
    """Write the optical depth of every ray.

    `rays` is FP64, (count, 6) or flat: the start and then the end of each segment, in mm in the grid's frame.
    The other arguments are those of `project_optical_depth`.
    """
    require_workspace(workspace, RayWorkspace)
    spec, output = workspace.spec, workspace._per_ray("out_L", out_L)
    workspace._begin(stream, require_volume(mu), rays, [], [output])
    active = ({"mu": mu} if spec.active_volume else {}) | ({"rays": rays} if spec.active_views else {})
    workspace._check_tape(tape, active, output)
    if validate:
        workspace._require_rays(rays)
        workspace._require_mu(mu)
    workspace._engine.project(mu, workspace._identity, out_L, workspace._status(validate))
    workspace._finish(validate)

    def add_gradients() -> None:
        if validate:
            workspace._require_values("out_L.grad", out_L.grad)
        by_rays, by_mu = (active[name].grad if name in active else None for name in ("rays", "mu"))
        workspace._vjp(mu, out_L.grad, by_rays, by_mu, True, validate)

    workspace._record(tape, add_gradients, [mu, rays], active, out_L)


def rays_vjp(
    mu: wp.array | None,
    rays: wp.array,
    *,
    adj_L: wp.array,
    workspace: RayWorkspace,
    out_rays: wp.array | None = None,
    out_mu: wp.array | None = None,
    stream: wp.Stream | None = None,
    validate: bool = True,
    accumulate: bool = False,
) -> None:
    """Write the gradients of `sum(adj_L * L)`. No forward call is needed first.

    `out_rays` is shaped like `rays`, and gets the gradients for both ends of each. The other arguments are
    those of `project_rays` and `projection_vjp`.
    """
    require_workspace(workspace, RayWorkspace)
    workspace._refuse_tape("rays_vjp")
    outputs = []
    if out_rays is not None:
        workspace._require_active("out_rays", "active_views")
        require_volume(mu)
        outputs.append(fp64_rows("out_rays", out_rays, workspace.rays, 6))
    if out_mu is not None:
        workspace._require_active("out_mu", "active_volume")
        outputs.append(workspace._per_voxel("out_mu", out_mu))
    if not outputs:
        raise ContractError("no output was given; out_rays or out_mu is needed")
    workspace._begin(stream, mu, rays, [workspace._per_ray("adj_L", adj_L)], outputs)
    if validate:
        workspace._require_rays(rays)
        workspace._require_mu(mu)
        workspace._require_values("adj_L", adj_L)
    workspace._vjp(mu, adj_L, out_rays, out_mu, bool(accumulate), validate)
