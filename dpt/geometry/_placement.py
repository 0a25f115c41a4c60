"""Placing a volume in views: its pose in each, and why a view does not see it."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations, cycle

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpt._arguments import Floats, ceil_div
from dpt.contracts import ContractError, GeometryNotice, warn
from dpt.geometry._se3 import rigid_matrices
from dpt.geometry._views import View
from dpt.volumes import GridSpec, Volume

# These keep the search for a cut cheap: it looks at a few views and voxels, and only for a deep cut.
_CUT_VIEWS, _DEEP_CUT, _LEAST_CUT_SHARE = 4, 0.75, 0.05
# As shares of a grid's sides: its middle and corners, and points of Roberts' evenly spread sequence.
_BOX = np.array([(0.5, 0.5, 0.5), *np.ndindex(2, 2, 2)])
_SAMPLES = (0.5 + np.arange(1000)[:, None] / 1.2207440846 ** np.arange(1, 4)) % 1
# A detector this near the grid's middle, as a share of its half depth, is virtual whatever lies behind it.
_CENTRAL_CUT = 0.25
# The pairs of a grid's corners that are joined: those whose numbers differ in one bit.
BOX_EDGES = np.array([pair for pair in combinations(range(8), 2) if (pair[0] ^ pair[1]).bit_count() == 1])


class MissWarning(GeometryNotice):
    """Every ray of a view misses the volume."""


def poses_for_views(pose: ArrayLike | None, views: int) -> Floats:
    """Return a job's pose as checked matrices, (1, 4, 4) or (views, 4, 4). None is the identity."""
    matrices = np.eye(4) if pose is None else rigid_matrices("pose", pose)
    if matrices.shape not in ((4, 4), (1, 4, 4), (views, 4, 4)):
        raise ContractError(f"pose has shape {matrices.shape}; (4, 4) or ({views}, 4, 4) is needed")
    return matrices.reshape(-1, 4, 4)


def project_edges(view: View, corners: Floats) -> Floats:
    """Return (12, 33, 2): the (row, column) of points along each edge of a box with these eight corners."""
    first, last = corners[BOX_EDGES.T, None]
    return view.project(first + np.linspace(0, 1, 33)[:, None] * (last - first))


def project_box(view: View, corners: Floats) -> Floats:
    """Return (N, 2): the (row, column) of points that bound a box's shadow; NaN for any behind the source."""
    # On a cylinder an edge's image is bowed, and may reach further than its ends.
    return project_edges(view, corners).reshape(-1, 2) if view.curvature else view.project(corners)


def _any_ray_hits(grid: GridSpec, view: View, pose: Floats) -> bool:
    to_index = np.linalg.inv(pose @ grid.affine)
    top = np.array(grid.shape[::-1]) - 0.5
    least, most = (-np.inf, np.inf) if view.parallel else (0.0, 1.0)
    for row in range(view.shape[0]):
        start, direction = view.rays(row, np.arange(view.shape[1]))
        start, direction = start @ to_index[:3, :3].T + to_index[:3, 3], direction @ to_index[:3, :3].T
        with np.errstate(divide="ignore", invalid="ignore"):
            below, above = (-0.5 - start) / direction, (top - start) / direction
        enter, leave = np.fmin(below, above).max(axis=-1), np.fmax(below, above).min(axis=-1)
        if (np.maximum(enter, least) < np.minimum(leave, most)).any():
            return True
    return False


def _format_point(position: Floats) -> str:
    return f"({', '.join(f'{round(x, 3) + 0.0:.4g}' for x in position)}) mm"


