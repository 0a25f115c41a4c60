"""The proximal operator of total variation, which keeps its dual variable from call to call."""

import numpy as np
import warp as wp

from dpt._arguments import ceil_div
from dpt._reference import total_variation as reference
from dpt._runtime.workspace import Workspace
from dpt.backends import Backend, Formula, Precision
from dpt.backends._table import choose
from dpt.kernels.total_variation import Fields, dual_kernel, primal_kernel, simd_half_step_kernel
from dpt.volumes import GridSpec

# The fewest voxels that are worth waking a thread for.
_THREAD_VOXELS = 1 << 18


def voxel_size_mm(grid: GridSpec) -> float:
    """Return the finest spacing among the axes that have more than one voxel."""
    spacings = np.array(grid.spacing_mm)
    return float(spacings[np.array(grid.shape[::-1]) > 1].min(initial=spacings.max()))


class TotalVariation(Workspace):
    """Takes the steps that `dpt._reference.total_variation` specifies, on flat FP32 volumes.

    Attributes:
        dual: Three volumes. Successive targets are close, so a step or two from the last dual is enough.
    """

    def __init__(self, grid: GridSpec, device: wp.Device, backend: Backend | str | None = None) -> None:
        choice = choose(
            [Formula.TV_STEP], Precision.FLOAT32, on_cuda=device.is_cuda, numerics="fast", forced=backend
        )
        super().__init__(device, None, choice)
        self._grid = grid
        sizes = np.array(grid.shape[::-1])
        self._scales = np.where(sizes > 1, voxel_size_mm(grid) / np.array(grid.spacing_mm), 0.0)
        # Gershgorin's bound on the dual's curvature gives 1/2. Steps converge up to twice that.
        self._rate = 0.9 / max(float(self._scales.sum()), 1.0)
        self.dual = [self._scratch(grid.voxels, wp.float32) for _ in range(3)]
        self._fields = fields = Fields()
        fields.dual_x, fields.dual_y, fields.dual_z = self.dual
        fields.sizes, fields.scales = wp.vec3i(*sizes.tolist()), wp.vec3(*self._scales.tolist())
        fields.rate = self._rate

    def descend(
        self, volume: wp.array, steps: wp.array, gradient: wp.array, weight: float, rounds: int
    ) -> None:
        """Move `volume` towards the proximal point of `volume - steps * gradient`, by `rounds` dual steps.

        `gradient` is overwritten.
        """
        if self.backend is Backend.REFERENCE:
            self._descend_in_numpy(volume, steps, gradient, weight, rounds)
            return
        voxels, fields = self._grid.voxels, self._fields
        fields.volume, fields.steps, fields.target, fields.weight = volume, steps, gradient, weight
        for half in range(2 * rounds + 1):
            is_dual, fields.descends = half % 2 == 1, half == 0
            if self.backend is Backend.SIMD:
                self._run.workers(simd_half_step_kernel(), ceil_div(voxels, _THREAD_VOXELS), fields, is_dual)
            else:
                self._run.each(dual_kernel() if is_dual else primal_kernel(), voxels, fields)

    def _descend_in_numpy(
        self, volume: wp.array, steps: wp.array, gradient: wp.array, weight: float, rounds: int
    ) -> None:
        given = [array.numpy().reshape(self._grid.shape) for array in (volume, steps, gradient, *self.dual)]
        (start, sizes, slope), dual = np.split(np.array(given, np.float64), 2)
        target = start - sizes * slope
        for _ in range(rounds):
            values = reference.primal(target, sizes, dual, self._scales)
            dual = reference.ascend(values, sizes, dual, self._scales, self._rate, weight)
        results = (reference.primal(target, sizes, dual, self._scales), *dual)
        for array, result in zip((volume, *self.dual), results, strict=True):
            array.numpy()[:] = result.ravel()
