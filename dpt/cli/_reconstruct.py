"""`dpt reconstruct`: from a scan to a volume, and a picture of three slices."""

from __future__ import annotations

import argparse
import os
import time
import warnings
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dpt.cli._auto import Reports, check_auto, correct, save_reports
from dpt.cli._beam_options import add_scatter_options, scatter_from
from dpt.cli._messages import defer_warnings
from dpt.cli._parsers import Commands, add_command
from dpt.cli._priors import add_prior_options, place_priors, read_priors
from dpt.cli._progress import show_progress
from dpt.cli._view_options import add_scan_options, scan_from
from dpt.cli._volume_outputs import VolumeOutputs, add_output_options

if TYPE_CHECKING:
    from dpt import SavedReconstruction
    from dpt.corrections import CorrectedScan
    from dpt.geometry import View
    from dpt.io import OpenScan
    from dpt.volumes import GridSpec, Volume

_PASSED_ON = (
    "method",
    "filter",
    "iterations",
    "subsets",
    "regularisation",
    "region_of_interest",
    "device",
    "memory",
)


def add_parser(commands: Commands) -> None:
    parser = add_command(
        commands,
        "reconstruct",
        "turn a measured scan into a volume in 1/mm",
        _run,
        "dpt reconstruct scan.h5 -o volume.nii.gz --auto",
        "dpt reconstruct cbct/ --geometry geometry.xml -o volume.nii.gz --scatter --kvp 120",
        "dpt reconstruct nikon_folder/ -o volume.zarr --memory 4G",
        "dpt reconstruct scan.txrm -o slice.png --slice --bin 2",
        "dpt reconstruct tiffs/ -o volume.tif --scan-angles 0 0.5 --pixel-size 0.2 "
        "--source-to-isocentre 300 --source-to-detector 900",
        "dpt reconstruct projections/ --geometry geometry.xml -o volume.nii.gz --method tv",
        "torchrun --nproc-per-node 4 -m dpt reconstruct scan.h5 -o volume.nii",
    )
    parser.add_argument(
        "scan",
        metavar="SCAN",
        help="a folder or stack of projections, .xtekct, .h5, .nxs, .txrm, .npz or .mat",
    )
    add_output_options(parser)
    parser.add_argument(
        "--auto",
        action="store_true",
        help="correct what the data show of bad pixels, rings, drift, misalignment, motion, beam hardening "
        "and a cut-off object; writes the geometry, and a slice before and after, beside the output",
    )
    parser.add_argument("--device", help="cpu or cuda (default: cuda when present)")
    parser.add_argument(
        "--memory",
        metavar="SIZE",
        help="the most that the process may hold, such as 4G (default: what is free)",
    )

    method = parser.add_argument_group("method")
    method.add_argument(
        "--method",
        choices=("fdk", "cgls", "sart", "tv", "poisson"),
        default="fdk",
        help="fdk needs a circular orbit, and poisson raw counts; tv suits few views (default: fdk)",
    )
    method.add_argument(
        "--filter",
        choices=("ramp", "shepp-logan", "cosine", "hamming", "hann"),
        help="for fdk (default: ramp)",
    )
    method.add_argument("--iterations", type=int, metavar="N", help="default: cgls 20, sart 10, others 30")
    method.add_argument("--subsets", type=int, metavar="N", help="for sart, tv and poisson: steps in a pass")
    method.add_argument(
        "--regularisation",
        type=float,
        metavar="FACTOR",
        help="for tv and poisson: scales the smoothing that the noise suggests (default: 1)",
    )
    method.add_argument(
        "--region-of-interest",
        action=argparse.BooleanOptionalAction,
        help="for the iterative methods: whether matter lies outside the grid (default: as the rays show)",
    )
    method.add_argument(
        "--checkpoint",
        type=Path,
        metavar="FILE",
        help="resume from this file, and keep it (default: one beside the output, removed on success)",
    )

    add_prior_options(parser)
    add_scatter_options(parser)

    volume = parser.add_argument_group("volume")
    volume.add_argument("--voxel-size", type=float, metavar="MM", help="default: a pixel's size at the axis")
    volume.add_argument("--size", type=int, nargs=3, metavar=("NX", "NY", "NZ"), help="default: all in view")
    volume.add_argument("--centre", type=float, nargs=3, metavar=("X", "Y", "Z"), help="of the grid, in mm")
    volume.add_argument(
        "--slice",
        type=float,
        nargs="?",
        const=True,
        metavar="MM",
        help="only the slice at this position along the rotation axis (default: the middle one)",
    )
    volume.add_argument("--find-axis", action="store_true", help="find the rotation axis from the images")
    add_scan_options(parser)


