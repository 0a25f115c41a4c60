"""What a back end provides to run the projector. Every array here is flat and has been checked."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import warp as wp

from dpt._runtime.launcher import Launcher
from dpt._runtime.reductions import ReductionTree
from dpt.geometry import View, pack_views
from dpt.kernels.projection.cameras import Scene
from dpt.kernels.projection.threads import finish_sums
from dpt.projection._spec import ProjectionSpec
from dpt.volumes import GridSpec

Allocate = Callable[[tuple[int, ...], type], wp.array]

# With more samples per voxel in one view, an FP32 sum of the volume gradient may miss its tolerance.
_MOST_FP32_TERMS = 256


@dataclass(frozen=True)
class RayList:
    """Explicit rays, which engines treat as one view with one row."""

    pixels: int
    parallel = False
    curvature = 0.0
    spacing_mm = (np.inf, np.inf)

    @property
    def shape(self) -> tuple[int, int]:
        return 1, self.pixels


class Engine(ABC):
    def __init__(
        self,
        grid: GridSpec,
        views: Sequence[View] | Sequence[RayList],
        spec: ProjectionSpec,
        run: Launcher,
        allocate: Allocate,
    ) -> None:
        self._grid, self._views, self._spec, self._run = grid, views, spec, run
        self._rays = len(views) * views[0].pixels
        self._explicit = isinstance(views[0], RayList)
        self._prepared = allocate((0 if self._explicit else 12 * len(views),), wp.float64)
        if not self._explicit:
            run.upload(self._prepared, pack_views(cast("Sequence[View]", views)).ravel())
        self._cameras = self._prepared
        self._prepare(allocate)

    def select_cameras(self, cameras: wp.array | None) -> None:
        """Give later calls twelve numbers per view, or six per ray; None restores the prepared views."""
        self._cameras = self._prepared if cameras is None else cameras

    @abstractmethod
    def _prepare(self, allocate: Allocate) -> None: ...

    @abstractmethod
    def project(self, mu: wp.array, pose: wp.array, out_depths: wp.array, status: wp.array) -> None: ...

    @abstractmethod
    def camera_vjp(
        self,
        mu: wp.array,
        pose: wp.array,
        seeds: wp.array,
        out_pose: wp.array | None,
        out_views: wp.array | None,
        accumulate: bool,
        status: wp.array,
    ) -> None:
        """`out_pose` has six numbers per pose for the local gradient, or twelve for the partials."""

    @abstractmethod
    def add_volume_vjp(self, pose: wp.array, seeds: wp.array, out_mu: wp.array, status: wp.array) -> None: ...

    @abstractmethod
    def add_ends_vjp(
        self, mu: wp.array, pose: wp.array, seeds: wp.array, out_rays: wp.array, status: wp.array
    ) -> None: ...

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

    @abstractmethod
    def jvp(
        self,
        mu: wp.array,
        pose: wp.array,
        d_pose: wp.array | None,
        d_views: wp.array | None,
        out_tangents: wp.array,
        status: wp.array,
    ) -> None:
        """Write the change of each depth along tangents shaped like the pose and the views."""


def by_precision(values: wp.array | None) -> tuple[wp.array | None, wp.array | None]:
    """Kernels take an FP32 and an FP64 array, of which one is given."""
    return (values, None) if values is not None and values.dtype is wp.float32 else (None, values)


class KernelEngine(Engine):
    """What the kernel back ends share: the scene on the device, and the trees that sum partials."""

    # With more voxels along an axis, or more samples, FP32 could miss the tolerance of fast numerics.
    _FP32_REACH = 2048

    def _prepare(self, allocate: Allocate) -> None:
        grid, spec = self._grid, self._spec
        samples = spec.samples_per_ray if spec.integration == "midpoint" else 1
        single = spec.numerics == "fast" and max(*grid.shape, samples) <= self._FP32_REACH
        self._variant = (spec.integration, wp.float32 if single else wp.float64)
        self._scene = Scene()
        if not self._explicit:
            beams = allocate((len(self._views),), wp.vec2d)
            self._run.upload(beams, [(view.parallel, view.curvature) for view in self._views])
            self._scene.beams = cast("wp.array[wp.vec2d]", beams)
        self._scene.cameras = cast("wp.array[wp.float64]", self._cameras)
        self._scene.to_index = wp.mat33d(*np.linalg.inv(grid.affine[:3, :3]).ravel())
        self._scene.origin = wp.vec3d(*grid.origin_mm)
        self._scene.size = wp.vec3i(*grid.shape[::-1])
        self._scene.rows, self._scene.columns = self._views[0].shape
        self._scene.samples = samples
        self._samples_per_ray = max(self._scene.samples, *self._grid.shape)
        self._needs_fp64_sums = spec.active_volume and self._estimate_samples_per_voxel() > _MOST_FP32_TERMS
        # An input that is held fixed has an empty tree. Explicit rays need no sums.
        self._tree, self._view_tree = (
            ReductionTree(
                len(self._views), self._leaves_per_view() if active and not self._explicit else 0, allocate
            )
            for active in (spec.active_pose, spec.active_views)
        )

    def _estimate_samples_per_voxel(self) -> float:
        """For one view: the mean over the grid, or more if the pixels are much smaller than the voxels."""
        grid, pixels = self._grid, self._views[0].pixels
        if self._explicit:
            return self._samples_per_ray * pixels / grid.voxels
        pixel_area = min(math.prod(view.spacing_mm) for view in cast("Sequence[View]", self._views))
        rays_per_voxel = min(pixels, math.prod(sorted(grid.spacing_mm)[1:]) / pixel_area)
        return self._samples_per_ray * max(pixels / grid.voxels, rays_per_voxel / max(grid.shape))

    def select_cameras(self, cameras: wp.array | None) -> None:
        before = self._cameras
        super().select_cameras(cameras)
        if self._cameras is not before:
            self._scene.cameras = cast("wp.array[wp.float64]", self._cameras)

    @abstractmethod
    def _leaves_per_view(self) -> int: ...

    @abstractmethod
    def _fill_leaves(self, mu: wp.array, pose: wp.array, seeds: wp.array, status: wp.array) -> None:
        """Write the leaves of both trees, from one traversal."""

    def camera_vjp(
        self,
        mu: wp.array,
        pose: wp.array,
        seeds: wp.array,
        out_pose: wp.array | None,
        out_views: wp.array | None,
        accumulate: bool,
        status: wp.array,
    ) -> None:
        self._fill_leaves(mu, pose, seeds, status)
        for tree, out, per_view in (
            (self._tree, out_pose, pose.size > 12),
            (self._view_tree, out_views, True),
        ):
            if out is not None:
                sums = tree.reduce(self._run, per_view=per_view)
                self._run.each(
                    finish_sums, len(sums), pose, sums, out.size < sums.size, accumulate, out, status
                )
