"""The voxel-driven back projection operator of FDK."""

import math

import numpy as np
import warp as wp

from dpt._arguments import Floats, ceil_div, checked_shape, finite_array, whole_number
from dpt._reference import backprojection as reference
from dpt._runtime.buffers import Buffer
from dpt._runtime.devices import DeviceLike, resolve_device
from dpt._runtime.launcher import Launcher
from dpt._runtime.workspace import Workspace
from dpt.backends import Backend, Formula, Precision
from dpt.backends._table import choose
from dpt.kernels.backprojection import THREAD_RUN, backprojection_kernel, simd_backprojection_kernel

Shape = tuple[int, ...]

# A line shorter than this would leave most of a vector, or of a warp, idle.
_SHORTEST_LINE = 8
# How far, in pixels, a line may stray from one column and still count as upright.
_UPRIGHT_DRIFT = 1e-5


class _ReferenceEngine:
    def __init__(self, run: Launcher, shape: Shape, matrices: Floats, image_shape: Shape) -> None:
        self._shape, self._matrices, self._image_shape = shape, matrices, image_shape

    def add(self, images: wp.array, first: int, count: int, volume: wp.array) -> None:
        stack = images.numpy().reshape(count, *self._image_shape)
        volume.numpy()[:] += reference.backproject(stack, self._matrices[first:][:count], self._shape).ravel()


class _LineEngine:
    """Orders the grid's axes so that lines of voxels lie along the images' columns as well as they can."""

    def __init__(self, run: Launcher, shape: Shape, matrices: Floats, image_shape: Shape) -> None:
        sizes = np.array(shape[::-1])
        # For each view and axis, a bound on how many columns a line crosses from one voxel to the next.
        depths = np.maximum(np.abs(matrices[:, 2] @ [*(sizes - 1) / 2, 1]), 1e-30)
        drifts = (np.abs(matrices[:, 0]) + np.abs(matrices[:, 2]) * max(image_shape)) / depths[:, None]
        long_enough = [axis for axis in range(3) if sizes[axis] >= min(_SHORTEST_LINE, sizes.max())]
        along = min(long_enough, key=lambda axis: drifts[:, axis].mean())
        order = [along, *(axis for axis in range(3) if axis != along)]
        self._run, self._sizes = run, sizes[order].tolist()
        strides = np.cumprod([1, *sizes[:2]])[order].tolist()
        self._layout = (*image_shape, wp.vec3i(*self._sizes), wp.vec3i(*strides))
        self._load(np.ascontiguousarray(matrices[:, :, [*order, 3]]), drifts[:, along] * sizes[along])

    def _load(self, matrices: Floats, drifts: Floats) -> None:
        raise NotImplementedError


class _ThreadEngine(_LineEngine):
    def _load(self, matrices: Floats, drifts: Floats) -> None:
        self._matrices = wp.array(matrices.reshape(-1, 4), dtype=wp.vec4, device=self._run.device)
        self._run.load(backprojection_kernel())

    def add(self, images: wp.array, first: int, count: int, volume: wp.array) -> None:
        length, wide, deep = self._sizes
        arguments = (images, self._matrices[3 * first :], count, *self._layout, volume)
        self._run.each(
            backprojection_kernel(), length * ceil_div(wide, THREAD_RUN) * deep, *arguments, grain=256
        )


class _SimdEngine(_LineEngine):
    def _load(self, matrices: Floats, drifts: Floats) -> None:
        self._upright = wp.array(drifts < _UPRIGHT_DRIFT, dtype=wp.int32, device=self._run.device)
        self._matrices = wp.array(matrices.ravel(), dtype=wp.float64, device=self._run.device)
        self._run.load(simd_backprojection_kernel())

    def add(self, images: wp.array, first: int, count: int, volume: wp.array) -> None:
        arguments = (
            images,
            self._matrices[12 * first :],
            self._upright[first:],
            count,
            *self._layout,
            volume,
        )
        self._run.workers(simd_backprojection_kernel(), ceil_div(volume.size, 4096), *arguments)


_ENGINES: dict[Backend, type[_ReferenceEngine | _ThreadEngine | _SimdEngine]] = {
    Backend.REFERENCE: _ReferenceEngine,
    Backend.CUDA: _ThreadEngine,
    Backend.PORTABLE: _ThreadEngine,
    Backend.SIMD: _SimdEngine,
}


class Backprojector(Workspace):
    """Adds batches of images into a volume, as `dpt._reference.backprojection` specifies.

    Args:
        shape: The volume's (nz, ny, nx).
        matrices: (V, 3, 4), from (ix, iy, iz, 1) to (column * depth, row * depth, depth).
        image_shape: (columns, rows), at least two of each.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        matrices: Floats,
        image_shape: tuple[int, int],
        *,
        device: DeviceLike = None,
        backend: Backend | str | None = None,
    ) -> None:
        resolved = resolve_device(device, None, backend)
        formulas = [Formula.FDK_BACKPROJECTION]
        choice = choose(
            formulas, Precision.FLOAT32, on_cuda=resolved.is_cuda, numerics="fast", forced=backend
        )
        super().__init__(resolved, None, choice)
        self._shape = checked_shape("shape", shape, ("nz", "ny", "nx"), "voxels")
        self._columns, self._rows = (whole_number("a side of image_shape", n, least=2) for n in image_shape)
        self._matrices = finite_array("matrices", matrices, (len(matrices), 3, 4))

        self._engine = _ENGINES[self.backend](self._run, self._shape, self._matrices, image_shape)

    def add(self, images: wp.array, first: int, count: int, *, out_volume: wp.array) -> None:
        """Add views `first` to `first + count`, whose images are flat (count, columns, rows)."""
        whole_number("first", first, least=0, most=len(self._matrices) - 1)
        whole_number("count", count, most=len(self._matrices) - first)
        voxels = math.prod(self._shape)
        self._check_call(
            None,
            [Buffer("images", images, wp.float32, [(count * self._columns * self._rows,)])],
            [Buffer("out_volume", out_volume, wp.float32, [(voxels,)])],
        )
        self._engine.add(images, first, count, out_volume)
