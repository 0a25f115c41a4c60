"""What the caller of a registration job asked for, checked once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from dpt._arguments import Floats, finite_number, flag, instance_of, one_of
from dpt._registration.calibration import ViewErrors
from dpt._registration.problem import Limits
from dpt._registration.result import MATCHES
from dpt._runtime.devices import DeviceLike
from dpt.backends import Backend
from dpt.contracts import ContractError

Images = ArrayLike | Sequence[ArrayLike]
# How far a start may be turned by default, and even if it is only to be refined.
_USUAL_DEG, _LEAST_DEG = 30.0, 15.0


@dataclass(frozen=True)
class Options:
    """The keywords of `register`, but for `initial`."""

    masks: Images | None = None
    search_deg: float | None = None
    search_mm: float | None = None
    callback: Callable[[str], object] | None = None
    device: DeviceLike = None
    backend: Backend | str | None = None
    match: str = "bone"
    view_errors: ViewErrors | None = None
    refine_views: bool = False
    free: str = "all"

    def __post_init__(self) -> None:
        if self.search_deg is not None and not 0 <= finite_number("search_deg", self.search_deg) <= 180:
            raise ContractError(f"search_deg is {self.search_deg:g}; an angle from 0 to 180 is needed")
        if self.search_mm is not None and finite_number("search_mm", self.search_mm) < 0:
            raise ContractError(f"search_mm is {self.search_mm:g}; a distance that is not negative is needed")
        if self.callback is not None and not callable(self.callback):
            raise ContractError(f"callback is a {type(self.callback).__name__}; a function is needed")
        instance_of("view_errors", self.view_errors or ViewErrors(), ViewErrors, "dpt.ViewErrors")
        one_of("match", self.match, MATCHES)
        one_of("free", self.free, ("all", "translation"))
        flag("refine_views", self.refine_views)

    @property
    def sigmas(self) -> Floats:
        """One sigma of a view's six numbers. The magnification has the errors of two distances."""
        own = self.view_errors or ViewErrors()
        return np.repeat([np.sqrt(2) * own.distances, own.shift_mm, np.radians(own.angle_deg)], (1, 2, 3))

    @property
    def degrees(self) -> float:
        """How far rotations are searched."""
        return (self.free == "all") * (_USUAL_DEG if self.search_deg is None else self.search_deg)

    @property
    def searches(self) -> bool:
        return self.degrees > 0 or self.search_mm != 0

    def limits_at(self, pose: Floats | None) -> Limits:
        """Without a search a pose is only refined, and without a pose there is no range."""
        if pose is None:
            return Limits(self.free == "all")
        stated = (self.search_deg, self.search_mm) if self.searches else (None, None)
        return Limits(self.free == "all", pose, *stated, max(self.degrees, _LEAST_DEG))

    def report(self, stage: str) -> None:
        if self.callback is not None:
            self.callback(stage)
