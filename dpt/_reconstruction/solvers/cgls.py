"""Conjugate gradients for least squares."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from dpt._reconstruction.method import Options, Problem
from dpt._reconstruction.solvers.solver import Layout, Solver
from dpt._reconstruction.solvers.system import prepare_systems

# Once the gradient has fallen this far it is rounding error, and further steps along it would diverge.
_CONVERGED = 1e-14
# Conjugate gradients magnify a change in the last bit a thousandfold within a few dozen iterations. So the
# views are cut into fixed blocks whose back projections are added in FP64, which gives the same bits however
# the blocks are dealt out. A GPU's atomic sums would undo that.
_FIXED_BLOCKS = 4


class Cgls(Solver):
    """Minimises |A x - depths|^2. The volume may become negative."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        group, views = problem.group, problem.views
        self._sums_in_fp64 = group.device.is_cpu and _FIXED_BLOCKS % group.size == 0
        blocks = _FIXED_BLOCKS if self._sums_in_fp64 else group.size
        self._shares = [range(first, len(views), blocks) for first in range(group.rank, blocks, group.size)]
        self._shape = (len(views), *views[0].shape)

    @classmethod
    def default_options(cls, views: int) -> Options:
        return Options(iterations=20)

    def _declare_buffers(self) -> Layout:
        rays = sum(map(len, self._shares)) * self._problem.views[0].pixels
        return {
            **dict.fromkeys(("volume", "direction", "gradient"), self._volume_layout),
            **dict.fromkeys(("residual", "projected"), (rays, np.float32)),
            "gradient_fp64": (self._problem.grid.voxels if self._sums_in_fp64 else 0, np.float64),
        }

    def _saved_buffers(self) -> list[str]:
        return ["volume", "direction"]

    def _set_up(self) -> None:
        self._systems = prepare_systems(self._problem, self._shares)
        for system in self._systems:
            system.load(self._problem.measured.depths, out=self._buffers["residual"])
        self._first_misfit = self._sum_squares("residual")
        if self._problem.start is not None:
            volume, residual, projected = (
                self._buffers[name] for name in ("volume", "residual", "projected")
            )
            volume.assign(self._problem.start())
            for system in self._systems:
                system.project(volume, out=system.own_part(projected))
            self._vectors.combine(1.0, residual, -1.0, projected, out=residual)
        # The squared gradient, at the last step and at the first.
        self._slope = self._first_slope = 0.0

    def _sum_squares(self, name: str) -> float:
        parts = [system.own_part(self._buffers[name]) for system in self._systems]
        return self._group.total(sum(self._vectors.dot(part, part) for part in parts))

    def _back_project_residual(self) -> None:
        gradient, total = self._buffers["gradient"], self._buffers["gradient_fp64"]
        for index, system in enumerate(self._systems):
            system.transpose(
                system.own_part(self._buffers["residual"]), self._buffers["volume"], out=gradient
            )
            if self._sums_in_fp64:
                self._vectors.add_in_fp64(gradient, total, starts=index == 0)
        if not self._sums_in_fp64:
            self._group.all_reduce(gradient)
        elif self._group.size > 1:
            self._group.all_reduce(total)
            gradient.zero_()
            self._vectors.add_in_fp64(gradient, total, starts=False)

    def _iterate(self, done: int) -> float:
        vectors = self._vectors
        volume, direction, gradient, residual, projected = (
            self._buffers[name] for name in ("volume", "direction", "gradient", "residual", "projected")
        )
        self._back_project_residual()
        slope = vectors.dot(gradient, gradient)
        if not math.isfinite(slope):
            return slope
        if slope > _CONVERGED * self._first_slope:
            vectors.combine(1.0, gradient, slope / self._slope if done else 0.0, direction, out=direction)
            for system in self._systems:
                system.project(direction, out=system.own_part(projected))
            length = slope / (self._sum_squares("projected") or math.inf)
            vectors.combine(1.0, volume, length, direction, out=volume)
            vectors.combine(1.0, residual, -length, projected, out=residual)
            self._slope, self._first_slope = slope, self._first_slope or slope
        return math.sqrt(self._sum_squares("residual") / (self._first_misfit or 1))

    def state_layout(self) -> Layout:
        rays = math.prod(self._shape)
        return {**super().state_layout(), "slopes": (2, np.float64), "residual": (rays, np.float32)}

    def export_state(self) -> Iterator[tuple[str, NDArray]]:
        yield from super().export_state()
        yield "slopes", np.array([self._slope, self._first_slope])
        whole = np.zeros(self._shape, np.float32)
        for system in self._systems:
            residual = system.own_part(self._buffers["residual"])
            whole[system.views] = residual.numpy().reshape(-1, *self._shape[1:])
        yield "residual", self._group.sum_on_host(whole).ravel()

    def restore_state(self, name: str, values: NDArray) -> None:
        if name == "slopes":
            self._slope, self._first_slope = values.tolist()
        elif name == "residual":
            for system in self._systems:
                system.load(values.reshape(self._shape), out=self._buffers["residual"])
        else:
            super().restore_state(name, values)
