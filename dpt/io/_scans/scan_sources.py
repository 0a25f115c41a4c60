"""Choosing the reader for a scan, and settling its views."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from dpt._whole_files import is_run_output
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.geometry._trajectory import Trajectory, UnfitTrajectoryError
from dpt.io._common.formats import HDF5
from dpt.io._common.geometry_options import MissingArgumentError, quote_names
from dpt.io._common.reading import files_in, note, reading, suffix
from dpt.io._geometry.circles import move_detectors
from dpt.io._geometry.view_files import read_views
from dpt.io._images.radiographs import resolve_views
from dpt.io._images.references import Reference
from dpt.io._scans.reference_files import read_reference_files, tell_kind
from dpt.io._scans.scan_folders import GEOMETRY_SUFFIXES, list_candidates, read_folder
from dpt.io._scans.sinogram_files import read_mat, read_npz
from dpt.io._scans.stored_scans import ScanRequest, StoredScan, place_on_circle
from dpt.io._scans.zeiss import read_txrm


def _read_hdf5(path: Path, request: ScanRequest) -> StoredScan:
    from dpt.io._scans.data_exchange import read_data_exchange
    from dpt.io._scans.hdf5_files import open_hdf5
    from dpt.io._scans.nxtomo import find_detector, read_nxtomo

    file = request.resources.enter_context(open_hdf5(path))
    if "exchange" in file and file["exchange"].get("data", getlink=True) is not None:
        return read_data_exchange(file, request)
    if found := find_detector(file):
        return read_nxtomo(*found, request)
    raise ContractError(
        "it has no exchange/data, and no detector with data and an image_key; a Data Exchange or an NXtomo "
        "file is needed"
    )


# The formats that keep their projections and their angles in one file.
_READERS = {
    **dict.fromkeys(HDF5, _read_hdf5),
    **dict.fromkeys((".txrm", ".xrm"), read_txrm),
    ".npz": read_npz,
    ".mat": read_mat,
}


def read_source(path: Path, request: ScanRequest) -> StoredScan:
    """Open a scan's files. Of its images, only the headers are read, where the format allows."""
    if path.is_file() and suffix(path) in GEOMETRY_SUFFIXES:
        if request.geometry is not None:
            raise ContractError("it is a geometry file, and another was given; name the projections instead")
        path, request = path.parent, replace(request, geometry=path)
    elif path.is_dir() and (files := files_in(path, (*HDF5, ".txrm"))):
        # A NeXus file comes in a folder with the files that it links to, and perhaps its fields.
        scans = [file for file in files if len(files) == 1 or not tell_kind(file.stem)]
        if len(scans) == 1 and all(map(is_run_output, list_candidates(path))):
            scan = read_source(scans[0], request)

            def read_field(kind: str) -> Reference | None:
                own = [file for file in files if file not in scans and tell_kind(file.stem) == kind]
                return read_reference_files(kind, own, len(scan.values)) if own else scan.read_field(kind)

            return replace(scan, read_field=read_field)
    if path.is_dir():
        return read_folder(path, request)
    if suffix(path) in _READERS:
        with reading(path, "a scan"):
            scan = _READERS[suffix(path)](path, request)
        scan.places_axis |= request.geometry is not None
        return replace(scan, files=[path, *scan.files], geometry=request.geometry)
    return request.open_images([path], request.geometry)


def _place_by_angles(scan: StoredScan, request: ScanRequest) -> tuple[View, ...]:
    if scan.gap:
        raise ContractError(
            f"{scan.gap}, so the images after it would get the wrong angles; restore it, or renumber the "
            "files if none is lost"
        )
    options = request.options
    pitch = options.spacing_mm or scan.spacing_mm
    if pitch is None:
        raise MissingArgumentError("`scan_angles_deg` needs the pitch too; give `spacing_mm`", ["spacing_mm"])
    if options.spacing_mm is None:
        note(f"the images' pixel size, {pitch[0]:g} x {pitch[1]:g} mm, is taken to be the detector's")
    if not any(request.choose_distances(None, None)):
        note(
            "the beam is taken to be parallel; for a cone beam, give `source_to_isocentre_mm` and "
            "`source_to_detector_mm`"
        )
    if scan.geometry is not None:
        note(f"the views come from `scan_angles_deg`, and not from {scan.geometry.name}")
    note(*options.unused("spacing_mm", "source_to_isocentre_mm", "source_to_detector_mm"))
    scan.places_axis = False
    return place_on_circle(request, scan.values.shape, list, pitch)


