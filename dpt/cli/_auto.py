"""`dpt reconstruct --auto`: correcting a scan, and reporting what was found."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from dpt.cli._outputs import new_figure, save_figure
from dpt.contracts import ContractError

if TYPE_CHECKING:
    from dpt.corrections import CorrectedScan
    from dpt.geometry import View
    from dpt.io import OpenScan
    from dpt.volumes import GridSpec


class Reports(NamedTuple):
    """The files that --auto writes."""

    geometry: Path
    comparison: Path

    @classmethod
    def beside(cls, picture: Path) -> Reports:
        return cls(picture.with_suffix(".geometry.json"), picture.with_suffix(".corrections.png"))


def check_auto(arguments: argparse.Namespace) -> None:
    if arguments.auto and arguments.method == "poisson":
        raise ContractError(
            "--auto corrects depths, and --method poisson needs the counts as measured; use --method tv"
        )


def correct(scan: OpenScan, views: tuple[View, ...], speaks: bool) -> CorrectedScan:
    import dpt.corrections

    if speaks:
        print("Looking for flaws in the scan", file=sys.stderr)
    # The CPU sums in a fixed order, so a resumed run and every process of a shared one find the same.
    corrected = dpt.corrections.correct_scan(scan.depths, views, device="cpu")
    if speaks:
        print(corrected, flush=True)
    return corrected


def save_reports(corrected: CorrectedScan, grid: GridSpec, reports: Reports, device: str | None) -> None:
    import dpt.io
    import dpt.plot

    dpt.io.save_views(corrected.measured_views, reports.geometry)
    figure = new_figure(15, 7)
    dpt.plot.before_after(corrected, grid, ax=figure.subplots(1, 2), device=device)
    save_figure(figure, reports.comparison)
    print(f"Wrote {reports.geometry} and {reports.comparison}", flush=True)
