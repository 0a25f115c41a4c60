"""Choosing a grid from the views, and fitting the views to a grid."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from dpt._arguments import MAX_ELEMENTS, Floats, finite_array, positive_number, whole_number
from dpt.contracts import ContractError, GeometryNotice, warn
from dpt.geometry import View
from dpt.geometry._placement import project_box
from dpt.geometry._steps import facing
from dpt.geometry._trajectory import Trajectory, UnfitTrajectoryError
from dpt.geometry._vectors import dots, normalise
from dpt.volumes import GridSpec


def grid_for(
    views: View | Iterable[View],
    *,
    voxel_mm: float | None = None,
    sizes: Sequence[int] | None = None,
    centre_mm: ArrayLike | None = None,
) -> GridSpec:
    """Return a grid that holds the field of view, with voxels as large as a pixel is at its middle.

    This is the grid that `reconstruct` chooses by default. Each option replaces one of its choices.

    Args:
        views: The scan's views, all of one shape.
        voxel_mm: The side of a cubic voxel.
        sizes: The numbers of voxels, (nx, ny, nz).
        centre_mm: The middle of the grid, in the world.
    """
    views = Trajectory.of(views)
    if voxel_mm is not None:
        positive_number("the voxel size", voxel_mm)
    centre = None if centre_mm is None else finite_array("the centre", centre_mm, (3,))
    try:
        axes, low, high, spacing = find_field(views)
    except UnfitTrajectoryError as reason:
        if voxel_mm is None or sizes is None or centre is None:
            raise ContractError(
                f"no grid can be chosen, because {reason}; give its size, voxel size and centre"
            ) from None
        axes, low, high, spacing = np.eye(3), centre, centre, np.ones(3)
    # A fan beam has one slice, however fine the voxels are.
    is_thick = high - low > 1.01 * spacing
    if voxel_mm is not None:
        spacing = np.full(3, voxel_mm)
    if sizes is None:
        fitted = np.clip(np.ceil((high - low) / spacing - 0.01), 1, MAX_ELEMENTS)
        sizes = [int(size) for size in np.where(is_thick, fitted, 1)]
    if np.shape(sizes) != (3,):
        raise ContractError(f"sizes is {sizes!r}; (nx, ny, nz) is needed")
    shape = tuple(
        whole_number(f"n{axis} in the grid's shape", size) for axis, size in zip("xyz", sizes, strict=True)
    )[::-1]
    if centre is None:
        centre = axes @ (low + high) / 2
    return GridSpec(shape, spacing, centre - axes @ (spacing * (np.array(sizes) - 1) / 2), axes)


def find_field(views: Sequence[View]) -> tuple[Floats, Floats, Floats, Floats]:
    """Return the field of view's axes (as columns), its bounds along them, and a pixel's size there."""
    flat = Trajectory.of(views).flatten()
    if flat.axis.irregularity:
        return _any_field(flat)
    return _orbit_field(flat.along_orbit())


def _slide_to_centre(views: Trajectory) -> Floats:
    """Return the detectors' corners (4, V, 3), slid along their rays to the middle of the scan."""
    edges = np.array([[0, 0, 1, 1], [0, 1, 0, 1]]) * np.array(views.shape)[:, None] - 0.5
    corners, centre = views.points(*edges[..., None]), views.axis.centre
    if views.parallel:
        return corners + dots(centre - corners, views.beams)[..., None] * views.beams
    return views.beams + views.image_of(centre)[2][:, None] * (corners - views.beams)


