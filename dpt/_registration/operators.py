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


class Derivatives:
    """Projects poses into windows of one shape, with their derivatives. The last result is kept.

    Attributes:
        which: The window of each of the last poses.
        images: Their depths, (V, rows, columns), and their flat derivatives.
    """

    def __init__(self, volume: DeviceVolume, views: Sequence[View], exact: bool = False) -> None:
        self.volume, self.views, self._exact = volume, views, exact
        self.which, self._poses = np.zeros(0, int), np.zeros(0)

    def update(self, poses: Floats, which: NDArray | None = None) -> None:
        """By default there is a pose for every window."""
        which = np.arange(len(poses)) if which is None else which
        if not np.array_equal(which, self.which):
            self.which, self._views = which, [self.views[index] for index in which.tolist()]
            self._projector = projector = self.volume.prepare(self._views, active_pose=True)
            depths = allocate(projector.shape, wp.float32, projector.device)
            self.images = [depths, allocate(6 * projector.rays, wp.float64, projector.device)]
        elif np.array_equal(poses, self._poses):
            return
        self._poses = poses.copy()
        self.volume.differentiate(self._views, self._projector, poses, self.images, self._exact)

    def copy_depths(self) -> NDArray[np.float32]:
        return self.images[0].numpy().copy()


class NormalEquations:
    """Projection with pose derivatives, then the normal equations of patch correlation."""

    def __init__(
        self, rendered: Derivatives, targets: NDArray, weights: NDArray, settings: PatchSettings
    ) -> None:
        """`targets` and `weights` are (V, rows, columns), with more than `2 * cell` pixels per side."""
        self.rendered, self._measured, self._settings = rendered, (targets, weights), settings
        self._which: NDArray | None = None

    def __call__(self, poses: Floats, which: NDArray | None = None) -> Floats:
        """Return the sums of each block of patches, (V, blocks down, blocks across, SUMS)."""
        rendered = self.rendered
        rendered.update(poses, which)
        if rendered.which is not self._which:
            self._which, device = rendered.which, wp.get_device(rendered.images[0].device)
            measured = (np.asarray(each[self._which], np.float32) for each in self._measured)
            self._on_device = [to_device(each, device) for each in measured]
        images = [*rendered.images, *self._on_device]
        return _require_finite(sum_patches(images, self._settings, rendered.volume.backend))
