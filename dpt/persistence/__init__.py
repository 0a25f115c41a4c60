"""Persistence: when components and holes appear and vanish, as indices into the input."""

from dpt.persistence._dense import H0Workspace, h0_batched, h0_edges, prepare_h0
from dpt.persistence._grid import GridBars, GridH0Workspace, grid_h0, grid_h0_pairs, prepare_grid_h0
from dpt.persistence._holes import grid_holes
from dpt.persistence._loops import h1_edges
from dpt.persistence._plots import plot_barcode, plot_diagram
from dpt.persistence._points import H0PointsWorkspace, h0_point_edges, h0_points, prepare_h0_points

__all__ = [
    "GridBars",
    "GridH0Workspace",
    "H0PointsWorkspace",
    "H0Workspace",
    "grid_h0",
    "grid_h0_pairs",
    "grid_holes",
    "h0_batched",
    "h0_edges",
    "h0_point_edges",
    "h0_points",
    "h1_edges",
    "plot_barcode",
    "plot_diagram",
    "prepare_grid_h0",
    "prepare_h0",
    "prepare_h0_points",
]
