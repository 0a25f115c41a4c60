"""The components and holes of a grid as tensors, and a loss on the number of components."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from dpt._arguments import ceil_div, finite_number, flag, whole_number
from dpt.contracts import ContractError
from dpt.persistence import GridH0Workspace, grid_h0_pairs, prepare_grid_h0
from dpt.persistence._grid import grid_shape, refuse_nan
from dpt.persistence._grid_engines import Filtration
from dpt.persistence._holes import complement, unframe
from dpt.torch._bridge import WorkspaceCache, borrow, refuse_capture, require_tensor
from dpt.torch._indices import index_op, prepare_for

# Few are kept, because each is four times the size of its volume.
_workspaces: WorkspaceCache[GridH0Workspace] = WorkspaceCache(capacity=4)


def find_pairs(values: Tensor, validate: bool, **options: Any) -> Tensor:
    """Return the (birth, death) indices of one grid's components, in order of birth."""
    refuse_capture("the H0 persistence of a grid", values)
    shape = grid_shape("the shape of values", tuple(values.shape))
    workspace, grid = prepare_for(values, _workspaces, prepare_grid_h0, shape, **options)
    pairs, count = (grid.new_empty(size, dtype=torch.int32) for size in ((workspace.max_bars, 2), (1,)))
    outputs: dict[str, Any] = {"out_pairs": borrow(pairs, flat=False), "out_count": borrow(count)}
    grid_h0_pairs(borrow(grid), workspace=workspace, **outputs, validate=validate)
    return pairs[: int(count)].long()


def _require_grid(values: Tensor) -> None:
    require_tensor("values", values)
    if values.ndim not in (2, 3):
        grid_shape("the shape of values", tuple(values.shape))


def as_grids(name: str, values: Tensor, spatial_dims: int) -> Tensor:
    """Return a checked tensor with one batch axis before its last `spatial_dims`."""
    require_tensor(name, values)
    if values.ndim < spatial_dims or not values.numel():
        needed = f"at least one {spatial_dims}D grid is needed"
        raise ContractError(f"{name} has shape {tuple(values.shape)}; {needed}")
    return values.reshape(-1, *values.shape[-spatial_dims:])


def _empty_bars(values: Tensor, *options: object) -> Tensor:
    return values.new_empty((torch.library.get_ctx().new_dynamic_size(), 2), dtype=torch.int64)


@index_op("grid_bars", _empty_bars, waits=True)
def _find_bars(
    values: Tensor, holes: bool, filtration: str, connectivity: str, threshold: float, validate: bool
) -> Tensor:
    """Return the (birth, death) indices of a grid's components or holes, longest first."""
    if holes:
        refuse_capture("the holes of a grid", values)
        shape = grid_shape("the shape of values", tuple(values.shape))
        if validate and values.isnan().any():
            refuse_nan("values", values.double().numpy(force=True))
        outside, opposite = complement(filtration, connectivity)
        framed = pad(values, (1, 1) * len(shape), value=outside)
        pairs = unframe(find_pairs(framed, False, **opposite, threshold=threshold), shape)
        # Only NaN, in an unchecked call, can put a bar in the frame.
        pairs = pairs.clamp(0, values.numel() - 1)
        pairs = pairs[pairs[:, 0].argsort(stable=True)]
    else:
        rule = {"filtration": filtration, "connectivity": connectivity, "threshold": threshold}
        pairs = find_pairs(values, validate, **rule)
    births, deaths = values.reshape(-1)[pairs].double().unbind(1)
    # Bars from an infinite level are infinitely long too, and must not come before the endless one.
    lengths = (deaths - births).abs().clamp(max=torch.finfo(torch.float64).max)
    return pairs[lengths.masked_fill(pairs[:, 1] < 0, torch.inf).argsort(descending=True, stable=True)]


def _persistence(
    values: Tensor, holes: bool, filtration: str, connectivity: str, threshold: float, validate: bool
) -> tuple[Tensor, Tensor]:
    _require_grid(values)
    # The check uses NumPy, which cannot be traced. The op makes it again when the graph runs.
    if not torch.compiler.is_compiling():
        Filtration.parse(filtration, connectivity, threshold)
    pairs = _find_bars(
        values.detach(), holes, filtration, connectivity, float(threshold), flag("validate", validate)
    )
    never = -torch.inf if filtration == "superlevel" else torch.inf
    return pairs, values.reshape(-1)[pairs].masked_fill(pairs < 0, never)


