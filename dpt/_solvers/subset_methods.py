"""The ordered-subset methods, each of which is a data term."""

from functools import partial

import numpy as np
import warp as wp
from numpy.typing import NDArray

from dpt._scan import map_images
from dpt._solvers.solver import Block, Layout
from dpt._solvers.subsets import OrderedSubsets
from dpt._solvers.total_variation import voxel_size_mm
from dpt.kernels.solvers import poisson_kernel, squares_kernel
from dpt.transmission import TransmissionSpec, prepare_transmission, transmit


class Sart(OrderedSubsets):
    """Least squares, with each ray weighted by one over its length in the grid."""

    uses_momentum = False

    def declare_buffers(self) -> Layout:
        return {**super().declare_buffers(), "weights": self._all_rays}

    def _load_subset(self, block: Block, lengths: NDArray) -> NDArray:
        block.load(self._system.depths, out=self._buffers["measured"])
        weights = (lengths > 0) / np.maximum(lengths, voxel_size_mm(self._system.grid))
        weights *= self._load_weights(block)
        block.own_part(self._buffers["weights"]).assign(weights)
        return weights

    def _differentiate(self, block: Block, depths: wp.array, done: int) -> wp.array:
        measured, weights = (block.own_part(self._buffers[name]) for name in ("measured", "weights"))
        self._vectors.add_to_sum(squares_kernel(), depths, measured, weights)
        return depths


class LeastSquaresTv(OrderedSubsets):
    """Half the squared error of the depths, with total variation."""

    def declare_buffers(self) -> Layout:
        # Without weights, the subsets share one buffer of ones.
        is_weighted = self._system.weights is not None
        return {**super().declare_buffers(), "weights": self._all_rays if is_weighted else self._subset_rays}

    def _load_subset(self, block: Block, lengths: NDArray) -> NDArray:
        block.load(self._system.depths, out=self._buffers["measured"])
        if self._system.weights is None:
            self._buffers["weights"].fill_(1.0)
        return self._load_weights(block)

    def _differentiate(self, block: Block, depths: wp.array, done: int) -> wp.array:
        measured, weights = block.own_part(self._buffers["measured"]), self._buffers["weights"]
        if self._system.weights is not None:
            weights = block.own_part(weights)
        self._vectors.add_to_sum(squares_kernel(), depths, measured, weights)
        return depths


class PoissonTv(OrderedSubsets):
    """The negative log likelihood of counts whose mean is `open_beam * exp(-depth)`, with total variation."""

    fits_photons = True

    def declare_buffers(self) -> Layout:
        assert self._system.photons
        beam = self._system.photons[1]
        beam_layout = self._all_rays if beam.ndim == 3 else (self._pixels, np.float32)
        weights = (0, np.float32) if self._system.weights is None else self._all_rays
        own = {"expected": self._subset_rays, "open_beam": beam_layout, "weights": weights}
        return {**super().declare_buffers(), **own}

    def _set_up(self) -> None:
        self._transmit: dict[Block, partial[None]] = {}
        super()._set_up()

    def _load_subset(self, block: Block, lengths: NDArray) -> NDArray:
        if not block.rays:
            return lengths
        assert self._system.photons
        (counts, beam), counted, open_beam = (
            self._system.photons,
            self._buffers["measured"],
            self._buffers["open_beam"],
        )
        block.load(map_images(lambda values: np.maximum(values, 0), counts), out=counted)
        if beam.ndim == 3:
            # An open beam for each view makes the whole subset one long image.
            block.load(beam, out=open_beam)
            open_beam = block.own_part(open_beam)
        else:
            open_beam.assign(beam[:].ravel())
        workspace = prepare_transmission(
            open_beam.size,
            TransmissionSpec(signed=True),
            views=block.rays // open_beam.size,
            device=self._group.device,
            backend=self._system.backend,
        )
        self._transmit[block] = partial(transmit, open_beam=open_beam, workspace=workspace, validate=False)
        weights = self._load_weights(block)
        return weights * np.maximum(block.own_part(counted).numpy(), 1)

    def _differentiate(self, block: Block, depths: wp.array, done: int) -> wp.array:
        if not block.rays:
            return depths
        expected = block.leading_part(self._buffers["expected"])
        self._transmit[block](depths, out_signal=expected)
        # The first passes are far from the counts. Later ones follow the exact likelihood.
        trust = 2.0 ** min(done / 2, 16)
        counts = block.own_part(self._buffers["measured"])
        weights = block.own_part(self._buffers["weights"]) if self._buffers["weights"].size else None
        self._vectors.add_to_sum(poisson_kernel(), expected, counts, weights, trust)
        return expected
