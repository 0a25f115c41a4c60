"""The bone of a CT in HU, found without labels. Organs move after a scan, and bone stays."""

from copy import copy
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from dpt._registration.anatomy import Anatomy, Halvings, Voxels, over_slabs
from dpt.volumes import Volume

# Soft tissue without contrast agent stays below this.
_BONE_HU = 150.0
# Blood and organs that hold contrast agent are as dense as bone, but evenly so over centimetres, while bone
# has a denser shell. Inside such a region the threshold rises to its level, plus a margin for noise.
_MARGIN_HU, _HIGHEST_HU = 60.0, 500.0
# What has surroundings thinner than this, such as a couch or a vessel in the lung, is not bone.
_SURROUNDINGS_HU = -550.0
# The thresholds' voxels. Three of them fit in the aorta.
_REGION_MM = 5.0
# A vessel is over the first value all through three voxels of half that size, and undiluted agent over the
# second on average. Little bone is, as it is either thin or holds marrow.
_POOL_HU, _BOLUS_HU, _MIN_POOL_VOXELS = 200.0, 800.0, 200
# If less than this share is left without those, the bone itself is solid.
_MIN_LEFT = 0.4
# With less of the attenuation than this there is only a calcification or a marker.
_MIN_SHARE = 1e-3


def _over_neighbours(values: Voxels, combine: np.ufunc, outside: float | None = None) -> Voxels:
    """Reduce each 3x3x3 neighbourhood, several times faster than SciPy. By default the border repeats."""
    values = np.pad(values, 1, "edge") if outside is None else np.pad(values, 1, constant_values=outside)
    values = combine(combine(values[:-2], values[1:-1]), values[2:])
    values = combine(combine(values[:, :-2], values[:, 1:-1]), values[:, 2:])
    return combine(combine(values[..., :-2], values[..., 1:-1]), values[..., 2:])


def _widen(values: Voxels) -> Voxels:
    """Undo an erosion, with one more voxel for the blurred border."""
    return _over_neighbours(_over_neighbours(values, np.maximum), np.maximum)


def _find_pools(hu: Voxels) -> Voxels:
    """Return the HU of contrast agent in and next to vessels: infinite if undiluted, and 0 elsewhere."""
    levels = _over_neighbours(hu, np.minimum)
    # Only a scan with contrast agent has a heart or an aorta of it, in which five voxels fit.
    if np.count_nonzero(_over_neighbours(levels, np.minimum) > _POOL_HU) < _MIN_POOL_VOXELS:
        return np.zeros_like(hu)
    levels[levels < _POOL_HU] = 0
    levels[_over_neighbours(hu, np.add) > 27 * _BOLUS_HU] = np.inf
    return _widen(levels)


class Bone(Anatomy):
    """What a CT attenuates beyond a threshold, on the grid and in the unit of the whole CT."""

    def __init__(self, whole: Anatomy) -> None:
        self._whole, self._device, self._backend = whole, whole._device, whole._backend
        self.grid, self.unit, self._values = whole.grid, whole.unit, whole._values
        self._levels, self._on_device = {}, {}
        region_mm = min(_REGION_MM, whole.width_mm / 32)
        # Binning further before the threshold would dilute a rib into soft tissue.
        self._sharp_mm = 0.6 * region_mm
        self.detail_mm = region_mm / 2
        self._regions = self._halvings(region_mm)
        hu = whole._level(self._regions) * np.float32(self.unit) - 1000
        even = _widen(_over_neighbours(hu, np.minimum, -1000))
        thresholds = _over_neighbours(np.clip(even + _MARGIN_HU, _BONE_HU, _HIGHEST_HU), np.add) / 27
        thresholds[_over_neighbours(hu, np.add) / 27 < _SURROUNDINGS_HU] = np.inf
        # A couch is dense but thin. So is a dry skeleton, which is told by having no body around it.
        outside = even < _SURROUNDINGS_HU
        if np.average(outside, weights=hu + 1000) < 0.5:
            thresholds[outside] = np.inf
        self._thresholds = (thresholds + 1000) / np.float32(self.unit)

    @cached_property
    def sharper(self) -> "Bone":
        """The same bone from smaller voxels, which takes longer to make.

        It keeps more of thin ribs, and leaves out vessels that are too narrow for the thresholds' voxels.
        """
        bone = copy(self)
        bone._sharp_mm, bone._levels, bone._on_device = self._sharp_mm / 1.5, {}, {}
        regions = self._halvings(self.detail_mm)
        whole, (x, y, z) = self._whole._level(regions), self._region_indices(regions)
        pools = (_find_pools(whole * np.float32(self.unit) - 1000) + (_MARGIN_HU + 1000)) / np.float32(
            self.unit
        )
        thresholds = np.maximum(self._thresholds[:, :, x][:, y][z], pools)
        if np.maximum(whole - thresholds, 0).sum() > _MIN_LEFT * self._level(regions).sum():
            bone._regions, bone._thresholds = regions, thresholds
        return bone

    def _region_indices(self, halvings: Halvings) -> list[NDArray]:
        """Return the thresholds' x, y and z for those of a level's voxels."""
        sizes = zip(self._grid(halvings).shape[::-1], self._thresholds.shape[::-1], strict=True)
        return [
            np.minimum((np.arange(size) << own) >> region, count - 1)
            for (size, count), own, region in zip(sizes, halvings, self._regions, strict=True)
        ]

    def as_volume(self, voxel_mm: float) -> Volume:
        """Return the bone with voxels near `voxel_mm`, in no unit."""
        halvings = self._halvings(voxel_mm)
        return Volume(self._level(halvings), self._grid(halvings), "per_mm")

    def _attenuation(self, values: np.ndarray) -> Voxels:
        return np.maximum(self._whole._attenuation(values) - np.float32((_BONE_HU + 1000) / self.unit), 0)

    def _is_cut(self, sheet: Voxels) -> bool:
        return bool(sheet.mean() > 0.05 * self._level(self._regions).mean())

    def _is_made_from_values(self, finer: Halvings) -> bool:
        return False

    def _level(self, halvings: Halvings) -> Voxels:
        if halvings not in self._levels and self._halved_widths(halvings).max() <= self._sharp_mm:
            whole = self._whole._level(halvings)
            x, y, z = self._region_indices(halvings)
            rows, level = self._thresholds[:, :, x], np.empty_like(whole)

            def fill(planes: slice) -> None:
                np.subtract(whole[planes], rows[z[planes]][:, y], out=level[planes])
                np.maximum(level[planes], 0, out=level[planes])

            over_slabs(whole.shape, fill)
            self._levels[halvings] = level
        return super()._level(halvings)


def find_bone(whole: Anatomy) -> Bone | None:
    """Return the bone, or None unless the volume is in HU and holds both bone and soft tissue."""
    if not whole.holds_tissue or whole.unit - 1000 <= _BONE_HU:
        return None
    bone = Bone(whole)
    if bone._level(bone._regions).sum() < _MIN_SHARE * whole._level(bone._regions).sum():
        return None
    bone._sample()
    return bone
