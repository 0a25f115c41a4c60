"""Measured scans as optical depth, with their views: read whole, or opened to be read on demand."""

import hashlib
import os
import warnings
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpt._arguments import finite_number, finite_tuple, one_of, positive_number, whole_number
from dpt._scan import Scan, Stack
from dpt.contracts import ContractError, InputNotice
from dpt.geometry._trajectory import Trajectory
from dpt.io._common.geometry_options import check_options
from dpt.io._common.reading import PathLike, existing_path, reading, warn_of
from dpt.io._images.depths import PIXELS, VIEWS_TO_JUDGE, convert
from dpt.io._images.radiographs import ReferenceImages
from dpt.io._scans.row_cache import cache_rows
from dpt.io._scans.scan_sources import align_axis, find_views, read_given_reference, read_source, read_weights
from dpt.io._scans.stored_scans import ScanRequest, StoredScan

# Opening a scan reads about this much of it, to find the open beam's level and the pixels that never count.
_SAMPLED_BYTES = 2**26
_HELD = "it cannot be read by rows"


def _prepare_images(stored: StoredScan, request: ScanRequest) -> tuple[Stack, NDArray]:
    """Return the images with the axis upright, ready to be read by rows, and the indices of a sample."""
    images = Stack.of(stored.values)
    size = images.size * images.dtype.itemsize
    if isinstance(stored.values, np.ndarray) and size > 4 * _SAMPLED_BYTES:
        stored.notices.append(
            f"{_HELD}, so its {size / 1e9:.2g} GB are held in memory; to avoid that, save it uncompressed, "
            "as TIFF, MetaImage or a C-ordered .npy"
        )
    images = images.transpose() if request.horizontal else images
    if images.reads_whole_images:
        # The sample would decode all of a small scan anyway.
        images = Stack.of(images[:]) if size <= _SAMPLED_BYTES else cache_rows(images, request.resources)
    count = min(max(_SAMPLED_BYTES * len(images) // size, VIEWS_TO_JUDGE), len(images))
    return images, np.arange(count) * len(images) // count


def _fingerprint(stored: StoredScan, references: list[NDArray | None], *options: object) -> str:
    files = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in stored.files]
    digest = hashlib.sha256(repr((files, options, [image is None for image in references])).encode())
    for image in references:
        digest.update(b"" if image is None else image.tobytes())
    return digest.hexdigest()


def open_scan(
    path: PathLike,
    *,
    geometry: PathLike | None = None,
    pixels: str | None = None,
    flat: ReferenceImages = None,
    dark: ReferenceImages = None,
    spacing_mm: ArrayLike | None = None,
    source_to_detector_mm: float | None = None,
    source_to_isocentre_mm: float | None = None,
    detector_origin_mm: ArrayLike | None = None,
    in_front_mm: ArrayLike | None = None,
    layout: str | None = None,
    scan_angles_deg: ArrayLike | None = None,
    detector_radius_mm: float | None = None,
    axis: str = "vertical",
    axis_offset_pixels: float = 0.0,
    axis_roll_deg: float = 0.0,
    binning: int = 1,
    every: int = 1,
    weights: PathLike | ArrayLike | None = None,
) -> Scan:
    """Open projections of any size with their geometry, and correct them with the flat and dark fields.

    Every file's header is checked now, and a few projections are read. The rest are read when they are
    indexed. Dead pixels are masked and filled in from their neighbours, and a count of zero gives a finite
    depth. Notices are also given as warnings.

    Args:
        path: A folder of projections, or the geometry file in it; a stack (TIFF, DICOM, .npy, MetaImage,
            NRRD); Data Exchange or NeXus NXtomo HDF5; Zeiss .txrm; or a .npz or .mat file laid out as in
            diffct or the Helsinki data sets.
        geometry: A file for `load_views`. By default the one in the folder, or the scan's own.
        pixels: As for `load_radiograph`.
        flat: A number, an array, an image file or a folder of them, in place of the scan's own flat field.
        dark: Likewise for the dark field.
        spacing_mm: (column pitch, row pitch) of the stored images, or one number.
        source_to_detector_mm: As for `load_views`; or, with the next, in place of the scan's own distances.
        source_to_isocentre_mm: With the last, it makes a parallel scan a cone beam.
        detector_origin_mm: As for `load_views`.
        in_front_mm: As for `load_views`.
        layout: As for `load_views`.
        scan_angles_deg: (first, step), in the sense of `circular_views`. With the pitch and the distances,
            it describes a circular scan without a geometry file. It also replaces a file's own angles.
        detector_radius_mm: As for `circular_views`, where the scan or `scan_angles_deg` describes a circle.
        axis: "horizontal" if the rotation axis runs along the stored rows. The images are then transposed,
            and the arguments that follow speak of the transposed images.
        axis_offset_pixels: How many columns higher the axis is, in the middle row, than the geometry has
            it (which is usually the middle column). It is counted before binning.
        axis_roll_deg: How far the axis leans in the image; positive if its column grows with the row.
        binning: Make one pixel of each N x N. Counts are added, and depths are averaged. Rows and columns
            that are left over at the far edges are dropped.
        every: Use every Nth view, from the first.
        weights: Each ray's weight for the iterative methods, as an array or a file that is laid out as the
            stored projections: one image, or a stack. A weight of 0 leaves a ray out, whatever its value.
    """
    if pixels is not None:
        one_of("pixels", pixels, PIXELS)
    binning, every = whole_number("`binning`", binning), whole_number("`every`", every)
    offset = finite_number("`axis_offset_pixels`", axis_offset_pixels)
    roll = finite_number("`axis_roll_deg`", axis_roll_deg)
    angles = None if scan_angles_deg is None else finite_tuple("`scan_angles_deg`", scan_angles_deg, 2)
    if angles is not None and geometry is not None:
        raise ContractError("`scan_angles_deg` and `geometry` both place the views; give one of them")
    if angles is not None and angles[1] == 0:
        raise ContractError("`scan_angles_deg` has a step of 0; give the first angle, and then the step")
    if detector_radius_mm is not None:
        detector_radius_mm = positive_number("`detector_radius_mm`", detector_radius_mm)
    source = existing_path(path)
    options = check_options(
        spacing_mm=spacing_mm,
        source_to_detector_mm=source_to_detector_mm,
        source_to_isocentre_mm=source_to_isocentre_mm,
        detector_origin_mm=detector_origin_mm,
        in_front_mm=in_front_mm,
        layout=layout,
    )
    with ExitStack() as resources:
        request = ScanRequest(
            options,
            resources,
            geometry=None if geometry is None else existing_path(geometry),
            scan_angles_deg=angles,
            detector_radius_mm=detector_radius_mm,
            horizontal=one_of("`axis`", axis, ("vertical", "horizontal")) == "horizontal",
            as_stored=pixels is not None,
            other_inputs=tuple(Path(given) for given in (flat, dark) if isinstance(given, str | os.PathLike)),
        )
        references = [read_given_reference("flat", flat), read_given_reference("dark", dark)]
        with reading(source, "a scan"):
            stored, view_notices = read_source(source, request), list[str]()
            views = align_axis(find_views(stored, request, view_notices)[::every], offset, roll)
            notices, pixels = stored.notices, pixels or stored.pixels
            for place, read in enumerate((stored.read_flat, stored.read_dark)):
                if pixels in (None, "counts") and references[place] is None:
                    references[place] = read(notices)
            if request.horizontal:
                references = [None if image is None else image.T for image in references]
            images, sampled = _prepare_images(stored, request)
            if binning > images.shape[2]:
                raise ContractError(
                    f"`binning` is {binning}, but the images have only {images.shape[2]} columns"
                )
            # A fan beam keeps its one row.
            factors = (min(binning, images.shape[1]), binning)
            if binning > 1:
                views = tuple(Trajectory.of(views).bin(*factors))
            images = replace(images, fingerprint=_fingerprint(stored, references, pixels, axis))
            flats, darks = references
            scan = convert(
                images, pixels, flats, darks, notices, sampled=sampled, every=every, binning=factors
            )
        if weights is not None:
            stack = read_weights(weights, images.shape, request.horizontal).select(slice(None, None, every))
            # A binned pixel is no better than its worst part, so a ray that is left out spoils no other.
            scan = replace(scan, weights=stack.bin(*factors, add=True, by=np.minimum))
        warn_of(path, notices + view_notices)
        return replace(scan, views=views, notices=(*notices, *view_notices), resources=resources.pop_all())


def load_scan(path: PathLike, **options: Any) -> Scan:
    """Read a scan into memory. It takes the arguments of `open_scan`."""
    with warnings.catch_warnings(action="ignore", category=InputNotice):
        scan = open_scan(path, **options)
    with scan, reading(path, "a scan"):
        notices = tuple(notice for notice in scan.notices if not notice.startswith(_HELD))
        loaded = replace(scan.load(), notices=notices)
    warn_of(path, notices)
    return loaded
