"""The rendering job."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np
import warp as wp
from numpy.typing import ArrayLike, NDArray

from dpt._runtime.buffers import allocate
from dpt._runtime.devices import DeviceLike, resolve_device
from dpt._runtime.voxels import as_stored, make_voxel_map
from dpt.backends import Backend
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.geometry._placement import move_virtual_detector, poses_for_views, warn_of_misses
from dpt.geometry._views import as_views
from dpt.projection import ProjectionSpec
from dpt.projection._batches import Callback, VolumeProjector, split_into_batches
from dpt.volumes import _WATER_PER_MM, Volume, working_units


def _require_finite_attenuation(volume: Volume) -> None:
    """Name the first voxel whose attenuation is not finite. Minus infinity in HU is air, and passes."""
    with np.errstate(over="ignore"):
        mu = volume.attenuation().ravel()
    index = int(np.argmin(np.isfinite(mu)))
    if not np.isfinite(mu[index]):
        raise ContractError(f"mu[{index}] is {mu[index]:g}; finite values are needed") from None


def render(
    volume: Volume,
    views: View | Sequence[View],
    pose: ArrayLike | None = None,
    *,
    integration: str = "joseph",
    samples_per_ray: int = 500,
    numerics: str = "fast",
    device: DeviceLike = None,
    backend: Backend | str | None = None,
    callback: Callback | None = None,
) -> NDArray[np.float32]:
    """Return the optical depth of a volume: (rows, columns) for one view, (V, rows, columns) for a sequence.

    If every ray of a view misses the volume, a warning says why. A virtual detector, which lies deep in the
    object, gets the whole of each ray, as in ASTRA.

    Args:
        volume: In HU, which are mapped as by `Volume.attenuation`, or in 1/mm. Its values are read anew in
            every call. Contiguous int16 or FP32 is read as it is; anything else is first copied.
        views: One view, or a sequence of views of one shape.
        pose: The 4x4 matrix from the volume's frame to the world, or (V, 4, 4). The default is the identity.
        integration: "joseph", "cell_gauss" or "midpoint".
        samples_per_ray: For the midpoint rule.
        numerics: "fast" or "exact".
        device: The default is CUDA when present, else the CPU.
        backend: The default is the fastest on the device.
        callback: Called as `callback(views_done, views)` after each batch of about two million rays.
    """
    listed: Sequence[View] = as_views("views", views)
    poses = poses_for_views(pose, len(listed))
    # Reconstructions hold negative noise, and must still render.
    spec = ProjectionSpec(
        samples_per_ray, active_pose=False, integration=integration, numerics=numerics, signed=True
    )
    units = working_units(volume)
    values = as_stored(volume.values)
    mapping = make_voxel_map(1000, _WATER_PER_MM / 1000, 0) if units == "hu" else make_voxel_map()
    in_units = Volume(values, volume.grid, units)
    listed = move_virtual_detector(in_units, listed, poses)
    projector = VolumeProjector(values, partial(_require_finite_attenuation, in_units))
    device = resolve_device(device, backend=backend)
    depths = np.empty((len(listed), *listed[0].shape), np.float32)
    for batch in split_into_batches(volume.grid, listed, poses, spec, device, backend, callback):
        out = allocate(batch.workspace.rays, wp.float32, device)
        projector.project(batch, mapping, out)
        depths[batch.views] = out.numpy().reshape(-1, *listed[0].shape)
    warn_of_misses(volume.grid, listed, poses, ~depths.any(axis=(1, 2)))
    return depths[0] if isinstance(views, View) else depths
