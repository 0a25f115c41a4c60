"""A stack of DICOM slices as a volume with even steps.

Positions alone decide the third axis. SliceThickness is not a step, and the sign of GantryDetectorTilt
differs by vendor, so neither places a slice.
"""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dpt._arguments import Floats
from dpt.contracts import ContractError
from dpt.io._common.dicom_files import ignore_pydicom_warnings
from dpt.io._common.reading import note
from dpt.io._common.shapes import check_fits
from dpt.io._volumes.dicom_series import Slice, find_stacks, measure_heights
from dpt.io._volumes.dicom_values import read_slice_values
from dpt.io._volumes.volume_headers import StoredVolume, is_sheared, make_affine

# Beyond both of these, filling a gap would invent anatomy.
_WIDEST_GAP_MM, _WIDEST_GAP_STEPS = 10.0, 5.5


def _choose_stack(stacks: dict[str, list[Slice]], series: str | int | None) -> list[Slice]:
    """Return the only stack, or the one whose label, UID or description is `series`."""
    wanted = str(series).strip().casefold()
    chosen = [
        stack
        for label, stack in stacks.items()
        if series is None or wanted in (label, stack[0].series_uid, stack[0].description.casefold())
    ]
    if len(chosen) == 1:
        return chosen[0]
    listed = "; ".join(
        f"{label} ({stack[0].description or stack[0].series_uid or 'no description'}, {len(stack)} slices)"
        for label, stack in stacks.items()
    )
    fault = f"it holds {len(stacks)} series" if series is None else f"series {series!r} matches {len(chosen)}"
    raise ContractError(f"{fault}; choose one with `series`: {listed}")


def _check_straight(stack: list[Slice], heights: Floats) -> None:
    if (steps := np.diff(heights)).min() < stack[0].tolerance_mm:
        pair = " and ".join(map(str, stack[steps.argmin() :][:2]))
        raise ContractError(f"{pair} lie at one position, as in 4D data; one slice for each is needed")
    positions = np.array([one.position_mm for one in stack])
    # Medians over half of the stack keep a stray slice, and rounded positions, from turning the line.
    half = max(len(stack) // 2, 1)
    slopes = (positions[half:] - positions[:-half]) / (heights[half:] - heights[:-half])[:, None]
    bases = positions - np.outer(heights, np.median(slopes, axis=0))
    off_line = np.linalg.norm(bases - np.median(bases, axis=0), axis=1)
    if off_line.max() > max(0.15, np.linalg.norm(stack[0].steps_mm, axis=1).min() / 2):
        raise ContractError(
            f"{stack[off_line.argmax()]} lies {off_line.max():.3g} mm to one side of the line through the "
            "other slices; a straight stack is needed"
        )


def _choose_even_heights(stack: list[Slice], heights: Floats) -> Floats:
    """Return the heights to resample at; or `heights` itself, if they are evenly spaced already."""
    steps = np.diff(heights)
    # Some scanners print positions to 0.1 mm.
    rounding = min(0.2 * steps.min(), max(0.01 * steps.mean(), 0.1))
    if np.abs(heights - np.linspace(heights[0], heights[-1], len(heights))).max() <= rounding:
        return heights
    usual, fine = np.quantile(steps, (0.5, 0.2), method="lower")
    # Three equal steps in a row are a change of step, and no gaps.
    is_mid_run = np.ptp([steps, np.r_[0, steps[:-1]], np.r_[steps[1:], 0]], axis=0) <= rounding
    gaps = np.flatnonzero((steps > 1.5 * usual) & (np.convolve(is_mid_run, np.ones(3))[1:-1] == 0))
    for count, at in enumerate(gaps):
        where = (
            f"a gap of {steps[at]:.4g} mm, where the step is {usual:.4g} mm, lies between {stack[at]} at "
            f"{heights[at]:.6g} mm and {stack[at + 1]} at {heights[at + 1]:.6g} mm"
        )
        if steps[at] > max(_WIDEST_GAP_MM, _WIDEST_GAP_STEPS * usual):
            raise ContractError(f"{where}; too many slices are missing to fill it")
        note(f"{where}; it was interpolated" if count < 5 else f"{len(gaps) - 5} more gaps were interpolated")
    step = max(steps[np.abs(steps - fine) <= 2 * rounding].mean(), usual / 10)
    count = round(np.ptp(heights) / step) + 1
    if not gaps.size or np.ptp(np.delete(steps, gaps)) > 2 * rounding:
        note(
            f"its slices are unevenly spaced, from {steps.min():.4g} to {steps.max():.4g} mm apart; they "
            f"were resampled to {count} slices, {np.ptp(heights) / (count - 1):.4g} mm apart"
        )
    return np.linspace(heights[0], heights[-1], count)


def _resample(values: NDArray, heights: Floats, even: Floats) -> NDArray:
    result = np.empty((len(even), *values.shape[1:]), np.float32)
    for out, place in zip(result, np.interp(even, heights, np.arange(len(heights))), strict=True):
        below = min(int(place), len(heights) - 2)
        out[...] = values[below] + np.float32(place - below) * (values[below + 1] - values[below])
    return result


def read_dicom(path: Path, series: str | int | None = None) -> StoredVolume:
    with ignore_pydicom_warnings():
        stack = _choose_stack(find_stacks(path.parent if path.name.upper() == "DICOMDIR" else path), series)
        first, heights = stack[0], measure_heights(stack)
        _check_straight(stack, heights)
        even = _choose_even_heights(stack, heights)
        indices = {(one.path, one.frame): index for index, one in enumerate(stack)}
        check_fits((max(len(stack), len(even)), *first.shape))
        values, units = np.empty(0, np.float32), set[str]()
        for file in dict.fromkeys(one.path for one in stack):
            for frame, (image, unit) in enumerate(read_slice_values(file)):
                # The volume is allocated only once a decoded slice has confirmed the size in the tags.
                values = values if values.size else np.empty((len(stack), *first.shape), np.float32)
                if (file, frame) in indices:
                    values[indices[file, frame]], units = image, units | {unit}
    step = (stack[-1].position_mm - first.position_mm) / (len(even) - 1)
    affine = make_affine([*first.steps_mm, step], first.position_mm)
    if len(units) > 1:
        note("its slices differ in their units, so the volume's are unknown")
    if len({one.frame_of_reference for one in stack} - {""}) > 1:
        note("its slices differ in FrameOfReferenceUID; their positions were taken as in one frame")
    # A tilt shows in the positions as a shear, or in the orientation as slices that lean.
    leans = np.abs(first.steps_mm[:, 2]).max() > 1e-3 * np.abs(first.steps_mm).max()
    if abs(first.gantry_tilt_deg) > 0.5 and not is_sheared(affine) and not leans:
        note(f"its positions show no GantryDetectorTilt of {first.gantry_tilt_deg:g} degrees; they were used")
    values = values if even is heights else _resample(values, heights, even)
    return StoredVolume.of(values, affine, units.pop() if len(units) == 1 else "unknown")
