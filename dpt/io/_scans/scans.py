"""Measured scans as optical depth, with their views."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpt._arguments import one_of
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.io._common.facts import Facts, named, stated
from dpt.io._common.formats import HDF5
from dpt.io._common.reading import PathLike, existing_path, reading, suffix
from dpt.io._images.depths import PIXELS, to_depths
from dpt.io._images.frame_files import read_frames
from dpt.io._images.radiographs import Field, field_images, placed_views, what_is_missing
from dpt.io._scans.scan_archives import RawScan, read_exchange, read_mat, read_npz
from dpt.io._scans.scan_folders import GEOMETRY_SUFFIXES, geometry_in, read_folder

_ARCHIVES = {**dict.fromkeys(HDF5, read_exchange), ".npz": read_npz, ".mat": read_mat}


@dataclass(frozen=True, eq=False)
class Scan:
    """Projections, ready for `dpt.reconstruct`.

    Attributes:
        depths: Optical depth, (views, rows, columns), FP32 and finite.
        views: One a projection.
        counts: The measured values less the dark field, shaped like `depths`; None if the file held none.
        open_beam: The flat field less the dark field, (rows, columns); None likewise.
        notices: What the reader assumed or had to do, in sentences.
    """

    depths: NDArray[np.float32] = field(repr=False)
    views: tuple[View, ...] = field(repr=False)
    counts: NDArray[np.float32] | None = field(default=None, repr=False)
    open_beam: NDArray[np.float32] | None = field(default=None, repr=False)
    notices: tuple[str, ...] = ()


def _read(
    path: Path, geometry: Path | None, skip: list[Path], facts: Facts, as_stored: bool
) -> tuple[RawScan, Path | None]:
    if path.is_file() and suffix(path) in GEOMETRY_SUFFIXES:
        if geometry is not None:
            raise ContractError("it is a geometry file, and another was given; name the projections instead")
        path, geometry = path.parent, path
    if path.is_dir():
        geometry = geometry or geometry_in(path)
        return read_folder(path, geometry, [*skip, geometry or path], facts, as_stored), geometry
    if suffix(path) in _ARCHIVES:
        return _ARCHIVES[suffix(path)](path, facts, geometry is None), geometry
    return RawScan(read_frames(path, facts, as_stored=as_stored, placed=geometry is None)), geometry


def _refuse_transmission(values: NDArray) -> None:
    """Flat-corrected images are as common as depths, and just as small, but brightest beside the object."""
    sample = values[:: len(values) // 16 + 1]
    if values.dtype.kind == "f" and values.shape[2] >= 8:
        edges = float(np.median(sample[..., (0, -1)]))
        if 0.8 < edges < 1.2 and sample.min() >= 0 and sample.mean(dtype=np.float64) < 0.98 * edges:
            raise ContractError(
                f"its values are near 1 at the sides and lower between, like transmission; give "
                f"{named('flat')} as 1 if so, or else {named('pixels')} as 'depth'"
            )


def load_scan(
    path: PathLike,
    *,
    geometry: PathLike | None = None,
    pixels: str | None = None,
    flat: Field = None,
    dark: Field = None,
    spacing_mm: ArrayLike | None = None,
    source_to_detector_mm: float | None = None,
    source_to_isocentre_mm: float | None = None,
    detector_origin_mm: ArrayLike | None = None,
    in_front_mm: ArrayLike | None = None,
    layout: str | None = None,
) -> Scan:
    """Read projections and their geometry, and correct them with the flat and dark fields.

    Dead pixels are filled in from their neighbours, and a count of zero gives a finite depth.

    Args:
        path: A folder of projections, or the geometry file in it; a stack (TIFF, DICOM, .npy, MetaImage,
            NRRD); Data Exchange HDF5; or a .npz or .mat file laid out as in diffct or the Helsinki data sets.
        geometry: A file for `load_views`. By default the one in the folder, or the scan's own.
        pixels: As for `load_radiograph`.
        flat: A number, an array or an image file, in place of the scan's own flat field.
        dark: Likewise for the dark field.
        spacing_mm: (column pitch, row pitch), or one number.
        source_to_detector_mm: As for `load_views`; or, with the next, in place of the scan's own distances.
        source_to_isocentre_mm: With the last, it makes a Data Exchange scan a cone beam.
        detector_origin_mm: As for `load_views`.
        in_front_mm: As for `load_views`.
        layout: As for `load_views`.
    """
    facts = stated(
        spacing_mm=spacing_mm,
        source_to_detector_mm=source_to_detector_mm,
        source_to_isocentre_mm=source_to_isocentre_mm,
        detector_origin_mm=detector_origin_mm,
        in_front_mm=in_front_mm,
        layout=layout,
    )
    if pixels is not None:
        one_of("pixels", pixels, PIXELS)
    found, geometry_file = existing_path(path), None if geometry is None else existing_path(geometry)
    flats, darks = field_images("flat", flat), field_images("dark", dark)
    skip = [Path(given) for given in (flat, dark) if isinstance(given, str | os.PathLike)]
    with reading(found, "a scan"):
        raw, geometry_file = _read(found, geometry_file, skip, facts, pixels is not None)
    frames = raw.frames
    views, view_notices = placed_views(frames, geometry_file, facts)
    with reading(found, "a scan"):
        if views is None:
            raise ContractError(what_is_missing(frames))
        if len(views) != len(frames.values):
            raise ContractError(
                f"it has {len(frames.values)} projections, but {geometry_file} has {len(views)} views"
            )
        pixels = pixels or frames.pixels
        if pixels in (None, "counts"):
            flats, darks = raw.flat if flats is None else flats, raw.dark if darks is None else darks
        if pixels is None and flats is None:
            _refuse_transmission(frames.values)
        done = to_depths(frames.values, pixels, flats, darks, frames.notices, turning=True)
    return Scan(done.depths, views, done.counts, done.open_beam, (*frames.notices, *view_notices))
