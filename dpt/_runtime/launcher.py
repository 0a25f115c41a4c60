"""Launching kernels on one device and stream, across all cores on the CPU."""

import itertools
import os
import threading
from contextlib import nullcontext

import numpy as np
import warp as wp

from dpt._arguments import ceil_div
from dpt._runtime.devices import load_kernel
from dpt._runtime.threads import get_num_threads, run_on_threads

CUDA_LANES = 128
# Chunks for each thread: enough to even out the load, few enough to hide the cost of a launch.
_CHUNKS = 4
_cpu_tiles = threading.Lock()


def _free_cpu_tiles() -> None:
    global _cpu_tiles
    _cpu_tiles = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_cpu_tiles)


class Launcher:
    """The three ways that kernels are run. None of them is recorded on a tape."""

    def __init__(self, device: wp.Device, stream: wp.Stream | None = None) -> None:
        self.device = device
        self.stream = stream if stream is not None or device.is_cpu else wp.get_stream(device)
        self._loaded: set[tuple[wp.Kernel, int]] = set()
        # The next job, and the number of workers.
        self._ticket_value = np.zeros(2, np.int64)
        self._ticket = wp.array(self._ticket_value, dtype=wp.int64, device="cpu", copy=False)

    def lanes(self, wanted: int = CUDA_LANES) -> int:
        """Return the lanes that a block really has: one on the CPU, unless Warp's CPU blocks are on."""
        return wanted if self.device.is_cuda or wp.config.enable_cpu_blocks else 1

    def load(self, kernel: wp.Kernel, lanes: int | None = None) -> int:
        """Load a kernel ahead of its launches, and return its block size. Tiled kernels give `lanes`."""
        size = self.lanes(lanes) if lanes is not None else CUDA_LANES if self.device.is_cuda else 1
        if (kernel, size) not in self._loaded:
            load_kernel(kernel, self.device, size)
            self._loaded.add((kernel, size))
        return size

    def each(self, kernel: wp.Kernel, count: int, *arguments: object, grain: int = 16384) -> None:
        """Run `kernel(first, *arguments)` for items `first + wp.tid()` from 0 to `count`.

        The CPU shares the items among threads, at least `grain` at a time, so the kernel must use no
        tiles, and no atomics unless `grain` is `count`.
        """
        size = self.load(kernel)
        threads = min(get_num_threads(), count // max(grain, 1)) if self.device.is_cpu else 1
        if threads <= 1:
            self._launch(kernel, count, (0, *arguments), size)
            return
        step = max(grain, ceil_div(count, threads * _CHUNKS))
        starts = itertools.count(0, step)

        def take_chunks(_: int) -> None:
            while (first := next(starts)) < count:
                self._launch(kernel, min(step, count - first), (first, *arguments), size)

        run_on_threads(take_chunks, threads)

    def blocks(self, kernel: wp.Kernel, count: int, lanes: int, *arguments: object) -> None:
        """Run a tiled kernel with `block, lane = wp.tid()`. It must stride by `wp.block_dim()`.

        On the CPU this takes one thread, because Warp's tile storage there is shared.
        """
        size = self.load(kernel, lanes)
        with _cpu_tiles if self.device.is_cpu else nullcontext():
            self._launch(kernel, (count, size), arguments, size)

    def workers(self, kernel: wp.Kernel, jobs: int, *arguments: object) -> None:
        """Run the simd kernel `kernel(worker, ticket, *arguments)` once on each of up to `jobs` threads.

        The kernel draws job numbers with `take_job(ticket)` until they run out.
        """
        size = self.load(kernel)
        threads = min(get_num_threads(), jobs)
        self._ticket_value[:] = 0, threads
        run_on_threads(
            lambda worker: self._launch(kernel, 1, (worker, self._ticket, *arguments), size),
            threads,
        )

    def scope(self) -> wp.ScopedStream:
        """Make the stream current, for Warp calls that take none, such as `zero_` and `numpy`."""
        return wp.ScopedStream(self.stream, sync_enter=False)

    def _launch(
        self, kernel: wp.Kernel, dim: int | tuple[int, int], arguments: tuple[object, ...], size: int
    ) -> None:
        wp.launch(
            kernel, dim, arguments, device=self.device, stream=self.stream, block_dim=size, record_tape=False
        )
