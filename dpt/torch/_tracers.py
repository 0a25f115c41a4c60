"""The prepared projector on tensors, for views or for explicit rays.

Every tensor here is contiguous and holds one item of a batch. Every call is unchecked, so it does not wait.
`beams` says where the rays are: twelve numbers per view, six per explicit ray, or None for prepared views.
"""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import warp as wp
from torch import Tensor

from dpt._limits import Limit
from dpt._runtime.buffers import STORAGE
from dpt._runtime.workspace import Workspace
from dpt.backends import Formula
from dpt.contracts import Notice
from dpt.geometry._packing import check_view_numbers
from dpt.geometry._se3 import RIGID_TOLERANCE
from dpt.kernels.poses import pack_kernel, unpack_kernel
from dpt.kernels.projection.rays import POSE_FAULT
from dpt.projection import ProjectionSpec, prepare_projection, prepare_rays
from dpt.projection._engines import Call, LabelImages, RayDerivatives
from dpt.projection._workspace import TraversalWorkspace
from dpt.torch._bridge import WorkspaceCache, borrow, require_determinism
from dpt.torch._checks import require_finite, require_rigid
from dpt.torch._scenes import Scene, parse_scene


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


class Tracer:
    """The projector, its transpose, and its derivatives in the geometry. Explicit rays have no pose."""

    workspace: TraversalWorkspace

    def __init__(
        self, scene: Scene, rays: int, spec: ProjectionSpec, device: wp.Device, stream: wp.Stream | None
    ) -> None:
        self._views = scene.views and scene.views * (rays // (len(scene.views) * scene.views[0].pixels))
        where: dict[str, Any] = {"device": device, "stream": stream, "backend": scene.backend}
        if not self._views:
            self.workspace = prepare_rays(scene.grid, rays, spec, **where)
            return
        self.workspace = prepare_projection(scene.grid, self._views, spec, **where)
        self._poses = _PoseBuffer(self.workspace, len(self._views))
        self._derivatives = _PoseBuffer(self.workspace, len(self._views))
        # Tangents are not rigid, so what packing them reports is never read.
        self._unread_status = self.workspace._scratch(self.workspace._collected.shape, wp.int32)
        if device.is_cuda and spec.active_pose:
            # A module cannot be loaded while a CUDA graph is being captured.
            for dtype in STORAGE.values():
                self.workspace._run.load(pack_kernel(dtype))
                self.workspace._run.load(unpack_kernel(dtype))

    def _move_to(self, stream: wp.Stream) -> None:
        self.workspace._move_to(stream)

    def _begin(self, mu: Tensor | None, pose: Tensor | None, beams: Tensor | None, depths: Tensor) -> Call:
        workspace = self.workspace
        packed = workspace._identity if pose is None else self._poses.pack(pose, workspace._collected)
        per_ray = [workspace._per_ray("depths", borrow(depths))]
        return workspace._begin(_borrow_optional(mu), packed, _borrow_optional(beams), per_ray, [])

    def project(
        self, mu: Tensor, pose: Tensor | None, beams: Tensor | None, out: Tensor, *labelled: Tensor
    ) -> None:
        """`labelled` is nothing, or the fields of `LabelImages`."""
        images = [LabelImages(*map(borrow, labelled))] if labelled else []
        self.workspace._engine.project(self._begin(mu, pose, beams, out), borrow(out), *images)

    def transpose(self, depths: Tensor, pose: Tensor | None, beams: Tensor | None, out: Tensor) -> None:
        formula = Formula.PROJECTION_VOLUME_VJP if self._views else Formula.RAY_VOLUME_VJP
        require_determinism("dpt's volume gradient", self.workspace, formula)
        self.workspace._vjp(self._begin(None, pose, beams, depths), borrow(depths), None, None, borrow(out))

    def geometry_vjp(
        self,
        mu: Tensor,
        seeds: Tensor,
        pose: Tensor | None,
        beams: Tensor | None,
        out_pose: Tensor | None,
        out_beams: Tensor | None,
    ) -> None:
        call = self._begin(mu, pose, beams, seeds)
        by_pose = None if out_pose is None else self._derivatives.matching(out_pose)
        self.workspace._vjp(call, borrow(seeds), by_pose, _borrow_optional(out_beams), None)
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
        if self._views:
            packed = None if d_pose is None else self._derivatives.pack(d_pose, self._unread_status)
            arrays = RayDerivatives(None, packed, _borrow_optional(d_beams), borrow(out))
            self.workspace._engine.differentiate(self._begin(mu, pose, beams, out), arrays)
        elif d_beams is not None:
            # Each depth depends on its own ray alone, so seeds of one give the whole Jacobian.
            jacobian = torch.empty_like(d_beams)
            self.geometry_vjp(mu, torch.ones_like(out), None, beams, None, jacobian)
            out.copy_((jacobian * d_beams).sum(-1))

    def scan(self, values: Tensor) -> None:
        """Record a fault if a value is not finite."""
        self.workspace._scan(borrow(values), self.workspace._collected)

    def take_faults(self, pose: Tensor | None, beams: Tensor | None) -> bool:
        """Wait once, and return whether any call recorded a fault since the last time.

        A fault in the geometry, which is that of a whole batch, raises `ContractError` instead.
        """
        # The kernels do not notice a degenerate camera. The wait for the status also covers this copy.
        cameras = beams.detach().to("cpu", non_blocking=True) if self._views and beams is not None else None
        faulty = bool(self.workspace._take(self.workspace._collected))
        if cameras is not None:
            if faulty:
                require_finite("views", cameras)
            items = cameras.numel() // (12 * len(self._views))
            check_view_numbers("views", cameras.numpy(), self._views * items)
        elif faulty and beams is not None:
            require_finite("starts", beams[..., :3])
            require_finite("ends", beams[..., 3:])
        if faulty and pose is not None:
            require_rigid(pose)
        return faulty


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
        Limit.RAYS.check(rays, "the projection of one volume", "split it")
        if double and card.is_cuda and parsed.settings["numerics"] is None:
            warnings.warn(
                "an FP64 tensor makes dpt's projector use exact numerics, which are many times slower on "
                "cards with few FP64 units; pass FP32 tensors, or choose numerics='fast' or 'exact'",
                Notice,
                stacklevel=1,
            )
        spec = parsed.spec(double, active_pose=has_pose, active_views=has_beams)
        return Tracer(parsed, rays, spec, card, stream)

    return _tracers.get((scene, rays, double, has_pose, has_beams), device, prepare)
