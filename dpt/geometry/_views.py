"""Flat detectors in the world, lit by a point source or a parallel beam."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from dpt._arguments import (
    Floats,
    checked_shape,
    finite_array,
    finite_tuple,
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


class _Detector:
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
        return replace(  # type: ignore[type-var]
            self,
            origin_mm=self.pixel_centre((factor - 1) / 2, (factor - 1) / 2),
            spacing_mm=np.multiply(self.spacing_mm, factor),
            shape=(self.shape[0] // factor, self.shape[1] // factor),
        )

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

    def project(self, points_mm: ArrayLike) -> Floats:
        """Return (row, column) of world points (..., 3)."""
        return self._solve(self.direction, finite_array("points_mm", points_mm) - self.origin_mm)[..., :2]


View = DetectorGeometry | ParallelGeometry


def views_of_any_shape(name: str, views: View | Iterable[View]) -> list[View]:
    """Check views that never share a launch, so their shapes may differ."""
    listed = list(views) if isinstance(views, Iterable) else [views]
    if not listed:
        raise ContractError(f"{name} is empty; at least one view is needed")
    for view in listed:
        if not isinstance(view, View):
            raise ContractError(
                f"{name} holds a {type(view).__name__}; a DetectorGeometry or ParallelGeometry is needed"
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


def binned_view(view: View, factor: int) -> View:
    return view.bin(factor)
