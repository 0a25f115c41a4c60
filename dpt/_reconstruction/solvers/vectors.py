"""Flat FP32 vectors on one device."""

import numpy as np
import warp as wp
from numpy.typing import NDArray

from dpt._arguments import ceil_div
from dpt._runtime.buffers import to_device
from dpt._runtime.launcher import Launcher
from dpt.kernels.solvers import Shares, combine_kernel, descend_kernel, dot_kernel, fp64_sum_kernel

# Enough threads to fill a GPU, and few enough partial sums to copy from it.
_PARTIAL_SUMS = 1 << 17
_CPU_SHARE = 1024
_GRAIN = 1 << 18


class Vectors:
    """The updates that solvers make. An output may be one of the inputs, and any vector may be empty."""

    def __init__(self, device: wp.Device) -> None:
        self.device = device
        self._run = Launcher(device)
        self._sums = wp.zeros(_PARTIAL_SUMS, dtype=wp.float64, device=device)

    def zeros(self, size: int) -> wp.array:
        return wp.zeros(size, dtype=wp.float32, device=self.device)

    def to_device(self, values: NDArray) -> wp.array:
        """Return a vector of `values`, which on the CPU may share their memory."""
        if not values.size:
            return self.zeros(0)
        return to_device(np.ascontiguousarray(values, np.float32), self.device)

    def combine(self, a: float, x: wp.array, b: float, y: wp.array, *, out: wp.array) -> None:
        """out = a x + b y."""
        self._launch(combine_kernel(), out.size, a, x, b, y, out)

    def descend(self, x: wp.array, steps: wp.array, gradient: wp.array, *, out: wp.array) -> None:
        """out = max(x - steps * gradient, 0)."""
        self._launch(descend_kernel(), out.size, x, steps, gradient, out)

    def add_in_fp64(self, part: wp.array, total: wp.array, *, starts: bool) -> None:
        """Add `part` to the FP64 `total`, or start the total with it. `part` becomes the rounded total."""
        self._launch(fp64_sum_kernel(), part.size, part, starts, total)

    def dot(self, x: wp.array, y: wp.array) -> float:
        return self.total(dot_kernel(), x, y)

    def total(self, kernel: wp.Kernel, items: wp.array, *arguments: object) -> float:
        """Run a summing kernel of `dpt.kernels.solvers` over `items`, and add its partial sums."""
        threads = self._launch(kernel, items.size, items, *arguments, self._sums)
        return float(self._sums[:threads].numpy().sum()) if threads else 0.0

    def _launch(self, kernel: wp.Kernel, size: int, *arguments: object) -> int:
        """Run a kernel over `size` items, and return the number of its threads."""
        shares = Shares()
        shares.length = max(ceil_div(size, _PARTIAL_SUMS), _CPU_SHARE if self.device.is_cpu else 1)
        threads = ceil_div(size, shares.length)
        shares.apart, shares.stride = (shares.length, 1) if self.device.is_cpu else (1, threads)
        if threads:
            self._run.each(kernel, threads, shares, *arguments, grain=max(_GRAIN // shares.length, 1))
        return threads
