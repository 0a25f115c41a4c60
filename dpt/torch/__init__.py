"""Differentiable torch functions over dpt's operators. Tensors are shared with Warp, not copied."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ImportError("dpt.torch needs the extra 'torch': install dpt-xray[torch]")

from dpt.torch._deformation import deform
from dpt.torch._dense_h0 import TopoH0Loss, h0_persistence
from dpt.torch._grid_h0 import GridH0Loss, grid_h0_persistence, grid_hole_persistence
from dpt.torch._loops import TopoH1Loss, TopoH1PointLoss, h1_persistence, h1_point_persistence
from dpt.torch._point_h0 import TopoH0PointLoss, h0_point_persistence
from dpt.torch._projection import Projector, project, project_rays
from dpt.torch._rigid import se3_exp
from dpt.torch._segmentation import TopoSegmentationLoss
from dpt.torch._similarity import ncc
from dpt.torch._spectral import expected_signal
from dpt.torch._transport import scatter_signal

__all__ = [
    "GridH0Loss",
    "Projector",
    "TopoH0Loss",
    "TopoH0PointLoss",
    "TopoH1Loss",
    "TopoH1PointLoss",
    "TopoSegmentationLoss",
    "deform",
    "expected_signal",
    "grid_h0_persistence",
    "grid_hole_persistence",
    "h0_persistence",
    "h0_point_persistence",
    "h1_persistence",
    "h1_point_persistence",
    "ncc",
    "project",
    "project_rays",
    "scatter_signal",
    "se3_exp",
]
