"""The record of a run, which is the recipe for the next samples on the same scanner."""

from __future__ import annotations

import base64
import reprlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from dpt._arguments import finite_tuple, flag
from dpt._model.finding import Finding, check_names
from dpt._model.materials import check_beam_shape
from dpt._model.rings import Detector
from dpt._spectrum import Spectrum
from dpt._version import __version__
from dpt._whole_files import check_ending, whole_file
from dpt.contracts import ContractError
from dpt.io._common.own_json import parse_record, record_text
from dpt.io._common.reading import PathLike, read_text, reading
from dpt.transport import Collimator


@dataclass(frozen=True)
class Settings:
    """The arguments of `correct_scan` that say what is corrected."""

    only: tuple[str, ...] | None = None
    skip: tuple[str, ...] = ()
    spectrum: Spectrum | None = None
    detector: str = "integrating"
    collimator: Collimator | None = None
    grid_transmission: tuple[float, ...] = (1.0, 1.0)


@dataclass(frozen=True, eq=False)
class Recipe:
    """What a run was given and what it found. `correct_scan` takes it for another sample.

    Attributes:
        settings: The arguments `only`, `skip` and those that describe the beam.
        findings: Those of the run.
        alignment: The axis's shift in mm on the detector, and the roll, tilt and slant in degrees.
        reversed: Whether the scanner turns the other way than its views said.
        beam: The three numbers of the beam that was fitted, if it hardened.
        pixels: The detector's bad pixels and errors of gain, if it has any.
        inputs: The scan's shape, and the identity of its files.
        command: The flags of `dpt reconstruct`, with the grid, if that made the run.
        dpt_version: Of the release that made it.
    """

    settings: Settings = field(default_factory=Settings)
    findings: tuple[Finding, ...] = ()
    alignment: tuple[float, ...] = (0.0, 0.0, 0.0, 0.0)
    reversed: bool = False
    beam: tuple[float, ...] | None = None
    pixels: Detector | None = field(default=None, repr=False)
    inputs: Mapping[str, Any] = field(default_factory=dict)
    command: tuple[str, ...] = ()
    dpt_version: str = __version__

    def save(self, path: PathLike) -> None:
        """Write a .json file."""
        check_ending(path, (".json",), "a recipe")
        settings, pixels = vars(self.settings).copy(), None
        if spectrum := self.settings.spectrum:
            settings["spectrum"] = [spectrum.energies_kev.tolist(), spectrum.photons.tolist()]
        settings["collimator"] = self.settings.collimator and asdict(self.settings.collimator)
        if self.pixels:
            errors = np.where(self.pixels.bad, np.nan, self.pixels.errors).astype("<f2")
            pixels = {"shape": errors.shape, "float16": base64.b64encode(errors.tobytes()).decode()}
        written = {"settings": settings, "findings": list(map(asdict, self.findings)), "pixels": pixels}
        with whole_file(path) as draft:
            draft.write_text(record_text("recipe", **vars(self) | written), "ascii")

    @classmethod
    def load(cls, path: PathLike) -> Recipe:
        """Read what `save` or `dpt reconstruct --auto` wrote."""
        with reading(path, "a recipe"):
            try:
                return cls._from_record(parse_record(read_text(path), "recipe"))
            except KeyError as key:
                raise ContractError(f"it lacks {key}") from None

    @classmethod
    def _from_record(cls, record: dict[str, Any]) -> Recipe:
        given, command, pixels = record["settings"], record["command"], record["pixels"]
        if not (isinstance(command, list) and all(isinstance(word, str) for word in command)):
            raise ContractError(f'its "command" is {reprlib.repr(command)}; a list of words is needed')
        if pixels is not None:
            errors = np.frombuffer(base64.b64decode(pixels["float16"]), "<f2").reshape(pixels["shape"])
            pixels = Detector(
                ~np.isfinite(errors), np.where(np.isfinite(errors), errors, 0).astype(np.float32)
            )
        settings = Settings(
            None if given["only"] is None else check_names("only", given["only"]),
            check_names("skip", given["skip"]),
            given["spectrum"] and Spectrum(*given["spectrum"]),
            given["detector"],
            given["collimator"] and Collimator(**given["collimator"]),
            finite_tuple("grid_transmission", given["grid_transmission"], 2),
        )
        return cls(
            settings,
            tuple(Finding(**finding) for finding in record["findings"]),
            finite_tuple("alignment", record["alignment"], 4),
            flag("reversed", record["reversed"]),
            None if record["beam"] is None else check_beam_shape(record["beam"]),
            pixels,
            dict(record["inputs"]),
            tuple(command),
            str(record["dpt_version"]),
        )
