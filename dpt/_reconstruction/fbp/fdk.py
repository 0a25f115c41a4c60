"""FDK for a cone beam, which is filtered back projection for a fan or a parallel beam."""

import copy
import math
from dataclasses import replace
from itertools import product

import numpy as np
import warp as wp
from numpy.typing import NDArray

from dpt._arguments import MAX_ELEMENTS, ceil_div
from dpt._reconstruction.boxes import Box, shape_of, whole_box
from dpt._reconstruction.checkpoints import Checkpoint
from dpt._reconstruction.fbp.backprojector import Backprojector
from dpt._reconstruction.fbp.design import FILTERS as FILTERS
from dpt._reconstruction.fbp.design import FRAME_ROWS, FdkDesign
from dpt._reconstruction.fbp.filtering import Filter
from dpt._reconstruction.memory import Needs
from dpt._reconstruction.method import Method, Report, Task
from dpt._runtime.buffers import allocate, to_device
from dpt._solvers.group import ProcessGroup

_BATCH_BYTES = 1 << 25
# A batch passes once over the volume, so a large volume gets larger batches, up to this share of its size.
_BATCH_SHARE = 1 / 16
_FEWEST_IN_BATCH, _MOST_IN_LARGE_BATCH = 16, 64
# Bands start and end on multiples of this, so that vectorised code treats a row alike in every band.
_ROW_ALIGNMENT = 16


class Fdk(Method):
    """Filters the views in batches, and back-projects each batch.

    Its voxels are independent, and get the same bits whichever box of the grid they are computed in.
    """

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._design = design = FdkDesign(task.scan.trajectory, task.grid, task.options.filter)
        self._depths, self._box = design.lay_out(task.scan.depths), whole_box(task.grid.shape)
        pixels = math.prod(design.framed_shape(range(design.views.rows)))
        for_volume = min(int(_BATCH_SHARE * task.grid.voxels / pixels), _MOST_IN_LARGE_BATCH)
        batch = max(_FEWEST_IN_BATCH, _BATCH_BYTES // (4 * pixels), for_volume)
        self._batch = min(batch, len(design.views), max(MAX_ELEMENTS // pixels, 1))

    def restrict(self, box: Box, group: ProcessGroup) -> "Fdk":
        """Return the method for one box of the grid, whose views `group` shares."""
        part = copy.copy(self)
        part._box, part._task = box, replace(self._task, group=group)
        return part

    def _find_band(self) -> range:
        """Return the detector's rows that hold the shadow of the box in every view."""
        rows, edges = self._design.views.rows, [(part.start, part.stop - 1) for part in self._box[::-1]]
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
        filtering = Filter.needs(self._design, self._find_band(), self._batch, self._task.group.device)
        return Needs(4 * voxels + filtering.on_device, filtering.on_host, voxels)

    def run(self, report: Report, checkpoint: Checkpoint | None) -> NDArray:
        group, design, count = self._task.group, self._design, len(self._design.views)
        shape, band = shape_of(self._box), self._find_band()
        if group.device.is_cpu:
            # NumPy asks for huge pages, which lines that cross hundreds of planes need.
            volume = to_device(np.full(shape, 0, np.float32), group.device)
        else:
            volume = allocate(math.prod(shape), wp.float32, group.device, zeroed=True)

        def fetch() -> NDArray:
            return volume.numpy().reshape(shape)

        def read(views: range) -> wp.array:
            rows = design.widen(band)
            block = self._depths[views.start : views.stop, rows.start : rows.stop]
            return to_device(np.asarray(block, np.float32), group.device)

        if share := range(count * group.rank // group.size, count * (group.rank + 1) // group.size):
            projector = Backprojector(
                design.grid.shape,
                design.matrices,
                design.framed_shape(range(design.views.rows)),
                box=self._box,
                rows=range(band.start, band.stop + 2 * FRAME_ROWS),
                device=group.device,
                backend=self._task.backend,
            )
            filtering = Filter(design, band, min(self._batch, len(share)), projector._run)
            for first in range(0, len(share), self._batch):
                batch = share[first : first + self._batch]
                filtering.apply(read, batch)
                projector.add(filtering.images(len(batch)), batch.start, len(batch), out_volume=volume)
                report(first + len(batch), len(share), None, fetch)
        group.all_reduce(volume)
        return fetch()
