"""H0 persistence. The results are indices under a total order, so all back ends agree exactly."""

from dpt.backends._names import BUILT_IN, Formula, served_by

ROWS = {
    Formula.H0_EDGES: served_by(BUILT_IN, exact=0.0),
    Formula.GRID_H0_PAIRS: served_by(BUILT_IN, exact=0.0),
}
