"""Smaller copies of a scan, for the passes that need no detail."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dpt._reconstruction.images import Images, LazyImages, map_images
from dpt._reconstruction.measurements import Measurements
from dpt.geometry import View


def _bin_images(
    views: Sequence[View], depths: Images, every: int, rows: int, columns: int
) -> tuple[list[View], LazyImages]:
    """Return every so many views, with blocks of so many rows and columns averaged about the middle."""
    whole = np.array(views[0].shape)
    factors = np.clip((rows, columns), 1, whole)
    shape, first = whole // factors, whole % factors // 2
    window = [
        slice(start, start + size)
        for start, size in zip(first.tolist(), (shape * factors).tolist(), strict=True)
    ]
    steps: Any = factors[::-1]
    row, column = first + (factors - 1) / 2
    binned = [view._resample(row, column, tuple(shape.tolist()), steps) for view in views[::every]]

    def read(chosen: slice, *part: slice) -> NDArray:
        images = (depths[view : view + 1, *window] for view in range(0, len(views), every)[chosen])
        blocks = (image.reshape(shape[0], factors[0], shape[1], factors[1]) for image in images)
        return np.array([block.mean(1, dtype=np.float32).mean(2)[part] for block in blocks])

    return binned, LazyImages((len(binned), *binned[0].shape), read)


def bin_measurements(
    views: Sequence[View], measured: Measurements, every: int, rows: int, columns: int
) -> tuple[list[View], Measurements]:
    """Return every so many views, with the weighted means of blocks of so many rows and columns."""
    binned, depths = _bin_images(views, measured.depths, every, rows, columns)
    if (weights := measured.weights) is None:
        return binned, Measurements(depths)
    products = map_images(np.multiply, measured.depths, weights)
    sums, totals = (_bin_images(views, stack, every, rows, columns)[1] for stack in (products, weights))
    means = map_images(lambda sum_, total: sum_ / np.where(total > 0, total, 1), sums, totals)
    return binned, Measurements(means, weights=totals)
