"""Boxes of voxels in a grid, such as slabs, and other grids on such boxes."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import ndimage

from dpt.volumes import GridSpec

# Slices along z, y and x, each with its start and its stop. They may reach outside the grid.
Box = tuple[slice, ...]


def whole_box(shape: tuple[int, ...]) -> Box:
    return tuple(slice(0, size) for size in shape)


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in box)


def widen(box: Box, margins: NDArray, shape: tuple[int, ...]) -> Box:
    """Return the box with margins along z, y and x, as far as `shape` reaches."""
    sides = zip(box, margins.tolist(), shape, strict=True)
    return tuple(slice(max(part.start - by, 0), min(part.stop + by, size)) for part, by, size in sides)


def sub_grid(grid: GridSpec, box: Box) -> GridSpec:
    origin = grid.affine[:3] @ np.array([*(part.start for part in box[::-1]), 1])
    return GridSpec(shape_of(box), grid.spacing_mm, origin, grid.orientation)


def cover(grid: GridSpec, shape: ArrayLike, low: ArrayLike = 0, high: ArrayLike | None = None) -> GridSpec:
    """Return a grid of `shape` on a box of `grid`, by default all of it.

    The box's corners are along z, y and x, in voxels from the grid's first corner. With a shape of 1, the
    projections of the one voxel are the rays' lengths in the box.
    """
    sizes = np.broadcast_to(shape, 3).astype(int)
    ratios = np.subtract(grid.shape if high is None else high, low) / sizes
    origin = grid.affine[:3] @ [*(ratios / 2 - 0.5 + low)[::-1], 1]
    return GridSpec(tuple(sizes.tolist()), ratios[::-1] * grid.spacing_mm, origin, grid.orientation)


def resample(values: NDArray, source: GridSpec, grid: GridSpec, **how: Any) -> NDArray:
    """Return values on another grid. Unless `how` tells SciPy otherwise, trilinear and holding the edges."""
    to_source = np.linalg.solve(source.affine, grid.affine)[np.ix_([2, 1, 0, 3], [2, 1, 0, 3])]
    return ndimage.affine_transform(
        values, to_source, 0, grid.shape, **{"order": 1, "mode": "nearest", **how}
    )


def cut_slabs(shape: tuple[int, ...], axis: int, thickness: int, first: int = 0) -> list[Box]:
    """Return the slabs across one axis of `shape`, from the plane `first` on."""
    whole = whole_box(shape)
    return [
        (*whole[:axis], slice(start, min(start + thickness, shape[axis])), *whole[axis + 1 :])
        for start in range(first, shape[axis], thickness)
    ]
