"""Conjugate gradients for least squares."""

import math

import numpy as np
import warp as wp
from numpy.typing import NDArray

from dpt._scan import map_images
from dpt._solvers.solver import Layout, Solver, System

# Once the gradient has fallen this far it is rounding error, and further steps along it would diverge.
_CONVERGED = 1e-14
# Conjugate gradients magnify a change in the last bit a thousandfold within a few dozen iterations. So the
# views are cut into fixed blocks whose back projections are added in FP64, which gives the same bits however
# the blocks are dealt out. A GPU's atomic sums would undo that.
_FIXED_BLOCKS = 4
_NUMBERS = ("slope", "last_slope", "descent", "curvature", "misfit", "last_misfit")


class Cgls(Solver):
    """Minimises |R (A x - depths)|^2, where R holds the roots of the weights. The volume may become negative.

    With bounds, voxels that press against one are held, and each step is clipped. The residual is then
    projected afresh, and the directions start again whenever a step has made it worse.
    """

    default_bounds = (-math.inf, math.inf)
    saved_rays = "residual"

    def __init__(self, system: System) -> None:
        group, views = system.group, len(system.depths)
        self._sums_in_fp64 = group.device.is_cpu and _FIXED_BLOCKS % group.size == 0
        blocks = _FIXED_BLOCKS if self._sums_in_fp64 else group.size
        super().__init__(
            system, (range(first, views, blocks) for first in range(group.rank, blocks, group.size))
        )

    def declare_buffers(self) -> Layout:
        system = self._system
        volumes = ["volume", "direction", "gradient"] + ["support"] * bool(system.priors.support)
        rays = ["residual", "projected"] + ["roots"] * (system.weights is not None)
        return {
            **dict.fromkeys(volumes, self._all_voxels),
            **dict.fromkeys(rays + ["measured"] * bool(system.priors.bounds), self._all_rays),
            "gradient_fp64": (system.grid.voxels if self._sums_in_fp64 else 0, np.float64),
            "numbers": (len(_NUMBERS), np.float64),
        }

    def _set_up(self) -> None:
        system, priors, buffers = self._system, self._system.priors, self._buffers
        self._numbers = {name: buffers["numbers"][index : index + 1] for index, name in enumerate(_NUMBERS)}
        for block in self._blocks:
            block.load(system.depths, out=buffers["residual"])
            if system.weights is not None:
                block.load(map_images(np.sqrt, system.weights), out=buffers["roots"])
        self._weight(buffers["residual"], out=buffers["residual"])
        if priors.support:
            buffers["support"].assign(priors.support().ravel().astype(np.float32))
        if priors.bounds and buffers["measured"].size:
            buffers["measured"].assign(buffers["residual"])
        self._sum_over_rays("residual", "misfit")
        self._first_misfit = float(self._numbers["misfit"].numpy()[0])
        self._load_initial()
        if priors.initial or priors.bounds:
            self._project("volume")
            self._vectors.combine(
                1.0, buffers["residual"], -1.0, buffers["projected"], out=buffers["residual"]
            )
        # The squared gradient, at the last step and at the first.
        self._slope = self._first_slope = 0.0

    def _weight(self, rays: wp.array, *, out: wp.array) -> wp.array:
        """Return the rays times the roots of their weights, which are written to `out` if there are any."""
        if "roots" not in self._buffers:
            return rays
        self._vectors.multiply(rays, self._buffers["roots"], out=out)
        return out

    def _project(self, name: str) -> None:
        projected = self._buffers["projected"]
        for block in self._blocks:
            block.apply(self._buffers[name], out=block.own_part(projected))
        self._weight(projected, out=projected)

    def _sum_over_rays(self, name: str, number: str) -> None:
        """Store the sum of a buffer's squares, over all processes, as one of the numbers."""
        for block in self._blocks:
            part = block.own_part(self._buffers[name])
            self._vectors.add_dot(part, part)
        self._vectors.store_sum(self._numbers[number])
        self._group.all_reduce(self._numbers[number])

    def _back_project_residual(self) -> None:
        gradient, total = self._buffers["gradient"], self._buffers["gradient_fp64"]
        rays = self._weight(self._buffers["residual"], out=self._buffers["projected"])
        for index, block in enumerate(self._blocks):
            block.transpose(block.own_part(rays), out=gradient)
            if self._sums_in_fp64:
                self._vectors.add_in_fp64(gradient, total, starts=index == 0)
        if not self._sums_in_fp64:
            self._group.all_reduce(gradient)
        elif self._group.size > 1:
            self._group.all_reduce(total)
            gradient.zero_()
            self._vectors.add_in_fp64(gradient, total, starts=False)
        if "support" in self._buffers:
            self._vectors.multiply(gradient, self._buffers["support"], out=gradient)

    def _step(self) -> None:
        """Take one step. Its lengths stay on the device, so nothing here waits for it."""
        vectors, numbers, bounds = self._vectors, self._numbers, self._system.priors.bounds
        volume, direction, gradient, residual, projected = (
            self._buffers[name] for name in ("volume", "direction", "gradient", "residual", "projected")
        )
        self._back_project_residual()
        if bounds:
            self._hold(gradient, direction)
        vectors.store_dot(gradient, gradient, out=numbers["slope"])
        numbers["last_slope"].fill_(self._slope)
        vectors.advance(gradient, 1.0, (numbers["slope"], numbers["last_slope"]), direction, out=direction)
        if bounds:
            self._hold(direction, direction)
            vectors.store_dot(gradient, direction, out=numbers["descent"])
            self._sum_over_rays("residual", "last_misfit")
        self._project("direction")
        self._sum_over_rays("projected", "curvature")
        length = (numbers["descent" if bounds else "slope"], numbers["curvature"])
        vectors.advance(volume, 1.0, length, direction, out=volume)
        if bounds:
            self._hold(direction, direction)
            self._project("volume")
            vectors.combine(1.0, self._buffers["measured"], -1.0, projected, out=residual)
        else:
            vectors.advance(residual, -1.0, length, projected, out=residual)

    def _hold(self, move: wp.array, companion: wp.array) -> None:
        volume = self._buffers["volume"]
        self._vectors.hold_at_bounds(volume, self._bounds, move, companion)
        # The bounds may exclude the zeros outside the support.
        if "support" in self._buffers:
            self._vectors.multiply(volume, self._buffers["support"], out=volume)

    def iterate(self, done: int) -> float:
        is_moving = not done or self._slope > _CONVERGED * self._first_slope
        if is_moving:
            self._step()
        self._sum_over_rays("residual", "misfit")
        numbers = dict(zip(_NUMBERS, self._buffers["numbers"].numpy().tolist(), strict=True))
        if is_moving:
            self._slope, self._first_slope = numbers["slope"], self._first_slope or numbers["slope"]
            if self._system.priors.bounds and numbers["misfit"] > numbers["last_misfit"]:
                self._buffers["direction"].zero_()
        return (
            math.sqrt(numbers["misfit"] / (self._first_misfit or 1))
            if math.isfinite(self._slope)
            else math.nan
        )

    def count_remaining(self, done: int) -> int | None:
        return 0 if 0 < self._slope <= _CONVERGED * self._first_slope else None

    def state_layout(self) -> Layout:
        volumes = dict.fromkeys(("volume", "direction"), self._all_voxels)
        return {**volumes, "slopes": (2, np.float64), "residual": (self._system.depths.size, np.float32)}

    def _export(self, name: str) -> NDArray:
        if name == "slopes":
            return np.array([self._slope, self._first_slope])
        return super()._export(name)

    def restore_state(self, name: str, values: NDArray) -> None:
        if name == "slopes":
            self._slope, self._first_slope = values.tolist()
        else:
            super().restore_state(name, values)
