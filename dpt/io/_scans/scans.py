"""Measured scans as optical depth, with their views: read whole, or opened to be read on demand."""

from __future__ import annotations

import hashlib
import math
import os
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpt._arguments import finite_number, finite_tuple, one_of, positive_number, whole_number
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.io._common.geometry_options import check_options
from dpt.io._common.reading import PathLike, existing_path, reading, warn_of
from dpt.io._images.conversion import VIEWS_TO_JUDGE, Conversion
from dpt.io._images.depths import PIXELS
from dpt.io._images.image_stacks import ImageStack, Indices, stack_array
from dpt.io._images.radiographs import ReferenceImages
from dpt.io._scans.row_cache import cache_rows
from dpt.io._scans.scan_arrays import ScanArray
from dpt.io._scans.scan_sources import align_axis, find_views, read_given_reference, read_source
from dpt.io._scans.stored_scans import ScanRequest, StoredScan

# Opening a scan reads about this much of it, to find the open beam's level and the pixels that never count.
_SAMPLED_BYTES = 2**26


@dataclass(frozen=True, eq=False)
class Scan:
    """Projections, ready for `dpt.reconstruct`.

    Attributes:
        depths: Optical depth, (views, rows, columns), FP32 and finite.
        views: One per projection.
        counts: The measured values less the dark field, shaped like `depths`; None if the file held none.
        open_beam: The flat field less the dark field, (rows, columns); None likewise.
        notices: What the reader assumed or had to do, in sentences.
    """

    depths: NDArray[np.float32] = field(repr=False)
    views: tuple[View, ...] = field(repr=False)
    counts: NDArray[np.float32] | None = field(default=None, repr=False)
    open_beam: NDArray[np.float32] | None = field(default=None, repr=False)
    notices: tuple[str, ...] = ()


class OpenScan:
    """A scan whose projections stay in their files until they are indexed. `open_scan` returns one.

    Use it in a `with` block, or call `close`, to release its files.

    Attributes:
        depths: Optical depth, (views, rows, columns), as a `ScanArray`.
        views: One per projection.
        counts: As in `Scan`, as a `ScanArray`; None if the file holds no counts.
        open_beam: As in `Scan`.
        notices: What the reader assumed or had to do, in sentences.
    """

    def __init__(
        self,
        conversion: Conversion,
        chosen: Indices,
        views: tuple[View, ...],
        notices: list[str],
        fingerprint: str,
        resources: ExitStack,
    ) -> None:
        self._conversion, self._resources = conversion, resources
        self.views, self.notices, self.open_beam = views, tuple(notices), conversion.open_beam
        self.depths = ScanArray(conversion, conversion.read_depths, chosen, f"depths {fingerprint}")
        self.counts: ScanArray | None = None
        if self.open_beam is not None:
            self.counts = ScanArray(conversion, conversion.read_counts, chosen, f"counts {fingerprint}")

    def load(self) -> Scan:
        """Read the whole scan into memory."""
        import psutil

        needed = self.depths.size * self.depths.dtype.itemsize * (1 if self.counts is None else 2)
        if needed > (room := psutil.virtual_memory().available + psutil.swap_memory().free):
            raise ContractError(
                f"the scan needs {needed / 1e9:.3g} GB of memory, and {room / 1e9:.3g} GB is free; read it "
                "on demand with dpt.io.open_scan, or give `binning` or `every`"
            )
        if self.counts is None:
            return Scan(self.depths[:], self.views, notices=self.notices)
        counts = self.counts[:]
        depths = self._conversion.convert_counts(counts.copy(), slice(None))
        return Scan(depths, self.views, counts, self.open_beam, self.notices)

    def close(self) -> None:
        """Release the scan's files, and any scratch file."""
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"OpenScan(shape={self.depths.shape}, notices={self.notices})"


