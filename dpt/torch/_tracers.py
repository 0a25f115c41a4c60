"""Prepared projectors that work on tensors: one for views, and one for explicit rays.

Every tensor here is contiguous and holds one item of a batch. Every call is unchecked, so it does not wait.
`beams` says where the rays are: twelve numbers per view, six per explicit ray, or None for prepared views.
"""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
import warp as wp
from torch import Tensor

from dpt._runtime.buffers import STORAGE
from dpt._runtime.workspace import Workspace
from dpt.backends import Formula
from dpt.geometry import pack_pose
from dpt.geometry._packing import check_view_numbers
from dpt.geometry._se3 import RIGID_TOLERANCE
from dpt.kernels.poses import pack_kernel, unpack_kernel
from dpt.kernels.projection.rays import POSE_FAULT
from dpt.projection import (
    ProjectionSpec,
    prepare_projection,
    prepare_rays,
    project_optical_depth,
    project_rays,
    projection_jvp,
    projection_vjp,
    rays_vjp,
)
from dpt.torch._bridge import WorkspaceCache, borrow, require_determinism
from dpt.torch._checks import require_finite, require_rigid
from dpt.torch._scenes import Scene, parse_scene


class Tracer(ABC):
    """The projector, its transpose, and its derivatives in the geometry."""

    workspace: Workspace

    @abstractmethod
    def project(self, mu: Tensor, pose: Tensor | None, beams: Tensor | None, out: Tensor) -> None: ...

    @abstractmethod
    def transpose(self, depths: Tensor, pose: Tensor | None, beams: Tensor | None, out: Tensor) -> None: ...

    @abstractmethod
    def geometry_vjp(
        self,
        mu: Tensor,
        seeds: Tensor,
        pose: Tensor | None,
        beams: Tensor | None,
        out_pose: Tensor | None,
        out_beams: Tensor | None,
    ) -> None: ...

    @abstractmethod
    def geometry_jvp(
        self,
        mu: Tensor,
        pose: Tensor | None,
        beams: Tensor | None,
        d_pose: Tensor | None,
        d_beams: Tensor | None,
        out: Tensor,
    ) -> None: ...

    @abstractmethod
    def check_geometry(self, pose: Tensor | None, beams: Tensor | None) -> None:
        """Raise `ContractError` for a fault in the geometry of a whole batch. It copies to the host."""

    def scan(self, values: Tensor) -> None:
        """Record a fault if a value is not finite."""
        self.workspace._scan(borrow(values), self.workspace._collected)

    def take_faults(self, beams: Tensor | None) -> bool:
        """Wait once, and return whether any call recorded a fault since the last time."""
        return bool(self.workspace._take(self.workspace._collected))

    def _move_to(self, stream: wp.Stream) -> None:
        self.workspace._move_to(stream)


def _borrow_optional(tensor: Tensor | None) -> wp.array | None:
    return None if tensor is None else borrow(tensor)


