"""The voxel-driven back projection operator of FDK, and its transpose."""

import math
from typing import Any, NamedTuple

import numpy as np
import warp as wp

from dpt._arguments import Floats, ceil_div, finite_array, whole_number
from dpt._reconstruction.boxes import Box, shape_of, whole_box
from dpt._reference import backprojection as reference
from dpt._runtime.buffers import Buffer
from dpt._runtime.devices import DeviceLike, resolve_device
from dpt._runtime.launcher import Launcher
from dpt._runtime.workspace import Workspace
from dpt.backends import Backend, Formula, Precision
from dpt.backends._names import by_backend
from dpt.backends._table import choose
from dpt.kernels import backprojection as kernels

Shape = tuple[int, ...]

# A line shorter than this would leave most of a vector, or of a warp, idle.
_SHORTEST_LINE = 8
# How far, in pixels, a line may stray from one column and still count as upright.
_UPRIGHT_DRIFT = 1e-5
# A call with more voxel updates takes long enough for Ctrl-C to matter.
_LENGTHY_UPDATES = 1 << 28


class _Scene(NamedTuple):
    """The arguments of `Backprojector`."""

    shape: Shape
    matrices: Floats
    image_shape: Shape
    box: Box
    rows: range
    with_transpose: bool


class _ReferenceEngine:
    def __init__(self, run: Launcher, scene: _Scene) -> None:
        from_box, to_rows = np.eye(4), np.eye(3)
        from_box[:3, 3], to_rows[1, 2] = [part.start for part in scene.box[::-1]], -scene.rows.start
        self._scene, self._matrices = scene, to_rows @ scene.matrices @ from_box

    def add(self, images: wp.array, first: int, count: int, volume: wp.array) -> None:
        stack = images.numpy().reshape(count, -1, len(self._scene.rows))
        added = reference.backproject(stack, self._matrices[first:][:count], shape_of(self._scene.box))
        volume.numpy()[:] += added.ravel()

    def splat(self, volume: wp.array, first: int, count: int, images: wp.array) -> None:
        values, matrices = volume.numpy().reshape(self._scene.shape), self._matrices[first:][:count]
        images.numpy()[:] += reference.splat(values, matrices, self._scene.image_shape).ravel()


