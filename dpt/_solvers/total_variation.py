"""The proximal operator of total variation, which keeps its dual variable from call to call."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import warp as wp

from dpt._arguments import ceil_div
from dpt._reference import total_variation as reference
from dpt._runtime.launcher import Launcher
from dpt._runtime.workspace import Workspace
from dpt.backends import Backend, Formula, Precision
from dpt.backends._names import by_backend
from dpt.backends._table import choose
from dpt.kernels.total_variation import Fields, simd_half_step_kernel, tv_dual, tv_primal
from dpt.volumes import GridSpec

# The fewest voxels that are worth waking a thread for.
_THREAD_VOXELS = 1 << 18


def voxel_size_mm(grid: GridSpec) -> float:
    """Return the finest spacing among the axes that have more than one voxel."""
    spacings = np.array(grid.spacing_mm)
    return float(spacings[np.array(grid.shape[::-1]) > 1].min(initial=spacings.max()))


def _step_with_threads(run: Launcher, fields: Any, is_dual: bool) -> None:
    run.each(tv_dual() if is_dual else tv_primal(), fields.volume.size, fields)


def _step_with_simd(run: Launcher, fields: Any, is_dual: bool) -> None:
    run.workers(simd_half_step_kernel(), ceil_div(fields.volume.size, _THREAD_VOXELS), fields, is_dual)


def _step_with_numpy(run: Launcher, fields: Any, is_dual: bool) -> None:
    arrays = (fields.volume, fields.steps, fields.target, fields.dual_x, fields.dual_y, fields.dual_z)
    volume, steps, target, *dual = (array.numpy().reshape(list(fields.sizes)[::-1]) for array in arrays)
    given = steps.astype(float), np.array(dual, float), np.array(fields.scales, np.float64)
    if is_dual:
        dual[0][:], dual[1][:], dual[2][:] = reference.ascend(volume, *given, fields.rate, fields.weight)
        return
    if fields.descends:
        target[:] = volume - steps * target
    volume[:] = reference.primal(target, *given, tuple(fields.bounds))


class TotalVariation(Workspace):
    """Takes the steps that `dpt._reference.total_variation` specifies, on flat FP32 volumes.

    Args:
        dual: Three volumes, zero at first. Successive targets are close, so a step or two from the last
            dual is enough.
    """

    def __init__(
        self,
        grid: GridSpec,
        dual: Sequence[wp.array],
        backend: Backend | str | None = None,
        bounds: tuple[float, float] = (0.0, np.inf),
    ) -> None:
        device = wp.get_device(dual[0].device)
        choice = choose(
            [Formula.TV_STEP], Precision.FLOAT32, on_cuda=device.is_cuda, numerics="fast", forced=backend
        )
        super().__init__(device, None, choice)
        sizes = np.array(grid.shape[::-1])
        scales = np.where(sizes > 1, voxel_size_mm(grid) / np.array(grid.spacing_mm), 0.0)
        self._fields = fields = Fields()
        fields.dual_x, fields.dual_y, fields.dual_z = dual
        fields.sizes, fields.scales = wp.vec3i(*sizes.tolist()), wp.vec3(*scales.tolist())
        fields.bounds = wp.vec2(*bounds)
        # Gershgorin's bound on the dual's curvature gives 1/2. Longer steps would swing with the data's.
        fields.rate = 0.5 / max(float(scales.sum()), 1.0)
        self._half_step = by_backend(_step_with_numpy, _step_with_threads, _step_with_simd)[self.backend]

    def descend(
        self, volume: wp.array, steps: wp.array, gradient: wp.array, weight: float, rounds: int
    ) -> None:
        """Move `volume` towards the proximal point of `volume - steps * gradient`, by `rounds` dual steps.

        `gradient` is overwritten.
        """
        fields = self._fields
        fields.volume, fields.steps, fields.target, fields.weight = volume, steps, gradient, weight
        for half in range(2 * rounds + 1):
            fields.descends = half == 0
            self._half_step(self._run, fields, half % 2 == 1)
