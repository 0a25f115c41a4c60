"""Launching kernels on one device and stream, across all cores on the CPU."""

import ctypes
import itertools
import os
import threading
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import warp as wp
from numpy.typing import ArrayLike, NDArray

from dpt._arguments import ceil_div
from dpt._runtime.buffers import allocate, byte_size
from dpt._runtime.startup import load_kernel
from dpt._runtime.threads import get_num_threads, run_on_threads
from dpt.kernels.simd import SCRATCH_BYTES

CUDA_LANES = 128
# Chunks for each thread: enough to even out the load, few enough to hide the cost of a launch.
_CHUNKS = 4
# The most grains in a chunk, since Ctrl-C acts only between chunks.
_MOST_GRAINS = 64
# A job counter at this value tells simd kernels to stop.
CANCELLED = 1 << 62
_cpu_tiles = threading.Lock()


def _free_cpu_tiles() -> None:
    global _cpu_tiles
    _cpu_tiles = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_cpu_tiles)


class _Scratch(threading.local):
    """Memory for the workers of one calling thread, which all its workspaces share."""

    _size = _address = 0

    def reserve(self, size: int) -> int:
        """Return the address of at least `size` bytes that start on a cache line."""
        if size > self._size:
            self._memory = np.empty(size + 64, np.uint8)
            self._size, self._address = size, ceil_div(self._memory.ctypes.data, 64) * 64
        return self._address


_scratch = _Scratch()


class _Command:
    """A recorded launch. Packing arguments is most of its cost, so only those that change are packed."""

    def __init__(self, kernel: wp.Kernel, device: wp.Device, lanes: int) -> None:
        self._launch = wp.Launch(kernel, device, block_dim=lanes)
        self._dim: int | tuple[int, int] = 0
        self._packed: list[object] = [self] * len(kernel.adj.args)

    def set(self, dim: int | tuple[int, int], arguments: tuple[object, ...]) -> wp.Launch:
        if dim != self._dim:
            self._launch.set_dim(dim)
            self._dim = dim
        for index, (argument, packed) in enumerate(zip(arguments, self._packed, strict=True)):
            # An array or a struct is known by its descriptor, which does not keep its memory alive.
            identity = argument.__ctype__() if hasattr(argument, "__ctype__") else argument
            if identity is packed:
                continue
            if isinstance(argument, ctypes.Structure):
                self._launch.set_param_at_index_from_ctype(index, argument)
            else:
                self._launch.set_param_at_index(index, argument)
            self._packed[index] = identity
        return self._launch


# A short-lived workspace would spend longer recording launches than running them, so each thread keeps them.
_commands: Any = threading.local()


