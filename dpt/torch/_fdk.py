"""FDK and its exact transpose, each of which is the other's backward pass."""

from functools import partial
from typing import Any

import numpy as np
import torch
import warp as wp
from torch import Tensor

from dpt._reconstruction.boxes import whole_box
from dpt._reconstruction.fbp.backprojector import upload
from dpt._reconstruction.fbp.design import FdkDesign
from dpt._reconstruction.fbp.fdk import plan_batches
from dpt._reconstruction.fbp.filtering import FilteredProjector
from dpt._reconstruction.field_of_view import require_overlap
from dpt._reconstruction.method import OVERFLOW
from dpt._scan import Stack
from dpt.backends import Formula
from dpt.contracts import NumericalError
from dpt.kernels.filtering import Place, clearing_kernel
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
        self._projector = FilteredProjector(design, range(design.views.rows), batch, **where)
        self._run = run = self._projector.workspace._run
        inside = design.weights.field.clear_outside(
            np.ones(scene.grid.shape, bool), whole_box(scene.grid.shape)
        )
        self._outside, self._is_surveyed = upload(run, ~inside, wp.bool), False
        if design.rebinning:
            places, kinds = design.rebinning.tables
            self._maps = upload(run, places, Place), upload(run, kinds, wp.int32)

    def _move_to(self, stream: wp.Stream) -> None:
        self._projector.workspace._move_to(stream)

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
            self._projector.add(lambda some: borrow(flat[some.start : some.stop]), views, borrow(out_volume))
        self._clear_outside(out_volume)

    def transpose(self, volume: Tensor, out_depths: Tensor) -> None:
        require_determinism(
            "the gradient of dpt's FDK", self._projector.workspace, Formula.FDK_BACKPROJECTION_VJP
        )
        design, flat, volume = self._design, out_depths.zero_(), self._clear_outside(volume.clone())
        if design.rebinning or design.transposed:
            flat = volume.new_zeros(len(flat), *design.views.shape)
        for views in self._batches:
            self._projector.splat(lambda some: borrow(flat[some.start : some.stop]), views, borrow(volume))
        if design.transposed:
            flat = flat.mT.contiguous() if design.rebinning else out_depths.copy_(flat.mT)
        self._rebin(out_depths, flat, transposed=True)


# Few are kept, because each holds a batch of images.
_pairs: WorkspaceCache[_FdkPair] = WorkspaceCache(4)


class Fdk(Operation):
    """From depths to volumes or, if it is `transposed`, back."""

    op_name = "fdk"

    @staticmethod
    def allocate(given: Tensor, scene: str, window: str, validate: bool, transposed: bool = False) -> Tensor:
        grid, views = parse_scene(scene).grid, parse_scene(scene).views
        return given.new_empty(
            (*given.shape[:-3], *((len(views), *views[0].shape) if transposed else grid.shape))
        )

    @staticmethod
    def compute(given: Tensor, scene: str, window: str, validate: bool, transposed: bool = False) -> Tensor:
        pair = _pairs.get((scene, window), given.device, partial(_FdkPair, parse_scene(scene), window))
        made, checks = Fdk.allocate(given, scene, window, validate, transposed), can_check(validate, given)
        for item in batch_items(given.shape[:-3], given, made):
            (pair.transpose if transposed else partial(pair.reconstruct, may_wait=checks))(*item)
        # This waits once. The extremes show NaN too, and need no mask as large as the tensor.
        if checks and not torch.stack([*given.aminmax(), *made.aminmax()]).isfinite().all():
            require_finite("depths", given)
            raise NumericalError(OVERFLOW)
        return made

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.options, ctx.transposed = (*inputs[1:3], False), any(inputs[4:])

    @staticmethod
    def backward(ctx: Any, seeds: Any) -> tuple[Tensor | None, ...]:
        return Fdk.call(seeds, *ctx.options, not ctx.transposed), None, None, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        return Fdk.call(tangents[0], *ctx.options, ctx.transposed)
