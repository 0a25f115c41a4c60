"""Optical depth along rays through a voxel grid, and its derivatives, over caller-owned Warp arrays."""

from dpt.projection._operators import project_optical_depth, projection_pose_sensitivities, projection_vjp
from dpt.projection._spec import ProjectionSpec
from dpt.projection._workspace import ProjectionWorkspace, prepare_projection

__all__ = [
    "ProjectionSpec",
    "ProjectionWorkspace",
    "prepare_projection",
    "project_optical_depth",
    "projection_pose_sensitivities",
    "projection_vjp",
]
