"""The voxel-driven back projection operator of FDK, and its transpose."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import warp as wp
from numpy.typing import NDArray

from dpt._arguments import Floats, ceil_div, finite_array, instance_of, whole_number
from dpt._reconstruction.boxes import Box, shape_of, whole_box
from dpt._reconstruction.fbp.fourier import FourierEngine, PlaneGeometry
from dpt._reference import backprojection as reference
from dpt._reference.backprojection import TableLayout as TableLayout
from dpt._runtime.buffers import Buffer, to_device
from dpt._runtime.devices import DeviceLike, resolve_device
from dpt._runtime.launcher import Launcher
from dpt._runtime.workspace import Workspace
from dpt.backends import Backend, Choice, Formula, Precision
from dpt.backends._names import by_backend
from dpt.backends._table import choose
from dpt.contracts import ContractError
from dpt.kernels import backprojection as kernels

Shape = tuple[int, ...]

# A line shorter than this would leave most of a vector, or of a warp, idle.
_SHORTEST_LINE = 8
# How far, in pixels, a line may stray from one column and still count as upright.
_UPRIGHT_DRIFT = 1e-5
# A call with more voxel updates takes long enough for Ctrl-C to matter.
_LENGTHY_UPDATES = 1 << 28
_TRANSPOSED_PIXELS = 1 << 21


class _Scene(NamedTuple):
    """The arguments of `Backprojector`."""

    shape: Shape
    matrices: Floats
    image_shape: Shape
    box: Box
    rows: range
    table: TableLayout | None
    field: Floats | None
    with_transpose: bool


class _ReferenceEngine:
    def __init__(self, run: Launcher, scene: _Scene) -> None:
        from_box, to_rows = np.eye(4), np.eye(3)
        from_box[:3, 3], to_rows[1, 2] = [part.start for part in scene.box[::-1]], -scene.rows.start
        self._scene, self._matrices = scene, to_rows @ scene.matrices @ from_box

    def _pair(self, weights: wp.array | None, count: int) -> reference.Weights | None:
        table = self._scene.table
        return (table, weights.numpy().reshape(count, *table[:2], -1)) if table and weights else None

    def add(
        self, images: wp.array, weights: wp.array | None, first: int, count: int, volume: wp.array
    ) -> None:
        stack = images.numpy().reshape(count, -1, len(self._scene.rows))
        shape, tables = shape_of(self._scene.box), self._pair(weights, count)
        volume.numpy()[:] += reference.backproject(
            stack, self._matrices[first:][:count], shape, tables
        ).ravel()

    def splat(
        self, volume: wp.array, weights: wp.array | None, first: int, count: int, images: wp.array
    ) -> None:
        values, matrices = volume.numpy().reshape(self._scene.shape), self._matrices[first:][:count]
        images.numpy()[:] += reference.splat(
            values, matrices, self._scene.image_shape, self._pair(weights, count)
        ).ravel()


class _ThreadEngine:
    """Orders the grid's axes so that lines of voxels lie along the images' columns as well as they can.

    The choices follow the whole grid and the whole images, so every slab gets the same.
    """

    def __init__(self, run: Launcher, scene: _Scene) -> None:
        self._run, self._weighted = run, scene.table is not None
        whole, matrices = np.array(scene.shape[::-1]), scene.matrices.copy()
        # Counting voxels from the middle keeps the numbers small, for FP32.
        matrices[:, :, 3] = matrices @ [*((whole - 1) // 2), 1]
        drifts = np.abs(matrices[:, 0, :3]) + np.abs(matrices[:, 2, :3]) * max(scene.image_shape)
        drifts /= np.maximum(np.abs(matrices[:, 2, 3:]), 1e-30)
        long_enough = [axis for axis in range(3) if whole[axis] >= min(_SHORTEST_LINE, whole.max())]
        along = min(long_enough, key=lambda axis: drifts[:, axis].mean())
        order = [along, *(axis for axis in range(3) if axis != along)]
        self._upright = bool(drifts[:, along].max() * whole[along] < _UPRIGHT_DRIFT)
        sizes, starts = np.array([(part.stop - part.start, part.start) for part in scene.box[::-1]]).T
        self._lines = sizes[order], np.cumprod([1, *sizes[:2]])[order], (starts - (whole - 1) // 2)[order]
        field = np.zeros((2, 4)) if scene.field is None else scene.field
        # A line is left out only if it is outside by more than it drifts.
        drift, middle = np.linalg.norm(field[:, along]) * whole[along] / 2, field @ [*((whole - 1) // 2), 1]
        self._field = np.column_stack([field[:, order[1:]], middle]) / (1.001 + drift)
        self._layout = self._lay_out(range(scene.image_shape[0]), scene.rows)
        if scene.table:
            self._layout.nodes, self._layout.nearest = wp.vec2i(*scene.table[:2]), scene.table.nearest
            self._layout.node_scales = wp.vec2(*scene.table.count_per_unit(scene.image_shape[0]))
        self._matrices = self._upload(matrices[:, :, [*order, 3]].reshape(-1, 4), wp.vec4)
        self._prepare(scene)

    def _upload(self, values: NDArray, dtype: type) -> wp.array:
        array = self._run.zeros(len(values), dtype)
        self._run.upload(array, np.ascontiguousarray(values))
        return array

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

    def add(
        self, images: wp.array, weights: wp.array | None, first: int, count: int, volume: wp.array
    ) -> None:
        (length, wide, deep), block = self._layout.sizes, kernels.BLOCK_THREADS
        threads = block * ceil_div(length * ceil_div(wide, kernels.THREAD_RUN) * deep, block)
        arguments = (images, weights, self._matrices[3 * first :], count, self._layout, volume)
        self._run.each(kernels.backprojection_kernel(self._weighted), threads, *arguments, grain=256)

    def splat(
        self, volume: wp.array, weights: wp.array | None, first: int, count: int, images: wp.array
    ) -> None:
        arguments = (volume, weights, self._matrices[3 * first :], count, self._layout, images)
        # One thread on the CPU, where Warp's atomics are plain adds.
        self._run.each(kernels.splat_kernel(self._weighted), volume.size, *arguments, serial=True)


class _SimdEngine(_ThreadEngine):
    def _prepare(self, scene: _Scene) -> None:
        # The lines of a thin grid run along the detector's rows, so they are given transposed images.
        matrices, self._transposed = self._matrices.numpy().reshape(-1, 3, 4), None
        moves = np.abs(matrices[:, :2, 0] * matrices[:, 2:, 3] - matrices[:, :2, 3] * matrices[:, 2:, 0])
        if np.subtract(*moves.mean(axis=0)) > 0 and not (self._upright or self._weighted):
            swapped = self._upload(matrices[:, [1, 0, 2]].reshape(-1, 4), wp.vec4)
            self._transposed = swapped, self._lay_out(scene.rows, range(scene.image_shape[0]))

    def add(
        self, images: wp.array, weights: wp.array | None, first: int, count: int, volume: wp.array
    ) -> None:
        matrices, layout = self._transposed or (self._matrices, self._layout)
        kernel, jobs = (
            kernels.simd_backprojection_kernel(False, self._upright, self._weighted),
            ceil_div(volume.size, 2048),
        )
        stack = images.numpy().reshape(count, self._layout.columns, -1)
        step = max(_TRANSPOSED_PIXELS // stack[0].size, 1) if self._transposed else count
        for start in range(0, count, step):
            some = stack[start : start + step]
            given = to_device(some.mT if self._transposed else some, self._run.device)
            arguments = (given, weights, matrices[3 * (first + start) :], len(some), layout, volume)
            self._run.workers(kernel, jobs, *arguments, lengthy=len(some) * volume.size > _LENGTHY_UPDATES)

    def splat(
        self, volume: wp.array, weights: wp.array | None, first: int, count: int, images: wp.array
    ) -> None:
        kernel = kernels.simd_backprojection_kernel(True, self._upright, self._weighted)
        arguments = (volume, weights, self._matrices[3 * first :], count, self._layout, images)
        self._run.workers(kernel, count, *arguments, lengthy=count * volume.size > _LENGTHY_UPDATES)


_ENGINES: dict[Backend, type[_ReferenceEngine | _ThreadEngine]] = by_backend(
    _ReferenceEngine, _ThreadEngine, _SimdEngine
)


def _choose(
    planes: PlaneGeometry, device: wp.Device, forced: Backend | str | None, table: TableLayout | None
) -> Choice:
    def limits(backend: Backend) -> str | None:
        if backend is not Backend.FOURIER:
            return None
        if planes.obstacle or table:
            return planes.obstacle or "each voxel weights its rays"
        return None if forced or planes.is_faster else "the direct method is as fast at this size"

    formulas = [Formula.FDK_BACKPROJECTION, Formula.FDK_BACKPROJECTION_VJP]
    if planes.is_parallel:
        formulas = [Formula.PARALLEL_BACKPROJECTION, Formula.PARALLEL_BACKPROJECTION_VJP]
    return choose(
        formulas, Precision.FLOAT32, on_cuda=device.is_cuda, numerics="fast", forced=forced, limits=limits
    )


def whole_scan_bytes(
    shape: Shape,
    matrices: Floats,
    image_shape: Shape,
    *,
    table: TableLayout | None = None,
    device: wp.Device,
    backend: Backend | str | None,
) -> int:
    """Return the scratch of a `Backprojector` that should get all the views in one call, or else 0.

    The Fourier method transforms every plane of the box once for each call.
    """
    planes = PlaneGeometry(shape, matrices, image_shape[0])
    return planes.count_bytes() if _choose(planes, device, backend, table).backend is Backend.FOURIER else 0


class Backprojector(Workspace):
    """Adds batches of images into a volume, as `dpt._reference.backprojection` specifies.

    Args:
        shape: The volume's (nz, ny, nx).
        matrices: (V, 3, 4), from (ix, iy, iz, 1) to (column * depth, row * depth, depth).
        image_shape: (columns, rows), at least two of each. For a parallel beam, whose depth is 1, the
            outermost pixels of the images must be zero.
        box: The part of the volume that is held; by default all of it.
        rows: The rows of the images that are passed; by default all. They must cover the box's shadow.
        table: If each call brings `weights` for every voxel's rays, as a helix needs, where their nodes lie.
            They are flat (count, depths, columns, rows), for the rows that are passed.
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
        table: TableLayout | None = None,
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
        super().__init__(resolved, stream, _choose(planes, resolved, backend, table))
        box, rows = box or whole_box(shape), rows or range(all_rows)
        self._voxels = whole_number("the number of voxels", math.prod(shape_of(box)))
        self._pixels = columns * len(rows)
        self._nodes = table.depths * table.columns * len(rows) if table else 0
        if table and not (table.columns > 1 and (table.depths == 1 or table.nearest < table.farthest)):
            raise ContractError(f"table is {table}; two columns and rising depths are needed")
        scene = _Scene(shape, self._matrices, image_shape, box, rows, table, field, with_transpose)
        self._engine = (
            FourierEngine(self._run, planes, box, columns, rows)
            if self.backend is Backend.FOURIER
            else _ENGINES[self.backend](self._run, scene)
        )

    def _check(
        self, given: wp.array, weights: wp.array | None, first: int, count: int, out: wp.array, splats: bool
    ) -> None:
        whole_number("first", first, least=0, most=len(self._matrices) - 1)
        whole_number("count", count, most=len(self._matrices) - first)
        ends = [("images", count * self._pixels), ("volume", self._voxels)]
        (given_name, given_size), (out_name, out_size) = ends[::-1] if splats else ends
        inputs = [Buffer(given_name, given, wp.float32, [(given_size,)])]
        if self._nodes or weights is not None:
            inputs.append(
                Buffer(
                    "weights", instance_of("weights", weights, wp.array), wp.float32, [(count * self._nodes,)]
                )
            )
        self._check_call(None, inputs, [Buffer(f"out_{out_name}", out, wp.float32, [(out_size,)])])

    def add(
        self,
        images: wp.array,
        first: int,
        count: int,
        *,
        out_volume: wp.array,
        weights: wp.array | None = None,
    ) -> None:
        """Add views `first` to `first + count`, whose images are flat (count, columns, rows)."""
        self._check(images, weights, first, count, out_volume, splats=False)
        self._engine.add(images, weights, first, count, out_volume)

    def splat(
        self,
        volume: wp.array,
        first: int,
        count: int,
        *,
        out_images: wp.array,
        weights: wp.array | None = None,
    ) -> None:
        """Write the transpose of `add`. It needs `with_transpose`."""
        self._check(volume, weights, first, count, out_images, splats=True)
        self._run.zero(out_images)
        self._engine.splat(volume, weights, first, count, out_images)
