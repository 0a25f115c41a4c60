"""Undoing the hardening of a known or a fitted beam, as the images are read."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from dpt._arguments import Floats, ceil_div
from dpt._model.beam import Beam, Linearisation
from dpt._model.outside import is_circular
from dpt._model.regions import Regions
from dpt._model.statistics import estimate_spread
from dpt._model.trials import Trial, suits_fdk
from dpt._runtime.devices import DeviceLike
from dpt._scan import Scan

_VIEWS, _MOST_COLUMNS = 256, 512
_MOST_VOXELS = 1 << 21
# Each round of finding the dense matter leaves about a third of the error in its attenuation.
_ROUNDS = 3


def _estimate_open_beam_noise(scan: Scan) -> np.float32:
    """Return the noise of a depth of 0. That of photons grows as exp(depth / 2)."""
    count, height, _ = scan.depths.shape
    rows = scan.depths[:: ceil_div(count, 4), :: ceil_div(height, 64)]
    return np.float32(
        estimate_spread(np.diff(rows, 2) * np.exp(-np.clip(rows[..., 1:-1], 0, 20) / 2)) / 6**0.5
    )


def _suppress_noise(image: NDArray, noise: np.float32) -> NDArray:
    """Lee's filter: average 3x3 pixels where they differ only by noise."""

    def average(values: NDArray) -> NDArray:
        padded = np.pad(values, 1, "edge")
        rows = padded[:-2] + padded[1:-1] + padded[2:]
        return (rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:]) / 9

    mean = average(image)
    variance = average(image * image) - mean * mean
    expected = 1.5 * noise * noise * np.exp(np.minimum(mean, 20)) + np.float32(1e-12)
    return image + (mean - image) * expected / np.maximum(variance, expected)


def linearise(
    scan: Scan, beam: Beam, stretch: Floats, device: DeviceLike, *, filtered: Floats | float = 0.0
) -> tuple[Scan, float]:
    """Return the depths at the beam's reference energy, or for an unknown beam, with the object's mean kept.

    Also returns `Beam.measure_gain` of the deepest rays.

    Args:
        stretch: That of `Extension.stretch`, for the trials.
        filtered: The filter's path for each column.
    """
    _, height, width = scan.depths.shape
    factor = int(np.ceil(np.cbrt(height * width**2 / _MOST_VOXELS)))
    factor = max(factor, ceil_div(width, _MOST_COLUMNS))
    down = min(factor, height)
    reduced = scan.shrink(_VIEWS, ceil_div(height, down), ceil_div(width, factor))
    deepest, densest, scale, dense_volume = (
        2 * float(reduced.depths[:].max()) + 1e-6,
        0.0,
        np.float32(1),
        None,
    )
    if is_circular(reduced.trajectory) and suits_fdk(reduced.trajectory):
        trial, dense = Trial(reduced, device, extends=True), 0.0
        places = (np.arange(reduced.depths.shape[2]) + 0.5) * factor - 0.5
        binned = np.interp(places, np.arange(width), np.broadcast_to(filtered, width))
        for _ in range(_ROUNDS):
            values = trial.reconstruct(trial.tabulate(beam, dense, binned), dense, stretch)
            regions = Regions(trial.trim(values))
            dense_volume = trial.find_dense(values, beam.water_per_mm or regions.usual, beam)
            if dense_volume is None:
                break
            dense = trial.project(dense_volume, reduced.trajectory)
        densest = 1.5 * float(np.max(dense))
        if beam.water_per_mm is None and regions.is_object.any():
            if densest:
                values = trial.reconstruct(trial.tabulate(beam, dense, binned), dense, stretch)
            before, after = (
                trial.trim(one)[regions.is_object].mean()
                for one in (trial.reconstruct(None, 0.0, stretch), values)
            )
            scale = np.float32(before / after)
    curve, noise = Linearisation(beam, deepest, densest, filtered), _estimate_open_beam_noise(scan)

    def correct(block: NDArray, views: slice, rows: slice) -> NDArray:
        for image, view in zip(block, range(len(scan.views))[views], strict=True):
            dense: NDArray | float = 0.0
            if dense_volume is not None:
                where = np.indices(image.shape, np.float32) + np.reshape((rows.start + 0.5, 0.5), (2, 1, 1))
                coarse = trial.project(dense_volume, scan.trajectory[view : view + 1].bin(down, factor))[0]
                dense = ndimage.map_coordinates(
                    coarse, where / [[[down]], [[factor]]] - 0.5, order=1, mode="nearest"
                )
            # The curve is steepest where photons are fewest. So it takes no noise, and edges get all of it.
            quiet = _suppress_noise(image, noise)
            image[:] = scale * (curve(quiet, dense) + curve.thinnest * (image - quiet))
        return block

    return scan.map_rows(correct, halo=1), beam.measure_gain(float(np.quantile(reduced.depths, 0.995)) + 1e-6)
