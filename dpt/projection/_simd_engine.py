"""The projector on the simd back end."""

from __future__ import annotations

from typing import Any, ClassVar, cast

import warp as wp

from dpt._arguments import ceil_div
from dpt._runtime.threads import get_num_threads
from dpt._runtime.voxels import make_voxel_map
from dpt.kernels.densities import VoxelMap
from dpt.kernels.projection import simd
from dpt.kernels.projection.rays import DEPTH_FAULT, POSE_FAULT, VOLUME_FAULT
from dpt.projection._engines import Allocate, Call, KernelEngine, LabelImages, RayDerivatives

# A call with more samples may take long enough for Ctrl-C to matter.
_LENGTHY_SAMPLES = 2**25


def _make_task(call: Call, **arrays: Any) -> Any:
    """Each array goes to the field of its name, or to the one of the two that has its precision."""
    task = simd.Task()
    task.pose = call.pose
    if call.mu is not None:
        setattr(task, "int16" if call.mu.dtype is wp.int16 else "fp32", call.mu)
    for name, array in arrays.items():
        if array is not None and array.size:
            bits = ("32" if array.dtype is wp.float32 else "64") if name in ("seeds", "out_values") else ""
            setattr(task, name + bits, array)
    return task


class SimdEngine(KernelEngine):
    """Tiles of ray packets on all cores. Each kernel is compiled when it is first called."""

    # Joseph's samples lie on whole planes, so no FP32 distance decides which slab has one.
    _FP32_REACH: ClassVar = {"midpoint": 2048, "cell_gauss": 2048, "joseph": 8192}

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

    def _leaves_per_view(self) -> int:
        return self._tiles_per_view

    def _sort_rays(self, pose: wp.array) -> None:
        """Every call sorts explicit rays anew, since the caller may have changed them."""
        if self._explicit:
            blocks = ceil_div(self._rays, simd.SORTED_RAYS)
            self._run.workers(simd.simd_sort_rays, blocks, self._scene, pose, self._tiling.order)

    def _launch(self, kernel: wp.Kernel, jobs: int, call: Call, task: Any, slot: int) -> None:
        arguments = self._scene, self._tiling, task, slot, call.status
        self._run.workers(kernel, jobs, *arguments, lengthy=self._lengthy, scratch_bytes=simd.SCRATCH_BYTES)

    def _over_tiles(self, function: str, call: Call, task: Any, slot: int) -> None:
        self._sort_rays(call.pose)
        tiles = len(self._views) * self._tiles_per_view
        self._launch(simd.tile_kernel(function, *self._variant), tiles, call, task, slot)

    def project(
        self,
        call: Call,
        out_depths: wp.array,
        images: LabelImages | None = None,
        mapping: VoxelMap | None = None,
    ) -> None:
        """The voxels may also be int16. `mapping` is applied as they are copied into bricks."""
        task = _make_task(call, out_values=out_depths, **(images._asdict() if images else {}))
        task.mapping = make_voxel_map() if mapping is None else mapping
        self._over_tiles("project_labelled_tiles" if images else "project_tiles", call, task, DEPTH_FAULT)

    def _fill_leaves(self, call: Call, seeds: wp.array) -> None:
        task = _make_task(
            call, seeds=seeds, out_pose_sums=self._tree.leaves, out_view_sums=self._view_tree.leaves
        )
        self._over_tiles("differentiate_tiles", call, task, POSE_FAULT)

    def differentiate(self, call: Call, arrays: RayDerivatives) -> None:
        self._over_tiles("differentiate_tiles", call, _make_task(call, **arrays._asdict()), POSE_FAULT)

    def _scatter(self, call: Call, seeds: wp.array, out_sums: wp.array) -> None:
        self._sort_rays(call.pose)
        kernel = simd.tile_kernel("scatter_tiles", *self._scatter_variant)
        for major in range(3):
            task = _make_task(call, seeds=seeds, out_values=out_sums)
            task.major = major
            self._launch(kernel, get_num_threads(), call, task, VOLUME_FAULT)
