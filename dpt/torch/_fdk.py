"""FDK and its exact transpose, each of which is the other's backward pass."""

from typing import Any

import numpy as np
import torch
import warp as wp
from torch import Tensor

from dpt._reconstruction.boxes import whole_box
from dpt._reconstruction.fbp.backprojector import upload
from dpt._reconstruction.fbp.design import FdkDesign
from dpt._reconstruction.fbp.fdk import plan_batches, prepare_stages
from dpt._reconstruction.field_of_view import require_overlap
from dpt._reconstruction.method import OVERFLOW
from dpt._scan import Stack
from dpt.backends import Formula
from dpt.contracts import NumericalError
from dpt.kernels.filtering import clearing_kernel
from dpt.torch._bridge import WorkspaceCache, borrow, can_check, require_determinism
from dpt.torch._checks import require_finite
from dpt.torch._operations import Operation, batch_items
from dpt.torch._scenes import Scene, parse_scene


class _FdkPair:
    """The stages of `dpt.reconstruct`'s FDK on tensors, in their order and transposed in the opposite one."""

    def __init__(self, scene: Scene, window: str, device: wp.Device, stream: wp.Stream | None) -> None:
        self._design = design = FdkDesign(scene.views, scene.grid, window)
        require_overlap(scene.grid, scene.views)
        views, batch = range(len(design.views)), plan_batches(design, device, scene.backend)[0]
        self._batches = [views[first : first + batch] for first in views[::batch]]
        where = {"with_transpose": True, "device": device, "stream": stream, "backend": scene.backend}
        self._filter, self._projector = prepare_stages(design, range(design.views.rows), batch, **where)
        self._run = run = self._projector._run
        self._is_surveyed = False
        outside = np.zeros(scene.grid.shape, bool)
        for planes, voxels in design.weights.field.find_outside(whole_box(scene.grid.shape)):
            outside[planes] = voxels
        self._outside = upload(run, outside, wp.bool)
        if design.rebinning:
            places, kinds = design.rebinning.tables
            self._maps = upload(run, places, wp.vec3), upload(run, kinds, wp.int32)

    def _move_to(self, stream: wp.Stream) -> None:
        self._projector._move_to(stream)

    def _rebin(self, given: Tensor, flat: Tensor, *, transposed: bool) -> None:
        if rebinning := self._design.rebinning:
            views, rows, arrays = range(len(flat)), range(flat.shape[1]), (borrow(given), borrow(flat))
            rebinning.launch(self._run, self._maps, views, rows, arrays, transposed=transposed)

    def _clear_outside(self, volume: Tensor) -> Tensor:
        self._run.each(clearing_kernel(), volume.numel(), self._outside, borrow(volume))
        return volume

    def reconstruct(self, depths: Tensor, out_volume: Tensor, *, may_wait: bool) -> None:
        rebinning = self._design.rebinning
        flat = depths.new_empty(len(depths), *rebinning.views.shape) if rebinning else depths
        self._rebin(depths, flat, transposed=False)
        flat = flat.mT.contiguous() if self._design.transposed else flat
        if may_wait and not self._is_surveyed:
            # One look at the images is worth a wait; one in every step of a training is not.
            self._is_surveyed = True
            self._design.find_overhangs(
                Stack(tuple(flat.shape), lambda *at: flat[at].nan_to_num(0, 0, 0).numpy(force=True))
            )
        out_volume.zero_()
        for views in self._batches:
            self._filter.apply(lambda some: borrow(flat[some.start : some.stop]), views)
            images = self._filter.images(len(views))
            self._projector.add(images, views.start, len(views), out_volume=borrow(out_volume))
        self._clear_outside(out_volume)

    def transpose(self, volume: Tensor, out_depths: Tensor) -> None:
        require_determinism("the gradient of dpt's FDK", self._projector, Formula.FDK_BACKPROJECTION_VJP)
        design, flat, volume = self._design, out_depths.zero_(), self._clear_outside(volume.clone())
        if design.rebinning or design.transposed:
            flat = volume.new_zeros(len(flat), *design.views.shape)
        for views in self._batches:
            images = self._filter.images(len(views))
            self._projector.splat(borrow(volume), views.start, len(views), out_images=images)
            self._filter.apply(lambda some: borrow(flat[some.start : some.stop]), views, transposed=True)
        # The frame of zeros was written over.
        self._run.zero(self._filter.images(len(self._batches[0])))
        if design.transposed:
            flat = flat.mT.contiguous() if design.rebinning else out_depths.copy_(flat.mT)
        self._rebin(out_depths, flat, transposed=True)


# Few are kept, because each holds a batch of images.
_pairs: WorkspaceCache[_FdkPair] = WorkspaceCache(4)


def _get_pair(scene: str, window: str, device: torch.device) -> _FdkPair:
    return _pairs.get((scene, window), device, lambda *where: _FdkPair(parse_scene(scene), window, *where))


class Fdk(Operation):
    op_name = "fdk"

    @staticmethod
    def allocate(depths: Tensor, scene: str, *options: Any) -> Tensor:
        return depths.new_empty((*depths.shape[:-3], *parse_scene(scene).grid.shape))

    @staticmethod
    def compute(depths: Tensor, scene: str, window: str, validate: bool) -> Tensor:
        pair, volumes = _get_pair(scene, window, depths.device), Fdk.allocate(depths, scene)
        for item in batch_items(depths.shape[:-3], depths, volumes):
            pair.reconstruct(*item, may_wait=can_check(validate, depths))
        if can_check(validate, depths) and not _are_finite(depths, volumes):
            require_finite("depths", depths)
            raise NumericalError(OVERFLOW)
        return volumes

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.options = inputs[1:3]

    @staticmethod
    def backward(ctx: Any, seeds: Any) -> tuple[Tensor | None, ...]:
        return FdkTranspose.call(seeds, *ctx.options), None, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        return Fdk.call(tangents[0], *ctx.options, False)


def _are_finite(*tensors: Tensor) -> bool:
    """Wait once. The extremes show NaN too, and need no mask as large as the tensor."""
    return bool(torch.stack([bound for tensor in tensors for bound in tensor.aminmax()]).isfinite().all())


class FdkTranspose(Operation):
    op_name = "fdk_transpose"

    @staticmethod
    def allocate(volumes: Tensor, scene: str, window: str) -> Tensor:
        views = parse_scene(scene).views
        return volumes.new_empty((*volumes.shape[:-3], len(views), *views[0].shape))

    @staticmethod
    def compute(volumes: Tensor, scene: str, window: str) -> Tensor:
        pair, depths = _get_pair(scene, window, volumes.device), FdkTranspose.allocate(volumes, scene, window)
        for item in batch_items(volumes.shape[:-3], volumes, depths):
            pair.transpose(*item)
        return depths

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.options = inputs[1:]

    @staticmethod
    def backward(ctx: Any, seeds: Any) -> tuple[Tensor | None, ...]:
        return Fdk.call(seeds, *ctx.options, False), None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        return FdkTranspose.call(tangents[0], *ctx.options)
