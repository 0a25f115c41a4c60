"""Starting Warp, resolving devices and streams, and loading kernels, all without chatter."""

import logging
import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import warp as wp
from warp._src import context

from dpt.backends import Backend
from dpt.contracts import ContractError

DeviceLike = wp.Device | str | None

_log = logging.getLogger("dpt")
_lock = threading.RLock()
_NO_DRIVER = b"Could not find or load the NVIDIA CUDA driver"
_said_compiling = False


@contextmanager
def _warnings_only() -> Iterator[None]:
    """Hold back Warp's banner and load times, unless the user has turned on its debugging."""
    level = wp.config.log_level
    if level == wp.LOG_INFO:
        wp.config.log_level = wp.LOG_WARNING
    try:
        yield
    finally:
        wp.config.log_level = level


@contextmanager
def _without_driver_warning() -> Iterator[None]:
    """Drop the one line that Warp's C++ writes to stderr on a machine without a GPU."""
    if sys.__stderr__ is None:
        yield
        return
    sys.__stderr__.flush()
    original = os.dup(2)
    with tempfile.TemporaryFile() as captured:
        os.dup2(captured.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original, 2)
            os.close(original)
            captured.seek(0)
            os.write(2, b"".join(line for line in captured if _NO_DRIVER not in line))


def start_warp() -> None:
    with _lock:
        if context.runtime is None:
            with _warnings_only(), _without_driver_warning():
                wp.init()


def active_tape() -> wp.Tape | None:
    """Return the tape whose `with` block is open. Warp has no public way to ask."""
    return context.runtime.tape if context.runtime is not None else None


def resolve_device(
    device: DeviceLike = None, stream: wp.Stream | None = None, backend: Backend | str | None = None
) -> wp.Device:
    """Return the device named; else the stream's; else the CPU for a CPU back end; else CUDA if present."""
    start_warp()
    if stream is not None and not isinstance(stream, wp.Stream):
        raise ContractError(f"stream is a {type(stream).__name__}; a wp.Stream or None is needed")
    if device is None:
        if stream is not None:
            return stream.device
        device = "cuda" if wp.is_cuda_available() and backend in (None, Backend.CUDA) else "cpu"
    try:
        resolved = wp.get_device(device)
    except (ValueError, RuntimeError, TypeError):
        present = ", ".join(str(known) for known in wp.get_devices())
        raise ContractError(f"device is {device!r}; this machine has {present}") from None
    if stream is not None and stream.device != resolved:
        raise ContractError(f"stream is on {stream.device}; a stream on {resolved} is needed")
    return resolved


def free_memory(device: wp.Device) -> int:
    """Return the bytes that can still be allocated on a device."""
    if device.is_cuda:
        # Warp's pool keeps freed memory, and counts it as used, until the host waits for the device.
        wp.synchronize_device(device)
    return device.free_memory


def load_kernel(kernel: wp.Kernel, device: wp.Device, lanes: int) -> None:
    """Compile or load a kernel now, so that a launch does neither. The first compilation is logged."""
    global _said_compiling
    with _lock, _warnings_only():
        cached = Path(wp.config.kernel_cache_dir or "") / kernel.module.get_module_identifier(lanes)
        if not _said_compiling and not cached.exists():
            _said_compiling = True
            _log.info("Compiling kernels for this machine. Later runs take them from a cache.")
        kernel.module.load(device, lanes)
