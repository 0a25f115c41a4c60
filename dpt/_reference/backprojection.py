"""The back projection of FDK and its transpose, as they are specified."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dpt._arguments import Floats

Shape = tuple[int, ...]


def _list_shares(matrix: Floats, shape: Shape, image_shape: Shape) -> Iterator[tuple[Any, Floats]]:
    """Yield each of the four pixels round every voxel's image, and its share over the squared depth."""
    iz, iy, ix = np.indices(shape).reshape(3, -1)
    scaled_column, scaled_row, depth = matrix @ np.stack([ix, iy, iz, np.ones_like(ix)])
    inverse = np.divide(1, depth, out=np.zeros_like(depth), where=depth > 0)
    column = np.clip(scaled_column * inverse, 0, image_shape[0] - 1)
    row = np.clip(scaled_row * inverse, 0, image_shape[1] - 1)
    left = np.minimum(column, image_shape[0] - 2).astype(int)
    top = np.minimum(row, image_shape[1] - 2).astype(int)
    for c, r in product((left, left + 1), (top, top + 1)):
        yield (c, r), (1 - np.abs(column - c)) * (1 - np.abs(row - r)) * inverse**2


def backproject(images: NDArray, matrices: Floats, shape: Shape) -> Floats:
    """Sum, over views, each voxel's bilinear sample divided by its squared depth.

    `images` is (V, columns, rows), and holds its edge values beyond its edges. A matrix takes
    (ix, iy, iz, 1) to (column * depth, row * depth, depth). Voxels of no positive depth get nothing.
    """
    total = np.zeros(shape)
    for image, matrix in zip(images, matrices, strict=True):
        for pixels, shares in _list_shares(matrix, shape, image.shape):
            total += (shares * image[pixels]).reshape(shape)
    return total


def splat(volume: NDArray, matrices: Floats, image_shape: Shape) -> Floats:
    """The transpose of `backproject` for images whose outermost pixels are held at zero, as FDK's are."""
    images = np.zeros((len(matrices), *image_shape))
    for image, matrix in zip(images, matrices, strict=True):
        for pixels, shares in _list_shares(matrix, volume.shape, image_shape):
            np.add.at(image, pixels, shares * volume.ravel())
    images[:, [0, -1]] = images[:, :, [0, -1]] = 0
    return images
