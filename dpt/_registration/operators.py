"""The composed operators: a batch of poses goes in, and only a few numbers per pose leave the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import warp as wp
from numpy.typing import NDArray
from scipy.ndimage import uniform_filter

from dpt._arguments import Floats, ceil_div
from dpt._registration.engines import ENGINES, Engine, PatchSettings
from dpt._registration.targets import DETAIL_PIXELS
from dpt._runtime.buffers import allocate, to_device
from dpt._solvers.projector import Projector
from dpt.backends import Backend, Formula
from dpt.backends._table import choose
from dpt.contracts import NumericalError
from dpt.geometry import View
from dpt.kernels.patch_constants import BLOCK, SUMS
from dpt.volumes import GridSpec


def _require_finite(result: NDArray) -> NDArray:
    """A fault in the projection reaches the result, so checking that saves a wait for the status."""
    if not np.isfinite(result).all():
        raise NumericalError("a rendered image or its similarity is not finite; check the views and the pose")
    return result


@cache
def _engine_type(formula: Formula, on_cuda: bool, forced: Backend | str | None) -> type[Engine]:
    return ENGINES[choose([formula], "float32", on_cuda=on_cuda, numerics="fast", forced=forced).backend]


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

    def adjust(
        self, views: Sequence[View], poses: Floats, depths: wp.array, jacobian: wp.array | None, exact: bool
    ) -> None:
        """Turn line integrals and their derivatives into what a detector shows. Tissue needs no change."""

    def prepare(self, views: Sequence[View], *, active_pose: bool = False) -> Projector:
        spec = {"active_pose": active_pose, "active_volume": False, "signed": False}
        return Projector(self.grid, views, self.mu.device, self.backend, **spec)

    def engine_for(self, formula: Formula) -> Engine:
        device = wp.get_device(self.mu.device)
        return _engine_type(formula, device.is_cuda, self.backend)(device)

    def _project(self, views: Sequence[View], poses: Floats) -> wp.array:
        projector = self.prepare(views)
        projector.aim(pose=poses)
        self.adjust(views, poses, depths := projector.apply(self.mu), None, False)
        return depths.reshape(projector.shape)

    def render(self, views: Sequence[View], poses: Floats) -> NDArray[np.float32]:
        """Return depths (V, rows, columns)."""
        return _require_finite(self._project(views, poses).numpy())

    def score_shifts(
        self, views: Sequence[View], poses: Floats, measured_edges: NDArray, floor: float
    ) -> NDArray[np.float32]:
        """Return the agreement of each image's edges with measured ones, (V, shifts down, shifts across).

        The edges are (2, rows - 1, columns - 1) plus the shifts.
        """
        engine = self.engine_for(Formula.PROJECTION_SHIFT_SCORES)
        return _require_finite(engine.score_shifts(self._project(views, poses), measured_edges, floor))


@dataclass(frozen=True)
class WhitenedVolume(DeviceVolume):
    """Gives only the fine detail of its images, as `Target.whiten` does."""

    def adjust(
        self, views: Sequence[View], poses: Floats, depths: wp.array, jacobian: wp.array | None, exact: bool
    ) -> None:
        for array in (depths,) if jacobian is None else (depths, jacobian):
            images = array.numpy().reshape(len(views), *views[0].shape, -1)
            array.assign((images - uniform_filter(images, DETAIL_PIXELS, axes=(1, 2))).ravel())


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
        self._engine, self._settings = volume.engine_for(Formula.PROJECTION_NORMAL_EQUATIONS), settings
        self.views, self._exact = views, exact
        device, rays = self._projector.device, self._projector.rays
        self._depths, jacobian = allocate(rays, wp.float32, device), allocate(6 * rays, wp.float64, device)
        measured = (to_device(np.asarray(array, np.float32), device) for array in (targets, weights))
        self._images = [self._depths.reshape(self._projector.shape), jacobian, *measured]
        down, across = (ceil_div((size - 1) // settings.cell - 1, BLOCK) for size in views[0].shape)
        self._layout = (len(views), down, across, SUMS)
        self._sums = allocate(len(views) * down * across * SUMS, wp.float64, device)

    def block_centres(self, index: int) -> Floats:
        """Return the world position of each block's middle in one view, (blocks, 3)."""
        view, cell = self.views[index], self._settings.cell
        firsts = np.indices(self._layout[1:3]).reshape(2, -1).T * BLOCK * cell
        return view.pixel_centre(*(firsts + np.minimum(firsts + (BLOCK + 1) * cell, view.shape)).T / 2)

    def __call__(self, poses: Floats) -> Floats:
        """Return the sums of each block of patches, (V, blocks down, blocks across, SUMS)."""
        self._projector.aim(pose=poses)
        self._projector.differentiate(self._volume.mu, out=self._depths, out_jacobian=self._images[1])
        self._volume.adjust(self.views, poses, self._depths, self._images[1], self._exact)
        self._engine.sum_patches(self._images, self._settings, self._sums)
        return _require_finite(self._sums.numpy().reshape(self._layout).copy())
