"""A folder of projections, with its geometry file and its flat and dark fields."""

import csv
import os
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from dpt._limits import Limit
from dpt._whole_files import is_run_output
from dpt.contracts import ContractError
from dpt.io._common.formats import HDF5
from dpt.io._common.geometry_options import MissingArgumentError
from dpt.io._common.npy_files import npy_shape
from dpt.io._common.number_tables import one_table, read_blocks
from dpt.io._common.reading import files_in, natural_order, note, noting, reading, start_of_text, suffix
from dpt.io._geometry import nikon
from dpt.io._geometry.lab_scans import LAB_SUFFIXES
from dpt.io._images.image_headers import list_images
from dpt.io._images.references import Reference
from dpt.io._scans.file_series import check_order, describe_gap, find_longest_series, name_series
from dpt.io._scans.lab_folders import read_lab_folder
from dpt.io._scans.reference_files import find_references, read_reference_files, tell_kind
from dpt.io._scans.stored_scans import ScanRequest, StoredScan

_NIKON_SUFFIXES = (".xtekct", ".xtekhelixct")
_TABLE_SUFFIXES = (".geom", ".txt", ".csv")
GEOMETRY_SUFFIXES = (".json", ".xml", *_NIKON_SUFFIXES, *LAB_SUFFIXES, *_TABLE_SUFFIXES)
_FEWEST_VIEWS = 8
_RESULTS = re.compile(r"(?i)^\.|(?<![a-z])(rec|recon\w*|slices?|results?|output|volume)(?![a-z])")
_SKYSCAN = re.compile(r"(?i)\[Acquisition\][^[]*(Rotation Step|Object to Source) \(")
_MARKS = re.compile(r'"dpt-views"|<RTKThreeDCircularGeometry|\[XTek(Helix)?CT\]', re.IGNORECASE)


def _is_table(path: Path) -> bool:
    """Whether a file could hold matrices or vectors, unlike the logs and notes that lie beside them."""
    try:
        if suffix(path) == ".npy":
            shape = npy_shape(path)
            return shape[1:] in ((3, 4), (12,)) and not path.stem[-1].isdigit()
        return one_table(read_blocks("\n".join(start_of_text(path).split("\n")[:60]))).shape[1] in (4, 12)
    except (ValueError, EOFError, csv.Error):
        return suffix(path) == ".geom"


def _find_vendor_files(folder: Path) -> list[Path]:
    """Return the files in which a scanner described the scan."""
    files = [path for path in files_in(folder, _NIKON_SUFFIXES) if _MARKS.search(start_of_text(path))]
    files += files_in(folder, (".pca",))
    logs = [path for path in files_in(folder, (".log",)) if _SKYSCAN.search(start_of_text(path))]
    # The parts of a connected scan have logs of their own, and NRecon leaves copies.
    logs = [path for path in logs if not re.search(r"(?i)_rec_?$", path.stem)]
    return files + ([path for path in logs if not re.search(r"~[0-9]+$", path.stem)] or logs)


def _find_geometry(folder: Path, *, vendors_only: bool = False) -> Path | None:
    """Return the folder's geometry file: one that says that it is, or else a table of the right width."""
    files = _find_vendor_files(folder)
    if not vendors_only:
        # NAME.geometry.json is what a run found, and is read only when it is named.
        others = [
            path
            for path in files_in(folder, (".json", ".xml", ".npy", *_TABLE_SUFFIXES))
            if not (len(path.suffixes) > 1 and is_run_output(path))
        ]
        files += [path for path in others if suffix(path) != ".npy" and _MARKS.search(start_of_text(path))]
        files = files or [
            path for path in others if suffix(path) not in (".json", ".xml") and _is_table(path)
        ]
    if len(files) > 1 and all(suffix(path) == ".xtekct" for path in files):
        original = min(files, key=lambda path: len(path.name))
        files = [path for path in files if not nikon.is_reconstruction_of(path, original)]
    if len(files) > 1 and not vendors_only:
        names = ", ".join(path.name for path in files[:4])
        raise MissingArgumentError(
            f"several files may be its geometry ({names}); choose one as `geometry`", ["geometry"]
        )
    return files[0] if len(files) == 1 else None


def _list_subfolders(folder: Path) -> list[Path]:
    return natural_order(path for path in folder.iterdir() if path.is_dir())


def _list_nikon_projections(images: list[Path], settings: nikon.NikonSettings) -> list[Path]:
    """Return the files that are named as the settings say, or none if most of them are not there."""
    name = settings.text("InputName") or settings.text("Name")
    pattern = f"{re.escape(name)}({re.escape(settings.text('InputSeparator') or '_')})?[0-9]+"
    files = [path for path in images if re.fullmatch(pattern, path.stem, re.IGNORECASE)]
    return files if 2 * len(files) > settings.count("Projections", limit=Limit.VIEWS) else []


