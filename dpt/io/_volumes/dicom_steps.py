"""From the positions of DICOM slices to the even steps of a grid."""

import numpy as np
from numpy.typing import NDArray

from dpt._arguments import Floats
from dpt.contracts import ContractError
from dpt.io._common.shapes import volume_shape
from dpt.io._volumes.dicom_series import find_repeats
from dpt.io._volumes.dicom_slices import Slice

# Beyond both of these, filling a gap would invent anatomy.
_WIDEST_GAP_MM, _WIDEST_GAP_STEPS = 10.0, 5.5


def _name(one: Slice) -> str:
    return one.path.name + (f" frame {one.frame + 1}" if one.frame else "")


def check_straight(stack: list[Slice], heights: Floats) -> None:
    if twice := find_repeats(stack):
        first, second = stack[twice[0]], stack[twice[0] + 1]
        raise ContractError(
            f"{_name(first)} and {_name(second)} lie at one position, as in 4D data; one slice for each "
            "position is needed"
        )
    positions = np.array([one.position_mm for one in stack])
    # Medians keep a stray slice from bending the line towards itself.
    direction = np.median(np.diff(positions, axis=0) / np.diff(heights)[:, None], axis=0)
    bases = positions - np.outer(heights - heights[0], direction)
    off_line = np.linalg.norm(bases - np.median(bases, axis=0), axis=1)
    # Rounded positions give that direction roughly, so it serves only to name the stray slice. The test
    # itself uses the line between the first and the last slice.
    share = (heights - heights[0]) / (heights[-1] - heights[0])
    misplaced = positions - positions[0] - np.outer(share, positions[-1] - positions[0])
    tolerance_mm = max(0.15, np.linalg.norm(stack[0].steps_mm, axis=1).min() / 2)
    if np.linalg.norm(misplaced, axis=1).max() > tolerance_mm:
        raise ContractError(
            f"{_name(stack[int(off_line.argmax())])} lies {off_line.max():.3g} mm to one side of the line "
            "through the other slices; a straight stack is needed"
        )


def _find_gaps(steps: Floats, usual: float, rounding: float) -> NDArray[np.intp]:
    """Return the steps where slices are missing. Three equal steps in a row are a change of step instead."""
    edged = np.r_[0, steps, 0]
    before, after = edged[:-2], edged[2:]
    mid_run = (np.abs(steps - before) <= rounding) & (np.abs(steps - after) <= rounding)
    in_run = np.convolve(mid_run, np.ones(3))[1:-1] > 0
    on_one_lattice = np.abs(steps - usual * np.rint(steps / usual)).max() <= rounding
    wide = steps > 1.5 * (usual if on_one_lattice else np.maximum(before, after))
    return np.flatnonzero((wide | (steps > _WIDEST_GAP_STEPS * usual)) & ~in_run)


def choose_even_heights(stack: list[Slice], heights: Floats, notices: list[str]) -> Floats | None:
    """Return the heights to resample at, or None if the slices are evenly spaced already."""
    steps = np.diff(heights)
    # Some scanners print positions to 0.1 mm.
    rounding = min(0.2 * steps.min(), max(0.01 * steps.mean(), 0.1))
    if np.abs(heights - np.linspace(heights[0], heights[-1], len(heights))).max() <= rounding:
        return None
    usual = float(np.quantile(steps, 0.5, method="lower"))
    fine = float(np.quantile(steps, 0.2, method="lower"))
    gaps = _find_gaps(steps, usual, rounding)
    for count, index in enumerate(gaps):
        where = (
            f"a gap of {steps[index]:.4g} mm, where the step is {usual:.4g} mm, lies between "
            f"{_name(stack[index])} at {heights[index]:.6g} mm and {_name(stack[index + 1])} at "
            f"{heights[index + 1]:.6g} mm"
        )
        if steps[index] > max(_WIDEST_GAP_MM, _WIDEST_GAP_STEPS * usual):
            raise ContractError(f"{where}; too many slices are missing to fill it")
        if count < 5:
            notices.append(f"{where}; what is missing was interpolated")
    if len(gaps) > 5:
        notices.append(f"{len(gaps) - 5} more gaps were interpolated")
    regular = np.delete(steps, gaps)
    uneven = np.ptp(regular) > 2 * rounding or not len(gaps)
    count = round((heights[-1] - heights[0]) / (max(fine, usual / 10) if uneven else regular.mean())) + 1
    volume_shape((*stack[0].shape[::-1], count))
    even = np.linspace(heights[0], heights[-1], count)
    if uneven:
        notices.append(
            f"its slices are unevenly spaced, from {regular.min():.4g} to {regular.max():.4g} mm apart; they "
            f"were resampled to {count} slices, {even[1] - even[0]:.4g} mm apart"
        )
    return even


def resample(values: NDArray, heights: Floats, even: Floats) -> NDArray:
    result = np.empty((len(even), *values.shape[1:]), np.float32)
    for out, place in zip(result, np.interp(even, heights, np.arange(len(heights))), strict=True):
        below = min(int(place), len(heights) - 2)
        out[...] = values[below] + np.float32(place - below) * (values[below + 1] - values[below])
    return result
