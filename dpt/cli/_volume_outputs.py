"""What `dpt reconstruct` writes: the volume, and a picture beside it."""

import argparse
import re
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import dpt
from dpt import SavedReconstruction, Volume
from dpt._whole_files import check_writable, claim_output, retire_outputs, whole_file
from dpt.cli._messages import keywords_from
from dpt.cli._outputs import new_figure, save_figure
from dpt.contracts import ContractError
from dpt.io import Scan
from dpt.io._slabs.unfinished import Export

_PASSED_ON = ("format", "dtype", "window", "isocentre_mm", "patient_position", "planning_ct")


class VolumeOutputs:
    """The files that the flags name.

    Attributes:
        volume: None if only a picture of one slice is asked for.
        units: "per_mm" or "hu".
    """

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments, output = arguments, arguments.output
        self.volume: Path | None = None if output.suffix.lower() == ".png" else output
        # A folder's name may have a point, but no ending.
        name = re.sub(r"(?i)(\.nii\.gz|(\.ome)?\.[a-z]+)?$", ".png", output.absolute().name, count=1)
        self.picture = self._stem = output.parent / name if self.volume else output
        self._keywords = keywords_from(arguments, *_PASSED_ON)
        is_dicom = arguments.format == "dicom" or (not arguments.format and output.suffix.lower() == ".dcm")
        self.units = arguments.units or ("hu" if is_dicom else "per_mm")
        if self.volume is None and arguments.slice is None:
            raise ContractError(
                f"cannot write a volume to {output}; add --slice for a picture of one slice, or name a .nii, "
                ".nii.gz, .nrrd, .mha, .tif, .zarr or .dcm"
            )
        if arguments.water_per_mm is not None and self.units != "hu":
            raise ContractError("--water-per-mm only sets the scale of HU; add --units hu")
        if self.units == "hu" and self.volume is None:
            raise ContractError(
                "a .png holds grey levels, not HU; write the slice as .tif or .nii, or omit --units"
            )
        if self._keywords and self.volume is None:
            raise ContractError(f"`{min(self._keywords)}` describes a volume's file; write .tif or .nii")

    def check(self, others: dict[str, Path | None]) -> None:
        """Refuse what cannot be written. `others` are the run's further files, by their roles."""
        written = {
            "the output": self._arguments.output,
            "the picture": self.volume and self.picture,
            **others,
        }
        taken = {Path(self._arguments.scan).resolve(): "the scan"}
        for role, path in written.items():
            if path is not None and taken.setdefault(path.resolve(), role) != role:
                raise ContractError(f"{path} is both {taken[path.resolve()]} and {role}; name another file")
        if self.volume:
            Export(self.volume, **self._keywords).check_target()
        self.picture = claim_output(self._stem, named=self.volume is None)
        for path in filter(None, others.values()):
            check_writable(path)

    def beside(self, ending: str, *, wanted: bool = True) -> Path:
        """Return the path of a report, such as ".geometry.json". Unless `wanted`, an earlier one goes."""
        path = self._stem.with_suffix(ending)
        retire_outputs(path)
        return claim_output(path) if wanted else path

    def keywords(self, scan: Scan, **level: float | None) -> dict[str, Any]:
        """Return the file's keywords for `reconstruct_to_file`.

        `level` may hold the beam's `energy_kev` and `water_per_mm`. The flag overrides the latter.
        """
        if self._arguments.water_per_mm is not None:
            level["water_per_mm"] = self._arguments.water_per_mm
        known = {keyword: value for keyword, value in level.items() if value is not None}
        return {"path": self.volume, "units": self.units, **known, **self._keywords}

    def finish(self, result: Volume | SavedReconstruction) -> None:
        (_save_preview if self._arguments.slice is None else _save_slice)(result, self.picture)
        print(f"Wrote {self.volume} and {self.picture}" if self.volume else f"Wrote {self.picture}")


def _save_preview(result: Volume | SavedReconstruction, path: Path) -> None:
    figure = new_figure(15, 4.8)
    # Fitting the layout would draw everything twice. The colour bar takes a fifth of this width.
    figure.set_layout_engine(None)
    margins = {"left": 0.055, "right": 1.07, "bottom": 0.12, "top": 0.96, "wspace": 0.25}
    dpt.plot.slices(result, ax=figure.subplots(1, 3, gridspec_kw=margins))
    save_figure(figure, path)


def _save_slice(result: Volume | SavedReconstruction, path: Path) -> None:
    """Write a grid of one slice as 8-bit grey, with one pixel per voxel and the later axis upwards."""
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
