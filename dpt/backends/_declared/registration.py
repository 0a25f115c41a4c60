"""The composed formulas of registration: a projection, and a comparison that leaves only a few numbers."""

from dpt.backends._names import FASTEST_FIRST, Backend, Coverage, Declaration, Formula, Precision


def _row(tolerance: float, *parts: Formula) -> Declaration:
    cell = Coverage(precisions=(Precision.FLOAT32,), tolerance={"fast": tolerance}, reproducible=True)
    return Declaration(dict.fromkeys(Backend, cell), FASTEST_FIRST, parts)


ROWS = {
    Formula.PROJECTION_NORMAL_EQUATIONS: _row(1e-2, Formula.PROJECTION, Formula.PROJECTION_SENSITIVITIES),
    Formula.PROJECTION_SHIFT_SCORES: _row(1e-3, Formula.PROJECTION),
}
