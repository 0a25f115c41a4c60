"""How each back end finds minimum spanning trees. Distances are (B, N, N), with at least one edge."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

import numpy as np
import warp as wp

from dpt._arguments import MAX_ELEMENTS, ceil_div
from dpt._reference.persistence import spanning_tree
from dpt._runtime.launcher import Launcher
from dpt._runtime.threads import get_num_threads
from dpt.backends._names import Backend, by_backend
from dpt.kernels import h0_prim as kernels
from dpt.kernels.h0_symmetry import symmetry_kernel
from dpt.persistence._symmetry import find_suspects, require_symmetric

# Matrix entries, and small matrices, that make it worth waking another thread.
_THREAD_GRAIN, _SMALL_GRAIN = 1 << 17, 128


class Engine(ABC):
    MAX_POINTS = MAX_ELEMENTS

    def __init__(self, batch: int, points: int, dtype: type, run: Launcher, allocate: Callable) -> None:
        self._batch, self._points, self._dtype, self._run = batch, points, dtype, run

    @abstractmethod
    def span(self, distances: wp.array, out_edges: wp.array, status: wp.array) -> None:
        """Write the sorted edges of each matrix's minimum spanning tree."""

    def check_and_span(
        self, name: str, distances: wp.array, rounding: str, out_edges: wp.array, status: wp.array
    ) -> None:
        """Refuse NaN, and asymmetry beyond the rounding of the type `rounding`, before writing."""
        self._require_symmetric(name, distances, rounding, self._find_suspects(distances, rounding))
        self.span(distances, out_edges, status)

    def _find_suspects(self, distances: wp.array, rounding: str) -> Iterable[int]:
        """Return the matrices that NumPy must look at."""
        return range(self._batch)

    def _require_symmetric(self, name: str, distances: wp.array, rounding: str, items: Iterable[int]) -> None:
        for item in items:
            matrix = self._rows(distances)[item * self._points : (item + 1) * self._points]
            require_symmetric(name, item, self._run.download(matrix), rounding)

    def _rows(self, distances: wp.array) -> wp.array:
        """View the batch as (B * N, N), since Warp's 32-bit strides cannot span a large matrix."""
        return distances.reshape((self._batch * self._points, self._points))


class ReferenceEngine(Engine):
    def span(self, distances: wp.array, out_edges: wp.array, status: wp.array) -> None:
        matrices = distances.numpy()
        out_edges.numpy()[:] = [spanning_tree(matrix) for matrix in matrices]
        status.numpy()[0] |= np.isnan(matrices[:, ~np.eye(self._points, dtype=bool)]).any()


class ThreadEngine(Engine):
    """One block per matrix: the cuda and portable back ends."""

    def __init__(self, batch: int, points: int, dtype: type, run: Launcher, allocate: Callable) -> None:
        super().__init__(batch, points, dtype, run, allocate)
        self._state = (allocate((batch, points), wp.int64), allocate((batch, points), wp.int32))
        self._tree = [allocate((batch, points - 1), wp.int64) for _ in range(2)]
        self._measures = allocate((batch * points, 2), dtype)
        self._grain = 1 + _THREAD_GRAIN // points
        self._lanes = kernels.prim_lanes(points)
        run.load(kernels.prim_kernel(dtype), self._lanes)
        run.load(kernels.sort_edges)

    def span(self, distances: wp.array, out_edges: wp.array, status: wp.array) -> None:
        arguments = (self._rows(distances), self._points, *self._state, *self._tree, status)
        self._run.blocks(kernels.prim_kernel(self._dtype), self._batch, self._lanes, *arguments)
        self._run.each(kernels.sort_edges, out_edges.size // 2, *self._tree, out_edges, grain=self._grain)

    def _find_suspects(self, distances: wp.array, rounding: str) -> Iterable[int]:
        kernel, rows = symmetry_kernel(self._dtype), self._rows(distances)
        self._run.each(kernel, rows.shape[0], rows, self._points, self._measures, grain=self._grain)
        worst, largest = self._run.download(self._measures).reshape(self._batch, -1, 2).max(axis=1).T
        with np.errstate(all="ignore"):
            return find_suspects(worst / largest, rounding)


class SimdEngine(Engine):
    MAX_POINTS = kernels.SIMD_MAX_POINTS

    def __init__(self, batch: int, points: int, dtype: type, run: Launcher, allocate: Callable) -> None:
        super().__init__(batch, points, dtype, run, allocate)
        padded = ceil_div(points, kernels.SIMD_PADDING) * kernels.SIMD_PADDING
        self._state = allocate((batch, kernels.SIMD_ROWS, padded), dtype)
        self._asymmetries = allocate(batch, dtype)
        self._unchecked = allocate((batch, points - 1, 2), wp.int32)
        self._host_asymmetries = self._asymmetries.numpy()
        self._kernel = kernels.simd_prim_kernel(dtype)
        run.load(self._kernel)

    def span(
        self, distances: wp.array, out_edges: wp.array, status: wp.array, asymmetries: wp.array | None = None
    ) -> None:
        if self._points <= kernels.SMALL_POINTS:
            threads, together = ceil_div(self._batch, _SMALL_GRAIN), min(kernels.SMALL_TREES, self._batch)
        else:
            threads = min(get_num_threads(), max(self._batch * self._points**2 // _THREAD_GRAIN, 1))
            together = 2 if self._batch >= 2 * threads else 1
        arguments = (distances, together, self._state, out_edges, asymmetries, status)
        self._run.workers(self._kernel, min(self._batch // together, threads), *arguments)

    def check_and_span(
        self, name: str, distances: wp.array, rounding: str, out_edges: wp.array, status: wp.array
    ) -> None:
        # One pass over memory both measures and spans, so the edges wait in scratch until the check passes.
        self.span(distances, self._unchecked, status, self._asymmetries)
        self._require_symmetric(name, distances, rounding, find_suspects(self._host_asymmetries, rounding))
        ctypes.memmove(out_edges.ptr, self._unchecked.ptr, self._unchecked.capacity)


ENGINES: dict[Backend, type[Engine]] = by_backend(ReferenceEngine, ThreadEngine, SimdEngine)
