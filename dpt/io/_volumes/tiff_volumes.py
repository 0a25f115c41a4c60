"""Volumes as TIFF stacks, and as folders of TIFF slices."""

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
from dpt.io._common.lengths import mm_per
from dpt.io._common.own_json import parse_record, record_text
from dpt.io._common.reading import files_in, note
from dpt.io._common.shapes import volume_shape
from dpt.io._common.tiff_calibration import calibrate_values, find_ome_pixels, read_pixel_size
from dpt.io._common.tiff_files import open_tiff, read_pages
from dpt.io._volumes.volume_headers import UNIT_NAMES, StoredVolume, VolumeHeader, make_affine, parse_units

_NOT_SLICES = {"C": "channels", "T": "time points", "A": "angles", "E": "wavelengths", "R": "tiles"}
_NOT_AS_SHOWN: dict[int, str] = {
    tifffile.PHOTOMETRIC.MINISWHITE: "it stores white as zero; its values were not inverted",
    tifffile.PHOTOMETRIC.PALETTE: "its values are indices into a palette, which was not applied",
}


def _stage_fits(planes: list[Any], size: tuple[float, ...]) -> bool:
    """Whether OME's planes lie one above another, a slice apart. OME gives its stage no directions."""
    planes = sorted(planes, key=lambda plane: int(plane.get("TheZ", 0)))
    moves = np.diff([[float(plane.get(f"Position{axis}", 0)) for axis in "XYZ"] for plane in planes], axis=0)
    units = [planes[0].get(f"Position{axis}Unit", "reference frame") for axis in "XYZ"]
    # Positions without a unit can show only whether the steps are even.
    guess = size[2] / np.abs(moves[:, 2].mean())
    moves *= [guess if unit == "reference frame" else mm_per(unit, quietly=True) for unit in units]
    moves = np.nan_to_num(moves)
    step = (0, 0, np.sign(moves[:, 2].sum()) * size[2])
    return bool((np.abs(np.cumsum(moves - step, axis=0)) < np.divide(size, 2)).all())


def _read_affine(tiff: tifffile.TiffFile, rows: int) -> Floats | None:
    """Return the placement that OME or ImageJ gives, or None without a voxel size."""
    imagej, pixels = tiff.imagej_metadata or {}, find_ome_pixels(tiff)
    is_default = pixels is None and "spacing" not in imagej
    # The default spacing of 1 is that of slices, and not of channels or times.
    if (is_default and set("CT") & set(tiff.series[0].axes)) or not (size := read_pixel_size(tiff, "XYZ")):
        return None
    if is_default and not 0.05 < size[2] / size[0] < 20:
        note(f"its slice spacing is ImageJ's default of one unit, {size[2]:g} mm; check it")
    planes = [] if pixels is None else pixels.findall("{*}Plane")
    if any(float(plane.get(f"Position{axis}", 0)) for plane in planes for axis in "XYZ"):
        if len(planes) > 1 and not _stage_fits(planes, size):
            note("by their OME stage positions, its planes are no even stack of that size")
            return None
        note("its OME stage positions are in the microscope's frame; the first voxel is put at the origin")
    # ImageJ's origin is the index at which a coordinate is zero.
    steps, zero = np.array(size), [float(imagej.get(f"{axis}origin", 0)) for axis in "xyz"]
    if imagej.get("inverty") is True:
        steps[1], zero[1] = -steps[1], zero[1] or rows - 1
        note("its y coordinate is inverted in ImageJ, so y falls from each row to the next")
    return make_affine(np.diag(steps), -steps * zero)


