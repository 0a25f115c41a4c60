"""What the table is made of."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TypeVar

_Implementation = TypeVar("_Implementation")


class Backend(StrEnum):
    """A way to compute formulas."""

    REFERENCE = "reference"  # NumPy in FP64: the specification
    CUDA = "cuda"  # Warp kernels on an NVIDIA GPU
    PORTABLE = "portable"  # the same kernels on the CPU
    SIMD = "simd"  # vector kernels on all CPU cores
    FOURIER = "fourier"  # FFTs on all CPU cores, for a parallel beam


class Precision(StrEnum):
    """The storage type of an operator's values."""

    FLOAT32 = "float32"
    FLOAT64 = "float64"


class Formula(StrEnum):
    """Everything that can be accelerated: single operator calls, and fusions of them that a job elects."""

    PROJECTION = "projection"
    PROJECTION_POSE_VJP = "projection_pose_vjp"
    PROJECTION_VOLUME_VJP = "projection_volume_vjp"
    PROJECTION_SENSITIVITIES = "projection_sensitivities"
    PROJECTION_VIEW_VJP = "projection_view_vjp"
    PROJECTION_JVP = "projection_jvp"
    LABEL_PROJECTION = "label_projection"
    RAY_PROJECTION = "ray_projection"
    RAY_ENDS_VJP = "ray_ends_vjp"
    RAY_VOLUME_VJP = "ray_volume_vjp"
    PROJECTION_NORMAL_EQUATIONS = "projection_normal_equations"
    PROJECTION_SHIFT_SCORES = "projection_shift_scores"
    TRANSMISSION = "transmission"
    TRANSMISSION_VJP = "transmission_vjp"
    SPECTRAL = "spectral"
    SPECTRAL_VJP = "spectral_vjp"
    TRANSPORT = "transport"
    TRANSPORT_VJP = "transport_vjp"
    FDK_BACKPROJECTION = "fdk_backprojection"
    FDK_BACKPROJECTION_VJP = "fdk_backprojection_vjp"
    PARALLEL_BACKPROJECTION = "parallel_backprojection"
    PARALLEL_BACKPROJECTION_VJP = "parallel_backprojection_vjp"
    DEFORMATION = "deformation"
    DEFORMATION_VJP = "deformation_vjp"
    DEFORMATION_JVP = "deformation_jvp"
    TV_STEP = "tv_step"
    H0_EDGES = "h0_edges"
    H0_POINT_EDGES = "h0_point_edges"
    GRID_H0_PAIRS = "grid_h0_pairs"


@dataclass(frozen=True, kw_only=True)
class Coverage:
    """What one back end promises for one formula.

    Attributes:
        precisions: The storage types served; empty when the formula is absent.
        tolerance: For each numerics served, the error against the reference as a share of the largest
            output, before rounding to the storage type.
        reproducible: Whether the bits are the same from run to run, for any number of threads.
        note: Why the formula is absent, or a limit.
    """

    precisions: tuple[Precision, ...] = ()
    tolerance: Mapping[str, float] = field(default_factory=dict)
    reproducible: bool = False
    note: str = ""

    @property
    def served(self) -> bool:
        """False when the back end lacks the formula."""
        return bool(self.precisions)

    @property
    def numerics(self) -> tuple[str, ...]:
        """The numerics served."""
        return tuple(self.tolerance)


@dataclass(frozen=True)
class Choice:
    """The back end that a workspace uses, and why each earlier offer was declined."""

    backend: Backend
    declined: Mapping[Backend, str]


@dataclass(frozen=True)
class Declaration:
    """One row of the table: a cell for every back end, and the order of offers."""

    cells: Mapping[Backend, Coverage]
    offers: tuple[Backend, ...]
    composed_of: tuple[Formula, ...] = ()


# Listed by hand, so that a new member of `Backend` has no cells until each row declares one.
BUILT_IN = (Backend.REFERENCE, Backend.CUDA, Backend.PORTABLE, Backend.SIMD)
# The reference is never offered: it runs only when it is asked for by name.
FASTEST_FIRST = (Backend.CUDA, Backend.SIMD, Backend.PORTABLE)


def by_backend(
    reference: _Implementation, threads: _Implementation, simd: _Implementation
) -> dict[Backend, _Implementation]:
    """Return an operator's implementation for each back end. `threads` launches plain Warp kernels."""
    return {
        Backend.REFERENCE: reference,
        Backend.CUDA: threads,
        Backend.PORTABLE: threads,
        Backend.SIMD: simd,
    }


def served_by(
    precisions: tuple[Precision, ...] = tuple(Precision),
    *,
    composed_of: tuple[Formula, ...] = (),
    note: str = "",
    **tolerance: float,
) -> Declaration:
    """Return the row of a formula that `BUILT_IN` serve reproducibly, with a tolerance per numerics mode."""
    cells = dict.fromkeys(
        BUILT_IN, Coverage(precisions=precisions, tolerance=tolerance, reproducible=True, note=note)
    )
    cells[Backend.FOURIER] = Coverage(note="it only back-projects parallel beams")
    return Declaration(cells, FASTEST_FIRST, composed_of)
