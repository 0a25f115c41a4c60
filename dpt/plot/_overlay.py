"""A volume's edges over an X-ray image."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from itertools import cycle
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpt._arguments import Floats, finite_array, instance_of, one_of
from dpt._scan import bin_pixels
from dpt.contracts import ContractError
from dpt.geometry import MissWarning, View
from dpt.geometry._mesh import Mesh
from dpt.geometry._se3 import rigid_matrices
from dpt.plot._axes import panels_for
from dpt.volumes import Volume, looks_like_hu

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.image import AxesImage

    from dpt._runtime.devices import DeviceLike

_PANEL_PIXELS = 560
_ORANGE, _GREEN, _BLUE = (1.0, 0.35, 0.1), (0.1, 1.0, 0.3), (0.1, 0.2, 0.8)
_BODY_COLOURS = (_GREEN, (1.0, 0.85, 0.1), (0.1, 0.8, 1.0), (1.0, 0.3, 0.9), (1.0, 0.2, 0.2), (0.6, 0.5, 1.0))


def _trace_edges(depths: NDArray, is_metal: bool) -> NDArray:
    """Return thin lines, from 0 to 1, along the crests of the gradient, or round the outline of metal."""
    from scipy.ndimage import gaussian_filter, map_coordinates

    if is_metal:
        depths = np.tanh(depths / max(0.1 * depths.max(), 1e-30))
    gradients = np.array([gaussian_filter(depths, 1.3, order=order) for order in ((1, 0), (0, 1))])
    steepness = np.hypot(*gradients)
    across, here = gradients / np.maximum(steepness, 1e-30), np.indices(depths.shape)
    sides = [map_coordinates(steepness, here + sign * across, order=1, mode="nearest") for sign in (-1, 1)]
    crests = np.where(steepness > np.maximum(*sides), steepness, 0)
    shown = crests[crests > 0.02 * crests.max()]
    if not shown.size:
        return crests
    low, high = (0.15 * crests.max(), 0.3 * crests.max()) if is_metal else np.percentile(shown, (45, 80))
    return np.clip((crests - low) / max(high - low, 1e-30), 0, 1)


def _matched_part(volume: Volume | Mesh, match: str) -> Volume:
    """Return the part of a volume that `dpt.register` matches."""
    from dpt._registration.anatomy import Anatomy
    from dpt._registration.bone import find_bone
    from dpt._registration.metal import is_metal, voxelise
    from dpt._registration.result import MATCHES
    from dpt._runtime.devices import resolve_device

    if isinstance(volume, Mesh):
        return voxelise(volume)
    instance_of("volume", volume, Volume, "dpt.Volume or a dpt.Mesh")
    in_hu = volume.units == "hu" or (volume.units == "unknown" and looks_like_hu(volume.values))
    if (
        one_of("match", match, MATCHES) == "all"
        or not in_hu
        or is_metal(volume)
        or not volume.values.max() > 0
    ):
        return volume
    whole = Anatomy(volume, resolve_device("cpu"))
    bone = find_bone(whole)
    return volume if bone is None else bone.sharper.as_volume(2 * whole.width_mm / _PANEL_PIXELS)


def _box_corners(volume: Volume, pose: Floats) -> Floats:
    """Return the world's corners of the box around the voxels that are not background."""
    filled = volume.values > volume.values.min()
    spans = [np.flatnonzero(filled.any(axis=axes)) for axes in ((0, 1), (0, 2), (1, 2))]
    box = np.stack(np.meshgrid(*(span[[0, -1]] if span.size else [0] for span in spans), [1]), -1)
    return box.reshape(-1, 4) @ (pose @ volume.grid.affine)[:3].T


