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

# The width is a share of the picture's longer side.
_DETAIL_WIDTH, _DETAIL_GAIN = 0.045, 1.5


def _blurred(image: NDArray) -> NDArray:
    """Three boxes are nearly a Gaussian, at a cost that does not depend on its width."""
    from scipy.ndimage import uniform_filter

    for _ in range(3):
        image = uniform_filter(image, round(_DETAIL_WIDTH * max(image.shape)) | 1)
    return image


def _percentile(values: NDArray, percent: float, *, above: float) -> float:
    sample = np.ravel(values)[:: values.size // 10**6 | 1]
    kept = sample[sample > above]
    return float(np.percentile(kept, percent) if kept.size else values.max())


def _white(shown: NDArray) -> float:
    """Return the level of all but a few rays through the object, so that metal does not darken anatomy."""
    return _percentile(shown, 99.8, above=0) or 1.0


def radiograph_pictures(depths: NDArray) -> NDArray[np.uint8]:
    """Return optical depth (..., rows, columns) as a radiograph is shown: air black and bone white.

    Like a digital detector's processing, it strengthens detail, which would otherwise drown in the range from
    lung to spine. All frames share one grey scale.
    """
    # A picture that is all object starts at its thinnest part, unless it is all one thickness.
    low = max(depths.min(), 0) if np.ptp(depths) > 1e-3 * depths.max() else 0
    shown = np.maximum(depths - low, 0, dtype=np.float32, order="C")
    frames, thin = shown.reshape(-1, *shown.shape[-2:]), _white(shown) / 3
    for frame in frames:
        # Leaving air out of the local mean keeps a halo off the skin.
        solid = np.minimum(frame / thin, 1)
        detail = frame - _blurred(frame * solid) / np.maximum(_blurred(solid), 1e-3)
        # A thin part beside a thick one is darkened, but never erased.
        frame += np.maximum(_DETAIL_GAIN * solid * detail, -frame / 2)
    white = _white(shown)
    # Lungs need darkening and lone ribs need lifting, so the curve aims the object's median at mid-grey.
    median = _percentile(shown, 50, above=white / 20) / white
    gamma = np.clip(np.log(0.45) / np.log(np.clip(median, 0.01, 0.99)), 0.6, 1.4)
    pictures = [np.rint(255 * np.clip(frame / white, 0, 1) ** gamma).astype(np.uint8) for frame in frames]
    return np.reshape(pictures, depths.shape)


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
