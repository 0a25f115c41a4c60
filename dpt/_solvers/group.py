"""The sums that a solver takes over the processes that share its rays."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import warp as wp
from numpy.typing import NDArray

from dpt.contracts import ContractError


class ProcessGroup:
    """The group of one process, working alone. Its sums change nothing."""

    rank = 0
    size = 1

    def __init__(self, device: wp.Device) -> None:
        self.device = device

    def all_reduce(self, array: wp.array) -> None:
        """Replace an array on the device by its sum over the processes."""

    def sum_on_host(self, values: NDArray) -> NDArray:
        """Return the sum of a host array over the processes. `values` may be overwritten."""
        return values

    def total(self, value: float) -> float:
        return float(self.sum_on_host(np.array([value], np.float64))[0])

    def gather(self, value: float) -> list[float]:
        """Return every process's value, in order of rank."""
        return self.sum_on_host(np.where(np.arange(self.size) == self.rank, float(value), 0.0)).tolist()

    def pass_to_first(self, values: NDArray, sender: int) -> None:
        """Copy the contiguous `values` of process `sender` into those of process 0. Only they call it."""

    @contextmanager
    def fail_together(self, doing: str) -> Iterator[None]:
        """Run a block without sums, such that an error in one process ends them all."""
        try:
            yield
        except Exception:
            self.total(1)
            raise
        if self.total(0):
            raise ContractError(f"another process could not {doing}; see its message")
