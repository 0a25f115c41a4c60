"""The table of methods, and the checks on their options."""

from dataclasses import replace
from typing import Any

from dpt._arguments import finite_number, one_of, whole_number
from dpt._reconstruction.fbp.fdk import FILTERS, Fdk
from dpt._reconstruction.method import Method, Options
from dpt._reconstruction.solvers.cgls import Cgls
from dpt._reconstruction.solvers.subset_methods import LeastSquaresTv, PoissonTv, Sart
from dpt.contracts import ContractError

METHODS: dict[str, type[Method]] = {
    "fdk": Fdk,
    "cgls": Cgls,
    "sart": Sart,
    "tv": LeastSquaresTv,
    "poisson": PoissonTv,
}


def check_options(method: str, views: int, **arguments: Any) -> Options:
    """Refuse an argument that the method does not take, and fill in its defaults for those that are None."""
    kind = METHODS[one_of("method", method, METHODS)]
    given = {name: value for name, value in arguments.items() if value is not None}
    for name in given:
        if name not in kind.takes:
            takers = ", ".join(repr(other) for other in METHODS if name in METHODS[other].takes)
            raise ContractError(f"method {method!r} takes no {name}; it is an option of {takers}")
    options = replace(kind.default_options(views), **{n: given[n] for n in given if hasattr(Options, n)})
    if finite_number("regularisation", options.regularisation) < 0:
        raise ContractError(
            f"regularisation is {options.regularisation}; a factor that is not negative is needed"
        )
    return Options(
        one_of("filter", options.filter, FILTERS),
        whole_number("iterations", options.iterations),
        whole_number("subsets", options.subsets, most=views),
        float(options.regularisation),
    )
