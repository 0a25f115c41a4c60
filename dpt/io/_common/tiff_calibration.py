"""What ImageJ and OME say of a TIFF's values and of the size of its pixels.

Plain TIFF resolution is a printer's and has no third axis, so it is not used without ImageJ's unit.
"""

from typing import Any

import numpy as np
import tifffile
from defusedxml import ElementTree
from numpy.typing import NDArray

from dpt.contracts import ContractError
from dpt.io._common.lengths import mm_per

# ImageJ numbers its calibration functions. The first four are polynomials of degree one to four.
_POLYNOMIALS = range(4)
_NO_FUNCTION = 20
_UNSCALED = ("", "pixel", "pixels", "reference frame")


def calibrate_values(tiff: tifffile.TiffFile, values: NDArray, notices: list[str]) -> NDArray:
    """Apply ImageJ's calibration function, giving FP32. ImageJ saves even signed 16 bits by way of one."""
    imagej = tiff.imagej_metadata or {}
    function = imagej.get("cf", _NO_FUNCTION)
    # ImageJ itself applies a function to 8 and 16 bits only.
    if function == _NO_FUNCTION or values.dtype.kind not in "iu" or values.itemsize > 2:
        return values
    names = [f"c{power}" for power in range(int(function) + 2)] if function in _POLYNOMIALS else []
    if not names or any(name not in imagej for name in names):
        notices.append(
            f"its ImageJ calibration (function {function}) was not applied, so the values are as stored; "
            "convert the image to 32 bits in ImageJ to apply it"
        )
        return values
    levels = np.arange(2 ** (8 * values.itemsize)).astype(values.dtype)
    # ImageJ holds signed 16 bits as unsigned, and its function takes those.
    inputs = levels + (32768.0 if levels.dtype.kind == "i" and values.itemsize == 2 else 0.0)
    table = np.polynomial.polynomial.polyval(inputs, [float(imagej[name]) for name in names])
    if imagej.get("zeroclip") is True:
        table = np.maximum(table, 0)
    return table.astype(np.float32)[values]


def find_ome_pixels(tiff: tifffile.TiffFile) -> Any:
    """Return the first image's Pixels element, or None if the file is not OME-TIFF."""
    return ElementTree.fromstring(tiff.ome_metadata).find(".//{*}Pixels") if tiff.is_ome else None


def _imagej_lengths(tiff: tifffile.TiffFile) -> list[tuple[float, str]]:
    imagej, page = tiff.imagej_metadata or {}, tiff.pages.first
    unit = str(imagej.get("unit", ""))
    # Where the tags count pixels per cm and the description says "um", ImageJ converts.
    scale = 1e4 if unit == "um" and page.resolutionunit == tifffile.RESUNIT.CENTIMETER else 1.0
    sizes = [scale / resolution if resolution else 1.0 for resolution in page.resolution]
    # ImageJ leaves out a spacing of 1.
    sizes.append(abs(float(imagej.get("spacing", 1))))
    return list(
        zip(sizes, (unit, str(imagej.get("yunit", unit)), str(imagej.get("zunit", unit))), strict=True)
    )


def read_pixel_size(
    tiff: tifffile.TiffFile, notices: list[str], axes: str = "XY"
) -> tuple[float, ...] | None:
    """Return OME's or else ImageJ's size along "XY" or "XYZ" in mm, or None if neither gives them all."""
    pixels = find_ome_pixels(tiff)
    if pixels is not None and all(f"PhysicalSize{axis}" in pixels.attrib for axis in axes):
        names = [f"PhysicalSize{axis}" for axis in axes]
        lengths = [(float(pixels.get(name)), pixels.get(f"{name}Unit", "um")) for name in names]
    else:
        lengths = _imagej_lengths(tiff)[: len(axes)]
    if any(unit.casefold() in _UNSCALED for _, unit in lengths):
        return None
    try:
        return tuple(size * mm_per(unit, notices) for size, unit in lengths)
    except ContractError as error:
        notices.append(f"its pixel size was not used: {error}")
        return None
