"""The voxel-driven back projection operator of FDK, and its transpose."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import warp as wp
from numpy.typing import ArrayLike

from dpt._arguments import Floats, ceil_div, finite_array, whole_number
from dpt._reconstruction.boxes import Box, shape_of, whole_box
from dpt._reconstruction.fbp.fourier import FourierEngine, PlaneGeometry
from dpt._reference import backprojection as reference
from dpt._reference.backprojection import Window
from dpt._runtime.buffers import Buffer, to_device
from dpt._runtime.devices import DeviceLike, resolve_device
from dpt._runtime.launcher import Launcher
from dpt._runtime.workspace import Workspace
from dpt.backends import Backend, Choice, Formula, Precision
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
_TRANSPOSED_PIXELS = 1 << 21


def upload(run: Launcher, values: ArrayLike, dtype: type = wp.float32) -> wp.array:
    """Return a flat array of the values, made on the launcher's stream."""
    rows = np.ascontiguousarray(values).reshape(-1, *getattr(dtype, "_shape_", ()))
    array = run.zeros(len(rows), dtype)
    run.upload(array, rows)
    return array


class _Scene(NamedTuple):
    """The arguments of `Backprojector`."""

    shape: Shape
    matrices: Floats
    image_shape: Shape
    box: Box
    rows: range
    window: Window | None
    field: Floats | None
    with_transpose: bool


class _ReferenceEngine:
    def __init__(self, run: Launcher, scene: _Scene) -> None:
        self._scene, self._from_box, to_rows = scene, np.eye(4), np.eye(3)
        self._from_box[:3, 3], to_rows[1, 2] = [part.start for part in scene.box[::-1]], -scene.rows.start
        self._matrices = to_rows @ scene.matrices @ self._from_box

    def run(self, given: wp.array, views: range, out: wp.array, transposed: bool) -> None:
        scene, matrices = self._scene, self._matrices[views]
        if window := scene.window:
            window = window._replace(frame=window.frame @ self._from_box, bounds=window.bounds[views])
        if transposed:
            found = reference.splat(given.numpy().reshape(scene.shape), matrices, scene.image_shape, window)
        else:
            images = given.numpy().reshape(len(views), -1, len(scene.rows))
            found = reference.backproject(images, matrices, shape_of(scene.box), window)
        out.numpy()[:] += found.ravel()


