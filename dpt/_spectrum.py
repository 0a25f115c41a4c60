"""X-ray spectra as plain data, given directly or computed from a tube's settings."""

from __future__ import annotations

import difflib
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from dpt._arguments import Floats, finite_array, finite_number, one_of, positive_number
from dpt._limits import Limit
from dpt.contracts import ContractError

Filters = Mapping[str, float] | Iterable[tuple[str, float]]

_DETECTORS = ("integrating", "counting")
# The anodes that SpekPy models, each with its highest voltage.
_HIGHEST_KVP = {"W": 500, "Mo": 50, "Rh": 50, "Cr": 50, "Cu": 50, "Ag": 50, "Au": 50}
_LOWEST_KVP = 10
# Soft bins that together hold less than this share of the photons only ever lose weight behind matter.
_NEGLIGIBLE = 1e-12


@contextmanager
def spectral_extra(purpose: str) -> Iterator[None]:
    """Turn a failed import of SpekPy or xraydb into one line that names the extra.

    Both packages change the process's warning filters, so those are restored after the block.
    """
    try:
        with warnings.catch_warnings():
            yield
    except ModuleNotFoundError as error:
        raise ImportError(f"{purpose} need the extra 'spectral': install dpt-xray[spectral]") from error


def suggest_names(name: str, known: Iterable[str]) -> str:
    """Return a remark that suggests known names like `name`, or nothing."""
    folded = {other.casefold(): other for other in known}
    close = difflib.get_close_matches(name.casefold(), folded, n=2, cutoff=0.7)
    return f" (did you mean {' or '.join(repr(folded[other]) for other in close)}?)" if close else ""


def check_energies(energies_kev: ArrayLike) -> Floats:
    energies = np.atleast_1d(finite_array("energies_kev", energies_kev))
    if energies.ndim != 1 or not 1 <= energies.size <= Limit.ENERGIES.most:
        fault = f"has shape {energies.shape}" if energies.size else "is empty"
        raise ContractError(f"energies_kev {fault}; 1 to {Limit.ENERGIES.most:,} energies are needed")
    if energies.min() <= 0:
        raise ContractError(f"energies_kev holds {energies.min():g}; positive energies are needed")
    return energies


def detector_response(energies_kev: ArrayLike, detector: str) -> Floats:
    """Return what one photon of each energy adds to the signal: its keV, or one count."""
    energies = np.asarray(energies_kev, dtype=np.float64)
    return energies if one_of("detector", detector, _DETECTORS) == "integrating" else np.ones_like(energies)


