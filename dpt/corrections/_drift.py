"""Drifting flux: a beam that is dimmer than the flat field by some factor adds one depth to a whole view."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray
from scipy import interpolate, signal

from dpt._arguments import Floats
from dpt.corrections._stage import Stage, estimate_noise, estimate_spread

_BLOCKS = (32, 64)
# Air is sought among the brightest blocks of each view, and must fill about this share of them.
_AIR_SHARE = 0.02
# A brightest level that is further than this from the flat field is matter, or a wrong flat field.
_DEEPEST_AIR = 0.4
_LEAST_CHANGE, _LEAST_DIP = 0.002, 0.01
_FLICKER_VIEWS, _FLICKER_WINDOW = 90, 11


def level_flux(stage: Stage) -> Stage:
    """Subtract from each view the depth that it shows where nothing is in the beam."""
    coarse = stage.shrink(len(stage.views), *_BLOCKS)
    levels, method = _measure_air(np.asarray(coarse.images)), "from the air beside the object"
    if levels is None:
        levels, method = _compare_opposite_rays(coarse), "from opposite rays, as no air is in view"
    if levels is None:
        return stage.add_finding("drift", None, "not determined; that takes air in view, or a full turn")
    size = float(-np.expm1(-np.ptp(levels)))
    if not levels.any():
        return stage.add_finding("drift", size, "none found")
    offsets = levels.astype(np.float32)[:, None, None]
    text = f"the flux varies by {size:.1%} and averages {np.exp(-levels).mean():.1%} of the flat field's"
    stage = stage.map_rows(lambda block, views, _: block - offsets[views])
    return stage.add_finding("drift", size, f"{text}; levelled {method}", applied=True)


def _measure_air(blocks: NDArray) -> Floats | None:
    """Return the depth of air in each view, or zeros if that is only noise; None if most show no air."""
    count, _, columns = blocks.shape
    if columns < 8:
        return None
    lowest, highest = np.quantile(blocks, (_AIR_SHARE, 0.98), axis=(1, 2), keepdims=True)
    noise = estimate_noise(blocks, 0) if count > 2 else 0.0
    noise = min(noise, estimate_noise(blocks)) if noise else estimate_noise(blocks)
    tolerance = 0.01 * float(np.median(highest - lowest)) + 4 * noise
    # The thinnest part of a wide object is also brightest, but it slopes along the rows.
    slopes = np.abs(blocks[..., 2:] - blocks[..., :-2])
    is_level = np.pad(slopes, ((0, 0), (0, 0), (1, 1)), "edge") <= tolerance
    is_air = is_level & (np.abs(blocks - lowest) <= tolerance) & (np.abs(lowest) < _DEEPEST_AIR)
    # The bore of a pipe that is wider than the detector is bright and level too, but is not beside it.
    rim = columns // 8
    is_beside = is_air[..., :rim].any(axis=(1, 2)) | is_air[..., -rim:].any(axis=(1, 2))
    has_air = is_beside & (is_air.mean(axis=(1, 2)) >= _AIR_SHARE)
    if has_air.mean() < 0.5:
        return None
    air = np.ma.masked_array(blocks, ~is_air)[has_air]
    # The air is seldom quite even, and the object hides different parts of it in each view.
    unevenness = (air - np.ma.median(air, axis=(1, 2), keepdims=True)).mean(axis=0)
    measured = np.ma.getdata(np.ma.median(air - unevenness, axis=(1, 2))).astype(np.float64)
    error = noise / np.sqrt(np.median(air.count(axis=(1, 2))))
    is_air_level = ~_find_false_levels(measured, blocks[has_air], is_air[has_air])
    if not is_air_level.any():
        return None
    if np.sqrt(np.mean(measured[is_air_level] ** 2)) < max(_LEAST_CHANGE, 3 * error):
        return np.zeros(count)
    return np.interp(np.arange(count), np.flatnonzero(has_air)[is_air_level], measured[is_air_level])


def _find_false_levels(levels: Floats, blocks: NDArray, is_air: NDArray) -> NDArray[np.bool_]:
    """Mark the views in which thin matter passed for air, as a plate does when it covers the detector.

    A real dip in the flux darkens the pixels that pass for air. Matter was as dark in the view beside it.
    """
    is_border, darker_views = np.zeros(len(levels), bool), []
    for view in np.flatnonzero(np.abs(np.diff(levels)) > _LEAST_DIP):
        bright, dark = sorted((view, view + 1), key=levels.__getitem__)
        changes = np.abs(blocks[dark] - blocks[bright])[is_air[dark]]
        if np.median(changes) < (levels[dark] - levels[bright]) / 4:
            is_border[view + 1] = True
            darker_views.append(dark)
    runs = np.cumsum(is_border)
    return np.isin(runs, runs[darker_views])


def _compare_opposite_rays(coarse: Stage) -> Floats | None:
    """Return each view's depth of air relative to the first's, from lines that are measured twice."""
    orbit, blocks = coarse.orbit, np.asarray(coarse.images, np.float64)
    count, _, columns = blocks.shape
    if orbit is None or not coarse.is_full_turn or count < 16 or columns < 8:
        return None
    flicker = np.zeros(count)
    if count >= _FLICKER_VIEWS:
        # The object changes a view's mean smoothly.
        means = blocks.mean(axis=(1, 2))
        rough = means - signal.savgol_filter(means, _FLICKER_WINDOW, 3)
        flicker = rough if estimate_spread(rough) > _LEAST_CHANGE else flicker
    row = round(float(np.median(orbit.middle_row())))
    points = [orbit.detectors.points(row, column) for column in range(columns)]
    fans = np.array([np.median(orbit.fan_coordinates(point)) for point in points])
    shared = np.abs(fans) < min(-fans.min(), fans.max())
    if not shared.any():
        return None
    angles, order = np.unique(orbit.angles, return_index=True)
    angles, order = (
        np.r_[angles[-1] - 2 * np.pi, angles, angles[0] + 2 * np.pi],
        np.r_[order[-1], order, order[0]],
    )
    turns = np.pi + (0 if orbit.detectors.parallel else 2 * fans[shared])
    opposite = np.broadcast_arrays(
        (orbit.angles[:, None] + turns + np.pi) % (2 * np.pi) - np.pi, -fans[shared]
    )

    def subtract_opposite(sinogram: Floats) -> Floats:
        table = interpolate.RegularGridInterpolator((angles, fans), sinogram[order], bounds_error=False)
        return np.nanmean(sinogram[:, shared] - table(tuple(opposite)), axis=1)

    powers = np.linspace(0, 1, count)[:, None] ** (1, 2)
    terms = np.column_stack([subtract_opposite(np.outer(power, np.ones(columns))) for power in powers.T])
    differences = subtract_opposite(blocks[:, row] - flicker[:, None])
    factors = np.linalg.lstsq(terms, differences)[0]
    explained = terms @ factors
    is_drifting = explained.std() > max(_LEAST_CHANGE, 2 * (differences - explained).std())
    return flicker + (powers @ factors if is_drifting else 0)
