"""The back projector of FDK, and the dual step of total variation."""

from dpt.backends._names import BUILT_IN, Formula, Precision, served_by

# Every voxel is written by one thread, which sums in a fixed order.
ROWS = {
    Formula.FDK_BACKPROJECTION: served_by(
        BUILT_IN,
        (Precision.FLOAT32,),
        fast=1e-4,
        note="voxels next to a source, whose weight has no bound, are less exact",
    ),
    Formula.TV_STEP: served_by(BUILT_IN, (Precision.FLOAT32,), fast=1e-4),
}
