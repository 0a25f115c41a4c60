"""Undoing the hardening of a known or a fitted beam, as the images are read.

Behind metal, too few photons arrive for any model of the beam to mend the depths. Those rays are taken from
a volume that total variation fits to the others, and what it lacks is interpolated across the shadow.
"""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from dpt._arguments import Floats, ceil_div
from dpt._model.beam import Beam, Linearisation
from dpt._model.defects import fill
from dpt._model.regions import Regions
from dpt._model.statistics import estimate_spread
from dpt._model.trials import Trial, suits_fdk
from dpt._runtime.devices import DeviceLike
from dpt._scan import Scan, bin_pixels

_VIEWS, _MOST_COLUMNS, _MOST_VOXELS = 256, 512, 1 << 21
# Each round of finding the dense matter leaves about a third of the error in its attenuation.
_ROUNDS = 4
# The noise of a depth that a hundred photons measure.
_STARVED = 0.1
# Metal attenuates over this many times more than the usual material. Dense bone reaches under three.
_DENSEST_BONE = 4.0
# Less metal than this depth is left to the model of the beam.
_DEEPEST_METAL = 3.0
# More metal than this share of the object is the sample itself, whose inside must stay as it was measured.
_LARGEST_SHARE = 0.1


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


def _find_metal(trial: Trial, values: NDArray, usual: float) -> NDArray[np.bool_] | None:
    # Streaks can be as bright as bone, but are far from the metal's own level.
    blurred = ndimage.gaussian_filter(values, 1)
    core = np.minimum(values, 1.5 * blurred) > max(_DENSEST_BONE * usual, blurred.max() / 3)
    is_insert = 0 < core.sum() < _LARGEST_SHARE * np.count_nonzero(values > usual / 2)
    return core if is_insert and trial.project(values * core).max() > _DEEPEST_METAL else None


def linearise(
    scan: Scan, beam: Beam, stretch: float, filtered: Floats, device: DeviceLike
) -> tuple[Scan, float, bool]:
    """Return the depths at the beam's reference energy, or for an unknown beam, with the object's mean kept.

    Also returns `Beam.measure_gain` of the deepest rays, and whether rays through metal were replaced.
    `stretch` is that of `estimate_extension`, and `filtered` is the filter's path for each column.
    """
    count, height, width = scan.depths.shape
    across = max(int(np.ceil(np.cbrt(height * width**2 / _MOST_VOXELS))), ceil_div(width, _MOST_COLUMNS))
    trial = Trial(scan, (ceil_div(count, _VIEWS), min(across, height), across), device)
    rows = scan.depths[:: ceil_div(count, 4), :: ceil_div(height, 64)]
    # The noise of a depth of 0. That of photons grows as exp(depth / 2).
    noise = estimate_spread(np.diff(rows, 2) * np.exp(-np.clip(rows[..., 1:-1], 0, 20) / 2)) / 6**0.5
    binned = bin_pixels(np.broadcast_to(filtered, (1, width)), 1, across)[0]
    paths, plain, scale, dense, metal = np.zeros(()), trial.depths, 1.0, None, None
    values = mask = np.zeros((), np.float32)
    # In a fitted beam, the fit has shown that metal can be linearised as long as photons pass it.
    may_be_lost = beam.energy_kev or noise * np.exp(min(trial.deepest, 80) / 2) > _STARVED
    for turn in range(_ROUNDS * suits_fdk(trial.views)):
        depths = trial.linearise(beam, paths, binned)
        values = trial.solve(depths, mask, values) if mask.any() else trial.reconstruct(depths, stretch)
        regions = Regions(trial.trim(values))
        usual = beam.water_per_mm or regions.usual
        if not turn and may_be_lost and (metal := _find_metal(trial, values, usual)) is not None:
            mask = ndimage.binary_dilation(metal, iterations=2).astype(np.float32)
            is_behind = trial.project(mask) > 0
            values, plain = trial.reconstruct(fill(depths, is_behind), stretch), fill(plain.copy(), is_behind)
        elif (dense := trial.find_dense(values, usual, beam)) is not None:
            paths = trial.project(dense)
        elif metal is None:
            break
    if not beam.water_per_mm and suits_fdk(trial.views) and (is_object := regions.is_object).any():
        before = trial.trim(trial.reconstruct(plain, stretch))[is_object].mean()
        scale = float(before / trial.trim(values)[is_object].mean())
    curve = Linearisation(beam, 2 * trial.deepest + 1e-6, 1.5 * float(paths.max()), filtered)
    through_dense = None if dense is None else trial.enlarge(dense, scan)
    # Between implants, the noise of the deepest rays that remain would streak, so they keep less of it.
    noisiest = np.inf if metal is None else np.median(plain[plain > plain.max() / 10])

    def correct(block: NDArray, views: slice, rows: slice) -> NDArray:
        crossed = np.zeros(len(block)) if through_dense is None else through_dense[views, rows]
        for image, path in zip(block, crossed, strict=True):
            # The curve is steepest where photons are fewest. So it takes no noise, and edges get all of it.
            quiet = _suppress_noise(image, noise)
            gains = curve.thinnest * np.exp(np.minimum(noisiest - quiet, 0))
            image[:] = scale * (curve(quiet, path) + gains * (image - quiet))
        return block

    linear, gain = scan.map_rows(correct, halo=1), beam.measure_gain(trial.deepest + 1e-6)
    if metal is None:
        return linear, gain, False
    # The metal gets a soft edge and one level, as its own would streak.
    values += ndimage.gaussian_filter(metal.astype(np.float32), 1.0) * mask * (_DENSEST_BONE * usual - values)
    guesses, shadows = trial.enlarge(scale * values, scan), trial.enlarge(mask, scan)

    def replace_rays(block: NDArray, *index: slice) -> NDArray:
        guess, is_behind = guesses[index], shadows[index] > 0
        return np.where(is_behind, guess + fill(block - guess, is_behind), block)

    return linear.map_rows(replace_rays), gain, True
