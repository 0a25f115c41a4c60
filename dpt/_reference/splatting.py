"""The transpose of FDK's back projection, as it is specified."""

from itertools import product

import numpy as np
from numpy.typing import NDArray

from dpt._arguments import Floats


def splat(volume: NDArray, matrices: Floats, image_shape: tuple[int, ...]) -> Floats:
    """Share each voxel, divided by its squared depth, among the four pixels round its image in each view.

    This is the transpose of `backproject` for images (V, columns, rows) whose outermost pixels are held at
    zero, as those of FDK are. The result is zero there.
    """
    iz, iy, ix = np.indices(volume.shape).reshape(3, -1)
    voxels = np.stack([ix, iy, iz, np.ones_like(ix)])
    images = np.zeros((len(matrices), *image_shape))
    for image, matrix in zip(images, matrices, strict=True):
        scaled_column, scaled_row, depth = matrix @ voxels
        inverse = np.divide(1, depth, out=np.zeros_like(depth), where=depth > 0)
        column = np.clip(scaled_column * inverse, 0, image_shape[0] - 1)
        row = np.clip(scaled_row * inverse, 0, image_shape[1] - 1)
        left, top = (
            np.minimum(column, image_shape[0] - 2).astype(int),
            np.minimum(row, image_shape[1] - 2).astype(int),
        )
        for c, r in product((left, left + 1), (top, top + 1)):
            shares = (1 - np.abs(column - c)) * (1 - np.abs(row - r))
            np.add.at(image, (c, r), shares * inverse**2 * volume.ravel())
    images[:, [0, -1]] = images[:, :, [0, -1]] = 0
    return images
