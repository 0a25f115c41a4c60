"""The rows of the table."""

from dataclasses import replace
from typing import Any

from dpt.backends._names import Backend, Declaration, Formula, Precision, served_by

_SINGLE = (Precision.FLOAT32,)
_KNOTS = "a sample within rounding of a voxel plane may take the slope of the other side"


def _amend(row: Declaration, backend: Backend, **changes: Any) -> Declaration:
    return replace(row, cells={**row.cells, backend: replace(row.cells[backend], **changes)})


def _with_atomics(row: Declaration) -> Declaration:
    return _amend(row, Backend.CUDA, reproducible=False, note="sums with atomics")


def _with_fourier(row: Declaration) -> Declaration:
    note = (
        "it drops what linear interpolation adds above one cycle a pixel: 6% of white noise, and 0.3% of a "
        "smooth image"
    )
    row = replace(row, offers=(Backend.CUDA, Backend.FOURIER, Backend.SIMD, Backend.PORTABLE))
    return _amend(
        row, Backend.FOURIER, precisions=_SINGLE, tolerance={"fast": 0.1}, reproducible=True, note=note
    )


def _deformation(tolerance: float, note: str = "") -> Declaration:
    """The arithmetic is in the storage type."""
    return _amend(served_by(fast=tolerance, note=note), Backend.SIMD, precisions=_SINGLE)


_DEPTHS, _MOTION = served_by(exact=1e-11, fast=1e-4), served_by(exact=1e-9, fast=1e-2)
_SUMS = _with_atomics(served_by(exact=1e-5, fast=1e-4))
# Every value is written by one thread, which sums in a fixed order.
_ORDERED = served_by(_SINGLE, fast=1e-4)
_HISTORIES = served_by(
    _SINGLE,
    fast=1e-2,
    note="FP32 sends a few histories in 10,000 another way; the tolerance is for the sum of all the outputs",
)

ROWS = {
    Formula.PROJECTION: _DEPTHS,
    Formula.PROJECTION_POSE_VJP: _MOTION,
    Formula.PROJECTION_VOLUME_VJP: _SUMS,
    Formula.PROJECTION_SENSITIVITIES: _MOTION,
    Formula.PROJECTION_VIEW_VJP: _MOTION,
    Formula.PROJECTION_JVP: _MOTION,
    Formula.LABEL_PROJECTION: served_by(exact=1e-4, fast=1e-4),
    Formula.RAY_PROJECTION: _DEPTHS,
    Formula.RAY_ENDS_VJP: _MOTION,
    Formula.RAY_VOLUME_VJP: _SUMS,
    Formula.TRANSMISSION: served_by(exact=1e-13),
    Formula.TRANSMISSION_VJP: served_by(exact=1e-12),
    Formula.SPECTRAL: served_by(exact=1e-12, fast=1e-4),
    Formula.SPECTRAL_VJP: served_by(exact=1e-11, fast=1e-4),
    Formula.TRANSPORT: _HISTORIES,
    Formula.TRANSPORT_VJP: _HISTORIES,
    # Registration's: a projection, and a comparison that leaves only a few numbers.
    Formula.PROJECTION_NORMAL_EQUATIONS: served_by(
        _SINGLE, fast=1e-2, composed_of=(Formula.PROJECTION, Formula.PROJECTION_SENSITIVITIES)
    ),
    Formula.PROJECTION_SHIFT_SCORES: served_by(_SINGLE, fast=1e-3, composed_of=(Formula.PROJECTION,)),
    Formula.FDK_BACKPROJECTION: served_by(
        _SINGLE, fast=1e-4, note="voxels next to a source, whose weight has no bound, are less exact"
    ),
    Formula.FDK_BACKPROJECTION_VJP: _with_atomics(_ORDERED),
    Formula.PARALLEL_BACKPROJECTION: _with_fourier(_ORDERED),
    Formula.PARALLEL_BACKPROJECTION_VJP: _with_fourier(_with_atomics(_ORDERED)),
    Formula.TV_STEP: _ORDERED,
    Formula.DEFORMATION: _deformation(1e-4),
    Formula.DEFORMATION_VJP: _amend(_deformation(1e-3, _KNOTS), Backend.CUDA, reproducible=False),
    Formula.DEFORMATION_JVP: _deformation(1e-3, _KNOTS),
    # These give indices under a total order, so back ends agree on equal values.
    Formula.H0_EDGES: served_by(exact=0.0),
    Formula.H0_POINT_EDGES: served_by(
        exact=0.0, note="back ends may differ where two distances tie within rounding"
    ),
    Formula.GRID_H0_PAIRS: served_by(exact=0.0),
}
