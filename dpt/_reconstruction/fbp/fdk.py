"""Filtered back projection as a method: FDK on a circle, and its kin on a helix or on stacked circles."""

import copy
import math
from dataclasses import replace

import numpy as np
import warp as wp
from numpy.typing import NDArray

from dpt._arguments import MAX_ELEMENTS, ceil_div
from dpt._reconstruction.boxes import Box, shape_of, whole_box
from dpt._reconstruction.checkpoints import Checkpoint
from dpt._reconstruction.fbp.backprojector import Backprojector, whole_scan_bytes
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
_MOST_IN_LARGE_BATCH = 64
# The back projector takes this many views at a time.
_VIEW_GROUP = 16


class Fdk(Method):
    """Filters the views in batches, and back-projects each batch.

    Its voxels are independent, and get the same bits whichever box of the grid they are computed in.
    """

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._design = design = FdkDesign(
            task.scan.trajectory, task.grid, task.options.filter, task.scan.depths
        )
        self._box = whole_box(task.grid.shape)
        framed = design.framed_shape(range(design.views.rows))
        pixels, scene = math.prod(framed), (task.grid.shape, design.matrices, framed)
        self._scratch = whole_scan_bytes(
            *scene, table=design.table, device=task.group.device, backend=task.backend
        )
        for_volume = min(int(_BATCH_SHARE * task.grid.voxels / pixels), _MOST_IN_LARGE_BATCH)
        batch = _VIEW_GROUP * ceil_div(max(_BATCH_BYTES // (4 * pixels), for_volume, 1), _VIEW_GROUP)
        self._batch = min(
            len(design.views), MAX_ELEMENTS if self._scratch else min(batch, MAX_ELEMENTS // pixels or 1)
        )

    def restrict(self, box: Box, group: ProcessGroup) -> "Fdk":
        """Return the method for one box of the grid, whose views `group` shares."""
        part = copy.copy(self)
        part._box, part._task = box, replace(self._task, group=group)
        return part

    def needs(self, *, keeps_checkpoint: bool) -> Needs:
        voxels = math.prod(shape_of(self._box))
        design, band = self._design, self._design.find_shadow(self._box)[1]
        filtering = Filter.needs(design, band, self._batch, self._task.group.device)
        # The tables of a batch, and the arrays that they are made from.
        tables = (
            4 * self._batch * math.prod(design.table[:2]) * design.framed_shape(band)[1]
            if design.table
            else 0
        )
        on_host, pixels = filtering.on_host + 4 * tables + self._scratch, math.prod(design.framed_shape(band))
        return Needs(
            4 * voxels + filtering.on_device + tables,
            on_host,
            max(voxels, self._batch * pixels * bool(self._scratch)),
        )

    def run(self, report: Report, checkpoint: Checkpoint | None) -> NDArray:
        group, design, count = self._task.group, self._design, len(self._design.views)
        shape, (sees, band) = shape_of(self._box), design.find_shadow(self._box)
        if group.device.is_cpu:
            # NumPy asks for huge pages, which lines that cross hundreds of planes need.
            volume = to_device(np.full(shape, 0, np.float32), group.device)
        else:
            volume = allocate(math.prod(shape), wp.float32, group.device, zeroed=True)

        def fetch() -> NDArray:
            return volume.numpy().reshape(shape)

        def read(views: range) -> wp.array:
            rows = design.widen(band)
            block = design.depths[views.start : views.stop, rows.start : rows.stop]
            return to_device(np.asarray(block, np.float32), group.device)

        if share := range(count * group.rank // group.size, count * (group.rank + 1) // group.size):
            projector = Backprojector(
                design.grid.shape,
                design.matrices,
                design.framed_shape(range(design.views.rows)),
                box=self._box,
                rows=range(band.start, band.stop + 2 * FRAME_ROWS),
                table=design.table,
                field=design.weights.field.disc,
                device=group.device,
                backend=self._task.backend,
            )
            filtering = Filter(design, band, min(self._batch, len(share)), projector._run)
            for first in range(0, len(share), self._batch):
                batch = share[first : first + self._batch]
                if sees[batch.start : batch.stop].any():
                    filtering.apply(read, batch)
                    weights = to_device(design.tabulate(batch, band), group.device) if design.table else None
                    images = filtering.images(len(batch))
                    projector.add(images, batch.start, len(batch), weights=weights, out_volume=volume)
                report(first + len(batch), len(share), None, fetch)
        group.all_reduce(volume)
        return self.clear_outside(fetch(), self._box)

    def clear_outside(self, values: NDArray, box: Box) -> NDArray:
        """Set the voxels of a box that lie outside the field of view to zero, and return its values."""
        for planes, outside in self._design.weights.field.find_outside(box):
            np.copyto(values[planes], 0, where=outside)
        return values
