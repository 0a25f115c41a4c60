"""Placing a volume in views: its pose in each, and why a view does not see it."""

import warnings
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from dpt._arguments import Floats, ceil_div
from dpt.contracts import ContractError
from dpt.geometry._se3 import rigid_matrices
from dpt.geometry._views import DetectorGeometry, View
from dpt.volumes import GridSpec, Volume

# These keep the search for a cut cheap: it looks at a few views and voxels, and only for a deep cut.
_CUT_VIEWS, _CUT_SAMPLES, _DEEP_CUT, _LEAST_CUT_SHARE = 4, 16, 0.75, 0.05


class MissWarning(UserWarning):
    """Every ray of a view misses the volume."""


def poses_for_views(pose: ArrayLike | None, views: int) -> Floats:
    """Return a job's pose as checked matrices, (1, 4, 4) or (views, 4, 4). None is the identity."""
    matrices = np.eye(4) if pose is None else rigid_matrices("pose", pose)
    if matrices.shape not in ((4, 4), (1, 4, 4), (views, 4, 4)):
        raise ContractError(f"pose has shape {matrices.shape}; (4, 4) or ({views}, 4, 4) is needed")
    return matrices.reshape(-1, 4, 4)


def _any_ray_hits(grid: GridSpec, view: View, pose: Floats) -> bool:
    to_index = np.linalg.inv(pose @ grid.affine)
    top = np.array(grid.shape[::-1]) - 0.5
    for row in range(view.shape[0]):
        pixels = view.pixel_centre(row, np.arange(view.shape[1]))
        if isinstance(view, DetectorGeometry):
            start, direction, least, most = np.array(view.source_mm), pixels - view.source_mm, 0.0, 1.0
        else:
            start, direction, least, most = pixels, np.array(view.direction), -np.inf, np.inf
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

    reach = float(np.linalg.norm(middle - view.source_mm)) if isinstance(view, DetectorGeometry) else width
    if reach < 5 and size > 10 * reach:
        return f"the view is likely in metres, not mm: it spans {reach:.3g} and the volume {size:.3g}"
    if size < 2 and width > 50 * size:
        return f"the volume is likely in metres, not mm: it spans {size:.3g} and the detector {width:.3g}"
    if isinstance(view, DetectorGeometry):
        normal = np.cross(view.u, view.v)
        if abs((middle - view.source_mm) @ normal) < 1e-9 * reach or reach == 0:
            return f"the source lies in the detector's plane; {where}"
        depth = (corners - view.source_mm) @ normal / ((middle - view.source_mm) @ normal)
        if depth.max() <= 0:
            source = _format_point(np.array(view.source_mm))
            return f"the volume is behind the source, which is at {source}; {where}"
        if depth.min() >= 1:
            return f"the volume is beyond the detector; {where}"
    elif abs(np.cross(view.u, view.v) @ view.direction) < 1e-9:
        return f"the beam runs along the detector's plane; {where}"
    row, column = view.project(centre)
    if np.isnan(row):
        return f"the volume is off to one side of the source; {where}"
    if 0 <= row <= view.shape[0] - 1 and 0 <= column <= view.shape[1] - 1:
        return f"the volume, {size:.3g} mm across, falls between the rays of neighbouring pixels"
    return (
        f"the volume is off to one side, at row {row:.0f} and column {column:.0f} of a "
        f"{view.shape[0]}x{view.shape[1]} detector; {where}"
    )


def _share_behind_detector(volume: Volume, view: View, pose: Floats) -> float:
    """Return the share of the matter in view that no ray reaches, because rays end at the detector."""
    if not isinstance(view, DetectorGeometry):
        return 0.0
    normal = np.cross(view.u, view.v)
    normal *= np.sign(normal @ np.subtract(view.origin_mm, view.source_mm))
    to_world, sizes = pose @ volume.grid.affine, np.array(volume.grid.shape[::-1])
    middle = to_world[:3] @ [*(sizes - 1) / 2, 1]
    if abs((middle - view.origin_mm) @ normal) >= _DEEP_CUT * np.abs(normal @ to_world[:3, :3]) @ sizes / 2:
        return 0.0
    shares = (np.indices((_CUT_SAMPLES,) * 3).reshape(3, -1).T + 0.5) / _CUT_SAMPLES
    indices = (shares * sizes).astype(int)
    values = volume.values[tuple(indices.T[::-1])].astype(np.float64)
    air = -1000 if volume.units == "hu" else 0 if volume.units == "per_mm" else max(values.min(), -1000)
    points = indices @ to_world[:3, :3].T + to_world[:3, 3]
    places = view.project(points) + 0.5
    matter = np.maximum(values - air, 0) * ((places >= 0) & (places <= view.shape)).all(axis=1)
    return float(matter[(points - view.origin_mm) @ normal > 0].sum() / (matter.sum() or 1))


def warn_of_cut(volume: Volume, views: Sequence[View], poses: Floats) -> None:
    """Warn a job's caller of a detector inside the object, as other tools' virtual detectors are."""
    for index in range(0, len(views), ceil_div(len(views), _CUT_VIEWS)):
        share = _share_behind_detector(volume, views[index], poses[index % len(poses)])
        if share > _LEAST_CUT_SHARE:
            which = f" of view {index}" if len(views) > 1 else ""
            warnings.warn(
                f"the detector{which} cuts the object, and the {share:.0%} of it behind is not in the image; "
                "if it is a virtual detector, move it away from the source and scale its pixels to match",
                stacklevel=3,
            )
            return


def warn_of_misses(grid: GridSpec, views: Sequence[View], poses: Floats, blank: ArrayLike) -> None:
    """Warn a job's caller of the first of the `blank` views whose rays all miss. Air alone is no miss."""
    for index in np.flatnonzero(blank).tolist():
        if reason := why_all_rays_miss(grid, views[index], poses[index % len(poses)]):
            which = f" of view {index}" if len(views) > 1 else ""
            warnings.warn(f"all rays{which} miss the volume: {reason}", MissWarning, stacklevel=3)
            return
