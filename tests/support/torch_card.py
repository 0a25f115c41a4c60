"""Lending CPU tensors to the emulated card, since the tests' torch is built without CUDA."""

import ctypes
from contextlib import contextmanager

import torch
import warp as wp

from dpt.torch import _bridge


class LentCard:
    """Stands in for the bridge's `devices`: every tensor counts as one on `cuda:0`.

    torch's own operations still run at once, on the CPU. They are neither put off nor captured.
    """

    def __init__(self, driver):
        self.driver, self.stream = driver, 0
        self._capturing, self._addresses, self._kept = False, {}, []

    def name(self, device):
        return "cuda:0"

    def current_stream(self, device):
        return self.stream

    def is_capturing(self, device):
        return self._capturing

    def address(self, tensor):
        # torch's allocator keeps memory for a graph, and reuses it only in the order of its stream.
        if self.stream:
            self._kept.append(tensor)
        extent = tensor.data_ptr(), tensor.nbytes
        if extent not in self._addresses:
            self._addresses[extent] = self.driver.machine.map(*extent, None)
        return self._addresses[extent]

    def as_tensor(self, array):
        memory = (ctypes.c_char * array.capacity).from_address(
            self.driver.machine.to_host(array.ptr, array.capacity)
        )
        memory.owner = array
        return torch.frombuffer(memory, dtype=wp.dtype_to_torch(array.dtype)).view(array.shape)

    @contextmanager
    def installed(self):
        original, _bridge.devices = _bridge.devices, self
        try:
            yield self
        finally:
            _bridge.devices = original

    @contextmanager
    def on_stream(self, handle=None):
        """Make a non-blocking stream current, as `torch.cuda.stream` does."""
        previous, self.stream = self.stream, handle or self.driver.create_non_blocking_stream()
        try:
            yield self.stream
        finally:
            self.stream = previous

    def synchronize(self):
        self.driver.wp_cuda_context_synchronize(None)

    @contextmanager
    def graph(self, handle=None):
        """Capture on a side stream after a wait, as `torch.cuda.graph` does. Yields the replay function."""
        self.synchronize()
        with self.on_stream(handle) as stream, self.driver.capturing(stream) as work:
            self._capturing = True
            try:
                yield lambda: [step() for step in work]
            finally:
                self._capturing = False
