"""The object that scatters, as a coarse CT volume, from a reduced scan of its primary beam."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from dpt._arguments import Floats, ceil_div
from dpt._model.outside import extend_rows
from dpt._reconstruction.field_of_view import grid_for
from dpt._reconstruction.job import reconstruct
from dpt._rendering import render
from dpt._runtime.devices import DeviceLike
from dpt._scan import Scan
from dpt._simulation.job import simulate
from dpt._spectrum import Spectrum, detector_response
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.geometry._steps import facing
from dpt.spectral import Material
from dpt.volumes import GridSpec, Volume

_VOXELS_ACROSS, _MOST_VOXELS, _PASSES, _MOST_SUBSETS = 56, 1 << 19, 2, 64
# Photons come back from matter that the beam misses, up to about this share of the field's width away.
_MARGIN = 0.2
# The very last voxel that is seen takes up what the rays meet beyond it, so several are asked.
_END_VOXELS = 3
# In g/cm^3. What is denser is taken to hold bone.
_DENSEST_WATER = 1.1
_CT_KEV = 70.0
_VIEWS_CHECKED = 16
# Shares of the object's typical density: less is noise anywhere, and less is blur just outside its outline.
_HAZE, _BLUR = 0.05, 0.45
_MOST_BEHIND = 0.05


class Water:
    """Converts a beam's depths into the thicknesses of water that give them."""

    def __init__(self, spectrum: Spectrum, detector: str) -> None:
        present = spectrum.photons > 0
        energies, water = spectrum.energies_kev[present], Material("water")
        weights = spectrum.photons[present] * detector_response(energies, detector)
        per_mm = water.mass_attenuation(energies) / 10
        self._thicknesses = np.r_[0, np.geomspace(1e-4, 40, 256)] / per_mm.min()
        self._depths = -np.log(np.exp(-np.outer(self._thicknesses, per_mm)) @ weights / weights.sum())
        self.ct_per_mm = float(water.mass_attenuation(_CT_KEV)) / 10

    def measure(self, depths: NDArray) -> NDArray[np.float32]:
        return np.interp(depths, self._depths, self._thicknesses).astype(np.float32)


class Body:
    """Estimates the object again and again, from better depths of the same views.

    Args:
        overhang_mm: How far the beam reaches beyond these views' rows, on the detector.

    Attributes:
        domes: For each estimate so far, the share by which its middle is denser than its rim.
    """

    def __init__(
        self,
        views: tuple[View, ...],
        spectrum: Spectrum,
        detector: str,
        overhang_mm: float,
        device: DeviceLike,
    ) -> None:
        self._views, self._spectrum, self._detector = views, spectrum, detector
        self._overhang_mm, self._device = overhang_mm, device
        self._water = Water(spectrum, detector)
        self._last: Volume | None = None
        self._region: _Region | None = None
        self._start: NDArray | None = None
        self.domes: list[float] = []

    def estimate(self, depths: NDArray) -> Volume:
        """Return the volume in HU whose primary beam has these depths."""
        scan = Scan(self._water.measure(depths) - self._find_excess(), self._views)
        scan = extend_rows(scan, np.zeros(3))[0]
        if self._region is None or self._region.views != scan.views:
            self._region = _Region(scan.views, self._overhang_mm)
            self._start = None
        region = self._region
        solve = partial(
            reconstruct,
            scan.depths[:],
            scan.views,
            region.grid,
            method="sart",
            iterations=_PASSES,
            subsets=min(len(scan.views), _MOST_SUBSETS),
            region_of_interest=False,
            device=self._device,
        )
        densities = solve(support=region.support, initial=self._start).values
        if (solid := region.find_solid(densities)).any():
            self._start = solve(support=solid, initial=densities * solid).values
            densities = region.spread_overshoot(self._start)
        self.domes.append(region.measure_dome(densities))
        self._last = Volume(1000 * (region.continue_ends(densities) - 1), region.grid, "hu")
        return self._last

    def _find_excess(self) -> NDArray | float:
        """Return how much more water the last estimate's bone seems to be in this beam than in a CT's."""
        if self._last is None:
            return 0.0
        volume, beam = self._last, self._spectrum
        signal = simulate(volume, self._views, beam, detector=self._detector, device=self._device)
        seeming = self._water.measure(
            np.log(beam.open_beam(self._detector) / np.maximum(signal, 1e-30, dtype=float))
        )
        return seeming - render(volume, self._views, device=self._device) / self._water.ct_per_mm


