"""The composed formulas of registration: a projection, and a comparison that leaves only a few numbers."""

from dpt.backends._names import BUILT_IN, Formula, Precision, served_by

ROWS = {
    Formula.PROJECTION_NORMAL_EQUATIONS: served_by(
        BUILT_IN,
        (Precision.FLOAT32,),
        fast=1e-2,
        composed_of=(Formula.PROJECTION, Formula.PROJECTION_SENSITIVITIES),
    ),
    Formula.PROJECTION_SHIFT_SCORES: served_by(
        BUILT_IN, (Precision.FLOAT32,), fast=1e-3, composed_of=(Formula.PROJECTION,)
    ),
}
