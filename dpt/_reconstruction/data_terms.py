"""How well the projections of a volume fit one subset of the views."""

from abc import ABC, abstractmethod

import numpy as np
import warp as wp
from numpy.typing import NDArray

from dpt._reconstruction.system import Setting, System
from dpt._reconstruction.vectors import Vectors
from dpt.kernels.solvers import poisson_kernel, squares_kernel
from dpt.transmission import TransmissionSpec, prepare_transmission, transmit


class DataTerm(ABC):
    """A misfit that is a sum over this process's rays of one subset."""

    def __init__(self, system: System, vectors: Vectors) -> None:
        self.system, self._vectors = system, vectors

    @abstractmethod
    def curvatures(self) -> NDArray[np.float32]:
        """Return each ray's second derivative in its depth, near the solution."""

    @abstractmethod
    def differentiate(self, depths: wp.array, done: int) -> tuple[wp.array, float]:
        """Return the gradient in `depths`, which it may overwrite, and twice the misfit."""


class Squares(DataTerm):
    """Half the weighted squared error of the depths."""

    def __init__(self, system: System, vectors: Vectors, depths: NDArray, weights: wp.array) -> None:
        super().__init__(system, vectors)
        self._measured, self._weights = vectors.holding(system.share_of(depths)), weights

    def curvatures(self) -> NDArray[np.float32]:
        return self._weights.numpy()

    def differentiate(self, depths: wp.array, done: int) -> tuple[wp.array, float]:
        return depths, self._vectors.total(squares_kernel(), depths, self._measured, self._weights)


class Poisson(DataTerm):
    """The negative log likelihood of counts whose mean is `open_beam * exp(-depth)`."""

    def __init__(
        self,
        system: System,
        vectors: Vectors,
        setting: Setting,
        counts: NDArray,
        open_beam: NDArray,
        scratch: wp.array,
    ) -> None:
        super().__init__(system, vectors)
        self._counts = vectors.holding(np.maximum(system.share_of(counts), 0, dtype=np.float32))
        self._expected = scratch
        if not system.rays:
            return
        # An open beam for each view makes the whole subset one long image.
        self._open_beam = vectors.holding(system.share_of(open_beam) if open_beam.ndim == 3 else open_beam)
        pixels = self._open_beam.size
        self._workspace = prepare_transmission(
            pixels,
            TransmissionSpec(signed=True),
            views=system.rays // pixels,
            device=vectors.device,
            backend=setting.backend,
        )

    def curvatures(self) -> NDArray[np.float32]:
        return np.maximum(self._counts.numpy(), 1)

    def differentiate(self, depths: wp.array, done: int) -> tuple[wp.array, float]:
        if not self.system.rays:
            return depths, 0.0
        transmit(
            depths, self._open_beam, workspace=self._workspace, out_signal=self._expected, validate=False
        )
        # The first passes are far from the counts. Later ones follow the exact likelihood.
        trust = 2.0 ** min(done / 2, 16)
        return self._expected, self._vectors.total(poisson_kernel(), self._expected, self._counts, trust)
