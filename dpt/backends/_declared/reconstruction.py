"""The back projector of FDK, its transpose, and the dual step of total variation."""

from dataclasses import replace

from dpt.backends._names import BUILT_IN, Backend, Declaration, Formula, Precision, served_by

# Every value is written by one thread, which sums in a fixed order.
_ORDERED = served_by(BUILT_IN, (Precision.FLOAT32,), fast=1e-4)
_ATOMIC = replace(_ORDERED.cells[Backend.CUDA], reproducible=False, note="sums with atomics")
_SPLATTING = replace(_ORDERED, cells={**_ORDERED.cells, Backend.CUDA: _ATOMIC})
_GRIDDING = replace(
    _ORDERED.cells[Backend.SIMD],
    tolerance={"fast": 1e-1},
    note="it drops what linear interpolation adds above one cycle a pixel: 6% of white noise, and 0.3% of "
    "a smooth image",
)


def _offer_fourier(row: Declaration) -> Declaration:
    offers = (Backend.CUDA, Backend.FOURIER, Backend.SIMD, Backend.PORTABLE)
    return Declaration({**row.cells, Backend.FOURIER: _GRIDDING}, offers)


ROWS = {
    Formula.FDK_BACKPROJECTION: served_by(
        BUILT_IN,
        (Precision.FLOAT32,),
        fast=1e-4,
        note="voxels next to a source, whose weight has no bound, are less exact",
    ),
    Formula.FDK_BACKPROJECTION_VJP: _SPLATTING,
    Formula.PARALLEL_BACKPROJECTION: _offer_fourier(_ORDERED),
    Formula.PARALLEL_BACKPROJECTION_VJP: _offer_fourier(_SPLATTING),
    Formula.TV_STEP: _ORDERED,
}
