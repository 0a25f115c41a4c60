"""Volumes as TIFF stacks, and as folders of TIFF slices."""

import math
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from defusedxml import ElementTree

from dpt._arguments import Floats, finite_array
from dpt.contracts import ContractError
from dpt.io._common.formats import VOLUME_TAG
from dpt.io._common.lengths import mm_per
from dpt.io._common.own_json import parse_record, record_text
from dpt.io._common.shapes import volume_shape
from dpt.io._common.tiff_files import open_tiff, pages_shape, read_pages
from dpt.io._volumes.volume_headers import StoredVolume, is_sheared, parse_units
from dpt.volumes import GridSpec, Volume


def _read_own_geometry(tiff: tifffile.TiffFile) -> tuple[Floats, str] | None:
    text = tiff.pages.first.tags.valueof(VOLUME_TAG)
    if not isinstance(text, str) or "dpt-volume" not in text:
        return None
    record = parse_record(text, "volume")
    return finite_array("its affine", record["affine"], (4, 4)), parse_units(record["units"])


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
    with open_tiff(path) as tiff:
        own, values = _read_own_geometry(tiff), read_pages(tiff)
        # dpt's own stack of one slice is a single page.
        shape = volume_shape((*values.shape[::-1], 1) if own else values.shape[::-1])
        stored = StoredVolume(values.reshape(shape), None)
        if own:
            stored.affine, stored.units = own
        elif spacing := _stated_spacing(tiff, stored.notices):
            stored.affine = np.diag([*spacing, 1.0])
    return stored


def read_tiff_slices(files: list[Path]) -> StoredVolume:
    """Stack one-page files, in the order given."""
    slices = []
    for path in files:
        with open_tiff(path) as tiff:
            sizes = pages_shape(tiff)
            if math.prod(sizes[:-2]) != 1:
                raise ContractError("it is a stack itself; name that file, or keep only slices in its folder")
            volume_shape((*sizes[:-3:-1], len(files)))
            slices.append(read_pages(tiff).reshape(sizes[-2:]))
            if slices[-1].shape != slices[0].shape:
                raise ContractError(f"its shape is {sizes[-2:]}, but {files[0].name} has {slices[0].shape}")
    return StoredVolume(np.stack(slices), None, notices=_check_numbering(files))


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


def make_tiff_options(grid: GridSpec, units: str) -> dict[str, Any]:
    """Return keywords for `tifffile.imwrite`: ImageJ's voxel size, and the whole geometry in dpt's tag."""
    affine = grid.affine
    if is_sheared(affine):
        warnings.warn(
            "the grid is sheared, which TIFF cannot hold; dpt reads the shear back from a tag of its own, "
            "but other programs will show the volume distorted (NRRD has no such limit)",
            stacklevel=4,
        )
    hx, hy, hz = np.linalg.norm(affine[:3, :3], axis=0).tolist()
    record = record_text("volume", affine=affine.tolist(), units=units)
    return {
        "photometric": "minisblack",
        "description": tifffile.imagej_description(grid.shape, axes="ZYX", spacing=hz, unit="mm"),
        "metadata": None,
        "resolution": (1 / hx, 1 / hy),
        "resolutionunit": "none",
        "extratags": [(VOLUME_TAG, "s", 0, record, True)],
    }


def write_tiff(volume: Volume, path: Path) -> None:
    tifffile.imwrite(path, volume.values, **make_tiff_options(volume.grid, volume.units))
