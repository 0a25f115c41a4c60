"""The back projector of FDK, and the dual step of total variation."""

from dpt.backends._names import FASTEST_FIRST, Backend, Coverage, Declaration, Formula, Precision

# Every voxel is written by one thread, which sums in a fixed order.
_GATHERED = Coverage(precisions=(Precision.FLOAT32,), tolerance={"fast": 1e-4}, reproducible=True)

_ROW = Declaration(dict.fromkeys(Backend, _GATHERED), FASTEST_FIRST)

ROWS = {Formula.FDK_BACKPROJECTION: _ROW, Formula.TV_STEP: _ROW}
