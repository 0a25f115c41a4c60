"""Filtered back projection as a method: FDK on a circle, and its kin on a helix or on stacked circles."""

from __future__ import annotations

import copy
import math
from dataclasses import replace

import numpy as np
import warp as wp
from numpy.typing import NDArray

from dpt._arguments import MAX_ELEMENTS, ceil_div
from dpt._reconstruction.boxes import Box, shape_of, whole_box
from dpt._reconstruction.checkpoints import Checkpoint
from dpt._reconstruction.fbp.backprojector import choose_backend
from dpt._reconstruction.fbp.design import FdkDesign
from dpt._reconstruction.fbp.filtering import FilteredProjector
from dpt._reconstruction.fbp.fourier import PlaneGeometry, clear
from dpt._reconstruction.memory import Needs
from dpt._reconstruction.method import Method, Report, Task
from dpt._runtime.buffers import allocate, to_device
from dpt._solvers.group import ProcessGroup
from dpt.backends import Backend

_BATCH_BYTES = 1 << 25
# A batch passes once over the volume, so a large volume gets larger batches, up to this share of its size.
_BATCH_SHARE = 1 / 16
_MOST_IN_LARGE_BATCH = 64
# The back projector takes this many views at a time.
_VIEW_GROUP = 16


def plan_batches(design: FdkDesign, device: wp.Device, backend: Backend | str | None) -> tuple[int, int]:
    """Return the views in a batch, and the bytes of the Fourier method's scratch if that is chosen."""
    framed, count = design.framed_shape(range(design.views.rows)), len(design.views)
    planes, pixels = PlaneGeometry(design.grid.shape, design.matrices, framed[0]), math.prod(framed)
    if choose_backend(planes, device, backend, has_window=bool(design.window)).backend is Backend.FOURIER:
        # It transforms every plane once for each batch.
        return count, planes.count_bytes()
    for_volume = min(int(_BATCH_SHARE * design.grid.voxels / pixels), _MOST_IN_LARGE_BATCH)
    batch = _VIEW_GROUP * ceil_div(max(_BATCH_BYTES // (4 * pixels), for_volume, 1), _VIEW_GROUP)
    return min(count, batch, MAX_ELEMENTS // pixels or 1), 0


class Fdk(Method):
    """Filters the views in batches, and back-projects each batch.

    Its voxels are independent, and get the same bits whichever box of the grid they are computed in.
    """

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._design = FdkDesign(task.scan.trajectory, task.grid, task.options.filter, task.scan)
        self._box, self.guesses_columns = whole_box(task.grid.shape), self._design.has_rods
        self._batch, self._scratch = plan_batches(self._design, task.group.device, task.backend)

    def restrict(self, box: Box, group: ProcessGroup) -> Fdk:
        """Return the method for one box of the grid, whose views `group` shares."""
        part = copy.copy(self)
        part._box, part._task = box, replace(self._task, group=group)
        return part

    def needs(self, *, keeps_checkpoint: bool) -> Needs:
        voxels = math.prod(shape_of(self._box))
        design, band = self._design, self._design.find_shadow(self._box)[1]
        filtering = FilteredProjector.needs(design, band, self._batch, self._task.group.device)
        on_device = 4 * voxels + filtering.on_device + (design.window.bounds.nbytes if design.window else 0)
        pixels = self._batch * math.prod(design.framed_shape(band)) if self._scratch else 0
        return Needs(on_device, filtering.on_host + self._scratch, max(voxels, pixels))

    def run(self, report: Report, checkpoint: Checkpoint | None) -> NDArray:
        group, design, count = self._task.group, self._design, len(self._design.views)
        shape, (sees, band) = shape_of(self._box), design.find_shadow(self._box)
        if group.device.is_cpu:
            # NumPy asks for huge pages, which lines that cross hundreds of planes need.
            volume = to_device(clear(np.empty(shape, np.float32)), group.device)
        else:
            volume = allocate(math.prod(shape), wp.float32, group.device, zeroed=True)

        def fetch() -> NDArray:
            return volume.numpy().reshape(shape)

        def read(views: range) -> wp.array:
            rows = design.widen(band)
            block = design.depths.part(*np.s_[views.start : views.stop, rows.start : rows.stop, :])
            return to_device(np.asarray(block, np.float32), group.device)

        if share := range(count * group.rank // group.size, count * (group.rank + 1) // group.size):
            where = {"box": self._box, "device": group.device, "backend": self._task.backend}
            projector = FilteredProjector(design, band, min(self._batch, len(share)), **where)
            for first in range(0, len(share), self._batch):
                batch = share[first : first + self._batch]
                if sees[batch.start : batch.stop].any():
                    projector.add(read, batch, volume)
                report(first + len(batch), len(share), None, fetch)
        group.all_reduce(volume)
        return self.clear_outside(fetch(), self._box)

    def clear_outside(self, values: NDArray, box: Box) -> NDArray:
        return self._design.weights.field.clear_outside(values, box)
