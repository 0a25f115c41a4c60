"""The projector on the simd back end."""

import numpy as np
import warp as wp

from dpt._arguments import ceil_div
from dpt._runtime.threads import get_num_threads
from dpt._runtime.voxels import make_voxel_map
from dpt.kernels.densities import VoxelMap
from dpt.kernels.projection import simd
from dpt.projection._engines import Allocate, KernelEngine, by_precision

# A call with more samples may take long enough for Ctrl-C to matter.
_LENGTHY_SAMPLES = 2**25


class SimdEngine(KernelEngine):
    """Tiles of ray packets on all cores. Each kernel is compiled when it is first called."""

    def _prepare(self, allocate: Allocate) -> None:
        rows, columns = self._views[0].shape
        height, width = simd.tile_shape(rows, columns)
        self._tile = wp.vec2i(height, width)
        self._tiles_per_view = ceil_div(rows, height) * ceil_div(columns, width)
        super()._prepare(allocate)
        self._lengthy = self._rays * self._samples_per_ray > _LENGTHY_SAMPLES
        self._fp64_sums = allocate((self._grid.voxels,), wp.float64) if self._needs_fp64_sums else None

    def _leaves_per_view(self) -> int:
        return self._tiles_per_view

    def _over_tiles(self, kernel: wp.Kernel, *arguments: object) -> None:
        tiles = len(self._views) * self._tiles_per_view
        self._run.workers(kernel, tiles, self._scene, self._tile, *arguments, lengthy=self._lengthy)

    def project(self, mu: wp.array, pose: wp.array, out_depths: wp.array, status: wp.array) -> None:
        self.project_stored(mu, make_voxel_map(), pose, out_depths, status)

    def project_stored(
        self, stored: wp.array, mapping: VoxelMap, pose: wp.array, out_depths: wp.array, status: wp.array
    ) -> None:
        """Project a function of FP32 or int16 voxels, which is applied as they are copied into bricks."""
        voxels = (None, stored) if stored.dtype is wp.int16 else (stored, None)
        kernel = simd.depth_kernel(*self._variant)
        self._over_tiles(kernel, pose, *voxels, mapping, *by_precision(out_depths), status)

    def _fill_leaves(self, mu: wp.array, pose: wp.array, seeds: wp.array, status: wp.array) -> None:
        kernel = simd.pose_kernel(*self._variant)
        self._over_tiles(kernel, pose, mu, *by_precision(seeds), None, None, None, self._tree.leaves, status)

    def add_volume_vjp(self, pose: wp.array, seeds: wp.array, out_mu: wp.array, status: wp.array) -> None:
        if self._fp64_sums is None:
            self._scatter(simd.volume_kernel(*self._variant, wp.float32), pose, seeds, out_mu, status)
            return
        kernel = simd.volume_kernel(self._spec.integration, wp.float64, wp.float64)
        # Nothing here waits or allocates, as both arrays are on the CPU.
        sums, mu = np.asarray(self._fp64_sums), np.asarray(out_mu)
        sums[:] = mu
        self._scatter(kernel, pose, seeds, self._fp64_sums, status)
        with np.errstate(over="ignore"):
            mu[:] = sums

    def _scatter(
        self, kernel: wp.Kernel, pose: wp.array, seeds: wp.array, out: wp.array, status: wp.array
    ) -> None:
        jobs, arguments = get_num_threads(), (self._scene, self._tile, pose, *by_precision(seeds))
        for major in range(3):
            self._run.workers(kernel, jobs, *arguments, major, jobs, out, status, lengthy=self._lengthy)

    def sensitivities(
        self,
        mu: wp.array,
        pose: wp.array,
        seeds: wp.array,
        out_jacobian: wp.array,
        out_depths: wp.array | None,
        status: wp.array,
    ) -> None:
        kernel = simd.pose_kernel(*self._variant)
        self._over_tiles(
            kernel, pose, mu, *by_precision(seeds), *by_precision(out_depths), out_jacobian, None, status
        )
