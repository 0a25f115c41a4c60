"""The voxel-driven back projection operator of FDK."""

import math

import numpy as np
import warp as wp

from dpt._arguments import Floats, ceil_div, checked_shape, finite_array, whole_number
from dpt._reference import backprojection as reference
from dpt._runtime.buffers import Buffer
from dpt._runtime.devices import DeviceLike, resolve_device
from dpt._runtime.workspace import Workspace
from dpt.backends import Backend, Formula, Precision
from dpt.backends._table import choose
from dpt.kernels.backprojection import THREAD_RUN, backprojection_kernel, simd_backprojection_kernel

# A line shorter than this would leave most of a vector, or of a warp, idle.
_SHORTEST_LINE = 8
# How far, in pixels, a line may stray from one column and still count as upright.
_UPRIGHT_DRIFT = 1e-5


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

        sizes = np.array(self._shape[::-1])
        along = self._line_axis(sizes)
        order = [along, *(axis for axis in range(3) if axis != along)]
        self._sizes = wp.vec3i(*sizes[order].tolist())
        self._strides = wp.vec3i(*np.cumprod([1, *sizes[:2]])[order].tolist())
        length, wide, deep = sizes[order].tolist()
        self._threads = length * ceil_div(wide, THREAD_RUN) * deep
        ordered = np.ascontiguousarray(self._matrices[:, :, [*order, 3]])
        if self.backend is Backend.SIMD:
            upright = self._drift(along, sizes) < _UPRIGHT_DRIFT
            self._upright = wp.array(upright.astype(np.int32), dtype=wp.int32, device=self.device)
            self._ordered = wp.array(ordered.ravel(), dtype=wp.float64, device=self.device)
            self._run.load(simd_backprojection_kernel())
        elif self.backend is not Backend.REFERENCE:
            self._ordered = wp.array(ordered.reshape(-1, 4), dtype=wp.vec4, device=self.device)
            self._run.load(backprojection_kernel())

    def _drift(self, axis: int, sizes: Floats) -> Floats:
        """Bound, for each view, how many columns a line of voxels along `axis` crosses."""
        depth = np.abs(self._matrices[:, 2] @ [*(sizes - 1) / 2, 1])
        column_step, _, depth_step = np.abs(self._matrices[:, :, axis]).T
        reach = max(self._columns, self._rows)
        return (column_step + depth_step * reach) * sizes[axis] / np.maximum(depth, 1e-30)

    def _line_axis(self, sizes: Floats) -> int:
        """Return the grid axis that lies best along the images' columns."""
        long_enough = [axis for axis in range(3) if sizes[axis] >= min(_SHORTEST_LINE, sizes.max())]
        return min(long_enough, key=lambda axis: self._drift(axis, sizes).mean() / sizes[axis])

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
        layout = (count, self._columns, self._rows, self._sizes, self._strides, out_volume)
        if self.backend is Backend.REFERENCE:
            stack = images.numpy().reshape(count, self._columns, self._rows)
            added = reference.backproject(stack, self._matrices[first : first + count], self._shape)
            out_volume.numpy()[:] += added.ravel()
        elif self.backend is Backend.SIMD:
            views = (self._ordered[12 * first :], self._upright[first:])
            self._run.workers(simd_backprojection_kernel(), ceil_div(voxels, 4096), images, *views, *layout)
        else:
            matrices = self._ordered[3 * first :]
            self._run.each(backprojection_kernel(), self._threads, images, matrices, *layout, grain=256)
