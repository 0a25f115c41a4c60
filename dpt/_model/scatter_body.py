"""The object that scatters, as a coarse CT volume, from a reduced scan of its primary beam."""

from collections.abc import Sequence
from functools import partial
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

_VOXELS_ACROSS, _MOST_VOXELS, _PASSES, _MOST_SUBSETS = 56, 1 << 19, 2, 64
# Photons come back from matter that the beam misses, up to about this share of the field's width away.
_MARGIN = 0.2
# The very last voxel that is seen takes up what the rays meet beyond it, so several are asked.
_END_VOXELS = 3
# In g/cm^3. What is denser is taken to hold bone.
_DENSEST_WATER = 1.1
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
        self._support, self._start = (
            np.square(radii).sum(axis=-1) <= 1,
            np.zeros(self._grid.shape, np.float32),
        )
        self._in_plane = ndimage.generate_binary_structure(3, 1)
        np.moveaxis(self._in_plane, self._axis, 0)[::2] = False
        places = (
            view.project(centres) + 0.5
            for view in views[:: ceil_div(len(views), _VIEWS_CHECKED * ceil_div(len(views), 128))]
        )
        seen = np.moveaxis(
            sum(((at >= 0) & (at <= views.shape)).all(axis=-1) for at in places), self._axis, 0
        )
        self._is_known = seen >= 0.6 * seen.max(axis=0)

    def fit(self, thicknesses: NDArray) -> float:
        """Make `volume` from thicknesses of water. Return the share by which its core exceeds its rim."""
        how: dict[str, Any] = {
            "iterations": _PASSES,
            "subsets": min(len(self.views), _MOST_SUBSETS),
            "region_of_interest": False,
        }
        solve = partial(
            reconstruct, thicknesses, self.views, self._grid, method="sart", device=self._device, **how
        )
        densities = solve(support=self._support, initial=self._start).values
        if (solid := self._find_solid(densities)).any():
            self._start = solve(support=solid, initial=densities * solid).values
            densities = self._spread_overshoot(self._start)
        self.volume = Volume(1000 * (self._continue_ends(densities) - 1), self._grid, "hu")
        plane = densities.take(densities.shape[self._axis] // 2, self._axis)
        depths = np.asarray(ndimage.distance_transform_edt(ndimage.binary_fill_holes(plane > 0)))
        core, rim = plane[depths > 0.6 * depths.max()], plane[(depths > 1) & (depths < 0.35 * depths.max())]
        return float(np.median(core) / np.median(rim) - 1) if rim.size and np.median(rim) > 0 else 0.0

    def _find_solid(self, densities: NDArray) -> NDArray[np.bool_]:
        """Return the voxels of the object, without the haze round it and the blur of its outline.

        These are in the full beam, and nothing shields them from the detector, so they would add far more
        scatter than their mass suggests. What the outline encloses, such as lung, is kept.
        """
        typical, in_plane = np.square(densities).sum() / (densities.sum() or 1), self._in_plane
        enclosed = ndimage.binary_fill_holes(densities > _BLUR * typical, in_plane)
        return enclosed | (densities > _HAZE * typical) & ~ndimage.binary_dilation(enclosed, in_plane, 2)

    def _spread_overshoot(self, densities: NDArray) -> NDArray:
        """Spread the mass by which the outline overshoots. As bone, it would absorb the scatter."""
        inside = densities > 0
        shares = (self._in_plane / self._in_plane.sum()).astype(np.float32)
        widths = 1.5 * (np.arange(3) != self._axis)
        mass, weight = (ndimage.gaussian_filter(np.float32(one), widths) for one in (densities, inside))
        limits = np.maximum(mass / np.maximum(weight, 1e-6), _DENSEST_WATER)
        limits[ndimage.binary_erosion(inside, self._in_plane, 2)] = np.inf
        for _ in range(8):
            excess = np.maximum(densities - limits, 0)
            densities = densities - excess + ndimage.correlate(excess, shares)
        return densities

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
