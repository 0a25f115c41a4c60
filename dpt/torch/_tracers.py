"""The prepared projector on tensors, for views or for explicit rays. Its calls do not wait."""

import math
import warnings
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
import warp as wp
from torch import Tensor

from dpt._limits import Limit
from dpt._runtime.buffers import STORAGE, Output
from dpt.contracts import Notice, NumericalError
from dpt.geometry._packing import check_view_numbers
from dpt.geometry._se3 import RIGID_TOLERANCE
from dpt.kernels.poses import pack_kernel, unpack_kernel
from dpt.kernels.projection.rays import POSE_FAULT
from dpt.projection import ProjectionSpec, prepare_projection, prepare_rays
from dpt.torch._bridge import WorkspaceCache, borrow
from dpt.torch._checks import require_finite, require_rigid
from dpt.torch._operations import batch_items
from dpt.torch._scenes import parse_scene


class Setting(NamedTuple):
    """All that the projector depends on, besides the volume."""

    pose: Tensor | None
    beams: Tensor | None  # twelve numbers per view, six per explicit ray, or None for the scene's views
    scene: str
    shape: Sequence[int]  # of the depths, after the batch axes
    dtype: torch.dtype  # of the depths


def _check_arrays(workspace: Any, depths: wp.array, inputs: Sequence[Any]) -> None:
    workspace._check_call(None, [*workspace._describe(inputs), workspace._like_result("depths", depths)], [])


class Tracer:
    """A workspace, with room for poses and their derivatives as it takes them. Explicit rays have no pose."""

    def __init__(self, setting: Setting, device: wp.Device, stream: wp.Stream | None) -> None:
        grid, views, options, backend = parse_scene(setting.scene)
        rays = Limit.RAYS.check(math.prod(setting.shape), "the projection of one volume", "split it")
        precision, numerics = ("float64", "exact") if setting.dtype is torch.float64 else ("float32", "fast")
        if numerics == "exact" and device.is_cuda and options["numerics"] is None:
            notice = (
                "an FP64 tensor makes dpt's projector use exact numerics, which are many times slower on "
                "cards with few FP64 units; pass FP32 tensors, or choose numerics='fast' or 'exact'"
            )
            warnings.warn(Notice(notice), stacklevel=1)
        # Optimisers step below zero, so mu may be signed.
        spec = ProjectionSpec(
            options["samples_per_ray"],
            active_pose=setting.pose is not None,
            active_volume=True,
            active_views=setting.beams is not None,
            precision=precision,
            integration=options["integration"],
            numerics=options["numerics"] or numerics,
            signed=True,
        )
        self.views = views and views * (rays // (len(views) * views[0].pixels))
        prepare: Any = prepare_projection if views else prepare_rays
        workspace = prepare(grid, self.views or rays, spec, device=device, stream=stream, backend=backend)
        self.workspace = workspace
        self.engine, self.status, self._move_to = workspace._engine, workspace._collected, workspace._move_to
        # `borrow` gives the same arrays step after step, and they need their checks only once.
        self._check_arrays = lru_cache(maxsize=16)(partial(_check_arrays, workspace))
        # One pose for all views, or one each.
        sizes = {12, 12 * len(self.views)} if spec.active_pose else ()
        self._poses = {size: workspace._scratch(size, wp.float64) for size in sizes}
        self._derivatives = {size: workspace._scratch(size, wp.float64) for size in sizes}
        # Tangents are not rigid, so what packing them reports is never read.
        self._unread_status = workspace._scratch(self.status.shape, wp.int32)
        # A module cannot be loaded while a CUDA graph is being captured.
        for dtype in STORAGE.values() if device.is_cuda and sizes else ():
            workspace._run.load(pack_kernel(dtype))
            workspace._run.load(unpack_kernel(dtype))

    def each(self, batch: Sequence[int], *tensors: Tensor | None) -> Iterator[list[Any]]:
        """From mu, pose, beams, values per ray and any others, yield each item's inputs and the rest."""
        for item in batch_items(batch, *tensors):
            mu, pose, beams, *others = [None if tensor is None else borrow(tensor) for tensor in item]
            packed = self.workspace._identity if pose is None else self._pack(pose, self._poses, self.status)
            inputs = (mu, beams, packed) if self.views else (mu, beams)
            self._check_arrays(others[0], inputs)
            yield [inputs, *others]

    def _pack(self, matrices: wp.array, buffers: dict[int, wp.array], status: wp.array) -> wp.array:
        count = matrices.size // 16
        arguments = matrices, RIGID_TOLERANCE, POSE_FAULT, buffers[12 * count], status
        self.workspace._run.each(pack_kernel(matrices.dtype), count, *arguments)
        return buffers[12 * count]

    def vjp(self, inputs: Sequence[Any], seeds: wp.array, by_mu: Any, by_pose: Any, by_beams: Any) -> None:
        """`by_pose` gets 4x4 matrices."""
        partials = None if by_pose is None else self._derivatives[inputs[2].size]
        outs = [None if out is None else Output(out, self.status) for out in (by_mu, by_beams, partials)]
        self.engine.vjp(inputs, seeds, outs)
        if by_pose is not None:
            self.workspace._run.each(unpack_kernel(by_pose.dtype), by_pose.size // 16, partials, by_pose)

    def jvp(self, inputs: Sequence[Any], out: wp.array, d_pose: Any, d_views: Any) -> None:
        packed = None if d_pose is None else self._pack(d_pose, self._derivatives, self._unread_status)
        self.engine.differentiate(inputs, self.status, d_pose=packed, d_views=d_views, out_values=out)

    def scan(self, values: wp.array) -> None:
        """Record a fault if a value is not finite."""
        self.workspace._scan(values, self.status)

    def check(self, name: str, values: Tensor, setting: Setting, result: Tensor) -> None:
        """Wait once for the faults that the kernels recorded in a whole batch, and name their cause."""
        pose, beams = setting[:2]
        # The kernels do not notice a degenerate camera. The wait for the status also covers this copy.
        cameras = beams.detach().to("cpu", non_blocking=True) if self.views and beams is not None else None
        faulty = bool(self.workspace._take(self.status))
        if cameras is not None:
            if faulty:
                require_finite("views", cameras)
            items = cameras.numel() // (12 * len(self.views))
            check_view_numbers("views", cameras.numpy(), self.views * items)
        elif faulty and beams is not None:
            require_finite("starts", beams[..., :3])
            require_finite("ends", beams[..., 3:])
        if faulty and pose is not None:
            require_rigid(pose)
        if faulty:
            require_finite(name, values)
            # An earlier unchecked call may have left the fault, so the result has the last word.
            if not result.isfinite().all():
                raise NumericalError(f"the result is not finite; {name} is too large for {result.dtype}")


_tracers: WorkspaceCache[Tracer] = WorkspaceCache(16)


def get_tracer(setting: Setting, device: torch.device) -> Tracer:
    """Return the tracer of a setting, on torch's current stream."""
    key = setting.scene, math.prod(setting.shape), setting.dtype, setting.pose is None, setting.beams is None
    return _tracers.get(key, device, partial(Tracer, setting))
