"""`dpt reconstruct`: from a scan to a volume, and a picture of three slices."""

from __future__ import annotations

import argparse
import os
import re
import time
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from dpt.cli._messages import defer_warnings
from dpt.cli._outputs import new_figure, save_figure
from dpt.cli._parsers import Commands, add_command
from dpt.cli._view_options import add_scan_options, scan_from
from dpt.contracts import ContractError

if TYPE_CHECKING:
    from dpt import Progress
    from dpt.geometry import View
    from dpt.io import Scan

_PASSED_ON = ("method", "filter", "iterations", "subsets", "regularisation", "device")


def add_parser(commands: Commands) -> None:
    parser = add_command(
        commands,
        "reconstruct",
        "turn a measured scan into a volume in 1/mm",
        _run,
        "dpt reconstruct scan.h5 -o volume.nii.gz --find-axis",
        "dpt reconstruct projections/ --geometry geometry.xml -o volume.nii.gz --method tv",
        "torchrun --nproc-per-node 4 -m dpt reconstruct scan.h5 -o volume.nii.gz --method cgls",
    )
    parser.add_argument("scan", metavar="SCAN", help="a folder or stack of projections, .h5, .npz or .mat")
    parser.add_argument(
        "-o",
        "--output",
        required=True,
        type=Path,
        metavar="FILE",
        help=".nii, .nii.gz, .nrrd, .mha or .tif; a .png of three slices is written beside it",
    )
    parser.add_argument("--device", help="cpu or cuda (default: cuda when present)")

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
        "--checkpoint",
        type=Path,
        metavar="FILE",
        help="resume from this file, and keep it (default: one beside the output, removed on success)",
    )

    volume = parser.add_argument_group("volume")
    volume.add_argument("--voxel-size", type=float, metavar="MM", help="default: a pixel's size at the axis")
    volume.add_argument("--size", type=int, nargs=3, metavar=("NX", "NY", "NZ"), help="default: all in view")
    volume.add_argument("--centre", type=float, nargs=3, metavar=("X", "Y", "Z"), help="of the grid, in mm")
    volume.add_argument("--find-axis", action="store_true", help="find the rotation axis from the images")
    add_scan_options(parser)


def _run(arguments: argparse.Namespace) -> None:
    import dpt.plot
    from dpt._whole_files import check_writable
    from dpt.cli._progress import progress_bar
    from dpt.io import save_volume
    from dpt.io._volumes.volume_files import check_volume_output

    # Under torchrun every process runs this, and the first one speaks and writes.
    leads = os.environ.get("RANK", "0") == "0" or "WORLD_SIZE" not in os.environ
    output: Path = arguments.output
    picture = output.with_name(re.sub(r"(?i)(\.nii\.gz|\.\w+)?$", ".png", output.name, count=1))
    checkpoint = arguments.checkpoint
    if checkpoint is None and arguments.method != "fdk":
        checkpoint = output.with_name(f"{output.name}.checkpoint.npz")

    def check_outputs() -> None:
        if leads:
            check_volume_output(output)
            _refuse_clashes(Path(arguments.scan), output, picture, checkpoint)
            for path in filter(None, (picture, checkpoint)):
                check_writable(path)

    check_outputs()
    with defer_warnings(), scan_from(arguments, arguments.scan) as opened:
        # Only now are the files known that the scan's folder or header led to.
        check_outputs()
        scan = opened.load()
    views = _find_axis(scan, leads) if arguments.find_axis else scan.views
    grid = dpt.grid_for(
        views, voxel_mm=arguments.voxel_size, sizes=arguments.size, centre_mm=arguments.centre
    )
    counts, open_beam = (scan.counts, scan.open_beam) if arguments.method == "poisson" else (None, None)

    start = time.perf_counter()
    unit = "view" if arguments.method == "fdk" else "iteration"
    with progress_bar(arguments.method, unit=unit) if leads else nullcontext() as report:

        def show(progress: Progress) -> None:
            if report is not None:
                report(progress.done, progress.total)

        volume = dpt.reconstruct(
            scan.depths,
            views,
            grid,
            **{name: getattr(arguments, name) for name in _PASSED_ON},
            counts=counts,
            open_beam=open_beam,
            callback=show,
            checkpoint=checkpoint,
            distributed=os.environ.get("WORLD_SIZE", "1") != "1",
        )
    if not leads:
        return
    seconds = time.perf_counter() - start
    save_volume(volume, output)
    figure = new_figure(15, 4.8)
    dpt.plot.slices(volume, ax=figure.subplots(1, 3))
    save_figure(figure, picture)
    if checkpoint is not None and arguments.checkpoint is None:
        checkpoint.unlink(missing_ok=True)
    size, spacing = (
        " x ".join(f"{n:.4g}" for n in numbers) for numbers in (grid.shape[::-1], grid.spacing_mm)
    )
    print(f"{arguments.method}: {size} voxels of {spacing} mm from {len(views)} views, in {seconds:.1f} s")
    print(f"Wrote {output} and {picture}")


def _refuse_clashes(scan: Path, *written: Path | None) -> None:
    taken = {scan.resolve(): "the scan"}
    for role, path in zip(("the output", "the picture", "the checkpoint"), written, strict=True):
        if path is not None and taken.setdefault(path.resolve(), role) != role:
            raise ContractError(f"{path} is both {taken[path.resolve()]} and {role}; name another file")


def _find_axis(scan: Scan, speaks: bool) -> tuple[View, ...]:
    import dpt

    axis = dpt.find_axis(scan.depths, scan.views)
    if speaks:
        print(
            f"The rotation axis is at column {axis.column:.2f}, {axis.shift_pixels:+.2f} from the geometry's"
        )
    return axis.views
