"""Telling what a file is, for `dpt info`. Extensions are shared, so a little of the content is read."""

import argparse
import re
from pathlib import Path

import numpy as np

from dpt.io._frames import IMAGE_SUFFIXES
from dpt.io._reading import decode_text, files_in, reading, suffix

_VOLUMES = (".nii", ".nii.gz", ".hdr", ".hdr.gz", ".img", ".img.gz", ".nrrd", ".nhdr", ".mha", ".mhd")
_TEXTS = (".json", ".xml", ".xtekct", ".geom", ".txt", ".csv", ".tsv", ".spk", ".spec", ".dat", ".label")
_MARKS = {
    r'"dpt-pose"|Insight Transform File': "pose",
    r"^\s*[{<]|\[XTekCT\]": "geometry",
}


def _folder(path: Path, arguments: argparse.Namespace) -> list[str]:
    geometries = files_in(path, (".json", ".xml", ".xtekct", ".geom"))
    placed = arguments.geometry or any(
        _text(file) == ["geometry"] or suffix(file) == ".geom" for file in geometries
    )
    # Slices with a geometry file are a CT to be viewed; bare images with one are its projections.
    images = files_in(path, set(IMAGE_SUFFIXES) - {".dcm", ".ima", ".dicom"})
    if not images or arguments.spacing:
        return ["volume", "scan"]
    return (
        ["scan", "volume"]
        if placed or files_in(path, (".txt", ".csv")) or not files_in(path, (".tif", ".tiff"))
        else ["volume"]
    )


def _text(path: Path) -> list[str]:
    with path.open("rb") as file:
        start = decode_text(file.read(2**14))
    for mark, kind in _MARKS.items():
        if re.search(mark, start, re.IGNORECASE):
            return [kind]
    widths = {
        len(row.replace(",", " ").split()) for row in start.split("\n")[:-1] if re.match(r"\s*[-+.\d]", row)
    }
    kinds = ["pose", "geometry", "spectrum", "structures"]
    # The first is blamed if none fits. A rigid 3x4 matrix is also a camera, but a strange one.
    likely = (
        "structures"
        if re.search(r"(?i)\b(name|structure)\b", start)
        else "spectrum"
        if widths == {2}
        else "pose"
        if widths == {4}
        else "geometry"
    )
    return [likely, *(kind for kind in kinds if kind != likely)]


def _stack(arguments: argparse.Namespace) -> list[str]:
    """A bare stack of images is a volume, unless the flags speak of projections."""
    of_images = arguments.geometry or arguments.pixels or arguments.flat is not None
    return ["radiograph", "volume"] if of_images and not arguments.spacing else ["volume", "radiograph"]


def _array(path: Path, arguments: argparse.Namespace) -> list[str]:
    with reading(path, "NumPy"):
        shape = np.load(path, mmap_mode="r", allow_pickle=False).shape
    if shape[-2:] == (4, 4):
        return ["pose", "volume"]
    if shape[-2:] == (3, 4) or shape[1:] == (12,):
        return ["geometry", "volume"]
    return ["radiograph"] if len(shape) == 2 else _stack(arguments)


def _tiff(path: Path, arguments: argparse.Namespace) -> list[str]:
    import tifffile

    from dpt.io._frames import TIFF_TAG
    from dpt.io._volume_arrays import GEOMETRY_TAG, _opened

    with _opened(path) as tiff:
        page: tifffile.TiffPage = tiff.pages.first
        if GEOMETRY_TAG in page.tags:
            return ["volume"]
        flat = len(tiff.series) == 1 and tiff.series[0].axes in ("YX", "YXS")
        return ["radiograph"] if flat or TIFF_TAG in page.tags else _stack(arguments)


def _dicom(path: Path) -> list[str]:
    from dpt.io._dicom_series import open_dicom

    with reading(path, "DICOM"):
        dataset = open_dicom(path, pixels=False)
    if dataset is None:
        return ["volume"]
    return (
        ["radiograph"]
        if dataset.get("Modality") in ("CR", "DX", "XA", "RF", "MG", "IO", "PX", "RTIMAGE")
        else ["volume", "radiograph"][: 1 if dataset.get("Modality") in ("CT", "MR", "PT") else 2]
    )


def likely_kinds(path: Path, arguments: argparse.Namespace) -> list[str]:
    """Return what the file may be, the likeliest first."""
    ending = suffix(path)
    if path.is_dir():
        return _folder(path, arguments)
    if ending in _VOLUMES:
        return ["volume"]
    if ending in (".h5", ".hdf5", ".hdf", ".npz", ".mat"):
        return ["scan", "pose"]
    if ending in (*_TEXTS, ".tfm"):
        return ["pose"] if ending == ".tfm" else _text(path)
    if ending == ".npy":
        return _array(path, arguments)
    if ending in (".tif", ".tiff"):
        return _tiff(path, arguments)
    return ["radiograph"] if ending in (".png", ".jpg", ".jpeg", ".bmp", ".pgm") else _dicom(path)