def _run(arguments: argparse.Namespace) -> None:
    import numpy as np

    import dpt

    # Under torchrun every process runs this, and the first one speaks and writes.
    leads = os.environ.get("RANK", "0") == "0" or "WORLD_SIZE" not in os.environ
    if not leads:
        warnings.simplefilter("ignore", UserWarning)
    outputs, checkpoint = VolumeOutputs(arguments), arguments.checkpoint
    if checkpoint is None and arguments.method != "fdk":
        checkpoint = arguments.output.with_name(f"{arguments.output.name}.checkpoint.npz")
    others, picture = {"the checkpoint": checkpoint}, outputs.picture
    if arguments.auto or arguments.scatter:
        others["the found geometry"], others["the comparison"] = Reports.beside(picture, arguments.auto)
    check_auto(arguments)
    scatter = scatter_from(arguments)
    with ExitStack() as resources:
        with defer_warnings():
            if leads:
                outputs.check(others)
            scan = resources.enter_context(scan_from(arguments, arguments.scan))
            priors = read_priors(arguments, scan.depths.shape)
            # Only now are the files known that the scan's folder or header led to.
            if leads:
                outputs.check(others)
        views = _find_axis(scan, arguments, leads) if arguments.find_axis else scan.views
        corrected = (
            correct(scan, views, arguments.auto, scatter, leads) if arguments.auto or scatter else None
        )
        grid, depths = _choose_grid(views, corrected, arguments), (corrected or scan).depths
        if corrected:
            views = corrected.views
            if priors["weights"] is not None and np.any(corrected.padding):
                priors["weights"] = np.pad(priors["weights"], corrected.padding, "edge")
            if leads:
                save_reports(corrected, grid, Reports.beside(picture, arguments.auto), arguments.device)
        options: dict[str, Any] = {name: getattr(arguments, name) for name in _PASSED_ON}
        options |= place_priors(priors, arguments, grid)
        options |= {"checkpoint": checkpoint, "distributed": os.environ.get("WORLD_SIZE", "1") != "1"}
        if arguments.method == "poisson":
            options |= {"counts": scan.counts, "open_beam": scan.open_beam}
        options["callback"] = resources.enter_context(
            show_progress(arguments.method) if leads else nullcontext()
        )
        start = time.perf_counter()
        result: Volume | SavedReconstruction
        if outputs.volume is None:
            result = dpt.reconstruct(depths, views, grid, **options)
        else:
            result = dpt.reconstruct_to_file(depths, views, grid, **outputs.keywords(scan), **options)
    if not leads:
        return
    seconds = time.perf_counter() - start
    if checkpoint is not None and arguments.checkpoint is None:
        checkpoint.unlink(missing_ok=True)
    size = " x ".join(map(str, grid.shape[::-1]))
    spacing = " x ".join(f"{step:.4g}" for step in grid.spacing_mm)
    print(f"{arguments.method}: {size} voxels of {spacing} mm from {len(views)} views, in {seconds:.1f} s")
    outputs.finish(result)


def _find_axis(scan: OpenScan, arguments: argparse.Namespace, speaks: bool) -> tuple[View, ...]:
    import dpt

    axis = dpt.find_axis(scan.depths, scan.views)
    if speaks:
        offset = arguments.axis_offset + axis.shift_pixels * arguments.bin
        print(
            f"The rotation axis is at column {axis.column:.2f}, {axis.shift_pixels:+.2f} from the geometry's "
            f"(--axis-offset {offset:.2f})"
        )
    return axis.views


def _choose_grid(
    views: tuple[View, ...], corrected: CorrectedScan | None, arguments: argparse.Namespace
) -> GridSpec:
    import numpy as np

    import dpt

    choices = {"voxel_mm": arguments.voxel_size, "sizes": arguments.size, "centre_mm": arguments.centre}
    grid = corrected.choose_grid(**choices) if corrected else dpt.grid_for(views, **choices)
    if arguments.slice is None:
        return grid
    # The rotation axis is the grid's axis that the detectors never face.
    axes = np.reshape(grid.orientation, (3, 3))
    normals = np.cross([view.u for view in views], [view.v for view in views])
    along = int(np.argmin(np.square(normals @ axes).sum(axis=0)))
    origin, sizes = np.linalg.solve(axes, grid.origin_mm), list(grid.shape[::-1])
    origin[along] = (
        np.linalg.solve(axes, grid.centre_mm)[along] if arguments.slice is True else arguments.slice
    )
    sizes[along] = 1
    return replace(grid, shape=tuple(sizes[::-1]), origin_mm=tuple(axes @ origin))
