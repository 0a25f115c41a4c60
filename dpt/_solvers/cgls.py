"""Conjugate gradients for least squares."""

import math

import numpy as np
import warp as wp

from dpt._scan import map_images
from dpt._solvers.solver import Solver, System
from dpt.kernels import solvers as kernels

# Once the gradient has fallen this far it is rounding error, and further steps along it would diverge.
_CONVERGED = 1e-14
# Conjugate gradients magnify a change in the last bit a thousandfold within a few dozen iterations. So the
# views are cut into fixed blocks whose back projections are added in FP64, which gives the same bits however
# the blocks are dealt out. A GPU's atomic sums would undo that.
_FIXED_BLOCKS = 4


class Cgls(Solver):
    """Minimises |R (A x - depths)|^2, where R holds the roots of the weights. The volume may become negative.

    With bounds, voxels that press against one are held, and each step is clipped. The residual is then
    projected afresh, and the directions start again whenever a step has made it worse.
    """

    default_bounds = (-math.inf, math.inf)
    _NUMBERS = ("slope", "last_slope", "descent", "curvature", "misfit", "last_misfit")
    # The squared gradient, at the last step and at the first.
    _CARRIED = "slopes"

    def __init__(self, system: System) -> None:
        group, priors = system.group, system.priors
        self._sums_in_fp64 = group.device.is_cpu and _FIXED_BLOCKS % group.size == 0
        blocks = _FIXED_BLOCKS if self._sums_in_fp64 else group.size
        optional = ["roots"] * (system.weights is not None) + ["measured"] * bool(priors.bounds)
        super().__init__(
            system,
            (range(first, len(system.depths), blocks) for first in range(group.rank, blocks, group.size)),
            volumes=["volume", "direction", "gradient"] + ["support"] * bool(priors.support),
            rays=["residual", "projected", *optional],
            saved=["volume", "direction", "residual"],
        )
        self.layout["gradient_fp64"] = system.grid.voxels * self._sums_in_fp64, np.float64

    def _set_up(self) -> None:
        system, priors, buffers = self._system, self._system.priors, self._buffers
        for block in self._blocks:
            block.load("residual", system.depths)
            if system.weights is not None:
                block.load("roots", map_images(np.sqrt, system.weights))
        self._scale("residual", "roots")
        if priors.support:
            self._fill_support("support")
        if priors.bounds and buffers["measured"].size:
            buffers["measured"].assign(buffers["residual"])
        self._sum_over_rays("residual", "misfit")
        self._first_misfit = float(self._numbers["misfit"].numpy()[0])
        self._load_initial()
        if priors.initial or priors.bounds:
            self._find_residual("residual")

    def _scale(self, name: str, factors: str, out: str | None = None) -> str:
        """Multiply a buffer by one that the solver may lack, by default in place. Returns where it is now."""
        if factors not in self._buffers:
            return name
        self._vectors.map(kernels.multiply, *(self._buffers[each] for each in (name, factors, out or name)))
        return out or name

    def _project(self, name: str) -> None:
        for block in self._blocks:
            block.apply(name, out="projected")
        self._scale("projected", "roots")

    def _find_residual(self, measured: str) -> None:
        self._project("volume")
        buffers = self._buffers
        self._vectors.map(
            kernels.combine, 1.0, buffers[measured], -1.0, buffers["projected"], buffers["residual"]
        )

    def _sum_over_rays(self, name: str, number: str) -> None:
        """Store the sum of a buffer's squares, over all processes, as one of the numbers."""
        for block in self._blocks:
            self._vectors.add_to_sum(kernels.square, block[name], None)
        self._vectors.store_sum(self._numbers[number])
        self._group.all_reduce(self._numbers[number])

    def _back_project_residual(self) -> None:
        gradient, total = self._buffers["gradient"], self._buffers["gradient_fp64"]
        rays = self._scale("residual", "roots", "projected")
        for index, block in enumerate(self._blocks):
            block.transpose(rays, out="gradient")
            if self._sums_in_fp64:
                self._vectors.map(kernels.add_in_fp64, index == 0, total, gradient)
        self._group.all_reduce(total if self._sums_in_fp64 else gradient)
        if self._sums_in_fp64 and self._group.size > 1:
            gradient.numpy()[:] = total.numpy()
        self._scale("gradient", "support")

    def _hold(self, move: wp.array) -> None:
        volume, direction = self._buffers["volume"], self._buffers["direction"]
        self._vectors.map(kernels.hold_at_bounds, volume, wp.vec2(*self._bounds), move, direction)
        # The bounds may exclude the zeros outside the support.
        self._scale("volume", "support")

    def _step(self) -> None:
        """Take one step. Its lengths stay on the device, so nothing here waits for it."""
        vectors, numbers, bounds = self._vectors, self._numbers, self._system.priors.bounds
        volume, direction, gradient, residual, projected = (
            self._buffers[name] for name in ("volume", "direction", "gradient", "residual", "projected")
        )
        self._back_project_residual()
        if bounds:
            self._hold(gradient)
        vectors.store(kernels.square, gradient, out=numbers["slope"])
        numbers["last_slope"].fill_(float(self._carried[0]))
        vectors.share(
            kernels.advance, gradient, 1.0, numbers["slope"], numbers["last_slope"], direction, direction
        )
        if bounds:
            self._hold(direction)
            vectors.store(kernels.dot, gradient, direction, out=numbers["descent"])
            self._sum_over_rays("residual", "last_misfit")
        self._project("direction")
        self._sum_over_rays("projected", "curvature")
        length = numbers["descent" if bounds else "slope"], numbers["curvature"]
        vectors.share(kernels.advance, volume, 1.0, *length, direction, volume)
        if bounds:
            self._hold(direction)
            self._find_residual("measured")
        else:
            vectors.share(kernels.advance, residual, -1.0, *length, projected, residual)

    def iterate(self, done: int) -> float:
        if self.count_remaining(done) is None:
            self._step()
        self._sum_over_rays("residual", "misfit")
        slope, *_, misfit, last_misfit = self._buffers["numbers"].numpy().tolist()
        self._carried[:] = slope or self._carried[0], self._carried[1] or slope
        if self._system.priors.bounds and misfit > last_misfit:
            self._buffers["direction"].zero_()
        return math.sqrt(misfit / (self._first_misfit or 1)) if math.isfinite(slope) else math.nan

    def count_remaining(self, done: int) -> int | None:
        return 0 if 0 < self._carried[0] <= _CONVERGED * self._carried[1] else None
