"""The middle slice of a scan, without and with its corrections."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from dpt._arguments import ceil_div
from dpt._model.trials import ignore_repeated_notices
from dpt._reconstruction.job import reconstruct
from dpt._runtime.devices import DeviceLike
from dpt._scan import Scan
from dpt.contracts import ContractError
from dpt.corrections._result import CorrectedScan
from dpt.volumes import GridSpec, Volume

_WIDEST_SLICE = 768
# Where FDK does not serve, the slice is cut from a volume solved from so many views, rows and columns.
_ITERATIVE = (120, 64, 64)


def reconstruct_slices(scan: CorrectedScan, grid: GridSpec | None, device: DeviceLike) -> list[Volume]:
    """Return the slice across the axis before and after, each as a volume that is one voxel thick."""
    if not isinstance(scan, CorrectedScan):
        raise ContractError(f"scan is a {type(scan).__name__}; a result of dpt.corrections is needed")
    if not isinstance(grid, GridSpec | None):
        raise ContractError(f"grid is a {type(grid).__name__}; a GridSpec or None is needed")
    grid = grid or scan.choose_grid()
    along = int(np.argmax(np.abs(scan.trajectory.axis.direction @ np.reshape(grid.orientation, (3, 3)))))
    stages = scan.original, scan
    with ignore_repeated_notices():
        try:
            thin = _coarsen(grid, ceil_div(max(grid.shape), _WIDEST_SLICE), along)
            return [reconstruct(one, thin, device=device) for one in stages]
        except ContractError:
            return [_solve_slice(stage, grid, along, device) for stage in stages]


def _solve_slice(scan: Scan, grid: GridSpec, along: int, device: DeviceLike) -> Volume:
    factor, reduced = ceil_div(max(grid.shape), _ITERATIVE[2]), scan.shrink(*_ITERATIVE)
    whole = reconstruct(reduced.depths, reduced.views, _coarsen(grid, factor), method="sart", device=device)
    values = whole.values.take([whole.values.shape[2 - along] // 2], 2 - along)
    return Volume(values, _coarsen(grid, factor, along), "per_mm")


def _coarsen(grid: GridSpec, factor: int, thin_axis: int | None = None) -> GridSpec:
    """Return a grid with the same centre and larger voxels, and only one of them along an axis (x is 0)."""
    sizes: NDArray = -(-np.array(grid.shape[::-1]) // factor)
    if thin_axis is not None:
        sizes[thin_axis] = 1
    spacing = factor * np.array(grid.spacing_mm)
    origin = grid.centre_mm - np.reshape(grid.orientation, (3, 3)) @ (spacing * (sizes - 1) / 2)
    return replace(grid, shape=tuple(sizes[::-1]), spacing_mm=tuple(spacing), origin_mm=tuple(origin))
