"""H0 persistence. The results are indices under a total order, so back ends agree on equal values."""

from dpt.backends._names import BUILT_IN, Formula, served_by

ROWS = {
    Formula.H0_EDGES: served_by(BUILT_IN, exact=0.0),
    Formula.H0_POINT_EDGES: served_by(
        BUILT_IN, exact=0.0, note="back ends may differ where two distances tie within rounding"
    ),
    Formula.GRID_H0_PAIRS: served_by(BUILT_IN, exact=0.0),
}
