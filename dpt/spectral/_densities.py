"""CT numbers and labels to densities of materials."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import warp as wp
from numpy.typing import NDArray

from dpt._arguments import ceil_div, whole_number
from dpt._runtime.buffers import to_device
from dpt._runtime.devices import resolve_device
from dpt._runtime.launcher import Launcher
from dpt._runtime.voxels import as_stored, make_voxel_map
from dpt.contracts import ContractError
from dpt.kernels.densities import VoxelMap, simd_bin_kernel
from dpt.spectral._materials import Material, basis_materials
from dpt.volumes import Volume, working_units

LabelMaterials = Mapping[int, Material | str]

# The energy at which `Volume.attenuation` reads CT numbers, so that one line there gives `render`'s image.
_CT_KEV = 70.0
# Soft tissue is denser water up to here. Calling it bone would overstate its photoelectric effect.
_SOFT_TISSUE_HU = 100.0


class DensitySource(NamedTuple):
    """Stored voxels, and the function of them that gives each of some materials' density in g/cm^3."""

    values: NDArray
    mappings: tuple[VoxelMap, ...]


@cache
def _basis_mappings() -> tuple[VoxelMap, VoxelMap]:
    """Return the densities of water and of bone as functions of HU."""
    water, bone = basis_materials()
    bone_per_water = float(bone.mass_attenuation(_CT_KEV) / water.mass_attenuation(_CT_KEV))
    all_water, all_bone = 1 + _SOFT_TISSUE_HU / 1000, bone.density_g_cm3 * bone_per_water
    tent = {"tent_end": all_bone, "tent_fall": all_water / (all_bone - all_water)}
    return (
        make_voxel_map(1000, 1e-3, 0, **tent, of_tent=1, of_rest=0),
        make_voxel_map(1000, 1e-3, 0, **tent, of_tent=0, of_rest=1 / bone_per_water),
    )


def _select_number(number: int, density: float) -> VoxelMap:
    """Return the function that is `density` at `number`, and zero at every other whole number."""
    return make_voxel_map(1 - number, 1, 0, tent_end=2, tent_fall=1, of_tent=density, of_rest=0)


def _group_labels(labels: Volume | None, materials: LabelMaterials | None) -> dict[Material, list[int]]:
    """Return the labels that each of the caller's materials fills."""
    if labels is None and materials is None:
        return {}
    if labels is None or not isinstance(materials, Mapping):
        raise ContractError("labels and materials go together: a label map, and a dict of label to material")
    ids = defaultdict(list)
    for label, material in materials.items():
        number = whole_number("a label in materials", label, least=-(2**62), most=2**62)
        ids[material if isinstance(material, Material) else Material(material)].append(number)
    return ids


def _number_voxels(volume: Volume, labels: Volume, groups: list[list[int]]) -> NDArray:
    """Return each voxel's group of labels, counted from 1, or 0 if it is in none."""
    everywhere = Volume(np.broadcast_to(True, volume.grid.shape), volume.grid, "per_mm")
    numbers = np.zeros(volume.grid.shape, np.promote_types(np.int16, np.min_scalar_type(-len(groups) - 1)))
    for number, ids in enumerate(groups, 1):
        try:
            numbers[everywhere.select(labels, ids).values.astype(bool, copy=False)] = number
        except ContractError as error:
            raise ContractError(str(error).replace("keep is", "materials names the labels")) from None
    return numbers


class Decomposition:
    """A CT volume as materials, whose densities are functions of stored voxels and so need no memory.

    Attributes:
        materials: Water, bone, and then the labelled materials.
        sources: Their mappings, taken in order, give the materials' densities.
    """

    def __init__(self, volume: Volume, labels: Volume | None, materials: LabelMaterials | None) -> None:
        if working_units(volume) != "hu":
            raise ContractError(
                "the volume is in 1/mm at an energy that it does not state; HU are needed to tell its "
                "materials: 1000 * (values / water_per_mm - 1), with units 'hu'"
            )
        self._values = volume.values
        groups = _group_labels(labels, materials)
        self.materials = (*basis_materials(), *groups)
        self.sources = [DensitySource(volume.values, _basis_mappings())]
        if labels is not None and groups:
            numbers = _number_voxels(volume, labels, list(groups.values()))
            self.require_finite()
            unlabelled = np.where(numbers == 0, as_stored(volume.values), np.int16(-1000))
            selections = tuple(_select_number(n, one.density_g_cm3) for n, one in enumerate(groups, 1))
            self.sources = [DensitySource(unlabelled, _basis_mappings()), DensitySource(numbers, selections)]

    def bin(self, factors: Sequence[int]) -> NDArray[np.float32]:
        """Return the materials' mean densities in blocks of (x, y, z) voxels, (M, nz, ny, nx).

        Blocks that overhang the volume are filled up with zeros.
        """
        sizes, run = self._values.shape[::-1], Launcher(resolve_device("cpu"))
        nx, ny, nz = map(ceil_div, sizes, factors)
        densities = np.empty((len(self.materials), nz, ny, nx), np.float32)
        rows, blocks, status = iter(densities), (wp.vec3i(*sizes), wp.vec3i(*factors)), run.zeros(1, wp.int32)
        for source in self.sources:
            stored = to_device(as_stored(source.values), run.device)
            for mapping in source.mappings:
                out = to_device(next(rows), run.device)
                run.workers(simd_bin_kernel(stored.dtype), nz * ny, stored, *blocks, mapping, out, status)
        if status.numpy()[0]:
            self.require_finite()
        return densities

    def require_finite(self) -> None:
        """Name the first CT number that is not finite in FP32."""
        finite = np.isfinite(as_stored(self._values))
        if not finite.all():
            voxel = np.unravel_index(np.argmin(finite), finite.shape)
            where = ", ".join(map(str, voxel))
            message = f"volume.values[{where}] is {self._values[voxel]:g}; finite HU are needed"
            raise ContractError(message) from None


def basis_densities(
    volume: Volume, *, labels: Volume | None = None, materials: LabelMaterials | None = None
) -> tuple[tuple[Material, ...], NDArray[np.float32]]:
    """Split a CT volume into water, cortical bone and any labelled materials. Needs the extra `spectral`.

    The mapping is continuous and keeps each voxel's attenuation at 70 keV. Up to 100 HU a voxel is water
    of density `1 + HU / 1000`, or nothing below -1000 HU. From there the water falls and the bone rises
    linearly, to pure bone of 1.92 g/cm^3 at about 1,560 HU. Higher values are denser bone.

    Args:
        volume: In HU.
        labels: Whole numbers on any grid in the same object frame.
        materials: The `Material`, or its name, that fills each label's voxels in place of their HU.

    Returns:
        The M materials, beginning with water and bone, and their densities (M, nz, ny, nx) in g/cm^3.
    """
    parts = Decomposition(volume, labels, materials)
    return parts.materials, parts.bin((1, 1, 1))
