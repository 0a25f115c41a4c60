"""The projector as a torch custom op, with a function and a module over it."""

import json
from collections.abc import Sequence
from dataclasses import asdict, astuple
from functools import lru_cache
from typing import Any

import torch
import warp as wp

from dpt._arguments import one_of
from dpt.backends import Backend
from dpt.contracts import ContractError
from dpt.geometry import DetectorGeometry, ParallelGeometry, View
from dpt.geometry._se3 import rigid_matrices
from dpt.geometry._views import as_views
from dpt.projection import (
    ProjectionSpec,
    ProjectionWorkspace,
    prepare_projection,
    project_optical_depth,
    projection_vjp,
)
from dpt.torch._bridge import WorkspaceCache, require_tensor, shared_flat
from dpt.volumes import GridSpec

_workspaces: WorkspaceCache[ProjectionWorkspace] = WorkspaceCache(16)


def _describe(grid: GridSpec, views: Sequence[View], settings: dict[str, Any], backend: str | None) -> str:
    """A custom op takes only plain values, so the scene travels as text. It survives pickling and export."""
    listed = [(isinstance(view, DetectorGeometry), *astuple(view)) for view in views]
    return json.dumps([astuple(grid), listed, settings, backend])


@lru_cache(maxsize=16)
def _described(scene: str) -> tuple[GridSpec, list[View], dict[str, Any], str | None]:
    grid, listed, settings, backend = json.loads(scene)
    views = [(DetectorGeometry if cone else ParallelGeometry)(*fields) for cone, *fields in listed]
    return GridSpec(*grid), views, settings, backend


def _workspace(scene: str, repeats: int, like: torch.Tensor, dtype: torch.dtype) -> ProjectionWorkspace:
    def prepare(device: wp.Device, stream: wp.Stream | None) -> ProjectionWorkspace:
        grid, views, settings, backend = _described(scene)
        precision, numerics = ("float64", "exact") if dtype is torch.float64 else ("float32", "fast")
        settings = settings | {"precision": precision, "numerics": settings["numerics"] or numerics}
        spec = ProjectionSpec(**settings)
        return prepare_projection(grid, views * repeats, spec, device=device, stream=stream, backend=backend)

    return _workspaces.get((scene, repeats, dtype), like.device, prepare)


def _packed(poses: torch.Tensor) -> torch.Tensor:
    return torch.cat([poses[:, :3, :3].flatten(1), poses[:, :3, 3]], dim=1)


@torch.library.custom_op("dpt::project", mutates_args=())
def _project(
    mu: torch.Tensor,
    poses: torch.Tensor,
    scene: str,
    repeats: int,
    rays: int,
    dtype: torch.dtype,
    validate: bool,
) -> torch.Tensor:
    if validate:
        rigid_matrices("pose", poses.numpy(force=True))
    depths = mu.new_empty(repeats * rays, dtype=dtype)
    workspace = _workspace(scene, repeats, mu, dtype)
    project_optical_depth(
        shared_flat(mu),
        shared_flat(_packed(poses)),
        workspace=workspace,
        out_L=shared_flat(depths),
        validate=validate,
    )
    return depths


@_project.register_fake
def _(
    mu: torch.Tensor,
    poses: torch.Tensor,
    scene: str,
    repeats: int,
    rays: int,
    dtype: torch.dtype,
    validate: bool,
) -> torch.Tensor:
    return mu.new_empty(repeats * rays, dtype=dtype)


