"""Running the kernels of `dpt.kernels.solvers` over flat vectors on one device."""

from collections.abc import Callable
from typing import Any

import warp as wp

from dpt._arguments import ceil_div
from dpt._runtime.launcher import Launcher
from dpt.kernels import solvers as kernels

# Enough threads to fill a GPU. They are folded in two rounds.
_PARTIAL_SUMS, _FOLDED_SUMS = 1 << 17, 512
_CPU_SHARE = 1024
_GRAIN = 1 << 18

Kernel = Callable[[], wp.Kernel]


class Vectors:
    """Any vector may be empty. Only `read_sum` waits for the device."""

    def __init__(self, device: wp.Device) -> None:
        self.run, self._sums_in_use = Launcher(device), 1
        self._sums, self._folded, self._total = (
            self.run.zeros(size, wp.float64) for size in (_PARTIAL_SUMS, _FOLDED_SUMS, 1)
        )

    def map(self, kernel: Kernel, *arguments: Any) -> None:
        """Run a kernel with a thread for each item of its last argument."""
        self.run.each(kernel(), arguments[-1].size, *arguments, grain=_GRAIN)

    def share(self, kernel: Kernel, items: wp.array, *arguments: object, most: int = _PARTIAL_SUMS) -> int:
        """Run a kernel whose threads take shares of the items, and return their number."""
        shares, is_cpu = kernels.Shares(), self.run.device.is_cpu
        shares.length = max(ceil_div(items.size, most), _CPU_SHARE if is_cpu else 1)
        threads = ceil_div(items.size, shares.length)
        shares.apart, shares.stride = (shares.length, 1) if is_cpu else (1, threads)
        self.run.each(kernel(), threads, shares, items, *arguments, grain=max(_GRAIN // shares.length, 1))
        return threads

    def add_to_sum(self, kernel: Kernel, items: wp.array, *arguments: object) -> None:
        """Run a summing kernel, which adds to the running sum."""
        self._sums_in_use = max(self._sums_in_use, self.share(kernel, items, *arguments, self._sums))

    def store_sum(self, out: wp.array) -> None:
        """Move the running sum into one FP64 number on the device, and start it again."""
        sums, self._sums_in_use = self._sums[: self._sums_in_use], 1
        if sums.size > _FOLDED_SUMS:
            sums = self._folded[: self.share(kernels.fold, sums, self._folded, most=_FOLDED_SUMS)]
        self.share(kernels.fold, sums, out, most=1)

    def read_sum(self) -> float:
        """Return the running sum, and start it again."""
        self.store_sum(self._total)
        return float(self.run.download(self._total)[0])

    def store(self, kernel: Kernel, x: wp.array, y: wp.array | None = None, *, out: wp.array) -> None:
        """Store the result of `dot` or `square` as one FP64 number on the device."""
        self.add_to_sum(kernel, x, y)
        self.store_sum(out)
