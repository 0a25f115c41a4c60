"""A beam of several energies, through a light and a dense material, and through a filter.

Its expected signal is that of `dpt.simulate`: the sum over the energies of each one's share times
exp(-attenuation x path). Paths are counted as the depths that they would have at a reference energy.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import ndimage
from scipy.special import expit

from dpt._arguments import Floats
from dpt._scan import Images
from dpt._spectrum import Spectrum, detector_response

_DEPTHS, _MIXTURES, _THICKNESSES = 256, 17, 9
# The cone's obliquity and the heel effect dim a bare tube's field by less than this depth.
_THINNEST_BOW_TIE, _BOW_TIE_DEGREE = 0.25, 12
_MOST_ENERGIES = 32
_NAMES = ("water", "Fe", "Al", "bone", "Ti")


def measure_bow_tie(open_beam: Images | None) -> Floats:
    """Return each column's share of the brightest one's flat field, or just a 1 if that shows no bow-tie."""
    if open_beam is None or open_beam.shape[-1] <= 2 * _BOW_TIE_DEGREE:
        return np.ones(1)
    logs = np.log(np.maximum(np.median(open_beam[0] if open_beam.ndim == 3 else open_beam, axis=0), 1e-30))
    profile = np.polynomial.Chebyshev.fit(np.arange(len(logs)), logs, _BOW_TIE_DEGREE).linspace(len(logs))[1]
    return np.exp(profile - profile.max()) if np.ptp(profile) > _THINNEST_BOW_TIE else np.ones(1)


@dataclass(frozen=True)
class Beam:
    """The energies as the detector weighs them.

    Attributes:
        shares: (E,), of the open beam's signal.
        attenuation: (3, E), of the light material, the dense one and the filter, over that at the reference.
        energy_kev: The reference, if the beam is known: the mean energy, weighted by the signal.
        water_per_mm: At that energy, or 0.
        dense_shares: Attenuations over the light material's, and the share of each that is taken to be the
            dense material's.
    """

    shares: Floats
    attenuation: Floats
    energy_kev: float | None = None
    water_per_mm: float = 0.0
    dense_shares: tuple[tuple[float, ...], tuple[float, ...]] = ((1.1, 1.8), (0.0, 1.0))

    @classmethod
    def of_spectrum(cls, spectrum: Spectrum, detector: str) -> Self:
        """Return a known beam. Between water and iron lie tissue, bone and the lighter metals."""
        from dpt.spectral import Material

        energies = spectrum.energies_kev
        signal = spectrum.photons * detector_response(energies, detector)
        mean = float(np.average(energies, weights=signal))
        bins = np.digitize(energies, np.geomspace(energies.min(), energies.max(), _MOST_ENERGIES))
        shares, moments = (np.bincount(bins, signal * energies**power) for power in (0, 1))
        nodes = np.append(moments[shares > 0] / shares[shares > 0], mean)
        table = np.array([Material(name).mass_attenuation(nodes) for name in _NAMES])
        shares, relative = shares[shares > 0] / shares.sum(), table[:, :-1] / table[:, -1:]
        levels = table[:, -1] * [Material(name).density_g_cm3 for name in _NAMES] / table[0, -1]
        # Each material is the mixture of water and iron whose attenuation falls most like its own.
        likeness = (relative - relative[0]) @ (shares * (relative[1] - relative[0]))
        dense_shares = (1.05, *levels[[3, 4, 1]]), (0.0, *likeness[[3, 4, 1]] / likeness[1])
        return cls(shares, relative[:3], mean, float(table[0, -1]) / 10, dense_shares)

    @classmethod
    def of_shape(cls, light: float, dense: float, softness: float) -> Self:
        """Return an unknown beam as three energies. The reference is the attenuation of a thin sample.

        Args:
            light: The logarithm of the ratio of the light material's attenuations at neighbouring energies.
            dense: The same for the dense material.
            softness: The log odds by which the binomial shares lean towards the lowest energy.
        """
        soft = expit(softness)
        shares = np.array([soft**2, 2 * soft * (1 - soft), (1 - soft) ** 2])
        table = np.exp(np.outer([light, dense, dense], [1, 0, -1]))
        return cls(shares, table / (table @ shares)[:, None])

    def predict(self, light: ArrayLike, dense: ArrayLike, filtered: ArrayLike = 0.0) -> Floats:
        """Return the depths that are measured, against a flat field that was taken through the filter."""
        paths = np.stack(np.broadcast_arrays(light, dense, filtered), axis=-1)
        whole, flat = (np.exp(-(paths * kept) @ self.attenuation) @ self.shares for kept in (1, (0, 0, 1)))
        return np.log(flat / np.maximum(whole, 1e-300))

    def find_filter(self, fluence: Floats) -> Floats:
        """Return the paths through the filter that pass such shares of the signal."""
        paths = np.linspace(10, 0, _DEPTHS)
        passed = np.log(np.exp(-np.outer(paths, self.attenuation[2])) @ self.shares)
        return np.interp(np.log(fluence), passed, paths).round(9)

    def measure_water(self, depths: NDArray) -> NDArray[np.float32]:
        """Return the thicknesses of water in mm that give such depths in a known beam."""
        paths = np.r_[0, np.geomspace(1e-4, 100, _DEPTHS)]
        return np.interp(depths, self.predict(paths, 0.0), paths / self.water_per_mm).astype(np.float32)

    def measure_gain(self, depth: float) -> float:
        """Return the share by which linearising raises a depth of the light material against a thin one."""
        paths = depth * np.geomspace(1e-3, 30, _DEPTHS)
        measured = self.predict(paths, 0.0)
        return float(np.interp(depth, measured, paths / measured) * measured[0] / paths[0] - 1)


class Linearisation:
    """The inverse of `Beam.predict`, as a table.

    Args:
        deepest: Beyond this measured depth, the factor on the depths stays as it is there.
        densest: The longest path through dense matter.
        filtered: (columns,), the filter's path, or 0.
    """

    def __init__(self, beam: Beam, deepest: float, densest: float, filtered: Floats | float) -> None:
        self._step, self._densest, thickest = deepest / (_DEPTHS - 1), densest, float(np.max(filtered))
        paths, steps = deepest * np.geomspace(1e-3, 30, _DEPTHS), self._step * np.arange(_DEPTHS)
        dense = np.minimum(densest * np.linspace(0, 1, _MIXTURES if densest else 1)[:, None] ** 2, paths)
        filters = np.linspace(0, thickest, _THICKNESSES if thickest else 1)[:, None, None]
        measured = beam.predict(paths - dense, dense, filters)
        factors = [np.interp(steps, line, paths / line) for line in measured.reshape(-1, len(paths))]
        self._factors = np.array(factors, np.float32).reshape(len(filters), len(dense), _DEPTHS)
        self._filters = (len(filters) - 1) * np.asarray(filtered, np.float32) / (thickest or 1)
        #: The factor on a thin sample of the light material.
        self.thinnest = self._factors[0, 0, 0]

    def __call__(self, depths: NDArray, dense: NDArray | float = 0.0) -> NDArray:
        """Return the depths at the reference energy, of rays with such paths through dense matter."""
        mixtures = (_MIXTURES - 1) * np.sqrt(np.maximum(dense, 0) / (self._densest or 1))
        places = zip((self._filters, mixtures, depths / self._step), self._factors.shape, strict=True)
        where = np.array(np.broadcast_arrays(*(place for place, size in places if size > 1)), np.float32)
        return depths * ndimage.map_coordinates(self._factors.squeeze(), where, order=1, mode="nearest")
