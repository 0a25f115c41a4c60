"""How each back end runs the projector. Every array here is flat and has been checked."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np
import warp as wp
from numpy.typing import NDArray

from dpt._arguments import Floats, ceil_div
from dpt._reference import projection as reference
from dpt._runtime.host_results import store_result
from dpt._runtime.launcher import Launcher
from dpt._runtime.reductions import ReductionTree
from dpt.geometry import DetectorGeometry, View
from dpt.geometry._steps import steps_of
from dpt.kernels.projection import threads
from dpt.kernels.projection.rays import DEPTH_FAULT, POSE_FAULT, VOLUME_FAULT, Scene
from dpt.kernels.reductions import GROUP, sum_groups
from dpt.projection._spec import ProjectionSpec
from dpt.volumes import GridSpec

Allocate = Callable[[tuple[int, ...], type], wp.array]

# With more voxels along an axis, or more samples, FP32 could miss the tolerance of fast numerics.
_FP32_REACH = 2048
# Rays in the smallest share that is worth a thread.
_GRAIN = 256


class Engine(ABC):
    def __init__(
        self, grid: GridSpec, views: Sequence[View], spec: ProjectionSpec, run: Launcher, allocate: Allocate
    ) -> None:
        self._grid, self._views, self._spec, self._run = grid, views, spec, run
        self._rays = len(views) * views[0].pixels
        self._prepare(allocate)

    @abstractmethod
    def _prepare(self, allocate: Allocate) -> None: ...

    @abstractmethod
    def project(self, mu: wp.array, pose: wp.array, out_depths: wp.array, status: wp.array) -> None: ...

    @abstractmethod
    def pose_vjp(
        self, mu: wp.array, pose: wp.array, seeds: wp.array, out: wp.array, accumulate: bool, status: wp.array
    ) -> None:
        """`out` has six numbers a pose for the local gradient, or twelve for the partials."""

    @abstractmethod
    def add_volume_vjp(self, pose: wp.array, seeds: wp.array, out_mu: wp.array, status: wp.array) -> None: ...

    @abstractmethod
    def sensitivities(
        self,
        mu: wp.array,
        pose: wp.array,
        seeds: wp.array,
        out_jacobian: wp.array,
        out_depths: wp.array | None,
        status: wp.array,
    ) -> None:
        """Also writes the depths, from the same traversal, if they are asked for."""


class ReferenceEngine(Engine):
    def _prepare(self, allocate: Allocate) -> None:
        """NumPy needs no scratch."""

    def project(self, mu: wp.array, pose: wp.array, out_depths: wp.array, status: wp.array) -> None:
        self._store(lambda p: reference.depths(mu.numpy(), p), pose, out_depths, status, DEPTH_FAULT)

    def pose_vjp(
        self, mu: wp.array, pose: wp.array, seeds: wp.array, out: wp.array, accumulate: bool, status: wp.array
    ) -> None:
        def gradient(problem: reference.Problem) -> Floats:
            partials = reference.pose_partials(mu.numpy(), problem) * seeds.numpy()[:, None]
            sums = partials.reshape(len(problem.poses), -1, 12).sum(axis=1)
            return reference.local_gradients(problem.poses, sums) if out.size < pose.size else sums

        self._store(gradient, pose, out, status, POSE_FAULT, accumulate)

    def add_volume_vjp(self, pose: wp.array, seeds: wp.array, out_mu: wp.array, status: wp.array) -> None:
        self._store(
            lambda p: reference.volume_vjp(seeds.numpy(), p), pose, out_mu, status, VOLUME_FAULT, True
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
        def jacobian(problem: reference.Problem) -> Floats:
            partials = reference.pose_partials(mu.numpy(), problem) * seeds.numpy()[:, None]
            by_pose = partials.reshape(len(problem.poses), -1, 12)
            return reference.local_gradients(problem.poses[:, None], by_pose).ravel()

        self._store(jacobian, pose, out_jacobian, status, POSE_FAULT)
        if out_depths is not None:
            self.project(mu, pose, out_depths, status)

    def _store(
        self,
        formula: Callable[[reference.Problem], NDArray],
        pose: wp.array,
        out: wp.array,
        status: wp.array,
        slot: int,
        accumulate: bool = False,
    ) -> None:
        poses = pose.numpy().reshape(-1, 12)
        problem = reference.Problem(
            self._grid, self._views, poses, self._spec.integration, self._spec.samples_per_ray
        )
        finite = np.isfinite(poses).all()
        store_result(
            lambda: formula(problem) if finite else np.full(out.size, np.nan), out, status, accumulate, slot
        )


def _view_numbers(view: View) -> list[float]:
    """Return a row of `Scene.views`."""
    beam, origin, column_step, row_step = steps_of(view)
    steps = [*column_step, *row_step]
    still = [0.0] * 6
    if isinstance(view, DetectorGeometry):
        return [*beam, *still, *(origin - beam), *steps, 0.0, 1.0]
    return [*origin, *steps, *beam, *still, -np.inf, np.inf]


def by_precision(values: wp.array | None) -> tuple[wp.array | None, wp.array | None]:
    """Kernels take an FP32 and an FP64 array, of which one is given."""
    return (values, None) if values is not None and values.dtype is wp.float32 else (None, values)


class KernelEngine(Engine):
    """What the kernel back ends share: the scene on the device, and the tree that sums pose partials."""

    def _prepare(self, allocate: Allocate) -> None:
        grid, spec = self._grid, self._spec
        samples = spec.samples_per_ray if spec.integration == "midpoint" else 1
        single = spec.numerics == "fast" and max(*grid.shape, samples) <= _FP32_REACH
        self._variant = (spec.integration, wp.float32 if single else wp.float64)
        views = allocate((len(self._views), 20), wp.float64)
        self._run.upload(views, [_view_numbers(view) for view in self._views])
        self._scene = Scene()
        self._scene.views = cast("wp.array2d[wp.float64]", views)
        self._scene.to_index = wp.mat33d(*np.linalg.inv(grid.affine[:3, :3]).ravel())
        self._scene.origin = wp.vec3d(*grid.origin_mm)
        self._scene.size = wp.vec3i(*grid.shape[::-1])
        self._scene.rows, self._scene.columns = self._views[0].shape
        self._scene.samples = samples
        if spec.active_pose:
            self._tree = ReductionTree(len(self._views), self._leaves_per_view(), allocate)

    @abstractmethod
    def _leaves_per_view(self) -> int: ...

    @abstractmethod
    def _fill_leaves(self, mu: wp.array, pose: wp.array, seeds: wp.array, status: wp.array) -> None: ...

    def pose_vjp(
        self, mu: wp.array, pose: wp.array, seeds: wp.array, out: wp.array, accumulate: bool, status: wp.array
    ) -> None:
        self._fill_leaves(mu, pose, seeds, status)
        sums = self._tree.reduce(self._run, per_view=pose.size > 12)
        self._run.each(
            threads.finish_pose, sums.shape[0], pose, sums, out.size < pose.size, accumulate, out, status
        )


class ThreadEngine(KernelEngine):
    """A thread a ray: the cuda and portable back ends."""

    def _prepare(self, allocate: Allocate) -> None:
        super()._prepare(allocate)
        if self._run.device.is_cpu:
            return
        # A module cannot be loaded while a CUDA graph is being captured.
        self._run.load(threads.depth_kernel(*self._variant))
        if self._spec.active_volume:
            self._run.load(threads.volume_kernel(*self._variant))
        if self._spec.active_pose:
            self._run.load(threads.partials_kernel(*self._variant), GROUP)
            self._run.load(sum_groups, GROUP)
            self._run.load(threads.finish_pose)
            self._run.load(threads.sensitivity_kernel(*self._variant))

    def _leaves_per_view(self) -> int:
        return ceil_div(self._views[0].pixels, GROUP)

    def project(self, mu: wp.array, pose: wp.array, out_depths: wp.array, status: wp.array) -> None:
        kernel = threads.depth_kernel(*self._variant)
        self._run.each(
            kernel, self._rays, self._scene, pose, mu, *by_precision(out_depths), status, grain=_GRAIN
        )

    def _fill_leaves(self, mu: wp.array, pose: wp.array, seeds: wp.array, status: wp.array) -> None:
        kernel, leaves = threads.partials_kernel(*self._variant), self._tree.leaves
        self._run.blocks(kernel, leaves.shape[0], GROUP, self._scene, pose, mu, *by_precision(seeds), leaves)

    def add_volume_vjp(self, pose: wp.array, seeds: wp.array, out_mu: wp.array, status: wp.array) -> None:
        kernel = threads.volume_kernel(*self._variant)
        # One thread on the CPU, where Warp's atomics are plain adds.
        self._run.each(
            kernel, self._rays, self._scene, pose, *by_precision(seeds), out_mu, status, grain=self._rays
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
        arguments = (
            self._scene,
            pose,
            mu,
            *by_precision(seeds),
            *by_precision(out_depths),
            out_jacobian,
            status,
        )
        self._run.each(threads.sensitivity_kernel(*self._variant), self._rays, *arguments, grain=_GRAIN)
