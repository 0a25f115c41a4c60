"""Ordered-subset descent, the loop that SART and the methods with total variation share."""

import math
from abc import abstractmethod
from typing import ClassVar

import numpy as np
import warp as wp
from numpy.typing import NDArray

from dpt._arguments import ceil_div
from dpt._reconstruction.method import Problem
from dpt._reconstruction.solvers.solver import Layout, Solver
from dpt._reconstruction.solvers.system import System, prepare_systems
from dpt._reconstruction.solvers.total_variation import TotalVariation, voxel_size_mm

# Dual steps of TV in a pass, at least. They are spread over the subsets.
_TV_ROUNDS = 6
# Voxels that few rays cross would otherwise take steps without bound.
_LEAST_CURVATURE = 0.02
_MOST_MOMENTUM = 0.95
_DUALS = ["dual_x", "dual_y", "dual_z"]


def default_subsets(views: int, most: int) -> int:
    """A subset needs enough views to stand for the scan, and to outweigh its pass over the volume."""
    return max(1, min(views // 5, most))


class OrderedSubsets(Solver):
    """Takes a step within the bounds on each subset of the views in turn.

    A voxel's step is one over its entry of A' W A 1, the largest among the subsets, where W holds the rays'
    curvatures. That diagonal bounds the Hessian, so no step overshoots. A step of 0 marks a voxel outside the
    support. A subclass gives the data term.
    """

    takes: ClassVar[tuple[str, ...]] = (*Solver.takes, "subsets", "regularisation")
    uses_momentum: ClassVar[bool] = True

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        views, subsets, group = range(len(problem.views)), problem.options.subsets, problem.group
        # In bit-reversed order, successive subsets are far apart in angle.
        order = sorted(range(subsets), key=lambda subset: f"{subset:032b}"[::-1])
        self._shares = [views[subset::subsets][group.rank :: group.size] for subset in order]
        self._all_rays = (sum(map(len, self._shares)) * problem.views[0].pixels, np.float32)
        self._subset_rays = (max(map(len, self._shares)) * problem.views[0].pixels, np.float32)
        self._bounds = problem.bounds or self.default_bounds
        self._regularised = problem.options.regularisation > 0

    @abstractmethod
    def _load_subset(self, system: System, lengths: NDArray) -> NDArray:
        """Load a subset's data, given its rays' lengths. Returns each ray's curvature near the solution."""

    @abstractmethod
    def _differentiate(self, system: System, depths: wp.array, done: int) -> wp.array:
        """Return the data term's gradient in `depths`, which may be overwritten. Sum twice its value."""

    def _declare_buffers(self) -> Layout:
        volumes = dict.fromkeys((*self._saved_buffers(), "gradient", "steps"), self._volume_layout)
        return {**volumes, "measured": self._all_rays, "depths": self._subset_rays}

    def _saved_buffers(self) -> list[str]:
        names = ["volume", "ahead"] if self.uses_momentum else ["volume"]
        return names + _DUALS if self._regularised else names

    def _count_set_up_bytes(self) -> int:
        return 3 * 4 * self._subset_rays[0]

    def _set_up(self) -> None:
        problem = self._problem
        self._systems = prepare_systems(problem, self._shares)
        exposure, voxels = self._choose_steps()
        for system in self._systems:
            self._buffers["depths"].zero_()
            self._differentiate(system, system.leading_part(self._buffers["depths"]), 0)
        self._first_misfit = self._group.total(self._vectors.read_sum())
        self._load_start()
        if self.uses_momentum:
            self._buffers["ahead"].assign(self._buffers["volume"])
        self._tv_weight = 0.0
        if self._regularised:
            # The default weight of TV is the standard deviation that noise gives a voxel's gradient.
            # A ray's squared weights in the voxels add up to about half its length times a voxel's size.
            variance = exposure * voxel_size_mm(problem.grid) / 2 / voxels
            noise = problem.measured.noise(weighted=self.needs_counts) * math.sqrt(variance)
            self._tv_weight = problem.options.regularisation * noise / len(self._systems)
            self._tv = TotalVariation(
                problem.grid, [self._buffers[name] for name in _DUALS], problem.backend, self._bounds
            )

    def _choose_steps(self) -> tuple[float, int]:
        """Load the subsets and fill the steps. Returns the sum of W A 1, and the voxels in the support."""
        ones, gradient, steps = (self._buffers[name] for name in ("volume", "gradient", "steps"))
        bound, exposure = steps.numpy(), 0.0
        ones.fill_(1.0)
        outside = ~self._problem.support().ravel() if self._problem.support else np.zeros(0, int)
        if outside.size:
            ones.assign((~outside).astype(np.float32))
        for system in self._systems:
            rays = system.leading_part(self._buffers["depths"])
            system.project(ones, out=rays)
            weighted = rays.numpy()
            weighted *= self._load_subset(system, weighted)
            exposure += float(weighted.sum(dtype=np.float64))
            system.transpose(self._vectors.to_device(weighted), ones, out=gradient)
            self._group.all_reduce(gradient)
            np.maximum(bound, gradient.numpy(), out=bound)
        ones.zero_()
        bound[outside] = 0
        least = _LEAST_CURVATURE * float(bound.sum(dtype=np.float64)) / max(int(np.count_nonzero(bound)), 1)
        np.reciprocal(np.maximum(bound, least or 1, out=bound), out=bound)
        bound[outside] = 0
        steps.assign(bound)
        return self._group.total(exposure), max(int(np.count_nonzero(bound)), 1)

    # region book:ordered-subsets
    def _iterate(self, done: int) -> float:
        buffers = self._buffers
        volume, gradient, steps = buffers["volume"], buffers["gradient"], buffers["steps"]
        point = buffers["ahead"] if self.uses_momentum else volume
        for system in self._systems:
            depths = system.leading_part(buffers["depths"])
            system.project(point, out=depths)
            system.transpose(self._differentiate(system, depths, done), point, out=gradient)
            self._group.all_reduce(gradient)
            if self._tv_weight:
                rounds = ceil_div(_TV_ROUNDS, len(self._systems))
                self._tv.descend(point, steps, gradient, self._tv_weight, rounds)
            else:
                self._vectors.descend(point, steps, gradient, self._bounds, out=point)
        if self.uses_momentum:
            # Nesterov's momentum, once per pass: at every subset it would amplify their differences.
            momentum = min(done / (done + 3), _MOST_MOMENTUM)
            self._vectors.combine(1 + momentum, point, -momentum, volume, out=volume)
            buffers["volume"], buffers["ahead"] = point, volume
        misfit = self._group.total(self._vectors.read_sum())
        return math.sqrt(max(misfit, 0) / (self._first_misfit or 1))

    # endregion book:ordered-subsets