def _orbit_field(views: Trajectory) -> tuple[Floats, Floats, Floats, Floats]:
    """Return the axes, bounds and spacing of the cylinder that the detector's longer side sweeps."""
    direction, centre, axes = views.axis.direction, views.axis.centre, np.eye(3)
    along = int(np.argmax(np.abs(direction)))
    # The world's axes are kept, unless the orbit's is so far from them that its plane would miss a slice.
    if np.arccos(min(abs(direction[along]), 1)) > min(0.02, 0.1 * views.rows / views.columns):
        axis = direction * np.sign(direction[along])
        following = normalise(np.cross(axis, np.cross(axes[(along + 1) % 3], axis)))
        axes = np.roll(np.column_stack([axis, following, np.cross(axis, following)]), along, axis=1)
    corners = _slide_to_centre(views)
    radius = np.median(np.abs(dots(corners - centre, views.sideways)).max(axis=0))
    heights = corners @ axes[:, along]
    low, high = centre @ axes - radius, centre @ axes + radius
    low[along], high[along] = np.median(heights.min(axis=0)), np.median(heights.max(axis=0))
    return axes, low, high, views.pixel_mm[(np.arange(3) == along).astype(int)]


def _any_field(views: Trajectory) -> tuple[Floats, Floats, Floats, Floats]:
    """Return a box round the detectors' shadows at the middle of the scan."""
    rays = views.central_rays
    if np.linalg.eigvalsh(rays.T @ rays / len(rays))[-1] > 1 - 1e-4:
        raise UnfitTrajectoryError("the views all look the same way")
    corners = _slide_to_centre(views)
    low, high = corners.min(axis=(0, 1)), corners.max(axis=(0, 1))
    # Views from a narrow range of angles say little about depth, so it gets the detector's width.
    width = np.ptp(corners, axis=0).max()
    deepest = np.argmax(np.abs(rays).mean(axis=0))
    spare = max(width - (high - low)[deepest], 0) / 2
    low[deepest], high[deepest] = low[deepest] - spare, high[deepest] + spare
    return np.eye(3), low, high, np.full(3, views.pixel_mm[0] if views.rows == 1 else views.pixel_mm.min())


def require_overlap(grid: GridSpec, views: Sequence[View]) -> None:
    """Refuse a grid that lies to one side of every view's beam, which would give a volume of zeros."""
    for view in views:
        images = project_box(view, grid.corners_mm)
        behind = np.isnan(images[:, 0])
        aside = (images < -0.5).all(axis=0) | (images > np.array(view.shape) - 0.5).all(axis=0)
        if not behind.all() and not aside.any():
            return
    centre = ", ".join(f"{coordinate:.4g}" for coordinate in grid.centre_mm)
    raise ContractError(f"no view sees the grid, whose centre is at ({centre}) mm")


def extend_rays(views: Sequence[View], grid: GridSpec, *, quietly: bool = False) -> Sequence[View]:
    """Return views with the same rays, whose detectors lie beyond the grid.

    A ray ends at its pixel, so a virtual detector, such as one at the rotation axis, would leave out what is
    behind it. A real detector that moves through a part of the grid leaves only air there.
    """
    cones = {index: view for index, view in enumerate(views) if not view.parallel}
    if not cones:
        return views
    normals, corners = np.array([facing(view) for view in cones.values()]), grid.corners_mm
    depths = np.array([view._depth(corners) for view in cones.values()])
    if depths.max() <= 1:
        return views
    if (
        np.abs(normals @ normals[0]).min() > 1 - 1e-9
        and np.ptp([view.centre_mm @ normals[0] for view in cones.values()]) < min(grid.spacing_mm) / 100
    ):
        # A fixed detector may be real, with the object resting on it.
        behind = (depths.max() - 1) / np.ptp(depths[np.argmax(depths.max(axis=1))])
        if behind > 0.25 and not quietly:
            warn(
                GeometryNotice(
                    f"the detector cuts the grid, and no ray reaches {min(behind, 1):.0%} of its depth; if "
                    "the detector is a virtual one, move it beyond the object and scale its pixels to match"
                )
            )
        return views
    extended = list(views)
    for (index, view), scale in zip(cones.items(), np.maximum(depths.max(axis=1), 1), strict=True):
        extended[index] = view._magnify(scale)
    return extended
