"""A volume's edges over an X-ray image."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpt._arguments import Floats, finite_array
from dpt.geometry import MissWarning, View
from dpt.geometry._se3 import rigid_matrices
from dpt.plot._axes import panels_for
from dpt.volumes import Volume

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.image import AxesImage

    from dpt._runtime.devices import DeviceLike

_PANEL_PIXELS = 560
_ORANGE, _GREEN = (1.0, 0.35, 0.1), (0.1, 1.0, 0.3)


def _trace_edges(depths: NDArray) -> NDArray:
    """Return thin lines, from 0 to 1, along the crests of the gradient."""
    from scipy.ndimage import gaussian_filter, map_coordinates

    slopes = np.array([gaussian_filter(depths, 1.3, order=order) for order in ((1, 0), (0, 1))])
    steepness = np.hypot(*slopes)
    across, here = slopes / np.maximum(steepness, 1e-30), np.indices(depths.shape)
    sides = [map_coordinates(steepness, here + sign * across, order=1, mode="nearest") for sign in (-1, 1)]
    crests = np.where(steepness > np.maximum(*sides), steepness, 0)
    shown = crests[crests > 0.02 * crests.max()]
    if not shown.size:
        return crests
    low, high = np.percentile(shown, (45, 80))
    return np.clip((crests - low) / max(high - low, 1e-30), 0, 1)


def _crop(volume: Volume, image: NDArray, view: View, poses: Floats) -> tuple[NDArray, View]:
    """Return the part of the image around the volume, at about the size of a panel, and its view."""
    filled = volume.values > volume.values.min()
    spans = [np.flatnonzero(filled.any(axis=axes)) for axes in ((0, 1), (0, 2), (1, 2))]
    box = np.stack(np.meshgrid(*(span[[0, -1]] if span.size else [0] for span in spans), [1]), -1).reshape(
        -1, 4
    )
    pixels = view.project(np.vstack([box @ (pose @ volume.grid.affine)[:3].T for pose in poses]))
    shape = np.array(view.shape)
    low, high = np.zeros(2, int), shape
    if np.isfinite(pixels).all():
        middle, half = (pixels.max(axis=0) + pixels.min(axis=0)) / 2, 0.6 * np.ptp(pixels, axis=0).max()
        first, last = (np.clip(middle + sign * half, 0, shape).astype(int) for sign in (-1, 1))
        low, high = (first, last) if (last - first).min() >= 32 else (low, high)
    size = high - low
    factor = int(np.clip(round(size.max() / _PANEL_PIXELS), 1, max(size.min() // 12, 1)))
    part = view._resample(low[0], low[1], tuple(size)).bin(factor)
    rows, columns = part.shape
    blocks = image[low[0] : low[0] + rows * factor, low[1] : low[1] + columns * factor]
    return blocks.reshape(rows, factor, columns, factor).mean(axis=(1, 3)), part


def overlay(
    volume: Volume,
    image: ArrayLike,
    view: View,
    pose: ArrayLike | None = None,
    *,
    ax: Axes | Iterable[Axes] | None = None,
    device: DeviceLike = None,
) -> list[AxesImage]:
    """Draw the edges of a volume's radiograph over a measured image, to judge a registration by eye.

    The picture is cut to the volume's surroundings. Returns the layer of edges in each panel.

    Args:
        volume: As for `dpt.render`.
        image: (rows, columns), with bone high.
        view: The image's view.
        pose: A 4x4 matrix, by default the identity; or several, such as before and after, each in a panel
            of its own. The last is green and the others are orange.
        ax: One set of axes per pose.
        device: Where to render.
    """
    from scipy.ndimage import gaussian_filter

    from dpt._rendering import render

    poses = rigid_matrices("pose", np.eye(4) if pose is None else pose).reshape(-1, 4, 4)
    part, part_view = _crop(volume, finite_array("image", image, view.shape), view, poses)
    with warnings.catch_warnings():
        # A start that is out of view is no news here.
        warnings.simplefilter("ignore", MissWarning)
        rendered = render(volume, [part_view] * len(poses), poses, device=device)
    # Lifting the detail shows bone under both thin and thick tissue.
    detail = part - 0.7 * gaussian_filter(part, max(part.shape) / 16)
    # The middle sets the contrast, since a collimator may cover the corners.
    middle = tuple(slice(size // 6, size - size // 6) for size in detail.shape)
    black, white = np.percentile(detail[middle], (1, 99))
    aspect = view.spacing_mm[1] / view.spacing_mm[0]
    colours = [_ORANGE] * (len(poses) - 1) + [_GREEN]
    layers = []
    for panel, depths, colour in zip(panels_for(ax, 1, len(poses)), rendered, colours, strict=True):
        edges = np.dstack([np.broadcast_to(colour, (*depths.shape, 3)), _trace_edges(depths)])
        panel.imshow(detail, cmap="gray", vmin=black, vmax=white, origin="upper", aspect=aspect)
        layers.append(panel.imshow(edges, origin="upper", aspect=aspect))
        panel.set_axis_off()
    return layers