def list_candidates(folder: Path, settings: nikon.NikonSettings | None = None) -> list[Path]:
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
    others = [path for path in _list_subfolders(folder) if not tell_kind(path.name)]
    named = [path for path in others if path.name.casefold().startswith(("proj", "tomo"))]
    listed = [list_images(place) for place in (*places, *named)]
    # Fields, a photograph or an earlier result may lie beside the folder of projections.
    if found := next((images for images in listed if _count_series(images) >= _FEWEST_VIEWS), None):
        return found
    unnamed = (list_images(path) for path in others if not _RESULTS.search(path.name))
    series = [images for images in unnamed if len(images) >= _FEWEST_VIEWS and not is_run_output(images[0])]
    return max(listed + series * (len(series) == 1), key=lambda images: (_count_series(images), bool(images)))


def _count_series(images: list[Path]) -> int:
    """Return the length of the longest series of like names, without fields."""
    series = Counter(map(name_series, images))
    return max((count for name, count in series.items() if not tell_kind(name)), default=0)


def _drop_closing_image(files: list[Path], count: int) -> list[Path]:
    """Nikon's scanners take one image more than `count`, back at the first angle."""
    if gap := describe_gap(files, [], range(1, count + 1)) if len(files) <= count + 1 else None:
        raise ContractError(f"it should have {count} projections, but {gap}")
    if len(files) == count + 1:
        note(f"{files[-1].name} was left out, as the closing image after the {count} projections")
        return files[:-1]
    return files


def read_folder(folder: Path, request: ScanRequest) -> StoredScan:
    geometry = vendors = request.geometry or _find_geometry(folder)
    # The scanner's file names the projections and the open beam, whatever places the views.
    if geometry is not None and suffix(geometry) not in (*_NIKON_SUFFIXES, *LAB_SUFFIXES):
        vendors = _find_geometry(folder, vendors_only=True)
    if vendors is not None and suffix(vendors) in LAB_SUFFIXES:
        return read_lab_folder(vendors, folder, request, None if vendors == geometry else geometry)
    settings, white_level, places_axis = None, 0.0, True
    # A helix's settings are refused, unless the caller has given its views.
    if vendors is not None and suffix(vendors) in (_NIKON_SUFFIXES if vendors == geometry else (".xtekct",)):
        with reading(vendors):
            settings = nikon.read_settings(vendors)
            white_level = settings.number("WhiteLevel", 0)
            nikon.note_unused_processing(settings)
            # Where the axis came from is said with the views.
            with noting():
                places_axis = vendors != geometry or nikon.find_alignment(vendors, settings).has_axis()

    # What the caller named for other purposes is no projection.
    named = (request.flat, request.dark, request.weights, geometry)
    given = [Path(path) for path in named if isinstance(path, str | os.PathLike)]
    skipped = {path.resolve() for path in given} | {path.parent.resolve() / path.name for path in given}
    images = list_candidates(folder, settings)
    home = images[0].parent.resolve() if images else folder
    if geometry is None and home != folder.resolve() and images and _find_vendor_files(home):
        return read_folder(images[0].parent, request)
    images = [path for path in images if home / path.name not in skipped]
    files = _list_nikon_projections(images, settings) if settings else []
    beside = [
        *_list_subfolders(folder),
        *files_in(folder, HDF5),
        *(list_images(folder) if home != folder.resolve() else ()),
    ]
    fields = find_references(images, [path for path in beside if path.resolve() not in (home, *skipped)])
    references = {*fields["flat"], *fields["dark"]} - set(files)
    files = files or find_longest_series([path for path in images if path not in references])
    if not files:
        raise ContractError(
            "it holds no projections (TIFF, PNG, DICOM, .npy, MetaImage or NRRD); name one scan's own folder"
        )
    if others := natural_order(set(images) - references - set(files)):
        names = ", ".join(path.name for path in others[:3])
        note(f"{len(others)} images not named like the projections were left out ({names})")
    if settings is not None:
        files = _drop_closing_image(files, settings.count("Projections", limit=Limit.VIEWS))

    def read_field(kind: str) -> Reference | None:
        own, level = [path for path in fields[kind] if path in references], white_level * (kind == "flat")
        if not own:
            return Reference.of(level or None)
        more = f" and {len(own) - 1} more" if len(own) > 1 else ""
        instead = ", in place of Nikon's WhiteLevel" if level else ""
        note(f"the {kind} field is {own[0].name}{more}{instead}")
        return read_reference_files(kind, own, len(scan.values), files)

    scan = replace(request.open_images(files, geometry), read_field=read_field, places_axis=places_axis)
    if scan.number is None and scan.views is None:
        # Only their names order them.
        check_order(files)
        scan.gap = describe_gap(files, [*references, *skipped])
    return scan
