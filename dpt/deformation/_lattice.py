"""Where a field's control points lie, and its value at any point."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from dpt._arguments import (
    MAX_ELEMENTS,
    Floats,
    checked_shape,
    finite_array,
    instance_of,
    positive_tuple,
    real_array,
)
from dpt._reference.deformation import find_taps
from dpt.contracts import ContractError
from dpt.volumes import GridSpec

# Coordinates at a time, since each point takes 64 weights.
_BLOCK = 1 << 16


def check_controls(name: str, controls: Iterable[int], grid: GridSpec) -> tuple[int, ...]:
    shape = checked_shape(name, controls, ("cz", "cy", "cx"), "control points")
    if min(shape) < 4:
        raise ContractError(f"{name} gives {shape} control points; at least 4 along each axis are needed")
    if 3 * max(shape[0], instance_of("grid", grid, GridSpec).shape[0]) * shape[1] * shape[2] > MAX_ELEMENTS:
        raise ContractError(f"{name} gives {shape} control points, too many for a kernel call; use fewer")
    return shape


def control_grid(grid: GridSpec, spacing_mm: ArrayLike) -> GridSpec:
    """Return the fewest control points for a volume's grid that are at most `spacing_mm` apart.

    A field is given by coefficients of shape `(*control_grid.shape, 3)`, in mm along the object's (x, y, z).
    Any shape of at least 4 along each axis serves: n control points make n - 3 equal intervals from face to
    face of the volume, as in ITK's `BSplineTransform`.

    Args:
        grid: The volume's.
        spacing_mm: One number, or one for each of the grid's axes (x, y, z).
    """
    wanted = real_array("spacing_mm", spacing_mm)
    wanted = np.array(positive_tuple("spacing_mm", wanted if wanted.ndim else [wanted] * 3, 3))
    lengths = np.multiply(instance_of("grid", grid, GridSpec).shape[::-1], grid.spacing_mm)
    intervals = np.ceil(np.clip(lengths / wanted - 1e-9, 1, MAX_ELEMENTS)).astype(int)
    shape, spacing = check_controls("spacing_mm", (intervals[::-1] + 3).tolist(), grid), lengths / intervals
    origin = grid.affine[:3] @ [*(-0.5 - spacing / grid.spacing_mm), 1]
    return GridSpec(shape, spacing, origin, grid.orientation)


def displacements(grid: GridSpec, coefficients: ArrayLike, points_mm: ArrayLike) -> Floats:
    """Return the field at points (..., 3), in mm. What `deform` puts at a point comes from that far away.

    Args:
        grid: The volume's. Outside it, the field keeps the value at the nearest face.
        coefficients: (cz, cy, cx, 3), in mm.
        points_mm: In the object's frame.
    """
    values, points = real_array("coefficients", coefficients), real_array("points_mm", points_mm)
    controls = check_controls("coefficients", values.shape[:-1], grid)
    values = finite_array("coefficients", values, (*controls, 3))
    points = finite_array("points_mm", points, (*points.shape[:-1], 3))
    blocks = np.array_split(points.reshape(-1, 3), points.size // _BLOCK + 1)
    found = [make_spline(grid, controls, block) @ values.reshape(-1, 3) for block in blocks]
    return np.concatenate(found).reshape(points.shape)


def find_indices(points_mm: Floats, grid: GridSpec) -> Floats:
    """Return the voxel indices (z, y, x) of points (N, 3)."""
    return ((points_mm - grid.origin_mm) @ np.linalg.inv(grid.affine[:3, :3]).T)[:, ::-1]


def make_spline(grid: GridSpec, controls: tuple[int, ...], points_mm: Floats) -> sparse.csr_array:
    """Return the weights of all the control points at each of the points (N, 3)."""
    firsts, taps = zip(*map(find_taps, find_indices(points_mm, grid).T, grid.shape, controls), strict=True)
    block = np.ravel_multi_index(tuple(np.indices((4, 4, 4)).reshape(3, -1)), controls[:3])
    columns = np.ravel_multi_index(firsts, controls[:3])[:, None] + block
    entries = np.einsum("nk,nj,ni->nkji", *taps).ravel(), columns.ravel(), 64 * np.arange(len(points_mm) + 1)
    return sparse.csr_array(entries, (len(points_mm), np.prod(controls[:3])))
