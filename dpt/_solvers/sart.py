"""Ordered-subset SART."""

import math

import numpy as np

from dpt._solvers.solver import Layout, Solver, System
from dpt._solvers.total_variation import voxel_size_mm
from dpt.kernels.solvers import squares_kernel


class Sart(Solver):
    """Least squares, with each ray weighted by one over its length, by a step on each subset in turn.

    A voxel's step is one over its entry of A' W A 1, the largest among the subsets, where W holds the rays'
    weights. That diagonal bounds the Hessian, so no step overshoots.
    """

    def __init__(self, system: System) -> None:
        # In bit-reversed order, successive subsets are far apart in angle.
        order, shares = sorted(range(system.subsets), key=lambda n: f"{n:032b}"[::-1]), system.cut_subsets()
        super().__init__(system, (shares[subset] for subset in order))
        self.set_up_bytes = 3 * 4 * self._block_rays[0]

    def declare_buffers(self) -> Layout:
        return {
            **dict.fromkeys(("volume", "gradient", "steps"), self._all_voxels),
            **dict.fromkeys(("measured", "weights"), self._all_rays),
            "depths": self._block_rays,
        }

    def state_layout(self) -> Layout:
        return {"volume": self._all_voxels}

    def _set_up(self) -> None:
        system, buffers = self._system, self._buffers
        curvatures, inside = buffers["steps"].numpy(), self._fill_support()
        for block in self._blocks:
            block.load(system.depths, out=buffers["measured"])
            rays, weights = block.leading_part(buffers["depths"]), block.own_part(buffers["weights"])
            block.apply(inside, out=rays)
            lengths = rays.numpy()
            weighting = (lengths > 0) / np.maximum(lengths, voxel_size_mm(system.grid))
            if system.weights is not None:
                block.load(system.weights, out=buffers["weights"])
                weighting *= weights.numpy()
            weights.assign(weighting)
            block.transpose(self._vectors.to_device(lengths * weighting), out=buffers["gradient"])
            self._group.all_reduce(buffers["gradient"])
            np.maximum(curvatures, buffers["gradient"].numpy(), out=curvatures)
            rays.zero_()
            self._vectors.add_to_sum(squares_kernel(), rays, block.own_part(buffers["measured"]), weights)
        self._first_misfit = self._group.total(self._vectors.read_sum())
        self._fill_steps(curvatures, 1.0)
        self._load_initial()

    def iterate(self, done: int) -> float:
        volume, gradient, steps = (self._buffers[name] for name in ("volume", "gradient", "steps"))
        for block in self._blocks:
            depths = block.leading_part(self._buffers["depths"])
            block.apply(volume, out=depths)
            data = (block.own_part(self._buffers[name]) for name in ("measured", "weights"))
            self._vectors.add_to_sum(squares_kernel(), depths, *data)
            block.transpose(depths, out=gradient)
            self._group.all_reduce(gradient)
            self._vectors.descend(volume, steps, gradient, self._bounds, out=volume)
        return math.sqrt(self._group.total(self._vectors.read_sum()) / (self._first_misfit or 1))
