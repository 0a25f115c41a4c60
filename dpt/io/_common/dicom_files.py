"""Opening DICOM files, and finding their tags."""

import io
import warnings
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import pydicom
from pydicom import Dataset
from pydicom.uid import UID

from dpt.io._common.formats import has_dicom_mark, is_dicom
from dpt.io._common.shapes import stack_shape


def ignore_pydicom_warnings() -> AbstractContextManager[Any]:
    """pydicom warns of each tag that bends the standard, in every file. dpt checks the tags that it uses."""
    return warnings.catch_warnings(action="ignore")


def open_dicom(path: Path, *, pixels: bool) -> Dataset | None:
    """Return a file's data set, or None if it is not DICOM."""
    if not is_dicom(path):
        return None
    with path.open("rb") as file:
        # The mark may have lost its preamble.
        if has_dicom_mark(path) or file.read(4) != b"DICM":
            return pydicom.dcmread(path, stop_before_pixels=not pixels, force=True)
        restored = io.BytesIO(bytes(128) + b"DICM" + file.read())
    return pydicom.dcmread(restored, stop_before_pixels=not pixels)


def frames_shape(dataset: Dataset) -> tuple[int, ...]:
    """Return (frames, rows, columns)."""
    return stack_shape((int(dataset.get("NumberOfFrames") or 1), dataset.Rows, dataset.Columns))


def storage_class(dataset: Dataset) -> str:
    """Return the name of the SOP class, such as "CT Image Storage", or "" if none is stated."""
    return UID(dataset.file_meta.get("MediaStorageSOPClassUID") or dataset.get("SOPClassUID") or "").name
