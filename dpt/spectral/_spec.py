"""What a spectral workspace computes."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable
from dataclasses import KW_ONLY, InitVar, dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dpt._arguments import Floats, finite_array
from dpt._runtime.operators import settle_spec
from dpt._spectrum import check_energies, detector_response
from dpt.contracts import ContractError
from dpt.spectral._materials import Material


@dataclass(frozen=True)
class SpectralSpec:
    """The energies, materials and detector of the spectral operator, and how it is computed.

    Args:
        energies_kev: (E,).
        materials: M entries. Each is a `Material`, a name or formula that `Material` takes, or your own
            mass attenuation in cm^2/g at the E energies, which needs no extra. Densities play no part here,
            because the paths hold them.
        detector: "integrating" sums the photons' energies in keV; "counting" counts them.
        active_paths: Whether the paths are differentiated.
        active_photons: Whether the spectrum's weights are differentiated.
        precision: "float32" or "float64", the type of every buffer.
        numerics: "exact" computes in FP64. "fast" computes in the type of the buffers.
        signed: Whether checked calls accept negative paths and photons, as an unconstrained solver gives.

    Attributes:
        mass_attenuation: M rows of E values, in cm^2/g.
    """

    energies_kev: Any = field(repr=False)
    materials: InitVar[Iterable[Material | str | ArrayLike]]
    mass_attenuation: tuple[tuple[float, ...], ...] = field(init=False, repr=False)
    _: KW_ONLY
    detector: str = "integrating"
    active_paths: bool = True
    active_photons: bool = False
    precision: str = "float32"
    numerics: str = "exact"
    signed: bool = False

    def __post_init__(self, materials: Iterable[Material | str | ArrayLike]) -> None:
        energies = check_energies(self.energies_kev)
        detector_response(energies, self.detector)
        rows = []
        for index, material in enumerate(list_materials(materials)):
            values = material.mass_attenuation(energies) if isinstance(material, Material) else material
            row = finite_array(f"materials[{index}]", values, energies.shape)
            if row.min() < 0:
                raise ContractError(f"materials[{index}] holds {row.min():g}; attenuation cannot be negative")
            rows.append(tuple(row.tolist()))
        settle_spec(self, energies_kev=tuple(energies.tolist()), mass_attenuation=tuple(rows))


def list_materials(materials: Iterable[Any]) -> list[Any]:
    """Return a spec's entries, with a `Material` in place of each name or formula."""
    listed = list(materials) if isinstance(materials, Iterable) and not isinstance(materials, str) else []
    if not listed:
        raise ContractError(f"materials is {reprlib.repr(materials)}; a list of one or more is needed")
    return [Material(entry, 1.0) if isinstance(entry, str) else entry for entry in listed]


def attenuation_table(spec: SpectralSpec) -> Floats:
    """Return (E, M) optical depths per unit of path. A path of 1 mm g/cm^3 is 0.1 g/cm^2."""
    return np.array(spec.mass_attenuation).T / 10
