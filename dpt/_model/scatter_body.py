"""The object that scatters, as a coarse CT volume, from a reduced scan of its primary beam."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from dpt._arguments import Floats, ceil_div
from dpt._reconstruction.field_of_view import grid_for
from dpt._reconstruction.job import reconstruct
from dpt._runtime.devices import DeviceLike
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.geometry._steps import facing
from dpt.geometry._trajectory import Trajectory
from dpt.volumes import GridSpec, Volume

_VOXELS_ACROSS, _MOST_VOXELS, _PASSES = 56, 1 << 19, 6
# Photons come back from matter that the beam misses, up to about this share of the field's width away.
_MARGIN = 0.2
# The very last voxel that is seen takes up what the rays meet beyond it, so several are asked.
_END_VOXELS = 3
_VIEWS_CHECKED = 16
# Shares of the object's typical density: less is noise anywhere, and less is blur just outside its outline.
_HAZE, _BLUR = 0.05, 0.45
_MOST_BEHIND = 0.05


def _list_centres(grid: GridSpec) -> Floats:
    indices = np.moveaxis(np.indices(grid.shape)[::-1], 0, -1)
    return indices @ grid.affine[:3, :3].T + grid.affine[:3, 3]


class Body:
    """A coarse grid that is longer than the field of view, and the object in it.

    Args:
        overhang_mm: How far the beam reaches beyond these views' rows, on the detector.
    """

    def __init__(self, views: Trajectory, overhang_mm: float, device: DeviceLike) -> None:
        field = grid_for(views)
        axes, extent = np.reshape(field.orientation, (3, 3)), np.multiply(field.shape[::-1], field.spacing_mm)
        # The rotation axis is the grid's axis that the detectors never face.
        axis = int(np.argmin(np.square(np.array([facing(view) for view in views]) @ axes).sum(axis=0)))
        width = np.delete(extent, axis).max()
        extent[axis] += 2 * (_MARGIN * width + min(overhang_mm, width))
        voxel_mm = max(width / _VOXELS_ACROSS, np.cbrt(extent.prod() / _MOST_VOXELS))
        # Voxels finer than the pixels would leave gaps between the rays.
        spacing = np.maximum(voxel_mm, field.spacing_mm)
        # With odd sizes, a slice lies in the plane of a thin fan.
        sizes = (extent / spacing // 2 * 2 + 3).astype(int)
        origin = field.centre_mm - axes @ (spacing * (sizes - 1) / 2)
        self.views, self._axis, self._device = tuple(views), 2 - axis, device
        self._grid = GridSpec(tuple(sizes[::-1].tolist()), spacing, origin, axes)
        centres = _list_centres(self._grid)
        radii = np.delete((centres - field.centre_mm) @ axes / extent * 2, axis, -1)
        self._support = np.square(radii).sum(axis=-1) <= 1
        self._start, seen = np.zeros((2, *self._grid.shape), np.float32)
        for view in views[:: ceil_div(len(views), _VIEWS_CHECKED * ceil_div(len(views), 128))]:
            seen += (np.abs(2 * view.project(centres) + 1 - view.shape) <= view.shape).all(axis=-1)
        self._is_known = np.moveaxis(seen >= 0.6 * seen.max(self._axis, keepdims=True), self._axis, 0)

    def fit(self, thicknesses: NDArray) -> float:
        """Make `volume` from thicknesses of water. Return the share by which its core exceeds its rim."""
        how: dict[str, Any] = {"method": "tv", "regularisation": 0.25, "iterations": _PASSES}
        how |= {"support": self._support, "initial": self._start, "region_of_interest": False}
        densities = reconstruct(thicknesses, self.views, self._grid, device=self._device, **how).values
        # Haze round the object, and the blur of its outline, are in the full beam and not shielded from the
        # detector, so they would scatter far more than their mass suggests. Enclosed lung is kept.
        typical = np.square(densities).sum() / (densities.sum() or 1)
        in_plane = ndimage.generate_binary_structure(3, 1)
        np.moveaxis(in_plane, self._axis, 0)[::2] = False
        enclosed = ndimage.binary_fill_holes(densities > _BLUR * typical, in_plane)
        is_apart = (densities > _HAZE * typical) & ~ndimage.binary_dilation(enclosed, in_plane, 2)
        self._start, densities = densities, densities * (enclosed | is_apart)
        # The mass that is cut away was the object's, so each slice gets it back.
        across = tuple({0, 1, 2} - {self._axis})
        densities *= self._start.sum(across, keepdims=True) / densities.sum(across, keepdims=True).clip(1e-9)
        self.volume = Volume(1000 * (self._continue_ends(densities) - 1), self._grid, "hu")
        plane = densities.take(densities.shape[self._axis] // 2, self._axis)
        depths = np.asarray(ndimage.distance_transform_edt(ndimage.binary_fill_holes(plane > 0)))
        core, rim = plane[depths > 0.6 * depths.max()], plane[(depths > 1) & (depths < 0.35 * depths.max())]
        return float(np.median(core) / np.median(rim) - 1) if rim.size and np.median(rim) > 0 else 0.0

    def _continue_ends(self, values: NDArray) -> NDArray:
        """Continue each line along the axis from the last voxels that enough views see."""
        lines, inwards = np.moveaxis(values.copy(), self._axis, 0), np.arange(_END_VOXELS)[:, None, None]
        for part, is_known in ((lines, self._is_known), (lines[::-1], self._is_known[::-1])):
            ends = np.take_along_axis(part, np.minimum(is_known.argmax(axis=0) + inwards, len(part) - 1), 0)
            np.copyto(part, np.median(ends, axis=0), where=is_known.cumsum(axis=0) == 0)
        return np.moveaxis(lines, 0, self._axis)


def require_real_detector(volume: Volume, views: Sequence[View]) -> None:
    """Refuse a detector inside the object. The primary beam allows one, but scatter depends on its place."""
    centres, masses = _list_centres(volume.grid), volume.values + 1000.0
    for view in views[:: ceil_div(len(views), _VIEWS_CHECKED)]:
        normal = facing(view)
        behind = masses[centres @ normal > view.centre_mm @ normal].sum() / (masses.sum() or 1)
        if behind > _MOST_BEHIND:
            raise ContractError(
                f"{behind:.0%} of the object lies behind the detector, which must then be a virtual one; "
                "scatter depends on the detector's distance, so give the geometry with the real one"
            )
