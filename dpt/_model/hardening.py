"""Undoing the hardening of a known or a fitted beam, as the images are read."""

import numpy as np
from numpy.typing import NDArray

from dpt._arguments import Floats, ceil_div
from dpt._model.beam import Beam, Linearisation
from dpt._model.metal import Metal
from dpt._model.regions import Regions
from dpt._model.statistics import estimate_spread
from dpt._model.trials import Trial, suits_fdk
from dpt._runtime.devices import DeviceLike
from dpt._scan import Scan, bin_pixels

_VIEWS, _MOST_COLUMNS = 256, 512
_MOST_VOXELS = 1 << 21
# Each round of finding the dense matter leaves about a third of the error in its attenuation.
_ROUNDS = 4
# The noise of a depth that a hundred photons measure.
_STARVED = 0.1


def _suppress_noise(image: NDArray, noise: float) -> NDArray:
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
    scan: Scan, beam: Beam, stretch: float, device: DeviceLike, filtered: Floats | float = 0.0
) -> tuple[Scan, float, str]:
    """Return the depths at the beam's reference energy, or for an unknown beam, with the object's mean kept.

    Also returns `Beam.measure_gain` of the deepest rays, and a clause on what else was done.

    Args:
        stretch: That of `estimate_extension`, for the trials.
        filtered: The filter's path for each column.
    """
    count, height, width = scan.depths.shape
    across = max(int(np.ceil(np.cbrt(height * width**2 / _MOST_VOXELS))), ceil_div(width, _MOST_COLUMNS))
    reduction = (ceil_div(count, _VIEWS), min(across, height), across)
    trial, rows = Trial(scan, reduction, device), scan.depths[:: ceil_div(count, 4), :: ceil_div(height, 64)]
    # The noise of a depth of 0. That of photons grows as exp(depth / 2).
    noise = estimate_spread(np.diff(rows, 2) * np.exp(-np.clip(rows[..., 1:-1], 0, 20) / 2)) / 6**0.5
    binned = bin_pixels(np.broadcast_to(filtered, (1, width)), 1, across)[0]
    paths: NDArray | float = 0.0
    scale, dense, metal, is_served = np.float32(1), None, None, suits_fdk(trial.views)
    # In a fitted beam, the fit has shown that metal can be linearised as long as photons pass it.
    may_be_lost = beam.energy_kev or noise * np.exp(min(trial.deepest, 80) / 2) > _STARVED
    for turn in range(_ROUNDS if is_served else 0):
        depths = trial.linearise(beam, paths, binned)
        values = metal.reconstruct(depths) if metal else trial.reconstruct(depths, stretch)
        regions = Regions(trial.trim(values))
        usual = beam.water_per_mm or regions.usual
        if not turn and may_be_lost and (found := Metal(trial, values, usual)).is_deep:
            metal = found
        elif (dense := trial.find_dense(values, usual, beam)) is not None:
            paths = trial.project(dense)
        elif not metal:
            break
    if is_served and not beam.water_per_mm and regions.is_object.any():
        plain = metal.without(trial.depths) if metal else trial.reconstruct(trial.depths, stretch)
        before, after = (trial.trim(volume)[regions.is_object].mean() for volume in (plain, values))
        scale = np.float32(before / after)
    curve = Linearisation(beam, 2 * trial.deepest + 1e-6, 1.5 * float(np.max(paths)), filtered)
    through_dense = None if dense is None else trial.enlarge(dense, scan)

    def correct(block: NDArray, views: slice, rows: slice) -> NDArray:
        crossed = np.zeros(len(block)) if through_dense is None else through_dense[views, rows]
        for image, path in zip(block, crossed, strict=True):
            # The curve is steepest where photons are fewest. So it takes no noise, and edges get all of it.
            quiet = _suppress_noise(image, noise)
            image[:] = scale * (curve(quiet, path) + curve.thinnest * (image - quiet))
        return block

    linear, gain = scan.map_rows(correct, halo=1), beam.measure_gain(trial.deepest + 1e-6)
    clause = "; took the rays through metal from the others, so its own value and inside are not measured"
    return (metal.replace_rays(linear, float(scale)), gain, clause) if metal else (linear, gain, "")
