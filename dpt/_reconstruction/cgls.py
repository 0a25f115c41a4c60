"""Conjugate gradients for least squares."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import warp as wp
from numpy.typing import NDArray

from dpt._reconstruction.solver import Solver
from dpt._reconstruction.system import Setting, System
from dpt._reconstruction.team import Team

# Once the gradient has fallen this far it is rounding error, and further steps along it would diverge.
_CONVERGED = 1e-14
_FIXED_BLOCKS = 4


def sums_widely(team: Team) -> bool:
    """Whether the views are cut into fixed blocks, whose back projections are added in FP64.

    Conjugate gradients magnify a change in the last bit a thousandfold within a few dozen iterations. Fixed
    blocks give the same bits however they are dealt out. A GPU's atomic sums would undo that.
    """
    return team.device.is_cpu and _FIXED_BLOCKS % team.size == 0


class _Block(NamedTuple):
    system: System
    residual: wp.array
    projected: wp.array


class Cgls(Solver):
    """Minimises |A x - depths|^2 from x = 0. The volume may become negative."""

    def __init__(self, setting: Setting, depths: NDArray) -> None:
        super().__init__(setting)
        team, self._shape = setting.team, depths.shape
        blocks = _FIXED_BLOCKS if sums_widely(team) else team.size
        self._blocks = []
        for first in range(team.rank, blocks, team.size):
            system = System(setting, range(first, len(depths), blocks))
            residual = self._vectors.holding(np.array(system.share_of(depths), np.float32))
            self._blocks.append(_Block(system, residual, self._vectors.zeros(system.rays)))
        self._direction, self._gradient = self._new_volume(), self._new_volume()
        self._wide = wp.zeros(self.volume.size, wp.float64, team.device) if sums_widely(team) else None
        self._first_misfit = self._squared(block.residual for block in self._blocks)
        # The squared gradient, at the last step and at the first.
        self._slope = self._first_slope = 0.0

    def _squared(self, parts: Iterable[wp.array]) -> float:
        return self._team.total(sum(self._vectors.dot(rays, rays) for rays in parts))

    def _back_project_residual(self) -> None:
        for index, block in enumerate(self._blocks):
            block.system.transpose(block.residual, self.volume, out=self._gradient)
            if self._wide is not None:
                self._vectors.add_widely(self._gradient, self._wide, starts=index == 0)
        if self._wide is None:
            self._team.add_up(self._gradient)
        elif self._team.size > 1:
            self._team.add_up(self._wide)
            self._gradient.zero_()
            self._vectors.add_widely(self._gradient, self._wide, starts=False)

    def iterate(self, done: int) -> float:
        vectors, direction = self._vectors, self._direction
        self._back_project_residual()
        slope = vectors.dot(self._gradient, self._gradient)
        if not math.isfinite(slope):
            return slope
        if slope > _CONVERGED * self._first_slope:
            vectors.combine(
                1.0, self._gradient, slope / self._slope if done else 0.0, direction, out=direction
            )
            for system, _, projected in self._blocks:
                system.project(direction, out=projected)
            length = slope / (self._squared(block.projected for block in self._blocks) or math.inf)
            vectors.combine(1.0, self.volume, length, direction, out=self.volume)
            for _, residual, projected in self._blocks:
                vectors.combine(1.0, residual, -length, projected, out=residual)
            self._slope, self._first_slope = slope, self._first_slope or slope
        return math.sqrt(self._squared(block.residual for block in self._blocks) / (self._first_misfit or 1))

    def _carried(self) -> dict[str, wp.array]:
        return {"volume": self.volume, "direction": self._direction}

    def layout(self) -> dict[str, tuple[int, type]]:
        rays = math.prod(self._shape)
        return {**super().layout(), "slopes": (2, np.float64), "residual": (rays, np.float32)}

    def export(self) -> Iterator[tuple[str, NDArray]]:
        yield from super().export()
        yield "slopes", np.array([self._slope, self._first_slope])
        whole = np.zeros(self._shape, np.float32)
        for system, residual, _ in self._blocks:
            system.share_of(whole)[...] = residual.numpy().reshape(-1, *self._shape[1:])
        yield "residual", self._team.summed(whole).ravel()

    def restore(self, name: str, values: NDArray) -> None:
        if name == "slopes":
            self._slope, self._first_slope = values.tolist()
        elif name == "residual":
            for system, residual, _ in self._blocks:
                if system.rays:
                    residual.assign(system.share_of(values.reshape(self._shape)).ravel())
        else:
            super().restore(name, values)
