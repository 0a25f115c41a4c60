"""The projector as a torch module and as functions: their arguments, and how batches broadcast."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from dpt._arguments import flag, instance_of, one_of
from dpt._limits import MAX_ELEMENTS, Limit
from dpt._reconstruction.fbp.design import FILTERS
from dpt.backends import Backend
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.geometry._views import as_views
from dpt.projection._labels import checked_ids, fit_bytes
from dpt.torch._bridge import Shape, broadcast, require_batch_of, result_type
from dpt.torch._fdk import Fdk
from dpt.torch._operations import in_graph
from dpt.torch._projector_operations import Project, ProjectLabels, Transpose
from dpt.torch._scenes import describe_scene
from dpt.volumes import GridSpec

_project, _project_labels, _transpose = in_graph(Project), in_graph(ProjectLabels), in_graph(Transpose)


@torch.compiler.allow_in_graph
def _fdk(depths: Tensor, scene: str, window: str, validate: bool) -> Tensor:
    return Fdk.call(depths, scene, one_of("filter", window, FILTERS), validate)


def _expand(tensor: Tensor, shape: Shape, dtype: torch.dtype) -> Tensor:
    """Convert and expand a tensor, without the cost of either where it changes nothing."""
    if tensor.dtype is not dtype:
        tensor = tensor.to(dtype)
    return tensor if tensor.shape == shape else tensor.expand(shape)


def _arrange_volumes(mu: Tensor, outer: Shape) -> tuple[Tensor, Shape]:
    """Return the volumes, and those of the `outer` axes that are looped over. One launch covers the rest."""
    batch, volume = tuple(mu.shape[:-3]), tuple(mu.shape[-3:])
    if not batch:
        return _expand(mu, volume, torch.float32), ()
    while batch and batch[-1] == 1:
        batch = batch[:-1]
    looped = outer[: len(outer) - (mu.ndim - 3 - len(batch))] if batch else ()
    return _expand(mu.reshape(*batch, *volume), (*looped, *volume), torch.float32), looped


def _arrange_geometry(
    pose: Tensor | None, views: Tensor | None, leading: Shape, looped: Shape
) -> tuple[Tensor | None, Tensor | None]:
    """Give each looped item one pose or one per view, and twelve FP64 numbers per view."""
    if pose is not None:
        pose = _expand(pose, (*(looped if pose.ndim == 2 else leading), 4, 4), result_type(pose))
    return pose, None if views is None else _expand(views, (*leading, 12), torch.float64)


class Projector(torch.nn.Module):
    """Optical depth as a differentiable function of attenuation, pose and cameras.

    Results are FP64 if any tensor is, and FP32 otherwise. **One FP64 tensor, even the pose, also selects
    exact numerics**, which are slower, above all on a GPU. `numerics="fast"` overrides that.

    Args:
        grid: Where the voxels are.
        views: One view, or a sequence of V views of one shape. A sequence gives results a view axis.
        integration: "joseph", "cell_gauss" or "midpoint".
        samples_per_ray: For the midpoint rule.
        numerics: "fast" or "exact". The default is exact when the result is FP64, else fast.
        validate: Refuse values that are not finite, poses that are not rigid and degenerate cameras. It
            costs a pass over a volume that has changed, and on CUDA one wait.
        backend: The default is the fastest on the tensors' device.
    """

    def __init__(
        self,
        grid: GridSpec,
        views: View | Sequence[View],
        *,
        integration: str = "joseph",
        samples_per_ray: int = 500,
        numerics: str | None = None,
        validate: bool = True,
        backend: Backend | str | None = None,
    ) -> None:
        super().__init__()
        instance_of("grid", grid, GridSpec)
        listed = as_views("views", views)
        self._scene = describe_scene(grid, listed, integration, samples_per_ray, numerics, backend)
        self._volume_shape = grid.shape
        self._image_shape = listed[0].shape
        self._view_shape = () if isinstance(views, View) else (len(listed),)
        self._validate = bool(validate)

    def forward(self, mu: Tensor, pose: Tensor | None = None, *, views: Tensor | None = None) -> Tensor:
        """Return the optical depths, (..., rows, columns).

        Args:
            mu: Attenuation in 1/mm, (..., nz, ny, nx). A batch broadcasts against the result's axes before
                the view axis. Contiguous FP32 is shared; anything else is converted.
            pose: Matrices (..., 4, 4) from the object frame to the world; the default is the identity.
                The leading axes broadcast against the view axis: with V views, (4, 4) and (V, 4, 4)
                give (V, rows, columns), and (B, 1, 4, 4) gives (B, V, rows, columns). Gradients are the
                partials of the top three rows, with R unconstrained.
            views: Cameras (12,) or (..., V, 12), as from `dpt.geometry.pack_views`, in place of the module's
                own, whose kind and shape they keep. They broadcast as poses do, and get gradients.
        """
        return _project(*self._arrange(mu, pose, views))

    def with_labels(
        self,
        mu: Tensor,
        labels: Tensor,
        label_ids: Sequence[int],
        pose: Tensor | None = None,
        *,
        views: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the depths, and each ray's length in mm in K labels, (..., K, rows, columns).

        The lengths are FP32, and give gradients to the pose and the cameras.

        Args:
            labels: Whole numbers, (nz, ny, nx). uint8 is shared; anything else is first converted.
            label_ids: The K labels, at most 255. The other arguments are those of `forward`.
        """
        volumes, *setting, validate = self._arrange(mu, pose, views)
        found = tuple(instance_of("labels", labels, Tensor).shape), labels.device
        if labels.is_floating_point():
            raise ContractError(f"labels has dtype {labels.dtype}; an integer tensor is needed")
        if found != (self._volume_shape, mu.device):
            raise ContractError(f"labels has the shape and device {found}; those of one volume are needed")
        ids = checked_ids(label_ids)
        if labels.dtype is not torch.uint8 or not fit_bytes(ids):
            wide, labels = labels.long(), torch.zeros_like(labels, dtype=torch.uint8)
            for number, one in enumerate(ids, 1):
                labels.masked_fill_(wide == one, number)
            ids = list(range(1, len(ids) + 1))
        return _project_labels(volumes, *setting, labels.expand(volumes.shape), ids, validate)

    def _arrange(self, mu: Tensor, pose: Tensor | None, views: Tensor | None) -> tuple[Any, ...]:
        """Return the arguments of `Project`."""
        batch = require_batch_of("mu", mu, self._volume_shape, "the grid", mu)
        leading = self._leading_axes("mu", mu, batch, pose, views)
        volumes, looped = _arrange_volumes(mu, leading[: len(leading) - len(self._view_shape)])
        geometry = _arrange_geometry(pose, views, leading, looped)
        shape = (*leading[len(looped) :], *self._image_shape)
        return volumes, *geometry, self._scene, shape, result_type(mu, pose, views), self._validate

    def adjoint(self, depths: Tensor, pose: Tensor | None = None, *, views: Tensor | None = None) -> Tensor:
        """Return the exact transpose of `forward` applied to `depths`, (..., nz, ny, nx), summed in FP32.

        Args:
            depths: (..., V, rows, columns), or (..., rows, columns) if the module has one view and no view
                axis. The views are summed, and each item of a batch gives a volume.
            pose: As for `forward`.
            views: As for `forward`.
        """
        shape = (*self._view_shape, *self._image_shape)
        batch = require_batch_of("depths", depths, shape, "the projector", depths)
        leading = self._leading_axes("depths", depths, batch, pose, views)
        looped = leading[: len(leading) - len(self._view_shape)]
        geometry, dtype = _arrange_geometry(pose, views, leading, looped), result_type(depths, pose, views)
        seeds = _expand(depths, (*leading, *self._image_shape), dtype)
        shape = (*leading[len(looped) :], *self._image_shape)
        return _transpose(seeds, *geometry, self._scene, shape, dtype, self._validate).to(dtype)

    def fdk(self, depths: Tensor, *, filter: str = "ramp") -> Tensor:
        """Return the volumes (..., nz, ny, nx) in 1/mm that `dpt.reconstruct` gives, computed in FP32.

        The views may follow any path that filtered back projection serves. The rows of an object wider than
        the detector are continued linearly, and not as rods. The backward pass is FDK's own exact transpose,
        which is not the projector.

        Args:
            depths: Optical depths, (..., V, rows, columns).
            filter: "ramp", "shepp-logan", "cosine", "hamming" or "hann".
        """
        if not self._view_shape:
            raise ContractError("fdk needs the views of a circular orbit, but the projector has one view")
        batch = require_batch_of(
            "depths", depths, (*self._view_shape, *self._image_shape), "the projector", depths
        )
        self._leading_axes("depths", depths, batch, None, None)
        return _fdk(depths.float(), self._scene, filter, self._validate).to(result_type(depths))

    def _leading_axes(
        self, name: str, values: Tensor, batch: Shape, pose: Tensor | None, views: Tensor | None
    ) -> Shape:
        """Return the axes of the depths before their rows, for volumes or scans whose batch is `batch`."""
        leading: Shape = (*batch, *self._view_shape)
        against = f"the batch of {name} and then any view axis"
        if pose is not None:
            poses = require_batch_of("pose", pose, (4, 4), "a pose", values)
            leading = broadcast(leading, poses, "pose", pose, against)
        if views is not None:
            if not isinstance(views, Tensor):
                raise ContractError(
                    f"views is a {type(views).__name__}; a tensor from dpt.geometry.pack_views is needed"
                )
            cameras = require_batch_of("views", views, (12,), "a camera", values)
            leading = broadcast(leading, cameras, "views", views, f"{against}, with the poses")
        if 0 in leading:
            raise ContractError(f"the batch has shape {leading}, which is empty; at least one item is needed")
        return leading


