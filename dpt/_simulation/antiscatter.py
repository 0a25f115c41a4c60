"""The scatter that `simulate` adds, and the grid that holds some of it back."""

from dataclasses import fields, replace

import numpy as np
from numpy.typing import ArrayLike

from dpt._arguments import finite_tuple
from dpt._simulation.scatter import Scatter
from dpt.contracts import ContractError


def check_grid_transmission(value: ArrayLike) -> tuple[float, float]:
    """Return the shares of the primary beam and of the scatter that an anti-scatter grid passes."""
    primary, scattered = finite_tuple("grid_transmission", value, 2)
    stated = f"the grid's transmission is {primary:g} for the primary beam and {scattered:g} for scatter"
    if not (0 < primary <= 1 and 0 <= scattered <= 1):
        raise ContractError(f"{stated}; shares from 0 to 1 are needed, and the first above 0")
    if scattered > primary:
        raise ContractError(f"{stated}; no grid passes more of the scatter, so are they swapped?")
    return primary, scattered


def check_scatter(scatter: Scatter, shape: tuple[int, ...]) -> Scatter:
    """Return a caller's scatter with an axis of views, for images of (V, rows, columns)."""
    if np.ndim(scatter.signal) == 2:
        scatter = Scatter(*(np.asarray(getattr(scatter, part.name))[None] for part in fields(Scatter)))
    if scatter.signal.shape != shape:
        raise ContractError(f"scatter holds images of shape {scatter.signal.shape}; the views need {shape}")
    if not 0 <= scatter.signal.min() <= scatter.signal.max() < np.inf:
        raise ContractError("scatter holds a signal that is negative or not finite")
    return scatter


def pass_grid(scatter: Scatter, views: slice, transmission: float) -> Scatter:
    """Return the signal and energies of some views behind a grid, which passes all scatter alike."""
    return replace(
        scatter,
        signal=transmission * scatter.signal[views],
        energy_kev=scatter.energy_kev[views],
        energy_spread_kev=scatter.energy_spread_kev[views],
    )
