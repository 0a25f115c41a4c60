"""The transpose of FDK's back projection operator."""

import math

import warp as wp

from dpt._arguments import Floats, ceil_div, finite_array, whole_number
from dpt._reconstruction.boxes import whole_box
from dpt._reconstruction.fbp.backprojector import _LENGTHY_UPDATES, _UPRIGHT_DRIFT, _lay_out_lines, _Scene
from dpt._reference import splatting as reference
from dpt._runtime.buffers import Buffer
from dpt._runtime.devices import DeviceLike, resolve_device
from dpt._runtime.launcher import Launcher
from dpt._runtime.threads import get_num_threads
from dpt._runtime.workspace import Workspace
from dpt.backends import Backend, Formula, Precision
from dpt.backends._names import by_backend
from dpt.backends._table import choose
from dpt.kernels.splatting import simd_splat_kernel, splat_kernel

# Each group of views passes once over the volume. Larger groups would leave threads idle at the end.
_MOST_IN_GROUP = 32


class _ReferenceEngine:
    def __init__(self, run: Launcher, scene: _Scene) -> None:
        self._scene = scene

    def add(self, volume: wp.array, first: int, count: int, images: wp.array) -> None:
        values, matrices = volume.numpy().reshape(self._scene.shape), self._scene.matrices[first:][:count]
        images.numpy()[:] += reference.splat(values, matrices, self._scene.image_shape).ravel()


class _ThreadEngine:
    def __init__(self, run: Launcher, scene: _Scene) -> None:
        self._run, (self._layout, matrices, _) = run, _lay_out_lines(scene)
        self._matrices = run.zeros(3 * len(matrices), wp.vec4)
        run.upload(self._matrices, matrices.reshape(-1, 4))
        run.load(splat_kernel())

    def add(self, volume: wp.array, first: int, count: int, images: wp.array) -> None:
        arguments = (volume, self._matrices, first, count, self._layout, images)
        # One thread on the CPU, where Warp's atomics are plain adds.
        self._run.each(splat_kernel(), volume.size, *arguments, serial=True)


class _SimdEngine:
    def __init__(self, run: Launcher, scene: _Scene) -> None:
        self._run, (self._layout, matrices, drifts) = run, _lay_out_lines(scene)
        self._upright = wp.array(drifts < _UPRIGHT_DRIFT, dtype=wp.int32, device=run.device)
        self._matrices = wp.array(matrices.ravel(), dtype=wp.float64, device=run.device)

    def add(self, volume: wp.array, first: int, count: int, images: wp.array) -> None:
        threads = get_num_threads()
        group = ceil_div(count, threads * ceil_div(count, threads * _MOST_IN_GROUP))
        arguments = (volume, self._matrices, self._upright, first, count, group, self._layout, images)
        lengthy = count * volume.size > _LENGTHY_UPDATES
        self._run.workers(simd_splat_kernel(), ceil_div(count, group), *arguments, lengthy=lengthy)


_ENGINES: dict[Backend, type[_ReferenceEngine | _ThreadEngine | _SimdEngine]] = by_backend(
    _ReferenceEngine, _ThreadEngine, _SimdEngine
)


class Splatter(Workspace):
    """Turns a volume into images, as `dpt._reference.splatting` specifies.

    The arguments are those of the `Backprojector` whose transpose it is.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        matrices: Floats,
        image_shape: tuple[int, int],
        *,
        device: DeviceLike = None,
        stream: wp.Stream | None = None,
        backend: Backend | str | None = None,
    ) -> None:
        resolved = resolve_device(device, stream, backend)
        choice = choose(
            [Formula.FDK_BACKPROJECTION_VJP],
            Precision.FLOAT32,
            on_cuda=resolved.is_cuda,
            numerics="fast",
            forced=backend,
        )
        super().__init__(resolved, stream, choice)
        columns, rows = (whole_number("a side of image_shape", side, least=2) for side in image_shape)
        self._views, self._pixels = len(matrices), columns * rows
        self._voxels = whole_number("the number of voxels", math.prod(shape))
        checked = finite_array("matrices", matrices, (self._views, 3, 4))
        scene = _Scene(shape, checked, image_shape, whole_box(shape), range(rows))
        self._engine = _ENGINES[self.backend](self._run, scene)

    def splat(self, volume: wp.array, first: int, count: int, *, out_images: wp.array) -> None:
        """Write views `first` to `first + count`, flat (count, columns, rows)."""
        whole_number("first", first, least=0, most=self._views - 1)
        whole_number("count", count, most=self._views - first)
        self._check_call(
            None,
            [Buffer("volume", volume, wp.float32, [(self._voxels,)])],
            [Buffer("out_images", out_images, wp.float32, [(count * self._pixels,)])],
        )
        self._run.zero(out_images)
        self._engine.add(volume, first, count, out_images)
