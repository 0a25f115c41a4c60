"""The projector's public calls, for explicit rays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import warp as wp

from dpt._arguments import instance_of, whole_number
from dpt._limits import Limit
from dpt._runtime.buffers import Buffer
from dpt._runtime.devices import DeviceLike
from dpt.backends import Backend, Formula
from dpt.contracts import ContractError
from dpt.projection._spec import ProjectionSpec
from dpt.projection._workspace import TraversalWorkspace, fp64_rows, require_volume
from dpt.volumes import GridSpec


class RayWorkspace(TraversalWorkspace):
    """All that calls on explicit rays need besides the caller's buffers. `prepare_rays` makes one.

    Attributes:
        grid: The voxel grid.
        spec: What is computed.
        dtype: The Warp type of depths and their cotangents.
        rays: The number of rays.
    """

    _FORMULAS = (Formula.RAY_PROJECTION, Formula.RAY_ENDS_VJP, Formula.RAY_VOLUME_VJP)

    def _describe(self, inputs: Sequence[Any]) -> list[Buffer]:
        return [
            self._describe_volume(inputs[0]),
            fp64_rows("rays", inputs[1], self.rays, 6, "active_views", False),
        ]

    def _require_input(self, given: Buffer) -> None:
        try:
            super()._require_input(given)
        except ContractError:
            if given.name != "rays":
                raise
            ends = self._run.download(given.array).reshape(-1, 2, 3)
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
    return RayWorkspace(grid, (), (1, count), spec, (device, stream, backend))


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
    instance_of("workspace", workspace, RayWorkspace)
    workspace._apply((require_volume(mu), rays), out_L, stream, tape, validate)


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
    instance_of("workspace", workspace, RayWorkspace)._refuse_tape("rays_vjp")
    inputs, outs = (
        (mu if out_rays is None else require_volume(mu), rays),
        {"out_mu": out_mu, "out_rays": out_rays},
    )
    workspace._pull_back(inputs, adj_L, outs, stream, validate, accumulate)
