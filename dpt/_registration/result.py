"""The result of a registration, and its file."""

from __future__ import annotations

import reprlib
from dataclasses import dataclass, field, fields

from dpt._arguments import Floats, finite_array, finite_number, flag
from dpt._whole_files import whole_file
from dpt.contracts import ContractError
from dpt.geometry._se3 import rigid_matrices
from dpt.io._common.own_json import parse_record, record_text
from dpt.io._common.reading import PathLike, read_text, reading, suffix


@dataclass(frozen=True, eq=False, kw_only=True)
class Registration:
    """A pose, and how far to rely on it.

    Attributes:
        pose: The 4x4 matrix from the volume's own frame to the world, in mm, as `render` takes it.
        covariance: (6, 6), of (tx, ty, tz, rx, ry, rz) in `pose @ se3_exp(delta)`, in mm and radians. It
            holds near this pose only, and takes the views' calibration to be exact.
        trusted: False if the match is poor, ambiguous, unsettled or too loose.
        reason: Why it is trusted or not, in a sentence.
        similarity: For each view, the mean correlation of rendered and measured edges, up to 1.
        uncertainty_mm: The RMS error that the covariance predicts over the anatomy.
    """

    pose: Floats
    covariance: Floats = field(repr=False)
    trusted: bool
    reason: str
    similarity: tuple[float, ...]
    uncertainty_mm: float

    def save(self, path: PathLike) -> None:
        """Write every field to a .json file, from which `dpt.io.load_pose` also reads the pose."""
        if suffix(path) != ".json":
            raise ContractError(
                f"cannot write a registration to {path}; a name ending in .json is needed "
                "(dpt.io.save_pose writes the pose alone as .tfm)"
            )
        text = record_text(
            "pose",
            matrix=finite_array("pose", self.pose, (4, 4)).tolist(),
            trusted=flag("trusted", self.trusted),
            reason=self.reason,
            similarity=tuple(finite_array("similarity", self.similarity).tolist()),
            uncertainty_mm=finite_number("uncertainty_mm", self.uncertainty_mm),
            covariance=finite_array("covariance", self.covariance, (6, 6)).tolist(),
        )
        with whole_file(path) as draft:
            draft.write_text(text, encoding="ascii", newline="\n")

    @classmethod
    def load(cls, path: PathLike) -> Registration:
        """Read a .json file that `save` or the command `dpt register` wrote."""
        text = read_text(path)
        with reading(path, "a registration"):
            record = parse_record(text, "pose")
            keys = ["matrix" if entry.name == "pose" else entry.name for entry in fields(cls)]
            if missing := [key for key in keys if key not in record]:
                raise ContractError(
                    f"it lacks {', '.join(missing)}, so it is not a whole registration; "
                    "dpt.io.load_pose reads a pose alone"
                )
            similarity = finite_array('its "similarity"', record["similarity"])
            if similarity.ndim != 1:
                raise ContractError('its "similarity" is not a list; one number per view is needed')
            if not isinstance(record["reason"], str):
                raise ContractError(f'its "reason" is {reprlib.repr(record["reason"])}; text is needed')
            return cls(
                pose=rigid_matrices('its "matrix"', finite_array('its "matrix"', record["matrix"], (4, 4))),
                covariance=finite_array('its "covariance"', record["covariance"], (6, 6)),
                trusted=flag('its "trusted"', record["trusted"]),
                reason=record["reason"],
                similarity=tuple(similarity.tolist()),
                uncertainty_mm=finite_number('its "uncertainty_mm"', record["uncertainty_mm"]),
            )
