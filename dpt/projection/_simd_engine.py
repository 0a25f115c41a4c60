"""The projector on the simd back end."""

from typing import cast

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
        height, width = simd.choose_tile_shape(rows, columns, self._explicit)
        self._tiling = simd.Tiling()
        self._tiling.rows, self._tiling.columns = height, width
        if self._explicit:
            self._tiling.order = cast("wp.array[wp.uint64]", allocate((2 * columns,), wp.uint64))
        self._tiles_per_view = ceil_div(rows, height) * ceil_div(columns, width)
        super()._prepare(allocate)
        self._lengthy = self._rays * self._samples_per_ray > _LENGTHY_SAMPLES
        self._fp64_sums = allocate((self._grid.voxels,), wp.float64) if self._needs_fp64_sums else None

    def _leaves_per_view(self) -> int:
        return self._tiles_per_view

    def _sort_rays(self, pose: wp.array) -> None:
        """Every call sorts explicit rays anew, since the caller may have changed them."""
        if self._explicit:
            blocks = ceil_div(self._rays, simd.SORTED_RAYS)
            self._run.workers(simd.simd_sort_rays, blocks, self._scene, pose, self._tiling.order)

    def _over_tiles(self, kernel: wp.Kernel, pose: wp.array, *arguments: object) -> None:
        self._sort_rays(pose)
        tiles = len(self._views) * self._tiles_per_view
        self._run.workers(kernel, tiles, self._scene, self._tiling, pose, *arguments, lengthy=self._lengthy)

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
        by_pose, by_view = (
            tree.leaves if tree.leaves.size else None for tree in (self._tree, self._view_tree)
        )
        self._differentiate(mu, pose, status, seeds=seeds, out_sums=(by_pose, by_view))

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
        self._sort_rays(pose)
        jobs, arguments = get_num_threads(), (self._scene, self._tiling, pose, *by_precision(seeds))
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
        self._differentiate(mu, pose, status, seeds=seeds, out_values=out_depths, out_six=out_jacobian)

    def add_ends_vjp(
        self, mu: wp.array, pose: wp.array, seeds: wp.array, out_rays: wp.array, status: wp.array
    ) -> None:
        self._differentiate(mu, pose, status, seeds=seeds, out_six=out_rays)

    def jvp(
        self,
        mu: wp.array,
        pose: wp.array,
        d_pose: wp.array | None,
        d_views: wp.array | None,
        out_tangents: wp.array,
        status: wp.array,
    ) -> None:
        self._differentiate(mu, pose, status, tangents=(d_pose, d_views), out_values=out_tangents)

    def _differentiate(
        self,
        mu: wp.array,
        pose: wp.array,
        status: wp.array,
        *,
        seeds: wp.array | None = None,
        tangents: tuple[wp.array | None, wp.array | None] = (None, None),
        out_values: wp.array | None = None,
        out_six: wp.array | None = None,
        out_sums: tuple[wp.array | None, wp.array | None] = (None, None),
    ) -> None:
        inputs, outputs = (*by_precision(seeds), *tangents), (*by_precision(out_values), out_six, *out_sums)
        self._over_tiles(simd.derivative_kernel(*self._variant), pose, mu, *inputs, *outputs, status)
