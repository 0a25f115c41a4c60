"""Trial reconstructions, by which the flaws that leave a scan consistent are judged."""

from __future__ import annotations

import warnings
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from dpt._arguments import Floats
from dpt._model.beam import Beam, Linearisation
from dpt._model.outside import estimate_extension
from dpt._reconstruction.fbp.design import FdkDesign
from dpt._reconstruction.field_of_view import extend_rays, grid_for
from dpt._reconstruction.job import reconstruct
from dpt._runtime.devices import DeviceLike
from dpt._scan import Scan
from dpt._solvers.projector import Projector
from dpt.contracts import ContractError, GeometryNotice
from dpt.geometry._trajectory import Trajectory

# Dense matter that holds less than this share of the object's mass leaves no visible streaks.
_LEAST_DENSE = 0.003
NEEDS_CIRCLE = "that takes a flat detector on a circular orbit, over half a turn and the fan"


def ignore_repeated_notices() -> warnings.catch_warnings[None]:
    """Silence what a trial says of the views, which the caller's own reconstruction says again."""
    return warnings.catch_warnings(action="ignore", category=GeometryNotice)


def suits_fdk(views: Trajectory) -> bool:
    try:
        with ignore_repeated_notices():
            return bool(FdkDesign(views, grid_for(views), "ramp"))
    except ContractError:
        return False


class Trial:
    """A reduced scan in memory, on a circle, and its field of view.

    Attributes:
        deepest: The depth that few rays exceed.
        is_cut_off: Whether its rows are continued.
    """

    def __init__(self, reduced: Scan, device: DeviceLike, *, extends: bool) -> None:
        self._scan, self._device, self._grid = reduced, device, grid_for(reduced.trajectory)
        self._depths = reduced.depths[:]
        self.deepest = float(np.quantile(self._depths, 0.995))
        self._extension = estimate_extension(reduced) if extends else None
        self.is_cut_off = self._extension is not None
        axes = np.reshape(self._grid.orientation, (3, 3))
        self._along = 2 - int(np.argmax(np.abs(reduced.trajectory.axis.direction @ axes)))

    def tabulate(self, beam: Beam, dense: NDArray | float, filtered: Floats | float = 0.0) -> Linearisation:
        return Linearisation(beam, float(self._depths.max()) + 1e-6, float(np.max(dense)), filtered)

    def reconstruct(self, curve: Linearisation | None, dense: NDArray | float, stretch: Floats) -> NDArray:
        """Return the volume of the linearised and continued depths."""
        depths, views = curve(self._depths, dense) if curve else self._depths, self._scan.trajectory
        if self._extension:
            linear = estimate_extension(replace(self._scan, depths=depths)) if curve else None
            extension = (linear or self._extension).stretch(stretch)
            before, after = extension.count_columns(views.columns)
            depths = extension.extend(depths, np.arange(len(views)), np.arange(views.rows))
            views = views.crop(0, -before, (views.rows, views.columns + before + after))
        with ignore_repeated_notices():
            return reconstruct(depths, views, self._grid, device=self._device).values

    def trim(self, volume: NDArray) -> NDArray:
        """Return the slices across the axis, without the outermost, which some views miss."""
        slices = np.moveaxis(volume, self._along, 0)
        return slices[1:-1] if len(slices) > 2 else slices

    def find_dense(self, volume: NDArray, usual: float, beam: Beam | None = None) -> NDArray | None:
        """Return the attenuation that is owed to dense matter, or None if there is next to none."""
        levels, shares = (beam or Beam).dense_shares
        # The blur keeps noise from passing for dense matter, and the edges stay as sharp as they were.
        nearby = ndimage.maximum_filter(ndimage.gaussian_filter(volume, 0.7), 3) / usual
        dense = np.interp(volume / usual, levels, np.multiply(levels, shares), right=np.nan)
        dense = np.where(np.isnan(dense), volume, usual * dense) * (nearby > 1.2 * levels[0])
        return dense.astype(np.float32) if dense.sum() > _LEAST_DENSE * np.abs(volume).sum() else None

    def project(self, volume: NDArray, views: Trajectory) -> NDArray:
        return Projector(self._grid, extend_rays(views, self._grid, quietly=True), self._device).apply(volume)

    def project_dense(self, volume: NDArray, usual: float) -> NDArray | float:
        dense = self.find_dense(volume, usual)
        return 0.0 if dense is None else self.project(dense, self._scan.trajectory)
