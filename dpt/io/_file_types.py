"""Telling what a file holds. Extensions are shared, so a little of the content is read."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import mode

from dpt._whole_files import is_run_output
from dpt.contracts import ContractError
from dpt.io._common.formats import HDF5, PICTURES, RADIOGRAPH_TAG, TIFF, VOLUME_TAG, is_dicom, read_start
from dpt.io._common.npy_files import npy_shape
from dpt.io._common.reading import PathLike, existing_path, files_in, reading, start_of_text, suffix
from dpt.io._geometry.pose_files import load_pose
from dpt.io._volumes.volume_files import volume_format

_GEOMETRIES = (".json", ".xml", ".xtekct", ".geom")
_TABLES = (".txt", ".csv", ".tsv", ".dat", ".spk", ".spec", ".label")
_TOMOGRAPHIC_MODALITIES = ("CT", "MR", "PT")
_PLANAR_MODALITIES = ("CR", "DX", "XA", "RF", "MG", "IO", "PX", "RTIMAGE")


@dataclass(frozen=True)
class FileType:
    """What `identify` found.

    Attributes:
        format: Such as "NIfTI", "DICOM", "TIFF", "HDF5" or "text".
        kinds: What it may hold, the likeliest first: "volume", "radiograph", "scan", "geometry", "pose",
            "spectrum", "structures" or "mesh"; or "record", for dpt's other files.
    """

    format: str
    kinds: tuple[str, ...]


def _text_kinds(path: Path) -> list[str]:
    start = start_of_text(path)
    if re.search(r'"dpt-pose"|Insight Transform File', start):
        return ["pose"]
    if re.search(r'"format": "dpt[- ](?!views)|\Aframe,.*,version\n', start):
        return ["record"]
    if re.search(r"(?i)^\s*[{<]|\[XTekCT\]", start):
        return ["geometry"]
    rows = [re.split(r"[\s,;]+", row.strip()) for row in start.split("\n") if re.match(r"\s*[-+.\d]", row)]
    if re.search(r"(?i)\b(name|structure|ITK-SnAP)\b", start):
        likeliest = "structures"
    elif rows and mode(map(len, rows)) == 2:
        likeliest = "spectrum"
    else:
        likeliest = "pose" if len(rows) == 4 else "geometry"
    # A rigid 3x4 matrix would pass for a camera, whereas no real camera passes for a pose.
    if likeliest == "geometry" and len(rows) == 3:
        with suppress(ContractError):
            load_pose(path)
            return ["pose"]
    return list(dict.fromkeys([likeliest, "geometry", "pose", "spectrum", "structures"]))


def _array_kinds(path: Path) -> list[str]:
    shape = npy_shape(path)
    if shape[-2:] == (4, 4):
        return ["pose", "volume", "radiograph"]
    if shape[-2:] == (3, 4) or shape[1:] == (12,):
        return ["geometry", "volume", "radiograph"]
    return ["radiograph"] if len(shape) == 2 else ["volume", "radiograph", "scan"]


def _tiff_kinds(path: Path) -> list[str]:
    from dpt.io._common.tiff_files import open_tiff

    with open_tiff(path) as tiff:
        tags = tiff.pages.first.tags
        if VOLUME_TAG in tags:
            return ["volume"]
        planar = len(tiff.series) == 1 and tiff.series[0].axes in ("YX", "YXS")
        return ["radiograph"] if planar or RADIOGRAPH_TAG in tags else ["volume", "radiograph", "scan"]


def _dicom_kinds(path: Path) -> list[str]:
    from dpt.io._common.dicom_files import ignore_pydicom_warnings, open_dicom

    with ignore_pydicom_warnings():
        dataset = open_dicom(path, pixels=False)
        if dataset is None:
            raise ContractError("it is in no format that dpt reads; convert it to DICOM, NIfTI, NRRD or TIFF")
        modality = dataset.get("Modality")
    if modality in _TOMOGRAPHIC_MODALITIES:
        return ["volume"]
    return ["radiograph", "volume"] if modality in _PLANAR_MODALITIES else ["volume", "radiograph"]


def _header_kinds(path: Path) -> list[str]:
    """NRRD and MetaImage hold images as well as volumes, and NRRD also 3D Slicer's named segments."""
    header = start_of_text(path)
    if re.search(r"(?im)^\s*(NDims\s*=|dimension:)\s*2\s*$", header):
        return ["radiograph"]
    return ["volume", "structures"] if "Segment0_Name" in header else ["volume", "scan"]


