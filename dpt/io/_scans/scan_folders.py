"""A folder of projections, with its geometry file and its flat and dark fields."""

import csv
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from dpt.contracts import ContractError
from dpt.io._common.facts import Facts, named
from dpt.io._common.formats import IMAGES, is_dicom
from dpt.io._common.npy_files import npy_shape
from dpt.io._common.number_tables import one_table, read_blocks
from dpt.io._common.reading import files_in, natural_order, read_text, reading, start_of_text, suffix
from dpt.io._common.shapes import stack_shape
from dpt.io._images.frame_files import read_frames
from dpt.io._images.frames import Frames
from dpt.io._scans.scan_archives import RawScan

_TABLE_SUFFIXES = (".geom", ".txt", ".csv")
GEOMETRY_SUFFIXES = (".json", ".xml", ".xtekct", *_TABLE_SUFFIXES)
_MARKS = re.compile(r'"dpt-views"|<RTKThreeDCircularGeometry|\[XTekCT\]', re.IGNORECASE)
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


def geometry_in(folder: Path) -> Path | None:
    """Return the folder's geometry file: one that says that it is, or else a table of the right width."""
    found = [path for path in files_in(folder, GEOMETRY_SUFFIXES) if _MARKS.search(start_of_text(path))]
    found = found or [path for path in files_in(folder, (*_TABLE_SUFFIXES, ".npy")) if _is_table(path)]
    if len(found) > 1:
        names = ", ".join(path.name for path in found[:4])
        raise ContractError(f"several files may be its geometry ({names}); choose one as {named('geometry')}")
    return found[0] if found else None


def _images_in(folder: Path) -> list[Path]:
    return [path for path in files_in(folder) if suffix(path) in IMAGES or is_dicom(path)]


def _series_name(path: Path) -> str:
    return re.sub(r"[-+]?[0-9]+([.,][0-9]+)*", "#", path.name.casefold())


def _projections(images: list[Path], notices: list[str]) -> list[Path]:
    """Return the longest series of files named alike, leaving out a preview or an earlier result."""
    series = Counter(map(_series_name, images)).most_common()
    if len(series) > 1 and series[0][1] > len(images) - series[0][1] > 0 and series[0][1] > 2 * series[1][1]:
        others = [path.name for path in images if _series_name(path) != series[0][0]]
        notices.append(
            f"{len(others)} images not named like the projections were left out ({', '.join(others[:3])})"
        )
        return [path for path in images if _series_name(path) == series[0][0]]
    if len(series) > 1 and series[1][1] > 1:
        raise ContractError(f"it holds several series of images ({series[0][0]}, {series[1][0]}); keep one")
    return images


def _joined(files: list[Path], facts: Facts, *, as_stored: bool = False, placed: bool = False) -> Frames:
    """Read files of one size into one stack."""
    parts: list[Frames] = []
    for path in files:
        parts.append(read_frames(path, facts, as_stored=as_stored, placed=placed))
        first, last = parts[0], parts[-1]
        size = last.values.shape[1:]
        with reading(path):
            if size != first.values.shape[1:]:
                raise ContractError(f"its size is {size}, but {files[0].name} has {first.values.shape[1:]}")
            if (last.pixels, last.values.dtype.kind == "f") != (first.pixels, first.values.dtype.kind == "f"):
                raise ContractError(f"its values are of another kind than those of {files[0].name}")
        stack_shape((len(files) * len(first.values), *size))
    if len({part.number for part in parts} - {None}) == len(parts):
        parts.sort(key=lambda part: part.number or 0)
    return replace(
        parts[0],
        values=np.concatenate([part.values for part in parts]) if len(parts) > 1 else parts[0].values,
        views=tuple(view for part in parts for view in part.views or ())
        if all(p.views for p in parts)
        else None,
        missing=next((part.missing for part in parts if part.missing), ()),
        notices=list(dict.fromkeys(notice for part in parts for notice in part.notices)),
    )


def _check_order(files: list[Path]) -> None:
    """Names such as -10 and 0.25 are angles, and counting would put them in an order that nobody meant."""
    found = [re.findall(r"(?:(?<![a-z0-9])-)?[0-9]+(?:\.[0-9]+)*", path.stem.casefold()) for path in files]
    if len(set(map(len, found))) > 1:
        return
    # The first number that changes decides the order.
    numbers = next((each for each in zip(*found, strict=True) if len(set(each)) > 1), ())
    signed = len({number[0] == "-" for number in numbers}) > 1
    decimal = max((number.count(".") for number in numbers), default=0) == 1
    if signed or (decimal and np.any(np.diff(np.abs(np.array(numbers, float))) < 0)):
        raise ContractError(
            f"its file names hold signs or decimals ({files[0].name}, {files[1].name}), which leave their "
            "order unclear; number them 1, 2, 3"
        )


def _is_field(pattern: re.Pattern[str], path: Path) -> bool:
    return bool(pattern.search(path.stem.casefold()))


def read_folder(
    folder: Path, geometry: Path | None, skip: list[Path], facts: Facts, as_stored: bool
) -> RawScan:
    """`skip` holds the files that the caller named for other purposes."""
    white_level, inner = None, folder
    if geometry is not None and suffix(geometry) == ".xtekct":
        from dpt.io._geometry.nikon import NikonSettings

        with reading(geometry):
            settings = NikonSettings(read_text(geometry))
            white_level = settings.number("WhiteLevel", 0)
            named_folder = (
                folder / settings.text("InputFolderName").replace("\\", "/").rstrip("/").split("/")[-1]
            )
            inner = named_folder if named_folder.is_dir() and named_folder.name != ".." else folder
    subfolders = natural_order(path for path in folder.iterdir() if path.is_dir())
    if not _images_in(inner):
        inner = next(
            (path for path in subfolders if path.name.casefold().startswith(("proj", "tomo"))), inner
        )
    unwanted = {path.resolve() for path in skip}
    images = [path for path in _images_in(inner) if path.resolve() not in unwanted]
    # A sample may be called "white oak": a word that every file has marks none of them.
    fields = []
    for pattern in (_FLAT, _DARK):
        marked = [path for path in images if _is_field(pattern, path)]
        apart = [
            file
            for path in subfolders
            if path != inner and _is_field(pattern, path)
            for file in _images_in(path)
        ]
        fields.append((marked if len(marked) < len(images) else []) + apart)
    both = set(fields[0]) & set(fields[1])
    flats, darks = [path for path in fields[0] if path not in both], fields[1]
    notices: list[str] = []
    files = _projections([path for path in images if path not in {*flats, *darks}], notices)
    if not files:
        raise ContractError("it holds no projections (TIFF, PNG, DICOM, .npy, MetaImage or NRRD)")
    frames = _joined(files, facts, as_stored=as_stored, placed=geometry is None)
    if frames.number is None and frames.views is None:
        _check_order(files)
    frames.notices += notices
    flat, dark = (_joined(group, Facts()).values if group else None for group in (flats, darks))
    for name, group in (("flat", flats), ("dark", darks)):
        if group:
            frames.notices.append(
                f"{name} field found: {group[0].name}" + f" and {len(group) - 1} more" * (len(group) > 1)
            )
    return RawScan(frames, np.asarray(white_level) if white_level else flat, None if white_level else dark)
