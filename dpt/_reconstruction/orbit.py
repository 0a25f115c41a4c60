"""A trajectory under the names that its last caller uses."""

from collections.abc import Sequence

from dpt.geometry import View
from dpt.geometry._trajectory import Trajectory


class Detectors(Trajectory):
    detectors = property(lambda self: self)


def fit_orbit(views: Sequence[View], *, may_sway: bool) -> Trajectory:
    return Detectors.of(tuple(views)).along_orbit()
