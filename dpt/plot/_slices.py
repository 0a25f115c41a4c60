"""Slices through a volume."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from dpt.plot._axes import panels_for
from dpt.volumes import Volume

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.image import AxesImage

_LABELS = {"per_mm": "attenuation (1/mm)", "hu": "HU", "unknown": "value"}


def slices(volume: Volume, *, ax: Iterable[Axes] | None = None) -> list[AxesImage]:
    """Draw the three middle slices to scale, along the grid's own axes, with one colour bar.

    Args:
        volume: In any units.
        ax: Three axes, for the xy, xz and yz planes.
    """
    grid, panels = volume.grid, panels_for(ax, 1, 3)
    planes = [volume.values.take(size // 2, axis) for axis, size in enumerate(grid.shape)]
    values = np.concatenate([plane[np.isfinite(plane)] for plane in planes], dtype=np.float64)
    low, high = np.percentile(values, (0.5, 99.8)) if values.size else (0, 1)
    first = np.linalg.solve(np.reshape(grid.orientation, (3, 3)), grid.origin_mm)
    spans = [
        (start - step / 2, start + step * (size - 0.5))
        for start, step, size in zip(first, grid.spacing_mm, grid.shape[::-1], strict=True)
    ]
    images = []
    for panel, plane, (across, up) in zip(panels, planes, ((0, 1), (0, 2), (1, 2)), strict=True):
        image = panel.imshow(
            plane, cmap="gray", vmin=low, vmax=high, origin="lower", extent=(*spans[across], *spans[up])
        )
        # A slice of a few rows would be a hairline at true scale.
        panel.set_aspect("equal" if min(plane.shape) > 8 else "auto")
        panel.set(xlabel=f"{'xyz'[across]} (mm)", ylabel=f"{'xyz'[up]} (mm)")
        images.append(image)
    panels[0].figure.colorbar(images[-1], ax=panels, label=_LABELS[volume.units])
    return images
