"""The CUDA half of Warp's native library: the `wp_*` methods replace its functions of the same names."""

import ctypes
import itertools
import os
import re
from collections import Counter, defaultdict
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from support.emulator.machine import Machine

_CURRENT_STREAM = 2**64 - 1
# Queries for features that the card lacks, and calls with nothing to do.
_RETURN_ZERO = re.compile(
    r"wp_cuda_(is_peer|device_(get|is|set)_|context_check|unload|(stream|event|graph|graph_exec)_destroy)"
)
_NEEDS_A_CARD = re.compile(r"wp_cuda_(?!toolkit_version|compile_program)|wp_\w+_device$")


class Library:
    """Warp's native library, with the driver's methods in place of the functions that need a card."""

    def __init__(self, library, driver):
        self._library, self._driver = library, driver
        library.wp_get_error_string.restype = ctypes.c_char_p

    def __getattr__(self, name):
        # Warp sets `argtypes` on each, so they must be plain functions.
        def replacement(*arguments):
            if method := getattr(self._driver, name, None):
                values = [a.value if isinstance(a, ctypes._SimpleCData) else a for a in arguments]
                # As Warp's ContextGuard does, a call leaves its context current unless the policy restores.
                if method.__code__.co_varnames[1:2] == ("context",) and not self._driver.restores:
                    self._driver.contexts[-1] = values[0] or self._driver.contexts[-1]
                return method(*values)
            if name == "wp_get_error_string":
                return self._driver.error.encode() or self._library.wp_get_error_string()
            if _RETURN_ZERO.match(name):
                return 0
            raise NotImplementedError(f"the emulator lacks {name}")

        replaced = hasattr(Driver, name) or _NEEDS_A_CARD.match(name) or name == "wp_get_error_string"
        setattr(self, name, replacement if replaced else getattr(self._library, name))
        return getattr(self, name)


