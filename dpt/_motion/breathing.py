"""The first sight of breathing: how far each view lies along the axis from a still reconstruction."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from dpt._arguments import Floats
from dpt._motion.modes import Motion
from dpt._motion.states import MovingScan
from dpt._reconstruction.boxes import cover
from dpt._reconstruction.field_of_view import grid_for
from dpt._registration.problem import point_moves
from dpt._runtime.devices import DeviceLike
from dpt._scan import Scan
from dpt.contracts import ContractError
from dpt.deformation import control_grid
from dpt.deformation._lattice import find_indices
from dpt.volumes import GridSpec

# With fewer breaths, a state is seen from too few sides to tell motion from anatomy.
FEWEST_BREATHS = 5
# Four views to a breath, the fewest that show it, correlate this well with their neighbours' mean.
_LEAST_SMOOTHNESS = 0.3
_FEWEST_VIEWS, _FEWEST_ROWS = 40, 16
# Voxels and intervals of the spline, across the room.
COARSEST, _INTERVALS = 40, 20
# The least shift of the whole image that counts as breathing, as an RMS in voxels.
LEAST_SHIFT = 0.03
# A rigid motion leaves less than this share of a field, which the errors of a first fit account for.
_LEAST_STRAIN = 0.15
# No narrower field of view holds a patient's chest.
_NARROWEST_MM = 100


class Room:
    """A box along the axes of `grid` that holds the field of view, and what the rays cross beyond."""

    def __init__(self, scan: Scan, grid: GridSpec | None = None) -> None:
        (count, rows, columns), views = scan.depths.shape, scan.trajectory
        if count < _FEWEST_VIEWS or min(rows, columns) < _FEWEST_ROWS:
            raise ContractError(
                f"the scan has {count} views of {rows} x {columns} pixels; following motion needs at least "
                f"{_FEWEST_VIEWS} views, and {_FEWEST_ROWS} pixels each way"
            )
        self.scan, field = scan.transpose() if views.axis.transposed else scan, grid_for(views)
        profiles = np.mean(self.scan.shrink(16, 32, 64).depths, 1)
        is_cut = profiles[:, [0, -1]].max(0).min() > 0.3 * profiles.max()
        offsets = field.corners_mm - field.centre_mm
        along = np.outer(offsets @ views.axis.direction, views.axis.direction)
        across = (1.6 if is_cut else 1.05) * (offsets - along)
        self.width_mm = float(np.sqrt(2) * np.linalg.norm(across, axis=1).max())
        self._grid = grid or field
        self._corners = find_indices(field.centre_mm + 1.25 * along + across, self._grid) + 0.5

    def make_grid(self, voxel_mm: float) -> GridSpec:
        sizes = np.rint(np.ptp(self._corners, axis=0) * self._grid.spacing_mm[::-1] / voxel_mm)
        return cover(self._grid, np.maximum(sizes, 4), self._corners.min(0), self._corners.max(0))

    def make_controls(self, grid: GridSpec) -> GridSpec:
        return control_grid(grid, self.width_mm / _INTERVALS)

    def find_seen(self, grid: GridSpec) -> NDArray:
        """Return 1 for the voxels that nearly half of the views see, as an offset detector's do."""
        views = self.scan.trajectory[:: len(self.scan.views) // 16]
        blocks = np.moveaxis(np.indices(grid.shape)[::-1, ::2, ::2, ::2], 0, -1)
        pixels = views.project((blocks.reshape(-1, 3) + 0.5) @ grid.affine[:3, :3].T + grid.origin_mm)
        rows, columns = np.moveaxis((pixels > 0) & (pixels < np.subtract(views.shape, 1)), -1, 0)
        seen = (columns.mean(0) > 0.45) & (rows.mean(0) > 0.9)
        if not seen.any():
            raise ContractError("no part of the object stays in view; following motion needs a circular scan")
        return seen.reshape(blocks.shape[:3])[np.ix_(*(np.arange(n) // 2 for n in grid.shape))].astype("f4")

    def start(self, device: DeviceLike) -> tuple[MovingScan, NDArray]:
        """Return the coarsest fit, whose one signal is each view's shift in mm, and its still volume."""
        grid = self.make_grid(max(self.width_mm / COARSEST, *self.scan.trajectory.pixel_mm))
        shift = np.full((1, *self.make_controls(grid).shape, 3), self.scan.trajectory.axis.direction)
        motion = Motion(grid, np.zeros((len(self.scan.views), 1)), shift)
        level = MovingScan(self.scan, motion, 12, device, is_final=False)
        values = level.fit_volume(np.zeros(grid.shape, np.float32), 6)
        level.fit_signals(values, 1)
        return level, values


def count_breaths(signal: Floats) -> int | None:
    """Count the swings to and fro past a band round the mean. None if successive views are unrelated."""
    signal = signal - signal.mean()
    if not signal[1:] @ signal[:-1] > _LEAST_SMOOTHNESS * (signal @ signal):
        return None
    sides = np.sign(signal[np.abs(signal) > 0.3 * signal.std()])
    return int(np.count_nonzero(np.diff(sides)) + 1) // 2


def _measure_strain(mode: Floats, tensors: Floats, controls: GridSpec) -> float:
    """Return the share of a field's visible effect that no rigid motion has."""
    points = np.indices(controls.shape)[::-1].reshape(3, -1).T @ controls.affine[:3, :3].T
    fields = np.array([mode.reshape(-1, 3), *np.moveaxis(point_moves(points - points.mean(0)), -1, 0)])
    products = np.einsum("kni,nij,lnj->kl", fields, tensors.reshape(-1, 3, 3), fields, optimize=True)
    return float(1 - products[0, 1:] @ np.linalg.lstsq(products[1:, 1:], products[0, 1:])[0] / products[0, 0])


def look_for_breathing(scan: Scan, device: DeviceLike = None) -> str | None:
    """Return a sentence if the scan shows breathing. A still scan gives None, as does rigid motion."""
    try:
        room = Room(scan.select(slice(None, None, max(len(scan.views) // 150, 1))))
        if room.width_mm < _NARROWEST_MM:
            return None
        level, values = room.start(device)
        seen = room.find_seen(level.grid)
    except ContractError:
        return None
    shifts = level.motion.signals[:, 0]
    breaths = count_breaths(shifts) or 0
    if breaths < FEWEST_BREATHS or shifts.std() < LEAST_SHIFT * min(level.grid.spacing_mm):
        return None
    tensors = level.refine(values, seen, 1)[1]
    if _measure_strain(level.motion.modes[0], tensors, room.make_controls(level.grid)) < _LEAST_STRAIN:
        return None
    return f"the scan shows about {breaths} breaths; `--moving`, or `dpt.reconstruct_moving`, follows them"
