"""H0 persistence: when connected components appear and merge, as indices into the input."""

from dpt.persistence._dense import H0Workspace, h0_batched, h0_edges, prepare_h0
from dpt.persistence._grid import GridBars, GridH0Workspace, grid_h0, grid_h0_pairs, prepare_grid_h0
from dpt.persistence._plots import plot_barcode, plot_diagram

__all__ = [
    "GridBars",
    "GridH0Workspace",
    "H0Workspace",
    "grid_h0",
    "grid_h0_pairs",
    "h0_batched",
    "h0_edges",
    "plot_barcode",
    "plot_diagram",
    "prepare_grid_h0",
    "prepare_h0",
]
