"""The back projection of FDK, as it is specified."""

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import map_coordinates

from dpt._arguments import Floats


def backproject(images: NDArray, matrices: Floats, shape: tuple[int, ...]) -> Floats:
    """Sum, over views, each voxel's bilinear sample divided by its squared depth.

    `images` is (V, columns, rows), and holds its edge values beyond its edges. A matrix takes
    (ix, iy, iz, 1) to (column * depth, row * depth, depth). Voxels of no positive depth get nothing.
    """
    iz, iy, ix = np.indices(shape).reshape(3, -1)
    voxels = np.stack([ix, iy, iz, np.ones_like(ix)])
    total = np.zeros(ix.size)
    for image, matrix in zip(images, matrices, strict=True):
        scaled_column, scaled_row, depth = matrix @ voxels
        inverse = np.divide(1, depth, out=np.zeros_like(depth), where=depth > 0)
        column = np.clip(scaled_column * inverse, 0, image.shape[0] - 1)
        row = np.clip(scaled_row * inverse, 0, image.shape[1] - 1)
        total += inverse**2 * map_coordinates(image.astype(np.float64), [column, row], order=1)
    return total.reshape(shape)
