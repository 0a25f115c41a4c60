"""Deciding which errors a scan shows, and wording what it cannot show."""

from __future__ import annotations

from typing import Any

import numpy as np

from dpt._arguments import Floats
from dpt._model.alignment import ROLL, SHIFT, SLANT, TILT
from dpt._model.motion import FEWEST_ROWS
from dpt._solvers.evidence import SIGMAS
from dpt.geometry._trajectory import Trajectory

_NAMES = ("the axis's shift", "the roll", "the tilt", "the slant")
# An axis this share of the width from the middle leaves most lines measured only once.
_OFFSET = 0.2
_UNSEEN_PIXELS = 0.03
_FIELDS = ("axis_shift_pixels", "roll_deg", "tilt_deg", "slant_deg")
_UNITS = np.array([1, *np.degrees([1, 1, 1])])
# The largest standard errors that still say that there is no error. The shift's is in binned pixels.
_PRECISE = np.array([0.25, *np.radians([0.2, 0.3, 0.6])])
# What a coarse volume and beam hardening add to each standard error, alike in all parts of a scan.
_MODEL_ERRORS = np.radians([0, 0.01, 0.04, 0.12])
# An error is left alone if it moves the image by less than about this many pixels.
NEGLIGIBLE_PIXELS = 0.1
# Beyond this many standard errors, a misalignment is a likelier explanation than a part of the motion.
LIKELIER = 2.0


def is_offset(views: Trajectory) -> bool:
    return bool(abs(np.median(views.image_of(np.zeros(3))[1]) / views.columns - 0.5) > _OFFSET)


class Findings:
    """Which of the shared errors are still sought, and why the others are not.

    Attributes:
        free: Their indices, rising.
        undetermined: A clause for each thing that the scan cannot determine.
    """

    def __init__(self, views: Trajectory, *, curved: bool, aligns: bool) -> None:
        self.free = [SHIFT, ROLL, TILT, SLANT]
        self.undetermined: list[str] = []
        self._unknown: set[int] = set()
        self._negligible = NEGLIGIBLE_PIXELS * np.array([1, 2 / max(views.shape), 0, 0])
        self.deviations: dict[int, float] = {}
        # The fit stops short of an angle by what moves the outer rows sideways by a fraction of its pixels.
        self._unseen = np.array([0, 1, 1, 1]) * _UNSEEN_PIXELS * (1 if views.arc.is_full else 2) / views.rows
        if not aligns:
            self.give_up(self.free, "as asked")
        elif views.shape[0] < FEWEST_ROWS:
            self.give_up([ROLL, TILT, SLANT], f"since the images have fewer than {FEWEST_ROWS} rows")
        elif views.parallel:
            self.give_up([SLANT], "which in a parallel beam only scales the volume")
            if not views.arc.is_full:
                self.give_up(
                    [TILT], "which in a parallel beam takes a full turn to tell from a leaning object"
                )
        elif curved:
            self.give_up([SLANT], "which is not sought on a cylindrical detector")
        elif is_offset(views):
            self.give_up([SLANT], "which on an offset detector only distorts the volume")

    def give_up(self, indices: list[int], reason: str) -> None:
        """Leave some errors alone, since the scan cannot determine them."""
        self._unknown.update(indices)
        self.free = [index for index in self.free if index not in indices]
        *others, last = (_NAMES[index] for index in indices)
        self.undetermined.append(f"{', '.join(others)}{' and ' if others else ''}{last}, {reason}")

    def judge(
        self,
        index: int,
        errors: Floats,
        deviation: float,
        is_shown: bool,
        binning: int,
        is_asserted: bool = False,
    ) -> None:
        """Set an error to 0 and stop seeking it, unless it is shown, and larger than the model's own."""
        deviation = float(np.hypot(deviation, _MODEL_ERRORS[index]))
        self.deviations[index] = float(np.hypot(deviation, self._unseen[index] * binning))
        if is_asserted or (
            is_shown and abs(errors[index]) > max(SIGMAS * deviation, self._negligible[index])
        ):
            return
        errors[index] = 0
        if deviation <= _PRECISE[index] * (binning if index == SHIFT else 1):
            self.free.remove(index)
        else:
            size = f"{deviation:.1f} pixels" if index == SHIFT else f"{np.degrees(deviation):.1f} degrees"
            self.give_up([index], f"whose standard error is {size}")

    def report(self, errors: Floats) -> dict[str, Any]:
        """Return the fields of a `Calibration`, in pixels and degrees, without those that are not known."""
        known = [index for index in range(4) if index not in self._unknown]
        deviations = {
            _FIELDS[k]: float(_UNITS[k] * self.deviations[k]) for k in known if k in self.deviations
        }
        sizes = {_FIELDS[index]: float(_UNITS[index] * errors[index]) for index in known}
        return {**sizes, "standard_errors": deviations, "undetermined": tuple(self.undetermined)}
