"""Views: a detector in the world, and the rays that reach its pixels."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from dpt._arguments import (
    Floats,
    checked_shape,
    finite_array,
    finite_tuple,
    positive_number,
    positive_tuple,
    whole_number,
)
from dpt.contracts import ContractError

# From the world of NIfTI, nanodrr and DiffDRR to dpt's. It is its own inverse.
RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
# Admits axes that were stored in FP32 or printed to six places.
_UNIT_TOLERANCE = 1e-5


def _unit_vector(name: str, value: ArrayLike) -> tuple[float, ...]:
    vector = finite_tuple(name, value, 3)
    length = float(np.linalg.norm(vector))
    if abs(length - 1) > _UNIT_TOLERANCE:
        raise ContractError(f"{name} is {vector}, of length {length:.7g}; a unit vector is needed")
    return vector


class _Detector(ABC):
    """What every kind of view offers, so that other code need not ask which kind it has."""

    #: Whether the rays are whole parallel lines, rather than segments from a source.
    parallel: ClassVar[bool] = False
    origin_mm: tuple[float, ...]
    u: tuple[float, ...]
    v: tuple[float, ...]
    spacing_mm: tuple[float, ...]
    shape: tuple[int, ...]

    def _place(
        self, origin_mm: ArrayLike, u: ArrayLike, v: ArrayLike, spacing_mm: ArrayLike, shape: tuple[int, ...]
    ) -> None:
        object.__setattr__(self, "origin_mm", finite_tuple("origin_mm", origin_mm, 3))
        object.__setattr__(self, "u", _unit_vector("u", u))
        object.__setattr__(self, "v", _unit_vector("v", v))
        object.__setattr__(self, "spacing_mm", positive_tuple("spacing_mm", spacing_mm, 2))
        object.__setattr__(self, "shape", checked_shape("shape", shape, ("rows", "columns"), "rays"))
        if abs(np.dot(self.u, self.v)) > 1 - _UNIT_TOLERANCE:
            raise ContractError(f"u is {self.u} and v is {self.v}; axes that are not parallel are needed")

    @property
    def pixels(self) -> int:
        """The number of pixels."""
        return self.shape[0] * self.shape[1]

    @property
    def centre_mm(self) -> Floats:
        """The middle of the detector in the world, (3,)."""
        return self.pixel_centre((self.shape[0] - 1) / 2, (self.shape[1] - 1) / 2)

    def bin(self, factor: int) -> Self:
        """Return the view whose pixels are blocks of `factor` x `factor` pixels, counted from pixel (0, 0).

        Rows and columns that do not fill a block are left out.
        """
        factor = whole_number("the binning factor", factor, most=min(self.shape))
        shape = (self.shape[0] // factor, self.shape[1] // factor)
        return self._resample((factor - 1) / 2, (factor - 1) / 2, shape, factor)

    def _resample(self, row: float, column: float, shape: tuple[int, ...], step: ArrayLike = 1) -> Self:
        """Return the view of `shape` that starts at a pixel of this one, with `step` times the pitch.

        `step` is one number, or two in the order of `spacing_mm`.
        """
        changes = {"origin_mm": self.pixel_centre(row, column), "u": self._tangent(column), "shape": shape}
        return replace(self, spacing_mm=np.multiply(self.spacing_mm, step), **changes)  # type: ignore[type-var]

    def _magnify(self, scale: float) -> Self:
        """Return the view with the same rays, whose detector is `scale` times as far from the source."""
        if self.parallel:
            return self
        changes = {
            "origin_mm": self._beam + scale * np.subtract(self.origin_mm, self._beam),
            "spacing_mm": scale * np.array(self.spacing_mm),
        }
        if self.curvature:
            changes["radius_mm"] = np.array(scale / self.curvature)
        return replace(self, **changes)  # type: ignore[type-var]

    def _tangent(self, column: float) -> Floats:
        """Return the unit vector along which the column index grows at `column`."""
        return np.array(self.u)

    @property
    def _across(self) -> Floats:
        """The unit vector along which the column index grows at the detector's middle."""
        return self._tangent((self.shape[1] - 1) / 2)

    @abstractmethod
    def _depth(self, points: Floats) -> Floats:
        """Return how far along their rays world points (..., 3) lie: 0 at the source and 1 on the detector.

        It is one over their magnification, so it is 1 throughout a parallel beam.
        """

    @property
    def curvature(self) -> float:
        """One over the radius of the rows, in 1/mm; 0 for a flat detector."""
        return 0.0

    @property
    @abstractmethod
    def _beam(self) -> tuple[float, ...]:
        """The source, or a parallel beam's direction."""

    def rays(self, row: ArrayLike, column: ArrayLike) -> tuple[Floats, Floats]:
        """Return the starts and directions (..., 3) in mm of the rays through pixels, which broadcast.

        A ray is `start + s * direction`: for s from 0 at the source to 1 at the pixel, or for any s if the
        beam is parallel.
        """
        pixels = self.pixel_centre(row, column)
        beams = np.broadcast_to(self._beam, pixels.shape).copy()
        return (pixels, beams) if self.parallel else (beams, pixels - beams)

    def pixel_centre(self, row: ArrayLike, column: ArrayLike) -> Floats:
        """Return the world position (..., 3) in mm. Rows and columns may be fractions, and broadcast."""
        along_u = np.asarray(column, dtype=np.float64)[..., None] * self.spacing_mm[0] * self.u
        along_v = np.asarray(row, dtype=np.float64)[..., None] * self.spacing_mm[1] * self.v
        return self.origin_mm + along_u + along_v

    def _solve(self, third_axis: ArrayLike, offsets: Floats) -> Floats:
        """Express world offsets in the basis (row step, column step, third_axis)."""
        steps = np.array([self.v, self.u]) * np.array(self.spacing_mm)[::-1, None]
        basis = np.vstack([steps, np.asarray(third_axis)])
        if np.linalg.matrix_rank(basis) < 3:
            raise ContractError("the view's rays lie in the detector's plane, so points have no image")
        return offsets @ np.linalg.inv(basis)


