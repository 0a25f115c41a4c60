"""What `render` and `simulate` share: projecting volumes as they are stored, in batches of views."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import warp as wp
from numpy.typing import NDArray

from dpt._arguments import Floats
from dpt._runtime.buffers import Output, allocate, to_device
from dpt._runtime.reuse import borrow
from dpt._runtime.voxels import as_stored, make_voxel_map
from dpt.backends import Backend
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.kernels.densities import VoxelMap, convert_kernel
from dpt.projection._spec import ProjectionSpec
from dpt.projection._workspace import TraversalWorkspace, prepare_projection
from dpt.volumes import GridSpec

# This bounds the working memory, and is enough to keep a GPU busy.
RAYS_PER_BATCH = 2**21
# Up to this many voxels, a search of the whole volume for NaN takes less time than a launch.
_SEARCHED_VOXELS = 2**18
# Where the twelve numbers of a pose lie in its matrix.
_PACKED = np.array([0, 1, 2, 4, 5, 6, 8, 9, 10, 3, 7, 11])

Callback = Callable[[int, int], object]


class Batch(NamedTuple):
    """Some consecutive views, or segments of their rays. `geometry` is what the engine takes after mu."""

    views: slice
    workspace: TraversalWorkspace
    geometry: tuple[wp.array | None, ...]


def split_into_batches(
    grid: GridSpec,
    views: Sequence[View],
    poses: Floats,
    spec: ProjectionSpec,
    device: wp.Device,
    backend: Backend | str | None,
    callback: Callback | None,
) -> Iterator[Batch]:
    """Yield each batch, and then report it to `callback`. `poses` is (1 or V, 4, 4), and has been checked."""
    if callback is not None and not callable(callback):
        raise ContractError(f"callback is a {type(callback).__name__}; a function is needed")
    size = max(RAYS_PER_BATCH // views[0].pixels, 1)
    for first in range(0, len(views), size):
        part = slice(first, min(first + size, len(views)))
        chosen = tuple(views[part])
        pose = to_device((poses[part] if len(poses) > 1 else poses).reshape(-1, 16).take(_PACKED, 1), device)
        prepare = partial(prepare_projection, grid, chosen, spec, device=device, backend=backend)
        with borrow((grid, chosen, spec, str(backend)), device, prepare) as workspace:
            yield Batch(part, workspace, (None, pose))
            workspace.check_status()
        if callback is not None:
            callback(part.stop, len(views))


class VolumeProjector:
    """Projects functions of one array of voxels, for the length of one job.

    Args:
        values: (nz, ny, nx), of any real type.
        refuse: Raises the job's own error if a value is not finite in FP32. It is called when a depth shows
            one, so in a large volume a value that no ray reads may pass.
    """

    def __init__(self, values: NDArray, refuse: Callable[[], None]) -> None:
        self._values, self._refuse = as_stored(values), refuse
        self._stored: wp.array | None = None
        self._field: wp.array | None = None
        self._field_mapping: VoxelMap | None = None

    def project(self, batch: Batch, mapping: VoxelMap, out: wp.array, **images: Any) -> None:
        """Write the projection of the mapped values. Faults wait in the status of the workspace.

        `images` is nothing, or the arrays of label images as `Task` names them.
        """
        workspace, run = batch.workspace, batch.workspace._run
        if self._stored is None:
            if self._values.size <= _SEARCHED_VOXELS and not np.isfinite(self._values).all():
                self._refuse()
            self._stored = to_device(self._values, workspace.device)
        field, status = self._stored, workspace._collected
        if workspace.backend is Backend.SIMD:
            images["mapping"] = mapping
        elif mapping is not make_voxel_map() or field.dtype is not wp.float32:
            # One buffer holds the field of each mapping in turn.
            if self._field is None:
                self._field = allocate(field.size, wp.float32, workspace.device)
            if mapping is not self._field_mapping:
                faults = workspace._immediate
                run.each(convert_kernel(field.dtype), field.size, field, mapping, self._field, faults)
                if field.dtype is wp.float32 and workspace._take(faults):
                    self._refuse()
            field, self._field_mapping = self._field, mapping
        workspace._engine.forward((field, *batch.geometry), Output(out, status), **images)
        if field is self._stored and run.download(status).any():
            self._refuse()
