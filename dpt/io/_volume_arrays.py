"""Volumes stored as bare arrays: TIFF stacks, folders of TIFF slices, and .npy."""

import json
import logging
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import tifffile
from defusedxml import ElementTree

from dpt._arguments import Floats, finite_array
from dpt.contracts import ContractError
from dpt.io._reading import reading
from dpt.io._volume_headers import StoredVolume, is_sheared, mm_per, stated_units, volume_shape
from dpt.io._voxel_bytes import read_voxels
from dpt.volumes import Volume

# One of the numbers that TIFF leaves free for private use.
GEOMETRY_TAG = 65420
# What one byte can become: uncompressed, in LZW, in Deflate under its two numbers, and in PackBits.
_MOST_EXPANSION: dict[int, int] = {1: 1, 5: 4096, 8: 1032, 32946: 1032, 32773: 64}
_FORMAT, _VERSION = "dpt volume", 1


def read_npy(path: Path) -> StoredVolume:
    with path.open("rb") as file:
        first_version = np.lib.format.read_magic(file) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if first_version else np.lib.format.read_array_header_2_0
        sizes, fortran_order, dtype = read(file)
        if dtype.kind not in "biuf":
            raise ContractError(f"its values have type {dtype}; real numbers are needed")
        shape = volume_shape(_without_leading_ones(sizes)[::-1])
        notices: list[str] = []
        values = read_voxels(file, dtype, math.prod(shape), "raw", notices)
    return StoredVolume(values.reshape(shape, order="F" if fortran_order else "C"), None, notices=notices)


def _without_leading_ones(sizes: tuple[int, ...]) -> tuple[int, ...]:
    return _without_leading_ones(sizes[1:]) if len(sizes) > 3 and sizes[0] == 1 else sizes


