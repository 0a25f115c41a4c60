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


def move_sample(
    views: Sequence[View], angles_deg: Floats, moves_mm: ArrayLike, tilt_deg: float = 0
) -> tuple[View, ...]:
    """Return the `circular_views` of `angles_deg` for a sample that moves, and an axis that leans.

    Args:
        moves_mm: (views, 3), in the room: to the right as the source sees it, along the beam, and up.
        tilt_deg: How far the top of the axis leans towards the source.
    """
    from scipy.spatial.transform import Rotation

    turns = Rotation.from_euler("z", angles_deg[:, None], degrees=True)
    into_sample = turns * Rotation.from_euler("x", -tilt_deg, degrees=True)
    moves = into_sample.apply(np.broadcast_to(moves_mm, (len(views), 3)).copy())
    return tuple(Trajectory.of(views).transform((into_sample * turns.inv()).as_matrix(), -moves))
