"""The bone of a CT in HU, found without labels. Organs move after a scan, and bone stays."""

from copy import copy
from functools import cached_property

import numpy as np
from scipy.ndimage import maximum_filter, minimum_filter, uniform_filter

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
# With less of the attenuation than this there is only a calcification or a marker.
_MIN_SHARE = 1e-3


class Bone(Anatomy):
    """What a CT attenuates beyond a threshold, on the grid and in the unit of the whole CT."""

    # No mask has moved its edges, and much of what it leaves unexplained belongs to the soft tissue.
    edge_voxels = 0.07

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
        even = maximum_filter(minimum_filter(hu, 3, mode="constant", cval=-1000), 5)
        thresholds = uniform_filter(np.clip(even + _MARGIN_HU, _BONE_HU, _HIGHEST_HU), 3)
        thresholds[uniform_filter(hu, 3) < _SURROUNDINGS_HU] = np.inf
        # A couch is dense but thin. So is a dry skeleton, which is told by having no body around it.
        outside = even < _SURROUNDINGS_HU
        if np.average(outside, weights=hu + 1000) < 0.5:
            thresholds[outside] = np.inf
        self._thresholds = (thresholds + 1000) / np.float32(self.unit)

    @cached_property
    def sharper(self) -> "Bone":
        """The same bone from smaller voxels. It keeps more of thin ribs, and takes longer to make."""
        bone = copy(self)
        bone._sharp_mm, bone._levels, bone._on_device = self._sharp_mm / 1.5, {}, {}
        return bone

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
            x, y, z = (
                np.minimum((np.arange(size) << own) >> region, count - 1)
                for size, own, region, count in zip(
                    whole.shape[::-1], halvings, self._regions, self._thresholds.shape[::-1], strict=True
                )
            )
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
