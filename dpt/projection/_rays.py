"""The projector's public calls, for explicit rays."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np
import warp as wp

from dpt._arguments import whole_number
from dpt._limits import Limit
from dpt._runtime.devices import DeviceLike
from dpt._runtime.workspace import require_workspace
from dpt.backends import Backend, Formula
from dpt.contracts import ContractError
from dpt.projection._engines import RayList
from dpt.projection._spec import ProjectionSpec
from dpt.projection._workspace import TraversalWorkspace, require_volume
from dpt.volumes import GridSpec


class RayWorkspace(TraversalWorkspace):
    """All that calls on explicit rays need besides the caller's buffers. `prepare_rays` makes one.

    Attributes:
        grid: The voxel grid.
        spec: What is computed.
        dtype: The Warp type of depths and their cotangents.
        rays: The number of rays.
    """

    _BEAMS = "rays"
    _FORMULAS: ClassVar = {
        Formula.RAY_PROJECTION: None,
        Formula.RAY_ENDS_VJP: "active_views",
        Formula.RAY_VOLUME_VJP: "active_volume",
    }

    def _require_geometry(self, pose: wp.array, beams: Any) -> None:
        try:
            self._require_values("rays", beams)
        except ContractError:
            ends = self._run.download(beams).reshape(-1, 2, 3)
            ray, end, _ = np.argwhere(~np.isfinite(ends))[0]
            point = f"the {('start', 'end')[end]} of ray {ray} is {tuple(ends[ray, end].tolist())}"
            raise ContractError(f"{point}; finite rays are needed") from None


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
    count = whole_number("count", count, most=Limit.ELEMENTS.most // 6)
    return RayWorkspace(grid, [RayList(count)], spec, device, stream, backend)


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
    workspace._project(mu, workspace._identity, rays, out_L, stream, tape, validate)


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
    outputs = workspace._active("active_views", workspace._per_beam("out_rays", out_rays))
    if outputs:
        require_volume(mu)
    outputs += workspace._active("active_volume", workspace._per_voxel("out_mu", out_mu))
    if not outputs:
        raise ContractError("no output was given; out_rays or out_mu is needed")
    inputs = [workspace._per_ray("adj_L", adj_L)]
    call = workspace._begin(mu, workspace._identity, rays, inputs, outputs, stream, validate)
    workspace._vjp(call, adj_L, None, out_rays, out_mu, bool(accumulate))
    workspace._finish(validate)
