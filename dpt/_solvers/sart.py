"""Ordered-subset SART."""

import math

import numpy as np
import warp as wp

from dpt._solvers.solver import Block, Solver, System
from dpt._solvers.total_variation import voxel_size_mm
from dpt.kernels import solvers as kernels


class Sart(Solver):
    """Least squares, with each ray weighted by one over its length, by a step on each subset in turn.

    A voxel's step is one over its entry of A' W A 1, the largest among the subsets, where W holds the rays'
    weights. That diagonal bounds the Hessian, so no step overshoots.
    """

    def __init__(self, system: System) -> None:
        # In bit-reversed order, successive subsets are far apart in angle.
        order, shares = sorted(range(system.subsets), key=lambda n: f"{n:032b}"[::-1]), system.cut_subsets()
        names = {"volumes": ["volume", "gradient", "steps"], "rays": ["measured", "weights"]}
        super().__init__(system, (shares[n] for n in order), **names, scratch=["depths"], saved=["volume"])

    def _set_up(self) -> None:
        system, curvatures = self._system, self._buffers["steps"].numpy()
        self._fill_support("volume")
        for block in self._blocks:
            block.load("measured", system.depths)
            block.apply("volume", out="depths")
            lengths = block["depths"].numpy()
            weights = (lengths > 0) / np.maximum(lengths, voxel_size_mm(system.grid))
            if system.weights is not None:
                weights *= system.weights[block.views].ravel()
            block["weights"].assign(weights)
            block["depths"].assign(lengths * weights)
            self._back_project(block)
            np.maximum(curvatures, block["gradient"].numpy(), out=curvatures)
            self._vectors.add_to_sum(kernels.square, block["measured"], block["weights"])
        self._first_misfit = self._group.total(self._vectors.read_sum())
        self._fill_steps(curvatures, 1.0)
        self._load_initial()

    def _back_project(self, block: Block) -> None:
        block.transpose("depths", out="gradient")
        self._group.all_reduce(block["gradient"])

    def iterate(self, done: int) -> float:
        bounds = wp.vec2(*self._bounds)
        for block in self._blocks:
            block.apply("volume", out="depths")
            errors = block["depths"]
            self._vectors.map(kernels.combine, 1.0, errors, -1.0, block["measured"], errors)
            self._vectors.add_to_sum(kernels.square, errors, block["weights"])
            self._vectors.map(kernels.multiply, errors, block["weights"], errors)
            self._back_project(block)
            self._vectors.map(kernels.descend, block["steps"], block["gradient"], bounds, block["volume"])
        return math.sqrt(self._group.total(self._vectors.read_sum()) / (self._first_misfit or 1))
