"""Scatter: it is simulated in a coarse reconstruction, and taken from the images.

The reconstruction needs the primary beam, so the two are estimated in turn until they add up to the scan.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.interpolate import make_interp_spline

from dpt._arguments import Floats, ceil_div
from dpt._model.finding import Finding
from dpt._model.key_views import locate_views, spread_views, weigh_keys
from dpt._model.scatter_body import Body, require_real_detector
from dpt._model.trials import ignore_repeated_notices
from dpt._runtime.devices import DeviceLike
from dpt._scan import Scan
from dpt._simulation.antiscatter import check_grid_transmission
from dpt._simulation.scatter import simulate_scatter
from dpt._spectrum import Spectrum
from dpt.contracts import ContractError, ResultNotice
from dpt.geometry import View
from dpt.transport import Collimator, TransportSpec
from dpt.volumes import Volume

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
class _Exposure:
    """What the images do not tell of how they were taken.

    Attributes:
        spectrum: Of one photon in all.
        scatter_share: What a grid passes of the scatter, over what it passes of the flat field.
        across: The direction of the collimator's width in the first view.
    """

    spectrum: Spectrum
    detector: str
    collimator: Collimator | None
    scatter_share: float
    across: tuple[float, ...]

    def turn_to(self, view: View) -> _Exposure:
        """Return the same for the first view of a scan, whose images may have been transposed."""
        field = self.collimator
        if field is None or abs(np.dot(view.u, self.across)) > abs(np.dot(view.v, self.across)):
            return self
        return replace(self, collimator=Collimator(field.height_mm, field.width_mm, field.centre_mm[::-1]))

    def __str__(self) -> str:
        kev = self.spectrum.photons @ self.spectrum.energies_kev
        grid = f"a grid that leaves {self.scatter_share:.1%}" if self.scatter_share < 1 else "no grid"
        field = self.collimator
        size = f" and a field of {field.width_mm:g} x {field.height_mm:g} mm" if field else ""
        return f"a mean energy of {kev:.1f} keV, {grid}{size}"


def _remove(depths: NDArray, scatter: NDArray) -> tuple[NDArray, NDArray]:
    """Return the depths of the primary beam, and its share of the signal."""
    share = np.maximum(1 - scatter * np.exp(np.minimum(depths, 80)), np.float32(_LEAST_PRIMARY))
    return depths - np.log(share), share


class _Cells:
    """The coarse cells that cover the detector, in which scatter is held as its logarithm."""

    def __init__(self, view: View) -> None:
        self.shape = tuple(min(size, _MOST_CELLS) for size in view.shape)
        self._steps = np.divide(view.shape, self.shape)
        self.centres = [
            (np.arange(n) + 0.5) * step - 0.5 for n, step in zip(self.shape, self._steps, strict=True)
        ]
        self._pitches = np.array(view.spacing_mm[::-1])
        self._reach = _MATCHING_WIDTH * (self._pitches * view.shape).max() / self._pitches

    def cover(self, view: View) -> View:
        return view._resample(self.centres[0][0], self.centres[1][0], self.shape, self._steps[::-1])

    def interpolate(self, axis: int, pixels: NDArray) -> NDArray[np.float32]:
        """Return the (pixels, cells) weights that give the values at some rows or columns."""
        centres = self.centres[axis]
        if len(centres) == 1:
            return np.ones((len(pixels), 1), np.float32)
        return make_interp_spline(centres, np.eye(len(centres)), 1)(pixels).astype(np.float32)

    def gather(self, axis: int, pixels: NDArray) -> Floats:
        """Return the (cells, pixels) weights of a broad blur."""
        return np.exp(-0.5 * ((self.centres[axis][:, None] - pixels) / self._reach[axis]) ** 2)


def _find_field(view: View, collimator: Collimator | None) -> tuple[slice, slice]:
    """Return the rows and columns that are wholly in the beam."""
    is_open = collimator.open_share(view) > 0.999 if collimator else np.ones(view.shape, bool)
    rows, columns = np.flatnonzero(is_open.any(axis=1)), np.flatnonzero(is_open.any(axis=0))
    if not rows.size:
        raise ContractError(
            "the collimator's field holds no whole pixel; it is in mm on the detector, from its middle"
        )
    return slice(int(rows[0]), int(rows[-1]) + 1), slice(int(columns[0]), int(columns[-1]) + 1)


def _read_field(scan: Scan, chosen: list[int], field: tuple[slice, slice]) -> tuple[Scan, list[Floats]]:
    """Return the field of some views with its pixels binned, and their rows and columns in the scan."""
    reduced = (
        Scan(scan.depths, scan.views)
        .select(np.array(chosen), *field)
        .shrink(len(chosen), *[_MOST_PIXELS] * 2)
    )
    factors = [ceil_div(part.stop - part.start, _MOST_PIXELS) for part in field]
    axes = zip(field, factors, reduced.depths.shape[1:], strict=True)
    return reduced, [part.start + (np.arange(size) + 0.5) * factor - 0.5 for part, factor, size in axes]


class _Estimate:
    """The scatter of some key views, as `logs` (keys, rows, columns) of its share of the flat field."""

    def __init__(self, scan: Scan, fluence: Floats, exposure: _Exposure, device: DeviceLike) -> None:
        self._exposure, self._device = exposure, device
        view, places, field = scan.views[0], locate_views(scan.trajectory), exposure.collimator
        read = spread_views(places, _READ_REACH, _MOST_READ)
        self._keys = spread_views(places[read], _KEY_REACH, _MOST_KEYS)
        self.weights = weigh_keys(places[read][self._keys], places).astype(np.float32)
        self.cells, self.field = _Cells(view), _find_field(view, field)
        self._key_views = [self.cells.cover(scan.views[read[key]]) for key in self._keys]
        reduced, self._pixels = _read_field(scan, read, self.field)
        self._fluence = np.interp(self._pixels[1], np.arange(len(fluence)), fluence)
        self._read_weights, self._measured = self.weights[read], np.asarray(reduced.depths)
        beyond = (
            field.height_mm / 2 + abs(field.centre_mm[1]) - view.shape[0] * view.spacing_mm[1] / 2
            if field
            else 0
        )
        self.body = Body(reduced.views, exposure.spectrum, exposure.detector, max(beyond, 0), device)
        self._depths, self.shares = self._measured, np.ones_like(self._measured)

    def improve(self, histories: int) -> tuple[Volume, float]:
        """Return the object that the scatter was simulated in, and by how much the depths then changed."""
        volume, exposure = self.body.estimate(self._depths), self._exposure
        require_real_detector(volume, self._key_views)
        found = simulate_scatter(
            volume,
            self._key_views,
            exposure.spectrum,
            detector=exposure.detector,
            collimator=exposure.collimator,
            histories=histories,
            device=self._device,
        )
        # A cell that noise has brought to nothing would otherwise pull down all the views near it.
        least = np.maximum(found.standard_error, 0.01 * found.signal.mean(axis=(1, 2), keepdims=True))
        share = exposure.scatter_share / exposure.spectrum.open_beam(exposure.detector)
        scatter = np.maximum(share * np.maximum(found.signal, least), _LEAST_SCATTER)
        self.logs = np.log(scatter, dtype=np.float32)
        noise = self._enlarge(share * found.standard_error / scatter)
        self.logs += self._pass_bow_tie()
        self.logs += self._match_scan()
        before = self._depths
        scatter = np.exp(self._enlarge(np.tensordot(self._read_weights, self.logs, 1)))
        self._depths, self.shares = _remove(self._measured, scatter)
        self.depth_error = float(np.sqrt(np.mean((noise * (1 / self.shares[self._keys] - 1)) ** 2)))
        return volume, float(np.quantile(np.abs((self._depths - before).mean(axis=0)), 0.95))

    def _enlarge(self, images: NDArray) -> NDArray:
        down, across = (self.cells.interpolate(axis, pixels) for axis, pixels in enumerate(self._pixels))
        return down @ images @ across.T

    def _pass_bow_tie(self) -> Floats:
        """Return the log of the factor by which a bow-tie changes the scatter's share of the flat field.

        Each ray sends scatter to the columns round it, in proportion to its photons that scatter and escape.
        """
        depths, centres = np.maximum(self._depths[self._keys], 0), self.cells.centres[1]
        sources = (depths * np.exp(-_ESCAPE * depths)).mean(axis=1)[:, None] + 1e-9
        reach = self.cells.gather(1, self._pixels[1]).T ** _SPREAD**-2
        passed = (sources * self._fluence) @ reach / (sources @ reach)
        return np.log(passed / np.interp(centres, self._pixels[1], self._fluence))

    def _match_scan(self) -> Floats:
        """Return the log of the smooth factor by which the scan exceeds the primary beam plus the scatter.

        An object that is still too thin scatters too much, even more than was measured. But its primary
        beam is too strong by nearly the same factor, which is 1 once the estimates agree.
        """
        scatter = np.exp(self._enlarge(self.logs), dtype=float)
        total = np.exp(-self._depths[self._keys].astype(float)) + scatter
        weights = (scatter / total) ** 2
        down, across = (self.cells.gather(axis, pixels) for axis, pixels in enumerate(self._pixels))
        excess = -self._measured[self._keys] - np.log(total)
        return down @ (weights * excess) @ across.T / np.maximum(down @ weights @ across.T, 1e-300)


def check_exposure(
    spectrum: Spectrum, detector: str, collimator: Collimator | None, grid_transmission: ArrayLike
) -> tuple[float, ...]:
    """Refuse bad options before any work is done, and return the grid's two shares."""
    TransportSpec(spectrum, ["water"], detector=detector)
    if not isinstance(collimator, Collimator | None):
        raise ContractError(
            f"collimator is a {type(collimator).__name__}; a dpt.transport.Collimator is needed"
        )
    return tuple(map(float, check_grid_transmission(grid_transmission)))