@torch.compiler.disable
def _build_projector(grid: GridSpec, views: View | Sequence[View], **options: Any) -> Projector:
    return Projector(grid, views, **options)


def project(
    mu: Tensor,
    pose: Tensor | None,
    grid: GridSpec,
    views: View | Sequence[View],
    *,
    integration: str = "joseph",
    samples_per_ray: int = 500,
    numerics: str | None = None,
    validate: bool = True,
    backend: Backend | str | None = None,
) -> Tensor:
    """Return `Projector(grid, views, ...)(mu, pose)`. For `torch.compile(fullgraph=True)`, use the module."""
    projector = _build_projector(
        grid,
        views,
        integration=integration,
        samples_per_ray=samples_per_ray,
        numerics=numerics,
        validate=validate,
        backend=backend,
    )
    return projector.forward(mu, pose)


_describe_rays = lru_cache(maxsize=16)(describe_scene)


@torch.compiler.assume_constant_result
def _ray_scene(grid: GridSpec, *settings: Any) -> str:
    return _describe_rays(grid, (), *settings)


def project_rays(
    mu: Tensor,
    grid: GridSpec,
    starts: Tensor,
    ends: Tensor,
    *,
    integration: str = "joseph",
    samples_per_ray: int = 500,
    numerics: str | None = None,
    validate: bool = True,
    backend: Backend | str | None = None,
) -> Tensor:
    """Return the optical depth along each segment from a start to an end, with gradients to all three.

    The result has the rays' shape without its last axis. Its type, and the options, are as for `Projector`.

    Args:
        mu: Attenuation in 1/mm, (..., nz, ny, nx). A batch broadcasts against the result's axes before the
            last, so B volumes and (N, 3) or (B, N, 3) rays give (B, N).
        grid: Where the voxels are.
        starts: Points (..., 3) in mm, in the grid's frame. They may lie inside the volume.
        ends: The same, broadcast against `starts`.
    """
    instance_of("grid", grid, GridSpec)
    batch = require_batch_of("mu", mu, grid.shape, "the grid", mu)
    rays = require_batch_of("starts", starts, (3,), "a point", mu)
    rays = broadcast(rays, require_batch_of("ends", ends, (3,), "a point", mu), "ends", ends, "the starts")
    outer = broadcast(rays[:-1], batch, "mu", mu, "the rays' axes before the last")
    leading, dtype = (*outer, *rays[-1:]), result_type(mu, starts, ends)
    if 6 * math.prod(leading) > MAX_ELEMENTS:
        Limit.ELEMENTS.check(6 * math.prod(leading), f"the table of {math.prod(leading):,} rays", "split it")
    beams = torch.cat([_expand(points, (*leading, 3), torch.float64) for points in (starts, ends)], dim=-1)
    if 0 in leading:
        # A mask may select no rays. The empty result stays in the graph of all three tensors.
        return (beams[..., 0] + mu[..., :0].sum()).to(dtype)
    volumes, looped = _arrange_volumes(mu, outer)
    scene = _ray_scene(grid, integration, samples_per_ray, numerics, backend)
    return _project(volumes, None, beams, scene, leading[len(looped) :], dtype, flag("validate", validate))
