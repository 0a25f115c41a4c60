"""The projector and its derivatives."""

from dataclasses import replace

from dpt.backends._names import BUILT_IN, Backend, Formula, served_by

_DEPTHS = served_by(BUILT_IN, exact=1e-11, fast=1e-4)
_MOTION = served_by(BUILT_IN, exact=1e-9, fast=1e-2)
_SUMS = served_by(BUILT_IN, exact=1e-5, fast=1e-4)
_ATOMIC = replace(_SUMS.cells[Backend.CUDA], reproducible=False, note="sums with atomics")
_SCATTER = replace(_SUMS, cells={**_SUMS.cells, Backend.CUDA: _ATOMIC})

ROWS = {
    Formula.PROJECTION: _DEPTHS,
    Formula.PROJECTION_POSE_VJP: _MOTION,
    Formula.PROJECTION_VOLUME_VJP: _SCATTER,
    Formula.PROJECTION_SENSITIVITIES: _MOTION,
    Formula.PROJECTION_VIEW_VJP: _MOTION,
    Formula.PROJECTION_JVP: _MOTION,
    Formula.LABEL_PROJECTION: served_by(BUILT_IN, exact=1e-4, fast=1e-4),
    Formula.RAY_PROJECTION: _DEPTHS,
    Formula.RAY_ENDS_VJP: _MOTION,
    Formula.RAY_VOLUME_VJP: _SCATTER,
}
