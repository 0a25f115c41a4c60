"""The fixed-order FP64 tree that sums pose partials."""

from collections.abc import Callable

import warp as wp

from dpt._arguments import ceil_div
from dpt._runtime.launcher import Launcher
from dpt.kernels.reductions import GROUP, sum_groups


class ReductionTree:
    """Sums `views` runs of `per_view` rows of twelve numbers: into one row per view, and those into one."""

    def __init__(
        self, views: int, per_view: int, allocate: Callable[[tuple[int, int], type], wp.array]
    ) -> None:
        self.leaves = allocate((views * per_view, 12), wp.float64)
        self._within_views = self._levels(views, per_view, allocate)
        self._across_views = self._levels(1, views if per_view else 0, allocate)

    @staticmethod
    def _levels(
        runs: int, length: int, allocate: Callable[[tuple[int, int], type], wp.array]
    ) -> list[tuple[int, wp.array]]:
        levels = []
        while length > 1:
            groups = ceil_div(length, GROUP)
            levels.append((length, allocate((runs * groups, 12), wp.float64)))
            length = groups
        return levels

    def reduce(self, run: Launcher, *, per_view: bool) -> wp.array:
        """Return the sums of the leaves, (views, 12) or (1, 12)."""
        rows = self.leaves
        for segment, sums in self._within_views + ([] if per_view else self._across_views):
            run.blocks(sum_groups, sums.shape[0], GROUP, rows, segment, sums)
            rows = sums
        return rows
