"""The H0 bars of a grid as tensors, and a loss on the number of components."""

from functools import partial

import torch
import warp as wp

from dpt._arguments import finite_number, flag, whole_number
from dpt.contracts import ContractError
from dpt.persistence import GridH0Workspace, grid_h0_pairs, prepare_grid_h0
from dpt.persistence._grid import grid_shape
from dpt.persistence._grid_engines import Filtration
from dpt.torch._bridge import WorkspaceCache, refuse_capture, require_tensor, shared
from dpt.torch._indices import find_indices

# Few are kept, because each is four times the size of its volume.
_workspaces: WorkspaceCache[GridH0Workspace] = WorkspaceCache(capacity=3)


def _find_pairs(
    filtration: str, connectivity: str, threshold: float, validate: bool, values: torch.Tensor
) -> torch.Tensor:
    """Return the (birth, death) indices in order of birth."""
    refuse_capture("the H0 persistence of a grid", values)
    shape = grid_shape("the shape of values", tuple(values.shape))
    precision = "float64" if values.dtype == torch.float64 else "float32"

    def prepare(device: wp.Device, stream: wp.Stream | None) -> GridH0Workspace:
        return prepare_grid_h0(
            shape,
            filtration=filtration,
            connectivity=connectivity,
            threshold=threshold,
            precision=precision,
            device=device,
            stream=stream,
        )

    key = (shape, precision, Filtration.parse(filtration, connectivity, threshold))
    workspace = _workspaces.get(key, values.device, prepare)
    grid = values.to(getattr(torch, precision))
    pairs = torch.empty((workspace.max_bars, 2), dtype=torch.int32, device=values.device)
    count = torch.empty(1, dtype=torch.int32, device=values.device)
    grid_h0_pairs(
        shared(grid), workspace=workspace, out_pairs=shared(pairs), out_count=shared(count), validate=validate
    )
    return pairs[: int(count)].long()


def grid_h0_persistence(
    values: torch.Tensor,
    *,
    filtration: str = "sublevel",
    connectivity: str = "face",
    threshold: float = 0.0,
    validate: bool = True,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the H0 bars of a 2D or 3D tensor, longest first, on its device.

    The options are those of `dpt.persistence.prepare_grid_h0`; `validate` refuses NaN.

    Returns:
        `pairs`, int64 (bars, 2): the flat indices of each birth and death voxel; and `bars`, (bars, 2):
        the values there, which carry gradients. The first bar never ends: its death has index -1 and
        the value inf, or -inf for superlevel sets.
    """
    require_tensor("values", values)
    pairs = find_indices(partial(_find_pairs, filtration, connectivity, threshold, validate), values)
    levels = values.reshape(-1)
    births, deaths = levels.detach()[pairs].double().unbind(1)
    endless = pairs[:, 1] < 0
    # Bars from an infinite level are infinitely long too, and must not come before the endless one.
    lengths = (deaths - births).abs().clamp(max=torch.finfo(torch.float64).max)
    pairs = pairs[lengths.masked_fill(endless, torch.inf).argsort(descending=True, stable=True)]
    return pairs, levels[pairs].masked_fill(
        pairs < 0, -torch.inf if filtration == "superlevel" else torch.inf
    )


class GridH0Loss(torch.nn.Module):
    """A loss that says "this image or volume has `components` connected components".

    The `components` longest bars are wanted. The loss is the sum of the squared lengths of all other
    bars, plus the squares by which the wanted bars fall short of `contrast`. It is a scalar in the
    squared units of the values, and at least FP32. A bar's gradient reaches its birth and death voxels.

    Args:
        components: How many components there should be, at least 1.
        contrast: The length that wanted bars should have, in the units of the values. With 0, the
            loss says "at most `components`". A wanted bar that does not exist has length 0 and no gradient.
        filtration: "superlevel" counts bright components, and "sublevel" dark ones such as holes.
        connectivity: "face" or "full".
        spatial_dims: 2 or 3 for a batch: the last axes are then the grid, and the loss is the mean over
            the others. With None the input is one 2D or 3D grid.
        validate: Refuse NaN.
    """

    def __init__(
        self,
        components: int,
        *,
        contrast: float = 0.0,
        filtration: str = "superlevel",
        connectivity: str = "face",
        spatial_dims: int | None = None,
        validate: bool = True,
    ) -> None:
        super().__init__()
        Filtration.parse(filtration, connectivity, 0.0)
        if finite_number("contrast", contrast) < 0:
            raise ContractError(f"contrast is {contrast}; a number that is not negative is needed")
        self.components = whole_number("components", components)
        self.contrast = float(contrast)
        self.filtration = filtration
        self.connectivity = connectivity
        self.spatial_dims = (
            None if spatial_dims is None else whole_number("spatial_dims", spatial_dims, least=2, most=3)
        )
        self.validate = flag("validate", validate)

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        """Return the loss of `values`: (ny, nx) or (nz, ny, nx), after any batch axes."""
        require_tensor("values", values)
        if self.spatial_dims is None:
            return self._grid_loss(values)
        if values.ndim < self.spatial_dims or not values.numel():
            raise ContractError(
                f"values has shape {tuple(values.shape)}; at least one {self.spatial_dims}D grid is needed"
            )
        grids = values.reshape(-1, *values.shape[-self.spatial_dims :])
        return torch.stack([self._grid_loss(grid) for grid in grids]).mean()

    def _grid_loss(self, values: torch.Tensor) -> torch.Tensor:
        pairs = find_indices(
            partial(_find_pairs, self.filtration, self.connectivity, 0.0, self.validate), values
        )
        # The endless bar is always one of those wanted, and is long enough.
        ends = values.reshape(-1).gather(0, pairs[pairs[:, 1] >= 0].view(-1)).view(-1, 2)
        births, deaths = ends.to(torch.promote_types(values.dtype, torch.float32)).unbind(1)
        lengths = (deaths - births).abs()
        wanted, places = lengths.topk(min(self.components - 1, len(lengths)))
        missing = self.components - 1 - len(wanted)
        shortfall = (self.contrast - wanted).clamp(min=0).square().sum() + missing * self.contrast**2
        return lengths.index_fill(0, places, 0.0).square().sum() + shortfall
