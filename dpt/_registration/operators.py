"""The composed operators: a batch of poses goes in, and only a few numbers per pose leave the device."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import warp as wp
from numpy.typing import NDArray

from dpt._arguments import Floats
from dpt._registration.engines import PatchSettings, score_shifts, sum_patches
from dpt._runtime.buffers import allocate, to_device
from dpt._solvers.projector import Projector
from dpt.backends import Backend
from dpt.contracts import NumericalError
from dpt.geometry import View
from dpt.volumes import GridSpec


def _require_finite(result: NDArray) -> NDArray:
    """A fault in the projection reaches the result, so checking that saves a wait for the status."""
    if not np.isfinite(result).all():
        raise NumericalError("a rendered image or its similarity is not finite; check the views and the pose")
    return result


@dataclass(frozen=True)
class DeviceVolume:
    """Attenuation on a device, and the back end that is to project it (None for the fastest).

    Its methods take views of one shape, and a pose for each, (V, 4, 4). Edges of its images that are well
    below `least_edge` are too faint to be measured.
    """

    grid: GridSpec
    mu: wp.array
    backend: Backend | str | None = None
    least_edge: float = 0.0

    def prepare(self, views: Sequence[View], *, active_pose: bool = False) -> Projector:
        spec = {"active_pose": active_pose, "active_volume": False, "signed": False}
        return Projector(self.grid, views, self.mu.device, self.backend, **spec)

    def project(self, projector: Projector, poses: Floats) -> wp.array:
        """Return what a detector shows, (V, rows, columns). For tissue that is the line integrals."""
        projector.aim(pose=poses)
        return projector.apply(self.mu).reshape(projector.shape)

    def differentiate(
        self, views: Sequence[View], projector: Projector, poses: Floats, out: list[wp.array], exact: bool
    ) -> None:
        """Write the same and its flat derivatives by the pose. A mesh is traced itself if `exact`."""
        projector.aim(pose=poses)
        projector.differentiate(self.mu, out=out[0].flatten(), out_jacobian=out[1])

    def render(self, views: Sequence[View], poses: Floats) -> NDArray[np.float32]:
        return _require_finite(self.project(self.prepare(views), poses).numpy())

    def score_shifts(
        self, views: Sequence[View], poses: Floats, measured_edges: NDArray, floor: float
    ) -> NDArray[np.float32]:
        """Return the agreement of each image's edges with measured ones, (V, shifts down, shifts across).

        The edges are (2, rows - 1, columns - 1) plus the shifts.
        """
        depths = self.project(self.prepare(views), poses)
        return _require_finite(score_shifts(depths, measured_edges, floor, self.backend))


class NormalEquations:
    """Projection with pose derivatives, then the normal equations of patch correlation."""

    def __init__(
        self,
        volume: DeviceVolume,
        views: Sequence[View],
        targets: NDArray,
        weights: NDArray,
        settings: PatchSettings,
        exact: bool = False,
    ) -> None:
        """`targets` and `weights` are (V, rows, columns), with more than `2 * cell` pixels per side."""
        self._volume, self._projector = volume, volume.prepare(views, active_pose=True)
        self.views, self._settings, self._exact = views, settings, exact
        device, rays = self._projector.device, self._projector.rays
        depths, jacobian = allocate(rays, wp.float32, device), allocate(6 * rays, wp.float64, device)
        measured = (to_device(np.asarray(array, np.float32), device) for array in (targets, weights))
        self._images = [depths.reshape(self._projector.shape), jacobian, *measured]

    def __call__(self, poses: Floats) -> Floats:
        """Return the sums of each block of patches, (V, blocks down, blocks across, SUMS)."""
        self._volume.differentiate(self.views, self._projector, poses, self._images, self._exact)
        return _require_finite(sum_patches(self._images, self._settings, self._volume.backend))
