"""What a few of a scan's images show and its files do not say: a lost beam, a sideways axis, a sign."""

from collections.abc import Iterable
from functools import cache
from itertools import islice

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpt._scan import Stack
from dpt.io._common.reading import note
from dpt.io._images.depths import VIEWS_TO_JUDGE
from dpt.io._scans.stored_scans import StoredScan

# An image that is nowhere brighter than this share of the usual one was taken without a beam.
_BLANK = 0.02
# Uncompressed images differ in size by less than this many bytes, which their tags take.
_TAG_BYTES = 256
# In measured scans whose axis lies as stated, the rows' sums vary at most as much as the columns'.
_AXIS_ODDS = 10


def find_lit(stored: StoredScan, dark: NDArray) -> NDArray[np.bool_]:
    """Return which images have a beam. One row of each, or else its size, shows which are worth reading."""
    images, sizes = Stack.of(stored.values), stored.stored_bytes
    count, height, width = images.shape
    rows, columns = (slice(None, None, size // 256 + 1) for size in (height, width))

    def measure(views: slice, rows: slice) -> NDArray:
        return np.percentile(np.nan_to_num(images[views, rows, columns] - dark[rows, columns]), 98, (1, 2))

    least = _BLANK * np.median(measure(slice(None, None, max(count // VIEWS_TO_JUDGE, 1)), rows))
    is_blank = cache(lambda view: least > 0 and measure(slice(view, view + 1), rows)[0] < least)
    suspects = list(range(count))
    if not images.reads_whole_images:
        suspects = np.flatnonzero(measure(slice(None), slice(height // 2, height // 2 + 1)) < least).tolist()
    elif sizes is not None and np.ptp(sizes) > _TAG_BYTES:
        # Without photons an image has another entropy, and so is among the least, the largest or the oddest.
        suspects, oddness = [], np.abs(np.diff(np.pad(sizes.astype(float), 1, "reflect"), 2))
        for order in map(np.argsort, (sizes, -sizes.astype(float), -oddness)):
            lit = (place for place, view in enumerate(order.tolist()) if not is_blank(view))
            suspects += order[: next(islice(lit, VIEWS_TO_JUDGE // 2, None), count)].tolist()
    return ~np.isin(np.arange(count), list(filter(is_blank, suspects)))


def doubt_axis(images: Stack, are_counts: bool, horizontal: bool) -> None:
    """Say so if the axis seems to lie the other way. Each plane across it keeps its mass as it turns."""
    if min(images.shape[1:]) < 32 or len(images) < VIEWS_TO_JUDGE:
        return
    coarse = images.select(slice(None, None, len(images) // VIEWS_TO_JUDGE))
    coarse = coarse.bin(*(size // 32 for size in images.shape[1:]))
    with np.errstate(all="ignore"):
        changes = np.log(coarse[:]) if are_counts else coarse[:]
        changes -= changes.mean(axis=0)
        changes -= changes.mean(axis=(1, 2), keepdims=True)
        if changes.mean(axis=2).var() > _AXIS_ODDS * changes.mean(axis=1).var() + 1e-8:
            way = "vertical" if horizontal else "horizontal"
            note(f"the images change as if the rotation axis were {way}; if it is, give `axis` as {way}")


def find_sign(pairs: Iterable[tuple[NDArray, NDArray, ArrayLike]]) -> int:
    """Return 1 if each second image is the first moved by (columns, rows), -1 if the other way, or 0."""
    from scipy.ndimage import shift

    misfits = np.zeros(2)
    for first, second, move in pairs:
        images = [
            np.asarray(image, np.float32) - np.mean(image, dtype=np.float32) for image in (first, second)
        ]
        for place, sign in enumerate((1, -1)):
            moved = shift(images[0], sign * np.flip(move), order=1, mode="nearest")
            misfits[place] += np.mean(np.square(moved - images[1]))
    return int(misfits[1] > 1.2 * misfits[0]) - int(misfits[0] > 1.2 * misfits[1])
