"""`dpt reconstruct --auto` and `--scatter`: correcting a scan, and reporting what was found."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from dpt.cli._outputs import new_figure, save_figure
from dpt.contracts import ContractError

if TYPE_CHECKING:
    from dpt.corrections import CorrectedScan
    from dpt.geometry import View
    from dpt.io import OpenScan
    from dpt.volumes import GridSpec


class Reports(NamedTuple):
    """The files that a correction writes. Only --auto finds a geometry."""

    geometry: Path | None
    comparison: Path

    @classmethod
    def beside(cls, picture: Path, is_auto: bool) -> Reports:
        return cls(
            picture.with_suffix(".geometry.json") if is_auto else None,
            picture.with_suffix(".corrections.png"),
        )


def check_auto(arguments: argparse.Namespace) -> None:
    if (arguments.auto or arguments.scatter) and arguments.method == "poisson":
        flag = "--auto" if arguments.auto else "--scatter"
        raise ContractError(
            f"{flag} corrects depths, and --method poisson needs the counts as measured; use --method tv"
        )


def correct(
    scan: OpenScan, views: tuple[View, ...], is_auto: bool, scatter: dict[str, Any], speaks: bool
) -> CorrectedScan:
    from dpt.corrections import correct_scan, correct_scatter

    if speaks:
        print("Looking for flaws in the scan" if is_auto else "Simulating the scatter", file=sys.stderr)
    # The CPU sums in a fixed order, so a resumed run and every process of a shared one find the same.
    corrected = (correct_scan if is_auto else correct_scatter)(scan.depths, views, **scatter, device="cpu")
    if speaks:
        print(corrected, flush=True)
    return corrected


def save_reports(corrected: CorrectedScan, grid: GridSpec, reports: Reports, device: str | None) -> None:
    import dpt.io
    import dpt.plot

    if reports.geometry:
        dpt.io.save_views(corrected.measured_views, reports.geometry)
    figure = new_figure(15, 7)
    dpt.plot.before_after(corrected, grid, ax=figure.subplots(1, 2), device=device)
    save_figure(figure, reports.comparison)
    print(f"Wrote {' and '.join(map(str, filter(None, reports)))}", flush=True)
