"""`dpt reconstruct`: from a scan to a volume, and a picture of three slices."""

from __future__ import annotations

import argparse
import os
import re
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dpt.cli._auto import Reports, check_auto, correct, save_reports
from dpt.cli._beam_options import add_scatter_options, scatter_from
from dpt.cli._messages import defer_warnings
from dpt.cli._outputs import new_figure, save_figure
from dpt.cli._parsers import Commands, add_command
from dpt.cli._priors import add_prior_options, place_priors, read_priors
from dpt.cli._view_options import add_scan_options, scan_from
from dpt.contracts import ContractError

if TYPE_CHECKING:
    from dpt import Progress, SavedReconstruction
    from dpt.corrections import CorrectedScan
    from dpt.geometry import View
    from dpt.io import OpenScan
    from dpt.volumes import GridSpec, Volume

# Where there is no terminal to draw a bar on, as in a cluster's log, a line is written this often.
_LOG_SECONDS = 60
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
    parser.add_argument(
        "-o",
        "--output",
        required=True,
        type=Path,
        metavar="FILE",
        help=".nii, .nii.gz, .nrrd, .mha, .tif or .zarr, with a .png of three slices beside it; or with "
        "--slice, just a .png. A run that is stopped resumes when it is given again",
    )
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
    volume.add_argument("--units", choices=("per_mm", "hu"), default="per_mm", help="default: per_mm")
    volume.add_argument(
        "--water-per-mm", type=float, metavar="MU", help="for hu: water's attenuation (default: at 70 keV)"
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
    output: Path = arguments.output
    picture = output.with_name(re.sub(r"(?i)(\.nii\.gz|\.ome\.\w+|\.\w+)?$", ".png", output.name, count=1))
    if arguments.slice is not None and output.suffix.lower() == ".png":
        picture = output
    checkpoint = arguments.checkpoint
    if checkpoint is None and arguments.method != "fdk":
        checkpoint = output.with_name(f"{output.name}.checkpoint.npz")

    _check_units(arguments, picture)
    check_auto(arguments)
    scatter = scatter_from(arguments)
    with ExitStack() as resources:
        with defer_warnings():
            if leads:
                _check_outputs(arguments, picture, checkpoint)
            scan = resources.enter_context(scan_from(arguments, arguments.scan))
            priors = read_priors(arguments, scan.depths.shape)
            # Only now are the files known that the scan's folder or header led to.
            if leads:
                _check_outputs(arguments, picture, checkpoint)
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
        if arguments.water_per_mm is not None:
            options["water_per_mm"] = arguments.water_per_mm
        options["callback"] = resources.enter_context(
            _show_progress(arguments.method) if leads else nullcontext()
        )
        start = time.perf_counter()
        result: Volume | SavedReconstruction
        if output == picture:
            result = dpt.reconstruct(depths, views, grid, **options)
        else:
            result = dpt.reconstruct_to_file(
                depths, views, grid, path=output, units=arguments.units, **options
            )
    if not leads:
        return
    seconds = time.perf_counter() - start
    if checkpoint is not None and arguments.checkpoint is None:
        checkpoint.unlink(missing_ok=True)
    size = " x ".join(map(str, grid.shape[::-1]))
    spacing = " x ".join(f"{step:.4g}" for step in grid.spacing_mm)
    print(f"{arguments.method}: {size} voxels of {spacing} mm from {len(views)} views, in {seconds:.1f} s")
    (_save_preview if arguments.slice is None else _save_slice)(result, picture)
    print(f"Wrote {picture}" if output == picture else f"Wrote {output} and {picture}")


def _check_units(arguments: argparse.Namespace, picture: Path) -> None:
    if arguments.water_per_mm is not None and arguments.units != "hu":
        raise ContractError("--water-per-mm only sets the scale of HU; add --units hu")
    if arguments.units == "hu" and arguments.output == picture:
        raise ContractError(
            "a .png holds grey levels, not HU; write the slice as .tif or .nii, or omit --units"
        )


def _check_outputs(arguments: argparse.Namespace, picture: Path, checkpoint: Path | None) -> None:
    from dpt._whole_files import check_writable
    from dpt.io._slabs.unfinished import choose_store

    output = arguments.output
    if output.suffix.lower() == ".png" and arguments.slice is None:
        raise ContractError(
            f"cannot write a volume to {output}; add --slice for a picture of one slice, or name a .nii, "
            ".nii.gz, .nrrd, .mha, .tif or .zarr"
        )
    written = {"the output": output, "the picture": None if output == picture else picture}
    written["the checkpoint"] = checkpoint
    if arguments.auto or arguments.scatter:
        written["the found geometry"], written["the comparison"] = Reports.beside(picture, arguments.auto)
    _refuse_clashes(Path(arguments.scan), written)
    for path in filter(None, written.values()):
        (choose_store if path == output != picture else check_writable)(path)


def _refuse_clashes(scan: Path, written: dict[str, Path | None]) -> None:
    taken = {scan.resolve(): "the scan"}
    for role, path in written.items():
        if path is not None and taken.setdefault(path.resolve(), role) != role:
            raise ContractError(f"{path} is both {taken[path.resolve()]} and {role}; name another file")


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


@contextmanager
def _show_progress(method: str) -> Iterator[Callable[[Progress], None]]:
    """Yield a job's callback. Rates are counted from its first report, which is late in a resumed run."""
    from tqdm import tqdm

    from dpt.cli._progress import progress_bar

    report, first, started, logged = None, 0, 0.0, 0.0
    unit = "view" if method == "fdk" else "iteration"
    with ExitStack() as bars:
        # This bar shows that the work has begun, until the first report gives the total.
        bars.enter_context(progress_bar(method, unit=unit))

        def show(progress: Progress) -> None:
            nonlocal report, first, started, logged
            now = time.monotonic()
            if report is None:
                bars.close()
                report = bars.enter_context(
                    progress_bar(method, progress.total, unit=unit, initial=progress.done)
                )
                first, started, logged = progress.done, now, now
            report(progress.done, progress.total)
            if now - logged >= _LOG_SECONDS and progress.done > first and not sys.stderr.isatty():
                left = (now - started) * (progress.total - progress.done) / (progress.done - first)
                share, logged = progress.done / progress.total, now
                print(f"{method}: {share:.0%} done, {tqdm.format_interval(left)} left", file=sys.stderr)

        yield show


def _save_preview(result: Volume | SavedReconstruction, path: Path) -> None:
    import dpt.plot

    figure = new_figure(15, 4.8)
    dpt.plot.slices(result, ax=figure.subplots(1, 3))
    save_figure(figure, path)


def _save_slice(result: Volume | SavedReconstruction, path: Path) -> None:
    """Write a grid of one slice as 8-bit grey, with one pixel per voxel and the later axis upwards."""
    import numpy as np
    from PIL import Image

    import dpt.plot
    from dpt._whole_files import whole_file

    thin = result.grid.shape.index(1)
    if isinstance(result, dpt.Volume):
        plane = result.values.take(0, thin)
    else:
        assert result.middle_slices is not None
        plane = result.middle_slices[thin]
    low, high = dpt.plot.grey_window(result)
    levels = np.clip((plane[::-1] - low) * (255 / (high - low)) + 0.5, 0, 255).astype(np.uint8)
    with whole_file(path) as draft:
        Image.fromarray(levels).save(draft, format="PNG")
    print(f"Black is {low:.4g} and white {high:.4g} {'HU' if result.units == 'hu' else 'per mm'}")
