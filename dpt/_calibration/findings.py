"""Deciding which errors a scan shows, and wording what it cannot show."""

from typing import Any

import numpy as np

from dpt._arguments import Floats
from dpt._calibration.result import ERRORS
from dpt._model.alignment import ROLL, SHIFT, SLANT, TILT, UNITS
from dpt._model.motion import FEWEST_ROWS
from dpt._solvers.evidence import SIGMAS
from dpt.geometry._trajectory import Trajectory

_NAMES = ("the axis's shift", "the roll", "the tilt", "the slant")
# An axis this share of the width from the middle leaves most lines measured only once.
_OFFSET = 0.2
# The fit stops short of an angle by what moves the outer rows sideways by this share of its pixels.
_UNSEEN_PIXELS = 0.03
# The largest standard errors that still say that there is no error. The shift's is in binned pixels.
_PRECISE = np.array([0.25, 0.2, 0.3, 0.6]) / UNITS
# What a coarse volume and beam hardening add to each standard error, alike in all parts of a scan.
_MODEL_ERRORS = np.array([0, 0.01, 0.04, 0.12]) / UNITS
#: An error is left alone if it moves the image by less than about this many pixels.
NEGLIGIBLE_PIXELS = 0.1


def is_offset(views: Trajectory) -> bool:
    return bool(abs(np.median(views.image_of(np.zeros(3))[1]) / views.columns - 0.5) > _OFFSET)


class Findings:
    """Which of the shared errors are still sought, and why the others are not.

    Attributes:
        free: Their indices, rising.
        deviations: The standard errors of those that were judged and are known.
        undetermined: A clause for each thing that the scan cannot determine.
    """

    def __init__(self, views: Trajectory, *, curved: bool, aligns: bool) -> None:
        self._views, self.free = views, [SHIFT, ROLL, TILT, SLANT]
        self.undetermined: list[str] = []
        self.deviations: dict[int, float] = {}
        is_half = views.parallel and not views.arc.is_full
        for holds, indices, reason in (
            (not aligns, self.free, "as asked"),
            (views.rows < FEWEST_ROWS, self.free[1:], f"since the images have fewer than {FEWEST_ROWS} rows"),
            (views.parallel, [SLANT], "which in a parallel beam only scales the volume"),
            (is_half, [TILT], "which in a parallel beam takes a full turn to tell from a leaning object"),
            (curved, [SLANT], "which is not sought on a cylindrical detector"),
            (is_offset(views), [SLANT], "which on an offset detector only distorts the volume"),
        ):
            self.give_up(indices * holds, reason)

    def give_up(self, indices: list[int], reason: str) -> None:
        """Leave some errors alone, since the scan cannot determine them."""
        if names := [_NAMES[index] for index in indices if index in self.free]:
            listed = " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
            self.undetermined.append(f"{listed}, {reason}")
        self.free = [index for index in self.free if index not in indices]

    def judge(self, index: int, size: float, deviation: float, is_shown: bool, binning: int) -> float:
        """Return an error if it is shown, and larger than the model's own. Otherwise stop seeking it: 0."""
        views, deviation = self._views, float(np.hypot(deviation, _MODEL_ERRORS[index]))
        negligible = NEGLIGIBLE_PIXELS * (1, 2 / max(views.shape), 0, 0)[index]
        unseen = _UNSEEN_PIXELS * binning * (index != SHIFT) * (1 if views.arc.is_full else 2) / views.rows
        is_kept = is_shown and abs(size) > max(SIGMAS * deviation, negligible, 2 * unseen)
        if not is_kept and deviation > _PRECISE[index] * (binning if index == SHIFT else 1):
            unit = list(ERRORS.values())[index][1]
            self.give_up([index], f"whose standard error is {UNITS[index] * deviation:.1f} {unit}")
            return 0.0
        self.deviations[index] = float(np.hypot(deviation, unseen))
        self.free = [other for other in self.free if is_kept or other != index]
        return size if is_kept else 0.0

    def report(self, errors: Floats) -> dict[str, Any]:
        """Return the fields of a `Calibration`, in pixels and degrees, without those that are not known."""
        known = {name: index for index, name in enumerate(ERRORS) if index in self.deviations}
        sizes = {name: float(UNITS[index] * errors[index]) for name, index in known.items()}
        deviations = {name: float(UNITS[index] * self.deviations[index]) for name, index in known.items()}
        return {**sizes, "standard_errors": deviations, "undetermined": tuple(self.undetermined)}
