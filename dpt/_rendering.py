"""The rendering job."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, overload

import numpy as np
import warp as wp
from numpy.typing import ArrayLike, NDArray

from dpt._runtime.buffers import allocate, to_device
from dpt._runtime.devices import DeviceLike, resolve_device
from dpt._runtime.voxels import make_voxel_map
from dpt.backends import Backend
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.geometry._placement import move_virtual_detector, poses_for_views, warn_of_misses
from dpt.geometry._views import as_views
from dpt.projection import ProjectionSpec
from dpt.projection._batches import Callback, VolumeProjector, split_into_batches
from dpt.projection._labels import as_bytes, channel_table, checked_ids
from dpt.volumes import _WATER_PER_MM, Volume, require_volume, working_units


def _require_finite_attenuation(volume: Volume) -> None:
    """Name the first voxel whose attenuation is not finite. Minus infinity in HU is air, and passes."""
    with np.errstate(over="ignore"):
        mu = volume.attenuation().ravel()
    index = int(np.argmin(np.isfinite(mu)))
    if not np.isfinite(mu[index]):
        raise ContractError(f"mu[{index}] is {mu[index]:g}; finite values are needed") from None


Images = NDArray[np.float32]


@overload
def render(
    volume: Volume,
    views: View | Sequence[View],
    pose: ArrayLike | None = None,
    *,
    labels: None = None,
    **options: Any,
) -> Images: ...
@overload
def render(
    volume: Volume,
    views: View | Sequence[View],
    pose: ArrayLike | None = None,
    *,
    labels: Volume,
    **options: Any,
) -> tuple[Images, Images]: ...
def render(  # type: ignore[misc]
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
    labels: Volume | None = None,
    label_ids: int | Iterable[int] | None = None,
) -> Images | tuple[Images, Images]:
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
        labels: Whole numbers on any grid in the same frame. The result is then a pair: the depths, and each
            ray's length in mm in each of K labels, (K, rows, columns) or (V, K, rows, columns). uint8 on the
            volume's own grid is read as it is, in the same pass.
        label_ids: The K labels, at most 255. The default is from 1 to the largest.
    """
    listed: Sequence[View] = as_views("views", views)
    poses = poses_for_views(pose, len(listed))
    # Reconstructions hold negative noise, and must still render.
    spec = ProjectionSpec(
        samples_per_ray, active_pose=False, integration=integration, numerics=numerics, signed=True
    )
    units = working_units(volume)
    mapping = make_voxel_map(1000, _WATER_PER_MM / 1000, 0) if units == "hu" else make_voxel_map()
    volume = volume if volume.units == units else Volume(volume.values, volume.grid, units)
    listed, device = move_virtual_detector(volume, listed, poses), resolve_device(device, backend=backend)

    def project(source: Volume, report: Callback | None, *labelled: Any) -> list[Images]:
        """Return the depths and, given the labels' bytes and ids, their lengths."""
        projector = VolumeProjector(source.values, partial(_require_finite_attenuation, source))
        results, tables = {"out": np.empty((len(listed), *listed[0].shape), np.float32)}, {}
        if labelled:
            numbers, ids = labelled
            tables = {"labels": to_device(numbers, device), "channels": to_device(channel_table(ids), device)}
            results["out_lengths"] = np.empty((len(listed), len(ids), *listed[0].shape), np.float32)
        for batch in split_into_batches(source.grid, listed, poses, spec, device, backend, report):
            parts = {name: result[batch.views] for name, result in results.items()}
            outs = {
                name: to_device(part, device) if device.is_cpu else allocate(part.size, wp.float32, device)
                for name, part in parts.items()
            }
            projector.project(batch, mapping, **outs, **tables)
            for name in parts if device.is_cuda else ():
                parts[name].reshape(-1)[:] = outs[name].numpy()
        return list(results.values())

    if labels is None:
        if label_ids is not None:
            raise ContractError("`label_ids` was given without `labels`")
        images = project(volume, callback)
    else:
        given = require_volume(labels, "labels").values
        ids = checked_ids(
            range(1, 1 + int(np.clip(np.nan_to_num(given.max()), 1, 256))) if label_ids is None else label_ids
        )
        numbered = as_bytes(given, ids)
        if labels.grid == volume.grid:
            images = project(volume, callback, *numbered)
        else:
            empty = Volume(np.zeros(given.shape, np.int16), labels.grid, units)
            images = [*project(volume, callback), project(empty, None, *numbered)[1]]
    warn_of_misses(volume.grid, listed, poses, ~images[0].any(axis=(1, 2)))
    which = 0 if isinstance(views, View) else slice(None)
    return images[0][which] if labels is None else (images[0][which], images[1][which])
