"""The back projection of FDK and its transpose, as they are specified."""

from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import map_coordinates

from dpt._arguments import Floats

Shape = tuple[int, ...]


class TableLayout(NamedTuple):
    """Where the nodes of each view's table of weights lie. A table is (depths, columns, rows).

    It holds factors on the image's rows that depend on the depth and the column of the voxel that reads them.
    It is bilinear in those two, and holds its edge values. Its first and last rows must be zero.

    Attributes:
        depths: The number of nodes, spread evenly from `nearest` to `farthest`. One serves every depth.
        columns: At least two, spread evenly from the image's first column to its last.
    """

    depths: int
    columns: int
    nearest: float
    farthest: float

    def count_per_unit(self, image_columns: int) -> tuple[float, float]:
        """Return the nodes in a unit of depth, and in a column of the image."""
        span = self.farthest - self.nearest if self.depths > 1 else 1.0
        return (self.depths - 1) / span, (self.columns - 1) / (image_columns - 1)


# Where the nodes lie, and the tables of all the views.
Weights = tuple[TableLayout, NDArray]


def _list_shares(
    view: int, matrix: Floats, shape: Shape, image_shape: Shape, weights: Weights | None
) -> Iterator[tuple[Any, Floats]]:
    """Yield each of the four pixels round every voxel's image, and its share over the squared depth."""
    iz, iy, ix = np.indices(shape).reshape(3, -1)
    scaled_column, scaled_row, depth = matrix @ np.stack([ix, iy, iz, np.ones_like(ix)])
    inverse = np.divide(1, depth, out=np.zeros_like(depth), where=depth > 0)
    column = np.clip(scaled_column * inverse, 0, image_shape[0] - 1)
    row = np.clip(scaled_row * inverse, 0, image_shape[1] - 1)
    left = np.minimum(column, image_shape[0] - 2).astype(int)
    top = np.minimum(row, image_shape[1] - 2).astype(int)
    for c, r in product((left, left + 1), (top, top + 1)):
        shares = (1 - np.abs(column - c)) * (1 - np.abs(row - r)) * inverse**2
        if weights is not None:
            (per_depth, per_column), table = weights[0].count_per_unit(image_shape[0]), weights[1][view]
            nodes = [(depth - weights[0].nearest) * per_depth, column * per_column, r]
            shares *= map_coordinates(table, nodes, np.float64, order=1, mode="nearest")
        yield (c, r), shares


def backproject(images: NDArray, matrices: Floats, shape: Shape, weights: Weights | None = None) -> Floats:
    """Sum, over views, each voxel's bilinear sample divided by its squared depth.

    `images` is (V, columns, rows), and holds its edge values beyond its edges. A matrix takes
    (ix, iy, iz, 1) to (column * depth, row * depth, depth). Voxels of no positive depth get nothing.
    """
    total = np.zeros(shape)
    for view, (image, matrix) in enumerate(zip(images, matrices, strict=True)):
        for pixels, shares in _list_shares(view, matrix, shape, image.shape, weights):
            total += (shares * image[pixels]).reshape(shape)
    return total


def splat(volume: NDArray, matrices: Floats, image_shape: Shape, weights: Weights | None = None) -> Floats:
    """The transpose of `backproject` for images whose outermost pixels are held at zero, as FDK's are."""
    images = np.zeros((len(matrices), *image_shape))
    for view, (image, matrix) in enumerate(zip(images, matrices, strict=True)):
        for pixels, shares in _list_shares(view, matrix, volume.shape, image_shape, weights):
            np.add.at(image, pixels, shares * volume.ravel())
    images[:, [0, -1]] = images[:, :, [0, -1]] = 0
    return images
