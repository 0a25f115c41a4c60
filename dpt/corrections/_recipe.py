"""The record of a run, which is the recipe for the next samples on the same scanner."""

import base64
import reprlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import numpy as np

from dpt._arguments import finite_tuple, flag
from dpt._model.finding import Finding, check_names
from dpt._model.materials import check_beam_shape
from dpt._model.rings import Detector
from dpt._model.scatter import Exposure
from dpt._spectrum import Spectrum
from dpt._version import __version__
from dpt._whole_files import check_ending, whole_file
from dpt.contracts import ContractError
from dpt.io._common.own_json import parse_record, record_text
from dpt.io._common.reading import PathLike, read_text, reading
from dpt.transport import Collimator


@dataclass(frozen=True, eq=False)
class Recipe:
    """What a run was given and what it found. `correct_scan` takes it for another sample.

    Attributes:
        only: This and `skip` are the arguments of `correct_scan`.
        exposure: Its arguments that describe the beam, if a spectrum was given.
        findings: Those of the run.
        alignment: The axis's shift in mm on the detector, and the roll, tilt and slant in degrees.
        reversed: Whether the scanner turns the other way than its views said.
        beam: The three numbers of the beam that was fitted, if it hardened.
        pixels: The detector's bad pixels and errors of gain, if it has any.
        inputs: The scan's shape, and the identity of its files.
        command: The flags of `dpt reconstruct`, with the grid, if that made the run.
        dpt_version: Of the release that made it.
    """

    only: tuple[str, ...] | None = None
    skip: tuple[str, ...] = ()
    exposure: Exposure | None = None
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
        record = vars(self) | {"findings": list(map(asdict, self.findings))}
        if self.exposure:
            spectrum = [self.exposure.spectrum.energies_kev.tolist(), self.exposure.spectrum.photons.tolist()]
            record["exposure"] = asdict(self.exposure) | {"spectrum": spectrum}
        if self.pixels:
            errors = np.where(self.pixels.bad, np.nan, self.pixels.errors).astype("<f2")
            record["pixels"] = {"shape": errors.shape, "float16": base64.b64encode(errors.tobytes()).decode()}
        with whole_file(path) as draft:
            draft.write_text(record_text("recipe", **record), "ascii")

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read what `save` or `dpt reconstruct --auto` wrote."""
        with reading(path, "a recipe"):
            try:
                return cls(**_read_fields(parse_record(read_text(path), "recipe")))
            except KeyError as key:
                raise ContractError(f"it lacks {key}") from None


def _read_fields(record: dict[str, Any]) -> dict[str, Any]:
    only, exposure, pixels, command = (record[key] for key in ("only", "exposure", "pixels", "command"))
    if not (isinstance(command, list) and all(isinstance(word, str) for word in command)):
        raise ContractError(f'its "command" is {reprlib.repr(command)}; a list of words is needed')
    if pixels is not None:
        errors = np.frombuffer(base64.b64decode(pixels["float16"]), "<f2").reshape(pixels["shape"])
        pixels = Detector(~np.isfinite(errors), np.nan_to_num(errors.astype(np.float32), posinf=0, neginf=0))
    if exposure is not None:
        collimator = exposure["collimator"] and Collimator(**exposure["collimator"])
        spectrum, passed = Spectrum(*exposure["spectrum"]), exposure["grid_transmission"]
        exposure = Exposure.of(spectrum, exposure["detector"], collimator, passed)
    return {
        "only": None if only is None else check_names("only", only),
        "skip": check_names("skip", record["skip"]),
        "exposure": exposure,
        "findings": tuple(Finding(**finding) for finding in record["findings"]),
        "alignment": finite_tuple("alignment", record["alignment"], 4),
        "reversed": flag("reversed", record["reversed"]),
        "beam": None if record["beam"] is None else check_beam_shape(record["beam"]),
        "pixels": pixels,
        "inputs": dict(record["inputs"]),
        "command": tuple(command),
        "dpt_version": str(record["dpt_version"]),
    }
