"""Resampling through a B-spline field. The arithmetic is in the storage type."""

from dataclasses import replace
from typing import Any

from dpt.backends._names import BUILT_IN, Backend, Declaration, Formula, Precision, served_by


def _declare(tolerance: float, note: str = "", **on_cuda: Any) -> Declaration:
    row = served_by(BUILT_IN, fast=tolerance, note=note)
    vectors = replace(row.cells[Backend.SIMD], precisions=(Precision.FLOAT32,))
    return replace(
        row,
        cells={**row.cells, Backend.SIMD: vectors, Backend.CUDA: replace(row.cells[Backend.CUDA], **on_cuda)},
    )


_KNOTS = "a sample within rounding of a voxel plane may take the slope of the other side"

ROWS = {
    Formula.DEFORMATION: _declare(1e-4),
    Formula.DEFORMATION_VJP: _declare(1e-3, _KNOTS, reproducible=False),
    Formula.DEFORMATION_JVP: _declare(1e-3, _KNOTS),
}