@dataclass(frozen=True, init=False, eq=False)
class Spectrum:
    """The photons that reach one pixel of the detector when nothing is in the beam.

    Args:
        energies_kev: (E,), positive. Each stands for one line or one bin.
        photons: (E,), the expected number at each energy (not per keV). None is negative.
    """

    energies_kev: Floats
    photons: Floats

    def __init__(self, energies_kev: ArrayLike, photons: ArrayLike) -> None:
        energies = check_energies(energies_kev)
        numbers = np.atleast_1d(finite_array("photons", photons))
        if numbers.shape != energies.shape:
            raise ContractError(f"photons has shape {numbers.shape}; energies_kev needs {energies.shape}")
        if numbers.min() < 0:
            raise ContractError(
                f"photons holds {numbers.min():g} at {energies[numbers.argmin()]:g} keV; "
                "numbers that are not negative are needed"
            )
        if not numbers.any():
            raise ContractError("photons is zero at every energy; a spectrum that is not empty is needed")
        for name, array in (("energies_kev", energies), ("photons", numbers)):
            array.flags.writeable = False
            object.__setattr__(self, name, array)

    def __repr__(self) -> str:
        energies = self.energies_kev
        return (
            f"<Spectrum of {self.photons.sum():g} photons at {energies.size} energies, {energies.min():.4g} "
            f"to {energies.max():.4g} keV, mean {np.average(energies, weights=self.photons):.4g} keV>"
        )

    def open_beam(self, detector: str = "integrating") -> float:
        """Return a pixel's expected signal with nothing in the beam: keV, or photons for "counting"."""
        return float(self.photons @ detector_response(self.energies_kev, detector))

    @classmethod
    def from_tube(
        cls,
        kvp: float,
        *,
        filters: Filters = (("Al", 2.5),),
        photons: float = 1e5,
        anode: str = "W",
        anode_angle_deg: float = 12.0,
        bin_kev: float = 1.0,
    ) -> Spectrum:
        """Return a tube's spectrum on its central axis, as SpekPy models it. Needs the extra `spectral`.

        Args:
            kvp: The peak voltage in kV: 10 to 500 for tungsten, 10 to 50 for other anodes.
            filters: All that the beam passes through, as `{"Al": 2.5, "Cu": 0.1}` or as pairs. Each is an
                element's symbol or the name of one of SpekPy's materials, with a thickness in mm. The
                default is 2.5 mm of aluminium, and `()` gives the bare tube.
            photons: The photons per pixel after the filters, summed over energies.
            anode: "W", "Mo", "Rh", "Cr", "Cu", "Ag" or "Au".
            anode_angle_deg: The angle between the anode's face and the central axis.
            bin_kev: The width of the bins. Each stands at the mean energy of its photons, so the sums of
                photons and of energy do not depend on it. SpekPy's own 0.5 keV is the finest.
        """
        highest = _HIGHEST_KVP[one_of("anode", anode, _HIGHEST_KVP)]
        if not _LOWEST_KVP <= finite_number("kvp", kvp) <= highest:
            raise ContractError(f"kvp is {kvp:g}; {_LOWEST_KVP} to {highest} is needed for a {anode} anode")
        if not 0 < finite_number("anode_angle_deg", anode_angle_deg) <= 90:
            raise ContractError(f"anode_angle_deg is {anode_angle_deg:g}; above 0 and up to 90 is needed")
        total, width = positive_number("photons", photons), positive_number("bin_kev", bin_kev)
        with spectral_extra("tube spectra"):
            energies, fluence = _model_tube(float(kvp), _check_filters(filters), anode, anode_angle_deg)
        if not fluence.sum() > 0:
            raise ContractError(
                f"no photon of a {kvp:g} kVp beam passes the filters; thinner ones are needed"
            )
        shares = fluence / fluence.sum()
        kept = (np.cumsum(shares) > _NEGLIGIBLE) & (shares > 0)
        energies, shares = energies[kept], shares[kept]
        _, bins = np.unique(np.floor(energies / width), return_inverse=True)
        binned = np.bincount(bins, shares)
        return cls(np.bincount(bins, shares * energies) / binned, total * binned / binned.sum())


def _check_filters(filters: Filters) -> list[tuple[str, float]]:
    try:
        pairs = [(name, mm) for name, mm in (filters.items() if isinstance(filters, Mapping) else filters)]
    except (TypeError, ValueError):
        pairs = None
    if pairs is None or not all(isinstance(name, str) for name, _ in pairs):
        raise ContractError(f"filters is {filters!r}; materials with mm, such as {{'Al': 2.5}}, are needed")
    for name, mm in pairs:
        if finite_number(f"the thickness of filter {name!r}", mm) < 0:
            raise ContractError(f"filter {name!r} is {mm:g} mm thick; a thickness of 0 or more is needed")
    return pairs


def _model_tube(
    kvp: float, filters: list[tuple[str, float]], anode: str, angle_deg: float
) -> tuple[Floats, Floats]:
    """Return SpekPy's energies in keV, and the fluence in each bin."""
    import spekpy
    from spekpy.IO import get_matls

    known = {name.casefold(): name for names in get_matls() for name in names}
    for name, _ in filters:
        if name.casefold() not in known:
            raise ContractError(
                f"filter material {name!r} is unknown{suggest_names(name, known.values())}; an element's "
                "symbol such as 'Al' or 'Cu', or the name of one of SpekPy's materials, is needed"
            )
    tube = spekpy.Spek(kvp=kvp, th=float(angle_deg), targ=anode)
    for name, mm in filters:
        tube.filter(known[name.casefold()], float(mm))
    return tube.get_spectrum(diff=False)
