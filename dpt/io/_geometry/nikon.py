"""Nikon's .xtekct settings. The format is not published; directions follow the Core Imaging Library."""

import re

import numpy as np
from scipy.spatial.transform import Rotation

from dpt._arguments import positive_number
from dpt.contracts import ContractError
from dpt.geometry import DetectorGeometry, View
from dpt.io._common.lengths import mm_per
from dpt.io._common.number_tables import number
from dpt.io._common.shapes import check_view_count

_ALIGNMENT = (
    "DetectorOffsetX",
    "DetectorOffsetY",
    "ObjectOffsetX",
    "ObjectRoll",
    "ObjectTilt",
    "CentreOfRotationTop",
    "CentreOfRotationBottom",
)


class NikonSettings:
    """The [XTekCT] section. Names are matched whatever their case."""

    def __init__(self, text: str) -> None:
        # configparser refuses the stray lines that other sections hold.
        self._values: dict[str, set[str]] = {}
        section = ""
        for raw in text.split("\n"):
            line = re.split(r"(?:^|\s)[;#]", raw, maxsplit=1)[0].strip()
            name, equals, value = line.partition("=")
            if line.startswith("["):
                section = line.strip("[] \t").casefold()
            elif equals and section == "xtekct":
                self._values.setdefault(name.strip().casefold(), set()).add(value.strip().strip('"'))
        if not self._values:
            raise ContractError("it has no [XTekCT] section with settings")

    def text(self, name: str) -> str:
        found = self._values.get(name.casefold(), {""})
        if len(found) > 1:
            raise ContractError(f"{name} is set more than once, to different values")
        return next(iter(found))

    def number(self, name: str, default: float | None = None) -> float:
        if self.text(name):
            return number(self.text(name), name)
        if default is None:
            raise ContractError(f"{name} is missing from [XTekCT]")
        return default

    def positive(self, name: str) -> float:
        return positive_number(name, self.number(name))

    def count(self, name: str) -> int:
        if not self.positive(name).is_integer():
            raise ContractError(f"{name} is {self.text(name)}; a whole number is needed")
        return int(self.number(name))


def nikon_views(settings: NikonSettings) -> tuple[tuple[View, ...], list[str]]:
    """Return views in the frame of the turning sample, whose z axis is the axis of rotation."""
    unit = mm_per(settings.text("Units"), [])
    shape = (settings.count("DetectorPixelsY"), settings.count("DetectorPixelsX"))
    pitch = np.array([settings.positive("DetectorPixelSizeX"), settings.positive("DetectorPixelSizeY")])
    near, far = settings.positive("SrcToObject"), settings.positive("SrcToDetector")
    if far < near:
        raise ContractError(f"SrcToDetector is {far:g}; at least SrcToObject ({near:g}) is needed")
    count = settings.count("Projections")
    check_view_count(count)
    angles = settings.number("InitialAngle", 0) + settings.number("AngularStep") * np.arange(count)

    # Older files place the axis by its shadow at the top and the bottom of the detector.
    top, bottom = settings.number("CentreOfRotationTop", 0), settings.number("CentreOfRotationBottom", 0)
    axis_shift = settings.number("ObjectOffsetX", (top + bottom) / 2 * near / far)
    roll = settings.number("ObjectRoll", np.degrees(np.arctan2(bottom - top, shape[0] * pitch[1])))
    lean = Rotation.from_euler("XY", [-settings.number("ObjectTilt", 0), roll], degrees=True)

    # In the scanner the beam runs along +y, and the first pixel is at the top, on the +x side.
    source = np.array([axis_shift, -near, 0])
    half_width, half_height = pitch * (shape[1] - 1, shape[0] - 1) / 2
    across, up = -settings.number("DetectorOffsetX", 0), settings.number("DetectorOffsetY", 0)
    origin = source + np.array([across + half_width, far, up + half_height])
    vectors = np.array([unit * source, unit * origin, (-1, 0, 0), (0, 0, -1)])
    turns = (lean * Rotation.from_euler("z", 180 - angles[:, None], degrees=True)).as_matrix()
    views = tuple(DetectorGeometry(s, o, u, v, unit * pitch, shape) for s, o, u, v in vectors @ turns)

    used = [name for name in _ALIGNMENT if settings.number(name, 0)]
    notice = f"Nikon does not publish the signs of {', '.join(used)}; check a slice for doubled edges"
    return views, [notice] if used else []