def _gradient_buffers(
    mu: torch.Tensor, poses: torch.Tensor, for_mu: bool, for_poses: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    return mu.new_empty(mu.shape if for_mu else 0), poses.new_zeros(poses.shape if for_poses else 0)


@torch.library.custom_op("dpt::project_vjp", mutates_args=())
def _project_vjp(
    seeds: torch.Tensor,
    mu: torch.Tensor,
    poses: torch.Tensor,
    scene: str,
    repeats: int,
    for_mu: bool,
    for_poses: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    by_mu, by_poses = _gradient_buffers(mu, poses, for_mu, for_poses)
    partials = poses.new_empty(len(poses), 12)
    # Unchecked: mu and the poses were checked going forward, and torch expects gradients that are not
    # finite to flow on, as loss scaling relies on.
    projection_vjp(
        shared_flat(mu),
        shared_flat(_packed(poses)),
        adj_L=shared_flat(seeds),
        workspace=_workspace(scene, repeats, mu, seeds.dtype),
        out_pose_matrix=shared_flat(partials) if for_poses else None,
        out_mu=shared_flat(by_mu) if for_mu else None,
        validate=False,
    )
    if for_poses:
        by_poses[:, :3, :3], by_poses[:, :3, 3] = partials[:, :9].view(-1, 3, 3), partials[:, 9:]
    return by_mu, by_poses


@_project_vjp.register_fake
def _(
    seeds: torch.Tensor,
    mu: torch.Tensor,
    poses: torch.Tensor,
    scene: str,
    repeats: int,
    for_mu: bool,
    for_poses: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    return _gradient_buffers(mu, poses, for_mu, for_poses)


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    # The workspace keeps nothing between calls, so any number of forwards may precede a backward.
    ctx.save_for_backward(*inputs[:2])
    ctx.scene, ctx.repeats = inputs[2:4]


def _backward(ctx: Any, seeds: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    for_mu, for_poses = ctx.needs_input_grad[:2]
    by_mu, by_poses = _project_vjp(seeds, *ctx.saved_tensors, ctx.scene, ctx.repeats, for_mu, for_poses)
    return by_mu if for_mu else None, by_poses if for_poses else None, None, None, None, None, None


_project.register_autograd(_backward, setup_context=_save)


class Projector(torch.nn.Module):
    """Optical depth as a differentiable function of attenuation and pose.

    Args:
        grid: Where the voxels are.
        views: One view, or a sequence of V views of one shape.
        integration: "joseph", "cell_gauss" or "midpoint".
        samples_per_ray: For the midpoint rule.
        numerics: "fast" or "exact". The default is exact when the result is FP64, else fast.
        validate: Refuse mu that is not finite and poses that are not rigid. It costs a pass over mu,
            and on CUDA a wait.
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
        if not isinstance(grid, GridSpec):
            raise ContractError(f"grid is a {type(grid).__name__}; a GridSpec is needed")
        listed = as_views("views", views)
        # Optimisers step below zero, so mu may be signed.
        spec = ProjectionSpec(
            samples_per_ray,
            active_volume=True,
            integration=integration,
            numerics="exact" if numerics is None else numerics,
            signed=True,
        )
        settings = asdict(spec) | {"numerics": numerics}
        self._scene = _describe(
            grid, listed, settings, None if backend is None else one_of("backend", backend, Backend)
        )
        self._volume_shape = grid.shape
        self._image_shape = listed[0].shape
        self._view_shape = () if isinstance(views, View) else (len(listed),)
        self._validate = validate

    def forward(self, mu: torch.Tensor, pose: torch.Tensor | None = None) -> torch.Tensor:
        """Return the optical depths, (..., rows, columns): FP64 if `mu` or `pose` is, else FP32.

        Args:
            mu: Attenuation in 1/mm, (nz, ny, nx). Contiguous FP32 is shared; anything else is converted.
            pose: Matrices (..., 4, 4) from the object frame to the world; the default is the identity.
                The leading axes broadcast against the views' axis: with V views, (4, 4) and (V, 4, 4)
                give (V, rows, columns), and (B, 1, 4, 4) gives (B, V, rows, columns). Gradients are the
                partials of the top three rows, with R unconstrained.
        """
        require_tensor("mu", mu)
        if mu.shape != self._volume_shape:
            raise ContractError(f"mu has shape {tuple(mu.shape)}; the grid needs {self._volume_shape}")
        if pose is None:
            pose = torch.eye(4, device=mu.device)
        require_tensor("pose", pose)
        views = self._view_shape[0] if self._view_shape else 1
        batch = tuple(pose.shape[:-2])
        if pose.shape[-2:] != (4, 4) or 0 in batch or (batch and views > 1 and batch[-1] not in (1, views)):
            needed = f"(4, 4), (..., 1, 4, 4) or (..., {views}, 4, 4)" if views > 1 else "(..., 4, 4)"
            raise ContractError(f"pose has shape {tuple(pose.shape)}; {needed} is needed")
        if pose.device != mu.device:
            raise ContractError(f"pose is on {pose.device} and mu on {mu.device}; one device is needed")

        dtype = torch.float64 if torch.float64 in (mu.dtype, pose.dtype) else torch.float32
        leading = torch.broadcast_shapes(batch, self._view_shape)
        poses = pose.double().expand(*leading, 4, 4).reshape(-1, 4, 4)
        rays = views * self._image_shape[0] * self._image_shape[1]
        depths = _project(
            mu.float(), poses, self._scene, poses.shape[0] // views, rays, dtype, self._validate
        )
        return depths.view(*leading, *self._image_shape)


@torch.compiler.disable
def _uncompiled_projector(grid: GridSpec, views: View | Sequence[View], **options: Any) -> Projector:
    return Projector(grid, views, **options)


def project(
    mu: torch.Tensor,
    pose: torch.Tensor | None,
    grid: GridSpec,
    views: View | Sequence[View],
    *,
    integration: str = "joseph",
    samples_per_ray: int = 500,
    numerics: str | None = None,
    validate: bool = True,
    backend: Backend | str | None = None,
) -> torch.Tensor:
    """Return `Projector(grid, views, ...)(mu, pose)`. For `torch.compile(fullgraph=True)`, use the module."""
    projector = _uncompiled_projector(
        grid,
        views,
        integration=integration,
        samples_per_ray=samples_per_ray,
        numerics=numerics,
        validate=validate,
        backend=backend,
    )
    return projector.forward(mu, pose)
