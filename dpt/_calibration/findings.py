"""Deciding which errors a scan shows, and wording what it cannot show."""

from __future__ import annotations

import numpy as np

from dpt._arguments import Floats
from dpt._model.alignment import ROLL, SHIFT, SLANT, TILT
from dpt.geometry._trajectory import Trajectory

_NAMES = ("the axis's shift", "the roll", "the tilt", "the slant")
_FEWEST_ROWS = 8
_SIGNIFICANT = 3.0
# The largest standard errors that still say that there is no error. The shift's is in binned pixels.
_PRECISE = np.array([0.25, *np.radians([0.2, 0.3, 0.6])])
# What a coarse volume and beam hardening add to each standard error, alike in all parts of a scan.
_MODEL_ERRORS = np.radians([0, 0.01, 0.04, 0.12])
# An error is left alone if it moves the image by less than about this many pixels.
NEGLIGIBLE_PIXELS = 0.1


class Findings:
    """Which of the shared errors are still sought, and why the others are not.

    Attributes:
        free: Their indices, rising.
        undetermined: A clause for each thing that the scan cannot determine.
    """

    def __init__(self, views: Trajectory, *, curved: bool) -> None:
        self.free = [SHIFT, ROLL, TILT, SLANT]
        self.undetermined: list[str] = []
        self._unknown: set[int] = set()
        self._negligible = NEGLIGIBLE_PIXELS * np.array([1, 2 / max(views.shape), 0, 0])
        if views.shape[0] < _FEWEST_ROWS:
            self.give_up([ROLL, TILT, SLANT], f"since the images have fewer than {_FEWEST_ROWS} rows")
        elif views.parallel:
            self.give_up([SLANT], "which in a parallel beam only scales the volume")
            if not views.arc.is_full:
                self.give_up(
                    [TILT], "which in a parallel beam takes a full turn to tell from a leaning object"
                )
        elif curved:
            self.give_up([SLANT], "which is not sought on a cylindrical detector")

    def give_up(self, indices: list[int], reason: str) -> None:
        """Leave some errors alone, since the scan cannot determine them."""
        self._unknown.update(indices)
        self.free = [index for index in self.free if index not in indices]
        *others, last = (_NAMES[index] for index in indices)
        self.undetermined.append(f"{', '.join(others)}{' and ' if others else ''}{last}, {reason}")

    def judge(self, index: int, errors: Floats, deviation: float, binning: int) -> None:
        """Set an error to 0 and stop seeking it, unless it stands out from its standard error."""
        deviation = float(np.hypot(deviation, _MODEL_ERRORS[index]))
        if abs(errors[index]) > max(_SIGNIFICANT * deviation, self._negligible[index]):
            return
        errors[index] = 0
        if deviation <= _PRECISE[index] * (binning if index == SHIFT else 1):
            self.free.remove(index)
        else:
            size = f"{deviation:.1f} pixels" if index == SHIFT else f"{np.degrees(deviation):.1f} degrees"
            self.give_up([index], f"whose standard error is {size}")

    def list_sizes(self, errors: Floats) -> list[float | None]:
        """Return the errors in pixels and degrees, with None for those that are not known."""
        sizes = [errors[SHIFT], *np.degrees(errors[ROLL:])]
        return [None if index in self._unknown else float(size) for index, size in enumerate(sizes)]
