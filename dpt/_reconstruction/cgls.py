"""Conjugate gradients for least squares."""

import math
from collections.abc import Iterator

import numpy as np
import warp as wp
from numpy.typing import NDArray

from dpt._reconstruction.solver import Solver
from dpt._reconstruction.system import Setting, System

# Once the gradient has fallen this far it is rounding error, and further steps along it would diverge.
_CONVERGED = 1e-14


class Cgls(Solver):
    """Minimises |A x - depths|^2 from x = 0. The volume may become negative."""

    def __init__(self, setting: Setting, depths: NDArray) -> None:
        super().__init__(setting)
        self._shape = depths.shape
        self._system = System(setting, range(len(depths)))
        self._residual = self._vectors.holding(np.array(self._system.share_of(depths), np.float32))
        self._projected = self._vectors.zeros(self._system.rays)
        self._direction, self._gradient = self._new_volume(), self._new_volume()
        self._first_misfit = self._squared(self._residual)
        # The squared gradient, at the last step and at the first.
        self._slope = self._first_slope = 0.0

    def _squared(self, rays: wp.array) -> float:
        return self._team.total(self._vectors.dot(rays, rays))

    # region book:cgls
    def iterate(self, done: int) -> float:
        vectors, direction, residual = self._vectors, self._direction, self._residual
        self._system.transpose(residual, self.volume, out=self._gradient)
        slope = vectors.dot(self._gradient, self._gradient)
        if not math.isfinite(slope):
            return slope
        if slope > _CONVERGED * self._first_slope:
            kept = slope / self._slope if done else 0.0
            vectors.combine(1.0, self._gradient, kept, direction, out=direction)
            self._system.project(direction, out=self._projected)
            length = slope / self._squared(self._projected)
            vectors.combine(1.0, self.volume, length, direction, out=self.volume)
            vectors.combine(1.0, residual, -length, self._projected, out=residual)
            self._slope, self._first_slope = slope, self._first_slope or slope
        return math.sqrt(self._squared(residual) / (self._first_misfit or 1))

    # endregion book:cgls

    def _carried(self) -> dict[str, wp.array]:
        return {"volume": self.volume, "direction": self._direction}

    def layout(self) -> dict[str, tuple[int, type]]:
        return {
            **super().layout(),
            "slopes": (2, np.float64),
            "residual": (math.prod(self._shape), np.float32),
        }

    def export(self) -> Iterator[tuple[str, NDArray]]:
        yield from super().export()
        yield "slopes", np.array([self._slope, self._first_slope])
        if self._team.size == 1:
            yield "residual", self._residual.numpy()
            return
        whole = np.zeros(self._shape, np.float32)
        if self._system.rays:
            self._system.share_of(whole)[...] = self._residual.numpy().reshape(-1, *self._shape[1:])
        yield "residual", self._team.summed(whole).ravel()

    def restore(self, name: str, values: NDArray) -> None:
        if name == "slopes":
            self._slope, self._first_slope = values.tolist()
        elif name != "residual":
            super().restore(name, values)
        elif self._system.rays:
            self._residual.assign(self._system.share_of(values.reshape(self._shape)).ravel())
