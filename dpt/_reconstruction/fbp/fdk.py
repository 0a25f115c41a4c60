"""FDK for a cone beam, which is filtered back projection for a fan or a parallel beam."""

import copy
import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import numpy as np
import warp as wp
from numpy.typing import NDArray

from dpt._arguments import MAX_ELEMENTS, ceil_div
from dpt._reconstruction.boxes import Box, shape_of, whole_box
from dpt._reconstruction.checkpoints import Checkpoint
from dpt._reconstruction.fbp.backprojector import Backprojector
from dpt._reconstruction.fbp.filtering import FILTERS as FILTERS
from dpt._reconstruction.fbp.filtering import FRAME_ROWS, FilterDesign, choose_filter
from dpt._reconstruction.fbp.redundancy import classify_scan
from dpt._reconstruction.memory import Needs
from dpt._reconstruction.method import Method, Problem, Report
from dpt._reconstruction.orbit import Orbit, UnfitTrajectoryError, fit_orbit, normalise
from dpt._reconstruction.processes import ProcessGroup
from dpt._reconstruction.rebinning import Rebinning
from dpt._runtime.buffers import allocate, to_device
from dpt._runtime.threads import get_num_threads
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.volumes import GridSpec

_STEEPEST_ROLL = np.radians(10)
_BATCH_BYTES = 1 << 25
# A batch passes once over the volume, so a large volume gets larger batches, up to this share of its size.
_BATCH_SHARE = 1 / 16
_FEWEST_IN_BATCH, _MOST_IN_LARGE_BATCH = 16, 64
# Bands start and end on multiples of this, so that vectorised code treats a row alike in every band.
_ROW_ALIGNMENT = 16


def _fit_nearest_orbit(views: Sequence[View]) -> tuple[Orbit, str | None]:
    """Return the orbit, and how the views depart from it if they sway, as those of a moving object do."""
    try:
        return fit_orbit(views), None
    except UnfitTrajectoryError as departure:
        try:
            return fit_orbit(views, may_sway=True), str(departure)
        except UnfitTrajectoryError:
            raise departure from None


def design_fdk(views: Sequence[View], grid: GridSpec, window: str) -> FilterDesign:
    """Return all of FDK that does not depend on the images, or refuse a trajectory that it cannot serve."""
    try:
        orbit, departure = _fit_nearest_orbit(views)
        roll = np.arcsin(np.abs(normalise(orbit.detectors.column_steps) @ orbit.axis).max())
        if roll > _STEEPEST_ROLL:
            raise UnfitTrajectoryError(f"the detector is turned by {np.degrees(roll):.0f} degrees")
        design = FilterDesign(orbit, classify_scan(orbit, grid), grid, window)
    except UnfitTrajectoryError as reason:
        raise ContractError(
            f"method 'fdk' needs a circular orbit, but {reason}; "
            "the methods 'cgls', 'sart', 'tv' and 'poisson' serve any trajectory"
        ) from None
    if departure:
        warnings.warn(
            f"{departure}, so FDK is only approximate; the iterative methods serve any trajectory",
            stacklevel=2,
        )
    return design


class Fdk(Method):
    """Filters the views in batches, and back-projects each batch.

    Its voxels are independent, and get the same bits whichever box of the grid they are computed in.
    """

    takes = ("filter",)

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        grid, views = problem.grid, problem.views
        self._depths, self._rebinning_bytes = problem.measured.depths, 0
        if any(view.curvature for view in views):
            rebinning = Rebinning(views)
            views, self._depths = rebinning.views, rebinning.wrap(self._depths)
            self._rebinning_bytes = get_num_threads() * rebinning.count_bytes()
        self._design = design = design_fdk(views, grid, problem.options.filter)
        self._filter = choose_filter(problem.group.device)
        self._box = whole_box(grid.shape)
        pixels = math.prod(design.framed_shape(range(design.rows)))
        for_volume = min(int(_BATCH_SHARE * grid.voxels / pixels), _MOST_IN_LARGE_BATCH)
        batch = max(_FEWEST_IN_BATCH, _BATCH_BYTES // (4 * pixels), for_volume)
        self._batch = min(batch, len(problem.views), max(MAX_ELEMENTS // pixels, 1))

    def restrict(self, box: Box, group: ProcessGroup) -> "Fdk":
        """Return the method for one box of the grid, whose views `group` shares."""
        part = copy.copy(self)
        part._box, part._problem = box, replace(self._problem, group=group)
        return part

    def _find_band(self) -> range:
        """Return the detector's rows that hold the shadow of the box in every view."""
        rows, edges = self._design.rows, [(part.start, part.stop - 1) for part in self._box[::-1]]
        scaled, depths = np.moveaxis(
            self._design.matrices[:, 1:] @ np.transpose(list(product(*edges, [1]))), 1, 0
        )
        if depths.min() <= 0:
            return range(rows)
        low = np.clip((scaled / depths).min() - FRAME_ROWS - 1, 0, max(rows - _ROW_ALIGNMENT, 0))
        high = np.clip((scaled / depths).max() - FRAME_ROWS + 3, low + 1, rows)
        first, end = int(low) // _ROW_ALIGNMENT, ceil_div(int(high), _ROW_ALIGNMENT)
        return range(first * _ROW_ALIGNMENT, min(end * _ROW_ALIGNMENT, rows))

    def needs(self, *, keeps_checkpoint: bool) -> Needs:
        voxels = math.prod(shape_of(self._box))
        filtering = self._filter.needs(self._design, self._find_band(), self._batch)
        return Needs(4 * voxels + filtering.on_device, filtering.on_host + self._rebinning_bytes, voxels)

    def run(self, report: Report, checkpoint: Checkpoint | None) -> NDArray:
        problem, group, design = self._problem, self._problem.group, self._design
        shape, band = shape_of(self._box), self._find_band()
        if group.device.is_cpu:
            # NumPy asks for huge pages, which lines that cross hundreds of planes need.
            volume = to_device(np.full(shape, 0, np.float32), group.device)
        else:
            volume = allocate(math.prod(shape), wp.float32, group.device, zeroed=True)

        def fetch() -> NDArray:
            return volume.numpy().reshape(shape)

        if share := range(group.rank, len(problem.views), group.size):
            projector = Backprojector(
                problem.grid.shape,
                design.matrices[share],
                design.framed_shape(range(design.rows)),
                box=self._box,
                rows=range(band.start, band.stop + 2 * FRAME_ROWS),
                device=group.device,
                backend=problem.backend,
            )
            filtering = self._filter(design, band, min(self._batch, len(share)), group.device)
            for first in range(0, len(share), self._batch):
                batch = share[first : first + self._batch]
                images = filtering.apply(self._depths, batch)
                projector.add(images, first, len(batch), out_volume=volume)
                report(first + len(batch), len(share), None, fetch)
        group.all_reduce(volume)
        return fetch()
