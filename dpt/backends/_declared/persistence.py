"""H0 persistence. The results are indices under a total order, so all back ends agree exactly."""

from dpt.backends._names import BOTH_PRECISIONS, FASTEST_FIRST, Backend, Coverage, Declaration, Formula

_EXACT = Coverage(precisions=BOTH_PRECISIONS, tolerance={"exact": 0.0}, reproducible=True)

ROWS = {
    Formula.H0_EDGES: Declaration(dict.fromkeys(Backend, _EXACT), FASTEST_FIRST),
    Formula.GRID_H0_PAIRS: Declaration(dict.fromkeys(Backend, _EXACT), FASTEST_FIRST),
}
