"""Turning numbers into pictures, and writing them whole. Import this inside a command's `run`."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dpt._whole_files import whole_file

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def grey_levels(values: NDArray, window: tuple[float, float] | None = None) -> NDArray[np.uint8]:
    """Map `window` linearly from black to white. By default it spans all but the outer 0.1% at each end."""
    if window is None:
        sample = np.ravel(values)[:: values.size // 10**6 | 1]
        low, high = np.percentile(sample, (0.1, 99.9))
        window = (low, high) if high > low else (values.min(), values.max())
    shares = (np.asarray(values, np.float32) - window[0]) / ((window[1] - window[0]) or 1)
    return np.rint(255 * np.clip(shares, 0, 1)).astype(np.uint8)


def radiograph_window(depths: NDArray) -> tuple[float, float]:
    """Return the depths shown as black and white: air, and all but the densest rays through the object."""
    sample = np.ravel(depths)[:: depths.size // 10**6 | 1]
    low, high = max(float(depths.min()), 0.0), float(depths.max())
    through = sample[sample > low]
    # A little metal should not leave the anatomy dark.
    return low, float(np.percentile(through, 99.7)) if through.size else high


def side_by_side(pictures: Sequence[NDArray[np.uint8]], gap: int = 8) -> NDArray[np.uint8]:
    """Join grey or RGB pictures from left to right, centred on black."""
    height = max(len(picture) for picture in pictures)
    padded = []
    for index, picture in enumerate(pictures):
        spare = height - len(picture)
        margins = [(spare // 2, spare - spare // 2), (gap if index else 0, 0), (0, 0)]
        padded.append(np.pad(picture, margins[: picture.ndim]))
    return np.concatenate(padded, axis=1)


def save_picture(picture: NDArray[np.uint8], path: str | os.PathLike[str]) -> None:
    """Write grey (rows, columns) or RGB (rows, columns, 3) bytes, in the format of the extension."""
    with whole_file(path) as draft:
        Image.fromarray(picture).save(draft)


def save_figure(figure: "Figure", path: str | os.PathLike[str]) -> None:
    """Write a Matplotlib figure, in the format of the extension."""
    with whole_file(path) as draft:
        figure.savefig(draft, dpi=110)
