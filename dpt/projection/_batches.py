"""What `render` and `simulate` share: projecting volumes as they are stored, in batches of views."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import warp as wp
from numpy.typing import NDArray

from dpt._arguments import Floats
from dpt._runtime.buffers import allocate, to_device
from dpt._runtime.reuse import borrow
from dpt._runtime.voxels import StoredVolume, make_voxel_map
from dpt.backends import Backend
from dpt.contracts import ContractError
from dpt.geometry import View, pack_pose
from dpt.kernels.densities import VoxelMap
from dpt.projection._engines import LabelImages
from dpt.projection._rays import RayWorkspace
from dpt.projection._simd_engine import SimdEngine
from dpt.projection._spec import ProjectionSpec
from dpt.projection._workspace import ProjectionWorkspace, TraversalWorkspace, prepare_projection
from dpt.volumes import GridSpec

# This bounds the working memory, and is enough to keep a GPU busy.
RAYS_PER_BATCH = 2**21
# Up to this many voxels, a search of the whole volume for NaN takes less time than a launch.
_SEARCHED_VOXELS = 2**18

Callback = Callable[[int, int], object]


class Batch(NamedTuple):
    """Some consecutive views, with their workspace and their packed poses."""

    views: slice
    workspace: ProjectionWorkspace
    pose: wp.array


def split_into_batches(
    grid: GridSpec,
    views: Sequence[View],
    poses: Floats,
    spec: ProjectionSpec,
    device: wp.Device,
    backend: Backend | str | None,
    callback: Callback | None,
) -> Iterator[Batch]:
    """Yield each batch, and report it to `callback` once it is done. `poses` is (1 or V, 4, 4)."""
    if callback is not None and not callable(callback):
        raise ContractError(f"callback is a {type(callback).__name__}; a function is needed")
    size = max(RAYS_PER_BATCH // views[0].pixels, 1)
    for first in range(0, len(views), size):
        part = slice(first, min(first + size, len(views)))
        chosen = tuple(views[part])
        pose = to_device(pack_pose(poses[part] if len(poses) > 1 else poses), device)
        prepare = partial(prepare_projection, grid, chosen, spec, device=device, backend=backend)
        with borrow((grid, chosen, spec, str(backend)), device, prepare) as workspace:
            yield Batch(part, workspace, pose)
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
        self._values, self._refuse = values, refuse
        self._stored: StoredVolume | None = None
        self._field: wp.array | None = None
        self._field_mapping: VoxelMap | None = None

    def project(
        self, batch: Batch, mapping: VoxelMap, out: wp.array, images: LabelImages | None = None
    ) -> None:
        """Write the projection of the mapped values. Faults wait in the status of the workspace."""
        self._project(batch.workspace, batch.pose, None, mapping, out, images)

    def project_rays(self, workspace: RayWorkspace, rays: wp.array, mapping: VoxelMap, out: wp.array) -> None:
        """Do as `project` does, along flat FP64 segments in the grid's frame."""
        self._project(workspace, workspace._identity, rays, mapping, out)

    def _project(
        self,
        workspace: TraversalWorkspace,
        pose: wp.array,
        rays: wp.array | None,
        mapping: VoxelMap,
        out: wp.array,
        images: LabelImages | None = None,
    ) -> None:
        if self._stored is None:
            if self._values.size <= _SEARCHED_VOXELS and not np.isfinite(self._values).all():
                self._refuse()
            self._stored = StoredVolume(self._values, workspace.device, workspace.backend)
        engine, stored = workspace._engine, self._stored.array
        call = workspace._begin(None, pose, rays, [], [])._replace(mu=stored)
        if isinstance(engine, SimdEngine):
            engine.project(call, out, images, mapping)
        elif mapping is make_voxel_map() and stored.dtype is wp.float32:
            engine.project(call, out, images)
        else:
            engine.project(call._replace(mu=self._convert(self._stored, mapping, workspace)), out, images)
            return
        if workspace._run.download(call.status).any():
            self._refuse()

    def _convert(self, stored: StoredVolume, mapping: VoxelMap, workspace: TraversalWorkspace) -> wp.array:
        """One buffer holds the field of each mapping in turn."""
        if self._field is None:
            self._field = allocate(stored.array.size, wp.float32, workspace.device)
        if mapping is not self._field_mapping:
            if not stored.convert(mapping, self._field, workspace._run):
                self._refuse()
            self._field_mapping = mapping
        return self._field
