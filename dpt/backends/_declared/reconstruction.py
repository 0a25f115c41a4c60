"""The back projector of FDK."""

from dpt.backends._names import FASTEST_FIRST, Backend, Coverage, Declaration, Formula, Precision

# Every voxel is summed by one thread, in the order of the views.
_GATHERED = Coverage(precisions=(Precision.FLOAT32,), tolerance={"fast": 1e-4}, reproducible=True)

ROWS = {Formula.FDK_BACKPROJECTION: Declaration(dict.fromkeys(Backend, _GATHERED), FASTEST_FIRST)}
