"""Grids and views as the kernels take them."""

from __future__ import annotations

import numpy as np

from dpt._arguments import Floats
from dpt._reference.transport import Beam, Lattice
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.geometry._packing import check_view_numbers, pack_views
from dpt.transport._spec import Collimator
from dpt.volumes import GridSpec

# Importance is smooth, so it has at most 2^4 cells along an axis.
_IMPORTANCE_BITS = 4
# The connections tried from a typical collision at the surface. Measured on the chest and on a water body.
_TRIALS = 20.0
# That suits this many pixels. More trials thin each pixel's own noise, but not what a walk gives to all.
_TYPICAL_PIXELS = 256
_MOST_TRIALS = 1e9
# About the peak of Compton scatter's phase function, in 1/sr.
_COMPTON_PEAK = 0.13


def describe_grid(grid: GridSpec) -> Lattice:
    sizes = np.array(grid.shape[::-1])
    widths = 1 / np.linalg.norm(np.linalg.inv(grid.affine[:3, :3]), axis=1)
    # The nudge must not vanish in FP32 beside the longest flight.
    nudge_mm = max(1e-3 * widths.min(), 1e-6 * measure_grid(grid))
    shift = max(0, int(sizes.max() - 1).bit_length() - _IMPORTANCE_BITS)
    return Lattice(sizes, float(3 / (1 / widths).sum()), float(nudge_mm), shift)


def measure_grid(grid: GridSpec) -> float:
    """Return a length in mm that no chord of the grid exceeds."""
    return float(np.linalg.norm(np.ptp(grid.corners_mm, axis=0)))


def _detector_axes(view: View) -> Floats:
    """Return unit rows: along the detector's rows at its middle, up its columns, and back at the beam."""
    across = view._across / np.linalg.norm(view._across)
    normal = np.cross(view.u, view.v)
    normal /= np.linalg.norm(normal)
    facing = normal @ view.rays(0, 0)[1]
    if facing == 0:
        raise ContractError("the view's rays lie in the detector's plane, so it has no front to scatter onto")
    normal *= -np.sign(facing)
    angle = view.curvature * view.spacing_mm[0] * (view.shape[1] - 1) / 2
    back = np.cos(angle) * normal - np.sin(angle) * np.array(view.u)
    upward = np.cross(back, across)
    return np.array([across, upward * np.sign(upward @ view.v), back])


def describe_view(
    grid: GridSpec,
    view: View,
    pose: Floats,
    collimator: Collimator | None,
    shape: tuple[int, ...],
    forced: bool,
) -> Beam:
    """Return a view whose detector is tallied in `shape` equal cells, with the grid at a 4x4 pose."""
    check_view_numbers("views", pack_views(view), [view])
    axes, placed = _detector_axes(view), pose @ grid.affine
    to_frame = axes @ placed[:3, :3]
    corner = axes @ (placed[:3] @ (-0.5, -0.5, -0.5, 1) - view.centre_mm)
    middle = corner + to_frame @ grid.shape[::-1] / 2
    size = np.multiply(view.spacing_mm, view.shape[::-1])
    field = Collimator(*size) if collimator is None else collimator
    field_centre, field_size = np.array(field.centre_mm), np.array([field.width_mm, field.height_mm])
    if view.parallel:
        source = axes @ view._beam / np.linalg.norm(view._beam)
        lead_mm = np.linalg.norm(middle) + measure_grid(grid) + np.abs(field_centre).sum() + field_size.sum()
    else:
        source, lead_mm = axes @ (view._beam - view.centre_mm), 0.0
    # The kernels try fewer connections the smaller the detector looks. This makes up for that on the whole.
    smallness = np.clip(middle[2] ** 2 / (_COMPTON_PEAK * size.prod()), 1, _MOST_TRIALS)
    fineness = np.clip((np.prod(shape) / _TYPICAL_PIXELS) ** 0.25, 0.5, 2)
    return Beam(
        to_index=np.linalg.inv(to_frame).astype(np.float64),
        to_frame=to_frame,
        corner=corner,
        source=source,
        lead_mm=float(lead_mm),
        upward=axes @ view.v,
        curvature=view.curvature,
        size=size,
        pixels=np.array(shape[::-1]),
        field_centre=field_centre,
        field_size=field_size,
        trials=float(forced * _TRIALS * fineness * smallness),
    )
