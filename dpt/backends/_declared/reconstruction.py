"""The back projector of FDK, its transpose, and the dual step of total variation."""

from dataclasses import replace

from dpt.backends._names import BUILT_IN, Backend, Formula, Precision, served_by

# Every value is written by one thread, which sums in a fixed order.
_ORDERED = served_by(BUILT_IN, (Precision.FLOAT32,), fast=1e-4)
_ATOMIC = replace(_ORDERED.cells[Backend.CUDA], reproducible=False, note="sums with atomics")

ROWS = {
    Formula.FDK_BACKPROJECTION: served_by(
        BUILT_IN,
        (Precision.FLOAT32,),
        fast=1e-4,
        note="voxels next to a source, whose weight has no bound, are less exact",
    ),
    Formula.FDK_BACKPROJECTION_VJP: replace(_ORDERED, cells={**_ORDERED.cells, Backend.CUDA: _ATOMIC}),
    Formula.TV_STEP: _ORDERED,
}
