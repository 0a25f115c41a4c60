"""`dpt.reconstruct_to_file`, which joins the reconstruction's slabs to the files that take them."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpt._arguments import ceil_div, one_of, positive_number
from dpt._reconstruction.boxes import Box, cut_slabs, shape_of, whole_box
from dpt._reconstruction.options import Keywords
from dpt._reconstruction.planning import Plan, Reconstruction
from dpt._reconstruction.processes import join_group
from dpt._scan import Scan
from dpt._solvers.group import ProcessGroup
from dpt.geometry import View
from dpt.io._slabs.export import Export, ExportKeywords
from dpt.io._slabs.unfinished import UnfinishedVolume, count_held_bytes
from dpt.volumes import _WATER_PER_MM, GridSpec

_log = logging.getLogger("dpt")


@dataclass(frozen=True, eq=False)
class SavedReconstruction:
    """What `reconstruct_to_file` wrote.

    Attributes:
        path: The file.
        grid: Where its voxels are.
        units: "per_mm" or "hu".
        middle_slices: `values[nz // 2]`, `values[:, ny // 2]` and `values[:, :, nx // 2]`, for a preview.
            It is None in all processes but the first.
    """

    path: Path
    grid: GridSpec
    units: str
    middle_slices: tuple[NDArray, ...] | None = field(repr=False)


class FileKeywords(Keywords, ExportKeywords):
    """The keywords that `reconstruct_to_file` describes."""


def reconstruct_to_file(
    depths: Scan | ArrayLike | None,
    views: View | Iterable[View] | GridSpec | None = None,
    grid: GridSpec | None = None,
    *,
    path: str | os.PathLike[str],
    units: str | None = None,
    water_per_mm: float = _WATER_PER_MM,
    method: str = "fdk",
    **keywords: Unpack[FileKeywords],
) -> SavedReconstruction:
    """Reconstruct a scan of any size into a file, slab by slab.

    Each slab reads only the rows that it needs, and is written when it is done. Until the last one is, they
    stay in the folder `PATH.partial`, and the same call resumes from there. FDK gives the same values however
    it is cut. An iterative method is cut only if the whole does not fit.

    Args:
        path: As for `dpt.io.save_volume`, and so are `format`, `dtype`, `window`, `isocentre_mm`,
            `patient_position`, `planning_ct` and `energy_kev`. By default the voxels are FP32.
        units: "per_mm" or "hu". The default is "hu" for DICOM, and otherwise "per_mm".
        water_per_mm: For "hu", the attenuation that becomes 0. The default is water at 70 keV.
        callback: As for `reconstruct`. Returning True ends the iterations of one slab.
        checkpoint: As for `reconstruct`, if an iterative method takes the grid whole.
        distributed: Share the slabs among the processes of torch.distributed's default group, or the views if
            an iterative method takes the grid whole. Only the first process writes.

    The other arguments are those of `reconstruct`.

    Raises:
        ContractError: As for `reconstruct`; or the result does not fit the disk, a slab does not fit the
            memory, or `PATH.partial` holds another run.
    """
    given: Any = dict(keywords)
    export = Export(
        path, **{name: given.pop(name) for name in ExportKeywords.__annotations__ if name in given}
    )
    units = one_of("units", units or ("hu" if export.kind == "dicom" else "per_mm"), ("per_mm", "hu"))
    water = positive_number("water_per_mm", water_per_mm) if units == "hu" else None
    with join_group(keywords) as group, ExitStack() as cleanup:
        with group.fail_together(f"write {path}"):
            if group.rank == 0:
                export.check_target()
        job = Reconstruction(depths, views, grid, method, given, group)
        output, factor, placed = None, None, export.place(job.grid, job.views)
        with group.fail_together(f"write {path}"):
            if group.rank == 0:
                description = job.describe()
                description["water_per_mm"] = water
                output = cleanup.enter_context(
                    UnfinishedVolume(export, placed, units, description, description.find_difference)
                )
                factor = description["regularisation"]
                if job.method.guesses_columns and output.discard_former():
                    _log.info("The slabs in %s have a bright rim, so they are made again.", output.folder)
                output.require_room()
        _fill(output, job, group, water, factor)
        with group.fail_together(f"write {path}"):
            if output:
                output.publish(partial(_clear_outside, job, water))
    return SavedReconstruction(Path(path), placed, units, tuple(output.middle_slices) if output else None)


def _clear_outside(job: Reconstruction, water: float | None, box: Box, values: NDArray) -> None:
    """Empty what lies outside the field of view, which the slabs in a draft of dpt 0.1 still hold."""
    values[job.method.clear_outside(np.ones_like(values), box) == 0] = 0 if water is None else -1000


def _fill(
    output: UnfinishedVolume | None,
    job: Reconstruction,
    group: ProcessGroup,
    water: float | None,
    factor: float | None,
) -> None:
    """Compute the slabs that the output lacks. Only the first process has one, and knows its `factor`."""

    def add(box: Box, values: NDArray | None) -> None:
        with group.fail_together("write a slab"):
            if output and values is not None:
                if water is not None:
                    values *= np.float32(1000 / water)
                    values -= 1000
                output.add(box, values)

    def start(plan: Plan) -> None:
        with group.fail_together("start the output"):
            if output:
                output.start(plan)

    state = [output.planes, *output.plan] if output and output.plan else [0, 0, 0, 0]
    planes, *numbers = map(round, group.sum_on_host(np.array(state, np.float64)))
    saved, shape, held = Plan(*numbers) if planes else None, job.grid.shape, count_held_bytes(job.grid)
    if saved and output:
        _log.info("Resuming from %s, after %d of %d planes.", output.folder, planes, shape[saved.axis])
    if saved and planes == shape[saved.axis]:
        return
    if not saved and not job.method.is_exact_in_boxes and job.find_shortage_for_whole(held) is None:
        start(Plan(0, shape[0], 0))
        add(whole_box(shape), job.compute_whole())
        return

    alone = ProcessGroup(group.device)
    plan = job.plan_slabs(alone, held, saved)
    start(plan)
    job.settle(group.total(factor or 0) or None)
    slabs = cut_slabs(shape, plan.axis, plan.thickness, planes)
    if output and not job.method.is_exact_in_boxes:
        text = "The grid does not fit the memory whole, so it is solved in slabs of %d planes."
        _log.info(text, plan.thickness)
    turns_done = ceil_div(planes, plan.thickness * group.size)
    turns = turns_done + ceil_div(len(slabs), group.size)
    for turn, first in enumerate(range(0, len(slabs), group.size), turns_done):
        boxes, values = slabs[first : first + group.size], None
        with group.fail_together("compute its slab"):
            if group.rank < len(boxes):
                values = job.compute(boxes[group.rank], alone, (turn, turns))
        for sender, box in enumerate(boxes):
            if sender and group.rank == 0:
                # The last slab goes before the next one comes.
                values = None
                values = np.empty(shape_of(box), np.float32)
            if sender and values is not None and group.rank in (0, sender):
                group.pass_to_first(values, sender)
            add(box, values)
