"""Volumes as TIFF stacks, and as folders of TIFF slices."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray

from dpt._arguments import Floats, finite_array
from dpt._limits import Limit
from dpt.contracts import ContractError
from dpt.io._common.formats import TIFF, VOLUME_TAG
from dpt.io._common.own_json import parse_record, record_text
from dpt.io._common.reading import files_in
from dpt.io._common.shapes import volume_shape
from dpt.io._common.tiff_calibration import calibrate_values, find_ome_pixels, read_pixel_size
from dpt.io._common.tiff_files import open_tiff, pages_shape, read_pages
from dpt.io._volumes.volume_headers import UNIT_NAMES, StoredVolume, VolumeHeader, parse_units

_NOT_SLICES = {"C": "channels", "T": "time points", "A": "angles", "E": "wavelengths", "R": "tiles"}


def _read_own_record(tiff: tifffile.TiffFile) -> dict[str, Any]:
    text = tiff.pages.first.tags.valueof(VOLUME_TAG)
    return parse_record(text, "volume") if isinstance(text, str) and "dpt-volume" in text else {}


def _place_as_recorded(values: NDArray, record: dict[str, Any]) -> StoredVolume:
    return StoredVolume(
        values, finite_array("its affine", record["affine"], (4, 4)), parse_units(record["units"])
    )


def _read_affine(tiff: tifffile.TiffFile, shape: tuple[int, ...], notices: list[str]) -> Floats | None:
    """Return the placement that OME or ImageJ gives, or None without a voxel size."""
    imagej, pixels = tiff.imagej_metadata or {}, find_ome_pixels(tiff)
    planes = [] if pixels is None else pixels.findall("{*}Plane")
    if any(float(plane.get(f"Position{axis}", 0)) for plane in planes for axis in "XYZ"):
        notices.append("its OME stage positions were not used; the first voxel is at the origin")
    # The default spacing of 1 is that of slices, and not of channels or times.
    if pixels is None and "spacing" not in imagej and set("CT") & set(tiff.series[0].axes):
        return None
    size = read_pixel_size(tiff, notices, "XYZ")
    if size is None:
        return None
    if pixels is None and "spacing" not in imagej and not 0.05 < size[2] / size[0] < 20:
        notices.append(f"its slice spacing is ImageJ's default of one unit, {size[2]:g} mm; check it")
    # ImageJ's origin is the index at which a coordinate is zero.
    steps, zero = np.array(size), [float(imagej.get(f"{axis}origin", 0)) for axis in "xyz"]
    if imagej.get("inverty") is True:
        steps[1], zero[1] = -steps[1], zero[1] or shape[1] - 1
        notices.append("its y coordinate is inverted in ImageJ, so y falls from each row to the next")
    affine = np.diag([*steps, 1.0])
    affine[:3, 3] = -steps * zero
    return affine


def _read_values(tiff: tifffile.TiffFile, notices: list[str]) -> NDArray:
    """Return the calibrated pages, with notices of the tags that were not applied."""
    page = tiff.pages.first
    if page.tags.valueof("Orientation", 1) != 1:
        notices.append("its Orientation tag was not applied; rows and columns are as stored")
    # ImageJ uses these two for its display alone.
    if page.photometric == tifffile.PHOTOMETRIC.MINISWHITE and not tiff.is_imagej:
        notices.append("it stores white as zero; its values were not inverted")
    if page.photometric == tifffile.PHOTOMETRIC.PALETTE and not tiff.is_imagej:
        notices.append("its values are indices into a palette, which was not applied")
    return calibrate_values(tiff, read_pages(tiff), notices)


def _read_units(tiff: tifffile.TiffFile, values: NDArray) -> str:
    """ImageJ's unit is that of calibrated values, which are floating point."""
    unit = (tiff.imagej_metadata or {}).get("vunit", "") if values.dtype.kind == "f" else ""
    return parse_units(str(unit))


def _has_default_axes(tiff: tifffile.TiffFile) -> bool:
    """tifffile signs as ImageJ 1.11a, and marks the pages of any array as channels unless it is told more."""
    imagej = tiff.imagej_metadata or {}
    return imagej.get("ImageJ") == "1.11a" and imagej.get("mode") == "grayscale" and "unit" not in imagej


