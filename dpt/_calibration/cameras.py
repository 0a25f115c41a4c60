"""Views as arrays in the frame of their scan, and the changes that calibration makes to them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.spatial.transform import Rotation

from dpt._arguments import Floats
from dpt._reconstruction.orbit import Detectors, UnfitTrajectoryError, dots, fit_orbit, normalise
from dpt.geometry import View, pack_views

#: The errors that all views share. A shift is in the pixels of the scan, and the others are in radians.
SHIFT, ROLL, TILT, SLANT = range(4)
_UP = np.array([0.0, 0.0, 1.0])


def _turn(vectors: Floats, rotation_vectors: Floats) -> Floats:
    """Turn each view's vectors (V, n, 3) by its own rotation (V, 3)."""
    return vectors @ Rotation.from_rotvec(-rotation_vectors).as_matrix()


@dataclass(frozen=True)
class Cameras:
    """Flat views that turn about the z axis, near the origin. Their columns are counted across the axis.

    Attributes:
        vectors: (V, 4, 3): the source or the beam's direction, pixel (0, 0), the column step, the row step.
        shape: (rows, columns).
        curved: Whether they stand for cylindrical views, which can only follow them as rigid bodies.
    """

    vectors: Floats
    shape: tuple[int, ...]
    parallel: bool
    curved: bool

    def __len__(self) -> int:
        return len(self.vectors)

    def __getitem__(self, chosen: NDArray | slice) -> Cameras:
        return replace(self, vectors=self.vectors[chosen])

    @property
    def detectors(self) -> Detectors:
        beams, origins, column_steps, row_steps = self.vectors.swapaxes(0, 1)
        return Detectors(self.parallel, beams, origins, column_steps, row_steps, *self.shape)

    @property
    def inward(self) -> Floats:
        """For each view, the direction of the ray through the origin."""
        return normalise(self.vectors[:, 0] if self.parallel else -self.vectors[:, 0])

    @property
    def sideways(self) -> Floats:
        return normalise(np.cross(_UP, self.inward))

    @property
    def angles(self) -> Floats:
        return np.arctan2(self.inward[:, 1], self.inward[:, 0])

    @property
    def pixel_mm(self) -> Floats:
        """The size of a pixel at the origin, (across, down)."""
        scales = self.detectors.image_of(np.zeros(3))[2]
        return np.median(np.linalg.norm(self.vectors[:, 2:], axis=-1) * scales[:, None], axis=0)

    def project(self, points: Floats) -> Floats:
        """Return (V, N, 2), the column and the row of points (N, 3)."""
        matrices = self.detectors.matrices()
        scaled = points @ matrices[:, :, :3].swapaxes(1, 2) + matrices[:, None, :, 3]
        return scaled[..., :2] / scaled[..., 2:]

    def bin(self, down: int, across: int) -> Cameras:
        vectors = self.vectors * np.array([1, 1, across, down])[:, None]
        vectors[:, 1] = self.detectors.points((down - 1) / 2, (across - 1) / 2)
        return replace(self, vectors=vectors, shape=(self.shape[0] // down, self.shape[1] // across))

    def move(self, twists: Floats) -> Cameras:
        """Return the views of a still object that show what these show of a moving one.

        Args:
            twists: (V, 6): the object is turned by the last three, a rotation vector, and then translated.
        """
        is_point = np.array([not self.parallel, True, False, False])[:, None]
        return replace(self, vectors=_turn(self.vectors - is_point * twists[:, None, :3], -twists[:, 3:]))

    def rotate(self, rotation_vectors: Floats) -> Cameras:
        return replace(self, vectors=_turn(self.vectors, rotation_vectors))

    def reverse(self) -> Cameras:
        """Return the views of a scan that turns the other way from its first view."""
        return self.rotate(2 * (self.angles[0] - self.angles)[:, None] * _UP)

    def adjust(self, errors: ArrayLike) -> Cameras:
        """Return the views with the four errors. Only the shift moves the origin's image."""
        shift, roll, tilt, slant = np.asarray(errors, float)
        detectors, inward = self.detectors, self.inward
        across, down = normalise(detectors.column_steps), normalise(detectors.row_steps)
        # With these signs, each angle means the same on the image whichever way the detector is mounted.
        normals = normalise(np.cross(across, down))
        facing = np.sign(dots(normals, inward))[:, None]
        towards_top = -np.sign(down[:, 2:]) * _UP
        pivots = detectors.points(*detectors.image_of(np.zeros(3))[:2])
        plane = self.vectors[:, 1:].copy()
        if self.curved:
            # A cylinder slides along its arc, which is a turn about the source.
            steps = detectors.column_steps / np.linalg.norm(pivots - detectors.beams, axis=1, keepdims=True)
            pivots = detectors.beams
            plane[:, 0] -= pivots
            plane = _turn(_turn(plane, shift * np.cross(steps, inward)), roll * facing * inward)
        else:
            plane[:, 0] -= pivots + shift * detectors.column_steps
            plane = _turn(_turn(plane, roll * normals), slant * np.cross(facing * normals, across))
        plane[:, 0] += pivots
        adjusted = replace(self, vectors=np.concatenate([self.vectors[:, :1], plane], axis=1))
        return adjusted.rotate(tilt * normalise(np.cross(towards_top, inward)))


def _fill_field(cameras: Cameras) -> Floats:
    halves = np.array(cameras.shape)[[1, 1, 0]] * cameras.pixel_mm[[0, 0, 1]] * (0.24, 0.24, 0.3)
    return halves * (np.indices((3, 3, 3)).reshape(3, -1).T - 1)


def measure_distance(first: Cameras, second: Cameras) -> float:
    """Return the mean distance in pixels between two images of points in the field of view."""
    points = _fill_field(first)
    return float(np.linalg.norm(first.project(points) - second.project(points), axis=-1).mean())


def find_mimicking_twists(cameras: Cameras) -> Floats:
    """Return (V, 6, 4): the twists that move the images as a unit of each shared error does."""
    points, step = _fill_field(cameras), 1e-6
    changed = [cameras.move(np.tile(twist, (len(cameras), 1))) for twist in step * np.eye(6)]
    changed += [cameras.adjust(errors) for errors in step * np.eye(4)]
    flows = np.stack([each.project(points) - cameras.project(points) for each in changed], axis=-1)
    flows = flows.reshape(len(cameras), -1, 10)
    return np.linalg.pinv(flows[..., :6], rcond=1e-5) @ flows[..., 6:]


@dataclass(frozen=True)
class Frame:
    """The frame of a scan: its origin is the middle of the scan, and its z is the axis.

    Attributes:
        axes: The rows are the frame's x, y and z in the world.
        transposed: Whether the axis runs along the views' rows, so that rows and columns are swapped.
        irregularity: Why the views are not a circular orbit, as a clause; None if they are one.
    """

    centre: Floats
    axes: Floats
    transposed: bool
    irregularity: str | None

    def to_cameras(self, views: Sequence[View], *, curved: bool) -> Cameras:
        vectors, parallel = pack_views(views).reshape(-1, 4, 3), views[0].parallel
        vectors = (vectors - self._offsets(parallel)) @ self.axes.T
        shape = views[0].shape[:: -1 if self.transposed else 1]
        return Cameras(vectors[:, self._order], shape, parallel, curved)

    def to_world(self, cameras: Cameras) -> Floats:
        """Return the cameras' vectors as the views have them, (V, 4, 3)."""
        return cameras.vectors[:, self._order] @ self.axes + self._offsets(cameras.parallel)

    def to_poses(self, twists: Floats) -> Floats:
        """Return the twists of `Cameras.move` as poses in the world, (V, 4, 4)."""
        poses = np.tile(np.eye(4), (len(twists), 1, 1))
        poses[:, :3, :3] = Rotation.from_rotvec(twists[:, 3:] @ self.axes).as_matrix()
        poses[:, :3, 3] = twists[:, :3] @ self.axes + self.centre - poses[:, :3, :3] @ self.centre
        return poses

    @property
    def _order(self) -> list[int]:
        return [0, 1, 3, 2] if self.transposed else [0, 1, 2, 3]

    def _offsets(self, parallel: bool) -> Floats:
        return np.outer([not parallel, True, False, False], self.centre)


def fit_frame(views: Sequence[View]) -> Frame:
    """Return the frame of an orbit, or of any other path that goes round the object."""
    irregularity = None
    try:
        orbit = fit_orbit(views)
        centre, axis, transposed = orbit.centre, orbit.axis, orbit.transposed
    except UnfitTrajectoryError as reason:
        irregularity, detectors = str(reason), Detectors.of(views)
        rays = detectors.central_rays
        axis = np.linalg.eigh(np.atleast_2d(np.cov(rays.T, bias=True)))[1][:, 0]
        across = np.eye(3) - rays[:, :, None] * rays[:, None, :]
        centre = np.linalg.lstsq(across.sum(axis=0), np.einsum("vij,vj->i", across, detectors.middles))[0]
        slopes = np.abs(normalise(np.array([detectors.column_steps, detectors.row_steps])) @ axis).mean(
            axis=1
        )
        transposed = bool(slopes[0] > slopes[1])
    first = normalise(np.cross(np.eye(3)[np.argmin(np.abs(axis))], axis))
    return Frame(centre, np.array([first, np.cross(axis, first), axis]), transposed, irregularity)


@dataclass(frozen=True)
class Arc:
    """The angles of a scan, in order from the end of the widest gap.

    Attributes:
        order: The views' indices. Of views at one angle, only the first is listed.
        angles: From 0, in that order.
        step: The median gap.
    """

    order: NDArray
    angles: Floats
    step: float

    @classmethod
    def of(cls, cameras: Cameras) -> Arc:
        angles, order = np.unique(cameras.angles.round(6), return_index=True)
        gaps = np.diff(angles, append=angles[0] + 2 * np.pi)
        start = -1 - int(np.argmax(gaps))
        angles = np.roll(angles, start)
        inner = np.roll(gaps, start)[:-1]
        step = float(np.median(inner)) if inner.size else 0.0
        return cls(np.roll(order, start), (angles - angles[0]) % (2 * np.pi), step)

    @property
    def length(self) -> float:
        """Each view stands for one step."""
        return float(self.angles[-1]) + self.step

    @property
    def is_full(self) -> bool:
        return self.length > 2 * np.pi - max(2 * self.step, np.radians(10))
