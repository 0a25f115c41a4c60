"""CT numbers and labels to densities of materials."""

from collections import defaultdict
from collections.abc import Mapping
from functools import cache

import numpy as np
import warp as wp
from numpy.typing import NDArray

from dpt._arguments import ceil_div, whole_number
from dpt._runtime.buffers import to_device
from dpt._runtime.devices import resolve_device
from dpt._runtime.launcher import Launcher
from dpt.contracts import ContractError
from dpt.kernels.densities import VOXELS_PER_JOB, simd_density_kernel
from dpt.spectral._materials import Material, basis_materials
from dpt.volumes import Volume, working_units

LabelMaterials = Mapping[int, Material | str]

# The energy at which `Volume.attenuation` reads CT numbers, so that one line there gives `render`'s image.
_CT_KEV = 70.0
# Soft tissue is denser water up to here. Calling it bone would overstate its photoelectric effect.
_SOFT_TISSUE_HU = 100.0


@cache
def _basis_coefficients() -> tuple[tuple[float, ...], ...]:
    """Return the density kernel's numbers for water, and for bone."""
    water, bone = basis_materials()
    bone_per_water = float(bone.mass_attenuation(_CT_KEV) / water.mass_attenuation(_CT_KEV))
    all_water, all_bone = 1 + _SOFT_TISSUE_HU / 1000, bone.density_g_cm3 * bone_per_water
    fade = all_water / (all_bone - all_water)
    return (all_bone, fade, 1.0, 0.0), (all_bone, fade, 0.0, 1 / bone_per_water)


def _labelled_voxels(
    volume: Volume, labels: Volume | None, materials: LabelMaterials | None
) -> dict[Material, NDArray[np.intp]]:
    """Return the flat indices of the voxels that each of the caller's materials fills."""
    if labels is None and materials is None:
        return {}
    if labels is None or not isinstance(materials, Mapping):
        raise ContractError("labels and materials go together: a label map, and a dict of label to material")
    ids = defaultdict(list)
    for label, material in materials.items():
        number = whole_number("a label in materials", label, least=-(2**62), most=2**62)
        ids[material if isinstance(material, Material) else Material(material)].append(number)
    everywhere = Volume(np.broadcast_to(True, volume.grid.shape), volume.grid, "per_mm")
    voxels = {}
    for material, numbers in ids.items():
        try:
            voxels[material] = np.flatnonzero(everywhere.select(labels, numbers).values)
        except ContractError as error:
            raise ContractError(str(error).replace("keep is", "materials names the labels")) from None
    return voxels


class Decomposition:
    """A CT volume as materials, whose densities are made one at a time so that one buffer can serve all."""

    def __init__(self, volume: Volume, labels: Volume | None, materials: LabelMaterials | None) -> None:
        if working_units(volume) != "hu":
            raise ContractError(
                "the volume is in 1/mm at an energy that it does not state; HU are needed to tell its "
                "materials: 1000 * (values / water_per_mm - 1), with units 'hu'"
            )
        self._labelled = _labelled_voxels(volume, labels, materials)
        self.materials = (*basis_materials(), *self._labelled)
        self._run = Launcher(resolve_device("cpu"))
        self._values = volume.values
        stored = np.int16 if volume.values.dtype == np.int16 else np.float32
        with np.errstate(over="ignore"):
            self._hu = to_device(np.require(volume.values, stored, ("C", "A")), self._run.device)

    def write(self, index: int, out: NDArray[np.float32]) -> None:
        """Write the density of `materials[index]` in g/cm^3 to a flat, contiguous array."""
        basis = _basis_coefficients()
        if index >= len(basis):
            out.fill(0)
            out[self._labelled[self.materials[index]]] = self.materials[index].density_g_cm3
            return
        status = wp.zeros(1, dtype=wp.int32, device="cpu")
        arguments = (self._hu, *basis[index], to_device(out, self._run.device), status)
        self._run.workers(simd_density_kernel(self._hu.dtype), ceil_div(out.size, VOXELS_PER_JOB), *arguments)
        if status.numpy()[0]:
            voxel = np.unravel_index(np.argmin(np.isfinite(self._hu.numpy())), self._values.shape)
            where = ", ".join(map(str, voxel))
            raise ContractError(f"volume.values[{where}] is {self._values[voxel]:g}; finite HU are needed")
        for voxels in self._labelled.values():
            out[voxels] = 0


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
    densities = np.empty((len(parts.materials), volume.grid.voxels), np.float32)
    for index, density in enumerate(densities):
        parts.write(index, density)
    return parts.materials, densities.reshape(-1, *volume.grid.shape)