def why_all_rays_miss(grid: GridSpec, view: View, pose: Floats) -> str | None:
    """Return the likeliest reason that no ray of `view` crosses the grid at `pose`, or None if one does."""
    if _any_ray_hits(grid, view, pose):
        return None
    corners = grid.corners_mm @ pose[:3, :3].T + pose[:3, 3]
    centre, size = corners.mean(axis=0), float(np.linalg.norm(np.ptp(corners, axis=0)))
    middle = view.centre_mm
    width = float(np.hypot(*np.multiply(view.spacing_mm, view.shape[::-1])))
    where = f"the volume's centre is at {_format_point(centre)} and the detector's at {_format_point(middle)}"

    start, central_ray = view.rays(*(np.array(view.shape) - 1) / 2)
    reach = width if view.parallel else float(np.linalg.norm(central_ray))
    if reach < 5 and size > 10 * reach:
        return f"the view is likely in metres, not mm: it spans {reach:.3g} and the volume {size:.3g}"
    if size < 2 and width > 50 * size:
        return f"the volume is likely in metres, not mm: it spans {size:.3g} and the detector {width:.3g}"
    if abs(np.cross(view._across, view.v) @ central_ray) <= 1e-9 * np.linalg.norm(central_ray):
        fault = "the beam runs along" if view.parallel else "the source lies in"
        return f"{fault} the detector's plane; {where}"
    if not view.parallel:
        depth = view._depth(np.vstack([corners, centre]))
        if depth.max() <= 0:
            return f"the volume is behind the source, which is at {_format_point(start)}; {where}"
        if depth.min() >= 1:
            return f"the volume is beyond the detector; {where}"
    row, column = view.project(centre)
    if np.isnan(row):
        return f"the volume is off to one side of the source; {where}"
    if 0 <= row <= view.shape[0] - 1 and 0 <= column <= view.shape[1] - 1:
        return f"the volume, {size:.3g} mm across, falls between the rays of neighbouring pixels"
    return (
        f"the volume is off to one side, at row {row:.0f} and column {column:.0f} of a "
        f"{view.shape[0]}x{view.shape[1]} detector; {where}"
    )


@lru_cache(maxsize=64)
def _find_cut(grid: GridSpec, view: View, pose: bytes) -> bool | tuple[tuple[NDArray, ...], NDArray]:
    """Return whether the detector is virtual or, where that depends on the matter, what to look at.

    That is the indices of some voxels in the field of view, and which of them lie behind the detector.
    """
    to_world, sizes = np.frombuffer(pose).reshape(4, 4) @ grid.affine, np.array(grid.shape[::-1])
    # A source in the detector's plane gives NaN, and no cut.
    with np.errstate(divide="ignore", invalid="ignore"):
        depths = view._depth((_BOX * sizes - 0.5) @ to_world[:3, :3].T + to_world[:3, 3])
        offset = 2 * abs(depths[0] - 1) / (depths.max() - depths.min())
    if not _CENTRAL_CUT < offset < _DEEP_CUT:
        return bool(offset <= _CENTRAL_CUT)
    indices = (_SAMPLES * sizes).astype(int)
    points = indices @ to_world[:3, :3].T + to_world[:3, 3]
    places = view.project(points) + 0.5
    seen = ((places >= 0) & (places <= view.shape)).all(axis=1)
    return tuple(indices[seen].T[::-1].copy()), view._depth(points[seen]) > 1


def _is_virtual(volume: Volume, view: View, pose: Floats) -> bool:
    """Return whether the detector lies deep in the object, where no real one can."""
    cut = not view.parallel and _find_cut(volume.grid, view, pose.astype(np.float64).tobytes())
    if isinstance(cut, bool):
        return cut
    values = volume.values[cut[0]].astype(np.float64)
    air = {"hu": -1000, "per_mm": 0}.get(volume.units)
    matter = np.maximum(values - (max(values.min(initial=np.inf), -1000) if air is None else air), 0)
    return bool(matter @ cut[1] > _LEAST_CUT_SHARE * matter.sum())


def has_virtual_detector(volume: Volume, views: Sequence[View], poses: Floats) -> bool:
    """Return whether the views only say where their rays point, as ASTRA's often do."""
    sampled = range(0, len(views), ceil_div(len(views), _CUT_VIEWS))
    return any(_is_virtual(volume, views[index], poses[index % len(poses)]) for index in sampled)


def move_virtual_detector(volume: Volume, views: Sequence[View], poses: Floats) -> Sequence[View]:
    """Return the views, or if their detector is virtual, views of the same rays that end beyond the grid."""
    if not has_virtual_detector(volume, views, poses):
        return views
    moved = []
    for view, pose in zip(views, cycle(poses)):
        depths = (
            np.ones(1)
            if view.parallel
            else view._depth(volume.grid.corners_mm @ pose[:3, :3].T + pose[:3, 3])
        )
        # The margin leaves room for a pose that is still being fitted.
        moved.append(view._magnify(max(depths.max() + np.ptp(depths), 1)))
    return moved


def warn_of_misses(grid: GridSpec, views: Sequence[View], poses: Floats, blank: ArrayLike) -> None:
    """Warn a job's caller of the first of the `blank` views whose rays all miss. Air alone is no miss."""
    for index in np.flatnonzero(blank).tolist():
        if reason := why_all_rays_miss(grid, views[index], poses[index % len(poses)]):
            which = f" of view {index}" if len(views) > 1 else ""
            warn(MissWarning(f"all rays{which} miss the volume: {reason}"))
            return
