"""A folder of projections, with its geometry file and its flat and dark fields."""

from __future__ import annotations

import csv
import re
from collections import Counter
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from dpt.contracts import ContractError
from dpt.io._common.geometry_options import MissingArgumentError
from dpt.io._common.npy_files import npy_shape
from dpt.io._common.number_tables import one_table, read_blocks
from dpt.io._common.reading import files_in, natural_order, reading, start_of_text, suffix
from dpt.io._images.image_headers import average_files, list_images, open_images
from dpt.io._scans.file_series import check_order, describe_gap, find_longest_series, name_series
from dpt.io._scans.stored_scans import ScanRequest, StoredScan

if TYPE_CHECKING:
    from dpt.io._geometry.nikon import NikonSettings

_NIKON_SUFFIXES = (".xtekct", ".xtekhelixct")
_TABLE_SUFFIXES = (".geom", ".txt", ".csv")
GEOMETRY_SUFFIXES = (".json", ".xml", *_NIKON_SUFFIXES, *_TABLE_SUFFIXES)
_MARKS = re.compile(r'"dpt-views"|<RTKThreeDCircularGeometry|\[XTek(Helix)?CT\]', re.IGNORECASE)
# "io" and "di" are the names that FleX-ray scanners use.
_FLAT = re.compile(r"(?<![a-z])(flat|white|air|open[ _-]?beam)([ _-]?field)?s?(?![a-z])|^(io|i0|ff)(?![a-z])")
_DARK = re.compile(r"(?<![a-z])dark([ _-]?field)?s?(?![a-z])|^(di|df)(?![a-z])")


def _is_table(path: Path) -> bool:
    """Whether a file could hold matrices or vectors, unlike the logs and notes that lie beside them."""
    try:
        if suffix(path) == ".npy":
            shape = npy_shape(path)
            return shape[1:] in ((3, 4), (12,)) and not path.stem[-1].isdigit()
        return one_table(read_blocks("\n".join(start_of_text(path).split("\n")[:60]))).shape[1] in (4, 12)
    except (ValueError, EOFError, csv.Error):
        return suffix(path) == ".geom"


def _find_geometry(folder: Path) -> Path | None:
    """Return the folder's geometry file: one that says that it is, or else a table of the right width."""
    files = [path for path in files_in(folder, GEOMETRY_SUFFIXES) if _MARKS.search(start_of_text(path))]
    files = files or [path for path in files_in(folder, (*_TABLE_SUFFIXES, ".npy")) if _is_table(path)]
    if len(files) > 1 and all(suffix(path) == ".xtekct" for path in files):
        from dpt.io._geometry.nikon import is_reconstruction_of

        original = min(files, key=lambda path: len(path.name))
        files = [path for path in files if not is_reconstruction_of(path, original)]
    if len(files) > 1:
        names = ", ".join(path.name for path in files[:4])
        raise MissingArgumentError(
            f"several files may be its geometry ({names}); choose one as `geometry`", ["geometry"]
        )
    return files[0] if files else None


def _list_subfolders(folder: Path) -> list[Path]:
    return natural_order(path for path in folder.iterdir() if path.is_dir())


def _list_nikon_projections(images: list[Path], settings: NikonSettings) -> list[Path]:
    """Return the files that are named as the settings say, or none if most of them are not there."""
    name = settings.text("InputName") or settings.text("Name")
    pattern = f"{re.escape(name)}({re.escape(settings.text('InputSeparator') or '_')})?[0-9]+"
    files = [path for path in images if re.fullmatch(pattern, path.stem, re.IGNORECASE)]
    return files if 2 * len(files) > settings.count("Projections") else []


def list_candidates(folder: Path, settings: NikonSettings | None = None) -> list[Path]:
    """Return the images of the folder that holds the projections, which may be one inside this one."""
    places = [folder]
    if settings is not None:
        # The name may be a whole path on the scanner's computer.
        name = settings.text("InputFolderName").replace("\\", "/").rstrip("/").rpartition("/")[2]
        if name not in ("", ".", "..") and (folder / name).is_dir():
            places.insert(0, folder / name)
        # A reconstruction's settings lie with its slices, in a folder inside the scan's.
        for place in (*places, folder.resolve().parent):
            if _list_nikon_projections(files_in(place, (".tif", ".tiff")), settings):
                return list_images(place)
    places += [path for path in _list_subfolders(folder) if path.name.casefold().startswith(("proj", "tomo"))]
    return next(filter(None, map(list_images, places)), [])


