"""A stack of DICOM slices as a volume.

Positions alone decide the third axis. SliceThickness is not a step, and the sign of GantryDetectorTilt
differs by vendor, so neither is read.
"""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset
from pydicom.pixels import apply_modality_lut

from dpt._arguments import Floats, finite_number
from dpt.contracts import ContractError
from dpt.io._dicom_pixels import stored_pixels
from dpt.io._dicom_series import Slice, choose_stack, find_stacks, frame_tag, heights, open_dicom, repeats
from dpt.io._reading import reading
from dpt.io._volume_headers import StoredVolume, rescaled, stated_units, volume_shape

# Beyond both of these, filling a gap would invent anatomy.
_WIDEST_GAP_MM, _WIDEST_GAP_STEPS = 10.0, 5.5
_AIR_HU = -1000


def _name(one: Slice) -> str:
    return one.path.name + (f" frame {one.frame + 1}" if one.frame else "")


def _check_straight(stack: list[Slice], levels: Floats) -> None:
    if twice := repeats(stack):
        first, second = stack[twice[0]], stack[twice[0] + 1]
        raise ContractError(
            f"{_name(first)} and {_name(second)} lie at one position, as in 4D data; one slice for each "
            "position is needed"
        )
    positions = np.array([one.position_mm for one in stack])
    # Medians keep a stray slice from bending the line towards itself.
    direction = np.median(np.diff(positions, axis=0) / np.diff(levels)[:, None], axis=0)
    feet = positions - np.outer(levels - levels[0], direction)
    off_line = np.linalg.norm(feet - np.median(feet, axis=0), axis=1)
    # Rounded positions give that direction roughly, so it only names the slice; the ends judge.
    share = (levels - levels[0]) / (levels[-1] - levels[0])
    misplaced = positions - positions[0] - np.outer(share, positions[-1] - positions[0])
    if np.linalg.norm(misplaced, axis=1).max() > max(
        0.15, np.linalg.norm(stack[0].steps_mm, axis=1).min() / 2
    ):
        raise ContractError(
            f"{_name(stack[int(off_line.argmax())])} lies {off_line.max():.3g} mm to one side of the line "
            "through the other slices; a straight stack is needed"
        )


def _gaps(steps: Floats, usual: float, rounding: float) -> NDArray[np.intp]:
    """Return the steps where slices are missing. Three equal steps in a row are a change of step instead."""
    edged = np.r_[0, steps, 0]
    before, after = edged[:-2], edged[2:]
    mid_run = (np.abs(steps - before) <= rounding) & (np.abs(steps - after) <= rounding)
    in_run = np.convolve(mid_run, np.ones(3))[1:-1] > 0
    on_one_lattice = np.abs(steps - usual * np.rint(steps / usual)).max() <= rounding
    wide = steps > 1.5 * (usual if on_one_lattice else np.maximum(before, after))
    return np.flatnonzero((wide | (steps > _WIDEST_GAP_STEPS * usual)) & ~in_run)


def _even_levels(stack: list[Slice], levels: Floats, notices: list[str]) -> Floats | None:
    """Return the heights to resample at, or None if the slices are evenly spaced already."""
    steps = np.diff(levels)
    # Some scanners print positions to 0.1 mm.
    rounding = min(0.2 * steps.min(), max(0.01 * steps.mean(), 0.1))
    if np.abs(levels - np.linspace(levels[0], levels[-1], len(levels))).max() <= rounding:
        return None
    usual = float(np.quantile(steps, 0.5, method="lower"))
    fine = float(np.quantile(steps, 0.2, method="lower"))
    gaps = _gaps(steps, usual, rounding)
    for count, index in enumerate(gaps):
        where = (
            f"a gap of {steps[index]:.4g} mm, where the step is {usual:.4g} mm, lies between "
            f"{_name(stack[index])} at {levels[index]:.6g} mm and {_name(stack[index + 1])} at "
            f"{levels[index + 1]:.6g} mm"
        )
        if steps[index] > max(_WIDEST_GAP_MM, _WIDEST_GAP_STEPS * usual):
            raise ContractError(f"{where}; too many slices are missing to fill it")
        if count < 5:
            notices.append(f"{where}; what is missing was interpolated")
    if len(gaps) > 5:
        notices.append(f"{len(gaps) - 5} more gaps were interpolated")
    regular = np.delete(steps, gaps)
    uneven = np.ptp(regular) > 2 * rounding or not len(gaps)
    count = round((levels[-1] - levels[0]) / (max(fine, usual / 10) if uneven else regular.mean())) + 1
    volume_shape((*stack[0].shape[::-1], count))
    even = np.linspace(levels[0], levels[-1], count)
    if uneven:
        notices.append(
            f"its slices are unevenly spaced, from {regular.min():.4g} to {regular.max():.4g} mm apart; they "
            f"were resampled to {count} slices, {even[1] - even[0]:.4g} mm apart"
        )
    return even


def _physical(dataset: Dataset, frame: int, stored: NDArray) -> tuple[NDArray, str]:
    """Return one frame's rescaled values and their units."""
    slope, intercept, kind = (
        frame_tag(dataset, frame, "PixelValueTransformationSequence", name)
        for name in ("RescaleSlope", "RescaleIntercept", "RescaleType")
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


def _resampled(values: NDArray, levels: Floats, even: Floats) -> NDArray:
    result = np.empty((len(even), *values.shape[1:]), np.float32)
    for out, place in zip(result, np.interp(even, levels, np.arange(len(levels))), strict=True):
        below = min(int(place), len(levels) - 2)
        out[...] = values[below] + np.float32(place - below) * (values[below + 1] - values[below])
    return result


def read_dicom(path: Path, series: str | int | None) -> StoredVolume:
    notices: list[str] = []
    # pydicom warns of each tag that bends the standard, in every file. The tags used here are checked.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        stacks = find_stacks(path.parent if path.name.upper() == "DICOMDIR" else path, notices)
        stack = choose_stack(stacks, series)
        shape = volume_shape((*stack[0].shape[::-1], len(stack)))
        levels = heights(stack)
        _check_straight(stack, levels)
        even = _even_levels(stack, levels, notices)
        values, units = np.empty(0, np.float32), set()
        for index, image, unit in _decoded(stack):
            # Allocating waits for one slice to prove its size.
            values = values if values.size else np.empty(shape, np.float32)
            values[index] = image
            units.add(unit)
    if even is not None:
        values = _resampled(values, levels, even)
    affine = np.eye(4)
    affine[:3, :2] = stack[0].steps_mm.T
    affine[:3, 2] = (stack[-1].position_mm - stack[0].position_mm) / (len(values) - 1)
    affine[:3, 3] = stack[0].position_mm
    return StoredVolume(values, affine, units.pop() if len(units) == 1 else "unknown", notices)
