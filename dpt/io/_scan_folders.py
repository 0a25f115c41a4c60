"""A folder of projections, with its geometry file and its flat and dark fields."""

import re
from collections import Counter
from pathlib import Path

import numpy as np

from dpt.contracts import ContractError
from dpt.io._facts import Facts, named
from dpt.io._frames import IMAGE_SUFFIXES, Frames, has_dicom_mark, read_frames, stack_shape
from dpt.io._reading import decode_text, files_in, natural_order, read_text, reading, suffix
from dpt.io._scan_archives import RawScan

GEOMETRY_SUFFIXES = (".json", ".xml", ".xtekct", ".geom", ".txt", ".csv")
_MARKS = re.compile(r'"dpt-views"|<RTKThreeDCircularGeometry|\[XTekCT\]', re.IGNORECASE)
_TABLE_NAMES = re.compile(r"geom|matri|vec|view", re.IGNORECASE)
# "io" and "di" are the names that FleX-ray scanners use.
_FLAT = re.compile(r"(?<![a-z])(flat|white|air|open[ _-]?beam)([ _-]?field)?s?(?![a-z])|^(io|i0|ff)(?![a-z])")
_DARK = re.compile(r"(?<![a-z])dark([ _-]?field)?s?(?![a-z])|^(di|df)(?![a-z])")


def _is_marked(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(_MARKS.search(decode_text(file.read(2**16))))


def geometry_in(folder: Path) -> Path | None:
    """Return the folder's geometry file: one that says it is, else a table named like one, else any table."""
    texts = files_in(folder, GEOMETRY_SUFFIXES)
    tables = [path for path in texts if suffix(path) in (".geom", ".txt", ".csv")]
    found = (
        [path for path in texts if _is_marked(path)]
        or [
            path
            for path in tables + files_in(folder, [".npy"])
            if _TABLE_NAMES.search(path.name) and not _numbered_image(path)
        ]
        or [path for path in tables if not re.match(r"readme|licen[cs]e|notes?\b", path.name.casefold())]
    )
    if len(found) > 1:
        names = ", ".join(path.name for path in found[:4])
        raise ContractError(f"several files may be its geometry ({names}); choose one as {named('geometry')}")
    return found[0] if found else None


def _numbered_image(path: Path) -> bool:
    return suffix(path) == ".npy" and path.stem[-1].isdigit()


def _images_in(folder: Path) -> list[Path]:
    return [path for path in files_in(folder) if suffix(path) in IMAGE_SUFFIXES or has_dicom_mark(path)]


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


def joined(files: list[Path], facts: Facts, *, as_stored: bool = False, placed: bool = False) -> Frames:
    """Read files of one size into one stack."""
    first = read_frames(files[0], facts, as_stored=as_stored, placed=placed)
    stack_shape((len(files) * len(first.values), *first.values.shape[1:]))
    stacks = [first.values]
    for path in files[1:]:
        frames = read_frames(path, facts, as_stored=as_stored, placed=placed)
        with reading(path):
            if frames.values.shape[1:] != first.values.shape[1:]:
                raise ContractError(
                    f"its size is {frames.values.shape[1:]}, but {files[0].name} has {first.values.shape[1:]}"
                )
            if (frames.pixels, frames.values.dtype.kind == "f") != (
                first.pixels,
                first.values.dtype.kind == "f",
            ):
                raise ContractError(f"its values are of another kind than those of {files[0].name}")
        stacks.append(frames.values)
        first.views = first.views + frames.views if first.views and frames.views else None
        first.notices += [notice for notice in frames.notices if notice not in first.notices]
    first.values = np.concatenate(stacks) if len(stacks) > 1 else first.values
    return first


def _is_field(pattern: re.Pattern[str], path: Path) -> bool:
    return bool(pattern.search(path.stem.casefold()))


def read_folder(
    folder: Path, geometry: Path | None, skip: list[Path], facts: Facts, as_stored: bool
) -> RawScan:
    """`skip` holds the files that the caller named for other purposes."""
    white_level, inner = None, folder
    if geometry is not None and suffix(geometry) == ".xtekct":
        from dpt.io._nikon import NikonSettings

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
    frames = joined(files, facts, as_stored=as_stored, placed=geometry is None)
    frames.notices += notices
    flat, dark = (joined(group, Facts()).values if group else None for group in (flats, darks))
    for name, group in (("flat", flats), ("dark", darks)):
        if group:
            frames.notices.append(
                f"{name} field found: {group[0].name}" + f" and {len(group) - 1} more" * (len(group) > 1)
            )
    return RawScan(frames, np.asarray(white_level) if white_level else flat, None if white_level else dark)