def _list_centres(grid: GridSpec) -> Floats:
    indices = np.moveaxis(np.indices(grid.shape)[::-1], 0, -1)
    return indices @ grid.affine[:3, :3].T + grid.affine[:3, 3]


class _Region:
    """A coarse grid that is longer than the field of view, and the cylinder that the views determine."""

    def __init__(self, views: tuple[View, ...], overhang_mm: float) -> None:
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
        self.views, self._axis = views, 2 - axis
        self.grid = GridSpec(tuple(sizes[::-1].tolist()), spacing, origin, axes)
        centres = _list_centres(self.grid)
        radii = np.delete((centres - field.centre_mm) @ axes / extent * 2, axis, -1)
        self.support = np.square(radii).sum(axis=-1) <= 1
        self._in_plane = ndimage.generate_binary_structure(3, 1)
        np.moveaxis(self._in_plane, self._axis, 0)[::2] = False
        seen = np.zeros(self.grid.shape, np.int32)
        for view in views[:: ceil_div(len(views), _VIEWS_CHECKED * ceil_div(len(views), 128))]:
            rows, columns = np.moveaxis(view.project(centres) + 0.5, -1, 0)
            seen += (rows >= 0) & (rows <= view.shape[0]) & (columns >= 0) & (columns <= view.shape[1])
        is_known = np.moveaxis(seen >= 0.6 * seen.max(axis=self._axis, keepdims=True), self._axis, 0)
        first, last = is_known.argmax(axis=0), len(is_known) - 1 - is_known[::-1].argmax(axis=0)
        slices = np.arange(len(is_known))[:, None, None]
        self._before, self._after = slices < first, slices > last
        inwards = np.arange(_END_VOXELS)[:, None, None]
        self._ends = np.minimum(first + inwards, last), np.maximum(last - inwards, first)

    def find_solid(self, densities: NDArray) -> NDArray[np.bool_]:
        """Return the voxels of the object, without the haze round it and the blur of its outline.

        These are in the full beam, and nothing shields them from the detector, so they would add far more
        scatter than their mass suggests. What the outline encloses, such as lung, is kept.
        """
        typical = np.square(densities).sum() / (densities.sum() or 1)
        in_plane = self._in_plane
        enclosed = ndimage.binary_fill_holes(densities > _BLUR * typical, in_plane)
        return enclosed | (densities > _HAZE * typical) & ~ndimage.binary_dilation(enclosed, in_plane, 2)

    def spread_overshoot(self, densities: NDArray) -> NDArray:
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

    def measure_dome(self, densities: NDArray) -> float:
        """Return the share by which the middle slice's core is denser than its rim, by their medians."""
        plane = densities.take(densities.shape[self._axis] // 2, self._axis)
        depths = np.asarray(ndimage.distance_transform_edt(ndimage.binary_fill_holes(plane > 0)))
        core, rim = plane[depths > 0.6 * depths.max()], plane[(depths > 1) & (depths < 0.35 * depths.max())]
        return float(np.median(core) / np.median(rim) - 1) if rim.size and np.median(rim) > 0 else 0.0

    def continue_ends(self, values: NDArray) -> NDArray:
        """Continue each line along the axis from the last voxels that enough views see."""
        lines = np.moveaxis(values, self._axis, 0)
        low, high = (np.median(np.take_along_axis(lines, ends, 0), axis=0) for ends in self._ends)
        return np.moveaxis(np.where(self._before, low, np.where(self._after, high, lines)), 0, self._axis)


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
