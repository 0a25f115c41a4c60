"""How the kernel back ends run the projector.

The inputs are mu, the beams and the pose. The beams say where the rays are: twelve numbers per view, None for
the prepared views, or six per explicit ray. Explicit rays have no pose, and the volume gradient needs no mu.
Further arrays are named as the fields of `Task`, without the size of their type.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np
import warp as wp

from dpt._arguments import ceil_div
from dpt._limits import Limit
from dpt._runtime.buffers import Output, flat
from dpt._runtime.reductions import ReductionTree
from dpt._runtime.threads import get_num_threads
from dpt._runtime.voxels import make_voxel_map
from dpt.kernels.lanes import WARP
from dpt.kernels.projection import simd, threads
from dpt.kernels.projection.rays import DEPTH_FAULT, POSE_FAULT, VOLUME_FAULT, Scene
from dpt.kernels.projection.task import Task
from dpt.kernels.reductions import GROUP, sum_groups
from dpt.kernels.values import scan_kernel
from dpt.projection._spec import RULES

# With more samples in a voxel, from one view or from all, an FP32 volume gradient may miss its tolerance.
_MOST_IN_VIEW, _MOST_IN_CALL = 256, 100_000
# A call with more samples may take long enough for Ctrl-C to matter.
_LENGTHY_SAMPLES = 2**25
# Rays in the smallest share that is worth a thread.
_GRAIN = 256
# The fields of a task for the partials of the views and of the pose.
_SUMS = ("out_view_sums", "out_pose_sums")
_BITS = {wp.int16: "16", wp.float32: "32", wp.float64: "64"}


class KernelEngine(ABC):
    """The scene on the device, and the sums that follow a traversal."""

    # With more voxels along an axis, or more samples, FP32 could miss the tolerance of fast numerics.
    _FP32_REACH: ClassVar[dict[str, int]]

    def __init__(self, workspace: Any, leaves_per_view: int) -> None:
        self._workspace, self._run = workspace, workspace._run
        grid, spec, views = workspace.grid, workspace.spec, workspace._views
        samples = spec.samples_per_ray if spec.integration == "midpoint" else 1
        self._samples_per_ray = max(samples, *grid.shape)
        single = spec.numerics == "fast" and self._samples_per_ray <= self._FP32_REACH[spec.integration]
        self._variant = spec.integration, wp.float32 if single else wp.float64
        scene: Any = Scene()
        self._scene = scene
        scene.to_index, scene.origin = np.linalg.inv(grid.affine[:3, :3]), grid.origin_mm
        scene.size, (scene.rows, scene.columns), scene.samples = grid.shape[::-1], workspace._image, samples
        self._trees = {}
        if views:
            scene.beams = workspace._constant([(view.parallel, view.curvature) for view in views], wp.vec2d)
            for name, active in zip(_SUMS, (spec.active_views, spec.active_pose), strict=True):
                if active:
                    self._trees[name] = ReductionTree(len(views), leaves_per_view, workspace)
        self._fp64_sums = None
        self._scatter_variant: tuple[str, type, type] = (*self._variant, wp.float32)
        if spec.active_volume and self._outgrows_fp32():
            self._scatter_variant = spec.integration, wp.float64, wp.float64
            # The leaves are idle in the volume gradient, and under dense rays they may outnumber voxels.
            idle = [flat(tree.leaves) for tree in self._trees.values() if tree.leaves.size >= grid.voxels]
            self._fp64_sums = idle[0][: grid.voxels] if idle else workspace._scratch(grid.voxels, wp.float64)

    def _outgrows_fp32(self) -> bool:
        grid, views, pixels = self._workspace.grid, self._workspace._views, math.prod(self._workspace._image)
        # A view's samples per voxel: the mean over the grid, or more if pixels are much smaller than voxels.
        pixel_area = min((math.prod(view.spacing_mm) for view in views), default=math.inf)
        rays_per_voxel = min(pixels, math.prod(sorted(grid.spacing_mm)[1:]) / pixel_area)
        samples = self._samples_per_ray * max(pixels / grid.voxels, rays_per_voxel / max(grid.shape))
        # All the rays of a view pass through the voxel that holds its source.
        sources = np.reshape([view._beam for view in views if not view.parallel], (-1, 3))
        shares = ((sources - grid.origin_mm) @ np.linalg.inv(grid.affine[:3, :3]).T + 0.5) / grid.shape[::-1]
        holds_source = ((shares >= 0) & (shares <= 1)).all(axis=1).any()
        return samples > _MOST_IN_VIEW or max(samples * len(views), holds_source * pixels) > _MOST_IN_CALL

    def _make_task(self, inputs: Sequence[Any], status: wp.array, **arrays: wp.array | None) -> Any:
        """Return a `Task` in its C form, which is filled far sooner and keeps no array alive."""
        mu, beams, pose = self._workspace._complete(inputs)
        self._scene.__ctype__().cameras = flat(beams).__ctype__()
        task = Task.ctype()  # type: ignore[attr-defined]
        for name, array in {"mu": mu, "pose": pose, "out_status": status, **arrays}.items():
            if array is not None:
                bits = _BITS[array.dtype] if name in ("mu", "seeds", "out_values") else ""
                setattr(task, name + bits, (array if name in self._trees else flat(array)).__ctype__())
        return task

    @abstractmethod
    def _launch(self, slot: int, task: Any) -> None:
        """Run the traversal whose faults go to this slot of the status."""

    def forward(self, inputs: Sequence[Any], out: Output, mapping: Any = None, **images: wp.array) -> None:
        """On the simd back end, a `VoxelMap` is applied as the voxels are copied into bricks."""
        task = self._make_task(inputs, out.status, out_values=out.values, **images)
        mapping = mapping or make_voxel_map()
        task.mapping = mapping.__ctype__()
        if images:
            self._run.zero(images["out_lengths"])
        self._launch(DEPTH_FAULT, task)

    def differentiate(self, inputs: Sequence[Any], status: wp.array, **arrays: wp.array | None) -> None:
        self._launch(POSE_FAULT, self._make_task(inputs, status, **arrays))

    def vjp(self, inputs: Sequence[Any], seeds: wp.array, outs: Sequence[Output | None]) -> None:
        """The pose's output has six numbers per pose for the local gradient, or twelve for the partials."""
        by_mu, *by_geometry = outs
        wanted = {name: out for name, out in zip(_SUMS, by_geometry, strict=False) if out}
        if wanted and not self._trees:
            (by_rays,) = wanted.values()
            if not by_rays.accumulate:
                self._run.zero(by_rays.values)
            self.differentiate(inputs, by_rays.status, seeds=seeds, out_six=by_rays.values)
        elif wanted:
            leaves = {name: self._trees[name].leaves for name in wanted}
            self.differentiate(inputs, next(iter(wanted.values())).status, seeds=seeds, **leaves)
            for name, (out, status, add) in wanted.items():
                sums = self._trees[name].reduce((inputs[2] if name == "out_pose_sums" else out).size // 12)
                arguments = flat(inputs[2]), sums, out.size < sums.size, add, flat(out), status
                self._run.each(threads.finish_sums, len(sums), *arguments)
        if by_mu:
            self._scatter(inputs, seeds, by_mu)

    def _scatter(self, inputs: Sequence[Any], seeds: wp.array, out: Output) -> None:
        if not out.accumulate:
            self._run.zero(out.values)
        sums = out.values if self._fp64_sums is None else self._fp64_sums
        if sums is not out.values:
            self._run.zero(sums)
        self._launch(VOLUME_FAULT, self._make_task(inputs, out.status, seeds=seeds, out_values=sums))
        if sums is not out.values:
            self._run.each(threads.add_rounded, sums.size, sums, out.values)
        # Overflow can happen in any add, so only the finished sums show it.
        self._workspace._scan(out.values, out.status, VOLUME_FAULT)


class ThreadEngine(KernelEngine):
    """One thread per ray: the cuda and portable back ends."""

    # These kernels place every sample from the chord's end, so FP32 reaches less far.
    _FP32_REACH = dict.fromkeys(RULES, 1024)

    def __init__(self, workspace: Any) -> None:
        pixels, lanes = math.prod(workspace._image), WARP if workspace.device.is_cuda else 1
        count = workspace.rays // pixels * ceil_div(pixels, lanes) * lanes
        self._threads = Limit.RAYS.check(count, "a call, with each view in whole warps,", "split its views")
        self._blocks = len(workspace._views) * ceil_div(pixels, GROUP)
        super().__init__(workspace, ceil_div(pixels, GROUP))
        if workspace.device.is_cuda:
            self._load_kernels()

    def _load_kernels(self) -> None:
        """A module cannot be loaded while a CUDA graph is being captured."""
        spec, load = self._workspace.spec, self._run.load
        load(threads.depth_kernel(*self._variant, False))
        if spec.active_volume:
            load(threads.volume_kernel(*self._scatter_variant))
            load(scan_kernel(wp.float32))
        if self._fp64_sums is not None:
            load(threads.add_rounded)
        if spec.active_views or self._trees:
            load(threads.ray_derivative_kernel(*self._variant))
        if self._trees:
            load(threads.partials_kernel(*self._variant), GROUP)
            load(sum_groups, GROUP)
            load(threads.finish_sums)

    def _launch(self, slot: int, task: Any) -> None:
        each, arguments = partial(self._run.each, grain=_GRAIN), (self._scene, task, task.mu32)
        if slot == VOLUME_FAULT:
            sums = task.out_values32 if self._fp64_sums is None else task.out_values64
            kernel = threads.volume_kernel(*self._scatter_variant)
            # One thread on the CPU, where Warp's atomics are plain adds.
            each(kernel, self._threads, self._scene, task, sums, serial=True)
        elif slot == DEPTH_FAULT:
            each(threads.depth_kernel(*self._variant, bool(task.labels.data)), self._threads, *arguments)
        elif task.out_pose_sums.data or task.out_view_sums.data:
            self._run.blocks(threads.partials_kernel(*self._variant), self._blocks, GROUP, *arguments)
        else:
            each(threads.ray_derivative_kernel(*self._variant), self._threads, *arguments)


class SimdEngine(KernelEngine):
    """Tiles of ray packets on all cores. Each kernel is compiled when it is first called."""

    # Joseph's samples lie on whole planes, so no FP32 distance decides which slab has one.
    _FP32_REACH: ClassVar = {"midpoint": 2048, "cell_gauss": 2048, "joseph": 8192}

    def __init__(self, workspace: Any) -> None:
        tile = simd.choose_tile_shape(*workspace._image, explicit=not workspace._views)
        self._tile = wp.vec2i(*tile)
        self._order = None if workspace._views else workspace._scratch(2 * workspace.rays, wp.uint64)
        tiles = math.prod(map(ceil_div, workspace._image, tile))
        self._tiles = tiles * max(len(workspace._views), 1)
        super().__init__(workspace, tiles)
        self._lengthy = workspace.rays * self._samples_per_ray > _LENGTHY_SAMPLES

    def _launch(self, slot: int, task: Any) -> None:
        task.tile, run = self._tile, self._run.workers
        # Every call sorts explicit rays anew, since the caller may have changed them.
        if self._order is not None:
            task.order = self._order.__ctype__()
            run(simd.simd_sort_rays, ceil_div(self._workspace.rays, simd.SORTED_RAYS), self._scene, task)
        if slot == VOLUME_FAULT:
            kernel, jobs = simd.tile_kernel("scatter_tiles", *self._scatter_variant), get_num_threads()
        else:
            function = "differentiate" if slot == POSE_FAULT else "label" if task.labels.data else "project"
            kernel, jobs = simd.tile_kernel(f"{function}_tiles", *self._variant), self._tiles
        for major in range(3 if slot == VOLUME_FAULT else 1):
            task.major = major
            run(kernel, jobs, self._scene, task, slot, lengthy=self._lengthy, scratch=True)
