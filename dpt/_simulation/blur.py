"""Spreading the signal among neighbouring pixels."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dpt._arguments import Floats


def _weights(sigma_pixels: float, size: int) -> Floats:
    """The discrete Gaussian. Unlike a sampled one, it keeps its variance when narrower than a pixel."""
    from scipy.special import ive

    # Mirrored edges repeat the image, so a blur much wider than it has nothing more to average.
    sigma = min(sigma_pixels, 2.0 * size)
    radius = math.ceil(5 * sigma) + 2
    weights = ive(np.arange(-radius, radius + 1), sigma**2)
    return weights / weights.sum()


def blur(images: NDArray[np.float32], pitches_mm: Sequence[Sequence[float]], sigma_mm: float) -> None:
    """Blur (V, rows, columns) in place. Edges are mirrored, which keeps a flat field flat and the sum."""
    from scipy.ndimage import correlate1d

    for image, (column_pitch, row_pitch) in zip(images, pitches_mm, strict=True):
        rows, columns = image.shape
        along_rows = correlate1d(image, _weights(sigma_mm / column_pitch, columns), axis=1, mode="reflect")
        correlate1d(along_rows, _weights(sigma_mm / row_pitch, rows), axis=0, mode="reflect", output=image)