class _ThreadEngine:
    """Orders the grid's axes so that lines of voxels lie along the images' columns as well as they can.

    The choices follow the whole grid and the whole images, so every slab gets the same.
    """

    def __init__(self, run: Launcher, scene: _Scene) -> None:
        self._run, self._weighted = run, scene.window is not None
        whole, matrices = np.array(scene.shape[::-1]), scene.matrices.copy()
        # Counting voxels from the middle keeps the numbers small, for FP32.
        middle = np.append((whole - 1) // 2, 1)
        matrices[:, :, 3] = matrices @ middle
        drifts = np.abs(matrices[:, 0, :3]) + np.abs(matrices[:, 2, :3]) * max(scene.image_shape)
        drifts /= np.maximum(np.abs(matrices[:, 2, 3:]), 1e-30)
        long_enough = [axis for axis in range(3) if whole[axis] >= min(_SHORTEST_LINE, whole.max())]
        along = min(long_enough, key=lambda axis: drifts[:, axis].mean())
        order = [along, *(axis for axis in range(3) if axis != along)]
        self._upright = bool(drifts[:, along].max() * whole[along] < _UPRIGHT_DRIFT)
        sizes, starts = np.array([(part.stop - part.start, part.start) for part in scene.box[::-1]]).T
        self._lines = sizes[order], np.cumprod([1, *sizes[:2]])[order], (starts - middle[:3])[order]
        field = np.zeros((2, 4)) if scene.field is None else scene.field
        # A line is left out only if it is outside by more than it drifts.
        drift = np.linalg.norm(field[:, along]) * whole[along] / 2
        self._field = np.column_stack([field[:, order[1:]], field @ middle]) / (1.001 + drift)
        self._layout = layout = self._lay_out(range(scene.image_shape[0]), scene.rows)
        self._matrices = upload(run, matrices[:, :, [*order, 3]], wp.vec4)
        self._bounds = upload(run, scene.window.bounds, wp.vec4) if scene.window else None
        if window := scene.window:
            layout.frame = np.column_stack([window.frame[:, order], window.frame @ middle])
            layout.ramp, layout.gain, layout.nodes = window.ramp, window.gain, window.bounds.shape[1]
            layout.nodes_per_column = (layout.nodes - 1) / (layout.columns - 1)
        self._prepare(scene)

    def _lay_out(self, columns: range, rows: range) -> Any:
        layout = kernels.Layout()
        layout.field = self._field
        layout.first_column, layout.columns = columns.start, len(columns)
        layout.first_row, layout.rows = rows.start, len(rows)
        layout.sizes, layout.strides, layout.first_voxel = (wp.vec3i(*part.tolist()) for part in self._lines)
        return layout

    def _prepare(self, scene: _Scene) -> None:
        if self._run.load(kernels.backprojection_kernel(self._weighted)) not in (1, kernels.BLOCK_THREADS):
            raise AssertionError("the back projector's shared memory is sized for another block")
        if scene.with_transpose:
            self._run.load(kernels.splat_kernel(self._weighted))

    def _describe(self, views: range) -> tuple[object, ...]:
        """Return the kernels' arguments between the two arrays."""
        bounds = self._bounds and self._bounds[views.start * self._layout.nodes :]
        return bounds, self._matrices[3 * views.start :], len(views), self._layout

    def run(self, given: wp.array, views: range, out: wp.array, transposed: bool) -> None:
        (length, wide, deep), block = self._layout.sizes, kernels.BLOCK_THREADS
        arguments = given, *self._describe(views), out
        if transposed:
            # One thread on the CPU, where Warp's atomics are plain adds.
            self._run.each(kernels.splat_kernel(self._weighted), given.size, *arguments, serial=True)
            return
        threads = block * ceil_div(length * ceil_div(wide, kernels.THREAD_RUN) * deep, block)
        self._run.each(kernels.backprojection_kernel(self._weighted), threads, *arguments, grain=256)


class _SimdEngine(_ThreadEngine):
    def _prepare(self, scene: _Scene) -> None:
        # The lines of a thin grid run along the detector's rows, so they are given transposed images.
        matrices, self._swapped = self._matrices.numpy().reshape(-1, 3, 4), None
        moves = np.abs(matrices[:, :2, 0] * matrices[:, 2:, 3] - matrices[:, :2, 3] * matrices[:, 2:, 0])
        if np.subtract(*moves.mean(axis=0)) > 0 and not (self._upright or self._weighted):
            swapped = upload(self._run, matrices[:, [1, 0, 2]], wp.vec4)
            self._swapped = swapped, self._lay_out(scene.rows, range(scene.image_shape[0]))

    def run(self, given: wp.array, views: range, out: wp.array, transposed: bool) -> None:
        kernel = kernels.simd_backprojection_kernel(transposed, self._upright, self._weighted)
        voxels = given.size if transposed else out.size
        jobs = len(views) if transposed else ceil_div(voxels, 2048)
        launch = partial(self._run.workers, kernel, jobs, lengthy=len(views) * voxels > _LENGTHY_UPDATES)
        if transposed or not self._swapped:
            launch(given, *self._describe(views), out)
            return
        matrices, layout = self._swapped
        images = given.numpy().reshape(len(views), self._layout.columns, -1)
        step = max(_TRANSPOSED_PIXELS // images[0].size, 1)
        for start in range(0, len(views), step):
            some = images[start : start + step].mT
            launch(
                to_device(some, self._run.device), None, matrices[3 * views[start] :], len(some), layout, out
            )


_ENGINES: dict[Backend, type[_ReferenceEngine | _ThreadEngine]] = by_backend(
    _ReferenceEngine, _ThreadEngine, _SimdEngine
)


def choose_backend(
    planes: PlaneGeometry, device: wp.Device, forced: Backend | str | None, *, has_window: bool
) -> Choice:
    def limits(backend: Backend) -> str | None:
        if backend is not Backend.FOURIER:
            return None
        if planes.obstacle or has_window:
            return planes.obstacle or "each voxel weights its rays"
        return None if forced or planes.is_faster else "the direct method is as fast at this size"

    formulas = [Formula.FDK_BACKPROJECTION, Formula.FDK_BACKPROJECTION_VJP]
    if planes.is_parallel:
        formulas = [Formula.PARALLEL_BACKPROJECTION, Formula.PARALLEL_BACKPROJECTION_VJP]
    return choose(
        formulas, Precision.FLOAT32, on_cuda=device.is_cuda, numerics="fast", forced=forced, limits=limits
    )


class Backprojector(Workspace):
    """Adds batches of images into a volume, as `dpt._reference.backprojection` specifies.

    Args:
        shape: The volume's (nz, ny, nx).
        matrices: (V, 3, 4), from (ix, iy, iz, 1) to (column * depth, row * depth, depth).
        image_shape: (columns, rows), at least two of each. With a `window`, and for a parallel beam,
            whose depth is 1, the outermost pixels of the images must be zero.
        box: The part of the volume that is held; by default all of it.
        rows: The rows of the images that are passed; by default all. They must cover the box's shadow.
        window: The weights of each voxel, as a helix needs.
        field: (2, 4). The voxels that it takes from (ix, iy, iz, 1) to outside the unit circle are not
            wanted, and `add` may leave them out.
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
        window: Window | None = None,
        field: Floats | None = None,
        with_transpose: bool = False,
        device: DeviceLike = None,
        stream: wp.Stream | None = None,
        backend: Backend | str | None = None,
    ) -> None:
        resolved = resolve_device(device, stream, backend)
        columns, all_rows = (whole_number("a side of image_shape", n, least=2) for n in image_shape)
        self._matrices = finite_array("matrices", matrices, (len(matrices), 3, 4))
        planes = PlaneGeometry(shape, self._matrices, columns)
        super().__init__(resolved, stream, choose_backend(planes, resolved, backend, has_window=bool(window)))
        box, rows = box or whole_box(shape), rows or range(all_rows)
        self._voxels = whole_number("the number of voxels", math.prod(shape_of(box)))
        self._pixels = columns * len(rows)
        scene = _Scene(shape, self._matrices, image_shape, box, rows, window, field, with_transpose)
        self._engine = (
            FourierEngine(self._run, planes, box, columns, rows)
            if self.backend is Backend.FOURIER
            else _ENGINES[self.backend](self._run, scene)
        )

    def add(self, images: wp.array, first: int, count: int, *, out_volume: wp.array) -> None:
        """Add views `first` to `first + count`, whose images are flat (count, columns, rows)."""
        views = self._choose_views(first, count)
        given = Buffer("images", images, wp.float32, [(count * self._pixels,)])
        self._check_call(None, [given], [Buffer("out_volume", out_volume, wp.float32, [(self._voxels,)])])
        self._engine.run(images, views, out_volume, False)

    def splat(self, volume: wp.array, first: int, count: int, *, out_images: wp.array) -> None:
        """Write the transpose of `add`. It needs `with_transpose`."""
        views = self._choose_views(first, count)
        out = Buffer("out_images", out_images, wp.float32, [(count * self._pixels,)])
        self._check_call(None, [Buffer("volume", volume, wp.float32, [(self._voxels,)])], [out])
        self._run.zero(out_images)
        self._engine.run(volume, views, out_images, True)

    def _choose_views(self, first: int, count: int) -> range:
        whole_number("first", first, least=0, most=len(self._matrices) - 1)
        return range(first, first + whole_number("count", count, most=len(self._matrices) - first))
