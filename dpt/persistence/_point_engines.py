"""How each back end and method finds the spanning trees of point clouds that have at least one edge."""

import ctypes
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import warp as wp

from dpt._arguments import ceil_div
from dpt._reference.persistence import point_spanning_tree
from dpt._runtime.launcher import Launcher
from dpt._runtime.threads import get_num_threads
from dpt.kernels import h0_boruvka, h0_kd_tree, h0_point_prim
from dpt.kernels.h0_clouds import NOT_FINITE, ZERO_VECTOR, cloud_kernels
from dpt.kernels.h0_kd_tree import LEAF
from dpt.kernels.h0_prim import LAST, SMALL_POINTS, prim_kernel, prim_lanes
from dpt.persistence._sorting import SimdSorter, Sorter

# Coordinates that make it worth waking another thread for one pass over the points.
_PASS_GRAIN = 1 << 16
# Products of coordinates that make it worth waking another thread, and that take long enough for Ctrl-C.
_PRIM_GRAIN, _LENGTHY = 1 << 22, 1 << 30
# Small clouds times their dimensions that make it worth waking another thread.
_SMALL_GRAIN = 4096
# Two tiles of this size stay in a core's second-level cache.
_TILE_BYTES = 1 << 17


@dataclass(frozen=True)
class Clouds:
    """The checked sizes, type and metric of a batch of clouds."""

    batch: int
    points: int
    dimensions: int
    dtype: type
    cosine: bool

    @property
    def slots(self) -> int:
        """The points of a cloud, padded to whole leaves."""
        return ceil_div(self.points, LEAF) * LEAF


class Engine(ABC):
    """A call is `survey`, which reports the faults of the flat `values`, and then `span`."""

    def __init__(self, clouds: Clouds, run: Launcher, allocate: Callable) -> None:
        self._clouds, self._run = clouds, run

    def span_at_once(self, points: wp.array, out_edges: wp.array) -> bool:
        """Do the whole call on (B, N, d) points that have no fault, or write nothing and return False."""
        return False

    @abstractmethod
    def survey(self, values: wp.array, status: wp.array) -> None: ...

    @abstractmethod
    def span(self, values: wp.array, out_edges: wp.array) -> None: ...


class ReferenceEngine(Engine):
    def survey(self, values: wp.array, status: wp.array) -> None:
        points = values.numpy().reshape(-1, self._clouds.dimensions)
        status.numpy()[NOT_FINITE] |= not np.isfinite(points).all()
        status.numpy()[ZERO_VECTOR] |= self._clouds.cosine and not points.any(axis=1).all()

    def span(self, values: wp.array, out_edges: wp.array) -> None:
        clouds = values.numpy().reshape(self._clouds.batch, self._clouds.points, -1)
        out_edges.numpy()[:] = [point_spanning_tree(cloud, cosine=self._clouds.cosine) for cloud in clouds]


