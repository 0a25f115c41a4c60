"""Ordering the rows of a workspace's entries, on each kind of back end."""

from collections.abc import Callable

import warp as wp

from dpt._arguments import ceil_div
from dpt._runtime.launcher import Launcher
from dpt._runtime.threads import get_num_threads
from dpt.kernels.h0_sorting import merge_runs, simd_order_kernel

# Entries that make it worth waking another thread.
_GRAIN = 4096


class Sorter:
    """Merge sort with a thread for each entry: the cuda and portable back ends.

    Attributes:
        entries: `rows` rows of `slots` pairs (payload, key). It may be another array after each call.
    """

    _make_kernel = staticmethod(lambda: merge_runs)

    def __init__(self, rows: int, slots: int, run: Launcher, allocate: Callable) -> None:
        self._rows, self._slots, self._run, self._kernel = rows, slots, run, self._make_kernel()
        self.entries, self._spare = (allocate(rows * slots, wp.vec2l) for _ in range(2))
        self._whole_row = 1 << (slots - 1).bit_length()
        run.load(self._kernel)

    def halve(self, width: int) -> None:
        """Move the lesser entries of each run of `width`, a power of two, into the run's first half."""
        for level in range(width.bit_length() - 1):
            arguments = (self.entries, self._slots, 1 << level, self._spare)
            self._run.each(self._kernel, self.entries.size, *arguments, grain=_GRAIN)
            self.entries, self._spare = self._spare, self.entries

    def sort(self) -> None:
        """Sort each row."""
        self.halve(self._whole_row)


class SimdSorter(Sorter):
    """Selection, and a merge sort of each part once there are parts for all threads."""

    _make_kernel = staticmethod(simd_order_kernel)

    def halve(self, width: int) -> None:
        self._order(width, None)

    def sort(self) -> None:
        width = self._whole_row
        while width > max(_GRAIN, self.entries.size // (2 * get_num_threads())):
            self.halve(width)
            width //= 2
        self._order(width, self._spare)

    def _order(self, width: int, spare: wp.array | None) -> None:
        together = max(_GRAIN // width, 1)
        jobs = ceil_div(self._rows * ceil_div(self._slots, width), together)
        self._run.workers(self._kernel, jobs, self.entries, spare, self._slots, width, together)
