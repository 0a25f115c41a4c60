"""`dpt reconstruct`: from a scan to a volume, and a picture of three slices."""

import argparse
import os
import time
import warnings
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

import dpt
from dpt import SavedReconstruction
from dpt._reconstruction.job import check_reconstruction
from dpt._scan import Scan
from dpt.cli._auto import Corrections
from dpt.cli._messages import defer_warnings
from dpt.cli._moving import Breathing
from dpt.cli._priors import place_priors, read_priors
from dpt.cli._progress import progress_bar
from dpt.cli._recipes import apply_recipe
from dpt.cli._scan_options import phase_from, place_views, scan_from
from dpt.cli._volume_outputs import VolumeOutputs
from dpt.volumes import GridSpec, Volume

_PASSED_ON = ("filter", "iterations", "subsets", "regularisation", "region_of_interest", "device", "memory")


def run(arguments: argparse.Namespace) -> int:
    # Under torchrun every process runs this, and the first one speaks and writes.
    leads = os.environ.get("RANK", "0") == "0" or "WORLD_SIZE" not in os.environ
    if not leads:
        warnings.simplefilter("ignore", UserWarning)
    apply_recipe(arguments)
    outputs, checkpoint = VolumeOutputs(arguments), arguments.checkpoint
    if checkpoint is None and arguments.method != "fdk":
        checkpoint = arguments.output.with_name(f"{arguments.output.name}.checkpoint.npz")
    breathing = Breathing(arguments, outputs)
    others, corrections = {"the checkpoint": checkpoint, **breathing.files}, Corrections(arguments, outputs)
    options: dict[str, Any] = {name: getattr(arguments, name) for name in ("method", *_PASSED_ON)}
    options |= {"checkpoint": checkpoint, "distributed": os.environ.get("WORLD_SIZE", "1") != "1"}
    with ExitStack() as resources:
        with defer_warnings():
            if leads:
                outputs.check(others)
            measured = resources.enter_context(scan_from(arguments, arguments.scan))
            priors = read_priors(arguments)
            # Only now are the files known that the scan's folder or header led to.
            if leads:
                outputs.check(others)
        measured = place_views(arguments, measured, leads)
        if corrections.is_wanted:
            grid = _choose_grid(measured, arguments)
            check_reconstruction(measured, grid, **options, **place_priors(priors, arguments, measured, grid))
        scan = corrections.apply(measured, leads)
        grid = _choose_grid(scan, arguments)
        if leads:
            corrections.write_reports(grid)
        scan = phase_from(arguments, scan, leads)
        if arguments.moving:
            return breathing.reconstruct(scan, grid, **corrections.level)
        options |= place_priors(priors, arguments, scan, grid)
        if leads:
            unit = "view" if arguments.method == "fdk" else "iteration"
            report = resources.enter_context(progress_bar(arguments.method, unit=unit))
            options["callback"] = lambda progress: report(progress.done, progress.total)
        start = time.perf_counter()
        result: Volume | SavedReconstruction
        if outputs.volume is None:
            result = dpt.reconstruct(scan, grid, **options)
        else:
            result = dpt.reconstruct_to_file(
                scan, grid, **outputs.keywords(scan, **corrections.level), **options
            )
    if not leads:
        return 0
    seconds = time.perf_counter() - start
    if checkpoint is not None and arguments.checkpoint is None:
        checkpoint.unlink(missing_ok=True)
    size = " x ".join(map(str, grid.shape[::-1]))
    spacing = " x ".join(f"{step:.4g}" for step in grid.spacing_mm)
    print(
        f"{arguments.method}: {size} voxels of {spacing} mm from {len(scan.views)} views, in {seconds:.1f} s"
    )
    outputs.finish(result)
    return 0


def _choose_grid(scan: Scan, arguments: argparse.Namespace) -> GridSpec:
    choices = {"voxel_mm": arguments.voxel_size, "sizes": arguments.size, "centre_mm": arguments.centre}
    grid = (
        scan.choose_grid(**choices) if hasattr(scan, "choose_grid") else dpt.grid_for(scan.views, **choices)
    )
    if arguments.slice is None:
        return grid
    # The rotation axis is the grid's axis that the detectors never face.
    axes = np.reshape(grid.orientation, (3, 3))
    normals = np.cross(scan.trajectory.column_steps, scan.trajectory.row_steps)
    along = int(np.argmin(np.square(normals @ axes).sum(axis=0)))
    origin, sizes = np.linalg.solve(axes, grid.origin_mm), list(grid.shape[::-1])
    origin[along] = (
        np.linalg.solve(axes, grid.centre_mm)[along] if arguments.slice is True else arguments.slice
    )
    sizes[along] = 1
    return replace(grid, shape=tuple(sizes[::-1]), origin_mm=tuple(axes @ origin))
