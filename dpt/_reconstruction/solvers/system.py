"""The projector and its transpose over some of the views."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import warp as wp
from numpy.typing import NDArray

from dpt._reconstruction.images import Images, split_views
from dpt._reconstruction.method import Problem
from dpt._runtime.buffers import allocate, to_device
from dpt.geometry import View, pack_pose
from dpt.projection import ProjectionSpec, prepare_projection, project_optical_depth, projection_vjp
from dpt.volumes import GridSpec

_SPEC = ProjectionSpec(
    1, active_pose=False, active_volume=True, integration="joseph", numerics="fast", signed=True
)


class System:
    """The matrix A of the views in `share`, which may be none.

    Attributes:
        views: The share, as an index into the scan's images.
        rays: The number of rows of A.
    """

    def __init__(self, problem: Problem, share: range, first_ray: int = 0) -> None:
        self._device = problem.group.device
        self.views = slice(share.start, share.stop, share.step)
        self.rays, self._first_ray = len(share) * problem.views[0].pixels, first_ray
        self._pose = to_device(pack_pose(np.eye(4)), self._device)
        if self.rays:
            self._workspace = prepare_projection(
                problem.grid, problem.views[self.views], _SPEC, device=self._device, backend=problem.backend
            )

    def own_part(self, buffer: wp.array) -> wp.array:
        """Return this system's part of a buffer that holds all of the process's rays."""
        return self.leading_part(buffer[self._first_ray :] if self.rays else buffer)

    def leading_part(self, buffer: wp.array) -> wp.array:
        """Return as much as this system needs of a buffer that the systems use in turn."""
        return buffer[: self.rays] if self.rays else allocate(0, wp.float32, self._device)

    def load(self, images: Images, *, out: wp.array) -> None:
        """Copy this system's share of the scan's images into its own part of `out`."""
        filled = self._first_ray
        for views in split_views(range(len(images))[self.views], math.prod(images.shape[1:])):
            values = np.ascontiguousarray(images[views], np.float32).ravel()
            out[filled : filled + values.size].assign(values)
            filled += values.size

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


def prepare_systems(problem: Problem, shares: Iterable[range]) -> list[System]:
    """Return a system for each share of the views. Their own parts of a buffer follow one another."""
    systems: list[System] = []
    for share in shares:
        systems.append(System(problem, share, sum(system.rays for system in systems)))
    return systems


def project_once(
    problem: Problem, grid: GridSpec, volume: NDArray | wp.array, views: Sequence[View]
) -> NDArray:
    """Return the depths, (V, rows, columns), of any volume on the problem's device and back end."""
    device = problem.group.device
    system = System(replace(problem, grid=grid, views=views), range(len(views)))
    depths = allocate(system.rays, wp.float32, device)
    system.project(to_device(volume, device) if isinstance(volume, np.ndarray) else volume, out=depths)
    return depths.numpy().reshape(len(views), *views[0].shape)