@dataclass(frozen=True, init=False)
class DetectorGeometry(_Detector):
    """A cone-beam view. Each ray is the finite segment from the source to a pixel centre.

    Args:
        source_mm: The source, in the world.
        origin_mm: The centre of pixel (0, 0).
        u: The unit vector along which the column index grows.
        v: The unit vector along which the row index grows. It need not be square to `u`.
        spacing_mm: (column pitch, row pitch).
        shape: (rows, columns).
    """

    source_mm: tuple[float, ...]
    origin_mm: tuple[float, ...]
    u: tuple[float, ...]
    v: tuple[float, ...]
    spacing_mm: tuple[float, ...]
    shape: tuple[int, ...]

    def __init__(
        self,
        source_mm: ArrayLike,
        origin_mm: ArrayLike,
        u: ArrayLike,
        v: ArrayLike,
        spacing_mm: ArrayLike,
        shape: tuple[int, ...],
    ) -> None:
        object.__setattr__(self, "source_mm", finite_tuple("source_mm", source_mm, 3))
        self._place(origin_mm, u, v, spacing_mm, shape)

    @property
    def _beam(self) -> tuple[float, ...]:
        return self.source_mm

    def _depth(self, points: Floats) -> Floats:
        normal = np.cross(self.u, self.v)
        return (points - self.source_mm) @ normal / (np.subtract(self.origin_mm, self.source_mm) @ normal)

    def project(self, points_mm: ArrayLike) -> Floats:
        """Return (row, column) of world points (..., 3); NaN for those not in front of the source."""
        source = np.array(self.source_mm)
        solved = self._solve(self.origin_mm - source, finite_array("points_mm", points_mm) - source)
        return solved[..., :2] / np.where(solved[..., 2:] > 0, solved[..., 2:], np.nan)


@dataclass(frozen=True, init=False)
class ParallelGeometry(_Detector):
    """A parallel-beam view. Each ray is the whole line through a pixel centre, on both its sides.

    `direction` is the beam's unit vector. The other arguments are those of `DetectorGeometry`.
    """

    parallel: ClassVar[bool] = True
    direction: tuple[float, ...]
    origin_mm: tuple[float, ...]
    u: tuple[float, ...]
    v: tuple[float, ...]
    spacing_mm: tuple[float, ...]
    shape: tuple[int, ...]

    def __init__(
        self,
        direction: ArrayLike,
        origin_mm: ArrayLike,
        u: ArrayLike,
        v: ArrayLike,
        spacing_mm: ArrayLike,
        shape: tuple[int, ...],
    ) -> None:
        object.__setattr__(self, "direction", _unit_vector("direction", direction))
        self._place(origin_mm, u, v, spacing_mm, shape)

    @property
    def _beam(self) -> tuple[float, ...]:
        return self.direction

    def _depth(self, points: Floats) -> Floats:
        return np.ones(points.shape[:-1])

    def project(self, points_mm: ArrayLike) -> Floats:
        """Return (row, column) of world points (..., 3)."""
        return self._solve(self.direction, finite_array("points_mm", points_mm) - self.origin_mm)[..., :2]


