"""Views, and rigid poses."""

from dpt.geometry._astra import views_from_astra, views_to_astra
from dpt.geometry._carm import carm_view
from dpt.geometry._drr_cameras import (
    views_from_diffdrr,
    views_from_nanodrr,
    views_to_diffdrr,
    views_to_nanodrr,
)
from dpt.geometry._framing import framing_views
from dpt.geometry._matrices import view_from_camera, view_from_matrix, view_to_camera, view_to_matrix
from dpt.geometry._packing import pack_views, unpack_views
from dpt.geometry._placement import MissWarning
from dpt.geometry._se3 import chart_gradient, pack_pose, se3_exp, se3_log
from dpt.geometry._trajectories import circular_views, helical_views
from dpt.geometry._views import CylindricalGeometry, DetectorGeometry, ParallelGeometry, View

__all__ = [
    "CylindricalGeometry",
    "DetectorGeometry",
    "MissWarning",
    "ParallelGeometry",
    "View",
    "carm_view",
    "chart_gradient",
    "circular_views",
    "framing_views",
    "helical_views",
    "pack_pose",
    "pack_views",
    "se3_exp",
    "se3_log",
    "unpack_views",
    "view_from_camera",
    "view_from_matrix",
    "view_to_camera",
    "view_to_matrix",
    "views_from_astra",
    "views_from_diffdrr",
    "views_from_nanodrr",
    "views_to_astra",
    "views_to_diffdrr",
    "views_to_nanodrr",
]
