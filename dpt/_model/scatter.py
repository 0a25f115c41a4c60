"""Scatter: it is simulated in a coarse reconstruction, and taken from the images.

The reconstruction needs the primary beam, so the two are estimated in turn until they add up to the scan.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.interpolate import make_interp_spline

from dpt._arguments import Floats, ceil_div
from dpt._model.beam import Beam
from dpt._model.finding import Finding
from dpt._model.key_views import locate_views, spread_views, weigh_keys
from dpt._model.outside import extend_rows
from dpt._model.scatter_body import Body, require_real_detector
from dpt._model.trials import ignore_repeated_notices
from dpt._rendering import render
from dpt._runtime.devices import DeviceLike
from dpt._scan import Scan
from dpt._simulation.antiscatter import check_grid_transmission
from dpt._simulation.job import simulate
from dpt._simulation.scatter import simulate_scatter
from dpt._spectrum import Spectrum
from dpt.contracts import ContractError, ResultNotice, warn
from dpt.geometry import View
from dpt.transport import Collimator, TransportSpec
from dpt.volumes import _WATER_PER_MM, Volume

# Every view is within so many radians of one that is reconstructed from, and of one that is simulated.
_READ_REACH, _KEY_REACH = np.radians(3), np.radians(8)
_MOST_READ, _MOST_KEYS = 1024, 192
_MOST_PIXELS, _MOST_CELLS = 96, 32
# For each key view. The rounds before the last only have to bring the reconstruction near.
_TRIAL_HISTORIES, _MOST_HISTORIES = 1 << 14, 1 << 18
# The last round aims at this RMS standard error in the depths. It is smooth, and differs between views.
_DEPTH_ERROR = 0.01
_MOST_ROUNDS, _SETTLED = 6, 0.1
# The scatter is scaled to the scan over this share of the detector's longer side.
_MATCHING_WIDTH = 0.12
# Scatter spreads this many times as far as that, and is attenuated by this share of its ray's depth.
_SPREAD, _ESCAPE = 2.0, 0.7
# No pixel loses more than all but this share of its signal, so noise cannot make the rest negative.
_LEAST_PRIMARY = 0.05
# Far less than one photon. It keeps the logarithm finite where no history scored.
_LEAST_SCATTER = 1e-12
_DENSEST_BONE_HU = 3000
# Organs are denser than the fat round them by less than this share.
_HIGHEST_DOME = 0.2


@dataclass(frozen=True)
class Exposure:
    """What the images do not tell of how they were taken: the arguments of `correct_scatter`."""

    spectrum: Spectrum
    detector: str
    collimator: Collimator | None
    grid_transmission: tuple[float, float]

    @classmethod
    def of(cls, spectrum: Spectrum, detector: str, collimator: Collimator | None, passed: ArrayLike) -> Self:
        TransportSpec(spectrum, ["water"], detector=detector)
        if not isinstance(collimator, Collimator | None):
            raise ContractError(f"collimator is {collimator!r}; a dpt.transport.Collimator is needed")
        return cls(spectrum, detector, collimator, check_grid_transmission(passed))

    @property
    def scatter_share(self) -> float:
        """What a grid passes of the scatter, over what it passes of the flat field."""
        return self.grid_transmission[1] / self.grid_transmission[0]

    def find_field(self, view: View) -> tuple[slice, slice]:
        """Return the rows and columns that are wholly in the beam."""
        is_open = self.collimator.open_share(view) > 0.999 if self.collimator else np.ones(view.shape, bool)
        rows, columns = np.flatnonzero(is_open.any(axis=1)), np.flatnonzero(is_open.any(axis=0))
        if not rows.size:
            raise ContractError("the collimator holds no whole pixel; it is in mm from the detector's middle")
        return slice(int(rows[0]), int(rows[-1]) + 1), slice(int(columns[0]), int(columns[-1]) + 1)

    def __str__(self) -> str:
        kev, field = np.average(self.spectrum.energies_kev, weights=self.spectrum.photons), self.collimator
        grid = f"a grid that leaves {self.scatter_share:.1%}" if self.scatter_share < 1 else "no grid"
        size = f" and a field of {field.width_mm:g} x {field.height_mm:g} mm" if field else ""
        return f"a mean energy of {kev:.1f} keV, {grid}{size}"


def _remove(depths: NDArray, scatter: NDArray) -> tuple[NDArray, NDArray]:
    """Return the depths of the primary beam, and its share of the signal."""
    share = np.maximum(1 - scatter * np.exp(np.minimum(depths, 80)), np.float32(_LEAST_PRIMARY))
    return depths - np.log(share), share


def _interpolate(centres: Floats, pixels: NDArray) -> NDArray[np.float32]:
    """Return the (pixels, cells) weights that give the values at some rows or columns."""
    if len(centres) == 1:
        return np.ones((len(pixels), 1), np.float32)
    return make_interp_spline(centres, np.eye(len(centres)), 1)(pixels).astype(np.float32)


class _Estimate:
    """The scatter of some key views, in coarse cells that cover the detector.

    Attributes:
        logs: (keys, rows, columns), of its share of the flat field.
        weights: (V, keys), which interpolate between the keys.
        centres: The cells' rows and columns.
        shares: Of the primary beam in the signal of a reduced scan.
        domes: For each round, the share by which the object's middle is denser than its rim.
    """

    def __init__(self, scan: Scan, fluence: Floats, exposure: Exposure, device: DeviceLike) -> None:
        self._exposure, self._device = exposure, device
        view, places, collimator = scan.views[0], locate_views(scan.trajectory), exposure.collimator
        read = spread_views(places, _READ_REACH, _MOST_READ)
        self._keys = spread_views(places[read], _KEY_REACH, _MOST_KEYS)
        self.weights = weigh_keys(places[read][self._keys], places).astype(np.float32)
        field, cells = exposure.find_field(view), np.minimum(view.shape, _MOST_CELLS)
        factors = [ceil_div(part.stop - part.start, _MOST_PIXELS) for part in field]
        reduced = Scan(scan.depths, scan.views).select(np.array(read), *field).bin(*factors)
        self._views, self._measured, self._read_weights = reduced.views, reduced.depths[:], self.weights[read]
        steps, pitches = view.shape / cells, np.array(view.spacing_mm[::-1])
        self.centres = [(np.arange(size) + 0.5) * step - 0.5 for size, step in zip(cells, steps, strict=True)]
        axes = zip(field, reduced.depths.shape[1:], factors, strict=True)
        self._pixels = [part.start + (np.arange(size) + 0.5) * factor - 0.5 for part, size, factor in axes]
        reaches = _MATCHING_WIDTH * (pitches * view.shape).max() / pitches
        distances = map(np.subtract.outer, self.centres, self._pixels)
        self._blurs = [np.exp(-0.5 * ratios**2) for ratios in map(np.divide, distances, reaches)]
        coarse = self.centres[0][0], self.centres[1][0], tuple(cells.tolist()), steps[::-1]
        self._key_views = [scan.views[read[key]]._resample(*coarse) for key in self._keys]
        self._fluence = np.interp(self._pixels[1], np.arange(len(fluence)), fluence)
        height = collimator.height_mm / 2 + abs(collimator.centre_mm[1]) if collimator else 0
        self._overhang_mm = max(height - view.shape[0] * pitches[0] / 2, 0)
        self._depths, self.shares = self._measured, np.ones_like(self._measured)
        self._body: Body | None = None
        self.domes: list[float] = []

    def _find_object(self) -> Volume:
        """Return the volume in HU whose primary beam has the present depths."""
        spectrum, detector = self._exposure.spectrum, self._exposure.detector
        measure_water = Beam.of_spectrum(spectrum, detector).measure_water
        thicknesses = measure_water(self._depths)
        if self._body:
            # Bone seems to be more water in this beam than in a CT's.
            volume = self._body.volume
            signal = simulate(volume, self._views, spectrum, detector=detector, device=self._device)
            thicknesses -= measure_water(-np.log(np.maximum(signal / spectrum.open_beam(detector), 1e-30)))
            thicknesses += render(volume, self._views, device=self._device) / _WATER_PER_MM
        scan = extend_rows(Scan(thicknesses, self._views), 0)[0]
        if not self._body or self._body.views != scan.views:
            self._body = Body(scan.trajectory, self._overhang_mm, self._device)
        self.domes.append(self._body.fit(scan.depths[:]))
        require_real_detector(self._body.volume, self._key_views)
        return self._body.volume

    def improve(self, histories: int) -> tuple[Volume, float]:
        """Return the object that the scatter was simulated in, and by how much the depths then changed."""
        volume, exposure, before = self._find_object(), self._exposure, self._depths
        run = partial(simulate_scatter, detector=exposure.detector, collimator=exposure.collimator)
        found = run(volume, self._key_views, exposure.spectrum, histories=histories, device=self._device)
        # A cell that noise has brought to nothing would otherwise pull down all the views near it.
        least = np.maximum(found.standard_error, 0.01 * found.signal.mean(axis=(1, 2), keepdims=True))
        share = exposure.scatter_share / exposure.spectrum.open_beam(exposure.detector)
        scatter = np.maximum(share * np.maximum(found.signal, least), _LEAST_SCATTER)
        self.logs, noise = np.log(scatter, dtype="f4"), self._enlarge(share * found.standard_error / scatter)
        self.logs += self._pass_bow_tie()
        self.logs += self._match_scan()
        scatter = np.exp(self._enlarge(np.tensordot(self._read_weights, self.logs, 1)))
        self._depths, self.shares = _remove(self._measured, scatter)
        self.depth_error = float(np.sqrt(np.mean((noise * (1 / self.shares[self._keys] - 1)) ** 2)))
        return volume, float(np.quantile(np.abs((self._depths - before).mean(axis=0)), 0.95))

    def _enlarge(self, images: NDArray) -> NDArray:
        down, across = map(_interpolate, self.centres, self._pixels)
        return down @ images @ across.T

    def _pass_bow_tie(self) -> Floats:
        """Return the log of the factor by which a bow-tie changes the scatter's share of the flat field.

        Each ray sends scatter to the columns round it, in proportion to its photons that scatter and escape.
        """
        depths, reach = np.maximum(self._depths[self._keys], 0), self._blurs[1].T ** _SPREAD**-2
        sources = (depths * np.exp(-_ESCAPE * depths)).mean(axis=1)[:, None] + 1e-9
        passed = (sources * self._fluence) @ reach / (sources @ reach)
        return np.log(passed / np.interp(self.centres[1], self._pixels[1], self._fluence))

    def _match_scan(self) -> Floats:
        """Return the log of the smooth factor by which the scan exceeds the primary beam plus the scatter.

        An object that is still too thin scatters too much, even more than was measured. But its primary
        beam is too strong by nearly the same factor, which is 1 once the estimates agree.
        """
        scatter = np.exp(self._enlarge(self.logs), dtype=float)
        total = np.exp(-self._depths[self._keys].astype(float)) + scatter
        weights, (down, across) = (scatter / total) ** 2, self._blurs
        excess = -self._measured[self._keys] - np.log(total)
        return down @ (weights * excess) @ across.T / np.maximum(down @ weights @ across.T, 1e-300)


def subtract_scatter(
    scan: Scan, fluence: Floats, exposure: Exposure, device: DeviceLike
) -> tuple[Scan, Finding]:
    """Leave the depths of the primary beam. Pixels outside a collimator's field stay as they are.

    `fluence` is the share of the beam that a bow-tie passes to each column, or one number for all.
    """
    if not exposure.scatter_share:
        return scan, Finding("scatter", False, 0.0, "none passes the grid")
    estimate = _Estimate(scan, fluence, exposure, device)
    with ignore_repeated_notices():
        for _ in range(_MOST_ROUNDS):
            if estimate.improve(_TRIAL_HISTORIES)[1] < _SETTLED:
                break
        growth = max((estimate.depth_error / _DEPTH_ERROR) ** 2, 1)
        volume, change = estimate.improve(int(min(growth * _TRIAL_HISTORIES, _MOST_HISTORIES)))
    logs, weights, is_open = estimate.logs, estimate.weights, np.zeros(scan.views[0].shape, np.float32)
    down, across = map(_interpolate, estimate.centres, map(np.arange, is_open.shape))
    is_open[exposure.find_field(scan.views[0])] = 1

    def subtract(block: NDArray, views: slice, rows: slice) -> NDArray:
        for image, of_keys in zip(block, weights[views], strict=True):
            # All rows are enlarged first, so that rounding does not depend on which are asked for.
            lines = np.tensordot(of_keys, logs, 1) @ across.T
            image[:] = _remove(image, is_open[rows] * np.exp((down @ lines)[rows]))[0]
        return block

    for doubt in _list_doubts(volume, change, estimate.shares, estimate.domes):
        warn(ResultNotice(doubt))
    ratio = float(1 / np.quantile(estimate.shares, 0.01) - 1)
    text = f"removed up to {ratio:.3g} times the primary beam, as simulated for {exposure}"
    return scan.map_rows(subtract), Finding("scatter", True, ratio, text)


def _list_doubts(volume: Volume, change: float, shares: NDArray, domes: list[float]) -> Iterator[str]:
    masses = volume.values + 1000.0
    if (metal := masses[volume.values > _DENSEST_BONE_HU].sum() / (masses.sum() or 1)) > 0.25:
        yield (
            f"{metal:.0%} of the object attenuates more than any bone, but its scatter is that of dense "
            "bone, which is too much for metals heavier than aluminium"
        )
    if domes[-1] > max(domes[0], 0) + _HIGHEST_DOME:
        yield (
            f"without the simulated scatter, the object's middle is {domes[-1]:.0%} denser than its rim; "
            "if that is wrong, too much was removed: was there a grid, a bow-tie or an earlier correction?"
        )
    if change > _SETTLED or np.mean(shares <= _LEAST_PRIMARY) > 0.01:
        yield (
            "the simulated scatter leaves almost no primary beam in a part of the scan, so the correction is "
            "unreliable there; check the spectrum, the distances, and whether a grid was used"
        )
