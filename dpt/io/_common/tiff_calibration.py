"""What ImageJ and OME say of a TIFF's values and of the size of its pixels.

Plain TIFF resolution is a printer's and has no third axis, so it is not used without ImageJ's unit.
"""

from collections.abc import Callable
from inspect import signature
from typing import Any

import numpy as np
import tifffile
from defusedxml import ElementTree
from numpy.typing import NDArray

from dpt.contracts import ContractError
from dpt.io._common.lengths import mm_per
from dpt.io._common.reading import note
from dpt.io._common.tiff_files import read_orientation

# The functions of ImageJ's Calibration, by their numbers. Its file names their coefficients c0, c1 and so on.
_FUNCTIONS: dict[object, Callable[..., NDArray]] = {
    0: lambda x, a, b: a + x * b,
    1: lambda x, a, b, c: a + x * (b + x * c),
    2: lambda x, a, b, c, d: a + x * (b + x * (c + x * d)),
    3: lambda x, a, b, c, d, e: a + x * (b + x * (c + x * (d + x * e))),
    4: lambda x, a, b: a * np.exp(b * x),
    5: lambda x, a, b: a * x**b,
    6: lambda x, a, b: a * np.where(x == 0, -1000, np.log(b * x)),
    7: lambda x, a, b, c, d: d + (a - d) / (1 + (x / c) ** b),
    8: lambda x, a, b, c, d: np.where(x > a, b * (x - a) ** c * np.exp((a - x) / d), 0),
    9: lambda x, a, b, c: np.where(x > c, a + b * np.log(x - c), np.nan),
    10: lambda x, a, b, c, d: np.where((a <= x) & (x < d), c * ((x - a) / (d - x)) ** (1 / b), 0),
    11: lambda x, a, b, c: a * np.exp(-b * x) + c,
    12: lambda x, a, b, c, d: a + (b - a) * np.exp(-(((x - c) / d) ** 2) / 2),
    13: lambda x, a, b, c: a * (1 - np.exp(-b * x)) + c,
    21: lambda x: np.log10(255 / np.maximum(x, 0.5)),
}
_NO_FUNCTION, _OPTICAL_DENSITY = 20, 21
_UNSCALED = ("", "pixel", "pixels", "reference frame")


def calibrate_values(tiff: tifffile.TiffFile, values: NDArray) -> NDArray:
    """Apply ImageJ's calibration function, giving FP32. ImageJ saves even signed 16 bits by way of one."""
    imagej, kind = tiff.imagej_metadata or {}, values.dtype.str[1:]
    number = imagej.get("cf", _NO_FUNCTION)
    # ImageJ itself applies a function to 8 and 16 bits only, and optical density to 8.
    kinds = ("u1",) if number == _OPTICAL_DENSITY else ("u1", "i1", "u2", "i2")
    if number == _NO_FUNCTION or kind not in kinds:
        return values
    # It holds signed 16 bits as unsigned, and its function takes those.
    levels = np.arange(2 ** (8 * values.itemsize)).astype(kind) + (32768.0 if kind == "i2" else 0.0)
    # Optical density is of the grey that is shown. Photometric 0 means that white is zero.
    reds = (page := tiff.pages.first).colormap
    if number == _OPTICAL_DENSITY and (page.photometric == 0 if reds is None else reds[0, 0] > reds[0, 255]):
        levels = 255 - levels
    coefficients = [float(imagej[f"c{index}"]) for index in range(5) if f"c{index}" in imagej]
    function = _FUNCTIONS.get(number)
    if function is None or len(coefficients) < (count := len(signature(function).parameters) - 1):
        note(f"it does not describe its calibration (function {number}), so as in ImageJ that is not applied")
        return values
    with np.errstate(all="ignore"):
        table = function(levels, *coefficients[:count]).astype(np.float32)
    return (np.maximum(table, 0) if imagej.get("zeroclip") is True else table)[values]


def find_ome_pixels(tiff: tifffile.TiffFile) -> Any:
    """Return the first image's Pixels element, or None if the file is not OME-TIFF."""
    return ElementTree.fromstring(tiff.ome_metadata).find(".//{*}Pixels") if tiff.is_ome else None


def read_pixel_size(tiff: tifffile.TiffFile, axes: str = "XY") -> tuple[float, ...] | None:
    """Return OME's or else ImageJ's size along "XY" or "XYZ" in mm, or None if neither gives them all."""
    pixels, imagej, page = find_ome_pixels(tiff), tiff.imagej_metadata or {}, tiff.pages.first
    if pixels is not None and all(f"PhysicalSize{axis}" in pixels.attrib for axis in axes):
        sizes = [float(pixels.get(f"PhysicalSize{axis}")) for axis in axes]
        units = [pixels.get(f"PhysicalSize{axis}Unit", "um") for axis in axes]
    else:
        units = [str(imagej.get(f"{axis.lower()}unit", imagej.get("unit", ""))) for axis in axes]
        # Where the tags count pixels per cm and the description says "um", ImageJ converts.
        scale = 1e4 if units[0] == "um" and page.resolutionunit == tifffile.RESUNIT.CENTIMETER else 1.0
        sizes = [scale / resolution if resolution else 1.0 for resolution in page.resolution]
        # ImageJ leaves out a spacing of 1.
        sizes.append(abs(float(imagej.get("spacing", 1))))
    if any(unit.casefold() in _UNSCALED for unit in units):
        return None
    try:
        x, y, *z = (size * mm_per(unit) for size, unit in zip(sizes, units, strict=False))
    except ContractError as error:
        note(f"its pixel size was not used: {error}")
        return None
    return (y, x, *z) if read_orientation(tiff) > 4 else (x, y, *z)