def _choose_sample(stack: ImageStack) -> Indices:
    """Return evenly spaced images: all those of a small scan."""
    count = max(_SAMPLED_BYTES // (math.prod(stack.shape[1:]) * stack.dtype.itemsize), VIEWS_TO_JUDGE)
    return np.arange(len(stack)) if count >= len(stack) else np.arange(count) * len(stack) // count


def _bin_view(view: View, binning: tuple[int, int]) -> View:
    """Bin as `view.bin` does, with a factor each for rows and columns, since a fan beam has only one row."""
    down, across = binning
    shape = (view.shape[0] // down, view.shape[1] // across)
    return view._resample((down - 1) / 2, (across - 1) / 2, shape, (across, down))


def _fingerprint(scan: StoredScan, references: list[NDArray | None], *options: object) -> str:
    files = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in scan.files]
    digest = hashlib.sha256(repr((files, options, [image is None for image in references])).encode())
    for image in references:
        digest.update(b"" if image is None else image.tobytes())
    return digest.hexdigest()


def _open_scan(
    path: PathLike,
    *,
    geometry: PathLike | None,
    pixels: str | None,
    flat: ReferenceImages,
    dark: ReferenceImages,
    scan_angles_deg: ArrayLike | None,
    detector_radius_mm: float | None,
    axis: str,
    axis_offset_pixels: float,
    axis_roll_deg: float,
    binning: int,
    every: int,
    on_demand: bool,
    **geometry_options: object,
) -> OpenScan:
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
    with ExitStack() as resources:
        request = ScanRequest(
            check_options(**geometry_options),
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
            scan, view_notices = read_source(source, request), list[str]()
            views = align_axis(find_views(scan, request, view_notices)[::every], offset, roll)
            stack, notices, pixels = scan.stack, scan.header.notices, pixels or scan.header.pixels
            if pixels in (None, "counts"):
                for place, read in enumerate((scan.read_flat, scan.read_dark)):
                    if references[place] is None:
                        references[place] = read(notices)

            stored_bytes = math.prod(stack.shape) * stack.dtype.itemsize
            if on_demand and stack.in_memory and stored_bytes > 4 * _SAMPLED_BYTES:
                notices.append(
                    f"it cannot be read by rows, so its {stored_bytes / 1e9:.2g} GB are held in memory; to "
                    "avoid that, save it uncompressed, as TIFF, MetaImage or a C-ordered .npy"
                )
            if request.horizontal:
                stack, references = stack.transpose(), [None if one is None else one.T for one in references]
            if stack.reads_whole_images and stored_bytes <= _SAMPLED_BYTES:
                # The sample would decode all of them anyway.
                stack = stack_array(stack.read_all())
            rows, columns = stack.shape[1:]
            if binning > columns:
                raise ContractError(f"`binning` is {binning}, but the images have only {columns} columns")
            factors = (min(binning, rows), binning)
            if binning > 1:
                views = tuple(_bin_view(view, factors) for view in views)
            stack, sampled = cache_rows(stack, resources), _choose_sample(stack)
            conversion = Conversion(
                stack, sampled, pixels, references[0], references[1], notices, turning=True, binning=factors
            )
        fingerprint = _fingerprint(scan, references, pixels, axis, binning, every)
        chosen = np.arange(0, len(stack), every)
        return OpenScan(conversion, chosen, views, notices + view_notices, fingerprint, resources.pop_all())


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
) -> OpenScan:
    """Open a scan of any size, to be read by views and rows. The arguments are those of `load_scan`.

    Every file's header is checked now, and a few projections are read. Notices are also given as warnings.
    """
    scan = _open_scan(**locals(), on_demand=True)
    warn_of(path, scan.notices)
    return scan


def load_scan(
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
) -> Scan:
    """Read projections and their geometry, and correct them with the flat and dark fields.

    Dead pixels are filled in from their neighbours, and a count of zero gives a finite depth. Notices are
    also given as warnings. For a scan that is larger than memory, see `open_scan`.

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
    """
    with _open_scan(**locals(), on_demand=False) as scan, reading(path, "a scan"):
        loaded = scan.load()
    warn_of(path, loaded.notices)
    return loaded
