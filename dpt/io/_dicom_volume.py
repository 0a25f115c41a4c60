"""A stack of DICOM slices as a volume.

Positions alone decide the third axis. SliceThickness is not a step, and the sign of GantryDetectorTilt
differs by vendor, so neither is read.
"""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset
from pydicom.pixels import apply_modality_lut

from dpt._arguments import finite_number
from dpt.contracts import ContractError
from dpt.io._dicom_files import frame_tag, open_dicom, without_pydicom_warnings
from dpt.io._dicom_pixels import stored_pixels
from dpt.io._dicom_series import Slice, choose_stack, find_stacks, heights
from dpt.io._dicom_steps import check_straight, even_levels, resampled
from dpt.io._reading import reading
from dpt.io._shapes import volume_shape
from dpt.io._volume_headers import StoredVolume, rescaled, stated_units

_AIR_HU = -1000


def _physical(dataset: Dataset, frame: int, stored: NDArray) -> tuple[NDArray, str]:
    """Return one frame's rescaled values and their units."""
    slope, intercept, kind = (
        frame_tag(dataset, frame, name) for name in ("RescaleSlope", "RescaleIntercept", "RescaleType")
    )
    if dataset.get("ModalityLUTSequence"):
        values, kind = (
            apply_modality_lut(stored, dataset),
            dataset.ModalityLUTSequence[0].get("ModalityLUTType"),
        )
    else:
        if slope is not None and finite_number("RescaleSlope", float(slope)) == 0:
            raise ContractError("RescaleSlope is 0, which would erase the image")
        values = rescaled(stored, float(slope or 1), finite_number("RescaleIntercept", float(intercept or 0)))
    # The CT Image module requires RescaleType only where the values are not HU.
    units = (
        "hu"
        if kind is None and dataset.get("Modality") == "CT" and intercept is not None
        else stated_units(str(kind))
    )
    padding = dataset.get("PixelPaddingValue")
    if units == "hu" and isinstance(padding, int) and stored.itemsize == 2:
        # The tag's sign is often written wrongly, so bits are compared. Some files name a value that tissue
        # also has; true padding fills the corners.
        padded = stored.astype(np.uint16) == padding % 2**16
        if padded[[0, 0, -1, -1], [0, -1, 0, -1]].all() and values[0, 0] > _AIR_HU:
            values = np.where(padded, np.float32(_AIR_HU), values)
    return values, units


def _decoded(stack: list[Slice]) -> Iterator[tuple[int, NDArray, str]]:
    """Yield each slice's index, values and units, opening each file once."""
    by_file = defaultdict(list)
    for index, one in enumerate(stack):
        by_file[one.path].append(index)
    for path, indices in by_file.items():
        with reading(path, "DICOM"):
            dataset = open_dicom(path, pixels=True)
            if dataset is None or "Rows" not in dataset:
                raise ContractError("it is truncated, inside its pixel data")
            frames = stored_pixels(dataset)
            for index in indices:
                yield index, *_physical(dataset, stack[index].frame, frames[stack[index].frame])


def read_dicom(path: Path, series: str | int | None) -> StoredVolume:
    notices: list[str] = []
    with without_pydicom_warnings():
        stacks = find_stacks(path.parent if path.name.upper() == "DICOMDIR" else path, notices)
        stack = choose_stack(stacks, series)
        shape = volume_shape((*stack[0].shape[::-1], len(stack)))
        levels = heights(stack)
        check_straight(stack, levels)
        even = even_levels(stack, levels, notices)
        values, units = np.empty(0, np.float32), set()
        for index, image, unit in _decoded(stack):
            # Allocating waits for one slice to prove its size.
            values = values if values.size else np.empty(shape, np.float32)
            values[index] = image
            units.add(unit)
    if even is not None:
        values = resampled(values, levels, even)
    affine = np.eye(4)
    affine[:3, :2] = stack[0].steps_mm.T
    affine[:3, 2] = (stack[-1].position_mm - stack[0].position_mm) / (len(values) - 1)
    affine[:3, 3] = stack[0].position_mm
    return StoredVolume(values, affine, units.pop() if len(units) == 1 else "unknown", notices)
