"""Errors in the views: how the caller states them, and how they are undone.

A view that is out of place sees what the right view would see of an anatomy that has moved. So each view gets
six numbers that move the anatomy for it alone: along its axis, as a share of the distance from the source,
which changes the magnification; two ways across it, in mm; and three turns, in radians. Two more are an image
intensifier's pincushion and S distortion, which grow with the cube of the radius, as a share and in radians
at the middle of the detector's edge.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import block_diag
from scipy.ndimage import map_coordinates
from scipy.spatial.transform import Rotation

from dpt._arguments import Floats, finite_number
from dpt._registration.problem import make_poses
from dpt._registration.targets import Image, Target
from dpt.contracts import ContractError
from dpt.geometry import DetectorGeometry, View
from dpt.geometry._se3 import cross_matrix
from dpt.geometry._trajectory import Trajectory

NUMBERS = 8


@dataclass(frozen=True, kw_only=True)
class ViewErrors:
    """How well the views are calibrated: one sigma of each view's own error.

    The defaults suit nominal distances, such as those in a DICOM file.

    Attributes:
        distances: Of the distances from the source to the detector and to the isocentre, as a share of each.
        shift_mm: Of the view's place across its beam, along each axis, measured at the anatomy.
        angle_deg: Of the view's direction, about each axis.
    """

    distances: float = 0.005
    shift_mm: float = 0.0
    angle_deg: float = 0.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if finite_number(name, value) < 0:
                raise ContractError(f"{name} is {value:g}; an error that is not negative is needed")
        if self.distances > 0.2:
            raise ContractError(f"distances is {self.distances:g}; a share is needed, such as 0.02 for 2%")


def beam_axes(view: View, point: Floats) -> tuple[Floats, float]:
    """Return unit rows along and across the view's axis, and the point's distance along it from the source.

    A parallel beam has no source, and its distance is 0.
    """
    axis = np.array(view._beam) if view.parallel else np.cross(view._across, view.v)
    axis = axis / np.linalg.norm(axis)
    distance = 0.0 if view.parallel else float((point - view._beam) @ axis)
    axis = -axis if distance < 0 else axis
    across = np.cross(axis, view.v) / np.linalg.norm(np.cross(axis, view.v))
    return np.array([axis, across, np.cross(axis, across)]), abs(distance)


def distortion_modes(view: View, places: Floats) -> Floats:
    """Return (..., 2, 3): how each distortion moves the image at world points (..., 3) of the detector."""
    offsets, normal = places - view.centre_mm, np.cross(view.u, view.v)
    radius = np.multiply(view.shape[::-1], view.spacing_mm).min() / 2
    squares = np.square(offsets).sum(axis=-1) / radius**2 * (view.curvature == 0)
    return squares[..., None, None] * np.stack([offsets, np.cross(normal, offsets)], axis=-2)


def undistort(images: Sequence[Image], view: View, distortion: Sequence[float] | Floats) -> list[Image]:
    """Return a view's images as they would be without its two distortions, and 0 where they show nothing."""
    pixels = np.indices(view.shape, np.float32)
    moves = np.asarray(distortion) @ distortion_modes(view, view.pixel_centre(*pixels))
    axes = np.array([view.v, view.u]) * np.array(view.spacing_mm)[::-1, None]
    pixels += np.moveaxis(moves @ np.linalg.pinv(axes), -1, 0)
    return [map_coordinates(image, pixels, order=1) for image in images]


@dataclass(frozen=True)
class Correction:
    """Views as they were stated, and by how much they are off.

    Attributes:
        sigmas: One sigma of each of a view's first six numbers, as stated.
        numbers: (V, NUMBERS).
        centre: The world point about which the views turn, and at which their distances are measured.
    """

    stated: Sequence[View]
    sigmas: Floats
    numbers: Floats
    centre: Floats

    @property
    def views(self) -> list[View]:
        return [
            self._move(index) if own[:6].any() else self.stated[index]
            for index, own in enumerate(self.numbers)
        ]

    def _shifts(self, index: int) -> Floats:
        """Return (3, 3), from a view's first three numbers to a shift in the world."""
        axes, distance = beam_axes(self.stated[index], self.centre)
        return axes.T * (distance, 1, 1)

    def _move(self, index: int) -> View:
        turn = Rotation.from_rotvec(self.numbers[index, 3:6]).as_matrix()
        shift = self._shifts(index) @ self.numbers[index, :3] + self.centre - turn @ self.centre
        return Trajectory.of(self.stated[index]).move(make_poses(turn, shift))[0]

    def view_steps(self, index: int, pose: Floats) -> Floats:
        """Return (6, 6), from a view's first six numbers to a step from a centred pose."""
        world = block_diag(self._shifts(index), np.eye(3))
        world[:3, 3:] = cross_matrix(self.centre - pose[:3, 3])
        return block_diag(pose[:3, :3].T, pose[:3, :3].T) @ world

    def apply(self, targets: Sequence[Target]) -> list[Target]:
        """Return targets of the stated views with their faults undone."""
        corrected = []
        for target, view, own in zip(targets, self.views, self.numbers[:, 6:], strict=True):
            image, weights = target.image, target.weights
            if own.any():
                image, weights = undistort((image, weights), view, own)
                weights = (weights > 0.999).astype(np.float32)
            corrected.append(Target(image, weights, view))
        return corrected

    def describe(self) -> str:
        """Say what was found to be off, leaving out what is too small to matter."""
        scales, shifts, turns, distortions = np.split(self.numbers, (1, 3, 6), axis=1)
        # Only their differences were measured.
        apart_mm = np.linalg.norm(shifts, axis=1).max()
        apart_deg = np.degrees(np.linalg.norm(np.ptp(turns, axis=0)))
        parts = [
            f"magnification {', '.join(f'{1 / (1 + one) - 1:+.1%}' for one in scales.flat)}"
            * bool(scales.any()),
            f"up to {apart_mm:.1f} mm aside" * bool(apart_mm > 0.05),
            f"turned by {apart_deg:.1f} degrees" * bool(apart_deg > 0.05),
            f"distortion up to {np.linalg.norm(distortions, axis=1).max():.1%}" * bool(distortions.any()),
        ]
        return "; ".join(filter(None, parts))


def with_perspective(view: View, centre: Floats, change: float) -> View:
    """Move the source `change` further from `centre`, and the detector so that the magnification stays."""
    if not isinstance(view, DetectorGeometry):
        return view
    (axis, *_), distance = beam_axes(view, centre)
    beyond = (view.origin_mm - centre) @ axis
    source, origin = view.source_mm - change * distance * axis, view.origin_mm + change * beyond * axis
    return replace(view, source_mm=source, origin_mm=origin)
