"""The transpose of FDK's back projector."""

from dataclasses import replace

from dpt.backends._names import BUILT_IN, Backend, Formula, Precision, served_by

_SPLAT = served_by(BUILT_IN, (Precision.FLOAT32,), fast=1e-4)
_ATOMIC = replace(_SPLAT.cells[Backend.CUDA], reproducible=False, note="sums with atomics")

ROWS = {Formula.FDK_BACKPROJECTION_VJP: replace(_SPLAT, cells={**_SPLAT.cells, Backend.CUDA: _ATOMIC})}
