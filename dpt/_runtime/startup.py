"""Starting Warp and loading kernels, without chatter, and safely beside threads that fork."""

import logging
import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import warp as wp
from warp._src import codegen, context

_log = logging.getLogger("dpt")
_lock = threading.RLock()
_NO_DRIVER = b"Could not find or load the NVIDIA CUDA driver"
_MOVE_CACHE = "set WARP_CACHE_PATH to a folder that can be written"
_said_compiling = False
_forked_after_start = False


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
def hide_native_messages(containing: bytes = b"") -> Iterator[None]:
    """Drop the lines that Warp's C++ writes to stderr and that hold `containing`."""
    if sys.__stderr__ is None:
        yield
        return
    with _lock, tempfile.TemporaryFile() as captured:
        sys.__stderr__.flush()
        original = os.dup(2)
        os.dup2(captured.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original, 2)
            os.close(original)
            captured.seek(0)
            os.write(2, b"".join(line for line in captured if containing not in line))


def start_warp() -> None:
    if context.runtime is not None:
        return
    with _lock, _warnings_only(), hide_native_messages(_NO_DRIVER):
        try:
            wp.init()
        except OSError as error:
            raise OSError(f"the kernel cache cannot be created ({error}); {_MOVE_CACHE}") from error


def forked_after_start() -> bool:
    """Return whether this process is a fork of one in which Warp had started."""
    return _forked_after_start


def load_kernel(kernel: wp.Kernel, device: wp.Device, lanes: int) -> None:
    """Compile or load a kernel now, so that a launch does neither. The first compilation is logged."""
    global _said_compiling
    with _lock, _warnings_only():
        cache = Path(wp.config.kernel_cache_dir or "")
        folder = cache / kernel.module.get_module_identifier(lanes)
        was_cached = folder.exists()
        if not _said_compiling and not was_cached:
            _said_compiling = True
            _log.info("Compiling kernels for this machine. Later runs take them from a cache.")
        try:
            kernel.module.load(device, lanes)
        except OSError as error:
            raise OSError(f"the kernel cache in {cache} cannot be used ({error}); {_MOVE_CACHE}") from error
        except Exception as error:
            # Warp reports a file that it cannot load with a bare Exception.
            if not was_cached:
                raise
            raise OSError(
                f"a cached kernel cannot be loaded ({error}); delete {cache} and try again"
            ) from error


def load_side_by_side(kernels: list[wp.Kernel], device: wp.Device, lanes: int, threads: int) -> None:
    with _lock, _warnings_only():
        wp.force_load(device, [kernel.module for kernel in kernels], lanes, threads)


def _hold_locks() -> None:
    """A fork waits for any compilation, since the child would inherit its locks but not its thread."""
    _lock.acquire()
    codegen._codegen_lock.acquire()


def _release_locks() -> None:
    codegen._codegen_lock.release()
    _lock.release()


def _enter_child() -> None:
    global _forked_after_start
    _forked_after_start = context.runtime is not None
    _release_locks()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_hold_locks, after_in_parent=_release_locks, after_in_child=_enter_child)