@contextmanager
def opened_tiff(path: Path) -> Iterator[tifffile.TiffFile]:
    """Open a TIFF. tifffile logs a broken chain of pages and goes on, which would lose slices unseen."""
    faults: list[str] = []

    def note(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.ERROR:
            faults.append(record.getMessage().split("> ")[-1])
        return False

    log = logging.getLogger("tifffile")
    log.addFilter(note)
    try:
        with reading(path, "TIFF"), tifffile.TiffFile(path) as tiff:
            if len(tiff.pages) and tiff.series and not faults:
                yield tiff
            if faults or not len(tiff.pages):
                raise ContractError(f"it is truncated or damaged ({faults[0] if faults else 'no pages'})")
    finally:
        log.removeFilter(note)


def stack_shape(tiff: tifffile.TiffFile) -> tuple[int, ...]:
    """Return the shape of the pages, having checked that they are grey, alike and all present."""
    first = tiff.pages.first
    # Given an array with three or four slices, tifffile by default writes them as the planes of one page.
    planes_are_slices = tiff.is_shaped and first.planarconfig == tifffile.PLANARCONFIG.SEPARATE
    if first.samplesperpixel > 1 and not planes_are_slices:
        raise ContractError(f"it has {first.samplesperpixel} colour values a pixel; grey slices are needed")
    parts = tiff_parts(tiff)
    if len(parts) > 1 and any((part.shape, part.dtype) != (first.shape, first.dtype) for part in parts):
        raise ContractError("its pages differ in size or type; slices that are all alike are needed")
    shape = _without_leading_ones(parts[0].shape if len(parts) == 1 else (len(parts), *first.shape))
    volume_shape((*shape[::-1], 1) if len(shape) == 2 else shape[::-1])
    claimed = math.prod(shape) * first.bitspersample // 8
    if claimed > tiff.filehandle.size * _MOST_EXPANSION.get(first.compression, math.inf):
        raise ContractError(f"it is truncated: its pages describe {claimed:,} bytes of voxels")
    return shape


def tiff_parts(tiff: tifffile.TiffFile) -> list[tifffile.TiffPageSeries]:
    """A stack written page by page is one series a page. Thumbnails are left out."""
    return [series for series in tiff.series if not series.keyframe.is_reduced]


def _own_geometry(tiff: tifffile.TiffFile) -> tuple[Floats, str] | None:
    text = tiff.pages.first.tags.valueof(GEOMETRY_TAG)
    if not isinstance(text, str) or _FORMAT not in text:
        return None
    record = json.loads(text)
    if record["version"] > _VERSION:
        raise ContractError(f"its geometry has version {record['version']}; this dpt reads up to {_VERSION}")
    return finite_array("its affine", record["affine"], (4, 4)), stated_units(record["units"])


def _stated_spacing(tiff: tifffile.TiffFile, notices: list[str]) -> list[float] | None:
    """Return ImageJ's or OME's voxel size. Plain TIFF resolution is a printer's, and has no third axis."""
    if tiff.is_ome:
        pixels = ElementTree.fromstring(tiff.ome_metadata).find(".//{*}Pixels")
        if pixels is not None and all(f"PhysicalSize{axis}" in pixels.attrib for axis in "XYZ"):
            return [
                float(pixels.get(f"PhysicalSize{axis}"))
                * mm_per(pixels.get(f"PhysicalSize{axis}Unit", "um"), notices)
                for axis in "XYZ"
            ]
    imagej = tiff.imagej_metadata or {}
    unit = str(imagej.get("unit", "pixel"))
    if "spacing" not in imagej or unit.startswith("pixel"):
        return None
    steps = (*(1 / resolution for resolution in tiff.pages.first.resolution), abs(imagej["spacing"]))
    units = (unit, imagej.get("yunit", unit), imagej.get("zunit", unit))
    return [step * mm_per(name, notices) for step, name in zip(steps, units, strict=True)]


def read_tiff(path: Path) -> StoredVolume:
    with opened_tiff(path) as tiff:
        own, sizes = _own_geometry(tiff), stack_shape(tiff)
        shape = volume_shape((*sizes[::-1], 1) if own else sizes[::-1])
        parts = [part.asarray() for part in tiff_parts(tiff)]
        stored = StoredVolume((parts[0] if len(parts) == 1 else np.stack(parts)).reshape(shape), None)
        if own:
            stored.affine, stored.units = own
        elif spacing := _stated_spacing(tiff, stored.notices):
            stored.affine = np.diag([*spacing, 1.0])
    return stored


def read_tiff_slices(files: list[Path]) -> StoredVolume:
    """Stack one-page files, in the order given."""
    slices = []
    for path in files:
        with opened_tiff(path) as tiff:
            sizes = stack_shape(tiff)
            if math.prod(sizes[:-2]) != 1:
                raise ContractError("it is a stack itself; name that file, or keep only slices in its folder")
            volume_shape((*sizes[:-3:-1], len(files)))
            slices.append(tiff.asarray().reshape(sizes[-2:]))
            if slices[-1].shape != slices[0].shape:
                raise ContractError(f"its shape is {sizes[-2:]}, but {files[0].name} has {slices[0].shape}")
    return StoredVolume(np.stack(slices), None, notices=_skipped_numbers(files))


def _skipped_numbers(files: list[Path]) -> list[str]:
    numbered = [re.fullmatch(r"(.*?)([0-9]+)([^0-9]*)", path.stem) for path in files]
    names = [match for match in numbered if match]
    if len(names) < len(files) or len({(match[1], match[3]) for match in names}) > 1:
        return [f"its files are not numbered alike; they were taken from {files[0].name} to {files[-1].name}"]
    steps = np.diff([float(match[2]) for match in names])
    return [
        f"the numbers skip between {files[index].name} and {files[index + 1].name}; slices may be missing"
        for index in np.flatnonzero(steps > steps.min(initial=np.inf))[:3]
    ]


def write_tiff(volume: Volume, path: Path) -> None:
    """Write ImageJ's voxel size for other programs, and the whole geometry in a tag of our own."""
    affine = volume.grid.affine
    if is_sheared(affine):
        warnings.warn(
            "the grid is sheared, which TIFF cannot hold; dpt reads the shear back from a tag of its own, "
            "but other programs will show the volume distorted (NRRD has no such limit)",
            stacklevel=3,
        )
    hx, hy, hz = np.linalg.norm(affine[:3, :3], axis=0).tolist()
    record = {"format": _FORMAT, "version": _VERSION, "affine": affine.tolist(), "units": volume.units}
    tifffile.imwrite(
        path,
        volume.values,
        photometric="minisblack",
        description=tifffile.imagej_description(volume.grid.shape, axes="ZYX", spacing=hz, unit="mm"),
        metadata=None,
        resolution=(1 / hx, 1 / hy),
        resolutionunit="none",
        extratags=[(GEOMETRY_TAG, "s", 0, json.dumps(record), True)],
    )
