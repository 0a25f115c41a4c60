"""The iterative methods as the planner sees them."""

import logging
from dataclasses import replace

import numpy as np

from dpt._reconstruction.boxes import Box, whole_box
from dpt._reconstruction.field_of_view import extend_rays
from dpt._reconstruction.iterative.held_out import choose_regularisation
from dpt._reconstruction.iterative.regions import CoarsePass, Region, choose_coarsening
from dpt._reconstruction.iterative.solving import Solve
from dpt._reconstruction.iterative.surroundings import Surroundings, survey
from dpt._reconstruction.method import Method, Part, Task
from dpt._solvers.group import ProcessGroup
from dpt.contracts import GeometryNotice, warn

# The regularisation of a large grid is chosen on a slab of this many voxels, or of this many planes.
_SAMPLE_VOXELS, _SAMPLE_PLANES = 1 << 20, 8
_WIDE = "The object is wider than the detector, so the result's level rests on an estimate of its outline."
_UNPLACED = (
    "the rays cross matter outside the grid, which will pile up inside it, and the views cover too few "
    "directions to place it; use a grid that holds the object, or set `region_of_interest`"
)


class Iterative(Method):
    """An iterative method. It looks at the scan for what lies outside the grid when it is made."""

    is_exact_in_boxes = False

    def __init__(self, task: Task) -> None:
        task = replace(task, scan=replace(task.scan, views=tuple(extend_rays(task.views, task.grid))))
        super().__init__(task)
        self.surroundings = Surroundings.of_grid(task)
        self._coarse_passes: dict[tuple[int, int], CoarsePass] = {}
        is_region, support = task.options.region_of_interest, task.priors.support
        # The object ends inside the grid if its support does. A single slice has no faces above and below.
        faces = (support().take([0, -1], n) for n in range(3) if support and task.grid.shape[n] > 1)
        if (not support or any(map(np.any, faces))) if is_region is None else is_region:
            found = survey(task)
            if is_region or (found.has_matter and found.is_all_round):
                self.surroundings, self.coarsening = found, choose_coarsening(task, found)
                if found.envelope and task.group.rank == 0:
                    logging.getLogger("dpt").info(_WIDE)
            elif found.has_matter:
                warn(GeometryNotice(_UNPLACED))
        self._is_region = bool(self.coarsening)

    def settle(self, axis: int, regularisation: float | None = None) -> float:
        factor = self._task.options.regularisation if regularisation is None else regularisation
        if factor is None:
            factor = choose_regularisation(self._take_sample(axis), self.surroundings.pixel_mm)
            if self._task.group.rank == 0:
                logging.getLogger("dpt").info("Held-out views chose a regularisation of %.3g.", factor)
        self._task = replace(self._task, options=replace(self._task.options, regularisation=factor))
        return factor

    def _take_sample(self, axis: int) -> Task:
        """Return the task, or a slab from the middle of its matter. Memory thins it only if it must."""
        task, box, budget = self._task, whole_box(self._task.grid.shape), self._task.measure_budget()
        planes = task.grid.shape[axis]
        thickness = max(_SAMPLE_PLANES, planes * _SAMPLE_VOXELS // task.grid.voxels)

        def fits(part: Part) -> bool:
            return not task.group.total(budget.find_shortage(part.needs(keeps_checkpoint=False)) is not None)

        if planes <= 2 * thickness and fits(whole := self.restrict_whole()):
            return whole.task
        coarse = self._prepare_coarse_pass(task, max(self.choose_coarsening_for_slabs(), 2))
        masses = np.cumsum(np.moveaxis(coarse.values, axis, 0).sum(axis=(1, 2)))
        median = np.searchsorted(masses, masses[-1] / 2) + 0.5
        middle = median * coarse.ratios[axis] + coarse.surroundings.low[axis]
        while True:
            thickness = min(thickness, planes)
            first = int(np.clip(middle - thickness / 2, 0, planes - thickness))
            slab = Region(task, (*box[:axis], slice(first, first + thickness), *box[axis + 1 :]), coarse)
            if thickness == 1 or fits(slab):
                return slab.task
            thickness //= 2

    def choose_coarsening_for_slabs(self) -> int:
        return self.coarsening or choose_coarsening(self._task, self.surroundings)

    def _prepare_coarse_pass(self, task: Task, coarsening: int) -> CoarsePass:
        if (key := (coarsening, task.group.size)) not in self._coarse_passes:
            self._coarse_passes[key] = CoarsePass(task, self.surroundings, coarsening)
        return self._coarse_passes[key]

    def restrict(self, box: Box, group: ProcessGroup) -> Solve | Region:
        task = replace(self._task, group=group)
        if not self.coarsening:
            return Solve(task)
        coarse = self._prepare_coarse_pass(task, self.coarsening)
        # A slab starts as the whole grid would, since a method that stops early remembers its start.
        return Region(task, box, coarse, starts_empty=not self._is_region)

    def restrict_whole(self) -> Solve | Region:
        """Return the work on the whole grid, whatever coarsening slabs have been given."""
        task = self._task
        return self.restrict(whole_box(task.grid.shape), task.group) if self._is_region else Solve(task)
