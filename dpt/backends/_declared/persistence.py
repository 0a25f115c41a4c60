"""H0 persistence. The results are indices under a total order, so all back ends agree exactly."""

from dpt.backends._names import Formula, served_everywhere

ROWS = {
    Formula.H0_EDGES: served_everywhere(exact=0.0),
    Formula.GRID_H0_PAIRS: served_everywhere(exact=0.0),
}
