"""Geometry files, whose format is recognised from their content."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from dpt._whole_files import check_ending, whole_file
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.geometry._views import views_of_any_shape
from dpt.io._common.geometry_options import GeometryOptions, check_options
from dpt.io._common.npy_files import map_npy
from dpt.io._common.own_json import is_json, parse_record, record_text, view_records, views_from_records
from dpt.io._common.reading import PathLike, existing_path, note, noting, read_text, reading, suffix, warn_of
from dpt.io._geometry.lab_scans import LAB_SUFFIXES, read_lab_scan
from dpt.io._geometry.nikon import read_nikon
from dpt.io._geometry.view_tables import views_from_table, views_from_text


def _read(path: Path, options: GeometryOptions) -> tuple[View, ...]:
    if suffix(path) == ".npy":
        return views_from_table(map_npy(path), options)
    if suffix(path) in LAB_SUFFIXES:
        views = read_lab_scan(path).views()
    elif is_json(path, text := read_text(path)):
        views = views_from_records(parse_record(text, "views").get("views"))
    elif text.lstrip().startswith("<"):
        from dpt.io._geometry.rtk import read_rtk

        return read_rtk(text, options)
    elif suffix(path) == ".xtekct" or re.search(r"\[XTek(Helix)?CT\]", text, re.IGNORECASE):
        views = read_nikon(path, text)
    else:
        return views_from_text(text, options)
    note(*options.unused())
    return views


def read_views(path: PathLike, options: GeometryOptions) -> tuple[View, ...]:
    with reading(file := existing_path(path), "geometry"), np.errstate(all="ignore"):
        views = _read(file, options)
        if options.shape and (others := {view.shape for view in views} - {options.shape}):
            raise ContractError(
                f"its detector has (rows, columns) = {min(others)}, but the image or the stated size is "
                f"{options.shape}"
            )
    return views


def load_views(
    path: PathLike,
    *,
    shape: tuple[int, ...] | None = None,
    spacing_mm: ArrayLike | None = None,
    source_to_detector_mm: float | None = None,
    detector_origin_mm: ArrayLike | None = None,
    in_front_mm: ArrayLike | None = None,
    layout: str | None = None,
) -> tuple[View, ...]:
    """Read views from dpt's JSON, RTK XML, a lab scanner's file, a calibration, matrices or ASTRA vectors.

    The keywords supply what a format lacks; one that is needed and missing is asked for by name. Anything
    assumed is reported as a warning.

    Args:
        path: A text file, or a .npy of matrices or vectors.
        shape: (rows, columns). Where the file states it too, the two must agree.
        spacing_mm: (column pitch, row pitch), or one number. For RTK XML, matrices and calibrations.
        source_to_detector_mm: For matrices and calibrations, in place of the pitch.
        detector_origin_mm: For RTK XML, the origin of the projection images. By default they are centred.
        in_front_mm: For matrices, a point in front of the source. By default, where the views' axes cross.
        layout: "matrices", "cone_vec" or "parallel3d_vec", for rows of 12 numbers that could be either.
    """
    options = check_options(
        shape=shape,
        spacing_mm=spacing_mm,
        source_to_detector_mm=source_to_detector_mm,
        detector_origin_mm=detector_origin_mm,
        in_front_mm=in_front_mm,
        layout=layout,
    )
    with noting() as notices:
        views = read_views(path, options)
    warn_of(path, notices)
    return views


def save_views(views: View | Iterable[View], path: PathLike) -> None:
    """Write views as dpt's .json, which holds any view exactly, or as RTK's .xml."""
    listed = views_of_any_shape("views", views)
    if check_ending(path, (".json", ".xml"), "views") == ".json":
        text = record_text("views", views=view_records(listed))
    else:
        from dpt.io._geometry.rtk import format_rtk

        text = format_rtk(listed)
    with whole_file(path) as draft:
        draft.write_text(text, encoding="ascii", newline="\n")
