"""Ordered-subset descent, the loop that SART and the methods with total variation share."""

import math
from abc import abstractmethod
from typing import ClassVar

import numpy as np
import warp as wp
from numpy.typing import NDArray

from dpt._arguments import ceil_div
from dpt._solvers.solver import Block, Layout, Solver, System
from dpt._solvers.total_variation import TotalVariation, voxel_size_mm

# Dual steps of TV in a pass, at least. They are spread over the subsets.
_TV_ROUNDS = 6
# Voxels that few rays cross would otherwise take steps without bound.
_LEAST_CURVATURE = 0.02
_MOST_MOMENTUM = 0.95
_DUALS = ["dual_x", "dual_y", "dual_z"]


class OrderedSubsets(Solver):
    """Takes a step within the bounds on each subset of the views in turn.

    A voxel's step is one over its entry of A' W A 1, the largest among the subsets, where W holds the rays'
    curvatures. That diagonal bounds the Hessian, so no step overshoots. A step of 0 marks a voxel outside the
    support. A subclass gives the data term.
    """

    uses_momentum: ClassVar[bool] = True

    def __init__(self, system: System) -> None:
        views, subsets, group = range(len(system.depths)), system.subsets, system.group
        # In bit-reversed order, successive subsets are far apart in angle.
        order = sorted(range(subsets), key=lambda subset: f"{subset:032b}"[::-1])
        super().__init__(system, (views[subset::subsets][group.rank :: group.size] for subset in order))
        self._subset_rays = (max(map(len, self._shares)) * self._pixels, np.float32)
        self.set_up_bytes = 3 * 4 * self._subset_rays[0]

    @abstractmethod
    def _load_subset(self, block: Block, lengths: NDArray) -> NDArray:
        """Load a subset's data, given its rays' lengths. Returns each ray's curvature near the solution."""

    @abstractmethod
    def _differentiate(self, block: Block, depths: wp.array, done: int) -> wp.array:
        """Return the data term's gradient in `depths`, which may be overwritten. Sum twice its value."""

    def declare_buffers(self) -> Layout:
        volumes = dict.fromkeys((*self.state_layout(), "gradient", "steps"), self._all_voxels)
        return {**volumes, "measured": self._all_rays, "depths": self._subset_rays}

    def state_layout(self) -> Layout:
        names = ["volume"] + ["ahead"] * self.uses_momentum + _DUALS * bool(self._system.smoothing)
        return dict.fromkeys(names, self._all_voxels)

    def _load_weights(self, block: Block) -> NDArray:
        """Load a subset's weights, if there are any. Returns values that broadcast against its rays."""
        if self._system.weights is None:
            return np.ones(1, np.float32)
        block.load(self._system.weights, out=self._buffers["weights"])
        return block.own_part(self._buffers["weights"]).numpy()

    def _set_up(self) -> None:
        system = self._system
        exposure, voxels = self._choose_steps()
        for block in self._blocks:
            self._buffers["depths"].zero_()
            self._differentiate(block, block.leading_part(self._buffers["depths"]), 0)
        self._first_misfit = self._group.total(self._vectors.read_sum())
        self._load_initial()
        if self.uses_momentum:
            self._buffers["ahead"].assign(self._buffers["volume"])
        # The default weight of TV is the standard deviation that noise gives a voxel's gradient.
        # A ray's squared weights in the voxels add up to about half its length times a voxel's size.
        variance = exposure * voxel_size_mm(system.grid) / 2 / voxels
        self._tv_weight = system.smoothing * math.sqrt(variance) / len(self._blocks)
        if self._tv_weight:
            duals = [self._buffers[name] for name in _DUALS]
            self._tv = TotalVariation(system.grid, duals, system.backend, self._bounds)

    def _choose_steps(self) -> tuple[float, int]:
        """Load the subsets and fill the steps. Returns the sum of W A 1, and the voxels in the support."""
        ones, gradient, steps = (self._buffers[name] for name in ("volume", "gradient", "steps"))
        bound, exposure = steps.numpy(), 0.0
        ones.fill_(1.0)
        support = self._system.priors.support
        outside = ~support().ravel() if support else np.zeros(0, int)
        if outside.size:
            ones.assign((~outside).astype(np.float32))
        for block in self._blocks:
            rays = block.leading_part(self._buffers["depths"])
            block.apply(ones, out=rays)
            weighted = rays.numpy()
            weighted *= self._load_subset(block, weighted)
            exposure += float(weighted.sum(dtype=np.float64))
            block.transpose(self._vectors.to_device(weighted), out=gradient)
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
    def iterate(self, done: int) -> float:
        buffers = self._buffers
        volume, gradient, steps = buffers["volume"], buffers["gradient"], buffers["steps"]
        point = buffers["ahead"] if self.uses_momentum else volume
        for block in self._blocks:
            depths = block.leading_part(buffers["depths"])
            block.apply(point, out=depths)
            block.transpose(self._differentiate(block, depths, done), out=gradient)
            self._group.all_reduce(gradient)
            if self._tv_weight:
                rounds = ceil_div(_TV_ROUNDS, len(self._blocks))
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
