"""The detector's strong, isolated errors: bad pixels, bad columns and specks of dust.

A wire on the axis and a thin tube round it look much like bad columns, but they are their own mirror images.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy import linalg, ndimage, signal

from dpt._arguments import Floats, ceil_div
from dpt._model.alignment import is_circular
from dpt._model.statistics import estimate_spread, spread
from dpt._scan import Scan, Stack

BAND_ROWS = 32
_SAMPLED_VIEWS = 32
_BAD_SIGMAS = 6.0
# A peak that is narrower than four times this many columns is no part of a profile's trend.
_STIFFNESS = 1.2
# The diagonals of a second difference's normal matrix.
_BEND_PRODUCTS = (1, 4, 1), (-2, -2), (1,)
# A stripe whose mirror image has this share of its height may be the object.
_MIRRORED = 0.4
_CONTINUED = np.array([1, 0, -2, 0, 0, 0, 2, 0, -1])
_WIDEST_CLUSTER, _WIDEST_BLEMISH = 3, 8
_FAINTEST_PIXEL, _FAINTEST_STRIPE = 0.015, 0.001


def locate_axis(scan: Scan, mean: NDArray) -> NDArray[np.int_]:
    """Return twice the axis's column in each row, (2, rows): as the views state, and as the mean shows."""
    doubled = np.full((2, len(mean)), mean.shape[1] - 1)
    if is_circular(scan.trajectory):
        doubled[0] = round(2 * np.median(scan.trajectory.image_of(scan.trajectory.axis.centre)[1]))
    for first in range(0, len(mean), BAND_ROWS):
        profile = ndimage.median_filter(mean[first : first + BAND_ROWS].mean(axis=0), 7, mode="mirror")
        slopes = np.gradient(profile)
        doubled[1, first : first + BAND_ROWS] = np.argmin(signal.fftconvolve(slopes, slopes))
    return doubled


def fill(images: NDArray, bad: NDArray[np.bool_]) -> NDArray:
    """Interpolate each bad pixel between the nearest good ones in its row, if it has any.

    `bad` has the shape of the images' last axes. Contiguous images are changed in place.
    """
    flat, width = images.reshape(-1, bad.size), bad.shape[-1]
    places = np.flatnonzero(bad & ~bad.all(axis=-1, keepdims=True))
    # This number is the same within a run of bad pixels, and rises from one run to the next.
    runs = places - np.arange(len(places)) + places // width
    left, right = places[runs.searchsorted(runs)] - 1, places[runs.searchsorted(runs, "right") - 1] + 1
    left, right = np.where((left + 1) % width, left, right), np.where(right % width, right, left)
    shares = (places - left) / np.maximum(right - left, 1)
    flat[:, places] = flat[:, left] + shares * (flat[:, right] - flat[:, left])
    return flat.reshape(images.shape)


def _fit_trends(profiles: Floats) -> Floats:
    """Return the piecewise linear curves of least absolute deviation, which pass under narrow peaks."""
    values, least = profiles.ravel(), _FAINTEST_STRIPE / 5
    # The profiles are solved for end to end, with no penalty on a bend between two of them.
    is_inner = np.arange(len(values)) % profiles.shape[-1] < profiles.shape[-1] - 2
    weights, stiffness = np.ones(len(values)), 4.0 * is_inner
    for _ in range(12):
        diagonals = np.array([np.convolve(stiffness, taps)[: len(values)] for taps in _BEND_PRODUCTS])
        diagonals[0] += weights
        trends = linalg.solveh_banded(diagonals, weights * values, lower=True)
        weights = 1 / np.hypot(values - trends, least)
        stiffness = _STIFFNESS * is_inner / np.hypot(np.diff(trends, 2, append=(0, 0)), least)
    return trends.reshape(profiles.shape)


