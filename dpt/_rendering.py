"""The rendering job."""

from collections.abc import Sequence

import numpy as np
import warp as wp
from numpy.typing import ArrayLike, NDArray

from dpt._runtime.buffers import to_device
from dpt._runtime.devices import DeviceLike
from dpt.backends import Backend
from dpt.geometry import View, pack_pose
from dpt.geometry._placement import poses_for_views, warn_of_misses
from dpt.geometry._views import as_views
from dpt.projection import ProjectionSpec, prepare_projection, project_optical_depth
from dpt.volumes import Volume, working_units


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
) -> NDArray[np.float32]:
    """Return the optical depth of a volume: (rows, columns) for one view, (V, rows, columns) for a sequence.

    If every ray of a view misses the volume, a warning says why.

    Args:
        volume: In HU, which `Volume.attenuation` maps, or in 1/mm. To render one volume many times,
            convert it once: `Volume(volume.attenuation(), volume.grid, "per_mm")`.
        views: One view, or a sequence of views of one shape.
        pose: The 4x4 matrix from the volume's frame to the world, or (V, 4, 4). The default is the identity.
        integration: "joseph", "cell_gauss" or "midpoint".
        samples_per_ray: For the midpoint rule.
        numerics: "fast" or "exact".
        device: The default is CUDA when present, else the CPU.
        backend: The default is the fastest on the device.
    """
    listed = as_views("views", views)
    poses = poses_for_views(pose, len(listed))
    # Reconstructions hold negative noise, and must still render.
    spec = ProjectionSpec(
        samples_per_ray, active_pose=False, integration=integration, numerics=numerics, signed=True
    )
    units = working_units(volume)
    mu = Volume(volume.values, volume.grid, units).attenuation()
    workspace = prepare_projection(volume.grid, listed, spec, device=device, backend=backend)
    out = wp.empty(workspace.rays, dtype=wp.float32, device=workspace.device)
    project_optical_depth(
        to_device(mu, workspace.device),
        to_device(pack_pose(poses), workspace.device),
        workspace=workspace,
        out_L=out,
    )
    depths = out.numpy().reshape(len(listed), *listed[0].shape)
    warn_of_misses(volume.grid, listed, poses, ~depths.any(axis=(1, 2)))
    return depths[0] if isinstance(views, View) else depths
