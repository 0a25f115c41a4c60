"""The CPU thread pool. A Warp launch uses one core but releases the GIL, so launches are run side by side."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

from dpt._arguments import whole_number

_MOST_THREADS = 1024
_size: int | None = None
_pool: ThreadPoolExecutor | None = None
_lock = threading.Lock()


def get_num_threads() -> int:
    """Return the number of CPU threads: as set, else `DPT_NUM_THREADS`, else the cores available."""
    if _size is not None:
        return _size
    setting = os.environ.get("DPT_NUM_THREADS", "").strip()
    if setting:
        number = int(setting) if setting.isdecimal() else setting
        return whole_number("DPT_NUM_THREADS", number, most=_MOST_THREADS)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def set_num_threads(count: int | None) -> None:
    """Set the number of CPU threads, or restore the default with None. Results do not depend on it."""
    global _size
    _size = None if count is None else whole_number("count", count, most=_MOST_THREADS)


def run_on_threads(task: Callable[[int], object], threads: int) -> None:
    """Call `task(0)` to `task(threads - 1)` side by side, and return when all have ended."""
    global _pool
    with _lock:
        if _pool is None:
            # Threads start on demand, so the bound costs nothing.
            _pool = ThreadPoolExecutor(_MOST_THREADS, thread_name_prefix="dpt")
        others = [_pool.submit(task, index) for index in range(1, threads)]
    try:
        task(0)
    finally:
        # Even after Ctrl-C, no kernel may outlive the buffers that it writes.
        try:
            wait(others)
        except KeyboardInterrupt:
            wait(others)
            raise
    for other in others:
        other.result()


def _forget_pool() -> None:
    """A forked child inherits the pool but none of its threads."""
    global _pool, _lock
    _pool, _lock = None, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_pool)
