"""The projector on the simd back end."""

import warp as wp

from dpt._runtime.threads import get_num_threads
from dpt.kernels.projection import simd
from dpt.projection._engines import KernelEngine, by_precision


class SimdEngine(KernelEngine):
    """Tiles of ray packets on all cores. Each kernel is compiled when it is first called."""

    def _leaves_per_view(self) -> int:
        return simd.tiles_per_view(*self._views[0].shape)

    def _over_tiles(self, kernel: wp.Kernel, *arguments: object) -> None:
        self._run.workers(kernel, len(self._views) * self._leaves_per_view(), self._scene, *arguments)

    def project(self, mu: wp.array, pose: wp.array, out_depths: wp.array, status: wp.array) -> None:
        self._over_tiles(simd.depth_kernel(*self._variant), pose, mu, *by_precision(out_depths), status)

    def _fill_leaves(self, mu: wp.array, pose: wp.array, seeds: wp.array, status: wp.array) -> None:
        kernel = simd.pose_kernel(*self._variant)
        self._over_tiles(kernel, pose, mu, *by_precision(seeds), None, None, None, self._tree.leaves, status)

    def add_volume_vjp(self, pose: wp.array, seeds: wp.array, out_mu: wp.array, status: wp.array) -> None:
        kernel, jobs = simd.volume_kernel(*self._variant), get_num_threads()
        for major in range(3):
            self._run.workers(
                kernel, jobs, self._scene, pose, *by_precision(seeds), major, jobs, out_mu, status
            )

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