class Launcher:
    """Runs kernels and moves data on one device and stream, for one caller at a time. No tape records it.

    Every call names its stream. Warp's current stream belongs to the whole process, so switching it would
    send other threads' work to the wrong one.
    """

    def __init__(self, device: wp.Device, stream: wp.Stream | None = None) -> None:
        self.device = device
        self.stream = stream if stream is not None or device.is_cpu else wp.get_stream(device)
        self._loaded: set[tuple[wp.Kernel, int]] = set()
        # The next job, the number of workers, and the address of the scratch that no worker has taken.
        self._ticket_value = np.zeros(3, np.int64)
        self._ticket = wp.array(self._ticket_value, dtype=wp.int64, device="cpu", copy=False)

    def load(self, kernel: wp.Kernel, lanes: int | None = None) -> int:
        """Load a kernel ahead of its launches, and return its block size. Tiled kernels give `lanes`."""
        # A block on the CPU has one lane, unless Warp's CPU blocks are on.
        size = (lanes or CUDA_LANES) if self.device.is_cuda or (lanes and wp.config.enable_cpu_blocks) else 1
        if (kernel, size) not in self._loaded:
            load_kernel(kernel, self.device, size)
            self._loaded.add((kernel, size))
        return size

    def each(
        self,
        kernel: wp.Kernel,
        count: int,
        *arguments: object,
        grain: int = 16384,
        serial: bool = False,
        **twin: bool,
    ) -> None:
        """Run `kernel(first, *arguments)` for items `first + wp.tid()` from 0 to `count`.

        The CPU shares the items among threads, at least `grain` at a time, so the kernel must use no
        tiles, and no atomics unless it is `serial`. A kernel's simd twin gets `count` in place of `first`,
        and is run by `workers`, with the options in `twin`.
        """
        if kernel.adj.args[0].label == "worker":
            jobs = ceil_div(count, grain)
            return self.workers(kernel, jobs, count, *arguments, lengthy=jobs > _MOST_GRAINS, **twin)
        size = self.load(kernel)
        if self.device.is_cuda or count < 2 * grain:
            self._launch(kernel, count, (0, *arguments), size)
            return
        threads = 1 if serial else min(get_num_threads(), count // max(grain, 1))
        step = max(1, grain, min(ceil_div(count, threads * _CHUNKS), grain * _MOST_GRAINS))
        starts = itertools.count(0, step)

        def take_chunks(thread: int) -> None:
            while (first := next(starts)) < count:
                self._launch(kernel, min(step, count - first), (first, *arguments), size, thread)

        def cancel() -> None:
            nonlocal starts
            starts = itertools.count(count)

        run_on_threads(take_chunks, threads, cancel=cancel)

    def blocks(self, kernel: wp.Kernel, count: int, lanes: int, *arguments: object) -> None:
        """Run a tiled kernel with `block, lane = wp.tid()`. It must stride by `wp.block_dim()`.

        On the CPU this takes one thread, because Warp's tile storage there is shared.
        """
        size = self.load(kernel, lanes)
        with _cpu_tiles if self.device.is_cpu else nullcontext():
            self._launch(kernel, (count, size), arguments, size)

    def workers(
        self, kernel: wp.Kernel, jobs: int, *arguments: object, lengthy: bool = False, scratch: bool = False
    ) -> None:
        """Run the simd kernel `kernel(worker, ticket, *arguments)` once on each of up to `jobs` threads.

        The kernel draws job numbers with `take_job(ticket)` until they run out. If it is `lengthy`, Ctrl-C
        sets the counter to CANCELLED at once; that costs one more thread's waking. With `scratch`, each
        worker may take `SCRATCH_BYTES` for what is too large for a stack.
        """
        size = self.load(kernel)
        threads = max(1, min(get_num_threads(), jobs))
        self._ticket_value[:] = 0, threads, _scratch.reserve(scratch * threads * SCRATCH_BYTES)
        launches = [
            self._command(kernel, size, worker).set(1, (worker, self._ticket, *arguments))
            for worker in range(threads)
        ]
        cancel = partial(self._ticket_value.put, 0, CANCELLED)
        run_on_threads(lambda worker: launches[worker].launch(), threads, cancel=cancel, lengthy=lengthy)

    def zeros(self, shape: int | tuple[int, ...], dtype: type) -> wp.array:
        array = allocate(shape, dtype, self.device)
        # Warp allocates in the order of the device's current stream.
        if self.stream is not None and self.stream is not self.device.stream:
            self.stream.wait_stream(self.device.stream, wp.Event(self.device))
        self.zero(array)
        return array

    def zero(self, array: wp.array) -> None:
        """Fill a contiguous array with zeros, without waiting."""
        if self.stream is None:
            array.zero_()
        elif array.size:
            # `zero_` takes no stream.
            memset = self.device.runtime.core.wp_memset_device
            memset(self.device.context, array.ptr, 0, byte_size(array), self.stream.cuda_stream)

    def upload(self, array: wp.array, values: ArrayLike) -> None:
        """Copy as many host values as a contiguous array holds into it."""
        wp.copy(array, wp.array(values, dtype=array.dtype, device="cpu"), stream=self.stream)

    def download(self, array: wp.array) -> NDArray:
        """Wait for the stream, and return a contiguous array's values. On the CPU they share its memory."""
        if self.stream is None:
            # `numpy` switches streams first, which takes longer than all the rest.
            return np.asarray(array) if array.size else array.numpy()
        host = allocate(array.shape, array.dtype, wp.get_device("cpu"))
        # A copy to pageable memory returns only when it is complete.
        wp.copy(host, array, stream=self.stream)
        return host.numpy()

    def _command(self, kernel: wp.Kernel, size: int, thread: int) -> _Command:
        commands, key = vars(_commands), (kernel, self.device.alias, size, thread)
        if key not in commands:
            commands[key] = _Command(kernel, self.device, size)
        return commands[key]

    def _launch(
        self,
        kernel: wp.Kernel,
        dim: int | tuple[int, int],
        arguments: tuple[object, ...],
        size: int,
        thread: int = 0,
    ) -> None:
        if dim not in (0, (0, size)):
            self._command(kernel, size, thread).set(dim, arguments).launch(self.stream)
