"""What opposite rays say of a scan without any volume: the axis, the direction of rotation, and a roll."""

from dataclasses import replace

import numpy as np

from dpt._arguments import Floats
from dpt._model.alignment import ROLL, adjust
from dpt._model.pyramid import Level
from dpt._reconstruction.opposite_rays import Match, OppositeRays
from dpt.geometry._trajectory import Trajectory

LEAST_AGREEMENT, CLOSE_AGREEMENT = 0.6, 0.9
# One direction of rotation is believed if its mismatch is under this share of the other's.
_CLEAR_DIRECTION = 0.6
#: A mounting error seldom exceeds this share of the detector's width.
NEAR = 0.08
_MOST_STEPS = 6


def search_axis(level: Level, views: Trajectory) -> tuple[Match, bool | None]:
    """Return the best match, and whether the scan turned the other way, if it shows that."""
    binned = views[level.chosen].bin(*level.binning)
    rays = OppositeRays(level.images, binned, whole_height=True, most_rows=max(binned.shape))

    def search(sign: int) -> Match:
        # Concentric layers agree with their mirror images at many places, so the nearest good one is taken.
        best = rays.search(sign=sign)
        for reach in (NEAR * binned.columns, 1.0):
            if abs(best.shift) > reach and (near := rays.search(reach, sign)).agreement > LEAST_AGREEMENT:
                best = near if 1 - near.agreement < 2 * (1 - best.agreement) else best
        return replace(best, shift=level.binning[1] * best.shift)

    given = search(1)
    other = given if views.parallel else search(-1)
    if other.mismatch < _CLEAR_DIRECTION * given.mismatch and other.agreement >= LEAST_AGREEMENT:
        return other, True
    return given, False if given.mismatch < _CLEAR_DIRECTION * other.mismatch else None


def match_roll(level: Level, views: Trajectory, errors: Floats) -> tuple[float, float] | None:
    """Return the roll and its standard error, or None if no roll makes opposite rays agree closely.

    A volume takes up much of a roll, above all without a full turn. Two opposite views cannot.
    """
    views, columns = views[level.chosen], level.images.shape[2]

    def measure_misfit(roll: float) -> float:
        rolled = adjust(views, errors + roll * np.eye(4)[ROLL]).bin(*level.binning)
        return 1 - OppositeRays(level.images, rolled, whole_height=True).search(1.5).agreement

    # Newton's method, on a parabola through rolls that move the ends of the rows by half a pixel.
    roll, step = 0.0, 1 / columns
    for _ in range(_MOST_STEPS):
        before, misfit, after = (measure_misfit(roll + turn) for turn in (-step, 0, step))
        rise = max(before + after - 2 * misfit, abs(before - after) / 8, 1e-12)
        roll += (change := step * (before - after) / (2 * rise))
        if abs(change) < step / 2:
            # The bands of rows have about one independent detail for each column between them.
            deviation = step * (2 * misfit / rise / columns) ** 0.5
            return (roll, deviation) if misfit < 1 - CLOSE_AGREEMENT else None
    return None
