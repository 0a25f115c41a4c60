"""Telling what a file is, for `dpt info`. Extensions are shared, so a little of the content is read."""

import argparse
import re
from contextlib import suppress
from pathlib import Path

from dpt.contracts import ContractError
from dpt.io import load_pose
from dpt.io._common.formats import HDF5, METAIMAGE, NIFTI, NRRD, PICTURES, RADIOGRAPH_TAG, TIFF, VOLUME_TAG
from dpt.io._common.npy_files import npy_shape
from dpt.io._common.reading import files_in, reading, start_of_text, suffix

_GEOMETRIES = (".json", ".xml", ".xtekct", ".geom")
_TABLES = (".txt", ".csv", ".tsv", ".dat", ".spk", ".spec", ".label")
_TOMOGRAPHIC_MODALITIES = ("CT", "MR", "PT")
_PLANAR_MODALITIES = ("CR", "DX", "XA", "RF", "MG", "IO", "PX", "RTIMAGE")


def _folder(path: Path, arguments: argparse.Namespace) -> list[str]:
    """Bare images with a geometry are projections. DICOM slices with one are a CT to be viewed."""
    placed = arguments.geometry or files_in(path, _GEOMETRIES + _TABLES)
    if placed and files_in(path, (*TIFF, *PICTURES, ".npy")) and not arguments.spacing:
        return ["scan", "volume"]
    return ["volume", "scan"]


def _text(path: Path) -> list[str]:
    start = start_of_text(path)
    if re.search(r'"dpt-pose"|Insight Transform File', start):
        return ["pose"]
    if re.search(r"(?i)^\s*[{<]|\[XTekCT\]", start):
        return ["geometry"]
    rows = [re.split(r"[\s,;]+", row.strip()) for row in start.split("\n") if re.match(r"\s*[-+.\d]", row)]
    if re.search(r"(?i)\b(name|structure|ITK-SnAP)\b", start):
        likeliest = "structures"
    elif rows and len(rows[0]) == 2:
        likeliest = "spectrum"
    else:
        likeliest = "pose" if len(rows) == 4 else "geometry"
    # A rigid 3x4 matrix would pass for a camera, whereas no real camera passes for a pose.
    if likeliest == "geometry" and len(rows) == 3:
        with suppress(ContractError):
            load_pose(path)
            return ["pose"]
    return list(dict.fromkeys([likeliest, "geometry", "pose", "spectrum", "structures"]))


def _stack(arguments: argparse.Namespace) -> list[str]:
    """A bare stack of images is a volume, unless the flags speak of projections."""
    of_images = arguments.geometry or arguments.pixels or arguments.flat is not None
    return ["radiograph", "volume"] if of_images and not arguments.spacing else ["volume", "radiograph"]


def _array(path: Path, arguments: argparse.Namespace) -> list[str]:
    with reading(path, "NumPy"):
        shape = npy_shape(path)
    if shape[-2:] == (4, 4):
        return ["pose", "volume", "radiograph"]
    if shape[-2:] == (3, 4) or shape[1:] == (12,):
        return ["geometry", "volume", "radiograph"]
    return ["radiograph"] if len(shape) == 2 else _stack(arguments)


def _tiff(path: Path, arguments: argparse.Namespace) -> list[str]:
    from dpt.io._common.tiff_files import opened_tiff

    with opened_tiff(path) as tiff:
        tags = tiff.pages.first.tags
        if VOLUME_TAG in tags:
            return ["volume"]
        flat = len(tiff.series) == 1 and tiff.series[0].axes in ("YX", "YXS")
        return ["radiograph"] if flat or RADIOGRAPH_TAG in tags else _stack(arguments)


def _dicom(path: Path) -> list[str]:
    from dpt.io._common.dicom_files import open_dicom, without_pydicom_warnings

    with reading(path, "DICOM"), without_pydicom_warnings():
        dataset = open_dicom(path, pixels=False)
        if dataset is None or dataset.get("Modality") in _TOMOGRAPHIC_MODALITIES:
            return ["volume"]
        return (
            ["radiograph", "volume"]
            if dataset.get("Modality") in _PLANAR_MODALITIES
            else ["volume", "radiograph"]
        )


def likely_kinds(path: Path, arguments: argparse.Namespace) -> list[str]:
    """Return what the file may be, the likeliest first."""
    ending = suffix(path)
    if path.is_dir():
        return _folder(path, arguments)
    for endings, kinds in (
        (NIFTI + NRRD + METAIMAGE, ["volume"]),
        ((*HDF5, ".npz", ".mat"), ["scan", "pose"]),
        (PICTURES, ["radiograph"]),
        ((".tfm",), ["pose"]),
    ):
        if ending in endings:
            return kinds
    if ending in _GEOMETRIES + _TABLES:
        return _text(path)
    if ending == ".npy":
        return _array(path, arguments)
    return _tiff(path, arguments) if ending in TIFF else _dicom(path)
