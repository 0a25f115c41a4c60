"""The fixed-order FP64 tree that sums the partials of poses and views."""

import warp as wp

from dpt._arguments import ceil_div
from dpt._runtime.workspace import Workspace
from dpt.kernels.reductions import GROUP, sum_groups


class ReductionTree:
    """Sums `views` runs of `per_view` rows of twelve numbers: into one row per view, and those into one."""

    def __init__(self, views: int, per_view: int, workspace: Workspace) -> None:
        self.leaves = workspace._scratch((views * per_view, 12), wp.float64)
        self._run, self._levels = workspace._run, []
        for runs, length in ((views, per_view), (1, views)):
            while length > 1:
                groups = ceil_div(length, GROUP)
                self._levels.append((length, workspace._scratch((runs * groups, 12), wp.float64)))
                length = groups

    def reduce(self, count: int) -> wp.array:
        """Return the leaves' sums (count, 12), where `count` is 1 or the number of views."""
        rows = self.leaves
        for segment, sums in self._levels:
            if len(rows) > count:
                self._run.blocks(sum_groups, len(sums), GROUP, rows, segment, sums)
                rows = sums
        return rows
