"""`dpt reconstruct --auto` and `--scatter`: correcting a scan, and reporting what was found."""

import argparse
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

import dpt
from dpt._flaws import FLAWS
from dpt.cli._beam_options import beam_from
from dpt.cli._outputs import new_figure, save_figure
from dpt.cli._progress import progress_bar
from dpt.cli._recipes import list_words
from dpt.cli._scan_options import as_stored
from dpt.cli._volume_outputs import VolumeOutputs
from dpt.io import Scan
from dpt.volumes import GridSpec


class Corrections:
    """Those that the flags ask for. Bad flags are refused, and the reports are claimed, when it is made.

    Attributes:
        level: The energy that the values belong to and water's attenuation there, once they are known.
    """

    def __init__(self, arguments: argparse.Namespace, outputs: VolumeOutputs) -> None:
        self._arguments = arguments
        self._corrected: dpt.corrections.CorrectedScan | None = None
        self.level: dict[str, float | None] = {}
        self._is_auto = bool(arguments.auto or arguments.only or arguments.skip or arguments.recipe)
        is_hu = outputs.units == "hu"
        self._keywords: dict[str, Any] = beam_from(arguments, has_use=self._is_auto or is_hu)
        only, skip = arguments.only, arguments.skip or []
        if not self._is_auto:
            only = ["hardening"] * is_hu
        if arguments.scatter and only is not None:
            only = [*only, "scatter"]
        elif self._keywords and not arguments.scatter and only is None:
            skip = [*skip, "scatter"]
        self.is_wanted = self._is_auto or bool(self._keywords)
        self._keywords |= {"only": only, "skip": skip, "recipe": arguments.recipe}
        self._geometry, self._recipe = (
            outputs.beside(ending, wanted=self._is_auto) for ending in (".geometry.json", ".recipe.json")
        )
        self._comparison = outputs.beside(".corrections.png", wanted=self.is_wanted)

    def apply(self, scan: Scan, speaks: bool) -> Scan:
        """Return the corrected scan, and print each finding as it is made."""
        if not self.is_wanted:
            return scan
        if speaks:
            print("Looking for flaws in" if self._is_auto else "Correcting", "the scan", file=sys.stderr)
        with progress_bar("corrections", len(FLAWS) if speaks else 1, unit="flaw") as report:

            def show(finding: dpt.corrections.Finding) -> None:
                tqdm.write(str(finding))
                sys.stdout.flush()
                report(FLAWS.index(finding.name) + 1)

            how = {"method": self._arguments.method, "memory": self._arguments.memory}
            # The CPU sums in a fixed order, so a resumed run and every process of a shared one find the same.
            found = dpt.corrections.correct_scan(
                scan, **self._keywords, **how, device="cpu", callback=show if speaks else None
            )
        if found.water_per_mm:
            self.level = {"energy_kev": found.energy_kev, "water_per_mm": found.water_per_mm}
        self._corrected = found
        return found

    def write_reports(self, grid: GridSpec) -> None:
        if (corrected := self._corrected) is None:
            return
        arguments, written = self._arguments, [self._comparison]
        if self._is_auto:
            dpt.io.save_views(as_stored(arguments, corrected.measured_views), self._geometry)
            inputs = {"scan": str(Path(arguments.scan).resolve()), **corrected.recipe.inputs}
            replace(corrected.recipe, inputs=inputs, command=list_words(arguments, grid)).save(self._recipe)
            written += self._geometry, self._recipe
        figure = new_figure(15, 7)
        dpt.plot.before_after(corrected, grid, ax=figure.subplots(1, 2), device=arguments.device)
        save_figure(figure, self._comparison)
        print(f"Wrote {', '.join(map(str, written))}", flush=True)
