"""What the iterative methods have in common."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from typing import ClassVar

import numpy as np
import warp as wp
from numpy.typing import NDArray

from dpt._reconstruction.checkpoints import Checkpoint
from dpt._reconstruction.memory import Needs
from dpt._reconstruction.method import OVERFLOW, Method, Problem, Report
from dpt._reconstruction.solvers.vectors import Vectors
from dpt._runtime.buffers import allocate
from dpt.contracts import NumericalError

# The length and the NumPy type of each of some named, flat arrays.
Layout = dict[str, tuple[int, type]]


class Solver(Method):
    """A method that improves the buffer "volume", one pass over all views at a time.

    A solver declares its buffers. They are allocated, counted as its need of memory, and saved in
    checkpoints from that one declaration.
    """

    takes: ClassVar[tuple[str, ...]] = (
        "iterations",
        "checkpoint",
        "region_of_interest",
        "weights",
        "support",
        "bounds",
        "initial",
    )
    default_bounds: ClassVar[tuple[float, float]] = (0.0, math.inf)

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._group = problem.group
        self._volume_layout = (problem.grid.voxels, np.float32)

    @abstractmethod
    def _declare_buffers(self) -> Layout:
        """Return the buffers that this process needs, "volume" among them."""

    @abstractmethod
    def _saved_buffers(self) -> list[str]:
        """Return the names of the volumes that carry over from one iteration to the next."""

    @abstractmethod
    def _set_up(self) -> None:
        """Fill the buffers, which start as zeros, for a first iteration from the problem's start."""

    @abstractmethod
    def _iterate(self, done: int) -> float:
        """Make the iteration after `done`. Returns the misfit, as a share of an empty volume's."""

    def _load_start(self) -> None:
        """Fill the volume with the problem's start, within its bounds and its support."""
        problem, volume = self._problem, self._buffers["volume"]
        if problem.start is None and problem.bounds is None:
            return
        # On the CPU these are the buffer's own values.
        values = volume.numpy().reshape(problem.grid.shape)
        np.clip(problem.start() if problem.start else 0, *(problem.bounds or self.default_bounds), out=values)
        if problem.support is not None:
            values[~problem.support()] = 0
        volume.assign(values.ravel())

    def _count_set_up_bytes(self) -> int:
        """Return the host memory that `_set_up` takes for a while."""
        return 0

    def needs(self, *, keeps_checkpoint: bool) -> Needs:
        buffers = self._declare_buffers().values()
        saving = 4 * max(size for size, _ in self.state_layout().values()) if keeps_checkpoint else 0
        return Needs(
            sum(size * np.dtype(dtype).itemsize for size, dtype in buffers),
            max(saving, self._count_set_up_bytes()),
            max(size for size, _ in buffers),
        )

    def _fetch_volume(self) -> NDArray:
        return self._buffers["volume"].numpy().reshape(self._problem.grid.shape)

    def run(self, report: Report, checkpoint: Checkpoint | None) -> NDArray:
        device, iterations = self._group.device, self._problem.options.iterations
        self._vectors = Vectors(device)
        self._buffers = {
            name: allocate(size, wp.dtype_from_numpy(np.dtype(dtype)), device, zeroed=True)
            for name, (size, dtype) in self._declare_buffers().items()
        }
        self._set_up()
        for done in range(checkpoint.resume(self) if checkpoint else 0, iterations):
            misfit = self._iterate(done)
            if not math.isfinite(misfit):
                raise NumericalError(OVERFLOW)
            if checkpoint:
                checkpoint.save(self, done + 1, always=done + 1 == iterations)
            if self._group.total(report(done + 1, iterations, misfit, self._fetch_volume)):
                if checkpoint:
                    checkpoint.save(self, done + 1, always=True)
                break
        volume = self._fetch_volume()
        self._buffers.clear()
        return volume

    def state_layout(self) -> Layout:
        return dict.fromkeys(self._saved_buffers(), self._volume_layout)

    def export_state(self) -> Iterator[tuple[str, NDArray]]:
        for name in self._saved_buffers():
            yield name, self._buffers[name].numpy()

    def restore_state(self, name: str, values: NDArray) -> None:
        self._buffers[name].assign(values)
