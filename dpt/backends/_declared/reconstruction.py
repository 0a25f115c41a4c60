"""The back projector of FDK, and the dual step of total variation."""

from dpt.backends._names import Formula, Precision, served_everywhere

# Every voxel is written by one thread, which sums in a fixed order.
ROWS = {
    Formula.FDK_BACKPROJECTION: served_everywhere(
        (Precision.FLOAT32,),
        fast=1e-4,
        note="voxels next to a source, whose weight has no bound, are less exact",
    ),
    Formula.TV_STEP: served_everywhere((Precision.FLOAT32,), fast=1e-4),
}
