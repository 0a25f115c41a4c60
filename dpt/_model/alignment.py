"""The changes that calibration makes to flat views that turn about the z axis, round the origin."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.spatial.transform import Rotation

from dpt._arguments import Floats
from dpt.geometry import View
from dpt.geometry._trajectory import Trajectory
from dpt.geometry._vectors import dots, normalise

#: The errors that all views share. A shift is in the pixels of the scan, and the others are in radians.
SHIFT, ROLL, TILT, SLANT = range(4)
#: From those to the units that users see, pixels and degrees.
UNITS = np.array([1, *np.degrees([1, 1, 1])])
# A slow motion has about so many independent numbers: a few periods, in two directions.
_FREEDOMS = 9
_UP = np.array([0.0, 0.0, 1.0])
# A detector whose sides differ more than this was offset on purpose, to widen the field of view.
_OFFSET = 0.75


def is_circular(views: Trajectory) -> bool:
    """Whether flat views follow a circle, from which they may sway a little."""
    if views.curved or views.are_parallel.any() != views.are_parallel.all() or len(views) < 3:
        return False
    return views.axis.irregularity is None or views.axis.sways


def find_open_sides(views: Trajectory) -> NDArray[np.bool_]:
    """Return whether the rays past the first column, and past the last, are missing from the whole scan."""
    if not is_circular(views) or not views.arc.is_full:
        return np.ones(2, bool)
    sides = np.abs(np.median(views.image_of(views.axis.centre)[1]) + 0.5 - np.array([0, views.columns]))
    return sides > _OFFSET * sides.max()


def _turn(vectors: Floats, rotation_vectors: Floats) -> Floats:
    """Turn each view's vectors (V, n, 3) by its own rotation (V, 3)."""
    return vectors @ Rotation.from_rotvec(-rotation_vectors).as_matrix()


def to_poses(twists: Floats) -> Floats:
    """Return (V, 4, 4) for twists (V, 6), which turn by their last three numbers and then translate."""
    poses = np.tile(np.eye(4), (len(twists), 1, 1))
    poses[:, :3, :3], poses[:, :3, 3] = Rotation.from_rotvec(twists[:, 3:]).as_matrix(), twists[:, :3]
    return poses


def reverse(views: Trajectory) -> Trajectory:
    """Return the views of a scan that turns the other way from its first view."""
    return views.with_vectors(_turn(views.vectors, 2 * (views.angles[0] - views.angles)[:, None] * _UP))


def adjust(views: Trajectory, errors: ArrayLike, *, curved: bool = False) -> Trajectory:
    """Return the views with the four errors. Only the shift moves the origin's image.

    Args:
        curved: Whether they stand for cylindrical views, which can only follow them as rigid bodies.
    """
    shift, roll, tilt, slant = np.asarray(errors, float)
    inward, across, down = views.inward, normalise(views.column_steps), normalise(views.row_steps)
    # With these signs, each angle means the same on the image whichever way the detector is mounted.
    normals = normalise(np.cross(across, down))
    facing = np.sign(dots(normals, inward))[:, None]
    towards_top = -np.sign(down[:, 2:]) * _UP
    pivots, plane = views.points(*views.image_of(np.zeros(3))[:2]), views.vectors[:, 1:].copy()
    if curved:
        # A cylinder slides along its arc, which is a turn about the source.
        steps = views.column_steps / np.linalg.norm(pivots - views.beams, axis=1, keepdims=True)
        pivots = views.beams
        plane[:, 0] -= pivots
        plane = _turn(_turn(plane, shift * np.cross(steps, inward)), roll * facing * inward)
    else:
        plane[:, 0] -= pivots + shift * views.column_steps
        plane = _turn(_turn(plane, roll * normals), slant * np.cross(facing * normals, across))
    plane[:, 0] += pivots
    vectors = np.concatenate([views.vectors[:, :1], plane], axis=1)
    return views.with_vectors(_turn(vectors, tilt * np.cross(towards_top, inward)))


def _fill_field(views: Trajectory) -> Floats:
    halves = np.array(views.shape)[[1, 1, 0]] * views.pixel_mm[[0, 0, 1]] * (0.24, 0.24, 0.3)
    return halves * (np.indices((3, 3, 3)).reshape(3, -1).T - 1)


def measure_distance(first: Trajectory, second: Trajectory) -> float:
    """Return the mean distance in pixels between two images of points in the field of view."""
    points = _fill_field(first)
    return float(np.linalg.norm(first.project(points) - second.project(points), axis=-1).mean())


def find_equivalent_twists(views: Trajectory, *, curved: bool) -> Floats:
    """Return (V, 6, 4): the twists that move the images as a unit of each shared error does."""
    points, step = _fill_field(views), 1e-6
    changed = [views.move(pose) for pose in to_poses(step * np.eye(6))]
    changed += [adjust(views, errors, curved=curved) for errors in step * np.eye(4)]
    flows = np.stack([each.project(points) - views.project(points) for each in changed], axis=-1)
    flows = flows.reshape(len(views), -1, 10)
    return np.linalg.pinv(flows[..., :6], rcond=1e-5) @ flows[..., 6:]


def split_motion(still: Trajectory, moved: Trajectory) -> tuple[float, float, Floats]:
    """Return the part of a motion that circles with the source, and so is the same as a shift of the axis.

    Also return its standard error, and the volume's pose that would explain the most in its stead.
    """
    rows, columns, _ = np.subtract(moved.image_of(np.zeros(3)), still.image_of(np.zeros(3)))
    terms = np.column_stack([np.ones(len(still)), normalise(still.column_steps)[:, :2] / still.pixel_mm[0]])
    inverse = np.linalg.pinv(terms)
    misfit = np.linalg.norm([columns - terms @ inverse @ columns, rows - rows.mean()]) / _FREEDOMS**0.5
    place = to_poses(np.r_[np.linalg.lstsq(terms[:, 1:], columns)[0], 0, 0, 0, 0][None])
    return inverse[0] @ columns, float(misfit * np.linalg.norm(inverse[0])), place


def to_world(given: Trajectory, upright: Trajectory) -> tuple[View, ...]:
    """Return the given views, changed as their flat and upright form was."""
    flat = given.flatten()
    changed = flat.from_upright(upright)
    if not given.curved:
        return tuple(changed)
    # Each flat view has moved as a rigid body, and takes its cylinder along.
    before, after = (np.stack([v.origins - v.beams, v.column_steps, v.row_steps], 1) for v in (flat, changed))
    turned = given.transform(np.linalg.solve(before, after).swapaxes(1, 2))
    return tuple(turned.transform(np.eye(3), changed.beams - turned.beams))


def realign(given: Trajectory, sizes: Floats, *, is_reversed: bool) -> tuple[View, ...]:
    """Return any views with the four errors, in pixels and degrees."""
    views = reverse(given.flatten().upright()) if is_reversed else given.flatten().upright()
    return to_world(given, adjust(views, sizes / UNITS, curved=given.curved))
