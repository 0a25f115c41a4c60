"""The ordered-subset methods, each of which is a data term."""

from functools import partial

import numpy as np
import warp as wp
from numpy.typing import NDArray

from dpt._reconstruction.images import LazyImages
from dpt._reconstruction.method import Options
from dpt._reconstruction.solvers.solver import Layout, Solver
from dpt._reconstruction.solvers.subsets import OrderedSubsets, default_subsets
from dpt._reconstruction.solvers.system import System
from dpt._reconstruction.solvers.total_variation import voxel_size_mm
from dpt.kernels.solvers import poisson_kernel, squares_kernel
from dpt.transmission import TransmissionSpec, prepare_transmission, transmit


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
        system.own_part(self._buffers["weights"]).assign(weights)
        return weights

    def _differentiate(self, system: System, depths: wp.array, done: int) -> tuple[wp.array, float]:
        measured, weights = (system.own_part(self._buffers[name]) for name in ("measured", "weights"))
        return depths, self._vectors.total(squares_kernel(), depths, measured, weights)


class LeastSquaresTv(OrderedSubsets):
    """Half the squared error of the depths, with total variation."""

    @classmethod
    def default_options(cls, views: int) -> Options:
        return Options(iterations=30, subsets=default_subsets(views, 12), regularisation=1.0)

    def _declare_buffers(self) -> Layout:
        return {**super()._declare_buffers(), "weights": self._subset_rays}

    def _load_subset(self, system: System, lengths: NDArray) -> NDArray:
        system.load(self._problem.measured.depths, out=self._buffers["measured"])
        self._buffers["weights"].fill_(1.0)
        return np.ones(1, np.float32)

    def _differentiate(self, system: System, depths: wp.array, done: int) -> tuple[wp.array, float]:
        measured = system.own_part(self._buffers["measured"])
        return depths, self._vectors.total(squares_kernel(), depths, measured, self._buffers["weights"])


class PoissonTv(OrderedSubsets):
    """The negative log likelihood of counts whose mean is `open_beam * exp(-depth)`, with total variation."""

    needs_counts = True

    @classmethod
    def default_options(cls, views: int) -> Options:
        return LeastSquaresTv.default_options(views)

    def _declare_buffers(self) -> Layout:
        beam = self._problem.measured.photons()[1]
        beam_layout = self._all_rays if beam.ndim == 3 else (self._problem.views[0].pixels, np.float32)
        return {**super()._declare_buffers(), "expected": self._subset_rays, "open_beam": beam_layout}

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
        system.load(
            LazyImages(counts.shape, lambda *index: np.maximum(counts[index], 0) * scale), out=counted
        )
        if beam.ndim == 3:
            # An open beam for each view makes the whole subset one long image.
            system.load(LazyImages(beam.shape, lambda *index: beam[index] * scale), out=open_beam)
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
        return np.maximum(system.own_part(counted).numpy(), 1)

    def _differentiate(self, system: System, depths: wp.array, done: int) -> tuple[wp.array, float]:
        if not system.rays:
            return depths, 0.0
        expected = system.leading_part(self._buffers["expected"])
        self._transmit[system](depths, out_signal=expected)
        # The first passes are far from the counts. Later ones follow the exact likelihood.
        trust = 2.0 ** min(done / 2, 16)
        counts = system.own_part(self._buffers["measured"])
        return expected, self._vectors.total(poisson_kernel(), expected, counts, trust)
