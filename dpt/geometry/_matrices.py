"""Views to and from projection matrices, and pinhole cameras K, R, t.

A matrix takes (x, y, z, 1) in mm to w (column, row, 1), with the centre of the first pixel at (0, 0).
"""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from dpt._arguments import Floats, finite_array, positive_number, positive_tuple
from dpt.contracts import ContractError
from dpt.geometry._se3 import check_rotations
from dpt.geometry._steps import facing, require_flat, views_from_rays, views_from_steps
from dpt.geometry._trajectory import Trajectory
from dpt.geometry._views import View, as_views

# Calibrated focal lengths differ from the nominal pitches by parts in a thousand.
_PITCH_TOLERANCE = 0.02


def _normalise(matrix: ArrayLike) -> Floats:
    given = finite_array("matrix", matrix, (3, 4))
    largest = np.abs(given).max()
    return given / largest if largest else given


def is_affine(matrix: Floats) -> bool:
    """Whether a 3x4 matrix is that of a parallel beam: its source would be 1,000 km away or more."""
    return bool(np.abs(matrix[2, :3]).max() < 1e-9 * abs(matrix[2, 3]))


def _invert(square: Floats) -> Floats:
    largest = np.abs(square).max(axis=1, keepdims=True)
    if largest.min() < 1e-100 or np.linalg.matrix_rank(square / largest, rtol=1e-10) < 3:
        raise ContractError("matrix is singular; a projection of rank 3 is needed")
    return np.linalg.inv(square).astype(np.float64)


def _parallel_view(matrix: Floats, shape: tuple[int, ...]) -> View:
    rows = matrix[:2] / matrix[2, 3]
    direction = np.cross(rows[0, :3], rows[1, :3])
    steps = _invert(np.vstack([rows[:, :3], direction]))[:, :2]
    return views_from_steps([direction, -steps @ rows[:, 3], *steps.T], shape, parallel=True)[0]


def _cone_view(
    matrix: Floats, shape: tuple[int, ...], spacing_mm: ArrayLike | None, distance_mm: float | None
) -> View:
    """Return the view of a matrix whose w is positive in front of the source."""
    rays = _invert(matrix[:, :3])
    source = -rays @ matrix[:, 3]
    # The columns now lead to a detector 1 mm from the source.
    rays *= np.linalg.norm(matrix[2, :3])
    pitch_per_mm = np.linalg.norm(rays[:, :2], axis=0)
    pitch = None if spacing_mm is None else positive_tuple("spacing_mm", spacing_mm, 2)
    if distance_mm is not None:
        distance = positive_number("source_to_detector_mm", distance_mm)
    elif pitch is not None:
        distance = pitch[0] / pitch_per_mm[0]
    else:
        raise ContractError(
            "a projection matrix does not say how far away the detector is; "
            "spacing_mm or source_to_detector_mm is needed"
        )
    found = distance * pitch_per_mm
    if pitch is not None and not np.allclose(found, pitch, rtol=_PITCH_TOLERANCE, atol=0):
        raise ContractError(
            f"spacing_mm is {pitch}, but at {distance:.6g} mm from the source the matrix has pixels of "
            f"({found[0]:.6g}, {found[1]:.6g}) mm; give only the distance, or a pitch that agrees"
        )
    return views_from_rays(source, distance * rays, shape)[0]


def view_from_matrix(
    matrix: ArrayLike,
    *,
    shape: tuple[int, ...],
    in_front_mm: ArrayLike | None = None,
    spacing_mm: ArrayLike | None = None,
    source_to_detector_mm: float | None = None,
) -> View:
    """Return the view of a 3x4 projection matrix, of any scale and sign. Skew and mirroring are kept.

    A last row of (0, 0, 0, w) gives a parallel beam, which needs only `shape`.

    Args:
        matrix: Takes (x, y, z, 1) in mm to w (column, row, 1). Pixel centres are at whole numbers.
        shape: (rows, columns).
        in_front_mm: Any point in front of the source, such as the volume's centre. It settles the sign.
        spacing_mm: (column pitch, row pitch). The column pitch sets the distance; the row pitch must agree
            with the matrix within 2%.
        source_to_detector_mm: The distance to the detector's plane, in place of the pitch.
    """
    scaled = _normalise(matrix)
    if is_affine(scaled):
        return _parallel_view(scaled, shape)
    if in_front_mm is None:
        raise ContractError(
            "a projection matrix does not say which way it looks; in_front_mm, any point in front of the "
            "source (such as the volume's centre), is needed"
        )
    point = finite_array("in_front_mm", in_front_mm, (3,))
    depth = scaled[2] @ (*point, 1)
    if abs(depth) < 1e-6 * np.linalg.norm(scaled[2, :3]):
        raise ContractError(
            f"in_front_mm is {point.tolist()}, which is level with the source; a point in front is needed"
        )
    return _cone_view(np.sign(depth) * scaled, shape, spacing_mm, source_to_detector_mm)


