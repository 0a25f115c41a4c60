"""The keywords of a reconstruction, the table of methods, and the checks on both."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypedDict

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpt._arguments import finite_number, flag, one_of, whole_number
from dpt._limits import Limit
from dpt._reconstruction.fbp.design import FILTERS
from dpt._reconstruction.memory import parse_memory
from dpt._reconstruction.method import Options
from dpt._runtime.devices import DeviceLike
from dpt.backends import Backend
from dpt.contracts import ContractError
from dpt.volumes import GridSpec, Volume

_ITERATIVE = {"iterations", "checkpoint", "region_of_interest", "weights", "support", "bounds", "initial"}
_REGULARISED = _ITERATIVE | {"subsets", "regularisation"}
# For each method, the keywords that not all methods take.
METHODS = {
    "fdk": {"filter"},
    "cgls": _ITERATIVE,
    "sart": _ITERATIVE | {"subsets"},
    "tv": _REGULARISED,
    "poisson": _REGULARISED,
}


@dataclass(frozen=True)
class Progress:
    """What the callback of a reconstruction receives.

    Attributes:
        done: The views or the iterations that are done, counted over all slabs.
        total: Those of the whole run. For a method that stops when it has converged, an estimate.
        misfit: The root of the data term, as a share of an empty volume's; None for "fdk".
    """

    done: int
    total: int
    misfit: float | None
    _fetch: Callable[[], NDArray] = field(repr=False)
    _grid: GridSpec = field(repr=False)

    def volume(self) -> Volume:
        """Return a copy of the estimate, or of the current slab's. Call it before the callback returns."""
        return Volume(np.array(self._fetch()), self._grid, "per_mm")


class Keywords(TypedDict, total=False):
    """The keywords that `reconstruct` describes."""

    filter: str | None
    iterations: int | None
    subsets: int | None
    regularisation: float | None
    counts: ArrayLike | None
    open_beam: ArrayLike | None
    callback: Callable[[Progress], object] | None
    checkpoint: str | os.PathLike[str] | None
    distributed: bool
    device: DeviceLike
    backend: Backend | str | None
    weights: ArrayLike | None
    support: ArrayLike | None
    bounds: tuple[float | None, float | None] | None
    initial: ArrayLike | Volume | None
    region_of_interest: bool | None
    memory: int | str | None


def check_options(method: str, views: int, keywords: Keywords) -> Options:
    """Refuse a keyword that the method does not take, and fill in its defaults for those that are None."""
    takes = METHODS[one_of("method", method, METHODS)]
    if unknown := keywords.keys() - Keywords.__annotations__:
        raise TypeError(f"a reconstruction takes no keyword {min(unknown)!r}")
    given: dict[str, Any] = {name: value for name, value in keywords.items() if value is not None}
    for name in sorted(given.keys() - takes):
        if takers := ", ".join(repr(other) for other in METHODS if name in METHODS[other]):
            raise ContractError(f"method {method!r} takes no {name}; it is an option of {takers}")
    if not callable(callback := given.get("callback", print)):
        raise ContractError(f"callback is a {type(callback).__name__}; a function is needed")
    if not isinstance(checkpoint := given.get("checkpoint", ""), str | os.PathLike):
        raise ContractError(f"checkpoint is a {type(checkpoint).__name__}; a path is needed")
    factor = given.get("regularisation", None if "regularisation" in takes else 0)
    if factor is not None and (factor := finite_number("regularisation", factor)) < 0:
        raise ContractError(f"regularisation is {factor}; a factor that is not negative is needed")
    if (iterations := given.get("iterations")) is not None:
        iterations = whole_number("iterations", iterations, most=Limit.ITERATIONS.most)
    if method != "fdk":
        # The solvers take a tenth of a second to import.
        from dpt._reconstruction.iterative.solving import default_subsets

        given.setdefault("subsets", default_subsets(method, views))
    return Options(
        method,
        one_of("filter", given.get("filter", "ramp"), FILTERS),
        iterations,
        whole_number("subsets", given.get("subsets", 1), most=views),
        factor,
        flag("region_of_interest", given["region_of_interest"]) if "region_of_interest" in given else None,
        parse_memory(given["memory"]) if "memory" in given else None,
        given.get("backend"),
    )