def prepare_scatter(
    first: View,
    spectrum: Spectrum,
    detector: str,
    collimator: Collimator | None,
    grid_transmission: ArrayLike,
    device: DeviceLike,
) -> Callable[[Scan, Floats], tuple[Scan, Finding]]:
    """Return the correction of a scan with this first view."""
    primary, scattered = check_exposure(spectrum, detector, collimator, grid_transmission)
    _find_field(first, collimator)
    beam = Spectrum(spectrum.energies_kev, spectrum.photons / spectrum.photons.sum())
    exposure = _Exposure(beam, detector, collimator, scattered / primary, first.u)
    return partial(_subtract_scatter, exposure=exposure, device=device)


def _subtract_scatter(
    scan: Scan, fluence: Floats, exposure: _Exposure, device: DeviceLike
) -> tuple[Scan, Finding]:
    """Leave the depths of the primary beam. Pixels outside a collimator's field stay as they are.

    `fluence` is the share of the beam that a bow-tie passes to each column, or one number for all.
    """
    if not exposure.scatter_share:
        return scan, Finding("scatter", False, 0.0, "none passes the grid")
    estimate = _Estimate(scan, fluence, exposure.turn_to(scan.views[0]), device)
    with ignore_repeated_notices():
        for _ in range(_MOST_ROUNDS):
            if estimate.improve(_TRIAL_HISTORIES)[1] < _SETTLED:
                break
        growth = max((estimate.depth_error / _DEPTH_ERROR) ** 2, 1)
        volume, change = estimate.improve(int(min(growth * _TRIAL_HISTORIES, _MOST_HISTORIES)))
    logs, weights, cells = estimate.logs, estimate.weights, estimate.cells
    down, across = (cells.interpolate(axis, np.arange(size)) for axis, size in enumerate(scan.views[0].shape))
    is_open = np.zeros(scan.views[0].shape, np.float32)
    is_open[estimate.field] = 1

    def subtract(block: NDArray, views: slice, rows: slice) -> NDArray:
        for image, of_keys in zip(block, weights[views], strict=True):
            # All rows are enlarged first, so that rounding does not depend on which are asked for.
            lines = np.tensordot(of_keys, logs, 1) @ across.T
            image[:] = _remove(image, is_open[rows] * np.exp((down @ lines)[rows]))[0]
        return block

    _warn_of_misfit(volume, change, estimate.shares, estimate.body.domes)
    ratio = float(1 / np.quantile(estimate.shares, 0.01) - 1)
    text = f"removed up to {ratio:.3g} times the primary beam, as simulated for {exposure}"
    return scan.map_rows(subtract), Finding("scatter", True, ratio, text)


def _warn_of_misfit(volume: Volume, change: float, shares: NDArray, domes: list[float]) -> None:
    masses = volume.values + 1000.0
    metal = masses[volume.values > _DENSEST_BONE_HU].sum() / (masses.sum() or 1)
    if metal > 0.25:
        warnings.warn(
            f"{metal:.0%} of the object attenuates more than any bone, but its scatter is that of dense "
            "bone, which is too much for metals heavier than aluminium",
            ResultNotice,
            stacklevel=5,
        )
    if domes[-1] > max(domes[0], 0) + _HIGHEST_DOME:
        warnings.warn(
            f"without the simulated scatter, the object's middle is {domes[-1]:.0%} denser than its rim; "
            "if that is wrong, too much was removed: was there a grid, a bow-tie or an earlier correction?",
            ResultNotice,
            stacklevel=5,
        )
    if change > _SETTLED or np.mean(shares <= _LEAST_PRIMARY) > 0.01:
        warnings.warn(
            "the simulated scatter leaves almost no primary beam in a part of the scan, so the correction is "
            "unreliable there; check the spectrum, the distances, and whether a grid was used",
            ResultNotice,
            stacklevel=5,
        )
