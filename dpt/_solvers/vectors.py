"""Flat FP32 vectors on one device."""

from functools import partial

import numpy as np
import warp as wp
from numpy.typing import NDArray

from dpt._arguments import ceil_div
from dpt._runtime.buffers import to_device
from dpt._runtime.launcher import Launcher
from dpt.kernels import solvers as kernels

# Enough threads to fill a GPU. They are folded in two rounds.
_PARTIAL_SUMS, _FOLDED_SUMS = 1 << 17, 512
_CPU_SHARE = 1024
_GRAIN = 1 << 18


class Vectors:
    """The updates that solvers make. An output may be one of the inputs, and any vector may be empty.

    Only `read_sum` waits for the device.
    """

    def __init__(self, device: wp.Device) -> None:
        self.device = device
        self._run = Launcher(device)
        self._sums, self._folded, self._total = (
            self._run.zeros(size, wp.float64) for size in (_PARTIAL_SUMS, _FOLDED_SUMS, 1)
        )
        self._sums_in_use = 1
        self.each = partial(self._run.each, grain=_GRAIN)

    def to_device(self, values: NDArray) -> wp.array:
        """Return a vector of `values`, which on the CPU may share their memory."""
        if not values.size:
            return self._run.zeros(0, wp.float32)
        return to_device(np.ascontiguousarray(values, np.float32), self.device)

    def combine(self, a: float, x: wp.array, b: float, y: wp.array, *, out: wp.array) -> None:
        """out = a x + b y."""
        self.each(kernels.combine_kernel(), out.size, a, x, b, y, out)

    def advance(
        self, x: wp.array, sign: float, ratio: tuple[wp.array, wp.array], y: wp.array, *, out: wp.array
    ) -> None:
        """out = x + sign * ratio[0] / ratio[1] * y, for FP64 numbers on the device; n / 0 counts as 0."""
        self.each(kernels.advance_kernel(), out.size, x, sign, *ratio, y, out)

    def multiply(self, x: wp.array, y: wp.array, *, out: wp.array) -> None:
        self.each(kernels.multiply_kernel(), out.size, x, y, out)

    def descend(
        self,
        x: wp.array,
        steps: wp.array,
        gradient: wp.array,
        bounds: tuple[float, float] = (0.0, np.inf),
        *,
        out: wp.array,
    ) -> None:
        """out = x - steps * gradient within the bounds, or 0 where the step is."""
        self.each(kernels.descend_kernel(), out.size, x, steps, gradient, wp.vec2(*bounds), out)

    def hold_at_bounds(
        self, x: wp.array, bounds: tuple[float, float], move: wp.array, companion: wp.array
    ) -> None:
        """Clip x, and zero `move` and `companion` where `move` would take it past a bound."""
        self.each(kernels.hold_kernel(), x.size, x, wp.vec2(*bounds), move, companion)

    def add_in_fp64(self, part: wp.array, total: wp.array, *, starts: bool) -> None:
        """Add `part` to the FP64 `total`, or start the total with it. `part` becomes the rounded total."""
        self.each(kernels.fp64_sum_kernel(), part.size, part, starts, total)

    def add_to_sum(self, kernel: wp.Kernel, items: wp.array, *arguments: object) -> None:
        """Run a summing kernel of `dpt.kernels.solvers` over `items`, adding to the running sum."""
        threads = self._launch(kernel, items.size, items, *arguments, self._sums)
        self._sums_in_use = max(self._sums_in_use, threads)

    def add_dot(self, x: wp.array, y: wp.array, weights: wp.array | None = None) -> None:
        self.add_to_sum(kernels.dot_kernel(weights is not None), x, y, weights)

    def store_sum(self, out: wp.array) -> None:
        """Move the running sum into one FP64 number on the device, and start it again."""
        sums = self._sums[: self._sums_in_use]
        if sums.size > _FOLDED_SUMS:
            threads = self._launch(kernels.fold_kernel(), sums.size, sums, self._folded, most=_FOLDED_SUMS)
            sums = self._folded[:threads]
        self._launch(kernels.fold_kernel(), sums.size, sums, out, most=1)
        self._sums_in_use = 1

    def read_sum(self) -> float:
        """Return the running sum, and start it again."""
        self.store_sum(self._total)
        return float(self._run.download(self._total)[0])

    def store_dot(self, x: wp.array, y: wp.array, weights: wp.array | None = None, *, out: wp.array) -> None:
        self.add_dot(x, y, weights)
        self.store_sum(out)

    def _launch(self, kernel: wp.Kernel, size: int, *arguments: object, most: int = _PARTIAL_SUMS) -> int:
        """Run a kernel over `size` items, and return the number of its threads."""
        shares = kernels.Shares()
        shares.length = max(ceil_div(size, most), _CPU_SHARE if self.device.is_cpu else 1)
        threads = ceil_div(size, shares.length)
        shares.apart, shares.stride = (shares.length, 1) if self.device.is_cpu else (1, threads)
        if threads:
            self._run.each(kernel, threads, shares, *arguments, grain=max(_GRAIN // shares.length, 1))
        return threads
