"""The geometry that a caller gives where a file lacks it, and how a reader asks for it.

Errors and notices name a reader's arguments in backticks, so that a front end can put its own words in
their place.
"""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from dpt._arguments import (
    checked_shape,
    finite_array,
    finite_tuple,
    flag,
    one_of,
    positive_number,
    positive_tuple,
)
from dpt.contracts import ContractError

LAYOUTS = ("matrices", "cone_vec", "parallel3d_vec")
# Together these give a view without a geometry file.
VIEW_OPTIONS = ("spacing_mm", "source_to_detector_mm", "source_to_isocentre_mm", "angles_deg")


class MissingArgumentError(ContractError):
    """A file lacks something that the caller can give.

    Attributes:
        missing: The names of the arguments that are asked for, by default those that the message names.
            It says whether one is enough.
    """

    def __init__(self, message: str, missing: Iterable[str] | None = None) -> None:
        super().__init__(message)
        self.missing = tuple(self.arguments if missing is None else missing)


def quote_names(*arguments: str, joiner: str = "and") -> str:
    *others, last = (f"`{argument}`" for argument in arguments)
    return f"{', '.join(others)} {joiner} {last}" if others else last


def missing_for_view(*values: object) -> tuple[str, ...]:
    """Return the names in `VIEW_OPTIONS` whose values, given in that order, are None."""
    return tuple(name for name, value in zip(VIEW_OPTIONS, values, strict=True) if value is None)


def describe_default_orientation(mirror: bool) -> str:
    return (
        f"the image is taken as seen from the {'source' if mirror else 'detector'}, head up; "
        f"if left and right are swapped, {'leave out' if mirror else 'give'} `mirror`"
    )


@dataclass(frozen=True)
class GeometryOptions:
    """The readers' arguments about geometry, as `check_options` returns them. None means not given."""

    shape: tuple[int, ...] | None = None
    spacing_mm: tuple[float, ...] | None = None
    source_to_detector_mm: float | None = None
    source_to_isocentre_mm: float | None = None
    detector_origin_mm: tuple[float, ...] | None = None
    in_front_mm: tuple[float, ...] | None = None
    isocentre_mm: tuple[float, ...] | None = None
    angles_deg: tuple[float, ...] | None = None
    layout: str | None = None
    mirror: bool = False
    # What the images themselves state, for the geometry formats that leave it to them.
    image_spacing_mm: tuple[float, ...] | None = None
    image_origin_mm: tuple[float, ...] | None = None

    def require(self, *arguments: str) -> None:
        if missing := [name for name in arguments if getattr(self, name) is None]:
            raise MissingArgumentError(
                f"the file does not describe the detector fully; give {quote_names(*missing)}"
            )

    def unused(self, *used: str) -> list[str]:
        """Return a notice of the options given but not `used`, as they may seem to have applied."""
        harmless = {"shape", "in_front_mm", "isocentre_mm", "image_spacing_mm", "image_origin_mm", *used}
        names = [f.name for f in fields(self) if f.name not in harmless and getattr(self, f.name)]
        if not names:
            return []
        return [f"{quote_names(*names)} had no effect, since the geometry is complete without it"]


def check_options(**given: Any) -> GeometryOptions:
    """Check a reader's arguments. One number is enough for a square pixel."""
    checked: dict[str, Any] = {}
    for name, value in given.items():
        if value is None:
            continue
        if name == "shape":
            checked[name] = checked_shape(name, value, ("rows", "columns"), "rays")
        elif name == "spacing_mm":
            checked[name] = positive_tuple(name, np.resize(finite_array(name, value, (), (1,), (2,)), 2), 2)
        elif name == "mirror":
            checked[name] = flag(name, value)
        elif name == "layout":
            checked[name] = one_of(name, value, LAYOUTS)
        elif name.startswith("source_to"):
            checked[name] = positive_number(name, value)
        else:
            checked[name] = finite_tuple(name, value, 3 if name in ("in_front_mm", "isocentre_mm") else 2)
    return GeometryOptions(**checked)
