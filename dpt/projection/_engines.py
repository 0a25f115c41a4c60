"""What a back end provides to run the projector. Every array here is flat and has been checked."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, cast

import numpy as np
import warp as wp

from dpt._runtime.launcher import Launcher
from dpt._runtime.reductions import ReductionTree
from dpt.geometry import View, pack_views
from dpt.kernels.projection.cameras import Scene
from dpt.kernels.projection.threads import add_rounded, finish_sums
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


class Call(NamedTuple):
    """What every formula takes. The volume gradient alone needs no `mu`."""

    mu: wp.array | None
    pose: wp.array
    status: wp.array


class RayDerivatives(NamedTuple):
    """The arrays of a call for each ray's own derivatives. Those that are given say what is wanted.

    Attributes:
        seeds: A factor for each ray's derivatives.
        d_pose: Instead of seeds, a tangent shaped like the pose.
        d_views: Likewise for the views.
        out_values: The depths, or without seeds their change along the tangents.
        out_six: Gets each ray's local pose derivatives. For explicit rays, those of the ends are added to it.
    """

    seeds: wp.array | None = None
    d_pose: wp.array | None = None
    d_views: wp.array | None = None
    out_values: wp.array | None = None
    out_six: wp.array | None = None


class LabelImages(NamedTuple):
    """The arrays of a call that also gives the length of each ray in some labels.

    Attributes:
        labels: One byte for each voxel.
        channels: For each of the 256 labels its image, counted from 0, or -1 if it has none.
        out_lengths: FP32 in mm, (views, images, pixels).
    """

    labels: wp.array
    channels: wp.array
    out_lengths: wp.array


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
    def project(self, call: Call, out_depths: wp.array, images: LabelImages | None = None) -> None: ...

    @abstractmethod
    def camera_vjp(
        self, call: Call, seeds: wp.array, out_pose: wp.array | None, out_views: wp.array | None, add: bool
    ) -> None:
        """`out_pose` has six numbers per pose for the local gradient, or twelve for the partials."""

    @abstractmethod
    def add_volume_vjp(self, call: Call, seeds: wp.array, out_mu: wp.array) -> None: ...

    @abstractmethod
    def differentiate(self, call: Call, arrays: RayDerivatives) -> None: ...


def by_precision(values: wp.array | None) -> tuple[wp.array | None, wp.array | None]:
    """Kernels take an FP32 and an FP64 array, of which one is given."""
    return (values, None) if values is not None and values.dtype is wp.float32 else (None, values)


class KernelEngine(Engine):
    """What the kernel back ends share: the scene on the device, and the trees that sum partials."""

    # With more voxels along an axis, or more samples, FP32 could miss the tolerance of fast numerics.
    _FP32_REACH: ClassVar[dict[str, int]]

    def _prepare(self, allocate: Allocate) -> None:
        grid, spec = self._grid, self._spec
        samples = spec.samples_per_ray if spec.integration == "midpoint" else 1
        single = spec.numerics == "fast" and max(*grid.shape, samples) <= self._FP32_REACH[spec.integration]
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
        # An input that is held fixed has an empty tree. Explicit rays need no sums.
        self._tree, self._view_tree = (
            ReductionTree(
                len(self._views), self._leaves_per_view() if active and not self._explicit else 0, allocate
            )
            for active in (spec.active_pose, spec.active_views)
        )
        self._fp64_sums: wp.array | None = None
        self._scatter_variant: tuple[str, type, type] = (*self._variant, wp.float32)
        if spec.active_volume and self._estimate_samples_per_voxel() > _MOST_FP32_TERMS:
            self._scatter_variant = spec.integration, wp.float64, wp.float64
            # The leaves are idle in the volume gradient, and under dense rays they may outnumber voxels.
            voxels, leaves = grid.voxels, self._tree.leaves
            self._fp64_sums = (
                leaves.flatten()[:voxels] if leaves.size >= voxels else allocate((voxels,), wp.float64)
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
    def _fill_leaves(self, call: Call, seeds: wp.array) -> None:
        """Write the leaves of both trees, from one traversal."""

    @abstractmethod
    def _scatter(self, call: Call, seeds: wp.array, out_sums: wp.array) -> None: ...

    def add_volume_vjp(self, call: Call, seeds: wp.array, out_mu: wp.array) -> None:
        if self._fp64_sums is None:
            self._scatter(call, seeds, out_mu)
        else:
            self._run.zero(self._fp64_sums)
            self._scatter(call, seeds, self._fp64_sums)
            self._run.each(add_rounded, out_mu.size, self._fp64_sums, out_mu)

    def camera_vjp(
        self, call: Call, seeds: wp.array, out_pose: wp.array | None, out_views: wp.array | None, add: bool
    ) -> None:
        self._fill_leaves(call, seeds)
        for tree, out in ((self._tree, out_pose), (self._view_tree, out_views)):
            if out is not None:
                sums = tree.reduce(self._run, per_view=out is out_views or call.pose.size > 12)
                is_local = out.size < sums.size
                self._run.each(finish_sums, len(sums), call.pose, sums, is_local, add, out, call.status)
