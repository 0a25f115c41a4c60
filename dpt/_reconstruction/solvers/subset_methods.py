"""The ordered-subset methods, each of which is a data term."""

from functools import partial

import numpy as np
import warp as wp
from numpy.typing import NDArray

from dpt._reconstruction.images import map_images
from dpt._reconstruction.method import Options, Problem
from dpt._reconstruction.solvers.solver import Layout, Solver
from dpt._reconstruction.solvers.subsets import OrderedSubsets, default_subsets
from dpt._reconstruction.solvers.system import System
from dpt._reconstruction.solvers.total_variation import voxel_size_mm
from dpt.kernels.solvers import poisson_kernel, squares_kernel
from dpt.transmission import TransmissionSpec, prepare_transmission, transmit


def _load_weights(problem: Problem, system: System, buffer: wp.array) -> NDArray:
    """Load a subset's weights, if there are any. Returns values that broadcast against its rays."""
    if problem.measured.weights is None:
        return np.ones(1, np.float32)
    system.load(problem.measured.weights, out=buffer)
    return system.own_part(buffer).numpy()


class Sart(OrderedSubsets):
    """Least squares, with each ray weighted by one over its length in the grid."""

    takes = (*Solver.takes, "subsets")
    uses_momentum = False

    @classmethod
    def default_options(cls, views: int) -> Options:
        return Options(iterations=10, subsets=default_subsets(views, 24))

    def _declare_buffers(self) -> Layout:
        return {**super()._declare_buffers(), "weights": self._all_rays}

    def _load_subset(self, system: System, lengths: NDArray) -> NDArray:
        system.load(self._problem.measured.depths, out=self._buffers["measured"])
        weights = (lengths > 0) / np.maximum(lengths, voxel_size_mm(self._problem.grid))
        weights *= _load_weights(self._problem, system, self._buffers["weights"])
        system.own_part(self._buffers["weights"]).assign(weights)
        return weights

    def _differentiate(self, system: System, depths: wp.array, done: int) -> wp.array:
        measured, weights = (system.own_part(self._buffers[name]) for name in ("measured", "weights"))
        self._vectors.add_to_sum(squares_kernel(), depths, measured, weights)
        return depths


class LeastSquaresTv(OrderedSubsets):
    """Half the squared error of the depths, with total variation."""

    @classmethod
    def default_options(cls, views: int) -> Options:
        return Options(iterations=30, subsets=default_subsets(views, 12), regularisation=1.0)

    def _declare_buffers(self) -> Layout:
        # Without weights, the subsets share one buffer of ones.
        is_weighted = self._problem.measured.weights is not None
        return {**super()._declare_buffers(), "weights": self._all_rays if is_weighted else self._subset_rays}

    def _load_subset(self, system: System, lengths: NDArray) -> NDArray:
        system.load(self._problem.measured.depths, out=self._buffers["measured"])
        if self._problem.measured.weights is None:
            self._buffers["weights"].fill_(1.0)
        return _load_weights(self._problem, system, self._buffers["weights"])

    def _differentiate(self, system: System, depths: wp.array, done: int) -> wp.array:
        measured, weights = system.own_part(self._buffers["measured"]), self._buffers["weights"]
        if self._problem.measured.weights is not None:
            weights = system.own_part(weights)
        self._vectors.add_to_sum(squares_kernel(), depths, measured, weights)
        return depths


class PoissonTv(OrderedSubsets):
    """The negative log likelihood of counts whose mean is `open_beam * exp(-depth)`, with total variation."""

    needs_counts = True

    @classmethod
    def default_options(cls, views: int) -> Options:
        return LeastSquaresTv.default_options(views)

    def _declare_buffers(self) -> Layout:
        beam = self._problem.measured.photons()[1]
        beam_layout = self._all_rays if beam.ndim == 3 else (self._problem.views[0].pixels, np.float32)
        weights = (0, np.float32) if self._problem.measured.weights is None else self._all_rays
        own = {"expected": self._subset_rays, "open_beam": beam_layout, "weights": weights}
        return {**super()._declare_buffers(), **own}

    def _set_up(self) -> None:
        self._transmit: dict[System, partial[None]] = {}
        super()._set_up()

    def _load_subset(self, system: System, lengths: NDArray) -> NDArray:
        if not system.rays:
            return lengths
        measured, counted, open_beam = (
            self._problem.measured,
            self._buffers["measured"],
            self._buffers["open_beam"],
        )
        (counts, beam), scale = measured.photons(), np.float32(measured.count_scale)
        system.load(map_images(lambda block: np.maximum(block, 0) * scale, counts), out=counted)
        if beam.ndim == 3:
            # An open beam for each view makes the whole subset one long image.
            system.load(map_images(lambda block: block * scale, beam), out=open_beam)
            open_beam = system.own_part(open_beam)
        else:
            open_beam.assign(beam[:].ravel() * scale)
        workspace = prepare_transmission(
            open_beam.size,
            TransmissionSpec(signed=True),
            views=system.rays // open_beam.size,
            device=self._group.device,
            backend=self._problem.backend,
        )
        self._transmit[system] = partial(transmit, open_beam=open_beam, workspace=workspace, validate=False)
        weights = _load_weights(self._problem, system, self._buffers["weights"])
        return weights * np.maximum(system.own_part(counted).numpy(), 1)

    def _differentiate(self, system: System, depths: wp.array, done: int) -> wp.array:
        if not system.rays:
            return depths
        expected = system.leading_part(self._buffers["expected"])
        self._transmit[system](depths, out_signal=expected)
        # The first passes are far from the counts. Later ones follow the exact likelihood.
        trust = 2.0 ** min(done / 2, 16)
        counts = system.own_part(self._buffers["measured"])
        weights = system.own_part(self._buffers["weights"]) if self._buffers["weights"].size else None
        self._vectors.add_to_sum(poisson_kernel(), expected, counts, weights, trust)
        return expected