def _lay_out_lines(scene: _Scene) -> tuple[Any, Floats]:
    """Order the grid's axes so that lines of voxels lie along the images' columns as well as they can.

    Returns the kernels' layout and their matrices. The choices follow the whole grid and the whole images,
    so every slab gets the same.
    """
    whole, matrices = np.array(scene.shape[::-1]), scene.matrices.copy()
    # Counting voxels from the middle keeps the numbers small, for FP32.
    matrices[:, :, 3] = matrices @ [*((whole - 1) // 2), 1]
    drifts = np.abs(matrices[:, 0, :3]) + np.abs(matrices[:, 2, :3]) * max(scene.image_shape)
    drifts /= np.maximum(np.abs(matrices[:, 2, 3:]), 1e-30)
    long_enough = [axis for axis in range(3) if whole[axis] >= min(_SHORTEST_LINE, whole.max())]
    along = min(long_enough, key=lambda axis: drifts[:, axis].mean())
    order = [along, *(axis for axis in range(3) if axis != along)]
    sizes, starts = np.array([(part.stop - part.start, part.start) for part in scene.box[::-1]]).T
    layout = kernels.Layout()
    layout.upright = int(drifts[:, along].max() * whole[along] < _UPRIGHT_DRIFT)
    layout.columns, layout.rows, layout.first_row = scene.image_shape[0], len(scene.rows), scene.rows.start
    layout.sizes, layout.strides, layout.first_voxel = (
        wp.vec3i(*numbers[order].tolist())
        for numbers in (sizes, np.cumprod([1, *sizes[:2]]), starts - (whole - 1) // 2)
    )
    return layout, np.ascontiguousarray(matrices[:, :, [*order, 3]])


class _ThreadEngine:
    def __init__(self, run: Launcher, scene: _Scene) -> None:
        self._run, (self._layout, matrices) = run, _lay_out_lines(scene)
        self._matrices = run.zeros(3 * len(matrices), wp.vec4)
        run.upload(self._matrices, matrices.reshape(-1, 4))
        if run.load(kernels.backprojection_kernel()) not in (1, kernels.BLOCK_THREADS):
            raise AssertionError("the back projector's shared memory is sized for another block")
        if scene.with_transpose:
            run.load(kernels.splat_kernel())

    def add(self, images: wp.array, first: int, count: int, volume: wp.array) -> None:
        (length, wide, deep), block = self._layout.sizes, kernels.BLOCK_THREADS
        threads = block * ceil_div(length * ceil_div(wide, kernels.THREAD_RUN) * deep, block)
        arguments = (images, self._matrices[3 * first :], count, self._layout, volume)
        self._run.each(kernels.backprojection_kernel(), threads, *arguments, grain=256)

    def splat(self, volume: wp.array, first: int, count: int, images: wp.array) -> None:
        arguments = (volume, self._matrices[3 * first :], count, self._layout, images)
        # One thread on the CPU, where Warp's atomics are plain adds.
        self._run.each(kernels.splat_kernel(), volume.size, *arguments, serial=True)


class _SimdEngine:
    def __init__(self, run: Launcher, scene: _Scene) -> None:
        self._run, (self._layout, matrices) = run, _lay_out_lines(scene)
        self._matrices = wp.array(matrices.ravel(), dtype=wp.float64, device=run.device)

    def add(self, images: wp.array, first: int, count: int, volume: wp.array) -> None:
        arguments = (images, self._matrices[12 * first :], count, self._layout, volume)
        lengthy = count * volume.size > _LENGTHY_UPDATES
        self._run.workers(
            kernels.simd_kernel(False), ceil_div(volume.size, 4096), *arguments, lengthy=lengthy
        )

    def splat(self, volume: wp.array, first: int, count: int, images: wp.array) -> None:
        arguments = (volume, self._matrices[12 * first :], count, self._layout, images)
        lengthy = count * volume.size > _LENGTHY_UPDATES
        self._run.workers(kernels.simd_kernel(True), count, *arguments, lengthy=lengthy)


_ENGINES: dict[Backend, type[_ReferenceEngine | _ThreadEngine | _SimdEngine]] = by_backend(
    _ReferenceEngine, _ThreadEngine, _SimdEngine
)


class Backprojector(Workspace):
    """Adds batches of images into a volume, as `dpt._reference.backprojection` specifies.

    Args:
        shape: The volume's (nz, ny, nx).
        matrices: (V, 3, 4), from (ix, iy, iz, 1) to (column * depth, row * depth, depth).
        image_shape: (columns, rows), at least two of each.
        box: The part of the volume that is held; by default all of it.
        rows: The rows of the images that are passed; by default all. They must cover the box's shadow.
        with_transpose: Also prepare `splat`, which takes the whole grid and whole images.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        matrices: Floats,
        image_shape: tuple[int, int],
        *,
        box: Box | None = None,
        rows: range | None = None,
        with_transpose: bool = False,
        device: DeviceLike = None,
        stream: wp.Stream | None = None,
        backend: Backend | str | None = None,
    ) -> None:
        resolved = resolve_device(device, stream, backend)
        formulas = [Formula.FDK_BACKPROJECTION, Formula.FDK_BACKPROJECTION_VJP][: 1 + with_transpose]
        choice = choose(
            formulas, Precision.FLOAT32, on_cuda=resolved.is_cuda, numerics="fast", forced=backend
        )
        super().__init__(resolved, stream, choice)
        columns, all_rows = (whole_number("a side of image_shape", n, least=2) for n in image_shape)
        self._matrices = finite_array("matrices", matrices, (len(matrices), 3, 4))
        box, rows = box or whole_box(shape), rows or range(all_rows)
        self._voxels = whole_number("the number of voxels", math.prod(shape_of(box)))
        self._pixels = columns * len(rows)
        scene = _Scene(shape, self._matrices, image_shape, box, rows, with_transpose)
        self._engine = _ENGINES[self.backend](self._run, scene)

    def _describe(self, prefix: str, images: wp.array, first: int, count: int) -> Buffer:
        whole_number("first", first, least=0, most=len(self._matrices) - 1)
        whole_number("count", count, most=len(self._matrices) - first)
        return Buffer(f"{prefix}images", images, wp.float32, [(count * self._pixels,)])

    def add(self, images: wp.array, first: int, count: int, *, out_volume: wp.array) -> None:
        """Add views `first` to `first + count`, whose images are flat (count, columns, rows)."""
        voxels = Buffer("out_volume", out_volume, wp.float32, [(self._voxels,)])
        self._check_call(None, [self._describe("", images, first, count)], [voxels])
        self._engine.add(images, first, count, out_volume)

    def splat(self, volume: wp.array, first: int, count: int, *, out_images: wp.array) -> None:
        """Write the transpose of `add`. It needs `with_transpose`."""
        voxels = Buffer("volume", volume, wp.float32, [(self._voxels,)])
        self._check_call(None, [voxels], [self._describe("out_", out_images, first, count)])
        self._run.zero(out_images)
        self._engine.splat(volume, first, count, out_images)
