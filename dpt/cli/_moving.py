"""`dpt reconstruct --moving`: the volume of a breathing patient, the signal, and chosen moments."""

import argparse
import json
import math
import os
from pathlib import Path
from typing import Any

import dpt
from dpt._whole_files import check_ending, whole_file
from dpt.cli._flags import UNTRUSTED_STATUS
from dpt.cli._outputs import new_figure, save_figure
from dpt.cli._progress import progress_bar
from dpt.cli._volume_outputs import VolumeOutputs
from dpt.contracts import ContractError
from dpt.io import Scan
from dpt.io._slabs.unfinished import Export
from dpt.volumes import _WATER_PER_MM, GridSpec, Volume

_OF_STILL_SCANS = (
    *("filter", "iterations", "subsets", "regularisation", "region_of_interest", "checkpoint"),
    *("support", "bounds", "initial", "memory"),
)


class Breathing:
    """What the flags ask for. Bad flags are refused, and the files are claimed, when it is made.

    Attributes:
        files: The further outputs that the flags name, by their roles.
    """

    def __init__(self, arguments: argparse.Namespace, outputs: VolumeOutputs) -> None:
        self._arguments, self._outputs, self._prior = arguments, outputs, None
        self._volumes, self._fields = arguments.at or [], arguments.field or []
        named = enumerate(self._volumes + self._fields, 1)
        self.files = {f"output {index} of --at and --field": Path(path) for index, (_, path) in named}
        endings = ".breathing.json", ".breathing.png"
        self._record, self._plot = (outputs.beside(ending, wanted=arguments.moving) for ending in endings)
        if not arguments.moving:
            if arguments.prior or self.files:
                raise ContractError("--prior, --at and --field need --moving")
            return
        unused = [name for name in _OF_STILL_SCANS if getattr(arguments, name) is not None]
        if unused or arguments.method != "fdk":
            raise ContractError(
                f"--moving has its own method; omit --{[*unused, 'method'][0].replace('_', '-')}"
            )
        if arguments.water_per_mm is not None and not 0 < arguments.water_per_mm < math.inf:
            raise ContractError("--water-per-mm must be a positive number")
        if os.environ.get("WORLD_SIZE", "1") != "1":
            raise ContractError("--moving runs in one process; start it without torchrun")
        if self._fields and (arguments.isocentre or arguments.patient_position):
            raise ContractError("--field is in the scanner's frame; omit --isocentre and --patient-position")
        for _, path in self._volumes:
            Export(path, format=arguments.format).check_target()
        for _, path in self._fields:
            check_ending(path, [".nrrd"], "a displacement field")
        self._prior = dpt.load_volume(arguments.prior) if arguments.prior else None
        # A rigid fit would take a part of the breathing, and the moments would then be out of place.
        if arguments.auto or arguments.skip:
            arguments.skip = [*(arguments.skip or ()), "motion"]

    def reconstruct(self, scan: Scan, grid: GridSpec, **level: float | None) -> int:
        """Fit, write, report, and return the exit status. `level` is that of `VolumeOutputs.keywords`."""
        count = len(scan.views)
        for word, _ in self._volumes + self._fields:
            if word not in ("inhale", "exhale") and not (word.isdecimal() and int(word) < count):
                raise ContractError(f"{word!r} is no view; inhale, exhale or 0 to {count - 1} is needed")
        with progress_bar("motion") as report:
            device = self._arguments.device
            result = dpt.reconstruct_moving(scan, grid, prior=self._prior, callback=report, device=device)
        ends = {"inhale": int(result.breathing.argmax()), "exhale": int(result.breathing.argmin())}
        keywords = self._outputs.keywords(scan, **level)
        reference = _save(result.volume(), scan, **keywords)
        for word, path in self._volumes:
            _save(result.volume(ends[word] if word in ends else int(word)), scan, **keywords | {"path": path})
        for word, path in self._fields:
            result.save_field(path, ends[word] if word in ends else int(word))
        verdict = f"{'Trusted' if result.trusted else 'NOT TRUSTED'}: {result.reason}."
        record = {"trusted": result.trusted, "reason": result.reason, **ends}
        with whole_file(self._record) as draft:
            draft.write_text(
                json.dumps(record | {"breathing_mm": result.breathing.round(3).tolist()}, indent=1)
            )
        axes = (figure := new_figure(11, 3.2)).subplots()
        axes.plot(result.breathing, ".-", markersize=3, linewidth=1)
        axes.set(xlabel="view", ylabel="depth of breath (mm)")
        axes.set_title(verdict, wrap=True, parse_math=False)
        save_figure(figure, self._plot)
        print(f"{verdict}\nWrote {', '.join(map(str, [self._record, self._plot, *self.files.values()]))}")
        self._outputs.finish(reference)
        return 0 if result.trusted else UNTRUSTED_STATUS


def _save(volume: Volume, scan: Scan, path: Path | None, units: str, **keywords: Any) -> Volume:
    water = keywords.pop("water_per_mm", _WATER_PER_MM)
    if units == "hu":
        volume = dpt.Volume(1000 * (volume.values / water - 1), volume.grid, "hu")
    if path:
        dpt.io.save_volume(volume, path, views=scan.views, **keywords)
    return volume