def read_tiff(path: Path) -> StoredVolume:
    notices: list[str] = []
    with open_tiff(path) as tiff:
        own, values = _read_own_record(tiff), _read_values(tiff, notices)
        if own:
            # dpt's own stack of one slice is a single page.
            return _place_as_recorded(values.reshape(volume_shape((*values.shape[::-1], 1))), own)
        values, series = values.reshape(volume_shape(values.shape[::-1])), tiff.series[0]
        if (tiff.is_imagej or tiff.is_ome) and len(tiff.pages) > len(values):
            notices.append(f"only {len(values)} of its {len(tiff.pages)} pages are described, and were read")
        axes = "".join(axis for axis, size in zip(series.axes, series.shape, strict=True) if size > 1)
        if sorted(axes) == sorted("ZYX"):
            values = values.transpose([axes.index(axis) for axis in "ZYX"])
        elif (meaning := _NOT_SLICES.get(axes[:1])) and not _has_default_axes(tiff):
            notices.append(f"its pages are marked as {meaning}, but were taken as slices")
        return StoredVolume(
            values, _read_affine(tiff, values.shape, notices), _read_units(tiff, values), notices
        )


def read_tiff_slices(folder: Path) -> StoredVolume:
    """Stack a folder's one-page files, in the order of their numbers."""
    files, slices, units, records = files_in(folder, TIFF), [], set(), []
    Limit.FILES.check(len(files), "it")
    notices = _check_numbering(files)
    for path in files:
        with open_tiff(path) as tiff:
            sizes = pages_shape(tiff)
            if math.prod(sizes[:-2]) != 1:
                raise ContractError("it is a stack itself; name that file, or keep only slices in its folder")
            volume_shape((sizes[-1], sizes[-2], len(files)))
            slices.append(_read_values(tiff, notices).reshape(sizes[-2:]))
            records.append(_read_own_record(tiff))
            units.add(_read_units(tiff, slices[-1]))
            if slices[-1].shape != slices[0].shape:
                raise ContractError(f"its shape is {sizes[-2:]}, but {files[0].name} has {slices[0].shape}")
    if all("slice" in record for record in records):
        # Each of dpt's slices holds its own place, so any unbroken part of them is a volume.
        for path, step in zip(files[1:], np.diff([record["slice"] for record in records]), strict=True):
            if step != 1:
                raise ContractError(f"the slice before {path.name} is missing, or is of another volume")
        whole, count = _place_as_recorded(np.stack(slices), records[0]), records[0]["slices"]
        whole.notices = [f"it holds {len(files)} of the volume's {count} slices"] * (len(files) != count)
        return whole
    return StoredVolume(np.stack(slices), None, units.pop() if len(units) == 1 else "unknown", notices)


def _check_numbering(files: list[Path]) -> list[str]:
    numbered = [re.fullmatch(r"(.*?)([0-9]+)([^0-9]*)", path.stem) for path in files]
    names = [match for match in numbered if match]
    if len(names) < len(files) or len({(match[1], match[3]) for match in names}) > 1:
        return [f"its files are not numbered alike; they were taken from {files[0].name} to {files[-1].name}"]
    steps = np.diff([float(match[2]) for match in names])
    return [
        f"the numbers skip between {files[index].name} and {files[index + 1].name}; slices may be missing"
        for index in np.flatnonzero(steps > steps.min(initial=np.inf))[:3]
    ]


def start_tiff(path: Path, volume: VolumeHeader, **more: object) -> int:
    """ImageJ gets the voxel size and the window, and dpt's own tag the whole geometry, and `more`."""
    grid, units = volume.grid, volume.units
    hx, hy, hz = np.linalg.norm(grid.affine[:3, :3], axis=0).tolist()
    # ITK needs the resolution per centimetre, which ImageJ converts only to um. Plain stacks promise mm.
    unit_mm = 10 if volume.line or more else 1
    imagej: dict[str, Any] = (
        {"spacing": 1e3 * hz, "unit": "um"} if unit_mm > 1 else {"spacing": hz, "unit": "mm"}
    )
    if volume.line:
        imagej |= {
            "cf": 0,
            "c0": volume.line[1],
            "c1": volume.line[0],
            "vunit": UNIT_NAMES.get(units, "value"),
        }
    record = record_text("volume", comment=volume.comment, affine=grid.affine.tolist(), units=units, **more)
    place = tifffile.imwrite(
        path,
        shape=grid.shape,
        dtype=volume.dtype,
        byteorder="<",
        photometric="minisblack",
        description=tifffile.imagej_description(grid.shape, axes="ZYX", **imagej),
        metadata=None,
        resolution=(unit_mm / hx, unit_mm / hy),
        resolutionunit="centimeter" if unit_mm > 1 else "none",
        extratags=[(VOLUME_TAG, "s", 0, record, True)],
        returnoffset=True,
    )
    assert place is not None
    return place[0]