def view_to_matrix(view: View) -> Floats:
    """Return the 3x4 matrix that takes (x, y, z, 1) to w (column, row, 1).

    For a cone beam, w is the depth in front of the source in mm. For a parallel beam it is 1. A cylindrical
    detector has no matrix, and is refused.
    """
    (view,) = as_views("view", [view])
    require_flat([view], "a projection matrix or a pinhole camera")
    matrix = Trajectory.of(view).matrices()[0]
    return matrix if view.parallel else matrix / np.linalg.norm(matrix[2, :3])


def view_from_camera(
    intrinsics: ArrayLike,
    rotation: ArrayLike,
    translation_mm: ArrayLike,
    *,
    shape: tuple[int, ...],
    spacing_mm: ArrayLike | None = None,
    source_to_detector_mm: float | None = None,
) -> View:
    """Return the view of the pinhole camera `K [R | t]`, which looks along its own +z, as in OpenCV.

    Args:
        intrinsics: K, 3x3, in pixels. Pixel centres are at whole numbers.
        rotation: R, 3x3, from the world to the camera.
        translation_mm: t, with `x_camera = R x_world + t`.
        shape: (rows, columns).
        spacing_mm: (column pitch, row pitch), as for `view_from_matrix`.
        source_to_detector_mm: In place of the pitch.
    """
    calibration = finite_array("intrinsics", intrinsics, (3, 3))
    if calibration[2, :2].any() or calibration[2, 2] <= 0:
        raise ContractError(
            f"intrinsics ends in the row {calibration[2].tolist()}, not (0, 0, 1); transposed?"
        )
    turn = finite_array("rotation", rotation, (3, 3))
    check_rotations("rotation", turn)
    shift = finite_array("translation_mm", translation_mm, (3,), (3, 1))
    with np.errstate(over="ignore", invalid="ignore"):
        matrix = calibration @ np.column_stack([turn, shift])
    return _cone_view(_normalise(matrix), shape, spacing_mm, source_to_detector_mm)


def view_to_camera(view: View) -> tuple[Floats, Floats, Floats]:
    """Return (K, R, t) of a cone-beam view. R is a rotation, so a mirrored view has a negative `K[1, 1]`."""
    matrix = view_to_matrix(view)
    if view.parallel:
        raise ContractError("view has a parallel beam; a pinhole camera needs a cone beam")
    forward, right = facing(view), np.divide(view.u, np.linalg.norm(view.u))
    rotation = np.array([right, np.cross(forward, right), forward])
    intrinsics = np.triu(matrix[:, :3] @ rotation.T)
    return intrinsics / intrinsics[2, 2], rotation, -rotation @ view._beam


def common_target(matrices: Floats) -> Floats | None:
    """Return the point that cone-beam matrices (V, 3, 4) all face, if their axes cross at a clear angle."""
    across, pull = np.zeros((3, 3)), np.zeros(3)
    sources = []
    for matrix in map(_normalise, matrices):
        if not is_affine(matrix):
            sources.append(-_invert(matrix[:, :3]) @ matrix[:, 3])
            axis = matrix[2, :3] / np.linalg.norm(matrix[2, :3])
            off_axis = np.eye(3) - np.outer(axis, axis)
            across += off_axis
            pull += off_axis @ sources[-1]
    if not sources or np.linalg.eigvalsh(across)[0] < 0.01 * len(sources):
        return None
    target = np.linalg.solve(across, pull).astype(np.float64)
    # The axes of a camera that only turns cross at its source.
    return target if np.linalg.norm(target - sources, axis=1).min() > 1e-3 else None
