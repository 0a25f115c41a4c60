"""The composed operators: a batch of poses goes in, and only a few numbers a pose leave the device."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import warp as wp
from numpy.typing import NDArray

from dpt._arguments import Floats
from dpt._reference import registration as reference
from dpt._runtime.buffers import to_device
from dpt._runtime.workspace import Workspace
from dpt.backends import Backend, Formula
from dpt.backends._table import choose
from dpt.geometry import View
from dpt.kernels import patches, shifts
from dpt.kernels.stripes import stripe_total_kernel
from dpt.projection import ProjectionSpec, prepare_projection
from dpt.volumes import GridSpec

SCORE, CORRELATION, SUPPORT, GRADIENT, CURVATURE = 0, 1, 2, slice(3, 9), slice(9, 45)


@dataclass(frozen=True)
class Field:
    """Attenuation on a device, and the back end that is to project it (None for the fastest)."""

    grid: GridSpec
    mu: wp.array
    backend: Backend | str | None = None


@dataclass(frozen=True)
class Patches:
    """The settings of the similarity, as `dpt._reference.registration.patch_sums` takes them."""

    floors: tuple[float, float]
    cell: int
    sharpness: float


class Projection(Workspace):
    """Projects a field into views of one shape, with a pose for each."""

    _FAULTS = ("a similarity is not finite", "a pose derivative is not finite")
    _FORMULA = Formula.PROJECTION

    def __init__(self, field: Field, views: Sequence[View]) -> None:
        device = wp.get_device(field.mu.device)
        choice = choose(
            [self._FORMULA], "float32", on_cuda=device.is_cuda, numerics="fast", forced=field.backend
        )
        super().__init__(device, None, choice)
        derivatives = self._FORMULA is Formula.PROJECTION_NORMAL_EQUATIONS
        spec = ProjectionSpec(1, active_pose=derivatives, integration="joseph", numerics="fast")
        self._projector = prepare_projection(field.grid, views, spec, device=device, backend=choice.backend)
        self._mu, self._shape = field.mu, (len(views), *views[0].shape)
        self._depths = self._scratch(self._projector.rays, wp.float32)

    def _packed(self, poses: Floats) -> wp.array:
        return to_device(np.hstack([poses[:, :3, :3].reshape(-1, 9), poses[:, :3, 3]]), self.device)

    def _project(self, poses: Floats) -> None:
        self._projector._engine.project(self._mu, self._packed(poses), self._depths, self._collected)

    def depths(self, poses: Floats) -> NDArray[np.float32]:
        """Return (V, rows, columns) for poses (V, 4, 4)."""
        self._project(poses)
        self.check_status()
        return self._depths.numpy().reshape(self._shape).copy()


class ShiftScores(Projection):
    """Projection, then the agreement of each image's edges with measured ones at every shift."""

    _FORMULA = Formula.PROJECTION_SHIFT_SCORES

    def __call__(self, poses: Floats, field: NDArray[np.float32], floor: float) -> NDArray[np.float32]:
        """Return (V, shifts down, shifts across). `field` is (2, rows - 1, columns - 1) plus the shifts."""
        if self.backend is Backend.REFERENCE:
            images = self.depths(poses).astype(np.float64)
            return np.array(
                [reference.shift_scores(one, field.astype(np.float64), floor) for one in images], np.float32
            )
        self._project(poses)
        size = np.subtract(field.shape[1:], self._shape[1:]) + 2
        spare = -size % (shifts.ROW_MULTIPLE, shifts.COLUMN_MULTIPLE)
        padded = wp.array(
            np.pad(field, [(0, 0), (0, spare[0]), (0, spare[1])]), dtype=wp.float32, device=self.device
        )
        scores = wp.empty((len(poses), *(size + spare).tolist()), dtype=wp.float32, device=self.device)
        arguments = (self._depths.reshape(self._shape), padded, floor, scores)
        if self.backend is Backend.SIMD:
            self._run.workers(shifts.simd_shift_scores, len(poses), *arguments)
        else:
            shapes = (wp.vec2i(*self._shape[1:]), wp.vec2i(*scores.shape[1:]))
            self._run.each(shifts.shift_scores, scores.size, *shapes, *arguments, grain=256)
        self.check_status()
        return scores.numpy()[:, : size[0], : size[1]]


class NormalEquations(Projection):
    """Projection with pose derivatives, then the normal equations of patch correlation."""

    _FORMULA = Formula.PROJECTION_NORMAL_EQUATIONS

    def __init__(
        self, field: Field, views: Sequence[View], targets: NDArray, weights: NDArray, settings: Patches
    ) -> None:
        """`targets` and `weights` are (V, rows, columns), with more than `2 * cell` pixels a side."""
        super().__init__(field, views)
        assert 0 < settings.cell <= patches.MOST_CELL and min(views[0].shape) > 2 * settings.cell
        self._settings, rays = settings, self._projector.rays
        self._targets, self._weights = (
            to_device(np.asarray(a, np.float32), self.device) for a in (targets, weights)
        )
        self._seeds = wp.ones(rays, dtype=wp.float32, device=self.device)
        self._jacobian = self._scratch(6 * rays, wp.float64)
        down, across = (-(-((size - 1) // settings.cell - 1) // patches.BLOCK) for size in views[0].shape)
        self._layout, self._blocks = (len(views), down, across, patches.SUMS), len(views) * down * across
        self._sums = self._scratch(self._blocks * patches.SUMS, wp.float64)
        if self.backend in (Backend.CUDA, Backend.PORTABLE):
            self._terms = self._scratch((self._blocks, patches.SUMS, patches.BLOCK**2), wp.float64)

    def __call__(self, poses: Floats) -> Floats:
        """Return the sums of each block of patches, (V, blocks down, blocks across, 45)."""
        status, settings = self._collected, self._settings
        engine = self._projector._engine
        engine.sensitivities(self._mu, self._packed(poses), self._seeds, self._jacobian, self._depths, status)
        images = (self._depths, self._jacobian, self._targets, self._weights)
        numbers = (wp.vec2i(*self._shape[1:]), wp.vec2(*settings.floors), settings.cell, settings.sharpness)
        if self.backend is Backend.REFERENCE:
            stacks = (image.numpy().astype(np.float64).reshape(*self._shape, -1) for image in images)
            self._sums.numpy()[:] = np.ravel(
                [
                    reference.patch_sums(
                        depths,
                        jacobian,
                        target,
                        weights[..., 0],
                        settings.floors,
                        settings.cell,
                        settings.sharpness,
                    )
                    for depths, jacobian, target, weights in zip(*stacks, strict=True)
                ]
            )
        elif self.backend is Backend.SIMD:
            self._run.workers(patches.simd_patch_sums, self._blocks, *images, *numbers, self._sums, status)
        else:
            slots, total = patches.BLOCK**2, stripe_total_kernel(wp.float64)
            self._run.each(
                patches.patch_terms, self._blocks * slots, *images, *numbers, self._terms, grain=256
            )
            self._run.each(total, self._sums.size, self._terms.flatten(), slots, False, self._sums, status)
        self.check_status()
        return self._sums.numpy().reshape(self._layout).copy()
