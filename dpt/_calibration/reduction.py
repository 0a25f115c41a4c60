"""Reading a scan at the few sizes at which it is fitted."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dpt._arguments import ceil_div
from dpt._calibration.cameras import Cameras
from dpt._reconstruction.images import Images

Stack = NDArray[np.float32]

_MOST_COLUMNS, _MOST_ROWS = 144, 160
# The finest level takes the longest. With more pixels than this, it has only the rows of the next.
_MOST_PIXELS = 96 * 64
# Rows are binned less than columns if that keeps this many.
_FEWEST_ROWS = 12
_COARSEST_COLUMNS = 24


def spread(count: int, most: int) -> NDArray:
    """Return at most `most` indices below `count`, evenly spaced, with the first and the last."""
    return np.rint(np.linspace(0, count - 1, min(count, most))).astype(int)


def _bin(images: NDArray, down: int, across: int) -> Stack:
    rows, columns = images.shape[-2] // down, images.shape[-1] // across
    blocks = images[..., : rows * down, : columns * across].reshape(-1, rows, down, columns, across)
    return blocks.mean(axis=2, dtype=np.float32).mean(axis=-1)


def _find_spikes(image: Stack) -> Stack:
    """Return how far each pixel stands out from its row, seen from the left, the right and both sides.

    The three disagree at an edge or on a smooth peak, which are therefore kept.
    """
    bends = np.diff(np.pad(image, ((0, 0), (2, 2)), "reflect"), 2)
    heights = np.array([bends[:, :-2], -bends[:, 1:-1] / 2, bends[:, 2:]])
    return np.maximum(heights.min(axis=0), 0) + np.minimum(heights.max(axis=0), 0)


@dataclass(frozen=True)
class Level:
    """Binned images (V, rows, columns), and the scan's rows and columns in one of their pixels."""

    images: Stack
    binning: tuple[int, int]

    def halve(self, *, keeps_rows: bool) -> Level:
        down = 1 if keeps_rows or self.images.shape[1] < 2 * _FEWEST_ROWS else 2
        return Level(_bin(self.images, down, 2), (down * self.binning[0], 2 * self.binning[1]))


class Reader:
    """Reads images one at a time, with their columns across the axis."""

    def __init__(self, depths: Images, cameras: Cameras, transposed: bool) -> None:
        self._depths, self._transposed = depths, transposed
        (rows, columns), (width, height) = cameras.shape, cameras.pixel_mm
        across = ceil_div(columns, _MOST_COLUMNS)
        down = min(round(across * width / height), rows // _FEWEST_ROWS)
        down = max(down, ceil_div(rows, _MOST_ROWS))
        self._is_squat = (
            rows // down * (columns // across) > _MOST_PIXELS and columns >= 4 * _COARSEST_COLUMNS
        )
        self._binning = down * (1 + self._is_squat), across
        self._defects, self._scale = np.zeros((), np.float32), 1.0

    def read_rows(self, chosen: NDArray, rows: slice) -> Iterator[NDArray]:
        window = (slice(None), rows) if self._transposed else (rows,)
        for view in chosen.tolist():
            image = self._depths[slice(view, view + 1), *window][0]
            yield image.T if self._transposed else image

    def read_binned(self, chosen: NDArray) -> Stack:
        """Return images of the finest level."""
        binned = [_bin(image, *self._binning) for image in self.read_rows(chosen, slice(None))]
        return np.concatenate(binned) / self._scale - self._defects

    def read_levels(self, chosen: NDArray) -> list[Level]:
        """Return the levels, coarsest first. Faulty pixels and columns are taken out of later images too."""
        images = self.read_binned(chosen)
        # The unit of the depths then does not matter to FP32.
        self._scale = float(np.abs(images).max()) or 1.0
        images /= self._scale
        self._defects = _find_spikes(images.mean(axis=0))
        levels = [Level(images - self._defects, self._binning)]
        while levels[0].images.shape[2] >= 2 * _COARSEST_COLUMNS:
            levels.insert(0, levels[0].halve(keeps_rows=self._is_squat and len(levels) == 1))
        return levels