def split_rows(count: int) -> list[slice]:
    """Return the bands in which stripes are sought. The median of two rows would follow a bad pixel."""
    ends = spread(count + 1, (max(count // BAND_ROWS, 1) if count > 2 else count) + 1).tolist()
    return list(map(slice, ends[:-1], ends[1:]))


def find_stripes(halves: NDArray, lines: NDArray, doubled_axes: NDArray) -> NDArray:
    """Return the depth that a few columns add to most rows of a band, alike in both halves of the scan.

    `lines` is (views, bands, columns), the mean row of each band of `split_rows` in some views.
    """
    stripes = np.zeros(halves.shape[1:], np.float32)
    for index, band in enumerate(split_rows(len(stripes))):
        # An edge that passes in a few views adds to the mean's bends, but not to the usual view's.
        parts = np.array_split(np.diff(lines[:, index].astype(float), 2), 2)
        usual = [np.sort(part, axis=0)[len(part) // 4 : len(part) - len(part) // 4].mean(0) for part in parts]
        passing = np.pad(np.diff(halves[:, band].mean(axis=1, dtype=float), 2) - usual, ((0, 0), (1, 0)))
        steps = np.median(np.diff(halves[:, band]), axis=1) - np.cumsum(passing, axis=1)
        profiles = np.cumsum(np.pad(steps, ((0, 0), (1, 0))), axis=1)
        trends = _fit_trends(profiles)
        first, second = profiles - trends
        heights, changes = (first + second) / 2, np.abs(first - second) / 2
        # The trends on the two sides of a stripe meet when they are continued. Those of a wall do not.
        gaps = np.abs(ndimage.correlate1d(trends.mean(axis=0), _CONTINUED, mode="nearest"))
        least = np.maximum(3 * np.maximum(changes, gaps), max(4 * estimate_spread(changes), _FAINTEST_STRIPE))
        axes = doubled_axes[:, [(band.start + band.stop) // 2]]
        mirrored = np.where(heights > 0, *(_mirror(sign * heights[None], axes)[0] for sign in (1, -1)))
        stripes[band] = heights * (np.abs(heights) > np.maximum(least, mirrored / _MIRRORED))
    return stripes


def _find_spikes(image: NDArray) -> NDArray[np.bool_]:
    """Mark short runs along the rows that stand far off two flanks that agree. A tube's wall has none."""
    steps = np.diff(image, axis=1)
    steps -= ndimage.median_filter(steps, (1, 7), mode="mirror")
    level = np.pad(np.cumsum(np.pad(steps, ((0, 0), (1, 0))), axis=1), ((0, 0), (2, 2)), "reflect")
    spikes = np.zeros(image.shape, bool)
    for width in range(1, _WIDEST_CLUSTER + 1):
        far_left, left, *run, right, far_right = np.moveaxis(sliding_window_view(level, width + 4, 1), 2, 0)
        roughness = np.max(np.abs([left - right, left - far_left, right - far_right]), axis=0)
        heights = np.abs(run - (left + right) / 2)
        noise = estimate_spread(run[width // 2] - (far_left + far_right) / 2)
        least = max(_BAD_SIGMAS * noise, _FAINTEST_PIXEL)
        is_spike = heights.min(axis=0) > np.maximum(least, 2.5 * roughness)
        for offset in range(width):
            spikes[:, offset : offset + is_spike.shape[1]] |= is_spike
    return spikes


def find_bad_pixels(
    scan: Scan, mean: NDArray, variances: NDArray, doubled_axes: NDArray
) -> NDArray[np.bool_]:
    """Mark the pixels that are stuck, that flicker, or that stand far off their neighbours.

    `variances` are those in each half of the scan of each pixel, and of the second difference along its row.
    """
    spikes = _find_spikes(mean)
    if spikes.any():
        # An edge of the object makes a spike in the mean by lingering there, but only in a few views.
        blocks = Stack.of(scan.depths).select(np.s_[:: ceil_div(len(scan.views), _SAMPLED_VIEWS)]).blocks()
        heights = [(block - fill(block.astype(np.float32), spikes))[:, spikes] for _, block in blocks]
        low, high = np.quantile(np.concatenate(heights), (0.2, 0.8), axis=0)
        spikes[spikes] = np.abs(low + high) > np.maximum(high - low, 1.5 * _FAINTEST_PIXEL)
    # A stray bright value, or a detail that lingers, raises the variance in only one half.
    least, most = np.sort(variances, axis=0)
    usual, usual_bends = ndimage.median_filter(most, (1, 1, 2 * _WIDEST_CLUSTER + 1), mode="mirror")
    is_stuck = (most[0] < 0.01 * usual) & (usual > 1e-8)
    is_peak = least[1] >= ndimage.maximum_filter1d(least[1], 3)
    suspects = spikes | (least[0] > 25 * np.maximum(usual, 1e-6))
    suspects |= is_peak & (least[1] > 25 * np.maximum(usual_bends, 1e-5))
    has_neighbour = ndimage.convolve(suspects.astype(np.uint8), np.ones((3, 3)), mode="constant") > 1
    may_be_object = suspects & (has_neighbour | (len(mean) < 3))
    # An outline that grazes the detector's side needs no mirror image.
    is_at_side = np.arange(mean.shape[1]) % (mean.shape[1] - 1) == 0
    bad = is_stuck | (suspects & ~(may_be_object & (_mirror(suspects, doubled_axes) | is_at_side)))
    return bad & ~bad.all(axis=1, keepdims=True)


def find_blemishes(halves: NDArray, doubled_axes: NDArray) -> NDArray:
    """Return the depth of small, strong spots such as dust, which the tiles take for the object."""
    mean = halves.mean(axis=0)
    if len(mean) < 2 * _WIDEST_BLEMISH:
        return np.zeros_like(mean)
    spots = mean - ndimage.median_filter(mean, (1, 2 * _WIDEST_BLEMISH + 1), mode="mirror")
    least = max(_BAD_SIGMAS * estimate_spread(spots), _FAINTEST_PIXEL)
    is_spot = np.abs(spots) > least / 2
    is_mirrored = _mirror(ndimage.maximum_filter1d(is_spot, 5, axis=0), doubled_axes)
    labels, count = ndimage.label(is_spot, np.ones((3, 3)))
    is_blemish = np.zeros(count + 1, bool)
    for label, box in enumerate(ndimage.find_objects(labels), 1):
        own = labels[box] == label
        if max(own.shape) <= _WIDEST_BLEMISH and not is_mirrored[box][own].any():
            height = np.abs(spots[box][own]).max()
            change = np.ptp(halves[:, *box][:, own].mean(axis=1))
            is_blemish[label] = height > least and change < 0.3 * height
    return np.where(ndimage.binary_dilation(is_blemish[labels]), spots, 0)


def _mirror(values: NDArray, doubled_axes: NDArray) -> NDArray:
    """Return the largest value within two columns of each pixel's mirror images about the axes.

    Where an offset detector has no mirror image, the columns round the pixel stand in, as layers repeat.
    """
    near = np.pad(ndimage.maximum_filter1d(values, 5, axis=1), ((0, 0), (1, 1)))
    columns = np.arange(values.shape[1], dtype=np.int32)
    opposites = [np.clip(doubled[:, None] - columns + 1, 0, len(columns) + 1) for doubled in doubled_axes]
    around = ndimage.maximum_filter(values, footprint=np.abs(np.arange(-12, 13)[None]) > 2, mode="constant")
    lacking = np.where(opposites[0] % (len(columns) + 1) == 0, around, np.zeros_like(around))
    return np.max([lacking, *(np.take_along_axis(near, opposite, 1) for opposite in opposites)], axis=0)
