"""A volume resampled through a cubic B-spline field, with its VJP to both, its JVP and its tape step."""

from dpt.deformation._lattice import control_grid, displacements
from dpt.deformation._operator import (
    DeformationSpec,
    DeformationWorkspace,
    deform,
    deformation_jvp,
    deformation_vjp,
    prepare_deformation,
)

__all__ = [
    "DeformationSpec",
    "DeformationWorkspace",
    "control_grid",
    "deform",
    "deformation_jvp",
    "deformation_vjp",
    "displacements",
    "prepare_deformation",
]
