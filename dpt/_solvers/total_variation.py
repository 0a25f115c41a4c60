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
from dpt.kernels.total_variation import Fields, dual_kernel, primal_kernel, simd_half_step_kernel
from dpt.volumes import GridSpec

# The fewest voxels that are worth waking a thread for.
_THREAD_VOXELS = 1 << 18


def voxel_size_mm(grid: GridSpec) -> float:
    """Return the finest spacing among the axes that have more than one voxel."""
    spacings = np.array(grid.spacing_mm)
    return float(spacings[np.array(grid.shape[::-1]) > 1].min(initial=spacings.max()))


def _descend_with_threads(run: Launcher, fields: Any, rounds: int) -> None:
    for half in range(2 * rounds + 1):
        fields.descends = half == 0
        run.each(dual_kernel() if half % 2 else primal_kernel(), fields.volume.size, fields)


def _descend_with_simd(run: Launcher, fields: Any, rounds: int) -> None:
    for half in range(2 * rounds + 1):
        fields.descends = half == 0
        run.workers(
            simd_half_step_kernel(), ceil_div(fields.volume.size, _THREAD_VOXELS), fields, half % 2 == 1
        )


def _descend_with_numpy(run: Launcher, fields: Any, rounds: int) -> None:
    arrays = (fields.volume, fields.steps, fields.target, fields.dual_x, fields.dual_y, fields.dual_z)
    given = np.array([array.numpy().reshape(list(fields.sizes)[::-1]) for array in arrays], np.float64)
    (start, steps, slope), dual = np.split(given, 2)
    target, scales = start - steps * slope, np.array(fields.scales, np.float64)
    for _ in range(rounds):
        values = reference.primal(target, steps, dual, scales, tuple(fields.bounds))
        dual = reference.ascend(values, steps, dual, scales, fields.rate, fields.weight)
    results = (reference.primal(target, steps, dual, scales, tuple(fields.bounds)), *dual)
    for array, result in zip((fields.volume, *arrays[3:]), results, strict=True):
        array.numpy()[:] = result.ravel()


_IMPLEMENTATIONS = by_backend(_descend_with_numpy, _descend_with_threads, _descend_with_simd)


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
        self._descend = _IMPLEMENTATIONS[self.backend]

    def descend(
        self, volume: wp.array, steps: wp.array, gradient: wp.array, weight: float, rounds: int
    ) -> None:
        """Move `volume` towards the proximal point of `volume - steps * gradient`, by `rounds` dual steps.

        `gradient` is overwritten.
        """
        fields = self._fields
        fields.volume, fields.steps, fields.target, fields.weight = volume, steps, gradient, weight
        self._descend(self._run, fields, rounds)