class Driver:
    """`cards` of compute capability `arch`, which share `memory` bytes, under a driver for CUDA `version`.

    Attributes:
        counts: Launches, waits, allocations, bytes copied and the machine's counters, so far.
        by_kernel: The launches and the machine's counters of each kernel.
        contexts: The stack whose last entry is current. A card's context is its ordinal plus one.
        idle: Skip kernels, to time the host alone.
    """

    def __init__(self, arch=89, version=13040, memory=8e9, cards=1):
        self.cards, self.contexts, self.restores = cards, [None], False
        self.arch, self.version, self.memory = arch, version, int(memory)
        self.machine = Machine()
        self.counts, self.by_kernel = Counter(), defaultdict(Counter)
        self.idle, self.error = False, ""
        self.used = self.pooled = 0
        self._handles = itertools.count(1)
        self._objects = {}
        self._process = os.getpid()
        self._stream, self._registered = None, set()
        # The work that each non-blocking stream has put off, and that each capturing stream has recorded.
        self._queued, self._captured = {}, {}

    @contextmanager
    def counting(self, most_blocks=None):
        """Count from zero, with sectors. Sampling `most_blocks` of each launch leaves the results wrong."""
        self.counts, self.by_kernel = Counter(), defaultdict(Counter)
        self.machine.counting, self.machine.most_blocks = True, most_blocks
        try:
            yield self.counts
        finally:
            self.machine.counting, self.machine.most_blocks = False, None
            self.counts = Counter()

    def create_non_blocking_stream(self):
        """Return the handle of a stream such as torch makes."""
        handle = next(self._handles)
        self._queued[handle] = []
        return handle

    def _keep(self, value):
        handle = next(self._handles)
        self._objects[handle] = value
        return handle

    def _submit(self, stream, work):
        stream = self._stream if stream == _CURRENT_STREAM else stream
        if stream in self._captured or stream in self._queued:
            self._captured.get(stream, self._queued.get(stream)).append(work)
        else:
            work()
        return True

    def _drain(self, stream):
        while self._queued.get(stream):
            self._queued[stream].pop(0)()

    def _wait(self, *streams):
        assert not self._captured, "waiting for the device is not permitted while a stream is capturing"
        self.counts["waits"] += 1
        for stream in streams:
            self._drain(stream)
        # The pool returns freed memory only when the host waits.
        self.pooled = self.used
        return True

    # The card

    def wp_cuda_driver_is_initialized(self):
        return self.version >= 13000

    def wp_cuda_driver_version(self):
        return self.version

    def wp_cuda_device_get_name(self, ordinal):
        return b"Emulated GPU"

    def wp_cuda_device_get_arch(self, ordinal):
        return self.arch

    def wp_cuda_device_get_max_shared_memory(self, ordinal):
        return 48 << 10

    def wp_cuda_device_get_count(self):
        return self.cards

    def wp_cuda_device_is_uva(self, *_):
        return 1

    wp_cuda_device_is_mempool_supported = wp_cuda_configure_kernel_shared_memory = wp_cuda_device_is_uva

    def wp_cuda_device_get_primary_context(self, ordinal):
        return ordinal + 1

    def wp_cuda_context_is_primary(self, current):
        return 1

    def wp_cuda_context_get_device_ordinal(self, current):
        return current - 1

    def wp_cuda_context_get_current(self):
        return self.contexts[-1]

    def wp_cuda_context_set_current(self, current):
        self.contexts[-1] = current

    def wp_cuda_context_push_current(self, current):
        self.contexts.append(current)

    def wp_cuda_context_pop_current(self):
        self.contexts.pop()

    def wp_cuda_set_context_restore_policy(self, restores):
        self.restores = restores

    # Streams. As in Warp, registrations are not counted, and nothing waits for an unregistered stream.

    def wp_cuda_stream_create(self, context, priority):
        handle = next(self._handles)
        self._registered.add(handle)
        return handle

    def wp_cuda_stream_register(self, context, stream):
        self._registered.add(stream)

    def wp_cuda_stream_unregister(self, context, stream):
        self._registered.discard(stream)
        if self._stream == stream:
            self._stream = None

    def wp_cuda_context_set_stream(self, context, stream, synchronise):
        if synchronise and self._stream in self._registered:
            self._drain(self._stream)
        self._stream = stream

    def wp_cuda_event_create(self, context, flags):
        return next(self._handles)

    def wp_cuda_stream_wait_stream(self, stream, other, *_):
        self._drain(other)

    def wp_cuda_stream_synchronize(self, stream):
        return self._wait(stream)

    def wp_cuda_context_synchronize(self, context):
        return self._wait(*self._queued)

    # Memory

    def wp_cuda_device_get_memory_info(self, ordinal, free, total):
        for pointer, value in ((free, self.memory - self.pooled), (total, self.memory)):
            if pointer:
                pointer._obj.value = value

    def wp_alloc_device_async(self, context, size, *_):
        # CUDA cannot be used in a forked child.
        if self.used + size > self.memory or os.getpid() != self._process:
            self.error = "out of memory" if os.getpid() == self._process else "initialization error"
            return None
        self.used += size
        self.pooled = max(self.pooled, self.used)
        self.counts["allocations"] += 1
        # A sampled launch leaves gaps, which must not look like faults.
        memory = np.full(size, 0 if self.machine.most_blocks or self.idle else 0xFF, np.uint8)
        return self.machine.map(memory.ctypes.data, size, memory)

    def wp_free_device_async(self, context, address, *_):
        self.used -= self.machine.unmap(address)

    def wp_memcpy_h2d(self, context, target, source, size, stream):
        self.counts["bytes_uploaded"] += size
        # The bytes are read at once, except by a graph, which keeps the address.
        data = source if self._captured else ctypes.string_at(source, size)
        return self._submit(stream, lambda: ctypes.memmove(self.machine.to_host(target, size), data, size))

    def wp_memcpy_d2h(self, context, target, source, size, stream):
        self.counts["bytes_downloaded"] += size
        self._wait(self._stream if stream == _CURRENT_STREAM else stream)
        return ctypes.memmove(target, self.machine.to_host(source, size), size)

    def wp_memcpy_d2d(self, context, target, source, size, stream):
        host = self.machine.to_host
        return self._submit(stream, lambda: ctypes.memmove(host(target, size), host(source, size), size))

    def wp_memset_device(self, context, target, value, size, stream=_CURRENT_STREAM):
        return self._submit(stream, lambda: ctypes.memset(self.machine.to_host(target, size), value, size))

    def wp_memtile_device(self, context, target, tile, size, count):
        data = ctypes.string_at(tile, size) * count
        self._submit(
            _CURRENT_STREAM, lambda: ctypes.memmove(self.machine.to_host(target, len(data)), data, len(data))
        )

    # Kernels

    def wp_cuda_load_module(self, context, path):
        assert not self._captured, "a module cannot be loaded while a stream is capturing"
        return self._keep(self.machine.load(Path(path.decode()).read_text()))

    def wp_cuda_get_kernel(self, context, module, name):
        plain_name = re.sub(r".*locals__|_[0-9a-f]{8}_cuda_kernel_\w+", "", name.decode())
        return self._keep((plain_name, self._objects[module][name.decode()]))

    def wp_cuda_launch_kernel(self, context, handle, items, most_blocks, threads, *details):
        _, _, shared, parameters, stream, _ = details
        self.counts["launches"] += 1
        if self.idle:
            return 0
        name, kernel = self._objects[handle]
        arguments = [
            (ctypes.c_char * n).from_buffer_copy(ctypes.string_at(p, n))
            for p, n in zip(parameters, kernel[1], strict=True)
        ]
        blocks = (items + threads - 1) // threads

        def run():
            fault, counts = self.machine.launch(
                kernel, arguments, min(blocks, most_blocks or blocks), threads, shared
            )
            self.counts.update(counts)
            self.by_kernel[name].update(counts, launches=1)
            if fault:
                raise RuntimeError(f"{name}: {fault}")

        self._submit(stream, run)
        return 0

    # Graphs

    def wp_cuda_stream_is_capturing(self, stream):
        return stream in self._captured

    def wp_cuda_stream_get_capture_id(self, stream):
        return stream

    def wp_cuda_graph_begin_capture(self, context, stream, *_):
        self._captured[stream] = []
        return True

    def wp_cuda_graph_end_capture(self, context, stream, graph):
        graph._obj.value = self._keep(self._captured.pop(stream))
        return True

    def wp_cuda_graph_create_exec(self, context, stream, graph, executable):
        executable._obj.value = graph
        return True

    def wp_cuda_graph_launch(self, graph, stream):
        return all(self._submit(stream, work) for work in self._objects[graph])

    @contextmanager
    def capturing(self, stream):
        """Capture a stream's work behind Warp's back, as torch does. Yields the work, to be called later."""
        self._captured[stream] = []
        try:
            yield self._captured[stream]
        finally:
            del self._captured[stream]
