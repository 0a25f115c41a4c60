"""Boxes of voxels in a grid, such as slabs."""

import numpy as np
from numpy.typing import NDArray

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


def one_voxel(grid: GridSpec) -> GridSpec:
    """Return the grid's box as one voxel, whose projections are the rays' lengths in it."""
    return GridSpec(
        (1, 1, 1), np.multiply(grid.spacing_mm, grid.shape[::-1]), grid.centre_mm, grid.orientation
    )


def cut_slabs(shape: tuple[int, ...], axis: int, thickness: int, first: int = 0) -> list[Box]:
    """Return the slabs across one axis of `shape`, from the plane `first` on."""
    whole = whole_box(shape)
    return [
        (*whole[:axis], slice(start, min(start + thickness, shape[axis])), *whole[axis + 1 :])
        for start in range(first, shape[axis], thickness)
    ]