class _KernelEngine(Engine):
    """Scales the points into `_staged`, lets a subclass fill `_edges` in any order, and sorts those."""

    _SORTER: type[Sorter] = Sorter
    _BY_AXIS = False

    def __init__(self, clouds: Clouds, run: Launcher, allocate: Callable) -> None:
        super().__init__(clouds, run, allocate)
        self._size = wp.vec2i(clouds.points, clouds.dimensions)
        self._grain = 1 + _PASS_GRAIN // (clouds.dimensions + 4)
        self._exponents = allocate(clouds.batch, wp.int64)
        self._count = clouds.batch * clouds.points
        self._factors = allocate(self._count if clouds.cosine else 1, wp.vec2d)
        self._staged = allocate(self._count * clouds.dimensions, clouds.dtype)
        self._edges = allocate(clouds.batch * clouds.slots, wp.int64)
        self._sorter = self._SORTER(clouds.batch, clouds.slots, run, allocate)
        self._kernels = cloud_kernels(clouds.dtype)
        for kernel in (*self._kernels, *self._prepare(allocate)):
            run.load(kernel)

    @abstractmethod
    def _prepare(self, allocate: Callable) -> tuple[wp.Kernel, ...]:
        """Allocate the method's own scratch, and return the kernels that are still to be loaded."""

    @abstractmethod
    def _find_edges(self) -> None: ...

    def survey(self, values: wp.array, status: wp.array) -> None:
        self._run.zero(self._exponents)
        arguments = (values, self._size, self._clouds.cosine, self._exponents, self._factors, status)
        self._each(self._kernels.survey, self._count, *arguments)

    def span(self, values: wp.array, out_edges: wp.array) -> None:
        kernels, slots, sorter = self._kernels, self._clouds.slots, self._sorter
        given = (values, self._size, self._clouds.cosine, self._exponents, self._factors)
        self._each(kernels.stage, self._count, *given, self._BY_AXIS, self._staged)
        self._find_edges()
        self._each(kernels.measure, self._edges.size, *given, slots, self._edges, sorter.entries)
        sorter.sort()
        self._run.each(kernels.write, out_edges.size // 2, sorter.entries, slots, out_edges)

    def _each(self, kernel: wp.Kernel, points: int, *arguments: object) -> None:
        self._run.each(kernel, points, *arguments, grain=self._grain)


class ThreadPrim(_KernelEngine):
    """One block per cloud: the cuda and portable back ends."""

    _BY_AXIS = True

    def _prepare(self, allocate: Callable) -> tuple[wp.Kernel, ...]:
        clouds = self._clouds
        state = [allocate((clouds.batch, clouds.points), kind) for kind in (wp.int64, wp.int32, wp.int64)]
        # No call writes the slots past a tree's edges, and no staged point is NaN.
        self._run.upload(self._edges, np.full(self._edges.size, int(LAST)))
        rows, codes = self._staged.reshape((-1, clouds.points)), self._edges.reshape((clouds.batch, -1))
        self._arguments = (rows, clouds.dimensions, *state, codes, allocate(1, wp.int32))
        self._prim, self._lanes = prim_kernel(clouds.dtype, of_clouds=True), prim_lanes(clouds.points)
        self._run.load(self._prim, self._lanes)
        return ()

    def _find_edges(self) -> None:
        self._run.blocks(self._prim, self._clouds.batch, self._lanes, *self._arguments)


class SimdPrim(_KernelEngine):
    """Threads take whole clouds, or share the tiles of a cloud when clouds are few."""

    _SORTER = SimdSorter

    def _prepare(self, allocate: Callable) -> tuple[wp.Kernel, ...]:
        clouds, padding = self._clouds, h0_point_prim.SIMD_PADDING
        work = clouds.points**2 * (clouds.dimensions + 4)
        threads = min(get_num_threads(), max(clouds.batch * work // _PRIM_GRAIN, 1))
        shares = min(threads, ceil_div(2 * threads, clouds.batch), max(work // _PRIM_GRAIN, 1))
        fitting = _TILE_BYTES // (wp.types.type_size_in_bytes(clouds.dtype) * (clouds.dimensions + 4))
        tiles = ceil_div(clouds.points, min(max(fitting, padding), h0_point_prim.SIMD_MAX_TILE))
        if shares > 1:
            # About four pairs of tiles for each thread even out the load.
            tiles = max(tiles, math.isqrt(8 * shares))
        self._tile = ceil_div(clouds.points, tiles * padding) * padding
        if self._tile >= clouds.points:
            shares = 1
        self._workers = min(threads, clouds.batch * shares)
        self._lengthy = clouds.batch * work > _LENGTHY
        self._counters = allocate((clouds.batch, 2), wp.int64)
        rows = h0_point_prim.SIMD_ROWS + clouds.dimensions
        self._scratch = (
            allocate((self._workers, 2, rows * self._tile), clouds.dtype),
            allocate((2 * self._workers, clouds.points), wp.vec2l),
            allocate((self._workers, clouds.points), wp.int32),
            allocate((clouds.batch, shares, clouds.points), wp.vec2l),
        )
        self._prim = h0_point_prim.simd_point_prim_kernel(clouds.dtype)
        return (self._prim,)

    def _find_edges(self) -> None:
        self._run.zero(self._counters)
        given = (self._staged, self._size, self._clouds.slots, self._tile, *self._scratch, self._counters)
        self._run.workers(self._prim, self._workers, *given, self._edges, lengthy=self._lengthy)


class SmallPrim(SimdPrim):
    """Small Euclidean clouds take one launch, which leaves a batch with a tie or a fault to the others."""

    def _prepare(self, allocate: Callable) -> tuple[wp.Kernel, ...]:
        clouds = self._clouds
        self._jobs = min(ceil_div(clouds.batch * (clouds.dimensions + 16), _SMALL_GRAIN), get_num_threads())
        self._by_axis = allocate((self._jobs, SMALL_POINTS * (clouds.dimensions + 1)), clouds.dtype)
        self._found = allocate((clouds.batch, clouds.points - 1, 2), wp.int32)
        self._declined = allocate(1, wp.int32)
        self._has_declined = self._declined.numpy()
        self._small = h0_point_prim.small_clouds_kernel(clouds.dtype)
        return self._small, *super()._prepare(allocate)

    def span_at_once(self, points: wp.array, out_edges: wp.array) -> bool:
        self._has_declined[0] = 0
        self._run.workers(self._small, self._jobs, points, self._by_axis, self._found, self._declined)
        if self._has_declined[0]:
            return False
        ctypes.memmove(out_edges.ptr, self._found.ptr, self._found.capacity)
        return True


class ThreadBoruvka(_KernelEngine):
    """One thread per point: the cuda and portable back ends."""

    _search_kernel = staticmethod(h0_boruvka.search_kernel)

    def _prepare(self, allocate: Callable) -> tuple[wp.Kernel, ...]:
        clouds, dtype, slots = self._clouds, self._clouds.dtype, self._edges.size
        self._tree = tree = h0_kd_tree.tree_type(dtype)()
        tree.points, tree.dimensions, tree.slots = clouds.points, clouds.dimensions, clouds.slots
        self._height = (clouds.slots // LEAF - 1).bit_length()
        tree.first_leaf = 1 << self._height
        nodes = clouds.batch * 2 << self._height
        tree.indices, tree.lowest_indices = allocate(slots, wp.int32), allocate(nodes, wp.int32)
        tree.coordinates = allocate(slots * clouds.dimensions, dtype)
        tree.boxes = allocate(nodes * clouds.dimensions * 2, dtype)

        self._forest = forest = h0_boruvka.forest_type(dtype)()
        forest.labels, forest.neighbours, forest.parents = (allocate(slots, wp.int32) for _ in range(3))
        forest.lengths, forest.bounds = allocate(slots, dtype), allocate(slots, dtype)
        forest.codes, forest.mixed = allocate(slots, wp.int64), allocate(nodes, wp.int32)
        self._axes = allocate(slots // LEAF, wp.int32)
        building = (*h0_kd_tree.tree_kernels(dtype), h0_kd_tree.bounding_kernel(dtype))
        return *building, *h0_boruvka.round_kernels(dtype), self._search_kernel(dtype)

    def _find_edges(self) -> None:
        self._split_nodes()
        bound = h0_kd_tree.bounding_kernel(self._clouds.dtype)
        for level in range(self._height, -1, -1):
            self._each(bound, self._clouds.batch << level, self._tree, 1 << level)
        self._join_components()

    def _join_components(self) -> None:
        run, slots, both = self._run, self._edges.size, (self._tree, self._forest)
        kernels = h0_boruvka.round_kernels(self._clouds.dtype)
        run.zero(self._forest.mixed)
        run.each(kernels.start, slots, *both, self._edges)
        # Each round at least doubles the smallest component. A GPU runs them all, so as not to wait.
        for number in range(1, self._clouds.points.bit_length()):
            run.each(kernels.relabel, slots, *both, number, grain=8192)
            if run.device.is_cpu and number not in self._forest.mixed.numpy()[1 :: 2 << self._height]:
                return
            self._search(number)
            run.each(kernels.break_ties, slots, *both)
            run.each(kernels.join, slots, *both, self._edges)

    def _split_nodes(self) -> None:
        clouds, tree, slots, sorter = self._clouds, self._tree, self._edges.size, self._sorter
        kernels = h0_kd_tree.tree_kernels(clouds.dtype)
        for height in range(self._height, 0, -1):
            width = LEAF << height
            runs = clouds.batch * ceil_div(clouds.slots, width)
            arguments = (tree, self._staged, sorter.entries, width, self._axes)
            self._run.each(kernels.choose_axes, runs, *arguments, grain=1 + self._grain // LEAF)
            self._run.each(kernels.key_points, slots, tree, self._staged, self._axes, width, sorter.entries)
            sorter.halve(width)
        self._each(kernels.place_points, slots, tree, self._staged, sorter.entries)

    def _search(self, number: int) -> None:
        search = self._search_kernel(self._clouds.dtype)
        self._run.each(search, self._edges.size, self._tree, self._forest, number, grain=256)


class SimdBoruvka(ThreadBoruvka):
    """The same steps, with the search in vectors, and selection in place of the tree's sorts."""

    _SORTER = SimdSorter
    _search_kernel = staticmethod(h0_boruvka.simd_search_kernel)

    def _search(self, number: int) -> None:
        search, slots = self._search_kernel(self._clouds.dtype), self._edges.size
        jobs = ceil_div(slots, 4 * LEAF * h0_boruvka.SEARCH_JOB)
        lengthy = slots * self._clouds.dimensions**2 > _LENGTHY >> 8
        self._run.workers(search, jobs, self._tree, self._forest, number, lengthy=lengthy)
