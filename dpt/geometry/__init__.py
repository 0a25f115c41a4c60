"""Views, and rigid poses."""

from dpt.geometry._carm import carm_view
from dpt.geometry._se3 import chart_gradient, pack_pose, se3_exp, se3_log
from dpt.geometry._views import DetectorGeometry, ParallelGeometry, View

__all__ = [
    "DetectorGeometry",
    "ParallelGeometry",
    "View",
    "carm_view",
    "chart_gradient",
    "pack_pose",
    "se3_exp",
    "se3_log",
]
