"""Opening DICOM files, and finding their tags."""

import io
import warnings
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import pydicom
from pydicom import Dataset
from pydicom.uid import UID
from pydicom.valuerep import format_number_as_ds

from dpt.io._common.formats import is_dicom, read_start
from dpt.io._common.shapes import stack_shape


def ignore_pydicom_warnings() -> AbstractContextManager[Any]:
    """pydicom warns of each tag that bends the standard, in every file. dpt checks the tags that it uses."""
    return warnings.catch_warnings(action="ignore")


def open_dicom(path: Path, *, pixels: bool) -> Dataset | None:
    """Return a file's data set, or None if it is not DICOM."""
    if not is_dicom(path):
        return None
    # The mark may have lost its preamble.
    bare = (start := read_start(path)).startswith(b"DICM") and start[128:132] != b"DICM"
    source = io.BytesIO(bytes(128) + path.read_bytes()) if bare else path
    return pydicom.dcmread(source, stop_before_pixels=not pixels, force=True)


def frames_shape(dataset: Dataset) -> tuple[int, ...]:
    """Return (frames, rows, columns)."""
    return stack_shape((int(dataset.get("NumberOfFrames") or 1), dataset.Rows, dataset.Columns))


def storage_class(dataset: Dataset) -> str:
    """Return the name of the SOP class, such as "CT Image Storage", or "" if none is stated."""
    return UID(dataset.file_meta.get("MediaStorageSOPClassUID") or dataset.get("SOPClassUID") or "").name


def format_decimals(*numbers: float, places: int = 9) -> list[str]:
    """Return numbers as the standard's decimal strings, of at most 16 characters."""
    return [format_number_as_ds(round(float(number), places) + 0.0) for number in numbers]