def find_views(scan: StoredScan, request: ScanRequest) -> tuple[View, ...]:
    """Return one view per projection: from the caller's angles, a geometry file, or the scan itself."""
    if scan.read_circle and scan.geometry is None:
        return scan.read_circle()
    if request.scan_angles_deg is not None:
        return _place_by_angles(scan, request)
    views: tuple[View, ...] | None
    if scan.geometry is not None and suffix(scan.geometry) == ".json":
        # A run saves the views of its images as it read them, so their size is checked with the binning.
        views = read_views(scan.geometry, request.options)
    else:
        views = resolve_views(scan, scan.geometry, request.options)
    if views is None:
        tags = f"{quote_names(*scan.missing)}; or " if scan.missing else ""
        reason = "".join(f": {notice}" for notice in scan.view_notices)
        raise MissingArgumentError(
            f"the views are not known{reason}; give {tags}a file as `geometry`; or `scan_angles_deg` with "
            "`spacing_mm`, and for a cone beam `source_to_isocentre_mm` and `source_to_detector_mm`",
            [*scan.missing, "geometry", "scan_angles_deg"],
        )
    circle = ("detector_radius_mm", "rise_per_turn_mm", "axis_tilt_deg")
    if given := [name for name in circle if getattr(request, name)]:
        what = "detector's shape" if request.detector_radius_mm else "path of the views"
        raise ContractError(
            f"its geometry already gives the {what}; leave `{given[0]}` out, or give `scan_angles_deg`"
        )
    return _turn_upright(views, scan) if request.horizontal else views


def _turn_upright(views: tuple[View, ...], scan: StoredScan) -> tuple[View, ...]:
    """Return a geometry's views for transposed images. It may describe those, or the stored ones."""
    trajectory = Trajectory.of(views)
    with suppress(UnfitTrajectoryError):
        if trajectory.axis.transposed:
            return tuple(trajectory.transpose())
    if np.sign(trajectory.rows - trajectory.columns) * np.sign(np.subtract(*scan.values.shape[1:])) > 0:
        raise ContractError(
            "its geometry already says how the images lie; leave `axis` out, or give `scan_angles_deg`"
        )
    return views


def reduce_views(
    views: tuple[View, ...], scan: StoredScan, shape: tuple[int, ...], every: int, binning: tuple[int, int]
) -> tuple[View, ...]:
    """Return views thinned out and binned as images of `shape` are, unless they were saved so."""
    count, binned = shape[0], (shape[1] // binning[0], shape[2] // binning[1])
    if views[0].shape not in (shape[1:], binned):
        raise ContractError(
            f"{scan.geometry}: its detector has (rows, columns) = {views[0].shape}, but the images have "
            f"{shape[1:]}; if a run saved it, give that run's `axis` and `binning`"
        )
    if len(views) not in (count, len(range(0, count, every))):
        cause = scan.gap or f"the images run from {scan.files[0].name} to {scan.files[-1].name}"
        raise ContractError(
            f"it has {count} projections, but {scan.geometry} has {len(views)} views"
            + (f"; {cause}" if len(scan.files) > 1 else "")
        )
    views = views[::every] if len(views) == count else views
    return views if views[0].shape == binned else tuple(Trajectory.of(views).bin(*binning))


def align_axis(views: tuple[View, ...], offset_pixels: float, roll_deg: float) -> tuple[View, ...]:
    """Move each detector so that the axis's image shifts to higher columns, and leans that way by row."""
    if not (offset_pixels or roll_deg):
        return views
    cosine, sine = np.cos(np.radians(roll_deg)), np.sin(np.radians(roll_deg))
    turn = np.array([[cosine, sine], [-sine, cosine]])
    return move_detectors(views, turn, (-offset_pixels, 0))
