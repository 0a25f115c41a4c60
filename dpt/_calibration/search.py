"""The start of a calibration: the axis and the direction of rotation, from opposite rays."""

from __future__ import annotations

from dataclasses import replace

from dpt._model.pyramid import Level
from dpt._reconstruction.opposite_rays import Match, OppositeRays
from dpt.geometry._trajectory import Trajectory

LEAST_AGREEMENT = 0.6
# One direction of rotation is believed if its mismatch is under this share of the other's.
_CLEAR_DIRECTION = 0.6
# A mounting error seldom exceeds this share of the detector's width.
NEAR = 0.08


def _search(rays: OppositeRays, columns: int, sign: int) -> Match:
    """Return the place nearest to the stated one that fits as well as any.

    Concentric layers agree with their mirror images at many places.
    """
    best = rays.search(sign=sign)
    for reach in (NEAR * columns, 1.0):
        if abs(best.shift) > reach and (near := rays.search(reach, sign)).agreement > LEAST_AGREEMENT:
            best = near if 1 - near.agreement < 2 * (1 - best.agreement) else best
    return best


def search_axis(level: Level, views: Trajectory) -> tuple[Match, bool | None, str]:
    """Return the best match, and whether the scan turned the other way or else why that is open."""
    if views.axis.irregularity is not None:
        return Match(), None, f"since {views.axis.irregularity}"
    binned = views.bin(*level.binning)
    rays = OppositeRays(level.images, binned, whole_height=True, most_rows=max(binned.shape))
    match, is_reversed = _search(rays, binned.columns, 1), None
    if not views.parallel:
        other = _search(rays, binned.columns, -1)
        if other.mismatch < _CLEAR_DIRECTION * match.mismatch and other.agreement >= LEAST_AGREEMENT:
            match, is_reversed = other, True
        elif match.mismatch < _CLEAR_DIRECTION * other.mismatch:
            is_reversed = False
    reason = (
        "which in a parallel beam only mirrors the volume"
        if views.parallel
        else "since both fit about equally well"
    )
    return replace(match, shift=level.binning[1] * match.shift), is_reversed, reason
