"""FDK and its exact transpose, each of which is the other's backward pass."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import warp as wp
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from dpt._arguments import ceil_div
from dpt._reconstruction.fbp.backprojector import Backprojector
from dpt._reconstruction.fbp.fdk import design_fdk
from dpt._reconstruction.fbp.filtering import FRAME_ROWS
from dpt._reconstruction.fbp.splatter import Splatter
from dpt._reconstruction.field_of_view import require_overlap
from dpt._reconstruction.method import OVERFLOW
from dpt._reconstruction.rebinning import Rebinning
from dpt.backends import Formula
from dpt.contracts import NumericalError
from dpt.torch._bridge import WorkspaceCache, as_tensor, borrow, can_check, require_determinism
from dpt.torch._checks import require_finite
from dpt.torch._operations import Operation, batch_items
from dpt.torch._rebinning import TensorRebinning
from dpt.torch._scenes import Scene, parse_scene

# The filtered pixels that are held at a time.
_BATCH_PIXELS = 1 << 23
# The CPU transforms this many values at a time, so that they stay in its cache.
_CACHED_VALUES = 1 << 18


class _FdkPair:
    """The stages of `dpt.reconstruct`'s FDK on tensors, in their order and transposed in the opposite one."""

    def __init__(self, scene: Scene, window: str, device: wp.Device, stream: wp.Stream | None) -> None:
        rebinning = Rebinning(scene.views) if any(view.curvature for view in scene.views) else None
        self._design = design = design_fdk(rebinning.views if rebinning else scene.views, scene.grid, window)
        require_overlap(scene.grid, scene.views)
        self._views, self._framed = len(scene.views), design.framed_shape(range(design.rows))
        geometry = scene.grid.shape, design.matrices, self._framed
        self._backprojector = Backprojector(*geometry, device=device, stream=stream, backend=scene.backend)
        self._splatter = Splatter(*geometry, device=device, stream=stream, backend=scene.backend)
        self._rebinning = TensorRebinning(rebinning, self._upload) if rebinning else None
        weights = [design.weights(view, range(design.rows)) for view in range(self._views)]
        # Weights that are the same in every row are kept once.
        shape = np.broadcast_shapes((1, 1), *map(np.shape, weights))
        self._weights = self._upload(np.array([np.broadcast_to(each, shape) for each in weights], np.float32))
        self._spectrum = self._upload(np.stack([design.spectrum] * 2, axis=-1))
        batches = ceil_div(self._views, max(_BATCH_PIXELS // math.prod(self._framed), 1))
        self._batch = ceil_div(self._views, batches)
        self._chunk = (
            max(_CACHED_VALUES // (design.rows * design.length), 1) if device.is_cpu else self._batch
        )

    def _upload(self, values: NDArray) -> Tensor:
        # Warp holds the memory. Cudagraph trees refuse a torch allocation that outlives a warm-up call.
        array = self._splatter._scratch(values.shape, wp.dtype_from_numpy(values.dtype))
        self._splatter._run.upload(array, np.ascontiguousarray(values))
        return as_tensor(array)

    def _move_to(self, stream: wp.Stream) -> None:
        self._backprojector._move_to(stream)
        self._splatter._move_to(stream)

    def _batches(self, like: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Yield the first view of each batch, and room for its framed images, (views, columns, rows)."""
        images = like.new_zeros((self._batch, *self._framed))
        for first in range(0, self._views, self._batch):
            yield first, images[: self._views - first]

    def _chunks(self, first: int, images: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Yield a few views of a batch, and their images without the frame's columns, row by row."""
        for index, framed in enumerate(images[:, 1:-1].mT.split(self._chunk)):
            start = first + index * self._chunk
            yield slice(start, start + len(framed)), framed

    def _turn(self, images: Tensor) -> Tensor:
        """Put the orbit along the images' last axis, or put it back."""
        return images.mT if self._design.orbit.transposed else images

    def _convolve(self, rows: Tensor) -> Tensor:
        """The filter is even, so it is its own transpose."""
        transformed = torch.fft.rfft(rows, self._design.length)
        torch.view_as_real(transformed).mul_(self._spectrum)
        return torch.fft.irfft(transformed, self._design.length)

    def _average_rows(self, images: Tensor) -> Tensor:
        taps, rows = self._design.row_taps.tolist(), self._design.rows
        if len(taps) == 1:
            return images
        padded = pad(images, (0, 0, len(taps) // 2, len(taps) // 2), mode="replicate")
        total = torch.zeros_like(images)
        for offset, tap in enumerate(taps):
            total.add_(padded[:, offset : offset + rows], alpha=tap)
        return total

    def _spread_rows(self, images: Tensor) -> Tensor:
        """The transpose of `_average_rows`."""
        taps, rows = self._design.row_taps.tolist(), self._design.rows
        if len(taps) == 1:
            return images
        padded = images.new_zeros(len(images), rows + len(taps) - 1, images.shape[2])
        for offset, tap in enumerate(taps):
            padded[:, offset : offset + rows].add_(images, alpha=tap)
        return _fold_edge_rows(padded, len(taps) // 2)

    def reconstruct(self, depths: Tensor, out_volume: Tensor) -> None:
        design = self._design
        out_volume.zero_()
        for first, images in self._batches(depths):
            for views, framed in self._chunks(first, images):
                flat = self._rebinning.apply(depths[views], views) if self._rebinning else depths[views]
                weighted = self._average_rows(self._turn(flat)) * self._weights[views]
                filtered = self._convolve(pad(weighted, (design.before, 0)) if design.before else weighted)
                framed[:, FRAME_ROWS:-FRAME_ROWS] = filtered[..., : design.kept]
                framed[:, 1], framed[:, -2] = filtered[:, 0, : design.kept], filtered[:, -1, : design.kept]
            self._backprojector.add(borrow(images), first, len(images), out_volume=borrow(out_volume))

    def transpose(self, volume: Tensor, out_depths: Tensor) -> None:
        require_determinism("the gradient of dpt's FDK", self._splatter, Formula.FDK_BACKPROJECTION_VJP)
        columns = slice(self._design.before, self._design.before + self._design.columns)
        for first, images in self._batches(volume):
            self._splatter.splat(borrow(volume), first, len(images), out_images=borrow(images))
            for views, framed in self._chunks(first, images):
                filtered = self._convolve(_fold_edge_rows(framed[:, 1:-1], FRAME_ROWS - 1))
                flat = self._turn(self._spread_rows(filtered[..., columns] * self._weights[views]))
                out_depths[views] = self._rebinning.transpose(flat, views) if self._rebinning else flat


def _fold_edge_rows(images: Tensor, count: int) -> Tensor:
    """The transpose of repeating the first and last rows `count` times. It overwrites `images`."""
    inside = images[:, count:-count]
    inside[:, 0] += images[:, :count].sum(1)
    inside[:, -1] += images[:, -count:].sum(1)
    return inside


# Few are kept, because the weights of each are as large as its scan.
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
            pair.reconstruct(*item)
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
