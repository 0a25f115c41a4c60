"""What a scan showed of one flaw."""

from collections.abc import Iterable
from dataclasses import dataclass

from dpt._arguments import one_of
from dpt._flaws import FLAWS
from dpt.contracts import ContractError

#: No beam has enough photons to measure a greater depth.
DEEPEST = 30
NEEDS_DEPTHS = "the values are too large to be optical depths"


@dataclass(frozen=True)
class Finding:
    """What the data showed of one flaw.

    Attributes:
        name: "zingers", "bad pixels", "rings", "geometry", "motion", "drift", "scatter", "hardening" or
            "truncation".
        applied: Whether the scan was corrected for it.
        size: How large it is, in the unit that the function which corrects it names; None if the scan
            cannot tell.
        text: The same in words.
        standard_error: Of the size, where that is fitted and not counted.
    """

    name: str
    applied: bool
    size: float | None
    text: str
    standard_error: float | None = None

    def __str__(self) -> str:
        return f"{self.name}: {self.text}"


def check_names(argument: str, names: Iterable[str]) -> tuple[str, ...]:
    """Return the names of flaws. One name may stand alone."""
    if not isinstance(names, Iterable):
        raise ContractError(f"`{argument}` is {names!r}; a list of the flaws' names is needed")
    listed = [names] if isinstance(names, str) else names
    return tuple(one_of(f"a name in `{argument}`", name, FLAWS) for name in listed)


def absent(name: str) -> Finding:
    return Finding(name, False, 0.0, "none found")


def undetermined(name: str, reason: str) -> Finding:
    return Finding(name, False, None, f"not determined; {reason}")
