"""The holes of a grid's level sets, by duality.

A hole is a component of the complement that does not reach the outside. So the holes are the H0 bars of the
opposite filtration and connectivity, read backward, once a frame has joined everything that touches the edge.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dpt._runtime.devices import DeviceLike
from dpt.backends import Backend
from dpt.persistence._arrays import as_exact_floats
from dpt.persistence._grid import GridBars, grid_h0, grid_shape, refuse_nan
from dpt.persistence._grid_engines import Filtration


def complement(filtration: str, connectivity: str) -> tuple[float, dict[str, Any]]:
    """Return the value of the frame, and the filtration and connectivity of the level sets' complement."""
    rule = Filtration.parse(filtration, connectivity, 0.0)
    outside, opposite = (-np.inf, "sublevel") if rule.superlevel else (np.inf, "superlevel")
    return outside, {"filtration": opposite, "connectivity": "face" if rule.full else "full"}


def unframe(pairs: Any, shape: Sequence[int]) -> Any:
    """Return the holes' (birth, death) indices from those of the framed complement, in NumPy or torch.

    The first pair is the outside, which is born at the frame's first corner.
    """
    framed, indices, stride = pairs[1:, [1, 0]], 0, 1
    for size in reversed(shape):
        indices = indices + (framed % (size + 2) - 1) * stride
        framed, stride = framed // (size + 2), stride * size
    return indices


def grid_holes(
    values: ArrayLike,
    *,
    filtration: str = "sublevel",
    connectivity: str = "face",
    threshold: float = 0.0,
    device: DeviceLike = None,
    backend: Backend | str | None = None,
) -> GridBars:
    """Return the holes of a 2D or 3D NumPy array: the H1 bars of an image, or the H2 bars of a volume.

    A hole is born at the voxel that closes it, and dies at the last voxel to fill it. Tunnels through a
    volume, its H1, are not computed. The options are those of `prepare_grid_h0`: `connectivity` is that of
    the level set around the holes, so "sublevel" finds bright holes in dark surroundings.
    """
    grid = as_exact_floats("values", values)
    shape = grid_shape("the shape of values", grid.shape)
    outside, opposite = complement(filtration, connectivity)
    refuse_nan("values", grid)
    framed = np.pad(grid, 1, constant_values=outside)
    bars = grid_h0(framed, **opposite, threshold=threshold, device=device, backend=backend)
    pairs = unframe(bars.pairs, shape)
    # One voxel of a volume can close several holes.
    order = np.lexsort((pairs[:, 1], pairs[:, 0], -bars.lengths[1:]))
    return GridBars(pairs[order], bars.deaths[1:][order], bars.births[1:][order])
