"""`dpt reconstruct --auto` and `--scatter`: correcting a scan, and reporting what was found."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from dpt.cli._beam_options import add_scatter_options, scatter_from
from dpt.cli._outputs import new_figure, save_figure

if TYPE_CHECKING:
    from dpt.corrections import CorrectedScan
    from dpt.io import Scan
    from dpt.volumes import GridSpec


def add_auto_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--auto",
        action="store_true",
        help="correct what the data show of bad pixels, rings, drift, misalignment, motion, beam hardening "
        "and a cut-off object; writes the geometry, and a slice before and after, beside the output",
    )
    add_scatter_options(parser)


def _list_reports(arguments: argparse.Namespace, picture: Path) -> dict[str, Path]:
    geometry = {"the found geometry": picture.with_suffix(".geometry.json")} if arguments.auto else {}
    is_corrected = arguments.auto or arguments.scatter
    return {**geometry, "the comparison": picture.with_suffix(".corrections.png")} if is_corrected else {}


def plan_auto(arguments: argparse.Namespace, picture: Path) -> dict[str, Path]:
    """Refuse bad flags, and return the files that will be written beside the picture, by their roles."""
    arguments.beam = scatter_from(arguments)
    return _list_reports(arguments, picture)


def correct_from(arguments: argparse.Namespace, scan: Scan, speaks: bool) -> Scan:
    if not (arguments.auto or arguments.scatter):
        return scan
    from dpt.corrections import correct_scan, correct_scatter

    if speaks:
        print(
            "Looking for flaws in the scan" if arguments.auto else "Simulating the scatter", file=sys.stderr
        )
    # The CPU sums in a fixed order, so a resumed run and every process of a shared one find the same.
    corrected = (correct_scan if arguments.auto else correct_scatter)(scan, **arguments.beam, device="cpu")
    if speaks:
        print(corrected, flush=True)
    return corrected


def write_reports(
    arguments: argparse.Namespace, corrected: CorrectedScan, grid: GridSpec, picture: Path
) -> None:
    import dpt.io
    import dpt.plot

    reports = _list_reports(arguments, picture)
    if arguments.auto:
        dpt.io.save_views(corrected.measured_views, reports["the found geometry"])
    figure = new_figure(15, 7)
    dpt.plot.before_after(corrected, grid, ax=figure.subplots(1, 2), device=arguments.device)
    save_figure(figure, reports["the comparison"])
    print(f"Wrote {' and '.join(map(str, reports.values()))}", flush=True)
