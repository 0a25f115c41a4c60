"""The composed operators: a batch of poses goes in, and only a few numbers per pose leave the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import warp as wp
from numpy.typing import NDArray

from dpt._arguments import Floats, ceil_div
from dpt._registration.engines import ENGINES, PatchSettings
from dpt._runtime.buffers import allocate, to_device
from dpt.backends import Backend, Formula
from dpt.backends._table import choose
from dpt.contracts import NumericalError
from dpt.geometry import View
from dpt.kernels.patch_constants import BLOCK, MAX_CELL, SUMS
from dpt.projection import (
    ProjectionSpec,
    prepare_projection,
    project_optical_depth,
    projection_pose_sensitivities,
)
from dpt.volumes import GridSpec


@dataclass(frozen=True)
class DeviceVolume:
    """Attenuation on a device, and the back end that is to project it (None for the fastest)."""

    grid: GridSpec
    mu: wp.array
    backend: Backend | str | None = None


def _require_finite(result: NDArray) -> NDArray:
    """A fault in the projection reaches the result, so checking that saves a wait for the status."""
    if not np.isfinite(result).all():
        raise NumericalError("a rendered image or its similarity is not finite; check the views and the pose")
    return result


@cache
def _backend_for(formula: Formula, on_cuda: bool, forced: Backend | str | None) -> Backend:
    return choose([formula], "float32", on_cuda=on_cuda, numerics="fast", forced=forced).backend


class Projection:
    """Projects a volume into views of one shape, with a pose for each."""

    _FORMULA = Formula.PROJECTION

    def __init__(self, volume: DeviceVolume, views: Sequence[View], *, derivatives: bool = False) -> None:
        self._mu, self._device = volume.mu, wp.get_device(volume.mu.device)
        self._backend = _backend_for(self._FORMULA, self._device.is_cuda, volume.backend)
        spec = ProjectionSpec(1, active_pose=derivatives, integration="joseph", numerics="fast")
        self._workspace = prepare_projection(
            volume.grid, views, spec, device=self._device, backend=volume.backend
        )
        self._depths = allocate(self._workspace.rays, wp.float32, self._device)
        self._images = self._depths.reshape((len(views), *views[0].shape))

    def _pack(self, poses: Floats) -> wp.array:
        return to_device(np.hstack([poses[:, :3, :3].reshape(-1, 9), poses[:, :3, 3]]), self._device)

    def _project(self, poses: Floats) -> wp.array:
        project_optical_depth(
            self._mu, self._pack(poses), workspace=self._workspace, out_L=self._depths, validate=False
        )
        return self._images

    def render(self, poses: Floats) -> NDArray[np.float32]:
        """Return depths (V, rows, columns) for poses (V, 4, 4)."""
        return _require_finite(self._project(poses).numpy().copy())


class ShiftScores(Projection):
    """Projection, then the agreement of each image's edges with measured ones at every shift."""

    _FORMULA = Formula.PROJECTION_SHIFT_SCORES

    def __call__(self, poses: Floats, measured_edges: NDArray, floor: float) -> NDArray[np.float32]:
        """Return (V, shifts down, shifts across). Edges are (2, rows - 1, columns - 1) plus the shifts."""
        engine = ENGINES[self._backend](self._device)
        return _require_finite(engine.score_shifts(self._project(poses), measured_edges, floor))


class NormalEquations(Projection):
    """Projection with pose derivatives, then the normal equations of patch correlation."""

    _FORMULA = Formula.PROJECTION_NORMAL_EQUATIONS

    def __init__(
        self,
        volume: DeviceVolume,
        views: Sequence[View],
        targets: NDArray,
        weights: NDArray,
        settings: PatchSettings,
    ) -> None:
        """`targets` and `weights` are (V, rows, columns), with more than `2 * cell` pixels per side."""
        super().__init__(volume, views, derivatives=True)
        assert 0 < settings.cell <= MAX_CELL and min(views[0].shape) > 2 * settings.cell
        device, rays = self._device, self._workspace.rays
        self._engine, self._settings = ENGINES[self._backend](device), settings
        self._measured = [to_device(np.asarray(array, np.float32), device) for array in (targets, weights)]
        self._seeds = to_device(np.ones(rays, np.float32), device)
        self._jacobian = allocate(6 * rays, wp.float64, device)
        down, across = (ceil_div((size - 1) // settings.cell - 1, BLOCK) for size in views[0].shape)
        self._layout = (len(views), down, across, SUMS)
        self._sums = allocate(len(views) * down * across * SUMS, wp.float64, device)

    def __call__(self, poses: Floats) -> Floats:
        """Return the sums of each block of patches, (V, blocks down, blocks across, SUMS)."""
        projection_pose_sensitivities(
            self._mu,
            self._pack(poses),
            self._seeds,
            out_jacobian=self._jacobian,
            out_L=self._depths,
            workspace=self._workspace,
            validate=False,
        )
        self._engine.sum_patches([self._images, self._jacobian, *self._measured], self._settings, self._sums)
        return _require_finite(self._sums.numpy().reshape(self._layout).copy())
