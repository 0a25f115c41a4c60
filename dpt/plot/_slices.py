"""Slices through a volume, and the grey window that shows its object."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from dpt._arguments import ceil_div
from dpt._scan import bin_pixels
from dpt.contracts import ContractError
from dpt.plot._axes import panels_for
from dpt.volumes import GridSpec, Volume

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.image import AxesImage

    from dpt import SavedReconstruction
    from dpt._runtime.devices import DeviceLike
    from dpt.corrections import CorrectedScan

_LABELS = {"per_mm": "attenuation (1/mm)", "hu": "HU", "unknown": "value"}
_AIR = {"per_mm": 0.0, "hu": -1000.0}
# An object that is wider than the beam leaves a bright rim, which has faded at this share of the radius.
_INNER_RADIUS = 0.8
# Matplotlib takes about 50 bytes for each pixel that it draws, and a panel shows no more than this anyway.
_LONGEST_SIDE = 700


def _take_middle_slices(volume: Volume | SavedReconstruction) -> list[NDArray]:
    if isinstance(volume, Volume):
        return [volume.values.take(size // 2, axis) for axis, size in enumerate(volume.grid.shape)]
    if volume.middle_slices is None:
        raise ContractError("volume has no slices; only the first process of a distributed run gets them")
    return list(volume.middle_slices)


def _select_inner(plane: NDArray) -> NDArray:
    down, across = (np.linspace(-1, 1, 2 * size + 1)[1::2] for size in plane.shape)
    return plane[(np.hypot(down[:, None], across) <= _INNER_RADIUS) & np.isfinite(plane)]


def grey_window(volume: Volume | SavedReconstruction) -> tuple[float, float]:
    """Return the values to draw as black and as white, so that the object in the middle slices shows.

    They come from the inner part of the slices, since a reconstruction is often brightest at its rim. If
    that part is empty, as inside a pipe, they come from all of it.
    """
    planes = _take_middle_slices(volume)
    # About a quarter of a million values of each are enough.
    steps = [ceil_div(max(plane.shape), 512) for plane in planes]
    planes = [plane[::step, ::step].astype(np.float64) for plane, step in zip(planes, steps, strict=True)]
    inner = np.concatenate([_select_inner(plane) for plane in planes])
    values = np.concatenate([plane[np.isfinite(plane)] for plane in planes])
    if not inner.size:
        return 0.0, 1.0
    low, high = map(float, np.percentile(inner, (0.5, 99.5)))
    air = _AIR.get(volume.units, low)
    # Noise and streaks reach as far below air as above it, and an object reaches only above.
    least_contrast = max(1.5 * (air - low), 0.002 * (values.max() - air))
    for level in (high, np.percentile(values, 99.8), values.max()):
        if level - air > least_contrast:
            high = float(level)
            break
    low = min(low, air)
    return low, high + 0.05 * (high - low) if high > low else low + 1


def _draw_planes(
    panels: list[Axes], planes: Iterable[tuple[int, NDArray]], volume: Volume | SavedReconstruction
) -> list[AxesImage]:
    """Draw planes, each across an axis of (z, y, x), on the grid of `volume` and in its window."""
    grid, (low, high), images = volume.grid, grey_window(volume), []
    first = np.linalg.solve(np.reshape(grid.orientation, (3, 3)), grid.origin_mm)
    spans = [
        (start - step / 2, start + step * (size - 0.5))
        for start, step, size in zip(first, grid.spacing_mm, grid.shape[::-1], strict=True)
    ]
    for panel, (normal, plane) in zip(panels, planes, strict=True):
        across, up = (axis for axis in range(3) if axis != 2 - normal)
        extent = (*spans[across], *spans[up])
        shrunk = bin_pixels(plane, *(ceil_div(size, _LONGEST_SIDE) for size in plane.shape))
        images.append(panel.imshow(shrunk, "gray", vmin=low, vmax=high, origin="lower", extent=extent))
        # A thin slab would be a hairline at true scale.
        panel.set_aspect("equal" if 0.1 < np.ptp(spans[up]) / np.ptp(spans[across]) < 10 else "auto")
        panel.set(xlabel=f"{'xyz'[across]} (mm)", ylabel=f"{'xyz'[up]} (mm)")
    panels[0].figure.colorbar(images[-1], ax=panels, label=_LABELS[volume.units])
    return images


def slices(volume: Volume | SavedReconstruction, *, ax: Iterable[Axes] | None = None) -> list[AxesImage]:
    """Draw the three middle slices to scale, along the grid's own axes, in the `grey_window`.

    Args:
        volume: In any units; or what `dpt.reconstruct_to_file` returns, whose file is not read.
        ax: Three axes, for the xy, xz and yz planes.
    """
    return _draw_planes(panels_for(ax, 1, 3), enumerate(_take_middle_slices(volume)), volume)


def before_after(
    scan: CorrectedScan,
    grid: GridSpec | None = None,
    *,
    ax: Iterable[Axes] | None = None,
    device: DeviceLike = None,
) -> list[AxesImage]:
    """Reconstruct the middle slice of a scan without and with its corrections, and draw both in one window.

    Args:
        scan: What a function of `dpt.corrections` returns.
        grid: Whose middle slice is drawn. By default it holds the field of view.
        ax: Two axes.
        device: As for `dpt.reconstruct`.
    """
    from dpt.corrections._preview import reconstruct_slices

    panels, volumes = panels_for(ax, 1, 2), reconstruct_slices(scan, grid, device)
    thin = volumes[1].grid.shape.index(1)
    for panel, title in zip(panels, ("before", "after"), strict=True):
        panel.set_title(title)
    return _draw_planes(panels, [(thin, volume.values.take(0, thin)) for volume in volumes], volumes[1])
