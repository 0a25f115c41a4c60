"""What a user can state about a view when a file does not, and how to ask for it."""

from dataclasses import dataclass, fields

import numpy as np
from numpy.typing import ArrayLike

from dpt._arguments import checked_shape, finite_array, finite_tuple, one_of, positive_number, positive_tuple
from dpt.contracts import ContractError

LAYOUTS = ("matrices", "cone_vec", "parallel3d_vec")

FLAGS = {
    "angles_deg": "--angles",
    "dark": "--dark",
    "detector_origin_mm": "--detector-origin",
    "flat": "--flat",
    "geometry": "--geometry",
    "in_front_mm": "--in-front",
    "layout": "--layout",
    "pixels": "--pixels",
    "shape": "--detector-size",
    "source_to_detector_mm": "--source-to-detector",
    "source_to_isocentre_mm": "--source-to-isocentre",
    "spacing_mm": "--pixel-size",
}


def named(*keywords: str, joiner: str = "and") -> str:
    """Name facts both as Python's keywords and as the command line's flags."""
    return f" {joiner} ".join(f"{keyword} ({FLAGS[keyword]})" for keyword in keywords)


@dataclass(frozen=True)
class Facts:
    """The keywords of the readers, checked. None means that the user did not say."""

    shape: tuple[int, ...] | None = None
    spacing_mm: tuple[float, ...] | None = None
    source_to_detector_mm: float | None = None
    source_to_isocentre_mm: float | None = None
    detector_origin_mm: tuple[float, ...] | None = None
    in_front_mm: tuple[float, ...] | None = None
    isocentre_mm: tuple[float, ...] | None = None
    angles_deg: tuple[float, ...] | None = None
    layout: str | None = None
    # What the images themselves state, for the formats that leave it to them.
    image_spacing_mm: tuple[float, ...] | None = None
    image_origin_mm: tuple[float, ...] | None = None

    def require(self, *keywords: str) -> None:
        missing = [keyword for keyword in keywords if getattr(self, keyword) is None]
        if missing:
            raise ContractError(f"the file does not describe the detector fully; give {named(*missing)}")

    def unused(self, *used: str) -> list[str]:
        """Return a notice for what the user stated in vain, so that nobody believes it took effect."""
        harmless = {"shape", "in_front_mm", "isocentre_mm", "image_spacing_mm", "image_origin_mm", *used}
        names = [f.name for f in fields(self) if f.name not in harmless and getattr(self, f.name) is not None]
        return [f"{named(*names)} had no effect, since the geometry is complete without it"] if names else []


def stated(**given: ArrayLike | None) -> Facts:
    """Check a reader's keywords. One number is enough for a square pixel."""
    checked: dict = {}
    for name, value in given.items():
        if value is None:
            continue
        if name == "shape":
            checked[name] = checked_shape(name, value, ("rows", "columns"), "rays")  # type: ignore[arg-type]
        elif name == "spacing_mm":
            checked[name] = positive_tuple(name, np.resize(finite_array(name, value, (), (1,), (2,)), 2), 2)
        elif name == "layout":
            checked[name] = one_of(name, value, LAYOUTS)
        elif name.startswith("source_to"):
            checked[name] = positive_number(name, value)  # type: ignore[arg-type]
        else:
            checked[name] = finite_tuple(name, value, 3 if name in ("in_front_mm", "isocentre_mm") else 2)
    return Facts(**checked)
