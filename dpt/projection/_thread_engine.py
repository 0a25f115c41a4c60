"""The projector with one thread per ray: the cuda and portable back ends."""

import warp as wp

from dpt._arguments import ceil_div
from dpt._limits import Limit
from dpt.kernels.lanes import WARP
from dpt.kernels.projection import threads
from dpt.kernels.projection.threads import DEPTH_TANGENTS, END_GRADIENTS, POSE_SENSITIVITIES
from dpt.kernels.reductions import GROUP, sum_groups
from dpt.projection._engines import Allocate, Call, KernelEngine, LabelImages, RayDerivatives, by_precision
from dpt.projection._spec import RULES

# Rays in the smallest share that is worth a thread.
_GRAIN = 256


class ThreadEngine(KernelEngine):
    # These kernels place every sample from the chord's end, so FP32 reaches less far.
    _FP32_REACH = dict.fromkeys(RULES, 1024)

    def _prepare(self, allocate: Allocate) -> None:
        lanes = WARP if self._run.device.is_cuda else 1
        self._threads = len(self._views) * ceil_div(self._views[0].pixels, lanes) * lanes
        Limit.RAYS.check(
            self._threads, "a call, with each view rounded up to whole warps,", "split its views"
        )
        super()._prepare(allocate)
        if self._run.device.is_cuda:
            self._load_kernels()

    def _load_kernels(self) -> None:
        """A module cannot be loaded while a CUDA graph is being captured."""
        spec, load = self._spec, self._run.load
        load(threads.depth_kernel(*self._variant))
        if spec.active_volume:
            load(threads.volume_kernel(*self._scatter_variant))
        if self._fp64_sums is not None:
            load(threads.add_rounded)
        if spec.active_views or (spec.active_pose and not self._explicit):
            load(threads.ray_derivative_kernel(*self._variant))
        if not self._explicit and (spec.active_pose or spec.active_views):
            load(threads.partials_kernel(*self._variant), GROUP)
            load(sum_groups, GROUP)
            load(threads.finish_sums)

    def _leaves_per_view(self) -> int:
        return ceil_div(self._views[0].pixels, GROUP)

    def _over_rays(self, kernel: wp.Kernel, *arguments: object, serial: bool = False) -> None:
        self._run.each(kernel, self._threads, self._scene, *arguments, grain=_GRAIN, serial=serial)

    def project(self, call: Call, out_depths: wp.array, images: LabelImages | None = None) -> None:
        inputs, outputs = (call.pose, call.mu), (*by_precision(out_depths), call.status)
        if images is None:
            self._over_rays(threads.depth_kernel(*self._variant), *inputs, *outputs)
        else:
            self._run.zero(images.out_lengths)
            count = images.out_lengths.size // self._rays
            self._over_rays(threads.label_kernel(*self._variant), *inputs, *images, count, *outputs)

    def _fill_leaves(self, call: Call, seeds: wp.array) -> None:
        kernel, blocks = threads.partials_kernel(*self._variant), len(self._views) * self._leaves_per_view()
        arrays = call.pose, call.mu, *by_precision(seeds), self._tree.leaves, self._view_tree.leaves
        self._run.blocks(kernel, blocks, GROUP, self._scene, *arrays)

    def _scatter(self, call: Call, seeds: wp.array, out_sums: wp.array) -> None:
        kernel = threads.volume_kernel(*self._scatter_variant)
        # One thread on the CPU, where Warp's atomics are plain adds.
        self._over_rays(kernel, call.pose, *by_precision(seeds), out_sums, call.status, serial=True)

    def differentiate(self, call: Call, arrays: RayDerivatives) -> None:
        six = END_GRADIENTS if self._explicit else POSE_SENSITIVITIES
        inputs = call.pose, call.mu, *by_precision(arrays.seeds), arrays.d_pose, arrays.d_views
        outputs = *by_precision(arrays.out_values), arrays.out_six, call.status
        kernel = threads.ray_derivative_kernel(*self._variant)
        self._over_rays(kernel, DEPTH_TANGENTS if arrays.seeds is None else six, *inputs, *outputs)
