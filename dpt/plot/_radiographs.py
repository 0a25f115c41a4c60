"""Optical depth, shown as a radiograph is."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from dpt._whole_files import PathLike, change_together, check_ending, claim_frames, whole_files
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.geometry._views import as_views
from dpt.io._images.radiograph_writing import picture_chunks
from dpt.plot._axes import panels_for

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.image import AxesImage

_FRAME_MS = 80
# The width is a share of the picture's longer side.
_DETAIL_WIDTH, _DETAIL_GAIN = 0.045, 1.5


def _blur(image: NDArray) -> NDArray:
    """Three boxes are nearly a Gaussian, at a cost that does not depend on its width."""
    from scipy.ndimage import uniform_filter

    for _ in range(3):
        image = uniform_filter(image, round(_DETAIL_WIDTH * max(image.shape)) | 1)
    return image


def _percentile(values: NDArray, percent: float, *, above: float) -> float:
    sample = np.ravel(values)[:: values.size // 10**6 | 1]
    kept = sample[sample > above]
    return float(np.percentile(kept, percent) if kept.size else values.max())


def _white_level(shown: NDArray) -> float:
    """Return the level of all but a few rays through the object, so that metal does not darken anatomy."""
    return _percentile(shown, 99.8, above=0) or 1.0


def tone_map(depths: ArrayLike) -> NDArray[np.uint8]:
    """Return optical depth (..., rows, columns) as 8-bit grey levels: air black and bone white.

    Like a digital detector's processing, it strengthens detail, which would otherwise drown in the range from
    lung to spine. All frames share one grey scale.
    """
    depths = np.asarray(depths)
    if depths.ndim < 2 or not depths.size or depths.dtype.kind not in "iuf":
        raise ContractError(f"depths is {depths.dtype} of shape {depths.shape}; real images are needed")
    if not np.isfinite([depths.min(), depths.max()]).all():
        raise ContractError("depths holds NaN or infinity; finite values are needed")
    # A picture that is all object starts at its thinnest part, unless it is all one thickness.
    low = max(depths.min(), 0) if np.ptp(depths) > 1e-3 * depths.max() else 0
    shown = np.maximum(depths - low, 0, dtype=np.float32, order="C")
    frames, thin = shown.reshape(-1, *shown.shape[-2:]), _white_level(shown) / 3
    for frame in frames:
        # Leaving air out of the local mean keeps a halo off the skin.
        solid = np.minimum(frame / thin, 1)
        detail = frame - _blur(frame * solid) / np.maximum(_blur(solid), 1e-3)
        # A thin part beside a thick one is darkened, but never erased.
        frame += np.maximum(_DETAIL_GAIN * solid * detail, -frame / 2)
    white = _white_level(shown)
    # Lungs need darkening and lone ribs need lifting, so the curve aims the object's median at mid-grey.
    median = _percentile(shown, 50, above=white / 20) / white
    gamma = np.clip(np.log(0.45) / np.log(np.clip(median, 0.01, 0.99)), 0.6, 1.4)
    pictures = [np.rint(255 * np.clip(frame / white, 0, 1) ** gamma).astype(np.uint8) for frame in frames]
    return np.reshape(pictures, depths.shape)


def radiograph(depths: ArrayLike, view: View | None = None, *, ax: Axes | None = None) -> AxesImage:
    """Draw one image of optical depth through `tone_map`, with row 0 at the top.

    Args:
        depths: (rows, columns).
        view: The image's view, which gives the shape of its pixels. By default they are square.
        ax: The axes to draw on.
    """
    if np.ndim(depths) != 2:
        raise ContractError(f"depths has shape {np.shape(depths)}; one image, (rows, columns), is needed")
    picture, (panel,) = tone_map(depths), panels_for(ax, 1, 1)
    panel.set_axis_off()
    aspect = view.spacing_mm[1] / view.spacing_mm[0] if view else 1
    return panel.imshow(picture, cmap="gray", vmin=0, vmax=255, origin="upper", aspect=aspect)


def save_pictures(depths: ArrayLike, views: View | Iterable[View] | None, path: PathLike) -> list[Path]:
    """Write optical depth through `tone_map`, pixel for pixel, and return the paths written.

    To keep the depths themselves, use `dpt.io.save_radiograph`.

    Args:
        depths: (rows, columns) or (frames, rows, columns).
        views: One per frame, which a PNG records for `load_radiograph`; or None.
        path: A .gif holds all the frames. For a.png, several frames become a_000.png, a_001.png and so on,
            and those left from an earlier, longer series of that name are removed.
    """
    target, pictures = Path(path), tone_map(depths)
    pictures = pictures.reshape(-1, *pictures.shape[-2:])
    listed = [None] * len(pictures) if views is None else as_views("views", views)
    if len(listed) != len(pictures) or (listed[0] and listed[0].shape != pictures.shape[1:]):
        raise ContractError(f"depths has shape {pictures.shape}; one view of its size per frame is needed")
    if check_ending(path, (".png", ".gif"), "pictures") == ".gif":
        first, *others = map(Image.fromarray, pictures)
        film = {"save_all": True, "append_images": others, "duration": _FRAME_MS, "loop": 0}
        with whole_files([target]) as (draft,):
            first.save(draft, None, **(film if others else {}))
        return [target]
    with change_together(), whole_files(paths := claim_frames(target, len(pictures), named=True)) as drafts:
        for picture, view, draft in zip(pictures, listed, drafts, strict=True):
            Image.fromarray(picture).save(draft, pnginfo=picture_chunks(picture, view))
    return paths
