"""The projector and its transpose over some of the views."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import warp as wp
from numpy.typing import NDArray

from dpt._reconstruction.team import Team
from dpt.backends import Backend
from dpt.geometry import View, pack_pose
from dpt.projection import ProjectionSpec, prepare_projection, project_optical_depth, projection_vjp
from dpt.volumes import GridSpec

_SPEC = ProjectionSpec(
    1, active_pose=False, active_volume=True, integration="joseph", numerics="fast", signed=True
)


@dataclass(frozen=True)
class Setting:
    """What all the systems of one reconstruction have in common."""

    views: Sequence[View]
    grid: GridSpec
    team: Team
    backend: Backend | str | None


class System:
    """The matrix A of the views in `share`, which may be none."""

    def __init__(self, setting: Setting, share: range) -> None:
        device = setting.team.device
        self._share = slice(share.start, share.stop, share.step)
        self.rays = len(share) * setting.views[0].pixels
        self._pose = wp.array(pack_pose(np.eye(4)), dtype=wp.float64, device=device)
        if self.rays:
            views = setting.views[self._share]
            self._workspace = prepare_projection(
                setting.grid, views, _SPEC, device=device, backend=setting.backend
            )

    def share_of(self, images: NDArray) -> NDArray:
        """Return the share's views of (V, rows, columns) images, without copying them."""
        return images[self._share]

    def project(self, volume: wp.array, *, out: wp.array) -> None:
        if self.rays:
            project_optical_depth(volume, self._pose, workspace=self._workspace, out_L=out, validate=False)

    def transpose(self, rays: wp.array, volume: wp.array, *, out: wp.array) -> None:
        """Write the back projection of `rays`. The values of `volume` do not matter."""
        if self.rays:
            projection_vjp(
                volume, self._pose, adj_L=rays, workspace=self._workspace, out_mu=out, validate=False
            )
        else:
            out.zero_()
