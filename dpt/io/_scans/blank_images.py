"""Finding the projections that were taken without a beam, without decoding all of them."""

from functools import cache
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from dpt._scan import Stack
from dpt.io._common.reading import note
from dpt.io._images.depths import VIEWS_TO_JUDGE
from dpt.io._scans.stored_scans import StoredScan

# An image that is nowhere brighter than this share of the usual one was taken without a beam.
_BLANK = 0.02
# Uncompressed images differ in size by less than this many bytes, which their tags take.
_TAG_BYTES = 256


def find_lit(stored: StoredScan, dark: NDArray) -> NDArray[np.bool_]:
    """Return which images have a beam. One row of each, or else its size, shows which are worth reading."""
    images, sizes = Stack.of(stored.values), stored.stored_bytes
    count, height, width = images.shape
    offset = np.broadcast_to(np.asarray(dark, np.float32), (height, width))
    rows, columns = (slice(None, None, size // 256 + 1) for size in (height, width))

    def measure(views: slice, rows: slice) -> NDArray:
        return np.percentile(np.nan_to_num(images[views, rows, columns] - offset[rows, columns]), 98, (1, 2))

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
    if blank := sorted(filter(is_blank, set(suspects))):
        listed = ", ".join(map(str, blank[:5]))
        note(f"{len(blank)} images were taken without a beam, and were left out (view {listed})")
    return ~np.isin(np.arange(count), blank)
