"""The result of a registration, and its file."""

from __future__ import annotations

import math
import reprlib
from dataclasses import dataclass, field
from functools import cached_property

from dpt._arguments import Floats, finite_array, finite_number, flag, one_of
from dpt._whole_files import whole_file
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.geometry._se3 import rigid_matrices
from dpt.io._common.own_json import parse_record, record_text, view_records, views_from_records
from dpt.io._common.reading import PathLike, read_text, reading, suffix

MATCHES = ("bone", "all")


@dataclass(frozen=True, eq=False, kw_only=True)
class Registration:
    """A pose, and how far to rely on it.

    Attributes:
        pose: The 4x4 matrix from the volume's own frame to the world, in mm, as `render` takes it.
        covariance: (6, 6), of (tx, ty, tz, rx, ry, rz) in `pose @ se3_exp(delta)`, in mm and radians. It
            holds near this pose only, and includes the errors of the model and of the views' calibration.
        trusted: False if the match is poor, ambiguous, unsettled or too loose.
        reason: Why it is trusted or not, in a sentence.
        similarity: For each view, the mean correlation of rendered and measured edges, up to 1.
        across_mm: The RMS error across the beam that the covariance predicts over the anatomy: one sigma.
        depth_mm: The same along the beam, or along the least certain direction when there are several views.
        matched: "bone" if the pose is that of the bone in a CT that also holds soft tissue, else "all".
        refined_views: The views that go with the pose, if they are not those that were given.
        distortion: Each view's pincushion and S distortion, if the images showed any: a share of the radius,
            and radians from u toward v, both at the middle of the detector's edge.
    """

    pose: Floats
    covariance: Floats = field(repr=False)
    trusted: bool
    reason: str
    similarity: tuple[float, ...]
    across_mm: float
    depth_mm: float
    matched: str = "all"
    refined_views: tuple[View, ...] | None = field(default=None, repr=False)
    distortion: tuple[tuple[float, ...], ...] | None = None

    @cached_property
    def uncertainty_mm(self) -> float:
        """`across_mm` and `depth_mm` together. A file that holds only this loads with those as NaN."""
        return math.hypot(self.across_mm, self.depth_mm)

    def save(self, path: PathLike) -> None:
        """Write every field to a .json file, from which `dpt.io.load_pose` also reads the pose."""
        if suffix(path) != ".json":
            raise ContractError(
                f"cannot write a registration to {path}; a name ending in .json is needed "
                "(dpt.io.save_pose writes the pose alone as .tfm)"
            )
        lengths = {"across_mm": self.across_mm, "depth_mm": self.depth_mm}
        text = record_text(
            "pose",
            matrix=finite_array("pose", self.pose, (4, 4)).tolist(),
            trusted=flag("trusted", self.trusted),
            reason=self.reason,
            similarity=tuple(finite_array("similarity", self.similarity).tolist()),
            uncertainty_mm=finite_number("uncertainty_mm", self.uncertainty_mm),
            **{name: finite_number(name, value) for name, value in lengths.items() if not math.isnan(value)},
            matched=one_of("matched", self.matched, MATCHES),
            covariance=finite_array("covariance", self.covariance, (6, 6)).tolist(),
            **({"refined_views": view_records(self.refined_views)} if self.refined_views else {}),
            **({"distortion": self.distortion} if self.distortion else {}),
        )
        with whole_file(path) as draft:
            draft.write_text(text, encoding="ascii", newline="\n")

    @classmethod
    def load(cls, path: PathLike) -> Registration:
        """Read a .json file that `save` or the command `dpt register` wrote."""
        text = read_text(path)
        with reading(path, "a registration"):
            record = parse_record(text, "pose")
            keys = ("matrix", "covariance", "trusted", "reason", "similarity", "uncertainty_mm")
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
            across_mm, depth_mm, uncertainty_mm = (
                finite_number(f'its "{name}"', record[name]) if name in record else math.nan
                for name in ("across_mm", "depth_mm", "uncertainty_mm")
            )
            views, distortion = record.get("refined_views"), record.get("distortion")
            if distortion is not None:
                distortion = finite_array('its "distortion"', distortion, (len(similarity), 2)).tolist()
            result = cls(
                pose=rigid_matrices('its "matrix"', finite_array('its "matrix"', record["matrix"], (4, 4))),
                covariance=finite_array('its "covariance"', record["covariance"], (6, 6)),
                trusted=flag('its "trusted"', record["trusted"]),
                reason=record["reason"],
                similarity=tuple(similarity.tolist()),
                across_mm=across_mm,
                depth_mm=depth_mm,
                matched=one_of('its "matched"', record.get("matched", "all"), MATCHES),
                refined_views=None if views is None else views_from_records(views),
                distortion=distortion and tuple(map(tuple, distortion)),
            )
        vars(result)["uncertainty_mm"] = uncertainty_mm
        return result