class _PoseBuffer:
    """Twelve FP64 numbers for each view, or for one pose that serves all views."""

    def __init__(self, workspace: Workspace, views: int) -> None:
        self._workspace = workspace
        self._arrays = {count: workspace._scratch(12 * count, wp.float64) for count in {1, views}}

    def matching(self, matrices: Tensor) -> wp.array:
        return self._arrays[matrices.numel() // 16]

    def pack(self, matrices: Tensor, status: wp.array) -> wp.array:
        given, packed = borrow(matrices), self.matching(matrices)
        arguments = given, RIGID_TOLERANCE, POSE_FAULT, packed, status
        self._workspace._run.each(pack_kernel(given.dtype), given.size // 16, *arguments)
        return packed

    def unpack(self, out_matrices: Tensor) -> None:
        out = borrow(out_matrices)
        self._workspace._run.each(unpack_kernel(out.dtype), out.size // 16, self.matching(out_matrices), out)


class ViewTracer(Tracer):
    def __init__(
        self, scene: Scene, rays: int, spec: ProjectionSpec, device: wp.Device, stream: wp.Stream | None
    ) -> None:
        self._views = scene.views * (rays // (len(scene.views) * scene.views[0].pixels))
        self.workspace = self._projection = prepare_projection(
            scene.grid, self._views, spec, device=device, stream=stream, backend=scene.backend
        )
        self._identity = self.workspace._scratch(12, wp.float64)
        self.workspace._run.upload(self._identity, pack_pose(np.eye(4)))
        self._poses = _PoseBuffer(self.workspace, len(self._views))
        self._derivatives = _PoseBuffer(self.workspace, len(self._views))
        # Tangents are not rigid, so what packing them reports is never read.
        self._unread_status = self.workspace._scratch(self.workspace._collected.shape, wp.int32)
        if device.is_cuda and spec.active_pose:
            # A module cannot be loaded while a CUDA graph is being captured.
            for dtype in STORAGE.values():
                self.workspace._run.load(pack_kernel(dtype))
                self.workspace._run.load(unpack_kernel(dtype))

    def _pack(self, pose: Tensor | None) -> wp.array:
        return self._identity if pose is None else self._poses.pack(pose, self.workspace._collected)

    def project(self, mu: Tensor, pose: Tensor | None, beams: Tensor | None, out: Tensor) -> None:
        project_optical_depth(
            borrow(mu),
            self._pack(pose),
            views=_borrow_optional(beams),
            workspace=self._projection,
            out_L=borrow(out),
            validate=False,
        )

    def transpose(self, depths: Tensor, pose: Tensor | None, beams: Tensor | None, out: Tensor) -> None:
        require_determinism("dpt's volume gradient", self.workspace, Formula.PROJECTION_VOLUME_VJP)
        projection_vjp(
            None,
            self._pack(pose),
            views=_borrow_optional(beams),
            adj_L=borrow(depths),
            workspace=self._projection,
            out_mu=borrow(out),
            validate=False,
        )

    def geometry_vjp(
        self,
        mu: Tensor,
        seeds: Tensor,
        pose: Tensor | None,
        beams: Tensor | None,
        out_pose: Tensor | None,
        out_beams: Tensor | None,
    ) -> None:
        projection_vjp(
            borrow(mu),
            self._pack(pose),
            views=_borrow_optional(beams),
            adj_L=borrow(seeds),
            workspace=self._projection,
            out_pose_matrix=None if out_pose is None else self._derivatives.matching(out_pose),
            out_views=_borrow_optional(out_beams),
            validate=False,
        )
        if out_pose is not None:
            self._derivatives.unpack(out_pose)

    def geometry_jvp(
        self,
        mu: Tensor,
        pose: Tensor | None,
        beams: Tensor | None,
        d_pose: Tensor | None,
        d_beams: Tensor | None,
        out: Tensor,
    ) -> None:
        projection_jvp(
            borrow(mu),
            self._pack(pose),
            views=_borrow_optional(beams),
            d_pose=None if d_pose is None else self._derivatives.pack(d_pose, self._unread_status),
            d_views=_borrow_optional(d_beams),
            workspace=self._projection,
            out_L=borrow(out),
            validate=False,
        )

    def take_faults(self, beams: Tensor | None) -> bool:
        if beams is None:
            return super().take_faults(beams)
        # The kernels do not notice a degenerate camera. The wait for the status also covers this copy.
        cameras = beams.detach().to("cpu", non_blocking=True)
        faulty = super().take_faults(beams)
        if faulty:
            require_finite("views", cameras)
        check_view_numbers("views", cameras.numpy(), self._views * (beams.numel() // (12 * len(self._views))))
        return faulty

    def check_geometry(self, pose: Tensor | None, beams: Tensor | None) -> None:
        if pose is not None:
            require_rigid(pose)


class RayTracer(Tracer):
    """Explicit rays lie in the grid's frame, so they have no pose."""

    def __init__(
        self, scene: Scene, rays: int, spec: ProjectionSpec, device: wp.Device, stream: wp.Stream | None
    ) -> None:
        self.workspace = self._rays = prepare_rays(
            scene.grid, rays, spec, device=device, stream=stream, backend=scene.backend
        )

    def project(self, mu: Tensor, pose: Tensor | None, beams: Tensor | None, out: Tensor) -> None:
        assert beams is not None
        project_rays(borrow(mu), borrow(beams), workspace=self._rays, out_L=borrow(out), validate=False)

    def transpose(self, depths: Tensor, pose: Tensor | None, beams: Tensor | None, out: Tensor) -> None:
        require_determinism("dpt's volume gradient", self.workspace, Formula.RAY_VOLUME_VJP)
        assert beams is not None
        rays_vjp(
            None,
            borrow(beams),
            adj_L=borrow(depths),
            workspace=self._rays,
            out_mu=borrow(out),
            validate=False,
        )

    def geometry_vjp(
        self,
        mu: Tensor,
        seeds: Tensor,
        pose: Tensor | None,
        beams: Tensor | None,
        out_pose: Tensor | None,
        out_beams: Tensor | None,
    ) -> None:
        assert beams is not None
        rays_vjp(
            borrow(mu),
            borrow(beams),
            adj_L=borrow(seeds),
            workspace=self._rays,
            out_rays=_borrow_optional(out_beams),
            validate=False,
        )

    def geometry_jvp(
        self,
        mu: Tensor,
        pose: Tensor | None,
        beams: Tensor | None,
        d_pose: Tensor | None,
        d_beams: Tensor | None,
        out: Tensor,
    ) -> None:
        assert d_beams is not None
        # Each depth depends on its own ray alone, so seeds of one give the whole Jacobian.
        jacobian = torch.empty_like(d_beams)
        self.geometry_vjp(mu, torch.ones_like(out), None, beams, None, jacobian)
        out.copy_((jacobian * d_beams).sum(-1))

    def check_geometry(self, pose: Tensor | None, beams: Tensor | None) -> None:
        assert beams is not None
        require_finite("starts", beams[..., :3])
        require_finite("ends", beams[..., 3:])


_tracers: WorkspaceCache[Tracer] = WorkspaceCache(16)


def get_tracer(
    scene: str,
    shape: Sequence[int],
    dtype: torch.dtype,
    pose: Tensor | None,
    beams: Tensor | None,
    device: torch.device,
) -> Tracer:
    """Return the tracer whose depths have `shape` and `dtype`, on torch's current stream."""
    rays, double = math.prod(shape), dtype is torch.float64
    has_pose, has_beams = pose is not None, beams is not None

    def prepare(card: wp.Device, stream: wp.Stream | None) -> Tracer:
        parsed = parse_scene(scene)
        if double and card.is_cuda and parsed.settings["numerics"] is None:
            warnings.warn(
                "an FP64 tensor makes dpt's projector use exact numerics, which are many times slower on "
                "cards with few FP64 units; pass FP32 tensors, or choose numerics='fast' or 'exact'",
                stacklevel=1,
            )
        spec = parsed.spec(double, active_pose=has_pose, active_views=has_beams)
        return (ViewTracer if parsed.views else RayTracer)(parsed, rays, spec, card, stream)

    return _tracers.get((scene, rays, double, has_pose, has_beams), device, prepare)