def _find_references(images: list[Path], subfolders: list[Path]) -> tuple[list[Path], list[Path]]:
    """Return the flat and the dark fields, among the images and in the subfolders that are named for them."""
    names = {path: path.stem.casefold() for path in images}
    # A sample may be called "white oak". If nearly every name has such a word, the sample's name is ignored.
    if images and sum(not (_FLAT.search(name) or _DARK.search(name)) for name in names.values()) < 2:
        sample = Counter(map(name_series, images)).most_common(1)[0][0].rpartition("#")[0]
        names = {path: name_series(path).removeprefix(sample) for path in images}
    darks = [path for path, name in names.items() if _DARK.search(name)]
    flats = [path for path, name in names.items() if _FLAT.search(name) and not _DARK.search(name)]
    for folder in subfolders:
        if _DARK.search(folder.name.casefold()):
            darks += list_images(folder)
        elif _FLAT.search(folder.name.casefold()):
            flats += list_images(folder)
    return flats, darks


def _read_references(kind: str, files: list[Path], white_level: float, notices: list[str]) -> NDArray | None:
    if not files:
        return np.asarray(white_level) if white_level else None
    more = f" and {len(files) - 1} more" if len(files) > 1 else ""
    instead = ", in place of Nikon's WhiteLevel" if white_level else ""
    notices.append(f"the {kind} field is {files[0].name}{more}{instead}")
    return average_files(files)


def _drop_closing_image(files: list[Path], count: int, notices: list[str]) -> list[Path]:
    """Nikon's scanners take one image more than `count`, back at the first angle."""
    if gap := describe_gap(files, [], range(1, count + 1)) if len(files) <= count + 1 else None:
        raise ContractError(f"it should have {count} projections, but {gap}")
    if len(files) == count + 1:
        notices.append(f"{files[-1].name} was left out, as the closing image after the {count} projections")
        return files[:-1]
    return files


def read_folder(folder: Path, request: ScanRequest) -> StoredScan:
    geometry = request.geometry or _find_geometry(folder)
    settings, white_level, notices = None, 0.0, []
    if geometry is not None and suffix(geometry) in _NIKON_SUFFIXES:
        from dpt.io._geometry.nikon import name_unused_processing, read_settings

        with reading(geometry):
            settings = read_settings(geometry)
            white_level, notices = settings.number("WhiteLevel", 0), name_unused_processing(settings)

    given = [path for path in (*request.other_inputs, geometry) if path]
    skipped = {path.resolve() for path in given} | {path.parent.resolve() / path.name for path in given}
    images = list_candidates(folder, settings)
    home = images[0].parent.resolve() if images else folder
    images = [path for path in images if home / path.name not in skipped]
    files = _list_nikon_projections(images, settings) if settings else []
    subfolders = [path for path in _list_subfolders(folder) if path.resolve() != home]
    flats, darks = _find_references(images, subfolders)
    references = {*flats, *darks} - set(files)
    flats, darks = ([path for path in group if path in references] for group in (flats, darks))
    files = files or find_longest_series([path for path in images if path not in references])
    if not files:
        raise ContractError("it holds no projections (TIFF, PNG, DICOM, .npy, MetaImage or NRRD)")
    if others := natural_order(set(images) - references - set(files)):
        names = ", ".join(path.name for path in others[:3])
        notices.append(f"{len(others)} images not named like the projections were left out ({names})")
    if settings is not None:
        files = _drop_closing_image(files, settings.count("Projections"), notices)

    with_views = geometry is None and request.scan_angles_deg is None
    opened = open_images(files, request.options, as_stored=request.as_stored, with_views=with_views)
    opened.notices += notices
    ordered_by_name = opened.number is None and opened.views is None
    if ordered_by_name:
        check_order(files)
    return StoredScan(
        **vars(opened),
        files=files,
        read_flat=partial(_read_references, "flat", flats, white_level),
        read_dark=partial(_read_references, "dark", darks, 0),
        geometry=geometry,
        gap=describe_gap(files, [*references, *skipped]) if ordered_by_name else None,
    )
