"""The projector and its derivatives."""

from dataclasses import replace

from dpt.backends._names import BUILT_IN, Backend, Formula, served_by

_SCATTER = served_by(BUILT_IN, exact=1e-5, fast=1e-4)
_ATOMIC = replace(_SCATTER.cells[Backend.CUDA], reproducible=False, note="sums with atomics")

ROWS = {
    Formula.PROJECTION: served_by(BUILT_IN, exact=1e-11, fast=1e-4),
    Formula.PROJECTION_POSE_VJP: served_by(BUILT_IN, exact=1e-9, fast=1e-2),
    Formula.PROJECTION_VOLUME_VJP: replace(_SCATTER, cells={**_SCATTER.cells, Backend.CUDA: _ATOMIC}),
    Formula.PROJECTION_SENSITIVITIES: served_by(BUILT_IN, exact=1e-9, fast=1e-2),
}
