"""The back projector of FDK, and the dual step of total variation."""

from dpt.backends._names import FASTEST_FIRST, Backend, Coverage, Declaration, Formula, Precision


def _row(note: str = "") -> Declaration:
    # Every voxel is written by one thread, which sums in a fixed order.
    cell = Coverage(precisions=(Precision.FLOAT32,), tolerance={"fast": 1e-4}, reproducible=True, note=note)
    return Declaration(dict.fromkeys(Backend, cell), FASTEST_FIRST)


ROWS = {
    Formula.FDK_BACKPROJECTION: _row("voxels next to a source, whose weight has no bound, are less exact"),
    Formula.TV_STEP: _row(),
}