@dataclass(frozen=True, init=False)
class CylindricalGeometry(_Detector):
    """A cone-beam view whose rows are arcs of a cylinder, as in a medical CT scanner.

    The cylinder's axis is along `v`, and the detector curves toward the source, which may be off the axis.

    Args:
        source_mm: The source, in the world. Every column must face it with its hollow side.
        origin_mm: The centre of pixel (0, 0).
        u: The unit tangent there, along which the column index grows.
        v: The unit vector along which the row index grows.
        spacing_mm: (column pitch along the arc, row pitch).
        shape: (rows, columns).
        radius_mm: The cylinder's radius.
    """

    source_mm: tuple[float, ...]
    origin_mm: tuple[float, ...]
    u: tuple[float, ...]
    v: tuple[float, ...]
    spacing_mm: tuple[float, ...]
    shape: tuple[int, ...]
    radius_mm: float

    def __init__(
        self,
        source_mm: ArrayLike,
        origin_mm: ArrayLike,
        u: ArrayLike,
        v: ArrayLike,
        spacing_mm: ArrayLike,
        shape: tuple[int, ...],
        radius_mm: float,
    ) -> None:
        object.__setattr__(self, "source_mm", finite_tuple("source_mm", source_mm, 3))
        object.__setattr__(self, "radius_mm", positive_number("radius_mm", radius_mm))
        self._place(origin_mm, u, v, spacing_mm, shape)
        span = self._angle(self.shape[1] - 1)
        if span > 2 * np.pi:
            raise ContractError(
                f"radius_mm is {self.radius_mm:g}, so the columns span over a full turn; check its unit"
            )
        # The column that is nearest to the source is the first to turn its back on it.
        source = self._about_axis(np.array(self.source_mm))
        nearest = np.arctan2(source[0], -source[1]) % (2 * np.pi)
        self._require_facing(np.array([0, min(nearest, span), span]))

    def _require_facing(self, angles: Floats) -> None:
        source = self._about_axis(np.array(self.source_mm))
        if np.max(source[0] * np.sin(angles) - source[1] * np.cos(angles)) >= self.radius_mm:
            raise ContractError(
                f"a detector of radius {self.radius_mm:g} mm curls so far that some columns turn their backs "
                "on the source; a larger radius or fewer columns are needed"
            )

    @property
    def curvature(self) -> float:
        """One over the radius, in 1/mm."""
        return 1 / self.radius_mm

    @property
    def _beam(self) -> tuple[float, ...]:
        return self.source_mm

    def pixel_centre(self, row: ArrayLike, column: ArrayLike) -> Floats:
        """Return the world position (..., 3) in mm. Rows and columns may be fractions, and broadcast."""
        angle, (tangent, inward, _) = self._angle(column)[..., None], self._frame
        arc = self.radius_mm * (np.sin(angle) * tangent + 2 * np.sin(angle / 2) ** 2 * inward)
        return super().pixel_centre(row, 0) + arc

    def project(self, points_mm: ArrayLike) -> Floats:
        """Return (row, column) of world points (..., 3); NaN for those not in front of the source."""
        pixels, depths = self._trace(finite_array("points_mm", points_mm))
        return np.where(depths[..., None] > 0, pixels, np.nan)

    def _depth(self, points: Floats) -> Floats:
        return self._trace(points)[1]

    def _trace(self, points: Floats) -> tuple[Floats, Floats]:
        """Return the (row, column) at which the rays through points leave the cylinder, and `_depth`."""
        source = self._about_axis(np.array(self.source_mm))
        along = self._about_axis(points) - source
        distance = np.hypot(along[..., 0], along[..., 1])
        along /= np.where(distance > 0, distance, np.inf)[..., None]
        overlap, inside = along[..., :2] @ source[:2], self.radius_mm**2 - source[:2] @ source[:2]
        length = np.sqrt(np.maximum(overlap**2 + inside, 0)) - overlap
        # From a source outside, a ray may miss the cylinder. It ends as a tangent would, off the detector.
        length = np.maximum(length, np.sqrt(np.maximum(-inside, 1e-12)))
        hit = source + length[..., None] * along
        middle = self._angle((self.shape[1] - 1) / 2)
        turn = (np.arctan2(hit[..., 0], -hit[..., 1]) - middle + np.pi) % (2 * np.pi) - np.pi
        central_ray = self.radius_mm * np.array([np.sin(middle), -np.cos(middle)]) - source[:2]
        # A fan of over half a turn sees some of what lies behind its central ray.
        in_front = (along[..., :2] @ central_ray > 0) | (np.abs(turn) <= middle + self._angle(0.5))
        pixels = np.stack([hit[..., 2] / self.spacing_mm[1], (middle + turn) / self._angle(1)], axis=-1)
        return pixels, np.where(in_front, distance, -distance) / length

    def _angle(self, column: ArrayLike) -> Floats:
        return np.asarray(np.multiply(column, self.spacing_mm[0] / self.radius_mm))

    @cached_property
    def _frame(self) -> Floats:
        """The rows u, the unit normal toward the source, and v, at pixel (0, 0)."""
        normal = np.cross(self.u, self.v)
        side = -1 if normal @ np.subtract(self.source_mm, self.origin_mm) < 0 else 1
        return np.array([self.u, side * normal / np.linalg.norm(normal), self.v])

    def _about_axis(self, points: Floats) -> Floats:
        """Return world points in `_frame`, from the point of the axis that is level with row 0."""
        return (points - self.origin_mm) @ np.linalg.inv(self._frame) - (0, self.radius_mm, 0)

    def _tangent(self, column: float) -> Floats:
        angle, (tangent, inward, _) = self._angle(column), self._frame
        return np.cos(angle) * tangent + np.sin(angle) * inward

    def _resample(self, row: float, column: float, shape: tuple[int, ...], step: ArrayLike = 1) -> Self:
        if column and abs(np.dot(self.u, self.v)) > _UNIT_TOLERANCE:
            raise ContractError(
                "u is not square to v, and a skewed cylindrical detector cannot be cropped or binned"
            )
        # A view that started with its back to the source would curve the other way.
        self._require_facing(self._angle(column))
        return super()._resample(row, column, shape, step)


