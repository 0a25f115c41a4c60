"""A stack of DICOM slices as a volume.

Positions alone decide the third axis. SliceThickness is not a step, and the sign of GantryDetectorTilt
differs by vendor, so neither places a slice.
"""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dpt.io._common.dicom_files import ignore_pydicom_warnings
from dpt.io._common.shapes import volume_shape
from dpt.io._volumes.dicom_series import choose_stack, find_stacks, measure_heights
from dpt.io._volumes.dicom_slices import Slice
from dpt.io._volumes.dicom_steps import check_straight, choose_even_heights, resample
from dpt.io._volumes.dicom_values import read_slice_values
from dpt.io._volumes.volume_headers import StoredVolume, is_sheared


def _decode_slices(stack: list[Slice], notices: list[str]) -> Iterator[tuple[int, NDArray, str]]:
    """Yield each slice's index, values and units, opening each file once."""
    by_file: dict[Path, dict[int, int]] = defaultdict(dict)
    for index, one in enumerate(stack):
        by_file[one.path][one.frame] = index
    for path, indices in by_file.items():
        for frame, (values, units) in enumerate(read_slice_values(path, notices)):
            if frame in indices:
                yield indices[frame], values, units


def read_dicom(path: Path, series: str | int | None = None) -> StoredVolume:
    notices: list[str] = []
    with ignore_pydicom_warnings():
        stacks = find_stacks(path.parent if path.name.upper() == "DICOMDIR" else path, notices)
        stack = choose_stack(stacks, series)
        shape = volume_shape((*stack[0].shape[::-1], len(stack)))
        heights = measure_heights(stack)
        check_straight(stack, heights)
        even = choose_even_heights(stack, heights, notices)
        values, units = np.empty(0, np.float32), set()
        for index, image, unit in _decode_slices(stack, notices):
            # The volume is allocated only once a decoded slice has confirmed the size in the tags.
            values = values if values.size else np.empty(shape, np.float32)
            values[index] = image
            units.add(unit)
    if even is not None:
        values = resample(values, heights, even)
    affine = np.eye(4)
    affine[:3, :2] = stack[0].steps_mm.T
    affine[:3, 2] = (stack[-1].position_mm - stack[0].position_mm) / (len(values) - 1)
    affine[:3, 3] = stack[0].position_mm
    if len(units) > 1:
        notices.append("its slices differ in their units, so the volume's are unknown")
    if len({one.frame_of_reference for one in stack} - {""}) > 1:
        notices.append("its slices differ in FrameOfReferenceUID; their positions were taken as in one frame")
    # A tilt shows in the positions as a shear, or in the orientation as slices that lean.
    if abs(stack[0].gantry_tilt_deg) > 0.5 and not is_sheared(affine) and abs(stack[0].normal[2]) > 1 - 1e-6:
        notices.append(
            f"its GantryDetectorTilt is {stack[0].gantry_tilt_deg:g} degrees, but its positions and "
            "orientation show no tilt; they were followed"
        )
    return StoredVolume(values, affine, units.pop() if len(units) == 1 else "unknown", notices)