def _hdf5_kinds(path: Path) -> list[str]:
    import h5py

    # A file that does not open is left to the scan reader, which says why.
    with suppress(OSError), h5py.File(path, "r") as file:
        if "TransformGroup" in file:
            return ["pose"]
    return ["scan"]


def _identify_folder(path: Path) -> FileType:
    """Bare images with a geometry are projections."""
    if suffix(path) == ".partial":
        return FileType("unfinished volume", ("record",))
    try:
        name = volume_format(path)
    except ContractError:
        # A folder of MetaImage or NRRD files holds no one volume, but they may be projections.
        if not files_in(path, (*_GEOMETRIES, *PICTURES, ".npy")):
            raise
        return FileType("images", ("scan",))
    images = files_in(path, (*TIFF, *PICTURES, ".npy"))
    # DICOM is what `volume_format` assumes when it finds nothing else.
    may_be_scan = images or files_in(path, (".log", ".pca", ".xtekct"))
    if may_be_scan and name == "DICOM" and not any(one.is_dir() or is_dicom(one) for one in path.iterdir()):
        return FileType("images", ("scan",))
    beside = files_in(path, (*_GEOMETRIES, *_TABLES, ".log", ".pca")) or any(map(Path.is_dir, path.iterdir()))
    # Flats and darks among the images have names of their own.
    beside = beside or len({re.sub(r"\d+", "", image.stem) for image in images}) > 1
    is_scan = images and beside and not (name == "TIFF slices" and is_run_output(images[0]))
    return FileType(name, ("scan", "volume") if is_scan else ("volume", "scan"))


_BY_EXTENSION = {
    **dict.fromkeys(PICTURES, FileType("picture", ("radiograph",))),
    **{f".{name.lower()}": FileType(name, ("mesh",)) for name in ("OBJ", "PLY", "STL")},
    ".mat": FileType("MATLAB", ("scan", "pose")),
    ".gif": FileType("GIF", ("record",)),
    ".npz": FileType("NumPy archive", ("scan", "record")),
    ".tfm": FileType("ITK transform", ("pose",)),
    **dict.fromkeys((".txrm", ".xrm"), FileType("Zeiss", ("scan",))),
    **dict.fromkeys((".log", ".pca"), FileType("text", ("scan", "geometry"))),
}
_BY_CONTENT: dict[str, Callable[[Path], list[str]]] = {
    "DICOM": _dicom_kinds,
    "HDF5": _hdf5_kinds,
    "MetaImage": _header_kinds,
    "NIfTI": lambda _: ["volume"],
    "NRRD": _header_kinds,
    "NumPy": _array_kinds,
    "text": _text_kinds,
    "TIFF": _tiff_kinds,
}


def identify(path: PathLike) -> FileType:
    """Tell a file's or a folder's format, and which loaders may read it, from its name and its header.

    Raises:
        ContractError: It is missing, its header is damaged, or dpt does not read its format.
    """
    source = existing_path(path)
    with reading(source):
        if source.is_dir():
            return _identify_folder(source)
        if (
            (ending := suffix(source)) == ".png"
            and is_run_output(source)
            and b"dpt-" not in read_start(source)
        ):
            return FileType("picture", ("record", "radiograph"))
        if ending in _BY_EXTENSION:
            return _BY_EXTENSION[ending]
        name = (
            "text" if ending in _GEOMETRIES + _TABLES else "HDF5" if ending in HDF5 else volume_format(source)
        )
    with reading(source, name):
        return FileType(name, tuple(_BY_CONTENT[name](source)))
