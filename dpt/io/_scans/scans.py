"""Measured scans as optical depth, with their views: read whole, or opened to be read on demand."""

import os
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from importlib.resources import files
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dpt._arguments import finite_number, finite_tuple, one_of, positive_number, whole_number
from dpt._scan import Scan
from dpt.contracts import ContractError, InputNotice
from dpt.geometry import circular_views
from dpt.io._common.geometry_options import check_options
from dpt.io._common.reading import PathLike, existing_path, reading, warn_of
from dpt.io._images.depths import PIXELS
from dpt.io._images.radiographs import ReferenceImages
from dpt.io._scans.assembly import HELD, assemble_scan, stack_scans
from dpt.io._scans.stored_scans import ScanRequest


def open_scan(
    path: PathLike | Sequence[PathLike],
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
    rise_per_turn_mm: float = 0.0,
    axis_tilt_deg: float = 0.0,
    stack_step_mm: float | None = None,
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
            diffct or the Helsinki data sets. Nikon's, Bruker SkyScan's and Waygate's folders are known.
            A list of them is one tall sample, scanned at several heights.
        geometry: A file for `load_views`. By default the one in the folder, or the scan's own.
        pixels: As for `load_radiograph`.
        flat: A number, an array, an image or HDF5 file, or a folder of images, in place of the scan's own
            flat field.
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
        rise_per_turn_mm: Makes that circle a helix, as in `helical_views`.
        axis_tilt_deg: Makes it laminography: the top of the axis leans so far towards the source.
        stack_step_mm: For a list of scans, how much higher in the sample each lies than the one before. By
            default, as their files say.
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
    step = None if stack_step_mm is None else finite_number("`stack_step_mm`", stack_step_mm)
    if not abs(finite_number("`axis_tilt_deg`", axis_tilt_deg)) < 90:
        raise ContractError(f"`axis_tilt_deg` is {axis_tilt_deg:g}; it is 0 for a plain circle, and under 90")
    angles = None if scan_angles_deg is None else finite_tuple("`scan_angles_deg`", scan_angles_deg, 2)
    if angles is not None and geometry is not None:
        raise ContractError("`scan_angles_deg` and `geometry` both place the views; give one of them")
    if angles is not None and angles[1] == 0:
        raise ContractError("`scan_angles_deg` has a step of 0; give the first angle, and then the step")
    if detector_radius_mm is not None:
        detector_radius_mm = positive_number("`detector_radius_mm`", detector_radius_mm)
    paths: Sequence[Any] = path if isinstance(path, list | tuple) and path else [path]
    sources = [existing_path(one) for one in paths]
    if step is not None and len(sources) == 1:
        raise ContractError("`stack_step_mm` is the step between several scans, and one was given")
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
            rise_per_turn_mm=finite_number("`rise_per_turn_mm`", rise_per_turn_mm),
            axis_tilt_deg=float(axis_tilt_deg),
            axis_offset_pixels=finite_number("`axis_offset_pixels`", axis_offset_pixels),
            axis_roll_deg=finite_number("`axis_roll_deg`", axis_roll_deg),
            horizontal=one_of("`axis`", axis, ("vertical", "horizontal")) == "horizontal",
            pixels=pixels,
            flat=flat,
            dark=dark,
            binning=whole_number("`binning`", binning),
            every=whole_number("`every`", every),
            weights=weights,
        )
        scans = [assemble_scan(source, request) for source in sources]
        scan = scans[0][0] if len(scans) == 1 else stack_scans(scans, sources, step)
        warn_of(paths[0], scan.notices)
        return replace(scan, resources=resources.pop_all())


def load_scan(path: PathLike | Sequence[PathLike], **options: Any) -> Scan:
    """Read a scan into memory. It takes the arguments of `open_scan`."""
    with warnings.catch_warnings(action="ignore", category=InputNotice):
        scan = open_scan(path, **options)
    first = path if isinstance(path, str | os.PathLike) else path[0]
    with scan, reading(first, "a scan"):
        notices = tuple(notice for notice in scan.notices if not notice.startswith(HELD))
        loaded = replace(scan.load(), notices=notices)
    warn_of(first, notices)
    return loaded


def load_demo_scan() -> Scan:
    """Return the walnut that comes with dpt: 120 cone-beam views of 128 x 128 optical depths.

    It is reduced from a scan under CC BY 4.0: Alexander Meaney (2022), University of Helsinki,
    doi:10.5281/zenodo.6986012, by way of Yipeng Sun's copy in diffct 1.3.4.
    """
    with (files("dpt") / "data" / "walnut_small.npz").open("rb") as file, np.load(file) as arrays:
        depths = arrays["levels"] * np.float32(0.005)
    views = circular_views(
        3.0 * np.arange(len(depths)),
        shape=depths.shape[1:],
        spacing_mm=(0.8, 0.8),
        source_to_isocentre_mm=210.66,
        source_to_detector_mm=553.74,
    )
    return Scan(depths, views)
