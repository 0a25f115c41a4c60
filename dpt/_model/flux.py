"""Drifting flux: a beam that is dimmer than the flat field by some factor adds one depth to a whole view."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, signal
from scipy.interpolate import make_interp_spline

from dpt._arguments import Floats
from dpt._model.alignment import is_circular
from dpt._model.finding import DEEPEST, NEEDS_DEPTHS, Finding, absent, undetermined
from dpt._model.statistics import estimate_spread
from dpt._reconstruction.opposite_rays import find_opposites
from dpt._scan import Scan
from dpt._solvers.evidence import weigh_predictions

_BLOCKS = (32, 64)
# Air is sought among the brightest blocks of each view, and must fill about this share of them.
_AIR_SHARE = 0.02
_LEAST_CHANGE, _LEAST_OFFSET = 0.002, 0.005
# A level this far from the flat field is matter, unless nearly every view shows it.
_WRONG_FLAT = 0.15
_FLICKER_VIEWS, _FLICKER_WINDOW = 90, 11


def level_flux(scan: Scan, is_asserted: bool) -> tuple[Scan, Finding]:
    """Subtract from each view the depth that it shows where nothing is in the beam."""
    coarse = scan.shrink(len(scan.views), *_BLOCKS)
    if np.quantile(coarse.depths, 0.9) > DEEPEST:
        return scan, undetermined("drift", NEEDS_DEPTHS)
    in_air = _measure_air(np.asarray(coarse.depths), is_asserted)
    if (found := in_air or _compare_opposite_rays(coarse)) is None:
        return scan, undetermined("drift", "that takes air in view, or a full turn")
    levels, error = found
    method = "from the air beside the object" if in_air else "from opposite rays, as no air is in view"
    if not levels.any():
        return scan, absent("drift")
    size, offsets = float(-np.expm1(-np.ptp(levels))), levels.astype(np.float32)[:, None, None]
    text = f"the flux varies by {size:.1%} and averages {np.exp(-levels).mean():.1%} of the flat field's"
    finding = Finding("drift", True, size, f"{text}; levelled {method}", 2**0.5 * error)
    return scan.map_rows(lambda block, views, _: block - offsets[views]), finding


def _measure_air(blocks: NDArray, is_asserted: bool) -> tuple[Floats, float] | None:
    """Return each view's depth of air, or zeros if that is only noise, and its standard error."""
    count, _, columns = blocks.shape
    if columns < 8:
        return None
    lowest, highest = np.quantile(blocks, (_AIR_SHARE, 0.98), axis=(1, 2), keepdims=True)
    # Details of the object and flicker each add to some second differences, and least to the quietest.
    is_bright = blocks - lowest <= 0.05 * (highest - lowest)
    bends = (ndimage.correlate1d(blocks, (1, -2, 1), axis, mode="mirror")[is_bright] for axis in range(3))
    noise = min(filter(None, map(estimate_spread, bends)), default=0) / 6**0.5
    # Beside a deep object, a couch or a blanket must not pass for air.
    tolerance = 0.01 * min(float(np.median(highest - lowest)), 1) + 4 * noise
    # The thinnest part of a wide object is also brightest, but it slopes along the rows.
    slopes = np.abs(blocks[..., 2:] - blocks[..., :-2])
    is_level = np.pad(slopes, ((0, 0), (0, 0), (1, 1)), "edge") <= tolerance
    is_air = is_level & (np.abs(blocks - lowest) <= tolerance)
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
    # A median is a quarter less precise than a mean.
    error = float(1.25 * noise / np.sqrt(np.median(air.count(axis=(1, 2)))))
    offset, change = abs(measured.mean()), measured.std()
    if offset > _WRONG_FLAT and has_air.mean() < 0.95:
        return None
    if not is_asserted and change < max(_LEAST_CHANGE, 3 * error) and offset < max(_LEAST_OFFSET, 3 * error):
        return np.zeros(count), error
    levels = np.interp(np.arange(count), np.flatnonzero(has_air), measured)
    # A change of the flux shows in the rest of the image too. That of thin matter does not.
    steps = np.diff(levels)
    evidence = weigh_predictions(steps * np.diff(blocks.mean(axis=(1, 2))), steps**2)
    is_large = steps.std() > max(_LEAST_CHANGE, 6 * error)
    return None if is_large and evidence.gain < 0 and evidence.differs_from(1) else (levels, error)


def _compare_opposite_rays(coarse: Scan) -> tuple[Floats, float] | None:
    """Return each view's depth of air relative to the first's, from lines that are measured twice."""
    views, blocks = coarse.trajectory, np.asarray(coarse.depths, np.float64)
    count, _, columns = blocks.shape
    if not is_circular(views) or not views.arc.is_full or count < 16 or columns < 8:
        return None
    flicker = np.zeros(count)
    if count >= _FLICKER_VIEWS:
        # The object changes a view's mean smoothly.
        means = blocks.mean(axis=(1, 2))
        rough = means - signal.savgol_filter(means, _FLICKER_WINDOW, 3)
        flicker = rough if estimate_spread(rough) > _LEAST_OFFSET else flicker
    row = round(float(np.median(views.middle_row())))
    fans = np.median(views.fan_coordinates(views.points(row, np.arange(columns)[:, None])), axis=1)
    shared = np.flatnonzero(np.abs(fans) < min(-fans.min(), fans.max()))
    if not shared.size:
        return None
    before, after, share, _ = find_opposites(views, fans[shared], np.arange(count))
    # The depths, and those that a drift of the first and of the second power of time would add.
    powers = np.linspace(0, 1, count)[:, None] ** (1, 2)
    sinograms = np.dstack([blocks[:, row] - flicker[:, None], powers[:, None].repeat(columns, 1)])
    mirrored = make_interp_spline(np.sort(fans), sinograms[:, np.argsort(fans)], 1, axis=1)(-fans[shared])
    lanes, share = np.arange(len(shared)), share[..., None]
    opposite = (1 - share) * mirrored[before, lanes] + share * mirrored[after, lanes]
    differences, terms = np.split(np.mean(sinograms[:, shared] - opposite, axis=1), [1], axis=1)
    factors = np.linalg.lstsq(terms, differences)[0][:, 0]
    rest = differences[:, 0] - terms @ factors
    is_drifting = (terms @ factors).std() > max(_LEAST_OFFSET, 2 * rest.std())
    # Two opposite views share what the powers leave, since nothing says which of them was dimmer.
    return flicker + is_drifting * (powers @ factors + rest / 2), float(rest.std())
