"""Looking things up in the table, and choosing from it."""

from collections.abc import Callable, Mapping, Sequence

from dpt._arguments import one_of
from dpt.backends._declared import ROWS
from dpt.backends._names import Backend, Choice, Coverage, Declaration, Formula, Precision
from dpt.contracts import ContractError


def check_complete(rows: Mapping[Formula, Declaration]) -> None:
    """Fail on a formula with an undeclared cell, or an offer that its cell does not back."""
    for formula in Formula:
        for backend in Backend:
            if formula not in rows or backend not in rows[formula].cells:
                raise LookupError(f"the coverage of {formula} on {backend} is not declared")
            if backend in rows[formula].offers and not rows[formula].cells[backend].served:
                raise LookupError(f"{formula} is offered to {backend}, where it is absent")


check_complete(ROWS)


def coverage(backend: Backend | str, formula: Formula | str) -> Coverage:
    """Return what `backend` promises for `formula`. Every pair has an answer."""
    return ROWS[one_of("formula", formula, Formula)].cells[one_of("backend", backend, Backend)]


def chain(formula: Formula | str, precision: Precision | str) -> tuple[Backend, ...]:
    """Return the back ends that are offered `formula`, in order. The first that accepts runs it."""
    row = ROWS[one_of("formula", formula, Formula)]
    storage = one_of("precision", precision, Precision)
    return tuple(backend for backend in row.offers if storage in row.cells[backend].precisions)


def choose(
    formulas: Sequence[Formula],
    precision: Precision | str,
    *,
    on_cuda: bool,
    numerics: str = "exact",
    forced: Backend | str | None = None,
    limits: Callable[[Backend], str | None] = lambda backend: None,
) -> Choice:
    """Pick one back end for all of a workspace's formulas, along the chain of the first.

    `limits` gives an operator's own reason, such as a size, for a back end to decline.
    """

    def objection(backend: Backend) -> str | None:
        if (backend is Backend.CUDA) != on_cuda:
            return "it runs on the CPU, not a CUDA device" if on_cuda else "it needs a CUDA device"
        for formula in formulas:
            cell = coverage(backend, formula)
            if not cell.served:
                return f"it lacks {formula} ({cell.note})"
            if precision not in cell.precisions:
                return f"it does not serve {formula} in {precision}"
            if numerics not in cell.numerics:
                return f"it does not serve {formula} with {numerics} numerics"
        return limits(backend)

    offers = chain(formulas[0], precision) if forced is None else (one_of("backend", forced, Backend),)
    declined: dict[Backend, str] = {}
    for backend in offers:
        reason = objection(backend)
        if reason is None:
            return Choice(backend, declined)
        declined[backend] = reason
    reasons = "; ".join(f"backend '{backend}' declines: {reason}" for backend, reason in declined.items())
    raise ContractError(reasons or f"no back end serves {formulas[0]} in {precision}")
