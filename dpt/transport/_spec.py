"""What a transport workspace computes, and how far its beam is opened."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, InitVar, dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dpt._arguments import Floats, finite_tuple, instance_of, one_of, positive_number, whole_number
from dpt._runtime.operators import settle_spec
from dpt._spectrum import Spectrum, detector_response
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.geometry._views import as_views
from dpt.kernels.transport.constants import HIGHEST_KEV, LOWEST_KEV
from dpt.spectral import Material
from dpt.spectral._spec import list_materials

METHODS = ("forced", "analogue")
_MOST_BATCHES = 1024


@dataclass(frozen=True, init=False)
class Collimator:
    """A rectangular field with sharp edges, measured on the detector. It may reach beyond the detector.

    Args:
        width_mm: Along `u`, in which the column index grows; on a cylinder, along the arc.
        height_mm: Along `v`, in which the row index grows.
        centre_mm: The field's middle from the detector's, along `u` and `v`.
    """

    width_mm: float
    height_mm: float
    centre_mm: tuple[float, ...]

    def __init__(self, width_mm: float, height_mm: float, centre_mm: ArrayLike = (0.0, 0.0)) -> None:
        object.__setattr__(self, "width_mm", positive_number("width_mm", width_mm))
        object.__setattr__(self, "height_mm", positive_number("height_mm", height_mm))
        object.__setattr__(self, "centre_mm", finite_tuple("centre_mm", centre_mm, 2))

    def open_share(self, view: View) -> Floats:
        """Return the share of each pixel's area that the beam covers, (rows, columns) from 0 to 1."""
        (view,) = as_views("view", [view])
        axes = view.shape[::-1], view.spacing_mm, self.centre_mm, (self.width_mm, self.height_mm)
        shares = []
        for count, pitch, centre, size in zip(*axes, strict=True):
            edges = np.arange(count + 1) - count / 2
            shares.append(np.diff(np.clip(edges, (centre - size / 2) / pitch, (centre + size / 2) / pitch)))
        return np.outer(shares[1], shares[0])


@dataclass(frozen=True)
class TransportSpec:
    """The beam, materials and detector of the transport operator, and its estimator.

    Args:
        spectrum: The photons per pixel in the open beam, from 0.5 to 800 keV.
        materials: M entries, each a `dpt.spectral.Material` or a name or formula that it takes. Their own
            densities play no part, because the voxels hold them.
        detector: "integrating" sums the photons' energies in keV; "counting" counts them.
        method: "analogue" scores the photons that happen to reach the detector. "forced" sends weighted
            ones there from the collisions, which gives the same mean with less noise.
        by_kind: Whether each view has three images: of one Compton event, of one Rayleigh event, and of
            more events than one.
        batches: The standard error comes from the spread of this many groups of histories. Each takes
            8 bytes for every pixel of one view.
        active_densities: Whether the densities are differentiated, which takes 8 bytes for each.
    """

    spectrum: InitVar[Spectrum]
    energies_kev: tuple[float, ...] = field(init=False, repr=False)
    photons: tuple[float, ...] = field(init=False, repr=False)
    materials: Sequence[Any]
    _: KW_ONLY
    detector: str = "integrating"
    method: str = "forced"
    by_kind: bool = False
    batches: int = 32
    active_densities: bool = True

    def __post_init__(self, spectrum: Spectrum) -> None:
        instance_of("spectrum", spectrum, Spectrum, "dpt.Spectrum")
        present = spectrum.photons > 0
        energies = spectrum.energies_kev[present]
        detector_response(energies, self.detector)
        if (outside := energies[(energies < LOWEST_KEV) | (energies > HIGHEST_KEV)]).size:
            raise ContractError(
                f"an energy of {outside[0]:g} keV is outside the scatter tables; "
                f"{LOWEST_KEV:g} to {HIGHEST_KEV:g} keV is needed"
            )
        materials = list_materials(self.materials)
        settle_spec(
            self,
            energies_kev=tuple(energies.tolist()),
            photons=tuple(spectrum.photons[present].tolist()),
            materials=tuple(one if isinstance(one, Material) else Material(one, 1.0) for one in materials),
            method=one_of("method", self.method, METHODS),
            batches=whole_number("batches", self.batches, least=2, most=_MOST_BATCHES),
        )
