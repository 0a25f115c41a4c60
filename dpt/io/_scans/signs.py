"""Settling from the images the sign of a shift, where a format does not fix it."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike, NDArray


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
