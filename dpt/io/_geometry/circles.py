"""Changes that scanners' files make to a circle of views, which turns about the z axis."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpt._arguments import Floats
from dpt.geometry import View
from dpt.geometry._trajectory import Trajectory
from dpt.geometry._vectors import normalise


def move_detectors(views: Sequence[View], new_axes: NDArray, shifts: ArrayLike) -> tuple[View, ...]:
    """Turn or mirror detectors about their centres, and then slide them along their new columns and rows.

    The rows of the 2x2 `new_axes` give the new `u` and `v` in terms of the old. `shifts` are in pixels, and
    broadcast to (views, 2).
    """
    given = Trajectory.of(views)
    middle = (np.array(given.shape) - 1) / 2
    vectors = given.crop(*middle).vectors
    pitches = np.linalg.norm(vectors[:, 2:], axis=2, keepdims=True)
    vectors[:, 2:] = pitches * normalise(new_axes @ (vectors[:, 2:] / pitches))
    first_pixels = np.broadcast_to(shifts, (len(given), 2))[:, ::-1] - middle
    return tuple(given.with_vectors(vectors).crop(*first_pixels.T))


def move_sample(views: Sequence[View], angles_deg: Floats, moves_mm: Floats) -> tuple[View, ...]:
    """Return the `circular_views` of `angles_deg` for a sample that moves.

    `moves_mm` is (views, 3), in the room: to the right as the source sees it, along the beam, and up.
    """
    level = (moves_mm[:, 0] + 1j * moves_mm[:, 1]) * np.exp(1j * np.radians(angles_deg))
    moves = np.column_stack([level.real, level.imag, moves_mm[:, 2]])
    return tuple(Trajectory.of(views).transform(np.eye(3), -moves))
