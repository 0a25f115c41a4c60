"""The prior on the volume that shows hardening and what lies outside the field: each material is uniform."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from dpt._arguments import Floats
from dpt._model.statistics import estimate_spread

BLUR_VOXELS = 0.8
_FEWEST_VOXELS, _FEWEST_MATTER = 12, 1000
# A region under this share of the usual material's attenuation is taken for air.
_AIR = 0.05
# A material changes by less than this share of its attenuation from one voxel to the next.
_STEEPEST = 0.025
# Voxels are averaged in so many cells across the slice, and cells are independent in so many tiles across.
_CELLS, _TILES = 18, 6
# At this many standard deviations a cell has half its weight, which keeps 95% of the efficiency (Cauchy).
_HALF_WEIGHT = 2.385
#: FDK of coarse pixels is right to about this share of the object's attenuation.
FDK_ERROR = 4e-4


class Regions:
    """The connected parts of each slice that hold no edge, cut into cells.

    Attributes:
        usual: The attenuation of the commonest material.
        is_object: The voxels of the object.
        is_air: For each cell.
        tiles: For each cell, the part of the slices that it lies in.
        coverage: The share of the matter that lies in cells.
    """

    def __init__(self, slices: NDArray, blur: float = BLUR_VOXELS, *, is_cut_off: bool = False) -> None:
        _, y, x = np.indices(slices.shape) / np.reshape(slices.shape, (3, 1, 1, 1))
        radii, self._blur = np.hypot(x - x.mean(), y - y.mean()), (0, blur, blur)
        inside, blurred = radii < 0.46, ndimage.gaussian_filter(slices, self._blur)
        slopes = np.hypot(*np.gradient(blurred, axis=(1, 2)))
        noise = float(np.quantile(slopes[inside], 0.15))
        least = max(blurred[inside].mean() / 2, 14 * noise, 0.02 * blurred[inside].max())
        # A fine texture passes for noise, and must not hide all of the matter.
        is_matter = inside & (blurred >= min(least, blurred[inside].max()))
        self.usual = max(float(np.median(blurred[is_matter])), 1e-30)
        self.is_object = is_matter | inside & (blurred > min(least, self.usual / 6))
        is_edge = slopes > np.maximum(_STEEPEST * np.maximum(blurred, self.usual), 3.6 * noise)
        within_slice = ndimage.generate_binary_structure(2, 1)[None]
        is_flat = inside & ~ndimage.binary_dilation(is_edge, within_slice)
        labels = ndimage.label(is_flat, np.pad(within_slice, ((1, 1), (0, 0), (0, 0))))[0]
        sizes = np.bincount(labels.ravel())
        levels = np.bincount(labels.ravel(), blurred.ravel()) / np.maximum(sizes, 1) / self.usual
        self._mask = is_flat & (sizes[labels] >= _FEWEST_VOXELS)
        is_open = ~ndimage.binary_fill_holes(self.is_object | (inside & is_edge), within_slice)
        # Holes are region 0, whose level is known. The air outside may have any level at each radius,
        # which is what rings and an error in the flux give it, unless the object is cut off.
        of_air = np.where(is_open & (not is_cut_off), 1 + (2 * _CELLS * radii).astype(int), 0)
        owners = np.where(levels[labels] < _AIR, of_air, 2 * _CELLS + labels)
        # The ringing of the outline is no part of the air.
        self._mask &= ~is_open | ~ndimage.binary_dilation(~is_open, within_slice, 3)
        owners = owners[self._mask]
        down, across = ((_CELLS * place[self._mask]).astype(int) for place in (y, x))
        places = (owners * _CELLS + down) * _CELLS + across
        keys, self._cells, self._sizes = np.unique(places, return_inverse=True, return_counts=True)
        owners, down, across = keys // _CELLS**2, keys // _CELLS % _CELLS, keys % _CELLS
        self._owners, self.is_air = np.unique(owners, return_inverse=True)[1], owners < 2 * _CELLS
        self._is_free = np.unique(owners) > 0
        self.tiles = down * _TILES // _CELLS * _TILES + across * _TILES // _CELLS
        self.coverage = float(self._sizes[~self.is_air].sum() / max(is_matter.sum(), _FEWEST_MATTER))
        # A dense material is judged by the share by which it varies.
        scales = np.maximum(levels[np.maximum(owners - 2 * _CELLS, 0)], 1)
        self._weights = self._sizes / np.where(self.is_air, 1, scales) ** 2

    def measure(self, slices: NDArray) -> Floats:
        """Return the cells' values over the object's mean, so that the scale of the slices does not count."""
        blurred = ndimage.gaussian_filter(slices, self._blur)
        return np.bincount(self._cells, blurred[self._mask]) / self._sizes / blurred[self.is_object].mean()

    def deviate(self, values: Floats, weights: Floats) -> Floats:
        """Return weighted residuals (..., cells): each region's level is an unknown that is eliminated."""
        totals = np.maximum(np.bincount(self._owners, weights), 1e-300)
        levels = (weights * values) @ (self._owners[:, None] == np.arange(len(totals))) / totals
        return np.sqrt(weights) * (values - (levels * self._is_free)[..., self._owners])

    def weigh(self, values: Floats, is_used: NDArray[np.bool_] | bool = True) -> Floats:
        """Return weights for which the residuals have unit variance, and outliers count less."""
        weights = given = self._weights * is_used
        for _ in range(3):
            residuals = self.deviate(values, weights) * np.sqrt(given / np.maximum(weights, 1e-300))
            has_say = np.abs(residuals) > 1e-12
            air, matter = (estimate_spread(residuals[has_say & part]) for part in (self.is_air, ~self.is_air))
            # Scatter lifts the air a little, so it is never trusted more than the matter.
            variance = np.where(self.is_air, max(air, matter), matter) ** 2 + FDK_ERROR**2 * self._sizes
            weights = given / (variance + (residuals / _HALF_WEIGHT) ** 2)
        return weights

    def add_by_tile(self, values: Floats) -> Floats:
        """Return (tiles, ...), the sums of values (..., cells)."""
        return np.moveaxis(values @ (self.tiles[:, None] == np.unique(self.tiles)), -1, 0)

    def measure_unevenness(self, values: Floats) -> float:
        """Return the mean share by which a cell of matter differs from its region."""
        weights = self._weights * ~self.is_air
        return float(np.sqrt(weights) @ np.abs(self.deviate(values, weights)) / max(weights.sum(), 1))