View = DetectorGeometry | ParallelGeometry | CylindricalGeometry


def make_views(
    parts: Iterable[Floats], shape: tuple[int, ...], *, parallel: bool, radius_mm: float | None
) -> tuple[View, ...]:
    """Return views from the constructors' first five arguments, as arrays with a row for each view.

    Directions must have been normalised. Views are checked as arrays where they can be, which is far quicker.
    """
    kind: Any = (
        ParallelGeometry if parallel else DetectorGeometry if radius_mm is None else CylindricalGeometry
    )
    arrays = list(parts)
    rows = list(zip(*(map(tuple, array.tolist()) for array in arrays), strict=True))
    if radius_mm is not None and not parallel:
        return tuple(kind(*row, shape, radius_mm) for row in rows)
    doubts = np.where(
        np.isfinite(np.hstack(arrays)).all(axis=1), np.abs(np.sum(arrays[2] * arrays[3], axis=1)), 2
    )
    # The most doubtful view goes through the checks.
    worst, names = kind(*rows[np.argmax(doubts)], shape), [field.name for field in fields(kind)]
    views = tuple(object.__new__(kind) for _ in rows)
    for view, row in zip(views, rows, strict=True):
        view.__dict__.update(zip(names, (*row, worst.shape), strict=True))
    return views


def views_of_any_shape(name: str, views: View | Iterable[View]) -> list[View]:
    """Check views that never share a launch, so their shapes may differ."""
    listed = list(views) if isinstance(views, Iterable) else [views]
    if not listed:
        raise ContractError(f"{name} is empty; at least one view is needed")
    for view in listed:
        if not isinstance(view, View):
            raise ContractError(
                f"{name} holds a {type(view).__name__}; a view, such as a DetectorGeometry, is needed"
            )
    return listed


def as_views(name: str, views: View | Iterable[View]) -> tuple[View, ...]:
    """Return one view or several of one shape as a tuple."""
    listed = views_of_any_shape(name, views)
    for index, view in enumerate(listed):
        if view.shape != listed[0].shape:
            raise ContractError(
                f"{name}[{index}] has shape {view.shape} but {name}[0] has {listed[0].shape}; "
                "views of one shape are needed"
            )
    return tuple(listed)
