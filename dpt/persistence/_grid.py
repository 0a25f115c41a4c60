"""H0 persistence of 2D and 3D grids."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import warp as wp
from numpy.typing import ArrayLike, NDArray

from dpt._arguments import ceil_div, checked_shape, flag, instance_of, one_of
from dpt._runtime.buffers import STORAGE, Buffer, allocate, flat, to_device
from dpt._runtime.devices import DeviceLike, resolve_device
from dpt._runtime.workspace import Workspace
from dpt.backends import Backend, Formula, Precision
from dpt.backends._table import choose
from dpt.contracts import ContractError
from dpt.persistence._arrays import as_exact_floats, lend, sort_stably
from dpt.persistence._grid_engines import ENGINES, Filtration


def grid_shape(name: str, shape: Sequence[int]) -> tuple[int, ...]:
    sizes = tuple(shape) if isinstance(shape, Sequence | np.ndarray) else ()
    if len(sizes) not in (2, 3):
        raise ContractError(f"{name} is {shape!r}; (ny, nx) or (nz, ny, nx) is needed")
    return checked_shape(name, sizes, ("nz", "ny", "nx")[-len(sizes) :], "voxels")


def refuse_nan(name: str, values: NDArray) -> None:
    missing = np.isnan(values)
    if missing.any():
        place = ", ".join(str(i) for i in np.unravel_index(missing.argmax(), values.shape))
        raise ContractError(f"{name}[{place}] is NaN; numbers or infinities are needed")


class GridH0Workspace(Workspace):
    """The scratch for `grid_h0_pairs`, 16 bytes per voxel. Made by `prepare_grid_h0`.

    Attributes:
        shape: The grid's shape.
        dtype: The Warp type of the values.
        max_bars: The most bars that a grid of this shape can have, and so the rows of `out_pairs`.
    """

    _FAULTS = ("values holds NaN",)

    def __init__(self, shape: tuple[int, ...], rule: Filtration, dtype: type, *where: Any) -> None:
        super().__init__(*where)
        self.shape, self.dtype = shape, dtype
        # Bars are born at minima, and no two minima are adjacent.
        self.max_bars = math.prod(ceil_div(n, 2) for n in (shape if rule.full else [math.prod(shape)]))
        self._engine = ENGINES[self.backend](shape, rule, dtype, self._run, self._scratch)


def prepare_grid_h0(
    shape: Sequence[int],
    *,
    filtration: str = "sublevel",
    connectivity: str = "face",
    threshold: float = 0.0,
    precision: Precision | str = "float32",
    device: DeviceLike = None,
    stream: wp.Stream | None = None,
    backend: Backend | str | None = None,
) -> GridH0Workspace:
    """Choose a back end, load its kernels and allocate the scratch for `grid_h0_pairs`.

    Args:
        shape: (ny, nx) or (nz, ny, nx).
        filtration: "sublevel" admits low values first, so it finds dark components; "superlevel" finds
            bright ones. Equal values enter in order of flat index.
        connectivity: "face" joins 4 neighbours in 2D and 6 in 3D; "full" joins 8 and 26.
        threshold: Only bars longer than this are listed, in the units of the values.
        precision: "float32" or "float64", the type of the values.
        device: Where the buffers are. None is CUDA when present, else the CPU.
        stream: The CUDA stream for all calls. None is the device's current stream.
        backend: Forces a back end. None takes the first that accepts.
    """
    sizes = grid_shape("shape", shape)
    rule = Filtration.parse(filtration, connectivity, threshold)
    storage = one_of("precision", precision, Precision)
    resolved = resolve_device(device, stream, backend)
    choice = choose([Formula.GRID_H0_PAIRS], storage, on_cuda=resolved.is_cuda, forced=backend)
    return GridH0Workspace(sizes, rule, STORAGE[storage], resolved, stream, choice)


def grid_h0_pairs(
    values: wp.array,
    *,
    workspace: GridH0Workspace,
    out_pairs: wp.array,
    out_count: wp.array,
    stream: wp.Stream | None = None,
    validate: bool = True,
) -> None:
    """Find the voxels at which each connected component of a grid's level sets is born and dies.

    Args:
        values: The grid, of the workspace's shape or flat. Infinities are allowed.
        workspace: From `prepare_grid_h0`.
        out_pairs: int32, (workspace.max_bars, 2). The first rows receive the flat indices (birth, death),
            in ascending order of birth; the rest are left alone. The one bar that never ends has death -1.
        out_count: int32, (1,). Receives the number of bars.
        stream: None, or the workspace's stream.
        validate: Refuse NaN before writing. Without it the call does not synchronise, and NaN gives
            indices in range and a fault for `workspace.check_status()`.
    """
    instance_of("workspace", workspace, GridH0Workspace)
    workspace._refuse_tape("grid_h0_pairs")
    given = Buffer("values", values, workspace.dtype, [workspace.shape, (math.prod(workspace.shape),)])
    pairs = Buffer("out_pairs", out_pairs, wp.int32, [(workspace.max_bars, 2)])
    workspace._check_call(stream, [given], [pairs, Buffer("out_count", out_count, wp.int32, [(1,)])])
    if flag("validate", validate):
        # The scan also stops at infinities, which are allowed.
        workspace._scan(values, workspace._immediate)
        if workspace._take(workspace._immediate):
            refuse_nan("values", workspace._run.download(values).reshape(workspace.shape))
    workspace._engine.pair(flat(values), out_pairs, out_count, workspace._status(validate))


@dataclass(frozen=True, eq=False)
class GridBars:
    """The bars of a grid, longest first; bars of equal length are in order of birth voxel.

    Attributes:
        pairs: int64, (bars, 2): the flat indices of the birth and death voxels. The first component
            never ends, and its death is -1. Every hole ends.
        births: FP64, (bars,): the values at the birth voxels.
        deaths: FP64, (bars,): the values at the death voxels. That of the first component is inf, or -inf
            for superlevel sets.
    """

    pairs: NDArray[np.int64]
    births: NDArray[np.float64]
    deaths: NDArray[np.float64]

    @property
    def lengths(self) -> NDArray[np.float64]:
        """The persistence of each bar, `abs(death - birth)`. That of the first component is inf."""
        with np.errstate(invalid="ignore"):
            return np.where(self.pairs[:, 1] < 0, np.inf, np.abs(self.deaths - self.births))


def grid_h0(
    values: ArrayLike,
    *,
    filtration: str = "sublevel",
    connectivity: str = "face",
    threshold: float = 0.0,
    device: DeviceLike = None,
    backend: Backend | str | None = None,
) -> GridBars:
    """Return the H0 bars of a 2D or 3D NumPy array. The options are those of `prepare_grid_h0`."""
    grid = as_exact_floats("values", values)
    shape = grid_shape("the shape of values", grid.shape)
    options = {"filtration": filtration, "connectivity": connectivity, "threshold": threshold}
    with lend(grid, prepare_grid_h0, shape, device=device, backend=backend, **options) as workspace:
        found, count = (allocate(size, wp.int32, workspace.device) for size in ((workspace.max_bars, 2), 1))
        given = to_device(grid, workspace.device)
        grid_h0_pairs(given, workspace=workspace, out_pairs=found, out_count=count)
    pairs = found[: int(count.numpy()[0])].numpy().astype(np.int64)
    # The scratch of a large grid is freed before its bars are sorted.
    del workspace, found, given
    births, deaths = grid.ravel()[pairs.T].astype(np.float64)
    endless = pairs[:, 1] < 0
    deaths[endless] = -np.inf if filtration == "superlevel" else np.inf
    with np.errstate(invalid="ignore"):
        # Lengths are not negative, so they are ordered as their bits are.
        keys = -np.abs(deaths - births).view(np.int64)
    keys[endless] = np.iinfo(np.int64).min
    order = sort_stably(keys)
    return GridBars(pairs.take(order, axis=0), births[order], deaths[order])