def _open(path: Path, *, is_slice: bool = False) -> tuple[StoredVolume, dict[str, Any]]:
    """Return a stack, or a slice of a folder, and dpt's own record if it has one."""
    with open_tiff(path) as tiff:
        imagej, page, series = tiff.imagej_metadata or {}, tiff.pages.first, tiff.series[0]
        text, values = page.tags.valueof(VOLUME_TAG), read_pages(tiff)
        record = parse_record(text, "volume") if isinstance(text, str) and "dpt-volume" in text else {}
        # dpt's own stack of one slice is a single page.
        values = values.reshape(volume_shape((*values.shape[::-1], *[1] * bool(record or is_slice))))
        # ImageJ uses these two for its display alone.
        if page.photometric in _NOT_AS_SHOWN and not imagej:
            note(_NOT_AS_SHOWN[page.photometric])
        if (imagej or tiff.is_ome) and len(tiff.pages) > len(values):
            note(f"only {len(values)} of its {len(tiff.pages)} pages are described, and were read")
        axes = "".join(axis for axis, size in zip(series.axes, series.shape, strict=True) if size > 1)
        # tifffile signs as ImageJ 1.11a, and marks the pages of any array as channels unless it is told more.
        is_default = imagej.get("ImageJ") == "1.11a" and imagej.get("mode") == "grayscale"
        if sorted(axes) == sorted("ZYX"):
            values = values.transpose([axes.index(axis) for axis in "ZYX"])
        elif axes[:1] in _NOT_SLICES and ("unit" in imagej or not is_default):
            note(f"its pages are marked as {_NOT_SLICES[axes[0]]}, but were taken as slices")
        affine: Floats | None
        if record:
            affine, units = finite_array("its affine", record["affine"], (4, 4)), parse_units(record["units"])
        else:
            # ImageJ's unit is that of calibrated values, which are floating point.
            is_calibrated = calibrate_values(tiff, values[:0]).dtype.kind == "f"
            affine = None if is_slice else _read_affine(tiff, values.shape[1])
            units = parse_units(str(imagej.get("vunit"))) if is_calibrated else "unknown"
    return StoredVolume(values.shape, lambda n: calibrate_values(tiff, values[::n]), affine, units), record


def read_tiff(path: Path) -> StoredVolume:
    return _open(path)[0]


def read_tiff_slices(folder: Path) -> StoredVolume:
    """Stack a folder's one-page files, in the order of their numbers."""
    files = files_in(folder, TIFF)
    Limit.FILES.check(len(files), "it")
    first, own = _open(files[0], is_slice=True)

    def read_plane(index: int) -> NDArray:
        one, record = _open(path := files[index], is_slice=True)
        if (size := one.shape[1:]) != first.shape[1:]:
            raise ContractError(f"{path}: its shape is {size}, but {files[0].name} has {first.shape[1:]}")
        if one.shape[0] > 1:
            raise ContractError(f"{path}: it is a stack itself; name that file, or keep only slices there")
        # Each of dpt's slices holds its own place, so any unbroken part of them is a volume.
        if "slice" in own and record.get("slice") != own["slice"] + index:
            raise ContractError(f"the slice before {path.name} is missing, or is of another volume")
        stack.units = stack.units if one.units == stack.units else "unknown"
        return np.array(one.load()[0])

    def read(step: int) -> NDArray:
        return np.stack([read_plane(index) for index in range(0, len(files), step)])

    if "slice" not in own:
        _check_numbering(files)
    elif len(files) != own["slices"]:
        note(f"it holds {len(files)} of the volume's {own['slices']} slices")
    affine = first.affine if "slice" in own else None
    stack = StoredVolume((len(files), *first.shape[1:]), read, affine, first.units)
    return stack


def _check_numbering(files: list[Path]) -> None:
    names = [match for path in files if (match := re.fullmatch(r"(.*?)([0-9]+)([^0-9]*)", path.stem))]
    if len(names) < len(files) or len({(match[1], match[3]) for match in names}) > 1:
        note(f"its files are not numbered alike; they were taken from {files[0].name} to {files[-1].name}")
        return
    steps = np.diff([float(match[2]) for match in names])
    for at in np.flatnonzero(steps > steps.min(initial=np.inf))[:3]:
        note(f"the numbers skip between {files[at].name} and {files[at + 1].name}; slices may be missing")


def start_tiff(path: Path, volume: VolumeHeader, **more: object) -> int:
    """ImageJ gets the voxel size and the window, and dpt's own tag the whole geometry, and `more`."""
    grid, units = volume.grid, volume.units
    hx, hy, hz = np.linalg.norm(grid.affine[:3, :3], axis=0).tolist()
    # ITK needs the resolution per centimetre, which ImageJ converts only to um. Plain stacks promise mm.
    unit_mm = 10 if volume.line or more else 1
    spacing, unit = (1e3 * hz, "um") if unit_mm > 1 else (hz, "mm")
    imagej: dict[str, Any] = {"spacing": spacing, "unit": unit}
    if volume.line:
        imagej.update(cf=0, c0=volume.line[1], c1=volume.line[0], vunit=UNIT_NAMES.get(units, "value"))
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
