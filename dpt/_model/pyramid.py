"""A scan at the few sizes at which its geometry is fitted."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dpt._arguments import ceil_div
from dpt._scan import Stack, bin_pixels
from dpt.geometry._trajectory import Trajectory

_MOST_COLUMNS, _MOST_ROWS = 144, 160
# The finest level takes the longest. With more pixels than this, it has only the rows of the next.
_MOST_PIXELS = 96 * 64
# Rows are binned less than columns if that keeps this many.
_FEWEST_ROWS = 12
_COARSEST_COLUMNS = 24


class Level(NamedTuple):
    """Binned images (V, rows, columns) of the `chosen` views, and the scan's rows and columns in a pixel."""

    images: NDArray
    chosen: NDArray
    binning: tuple[int, int]

    def select(self, part: NDArray) -> "Level":
        return Level(self.images[part], self.chosen[part], self.binning)


def read_levels(depths: Stack, views: Trajectory, chosen: NDArray) -> tuple[list[Level], Stack]:
    """Return the levels of some views, coarsest first, and the finest level's images of all the views."""
    (rows, columns), (width, height) = views.shape, views.pixel_mm
    across = ceil_div(columns, _MOST_COLUMNS)
    down = max(min(round(across * width / height), rows // _FEWEST_ROWS), ceil_div(rows, _MOST_ROWS))
    is_large = rows // down * (columns // across) > _MOST_PIXELS and columns >= 4 * _COARSEST_COLUMNS
    down *= 1 + is_large
    binned = depths.bin(down, across)
    images = binned[chosen]
    # The unit of the depths then does not matter to FP32.
    scale = float(np.abs(images).max()) or 1.0
    # A bad pixel stands out alike from the left, the right and both sides. An edge or a smooth peak does not.
    bends = np.diff(np.pad(images.mean(axis=0), ((0, 0), (2, 2)), "reflect"), 2)
    heights = np.array([bends[:, :-2], -bends[:, 1:-1] / 2, bends[:, 2:]])
    defects = np.clip(0, heights.min(axis=0), heights.max(axis=0))
    levels = [Level((images - defects) / scale, chosen, (down, across))]
    while (finer := levels[0]).images.shape[2] >= 2 * _COARSEST_COLUMNS:
        down = 1 if (is_large and len(levels) == 1) or finer.images.shape[1] < 2 * _FEWEST_ROWS else 2
        binning = (down * finer.binning[0], 2 * finer.binning[1])
        levels.insert(0, Level(bin_pixels(finer.images, down, 2), chosen, binning))
    return levels, binned.map_rows(lambda block, _, rows: (block - defects[rows]) / scale)
