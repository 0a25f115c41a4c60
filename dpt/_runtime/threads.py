"""The CPU thread pool. A Warp launch uses one core but releases the GIL, so launches are run side by side."""

import math
import os
import threading
from collections.abc import Callable
from queue import SimpleQueue

from dpt._arguments import whole_number
from dpt._limits import Limit
from dpt._runtime.quotas import cores_in_quota

_size: int | None = None


def get_num_threads() -> int:
    """Return the number of CPU threads: as set, else `DPT_NUM_THREADS`, else the cores available.

    A container's CPU quota counts as a limit on the cores.
    """
    if _size is not None:
        return _size
    setting = os.environ.get("DPT_NUM_THREADS", "").strip()
    if setting:
        number = int(setting) if setting.isdecimal() else setting
        return whole_number("DPT_NUM_THREADS", number, most=Limit.THREADS.most)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(cores, cores_in_quota()))


def set_num_threads(count: int | None) -> None:
    """Set the number of CPU threads, or restore the default with None. Results do not depend on it."""
    global _size
    _size = None if count is None else whole_number("count", count, most=Limit.THREADS.most)


class _Worker:
    """A thread that runs one task at a time.

    `concurrent.futures` would refuse tasks once the main thread has ended, and takes longer to wake.
    """

    def __init__(self) -> None:
        self._tasks: SimpleQueue[tuple[Callable[[int], object], int]] = SimpleQueue()
        self._ended: SimpleQueue[None] = SimpleQueue()
        self._busy = False
        self.error: BaseException | None = None
        try:
            threading.Thread(target=self._serve, name="dpt", daemon=True).start()
        except RuntimeError as error:
            raise OSError(
                f"no thread can be started ({error}); set DPT_NUM_THREADS=1, or raise the process limit"
            ) from error

    def start(self, task: Callable[[int], object], index: int) -> None:
        self._busy, self.error = True, None
        self._tasks.put((task, index))

    def wait(self) -> None:
        # The flag, not the message, says that the task has ended, so an interrupted wait can be repeated.
        while self._busy:
            self._ended.get()
        while not self._ended.empty():
            self._ended.get()

    def _serve(self) -> None:
        while True:
            task, index = self._tasks.get()
            try:
                task(index)
            except BaseException as error:
                self.error = error
            # An idle worker must not keep the task's buffers alive.
            del task
            self._busy = False
            self._ended.put(None)


_idle: list[_Worker] = []


def _take_worker() -> _Worker:
    try:
        return _idle.pop()
    except IndexError:
        return _Worker()


def run_on_threads(
    task: Callable[[int], object],
    threads: int,
    *,
    cancel: Callable[[], None] = lambda: None,
    lengthy: bool = False,
) -> None:
    """Call `task(0)` to `task(threads - 1)` side by side, and return when all have ended.

    Args:
        task: What each thread does.
        threads: How many there are.
        cancel: Makes the tasks end soon. It is called on Ctrl-C, and when the caller's own task fails.
        lengthy: A task may stay in one kernel for long, where Python cannot see Ctrl-C. The main thread
            then takes no task, and only waits.
    """
    first = 0 if lengthy and threading.current_thread() is threading.main_thread() else 1
    workers: list[_Worker] = []
    try:
        workers.extend(_take_worker() for _ in range(first, threads))
        for index, worker in enumerate(workers, first):
            worker.start(task, index)
        if first:
            task(0)
        for worker in workers:
            worker.wait()
    except BaseException:
        cancel()
        # No kernel may outlive the buffers that it writes.
        for worker in workers:
            worker.wait()
        _idle.extend(workers)
        raise
    errors = [worker.error for worker in workers if worker.error is not None]
    _idle.extend(workers)
    if errors:
        raise errors[0]


if hasattr(os, "register_at_fork"):
    # A forked child inherits the workers but none of their threads.
    os.register_at_fork(after_in_child=_idle.clear)
