"""The views of a scan as arrays."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpt._arguments import Floats
from dpt.contracts import ContractError
from dpt.geometry._axis import Arc, Axis, fit_axis, measure_play
from dpt.geometry._axis import UnfitTrajectoryError as UnfitTrajectoryError
from dpt.geometry._packing import pack_views
from dpt.geometry._steps import views_from_steps
from dpt.geometry._vectors import across, dots, lengths, normalise
from dpt.geometry._views import View, as_views

# A flat detector's width grows as the tangent of the fan angle: here it has three times the columns.
_WIDEST_FAN = np.radians(75)


@dataclass(frozen=True, eq=False, repr=False)
class Trajectory(Sequence[View]):
    """Views of one shape, as arrays. It serves wherever a sequence of views does.

    Attributes:
        vectors: (V, 4, 3) in mm: the source (or a parallel beam's direction), the centre of pixel (0, 0), the
            column step and the row step. A cylinder's column step is its tangent at that pixel.
        shape: (rows, columns).
        are_parallel: (V,), which of the beams are parallel.
        curvatures: (V,), one over a cylindrical detector's radius in mm, and 0 for a flat one.
        pinned_axis: Stands for the fitted axis, here and in the trajectories that are made from this one.
    """

    vectors: Floats
    shape: tuple[int, ...]
    are_parallel: NDArray[np.bool_]
    curvatures: Floats
    pinned_axis: Axis | None = None
    # Views are slow to make, and those that were given keep their bits, which a checkpoint's identity needs.
    _views: dict[int, View] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, views: View | Iterable[View]) -> Trajectory:
        if isinstance(views, Trajectory):
            return views
        listed = as_views("views", views)
        are_parallel, curvatures = np.array([(view.parallel, view.curvature) for view in listed]).T
        made = cls(pack_views(listed).reshape(-1, 4, 3), listed[0].shape, are_parallel > 0, curvatures)
        made._views.update(enumerate(listed))
        return made

    def __len__(self) -> int:
        return len(self.vectors)

    def __iter__(self) -> Iterator[View]:
        return iter(self._list_views(range(len(self))))

    def _list_views(self, indices: Sequence[int]) -> list[View]:
        missing = (index for index in indices if index not in self._views)
        for (parallel, curvature), run in groupby(
            missing, lambda i: (self.are_parallel[i], self.curvatures[i])
        ):
            some, radius = list(run), 1 / curvature if curvature else None
            made = views_from_steps(self.vectors[some], self.shape, parallel=parallel, radius_mm=radius)
            self._views.update(zip(some, made, strict=True))
        return [self._views[index] for index in indices]

    @overload
    def __getitem__(self, chosen: int) -> View: ...
    @overload
    def __getitem__(self, chosen: slice | Sequence[int] | NDArray) -> Trajectory: ...
    def __getitem__(self, chosen: int | slice | Sequence[int] | NDArray) -> View | Trajectory:
        if isinstance(chosen, int | np.integer):
            return self._list_views([range(len(self))[chosen]])[0]
        kept = np.arange(len(self))[chosen]
        names = ("vectors", "are_parallel", "curvatures")
        part = replace(self, **{name: getattr(self, name)[kept] for name in names})
        part._views.update((new, self._views[old]) for new, old in enumerate(kept) if old in self._views)
        return part

    @property
    def parallel(self) -> bool:
        if self.are_parallel.any() != self.are_parallel.all():
            raise UnfitTrajectoryError("the views mix cone and parallel beams")
        return bool(self.are_parallel[0])

    @property
    def curved(self) -> bool:
        return bool(self.curvatures.any())

    @property
    def rows(self) -> int:
        return self.shape[0]

    @property
    def columns(self) -> int:
        return self.shape[1]

    @property
    def beams(self) -> Floats:
        return self.vectors[:, 0]

    @property
    def origins(self) -> Floats:
        return self.vectors[:, 1]

    @property
    def column_steps(self) -> Floats:
        return self.vectors[:, 2]

    @property
    def row_steps(self) -> Floats:
        return self.vectors[:, 3]

    def _follow_row(self, column: ArrayLike) -> tuple[Floats, Floats]:
        """Return the way from column 0 to `column`, and the column step there."""
        columns, steps = np.asarray(column)[..., None], self.column_steps
        if not self.curved:
            return columns * steps, steps
        pitches, normals = lengths(steps)[:, None], normalise(np.cross(steps, self.row_steps))
        normals *= np.sign(dots(normals, self.beams - self.origins))[:, None] * pitches
        turns = columns * pitches * self.curvatures[:, None]
        chords = (
            columns * np.sinc(turns / (2 * np.pi)) * (np.cos(turns / 2) * steps + np.sin(turns / 2) * normals)
        )
        return chords, np.cos(turns) * steps + np.sin(turns) * normals

    def points(self, row: ArrayLike, column: ArrayLike) -> Floats:
        """Return the world positions (..., V, 3) of pixels, whose indices broadcast with (V,)."""
        return self.origins + np.asarray(row)[..., None] * self.row_steps + self._follow_row(column)[0]

    def rays_to(self, points: Floats) -> Floats:
        """Return the unit vectors along which each view's beam meets points (..., V, 3)."""
        return normalise(np.where(self.are_parallel[:, None], self.beams, points - self.beams))

    @property
    def middles(self) -> Floats:
        return self.points((self.rows - 1) / 2, (self.columns - 1) / 2)

    @property
    def central_rays(self) -> Floats:
        return self.rays_to(self.middles)

    def matrices(self) -> Floats:
        """Return (V, 3, 4), from the world to (column * depth, row * depth, depth).

        Depth is 1 on the detector and 0 at the source; in a parallel beam it is 1 everywhere.
        """
        if self.curved:
            raise UnfitTrajectoryError("the detector is curved, and a flat one is needed")
        third = self.beams if self.parallel else self.origins - self.beams
        bases = np.stack([self.column_steps, self.row_steps, third], axis=-1)
        flat = np.flatnonzero(np.abs(np.linalg.det(normalise(bases.swapaxes(1, 2)))) < 1e-14)
        if flat.size:
            raise ContractError(f"the rays of view {flat[0]} lie in its detector's plane")
        inverse = np.linalg.inv(bases)
        anchors = self.origins if self.parallel else self.beams
        matrices = np.concatenate([inverse, -inverse @ anchors[:, :, None]], axis=-1)
        if self.parallel:
            matrices[:, 2] = (0, 0, 0, 1)
        return matrices

    def _trace(self, points: Floats) -> tuple[Floats, Floats]:
        """Return the (row, column), (V, N, 2), and the depths (V, N) of points (N, 3) or (V, N, 3)."""
        if self.curved:
            pairs = list(zip(self, np.broadcast_to(points, (len(self), *points.shape[-2:])), strict=True))
            pixels, depths = [v.project(own) for v, own in pairs], [v._depth(own) for v, own in pairs]
            return np.array(pixels), np.array(depths)
        matrices = self.matrices().swapaxes(1, 2)
        scaled = points @ matrices[:, :3] + matrices[:, 3:]
        return scaled[..., 1::-1] / np.where(scaled[..., 2:] > 0, scaled[..., 2:], np.nan), scaled[..., 2]

    def project(self, points: Floats) -> Floats:
        """Return (V, N, 2), the row and the column of points (..., N, 3); NaN behind the source."""
        return self._trace(points)[0]

    def image_of(self, point: Floats) -> tuple[Floats, Floats, Floats]:
        """Return the row, the column and the depth of the middle of the scan in each view."""
        pixels, depths = self._trace(np.reshape(point, (1, 3)))
        if (depths <= 0).any():
            raise UnfitTrajectoryError(
                f"view {np.argmax(depths <= 0)} looks away from the middle of the scan"
            )
        return pixels[:, 0, 0], pixels[:, 0, 1], depths[:, 0]

    def with_vectors(self, vectors: Floats) -> Trajectory:
        return replace(self, vectors=vectors)

    def crop(self, row: ArrayLike, column: ArrayLike, shape: tuple[int, ...] | None = None) -> Trajectory:
        """Return the views that start at a pixel of these. A fraction slides a detector along itself."""
        vectors = self.vectors.copy()
        vectors[:, 1], vectors[:, 2] = self.points(row, column), self._follow_row(column)[1]
        return replace(self, vectors=vectors, shape=shape or self.shape)

    def bin(self, down: int, across: int) -> Trajectory:
        """Return the views whose pixels are blocks of these. Pixels that fill no block are left out."""
        binned = self.crop((down - 1) / 2, (across - 1) / 2, (self.rows // down, self.columns // across))
        return binned.with_vectors(binned.vectors * np.array([1, 1, across, down])[:, None])

    def transpose(self) -> Trajectory:
        """Return flat views with their rows and columns swapped."""
        axis = self.pinned_axis and replace(self.pinned_axis, transposed=not self.pinned_axis.transposed)
        return replace(self, vectors=self.vectors[:, [0, 1, 3, 2]], shape=self.shape[::-1], pinned_axis=axis)

    def transform(self, rotations: Floats, translations: ArrayLike = (0, 0, 0)) -> Trajectory:
        """Return the views turned about the origin and then translated, all alike or each by its own."""
        vectors = self.vectors @ np.swapaxes(rotations, -1, -2)
        shifts = np.asarray(translations, np.float64)
        vectors[:, 0] += ~self.are_parallel[:, None] * shifts
        vectors[:, 1] += shifts
        return self.with_vectors(vectors)

    def move(self, poses: Floats) -> Trajectory:
        """Return the views of a still object that show what these show of it at poses (..., 4, 4)."""
        inverses = np.linalg.inv(poses).astype(np.float64)
        return self.transform(inverses[..., :3, :3], inverses[..., :3, 3])

    def flatten(self) -> Trajectory:
        """Return flat views with the sources, fans and rows of cylindrical ones, and no coarser pixels.

        On a round orbit they face the axis. The cylinder's corners reach above and below them, but see
        only voxels that other views miss. Flat views are returned as they are.
        """
        if not self.curved:
            return self
        if not self.curvatures.all():
            raise UnfitTrajectoryError("the views mix flat and cylindrical detectors")
        columns, down = np.linspace(-0.5, self.columns - 0.5, 17), normalise(self.row_steps)
        rays = self.points(0, columns[:, None]) - self.beams
        level = normalise(across(rays, down))
        normals = normalise(across(self.inward if self.axis.is_round else level[0] + level[-1], down))
        if dots(level, normals).min() < np.cos(_WIDEST_FAN):
            raise UnfitTrajectoryError(
                f"the cylindrical detector reaches over {np.degrees(_WIDEST_FAN):.0f} degrees to one side of "
                "the beam, too far to be rebinned to a flat one"
            )
        # Each plane touches its cylinder. Row 0 keeps the height that it has there, and is straight.
        depths = dots(rays, normals)
        hits = across(rays * (depths.max(axis=0) / depths)[..., None], down)
        heights = np.take_along_axis(dots(rays, down), depths.argmax(axis=0)[None], axis=0).T
        pitches = lengths(np.diff(hits, axis=0)).min(axis=0) / (columns[1] - columns[0])
        count = math.ceil((lengths(hits[-1] - hits[0]) / pitches).max() - 1e-6)
        steps = (hits[-1] - hits[0]) / count
        origins = self.beams + hits[0] + heights * down + steps / 2
        vectors = np.stack([self.beams, origins, steps, self.row_steps], axis=1)
        return replace(self, vectors=vectors, shape=(self.rows, count), curvatures=np.zeros(len(self)))

    @cached_property
    def axis(self) -> Axis:
        return self.pinned_axis or fit_axis(self)

    def along_orbit(self) -> Trajectory:
        """Return flat views with their columns counted across the axis, which is pinned."""
        pinned = replace(self, pinned_axis=self.axis)
        return pinned.transpose() if self.axis.transposed else pinned

    def upright(self) -> Trajectory:
        """Return `along_orbit` in the axis's frame, so that the views turn about z, round the origin."""
        views, frame = self.along_orbit(), self.axis.frame
        axis = replace(views.axis, direction=np.array([0.0, 0.0, 1.0]), centre=np.zeros(3))
        return replace(views.transform(frame[:3, :3], frame[:3, 3]), pinned_axis=axis)

    def from_upright(self, upright: Trajectory) -> Trajectory:
        """Undo `upright` for views that were made from its result."""
        views = replace(upright.move(self.axis.frame), pinned_axis=None)
        return views.transpose() if self.axis.transposed else views

    @cached_property
    def inward(self) -> Floats:
        """For each view, the unit vector from the source towards the axis, square to it."""
        return normalise(across(self.rays_to(self.axis.centre), self.axis.direction))

    @cached_property
    def sideways(self) -> Floats:
        """For each view, the unit vector of positive fan coordinates."""
        return np.cross(self.axis.direction, self.inward)

    @cached_property
    def angles(self) -> Floats:
        """The views' angles, right-handed about the axis, from -pi to pi."""
        x, y = self.axis.frame[:2, :3] @ self.inward.T
        return np.arctan2(y, x)

    @cached_property
    def radii(self) -> Floats:
        """The sources' distances from the axis."""
        return dots(self.axis.centre - self.beams, self.inward)

    @cached_property
    def heights(self) -> Floats:
        """How far the sources, or a parallel beam's detectors, lie along the axis from its centre."""
        return ((self.middles if self.parallel else self.beams) - self.axis.centre) @ self.axis.direction

    def split_circles(self) -> list[NDArray] | None:
        """Return the views of each circle about the axis, lowest first; None if they are not on circles."""
        if self.axis.sways or not self.axis.irregularity:
            return [np.arange(len(self))]
        play, order = measure_play(self, self.axis.transposed), np.argsort(self.heights)
        play *= 1 if self.parallel else self.radii.mean() / lengths(self.middles - self.beams).mean()
        circles = np.split(order, np.flatnonzero(np.diff(self.heights[order]) > play) + 1)
        are_level = all(len(circle) > 2 and np.ptp(self.heights[circle]) <= 2 * play for circle in circles)
        return [np.sort(circle) for circle in circles] if are_level and self.axis.is_round else None

    @cached_property
    def arc(self) -> Arc:
        return Arc.of(self.angles)

    @cached_property
    def pixel_mm(self) -> Floats:
        """The size of a pixel at the middle of the scan, (column pitch, row pitch)."""
        return np.median(lengths(self.vectors[:, 2:]) * self.image_of(self.axis.centre)[2][:, None], axis=0)

    def fan_coordinates(self, points: Floats) -> Floats:
        """Return the fan angles of the rays to points (..., V, 3), or parallel rays' offsets in mm.

        The ray at (angle, fan) is the ray at (angle + pi + 2 fan, -fan); in a parallel beam, at
        (angle + pi, -fan).
        """
        if self.parallel:
            return dots(points - self.axis.centre, self.sideways)
        return np.arctan2(dots(points - self.beams, self.sideways), dots(points - self.beams, self.inward))

    def middle_row(self) -> Floats:
        """For each view, the row nearest to the plane of the orbit; a column, if the axis is transposed."""
        side = int(self.axis.transposed)
        return np.clip(self.image_of(self.axis.centre)[side], 0, self.shape[side] - 1)

    def fan_edges(self, margin: float = 0.5) -> Floats:
        """Return the fan coordinates (2, V) of the ends of that row, `margin` past their pixels' centres."""
        side = int(self.axis.transposed)
        ends = np.array([[-margin], [self.shape[1 - side] - 1 + margin]])
        return self.fan_coordinates(self.points(*(self.middle_row(), ends)[:: 1 - 2 * side]))
