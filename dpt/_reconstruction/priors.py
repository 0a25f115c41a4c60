"""What a caller knows of the volume beforehand: its support, its bounds and a first estimate."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpt._scan import check_real
from dpt._solvers.solver import Priors
from dpt.contracts import ContractError
from dpt.volumes import GridSpec, Volume

_LARGEST = float(np.finfo(np.float32).max)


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
