"""The middle slice of a scan, without and with its corrections."""

from dataclasses import replace

import numpy as np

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

    def coarsen(most: int, *, thin: bool) -> GridSpec:
        factor = ceil_div(max(grid.shape), most)
        sizes = np.where(thin & (np.arange(3) == along), 1, -(-np.array(grid.shape[::-1]) // factor))
        origin = grid.centre_mm - grid.affine[:3, :3] @ (factor * (sizes - 1) / 2)
        spacing = factor * np.array(grid.spacing_mm)
        return GridSpec(tuple(sizes[::-1].tolist()), spacing, origin, grid.orientation)

    def cut_slice(stage: Scan) -> Volume:
        try:
            return reconstruct(stage, coarsen(_WIDEST_SLICE, thin=True), device=device)
        except ContractError:
            reduced, side = stage.shrink(*_ITERATIVE), _ITERATIVE[2]
            values = reconstruct(reduced, coarsen(side, thin=False), method="sart", device=device).values
            middle = values.take([values.shape[2 - along] // 2], 2 - along)
            return Volume(middle, coarsen(side, thin=True), "per_mm")

    with ignore_repeated_notices():
        return [cut_slice(replace(stage, places_axis=True)) for stage in (scan.original, scan)]
