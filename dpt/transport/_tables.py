"""Cross-sections and scattering angles of materials, worked out from xraylib's tables."""

from __future__ import annotations

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from scipy.constants import Avogadro, physical_constants

from dpt._arguments import Floats
from dpt._reference.transport import Tables, energy_ratio, free_electron_shape, spread_quantile
from dpt._spectrum import spectral_extra
from dpt.kernels.transport import constants as c
from dpt.transport._spec import TransportSpec

Composition = tuple[tuple[str, float], ...]

_ELECTRON_CM = 100 * physical_constants["classical electron radius"][0]
_KEV_ANGSTROM = 12.398420
# xraylib's splines refuse smaller momentum transfers, in 1/angstrom.
_LEAST_MOMENTUM = 1e-3
# 1 - cos, closely spaced at small angles, where the Rayleigh peak of a hard photon lies.
_TURNS = np.union1d(np.geomspace(1e-9, 0.05, 768), np.linspace(0, 2, 512))


def _from_bits(first: int, steps: NDArray[np.floating], shift: int) -> Floats:
    return (first + steps * 2**shift).astype(np.int32).view(np.float32).astype(np.float64)


def _read_elements(
    composition: Composition, energies_kev: Floats, transfers: Floats
) -> tuple[Floats, Floats]:
    """Return photoelectric attenuation, and the factors (2, transfers) for each kind, at 1 g/cm^3 in 1/mm."""
    with spectral_extra("scatter tables"):
        import xraylib
        import xraylib_np
    numbers = np.array([xraylib.SymbolToAtomicNumber(symbol) for symbol, _ in composition])
    fractions = np.array([fraction for _, fraction in composition]) / 10
    momenta = np.maximum(np.sqrt(transfers / 2) / _KEV_ANGSTROM, _LEAST_MOMENTUM)
    per_atom = fractions * Avogadro * _ELECTRON_CM**2 / xraylib_np.AtomicWeight(numbers)
    factors = [xraylib_np.SF_Compt(numbers, momenta), xraylib_np.FF_Rayl(numbers, momenta) ** 2]
    photoelectric = fractions @ xraylib_np.CS_Photo(numbers, np.minimum(energies_kev, c.HIGHEST_KEV))
    # A spline may dip below zero where its function is nearly zero.
    return photoelectric, np.maximum(per_atom @ np.array(factors), 1e-30)


@lru_cache(maxsize=64)
def _tabulate(composition: Composition) -> tuple[Floats, ...]:
    """Return one material's part of the first four `Tables`."""
    # Each kind's cross-section is the integral of its angles' own, so both estimators have one mean.
    energies = _from_bits(c.ENERGY_BITS, np.arange(c.ENERGY_BINS) + 0.5, c.BIN_SHIFT)
    nodes = _from_bits(c.ENERGY_BITS, np.arange(c.ENERGY_NODES + 1.0), c.NODE_SHIFT)
    transfers = _from_bits(c.TRANSFER_BITS, np.arange(c.TRANSFER_BINS) + 0.5, c.TRANSFER_SHIFT)
    photoelectric, factors = _read_elements(composition, energies, transfers)

    def at_energies(values: Floats) -> Floats:
        return np.exp(np.interp(np.log(energies), np.log(nodes), np.log(values)))

    sections, peaks, quantiles = [], [], []
    steps = np.linspace(0, 1, c.QUANTILES + 1)
    for kind in (c.COMPTON, c.RAYLEIGH):
        per_angle = free_electron_shape(energy_ratio(nodes[:, None], _TURNS, kind), _TURNS)
        per_angle *= np.interp(nodes[:, None] ** 2 * _TURNS, transfers, factors[kind])
        pieces = np.pi * (per_angle[:, 1:] + per_angle[:, :-1]) * np.diff(_TURNS)
        below = np.cumsum(np.pad(pieces, ((0, 0), (1, 0))), axis=1)
        sections.append(at_energies(below[:, -1]))
        peaks.append(at_energies(per_angle.max(axis=1) / below[:, -1]))
        quantiles.append([np.interp(steps, row, _TURNS) for row in spread_quantile(below / below[:, -1:])])
    total = photoelectric + sum(sections)
    kinds = np.stack([*(np.array(sections) / total), *peaks], axis=1)
    return total, kinds, np.array(quantiles), factors


def _alias_lines(energies_kev: Floats, photons: Floats) -> Floats:
    """Return Walker's alias table of a spectrum, by Vose's method."""
    chances, others = photons * len(photons) / photons.sum(), energies_kev.copy()
    small, large = np.flatnonzero(chances < 1).tolist(), np.flatnonzero(chances >= 1).tolist()
    while small and large:
        lacking, giving = small.pop(), large[-1]
        others[lacking] = energies_kev[giving]
        chances[giving] -= 1 - chances[lacking]
        if chances[giving] < 1:
            small.append(large.pop())
    return np.stack([chances, energies_kev, others], axis=1)


@lru_cache(maxsize=8)
def make_tables(spec: TransportSpec) -> Tables:
    """Return the tables of a spec, which must not be changed."""
    attenuation, kinds, quantiles, factors = (
        np.array(part, np.float32)
        for part in zip(*(_tabulate(material.composition) for material in spec.materials), strict=True)
    )
    energies, photons = np.array(spec.energies_kev), np.array(spec.photons)
    # Hard photons carry most of the signal, so the mean is weighted by energy.
    typical_kev = np.float32(np.average(energies, weights=photons * energies))
    typical = attenuation[:, (typical_kev.view(np.int32) - c.ENERGY_BITS) >> c.BIN_SHIFT].copy()
    response = np.array([0, 1 / energies.max()] if spec.detector == "integrating" else [1.0, 0])
    lines = _alias_lines(energies, photons).astype(np.float32)
    return Tables(attenuation.T, kinds.swapaxes(0, 1), quantiles, factors, lines, typical, response)
