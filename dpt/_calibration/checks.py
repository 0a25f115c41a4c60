"""The checks that a scan can be calibrated."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from dpt.geometry._trajectory import Trajectory, UnfitTrajectoryError

_FEWEST_VIEWS, _FEWEST_COLUMNS = 12, 24
_WIDEST_GAP = np.radians(30.1)
# Coarse images whose neighbouring views and columns correlate less than this are mostly noise.
_NOISE = 0.3


class UntrustedError(Exception):
    """The scan does not support a calibration. The message says why."""


def check_coverage(views: Trajectory) -> None:
    arc, (rows, columns) = views.arc, views.shape
    if arc.length < np.pi - max(arc.step / 2, 1e-3):
        raise UntrustedError(
            f"the views cover {np.degrees(arc.length):.0f} degrees, and half a turn is needed"
        )
    if len(arc.order) < _FEWEST_VIEWS:
        raise UntrustedError(f"the scan has {len(arc.order)} angles, and {_FEWEST_VIEWS} are needed")
    if (gap := np.diff(arc.angles).max()) > _WIDEST_GAP:
        raise UntrustedError(f"the arc has a gap of {np.degrees(gap):.0f} degrees; an unbroken one is needed")
    if columns < _FEWEST_COLUMNS:
        raise UntrustedError(f"the images are {columns} pixels wide, and {_FEWEST_COLUMNS} are needed")
    try:
        travel = np.ptp(views.image_of(np.zeros(3))[0])
    except UnfitTrajectoryError:
        raise UntrustedError("the views do not go round the object, and half a turn is needed") from None
    if travel > max(rows / 2, 1):
        raise UntrustedError(
            f"the views travel {travel:.0f} rows along the axis, as in a helix; one orbit is needed"
        )


def check_contrast(images: NDArray) -> None:
    """Require an object in coarse images that are in order of angle."""
    rows = images - images.mean(axis=2, keepdims=True)
    if not np.ptp(images, axis=2).any():
        raise UntrustedError("the images are blank")
    if max(np.vdot(rows[1:], rows[:-1]), np.vdot(rows[..., 1:], rows[..., :-1])) < _NOISE * np.vdot(
        rows, rows
    ):
        raise UntrustedError("no object stands out from the noise")