def _crop(image: NDArray, view: View, corners: Floats) -> tuple[NDArray, View]:
    """Return the part of images around some world points, at about the size of a panel, and its view."""
    pixels = view.project(corners)
    shape = np.array(view.shape)
    low, high = np.zeros(2, int), shape
    if np.isfinite(pixels).all():
        middle = (pixels.max(axis=0) + pixels.min(axis=0)) / 2
        half = max(0.6 * np.ptp(pixels, axis=0).max(), 17)
        first, last = (np.clip(middle + sign * half, 0, shape).astype(int) for sign in (-1, 1))
        low, high = (first, last) if (last - first).min() >= 32 else (low, high)
    size = high - low
    factor = int(np.clip(round(size.max() / _PANEL_PIXELS), 1, max(size.min() // 12, 1)))
    part = view._resample(low[0], low[1], tuple(size)).bin(factor)
    return bin_pixels(image[..., low[0] : high[0], low[1] : high[1]], factor, factor), part


def overlay(
    volume: Volume | Mesh | Sequence[Volume | Mesh],
    image: ArrayLike,
    view: View,
    pose: ArrayLike | None = None,
    *,
    ax: Axes | Iterable[Axes] | None = None,
    device: DeviceLike = None,
    match: str = "bone",
    mask: ArrayLike | None = None,
    distortion: Sequence[float] | None = None,
) -> list[AxesImage]:
    """Draw the edges of a volume's radiograph over a measured image, to judge a registration by eye.

    The picture is cut to the volume's surroundings, and pixels that `dpt.register` leaves out are tinted
    blue. Returns the layer of edges for each pose.

    Args:
        volume: As for `dpt.register`; or a list of bodies, with a pose and a colour for each, in one panel.
        image: (rows, columns), with bone high.
        view: The image's view.
        pose: A 4x4 matrix, by default the identity; or several, such as before and after, each in a panel
            of its own. The last is green and the others are orange.
        ax: One set of axes per pose.
        device: Where to render.
        match: As in `dpt.register`: "bone" draws only the bone of a CT in HU, and "all" everything.
        mask: True for the pixels that were used. By default they are found as `dpt.register` finds them.
        distortion: This view's entry in the result's `distortion`, which is then undone in the image.
    """
    from scipy.ndimage import gaussian_filter

    from dpt._registration.calibration import undistort
    from dpt._registration.field import find_field
    from dpt._registration.metal import is_metal
    from dpt._rendering import render

    poses = rigid_matrices("pose", np.eye(4) if pose is None else pose).reshape(-1, 4, 4)
    if isinstance(volume, list | tuple):
        if len(volume) != len(poses):
            raise ContractError(
                f"pose holds {len(poses)} poses for {len(volume)} volumes; one each is needed"
            )
        volumes, colours = [_matched_part(one, match) for one in volume], list(_BODY_COLOURS)
    else:
        volumes = [_matched_part(volume, match)] * len(poses)  # type: ignore[arg-type]
        colours = [_ORANGE] * (len(poses) - 1) + [_GREEN]
    corners = np.vstack(list(map(_box_corners, volumes, poses)))
    depths, metals = finite_array("image", image, view.shape), list(map(is_metal, volumes))
    if mask is None:
        mask = find_field(depths, has_metal=any(metals))
    both = [
        depths.astype(np.float32),
        finite_array("mask", np.not_equal(mask, 0) * 1.0, view.shape).astype(np.float32),
    ]
    if distortion is not None:
        both = undistort(both, view, finite_array("distortion", distortion, (2,)))
    (part, used), part_view = _crop(np.array(both), view, corners)
    with warnings.catch_warnings():
        # A start that is out of view is no news here.
        warnings.simplefilter("ignore", MissWarning)
        rendered = [
            render(one, part_view, own, device=device) for one, own in zip(volumes, poses, strict=True)
        ]
    # Lifting the detail shows bone under both thin and thick tissue.
    lit, around = (gaussian_filter(each, max(part.shape) / 16) for each in (used, part * used))
    detail = part - 0.7 * around / np.maximum(lit, 1e-6)
    black, white = np.percentile(detail[used >= used.max()], (1, 99))
    tint = np.dstack([np.broadcast_to(_BLUE, (*used.shape, 3)), 0.5 * np.clip(1 - used, 0, 1)])
    aspect = view.spacing_mm[1] / view.spacing_mm[0]
    panels = panels_for(ax, 1, 1 if isinstance(volume, list | tuple) else len(poses))
    for panel in panels:
        panel.imshow(detail, cmap="gray", vmin=black, vmax=white, origin="upper", aspect=aspect)
        panel.imshow(tint, origin="upper", aspect=aspect)
        panel.set_axis_off()
    layers = []
    for shadow, metal, panel, colour in zip(rendered, metals, cycle(panels), cycle(colours)):
        edges = np.dstack([np.broadcast_to(colour, (*shadow.shape, 3)), _trace_edges(shadow, metal)])
        layers.append(panel.imshow(edges, origin="upper", aspect=aspect))
    return layers
