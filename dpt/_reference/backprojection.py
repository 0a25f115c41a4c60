"""The back projection of FDK and its transpose, as they are specified."""

from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dpt._arguments import Floats

Shape = tuple[int, ...]


class Window(NamedTuple):
    """A weight for each voxel in each view: a step up at one height, less a step up at a greater one.

    Each step is a straight ramp. A pair of numbers is the slope and the offset of a linear function.

    Attributes:
        frame: (3, 4), from (ix, iy, iz, 1) to coordinates, in about rows, whose z is the height.
        bounds: (V, nodes, 4), from the depth to the middles of the lower and of the upper ramp. The nodes
            lie evenly from the images' first column to their last, and a voxel takes the nearest.
        ramp: From the distance from the frame's z axis to the ramps' width, which is at least a quarter.
        gain: From the depth to a factor on the weight.
    """

    frame: Floats
    bounds: NDArray
    ramp: tuple[float, float]
    gain: tuple[float, float] = (0.0, 1.0)

    def weigh(self, view: int, places: Floats, depths: Floats, voxels: Floats) -> Floats:
        """Return the weights of voxels (4, N), whose `places` run from 0 to 1 over the columns."""
        bounds = self.bounds[view, np.rint(places * (self.bounds.shape[1] - 1)).astype(int)].T
        x, y, heights = self.frame @ voxels
        ramps = np.maximum(np.polyval(self.ramp, np.hypot(x, y)), 0.25)
        steps = np.clip((heights - bounds[::2] * depths - bounds[1::2]) / ramps + 0.5, 0, 1)
        return np.polyval(self.gain, depths) * np.maximum(steps[0] - steps[1], 0)


def _list_shares(
    view: int, matrix: Floats, shape: Shape, image_shape: Shape, window: Window | None
) -> Iterator[tuple[Any, Floats]]:
    """Yield each of the four pixels round every voxel's image, and its share over the squared depth."""
    voxels = np.vstack([np.indices(shape).reshape(3, -1)[::-1], np.ones(np.prod(shape))])
    scaled_column, scaled_row, depth = matrix @ voxels
    inverse = np.divide(1, depth, out=np.zeros_like(depth), where=depth > 0)
    column = np.clip(scaled_column * inverse, 0, image_shape[0] - 1)
    row = np.clip(scaled_row * inverse, 0, image_shape[1] - 1)
    left = np.minimum(column, image_shape[0] - 2).astype(int)
    top = np.minimum(row, image_shape[1] - 2).astype(int)
    scale = inverse**2 * (window.weigh(view, column / (image_shape[0] - 1), depth, voxels) if window else 1)
    for c, r in product((left, left + 1), (top, top + 1)):
        yield (c, r), (1 - np.abs(column - c)) * (1 - np.abs(row - r)) * scale


def backproject(images: NDArray, matrices: Floats, shape: Shape, window: Window | None = None) -> Floats:
    """Sum, over views, each voxel's bilinear sample divided by its squared depth.

    `images` is (V, columns, rows), and holds its edge values beyond its edges. A matrix takes
    (ix, iy, iz, 1) to (column * depth, row * depth, depth). Voxels of no positive depth get nothing.
    """
    total = np.zeros(shape)
    for view, (image, matrix) in enumerate(zip(images, matrices, strict=True)):
        for pixels, shares in _list_shares(view, matrix, shape, image.shape, window):
            total += (shares * image[pixels]).reshape(shape)
    return total


def splat(volume: NDArray, matrices: Floats, image_shape: Shape, window: Window | None = None) -> Floats:
    """The transpose of `backproject` for images whose outermost pixels are held at zero, as FDK's are."""
    images = np.zeros((len(matrices), *image_shape))
    for view, (image, matrix) in enumerate(zip(images, matrices, strict=True)):
        for pixels, shares in _list_shares(view, matrix, volume.shape, image_shape, window):
            np.add.at(image, pixels, shares * volume.ravel())
    images[:, [0, -1]] = images[:, :, [0, -1]] = 0
    return images
