"""Pictures of a volume's edges over X-ray images. Import this inside a command's `run`."""

import warnings
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter, map_coordinates

import dpt
from dpt._arguments import Floats
from dpt._registration.shots import Shot
from dpt.geometry import View
from dpt.geometry._placement import MissWarning
from dpt.volumes import Volume

_SIDE = 560
_COLOURS = ((1.0, 0.35, 0.1), (0.1, 1.0, 0.3))


def _outline(depths: NDArray) -> NDArray:
    """Return thin lines, from 0 to 1, along the crests of the gradient."""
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


def _close_up(volume: Volume, image: NDArray, view: View, poses: Sequence[Floats]) -> Shot:
    """Return the part of the image around the volume, at about the size of a panel."""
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
    part = Shot(image, np.ones_like(image), view).window(low, high - low)
    return part.binned(np.ones(2), (high - low).max() / _SIDE, 0.0)


def overlay_figure(
    volume: Volume,
    images: Sequence[NDArray],
    views: Sequence[View],
    poses: Mapping[str, Floats],
    title: str,
    device: str | None,
) -> Figure:
    """Return a row for each view, with the volume's edges at each of two named poses."""
    figure = Figure(figsize=(10.4, 5.2 * len(views) + 0.6), layout="constrained")
    figure.suptitle(title, wrap=True)
    attenuation = Volume(volume.attenuation(), volume.grid, "per_mm")
    for index, row in enumerate(figure.subplots(len(views), 2, squeeze=False)):
        shot = _close_up(volume, images[index], views[index], list(poses.values()))
        # Lifting the detail shows bone under both thin and thick tissue.
        detail = shot.image - 0.7 * gaussian_filter(shot.image, max(shot.view.shape) / 16)
        # The middle sets the contrast, since a collimator may cover the corners.
        middle = tuple(slice(size // 6, size - size // 6) for size in detail.shape)
        black, white = np.percentile(detail[middle], (1, 99))
        aspect = shot.view.spacing_mm[1] / shot.view.spacing_mm[0]
        for axes, (name, pose), colour in zip(row, poses.items(), _COLOURS, strict=True):
            with warnings.catch_warnings():
                # A start that is out of view is no news here.
                warnings.simplefilter("ignore", MissWarning)
                lines = _outline(dpt.render(attenuation, shot.view, pose, device=device))
            axes.imshow(detail, cmap="gray", vmin=black, vmax=white, aspect=aspect)
            axes.imshow(np.dstack([*(np.full_like(lines, share) for share in colour), lines]), aspect=aspect)
            axes.set_title(f"view {index}, {name}")
            axes.set_axis_off()
    return figure