def grid_h0_persistence(
    values: Tensor,
    *,
    filtration: str = "sublevel",
    connectivity: str = "face",
    threshold: float = 0.0,
    validate: bool = True,
) -> tuple[Tensor, Tensor]:
    """Return the H0 bars of a 2D or 3D tensor, longest first, on its device.

    The options are those of `dpt.persistence.prepare_grid_h0`; `validate` refuses NaN.

    Returns:
        `pairs`, int64 (bars, 2): the flat indices of each birth and death voxel; and `bars`, (bars, 2):
        the values there, which carry gradients. The first bar never ends: its death has index -1 and
        the value inf, or -inf for superlevel sets.
    """
    return _persistence(values, False, filtration, connectivity, threshold, validate)


def grid_hole_persistence(
    values: Tensor,
    *,
    filtration: str = "sublevel",
    connectivity: str = "face",
    threshold: float = 0.0,
    validate: bool = True,
) -> tuple[Tensor, Tensor]:
    """Return the H1 bars of an image, or the H2 bars of a volume, longest first, on its device.

    Tunnels through a volume, its H1, are not computed. The options are those of
    `dpt.persistence.grid_holes`; `validate` refuses NaN.

    Returns:
        `pairs`, int64 (bars, 2): the flat indices of the voxels that close and that fill each hole; and
        `bars`, (bars, 2): the values there, which carry gradients.
    """
    return _persistence(values, True, filtration, connectivity, threshold, validate)


def _empty_ends(grids: Tensor, *options: object) -> Tensor:
    most = ceil_div(math.prod(grids.shape[1:]), 2)
    return grids.new_empty((grids.shape[0], most, 2), dtype=torch.int64)


@index_op("grid_h0_ends", _empty_ends, waits=True)
def _find_ends(grids: Tensor, filtration: str, connectivity: str, validate: bool, padded: bool) -> Tensor:
    """Return the (birth, death) indices of each of a batch of grids, in rows that -1 fills to one length.

    A compiled graph needs them `padded` to the most bars that there can be, which no value decides.
    """
    found = [find_pairs(grid, validate, filtration=filtration, connectivity=connectivity) for grid in grids]
    ends = _empty_ends(grids) if padded else found[0].new_empty((len(grids), max(map(len, found)), 2))
    for row, pairs in zip(ends.fill_(-1), found, strict=True):
        row[: len(pairs)] = pairs
    return ends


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
        self.components, self.contrast = whole_number("components", components), float(contrast)
        self.filtration, self.connectivity = filtration, connectivity
        self.spatial_dims, self.validate = spatial_dims, flag("validate", validate)
        if spatial_dims is not None:
            whole_number("spatial_dims", spatial_dims, least=2, most=3)

    def forward(self, values: Tensor) -> Tensor:
        """Return the loss of `values`: (ny, nx) or (nz, ny, nx), after any batch axes."""
        if self.spatial_dims is None:
            _require_grid(values)
        grids = as_grids("values", values, self.spatial_dims) if self.spatial_dims else values[None]
        options = (self.filtration, self.connectivity, self.validate, torch.compiler.is_compiling())
        pairs = _find_ends(grids.detach(), *options)
        ends = grids.flatten(1).gather(1, pairs.clamp(min=0).flatten(1)).view_as(pairs)
        # The endless bar is always one of those wanted, and is long enough. It counts as padding.
        ends = ends.to(torch.promote_types(values.dtype, torch.float32)).masked_fill(pairs[..., 1:] < 0, 0.0)
        lengths = (ends[..., 1] - ends[..., 0]).abs()
        wanted, places = lengths.topk(min(self.components - 1, lengths.shape[1]))
        # Sums in FP64 keep a grid's loss from depending on how much padding it has.
        excess = lengths.scatter(1, places, 0.0).square().sum(1, dtype=torch.float64)
        shortfall = (self.contrast - wanted).clamp(min=0).square().sum(1, dtype=torch.float64)
        missing = self.components - 1 - wanted.shape[1]
        return (excess + shortfall + missing * self.contrast**2).to(lengths.dtype).mean()
