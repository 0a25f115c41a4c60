"""Optical depth along rays through a voxel grid, and its derivatives, over caller-owned Warp arrays."""

from dpt.projection._operators import (
    project_optical_depth,
    projection_jvp,
    projection_pose_sensitivities,
    projection_vjp,
)
from dpt.projection._rays import RayWorkspace, prepare_rays, project_rays, rays_vjp
from dpt.projection._spec import ProjectionSpec
from dpt.projection._workspace import ProjectionWorkspace, prepare_projection

__all__ = [
    "ProjectionSpec",
    "ProjectionWorkspace",
    "RayWorkspace",
    "prepare_projection",
    "prepare_rays",
    "project_optical_depth",
    "project_rays",
    "projection_jvp",
    "projection_pose_sensitivities",
    "projection_vjp",
    "rays_vjp",
]
