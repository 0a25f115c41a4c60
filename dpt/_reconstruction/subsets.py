"""Ordered-subset descent: SART, and least squares or Poisson likelihood with total variation."""

import math

import numpy as np
import warp as wp
from numpy.typing import NDArray

from dpt._arguments import ceil_div
from dpt._reconstruction.data_terms import DataTerm, Poisson, Squares
from dpt._reconstruction.measurements import Measurements
from dpt._reconstruction.solver import Solver
from dpt._reconstruction.system import Setting, System
from dpt._reconstruction.total_variation import TotalVariation, voxel_size_mm

# Dual steps of TV in a pass, at least. They are spread over the subsets.
_TV_ROUNDS = 6
# Voxels that few rays cross would otherwise take steps without bound.
_LEAST_CURVATURE = 0.02
_MOST_MOMENTUM = 0.95


def default_subsets(method: str, views: int) -> int:
    """A subset needs enough views to stand for the scan, and to outweigh its pass over the volume."""
    return max(1, min(views // 5, 24 if method == "sart" else 12))


def visiting_order(subsets: int) -> list[int]:
    """Subsets by bit reversal, so that successive ones are far apart in angle."""
    return sorted(range(subsets), key=lambda subset: f"{subset:032b}"[::-1])


class OrderedSubsets(Solver):
    """Takes a non-negative step on each subset of the views in turn.

    A voxel's step is one over its entry of A' W A 1, the largest among the subsets, where W holds the rays'
    curvatures. That diagonal bounds the Hessian, so no step overshoots. With W = 1 / (A 1) it is SART.
    """

    def __init__(
        self, setting: Setting, measured: Measurements, method: str, subsets: int, regularisation: float
    ) -> None:
        super().__init__(setting)
        views = range(len(setting.views))
        mine = slice(self._team.rank, None, self._team.size)
        systems = [System(setting, views[subset::subsets][mine]) for subset in visiting_order(subsets)]
        most = max(system.rays for system in systems)
        self._rays = self._vectors.zeros(most)
        self._gradient = self._new_volume()
        self._terms: list[DataTerm] = []
        self._first_misfit = 0.0
        # The weights of plain least squares, or the expected counts.
        spare = self._vectors.holding(np.ones(0 if method == "sart" else most, np.float32))
        bound, exposure = np.zeros(setting.grid.voxels, np.float32), 0.0
        self.volume.fill_(1.0)
        for system in systems:
            exposure += self._add_term(system, measured, method, spare)
            np.maximum(bound, self._gradient.numpy(), out=bound)
        self.volume.zero_()
        self._first_misfit = self._team.total(self._first_misfit)
        least = _LEAST_CURVATURE * float(bound.sum(dtype=np.float64)) / max(int(np.count_nonzero(bound)), 1)
        self._steps = self._vectors.holding(
            np.reciprocal(np.maximum(bound, least or 1, out=bound), out=bound)
        )

        self._ahead = self.volume if method == "sart" else self._new_volume()
        self._weight, self._rounds = 0.0, ceil_div(_TV_ROUNDS, subsets)
        if method != "sart" and regularisation:
            # The default weight of TV is the standard deviation that noise gives a voxel's gradient.
            # A ray's squared weights in the voxels add up to about half its length times a voxel's size.
            variance = self._team.total(exposure) * voxel_size_mm(setting.grid) / 2 / setting.grid.voxels
            noise = measured.noise(weighted=method == "poisson") * math.sqrt(variance)
            self._weight = regularisation * noise / subsets
        self._tv = TotalVariation(setting.grid, self._team.device, setting.backend) if self._weight else None

    def _add_term(self, system: System, measured: Measurements, method: str, spare: wp.array) -> float:
        """Add a subset's term, and leave its A' W A 1 in the gradient. Returns the sum of W A 1."""
        rays, vectors = self._leading(self._rays, system), self._vectors
        system.project(self.volume, out=rays)
        lengths: NDArray = rays.numpy()
        term: DataTerm
        if method == "poisson":
            scratch = self._leading(spare, system)
            term = Poisson(system, vectors, self._setting, *measured.photons(), scratch)
        elif method == "sart":
            weights = (lengths > 0) / np.maximum(lengths, voxel_size_mm(self._setting.grid))
            term = Squares(system, vectors, measured.depths, vectors.holding(weights))
        else:
            term = Squares(system, vectors, measured.depths, self._leading(spare, system))
        self._terms.append(term)
        weighted = lengths * term.curvatures()
        system.transpose(vectors.holding(weighted), self.volume, out=self._gradient)
        self._team.add_up(self._gradient)
        rays.zero_()
        self._first_misfit += term.differentiate(rays, 0)[1]
        return float(weighted.sum(dtype=np.float64))

    def _leading(self, buffer: wp.array, system: System) -> wp.array:
        return buffer[: system.rays] if system.rays else self._vectors.zeros(0)

    # region book:ordered-subsets
    def iterate(self, done: int) -> float:
        point, gradient, misfit = self._ahead, self._gradient, 0.0
        for term in self._terms:
            depths = self._leading(self._rays, term.system)
            term.system.project(point, out=depths)
            seeds, part = term.differentiate(depths, done)
            term.system.transpose(seeds, point, out=gradient)
            self._team.add_up(gradient)
            misfit += part
            if self._tv is None:
                self._vectors.descend(point, self._steps, gradient, out=point)
            else:
                self._tv.descend(point, self._steps, gradient, self._weight, self._rounds)
        if point is not self.volume:
            # Nesterov's momentum, once a pass: at every subset it would amplify their differences.
            momentum = min(done / (done + 3), _MOST_MOMENTUM)
            self._vectors.combine(1 + momentum, point, -momentum, self.volume, out=self.volume)
            self.volume, self._ahead = point, self.volume
        return math.sqrt(max(self._team.total(misfit), 0) / (self._first_misfit or 1))

    # endregion book:ordered-subsets

    def _carried(self) -> dict[str, wp.array]:
        carried = {"volume": self.volume}
        if self._ahead is not self.volume:
            carried["ahead"] = self._ahead
        if self._tv is not None:
            carried |= dict(zip(("dual_x", "dual_y", "dual_z"), self._tv.dual, strict=True))
        return carried
