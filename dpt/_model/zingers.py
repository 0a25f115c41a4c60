"""Zingers: photons or particles that hit the sensor itself, and brighten a few pixels of one image."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from dpt._model.finding import DEEPEST, Finding, absent, undetermined
from dpt._model.statistics import estimate_spread, spread
from dpt._scan import Scan, Stack, split_views
from dpt._solvers.evidence import SIGMAS

_SAMPLED_PIXELS, _FEWEST_SAMPLED_VIEWS = 1 << 22, 8
# Noise passes this many standard deviations in one pixel of a billion.
_OUTLIER_SIGMAS = 6.0
# Less than this share of the object's depth may be a detail of it, and leaves no visible streak.
_FAINTEST = 0.02
# Zingers fall anywhere, so at least this share of them outshine the air.
_LEAST_CERTAIN = 0.05
_BESIDE = np.array([-4, -3, -2, -1, 1, 2, 3, 4])


def _read_with_neighbours(depths: Stack, views: NDArray, rows: slice) -> tuple[NDArray, NDArray]:
    """Return images, and (3, views): which of them are each view's own, the one before and the one after."""
    before, after = np.abs(views - 1), len(depths) - 1 - np.abs(len(depths) - 2 - views)
    wanted, places = np.unique([views, before, after], return_inverse=True)
    return depths[wanted, rows].astype(np.float32, copy=False), places.reshape(3, -1)


class _Sieve:
    """Finds pixels that are far brighter than their row, and than themselves in a neighbouring view.

    The noise is known in air. That of photons grows as exp(depth / 2), if the values are depths.
    """

    def __init__(self, depths: Stack) -> None:
        rows = np.s_[:: depths.shape[1] // 64 + 1]
        images, places = _read_with_neighbours(depths, spread(len(depths), _FEWEST_SAMPLED_VIEWS), rows)
        self.air, deepest = np.quantile(images, (0.02, 0.98))
        self.growth = 0.5 if deepest < DEEPEST else 0.0
        # The difference of two views has no fixed pattern, and its second difference little of the object.
        bends = np.diff(images[places[0]] - images[places[1]], 2)
        bends *= np.exp(-self.growth * np.clip(images[places[0], :, 1:-1] - self.air, 0, 40))
        self.noise = estimate_spread(bends[bends != 0]) / 12**0.5
        self.least = max(_OUTLIER_SIGMAS * self.noise, _FAINTEST * (deepest - self.air))

    def find(self, images: NDArray, places: NDArray) -> tuple[tuple[NDArray, ...], NDArray, NDArray]:
        """Return the outliers' indices among the views, values for them, and which outshine the air."""
        own, last = images[places[0]], images.shape[2] - 1
        change = np.maximum(images[places[1]], images[places[2]])
        change -= own
        view, row, column = np.nonzero(change > self.least)
        beside = last - np.abs(last - np.abs(column[:, None] + _BESIDE))
        centres = images[places[:, view], row, column]
        lines = images[places[:, view, None], row[:, None], beside]
        level = np.median(lines[0, :, 1:-1].reshape(-1, 2, 3), axis=2).min(axis=1)
        noise = self.noise * np.exp(self.growth * np.clip(level - self.air, 0, 40))
        limit = np.maximum(_OUTLIER_SIGMAS * noise, self.least)
        changes = lines[0] - lines[1:]
        flicker = np.median(changes, axis=2)
        # A bright detail that moves here darkens the place that it leaves. A zinger darkens nothing.
        darkening = (changes - flicker[..., None]).max(axis=2)
        is_sudden = (centres[1:] + flicker - centres[0] > limit + 2 * darkening).any(axis=0)
        outshines = (centres[0] < self.air - limit) & (np.abs(2 * column - last) < last - len(_BESIDE) // 2)
        found = (is_sudden | outshines) & (level - centres[0] > limit)
        guesses = np.array([lines[0, :, 3], lines[0, :, 4], *(centres[1:] + flicker), level])
        is_certain = outshines & (centres[1:].min(axis=0) - centres[0] > limit)
        return (view[found], row[found], column[found]), np.median(guesses[:, found], 0), is_certain[found]


def remove_zingers(scan: Scan, is_asserted: bool) -> tuple[Scan, Finding]:
    """Fill zingers from their neighbours, if some outliers are brighter than any object makes the beam."""
    depths = Stack.of(scan.depths)
    count, height, width = depths.shape
    if count < 3 or width < 2 * len(_BESIDE):
        return scan, undetermined("zingers", f"that takes 3 views and {2 * len(_BESIDE)} columns")
    sieve, tally = _Sieve(depths), np.zeros(2)
    sampled = spread(count, max(_SAMPLED_PIXELS // (height * width), _FEWEST_SAMPLED_VIEWS))
    for part in split_views(range(len(sampled)), 8 * height * width):
        outshines = sieve.find(*_read_with_neighbours(depths, sampled[part], slice(None)))[2]
        tally += len(outshines), outshines.sum()
    bright, certain = tally
    if not (is_asserted or certain > max(SIGMAS, _LEAST_CERTAIN * bright)):
        return scan, absent("zingers")

    def read(views: slice, rows: slice, columns: slice) -> NDArray:
        images, places = _read_with_neighbours(depths, np.arange(count)[views], rows)
        (where, values, _), block = sieve.find(images, places), images[places[0]]
        block[where] = values
        return block[..., columns]

    # Any of those that do not outshine the air may be details of the object.
    doubt = np.hypot(bright**0.5, (bright - certain) / 2)
    share, error = np.array([bright, doubt]) / (len(sampled) * height * width)
    cleaned = replace(depths, read=read, fingerprint=None, dtype=np.dtype(np.float32), cost=8 * depths.cost)
    text = f"filled {share:.3%} of the values from their neighbours"
    return scan.with_depths(cleaned), Finding("zingers", True, float(share), text, float(error))
