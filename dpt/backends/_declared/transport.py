"""Monte Carlo photon transport."""

from dpt.backends._names import BUILT_IN, Formula, Precision, served_by

_NOTE = "FP32 sends a few histories in 10,000 another way; the tolerance is for the sum of all the outputs"
_HISTORIES = served_by(BUILT_IN, (Precision.FLOAT32,), note=_NOTE, fast=1e-2)

ROWS = {Formula.TRANSPORT: _HISTORIES, Formula.TRANSPORT_VJP: _HISTORIES}
