"""What a caller knows of the volume beforehand: its support, its bounds and a first estimate."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpt._reconstruction.boxes import cover
from dpt._reconstruction.field_of_view import extend_rays
from dpt._scan import Scan, check_real
from dpt._solvers.solver import Priors
from dpt.contracts import ContractError
from dpt.volumes import GridSpec, Volume

_LARGEST = float(np.finfo(np.float32).max)
_SAMPLED_VIEWS, _SAMPLED_SIDE = 16, 48
# A volume of the object leaves under this share of the depths' norm, even with another beam or a few mm off.
_MOST_UNEXPLAINED = 0.2


def _check_support(support: ArrayLike, grid: GridSpec) -> NDArray[np.bool_]:
    mask = np.asarray(support)
    if mask.dtype != bool:
        raise ContractError(f"support has type {mask.dtype}; a boolean array is needed, such as values > 0")
    if mask.shape != grid.shape:
        raise ContractError(f"support has shape {mask.shape}; the grid needs {grid.shape}")
    if not mask.any():
        raise ContractError("support is False everywhere; it must be True where the object may be")
    return mask


def _check_bounds(bounds: tuple[float | None, float | None]) -> tuple[float, float]:
    """Return (lowest, highest), with an infinity for None."""
    pair = np.array(bounds, object)
    if pair.shape != (2,):
        raise ContractError(f"bounds is {bounds!r}; (lowest, highest) in 1/mm is needed")
    filled = [end if value is None else value for value, end in zip(pair, (-math.inf, math.inf), strict=True)]
    low, high = map(float, check_real("bounds", filled))
    if not low < high:
        raise ContractError(f"bounds is ({low:g}, {high:g}); a lowest value under the highest is needed")
    return low, high


def _check_initial(initial: ArrayLike | Volume, grid: GridSpec) -> NDArray:
    if isinstance(initial, Volume):
        if not np.allclose(initial.grid.corners_mm, grid.corners_mm, rtol=0, atol=min(grid.spacing_mm) / 100):
            raise ContractError("initial lies on another grid; pass its grid as grid, or resample it")
        initial = initial.attenuation()
    values = check_real("initial", initial)
    if values.shape != grid.shape:
        raise ContractError(f"initial has shape {values.shape}; the grid needs {grid.shape}")
    if not (float(values.min()) >= -_LARGEST and float(values.max()) <= _LARGEST):
        raise ContractError("initial holds values that are not finite; attenuation in 1/mm is needed")
    return values


def check_priors(
    grid: GridSpec,
    initial: ArrayLike | Volume | None,
    support: ArrayLike | None,
    bounds: tuple[float | None, float | None] | None,
) -> Priors:
    values = None if initial is None else _check_initial(initial, grid)
    mask = None if support is None else _check_support(support, grid)
    return Priors(
        None if values is None else lambda: values,
        None if mask is None else lambda: mask,
        None if bounds is None else _check_bounds(bounds),
    )


def contradicts_scan(
    values: NDArray, source: GridSpec, scan: Scan, grid: GridSpec, *, is_support: bool
) -> bool:
    """Whether a volume on its own grid casts other shadows than the scan's, as one in another frame does."""
    from dpt._solvers.projector import Projector

    faces = [values.take(end, axis).mean() for axis in range(3) for end in (0, -1) if values.shape[axis] > 1]
    # A volume that is cut off all round is a part of the object, and says nothing about its outline.
    if np.count_nonzero(np.array(faces) > values.mean() / 2) >= 4:
        return False
    small = scan.shrink(_SAMPLED_VIEWS, _SAMPLED_SIDE, _SAMPLED_SIDE)
    views = extend_rays(small.views, source, quietly=True)
    shadows = Projector(source, views, "cpu").apply(values)
    chords = Projector(cover(grid, 1), views, "cpu").apply(np.ones(1))
    # Rays that only graze the grid may cross matter that the volume was never meant to hold.
    rays = (chords > chords.max() / 2) & (small.weights is None or small.weights[:] > 0)
    shadows, depths = shadows[rays], np.maximum(small.depths[:][rays], 0, dtype=np.float64)
    if is_support:
        return bool(np.sum(depths[shadows == 0] ** 2) > _MOST_UNEXPLAINED**2 * np.sum(depths**2))
    explained = (shadows @ depths) ** 2
    return bool(explained < (1 - _MOST_UNEXPLAINED**2) * (shadows @ shadows) * (depths @ depths))
