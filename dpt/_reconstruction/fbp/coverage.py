"""What the detector does not reach: voxels outside the field of view, and matter past its sides."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dpt._arguments import Floats, ceil_div
from dpt._reconstruction.boxes import Box
from dpt._scan import BLOCK_PIXELS, Images, Stack
from dpt.geometry._axis import Axis
from dpt.geometry._trajectory import Trajectory
from dpt.geometry._vectors import dots
from dpt.volumes import GridSpec

_SURVEYED_VIEWS, _SURVEYED_ROWS = 12, 16
# Rows of fewer columns are not continued.
FEWEST_COLUMNS = 8
# An edge is covered where its depth is this share of the object's and so many times the noise.
_LEAST_DEPTH, _LEAST_SIGMAS = 0.1, 5
# A holder or a stray pixel covers less than this share of an edge.
_LEAST_COVER = 0.05
# Inside a wall the depths fall to under this share of its own. A rod in its place would lower all values.
_WALL_SHARE = 0.55
# The slope at an edge is taken over this share of the columns.
_SLOPE_SHARE = 0.05
# Views that were not surveyed may be deeper at their edges by this factor.
_SPARE_DEPTH = 1.1


class FieldOfView:
    """A body of revolution, made of parts.

    A part has `p * radius + q * height <= d` for each (p, q, d) of its `bounds`, (parts, bounds, 3). Heights
    are counted from the axis's centre. A part's first bound is that of its fan, (1, 0, radius).
    No part reaches past `radius_mm`.

    Attributes:
        disc: (2, 4), from a voxel's indices to a vector that is longer than 1 outside the widest part.
    """

    def __init__(self, axis: Axis, bounds: Floats, grid: GridSpec, radius_mm: float) -> None:
        bounds[:, 0, 2] = np.minimum(bounds[:, 0, 2], radius_mm)
        self._bounds, self._to_frame = bounds, (axis.frame @ grid.affine)[:3]
        self.disc = self._to_frame[:2] / bounds[:, 0, 2].max()

    def _locate(self, box: Box, side: int) -> Floats:
        """Return a coordinate of a box's voxels. It leaves out the indices that it does not depend on."""
        *steps, start = self._to_frame[side]
        terms = (
            step * index for step, index in zip(steps, np.ogrid[box][::-1], strict=True) if abs(step) > 1e-9
        )
        return sum(terms, np.full((1, 1, 1), start))

    def clear_outside(self, values: NDArray, box: Box) -> NDArray:
        """Set the voxels of a box that lie outside to zero, and return its values."""
        count, squares = max(BLOCK_PIXELS // values[0].size, 1), None
        for first in range(0, len(values), count):
            some, start = values[first : first + count], box[0].start + first
            planes = (slice(start, start + len(some)), *box[1:])
            if squares is None or np.abs(self._to_frame[:2, 2]).max() > 1e-9:
                squares = (self._locate(planes, 0) ** 2 + self._locate(planes, 1) ** 2).astype(np.float32)
            z = self._locate(planes, 2)
            radii = np.max(
                [np.min([(d - q * z) / max(p, 1e-9) for p, q, d in part], 0) for part in self._bounds], 0
            )
            np.copyto(some, False, where=squares > np.float32(radii * np.abs(radii)))
        return values


def bound_rows(views: Trajectory, centre: Floats) -> Floats:
    """Return the two bounds of `FieldOfView` within which all views of a circle see a voxel.

    The edge rows are held for one row more, as they are when they are back-projected.
    """
    ends = views.points(np.array([[-1], [views.rows]]), views.image_of(views.axis.centre)[1])
    rays = views.rays_to(ends)
    slopes = rays @ views.axis.direction / dots(rays, views.inward)
    heights = (ends - centre) @ views.axis.direction - slopes * dots(ends - views.axis.centre, views.inward)
    heights, slopes = np.median(heights, axis=1), np.abs(np.median(slopes, axis=1))
    signs = np.sign(heights - heights.mean())
    return np.column_stack([slopes, signs, signs * heights])


class Overhang(NamedTuple):
    """How an object reaches past one side of the detector, taken as a uniform rod about the axis.

    Attributes:
        distance: From the axis to that side, in columns.
        half_chord: The rod's half chord in columns, per unit of depth.
        columns: The most that a row is continued by.
    """

    distance: float = 1.0
    half_chord: float = 0.0
    columns: int = 0

    def continue_rows(self, edges: NDArray) -> NDArray:
        """Return the depths outward from edge pixels (..., 1), as the chords of their rods fall."""
        beyond = np.arange(1, self.columns + 1, dtype=np.float32)
        places = beyond * (beyond + 2 * self.distance)
        ends = np.clip(np.square(self.half_chord * edges), 1, places.max(initial=1))
        return edges * np.sqrt(np.maximum(1 - places / ends, 0))


def _count_falling(lines: NDArray, least: float, near: int) -> int:
    """Return how many columns of (views, rows, columns) show how the object ends past the first: 0 if none.

    At a collimator, or short of a tube's wall, the rows always rise to their end. Within that wall they fall
    again, as the chords of a rod do.
    """
    profile = lines.mean(axis=(0, 1))
    lowest = int(profile[: len(profile) // 2].argmin())
    if lines[..., 0].mean(axis=1).min() <= least or profile[lowest] >= _WALL_SHARE * profile[0]:
        return near
    peak = int(profile[:lowest].argmax())
    return min(peak + 1, near) if profile[peak] > profile[0] + least else 0


def measure_overhangs(depths: Images, rows: range, axis_columns: Floats, are_open: NDArray) -> list[Overhang]:
    """Return the overhangs past the first column and past the last, from a few views.

    The rod's attenuation is that at which its chords fall as the depths do at the edge, in the steeper views,
    where least else lies behind it. Only the edges that `are_open`, (2, V), count.
    """
    views = np.unique(np.linspace(0, len(depths) - 1, _SURVEYED_VIEWS).astype(int))
    step, columns = ceil_div(len(rows), _SURVEYED_ROWS), depths.shape[2]
    overhangs, near = [Overhang(), Overhang()], max(round(_SLOPE_SHARE * columns), 3)
    if columns < FEWEST_COLUMNS:
        return overhangs
    images = Stack.of(depths)[views, rows.start + step // 2 : rows.stop : step].astype(float)
    # For Gaussian noise, the median size of a second difference is 1.65 standard deviations.
    noise = np.median(np.abs(np.diff(images, 2))) / 1.65
    least = max(_LEAST_DEPTH * np.quantile(images, 0.99), _LEAST_SIGMAS * noise, 0)
    for side, distances in enumerate((axis_columns, columns - 1 - axis_columns)):
        lines = images[are_open[side, views], :, :: 1 - 2 * side]
        covered = np.minimum(lines[..., 0], lines[..., near - 1]) > least
        is_covered = covered.sum() > _LEAST_COVER * np.count_nonzero(lines.max(axis=2) > least)
        if is_covered and (count := _count_falling(lines, least, near)):
            distance = float(np.clip(np.median(distances[are_open[side]]), 4, columns))
            pairs = zip(lines, covered, strict=True)
            squares = np.array(
                [np.mean(line[rows, :count] ** 2, axis=0) for line, rows in pairs if rows.any()]
            )
            falls = -np.polyfit((distance - np.arange(count)) ** 2, squares.T, 1)[0]
            # Rows that rise lead to a tube's wall, which is the nearer the steeper they are. A level row is
            # taken for a rod of a little over twice the field's radius.
            fall = max(abs(np.quantile(falls, 0.75)), squares[:, 0].mean() / (4 * distance**2))
            half_chord = fall**-0.5
            reach = math.hypot(distance, _SPARE_DEPTH * half_chord * lines[..., 0].max()) - distance
            overhangs[side] = Overhang(distance, float(half_chord), min(int(reach), columns))
        elif np.mean(np.abs(lines[..., 0].sum(axis=0)) > least * len(lines)) > _LEAST_COVER:
            # A wall, or a flawed column. The row falls to zero at once.
            overhangs[side] = Overhang(columns=1)
    return overhangs


def extend_rows(depths: Images, first: Overhang, last: Overhang) -> Stack:
    def extend(block: NDArray, *_: slice) -> NDArray:
        before, after = first.continue_rows(block[..., :1]), last.continue_rows(block[..., -1:])
        return np.concatenate([before[..., ::-1], block, after], axis=-1)

    return Stack.of(depths).map_rows(extend, widening=first.columns + last.columns)
