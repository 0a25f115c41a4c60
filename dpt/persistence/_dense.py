"""H0 persistence of distance matrices: the edges of their minimum spanning trees."""

import functools
import threading
from collections.abc import Sequence

import numpy as np
import warp as wp
from numpy.typing import ArrayLike, NDArray

from dpt._arguments import MAX_ELEMENTS, ceil_div, flag, one_of, whole_number
from dpt._reference.persistence import spanning_tree
from dpt._runtime.buffers import STORAGE, Buffer
from dpt._runtime.devices import DeviceLike, resolve_device
from dpt._runtime.threads import get_num_threads
from dpt._runtime.workspace import Workspace, require_workspace
from dpt.backends import Backend, Choice, Formula, Precision
from dpt.backends._table import choose
from dpt.contracts import ContractError
from dpt.kernels.h0_prim import (
    SIMD_MOST_POINTS,
    SIMD_PADDING,
    SIMD_ROWS,
    prim_kernel,
    simd_prim_kernel,
    sort_edges,
)
from dpt.kernels.h0_symmetry import symmetry_kernel
from dpt.persistence._arrays import real_array
from dpt.persistence._symmetry import require_symmetric, suspects

# Matrix entries that make it worth waking another thread.
_THREAD_GRAIN = 1 << 17


class H0Workspace(Workspace):
    """The scratch for `h0_edges`, linear in batch times points. Made by `prepare_h0`.

    Attributes:
        batch: The number of matrices, B.
        points: The size of each, N.
        dtype: The Warp type of the distances.
    """

    _FAULTS = ("distances holds NaN",)

    def __init__(
        self,
        batch: int,
        points: int,
        precision: Precision,
        device: wp.Device,
        stream: wp.Stream | None,
        choice: Choice,
    ) -> None:
        super().__init__(device, stream, choice)
        self.batch = batch
        self.points = points
        self.dtype = dtype = STORAGE[precision]
        self._precision = precision
        self._edges = batch * max(points - 1, 0)
        if not self._edges or self.backend is Backend.REFERENCE:
            return
        if self.backend is Backend.SIMD:
            padded = ceil_div(points, SIMD_PADDING) * SIMD_PADDING
            self._state = self._scratch((batch, SIMD_ROWS, padded), dtype)
            self._measures = self._scratch((batch, 1, 2), dtype)
            self._unchecked = self._scratch((batch, points - 1, 2), wp.int32)
            self._run.load(simd_prim_kernel(dtype))
            return
        self._keys = self._scratch((batch, points), wp.int64)
        self._nearest = self._scratch((batch, points), wp.int32)
        self._tree = self._scratch((batch, points - 1), wp.vec2l)
        self._measures = self._scratch((batch * points, 2), dtype)
        self._grain = 1 + _THREAD_GRAIN // points
        # Few sizes, because each is compiled apart. Lanes stride, so any size is right for any N.
        self._lanes = 64 if points <= 128 else 256
        self._run.load(prim_kernel(dtype), self._lanes)
        self._run.load(sort_edges)

    def _rows(self, distances: wp.array) -> wp.array:
        """View the batch as (B * N, N), since Warp's 32-bit strides cannot span a large matrix."""
        return distances.reshape((self.batch * self.points, self.points))

    def _require_symmetric(self, name: str, distances: wp.array, rounding: str) -> None:
        """Judge the measures that a kernel has just taken. The reference looks at every matrix."""
        with self._run.scope():
            items: Sequence[int] = range(self.batch)
            if self.backend is not Backend.REFERENCE:
                items = suspects(self._measures.numpy().reshape(self.batch, -1, 2), rounding)
            for item in items:
                matrix = self._rows(distances)[item * self.points : (item + 1) * self.points]
                require_symmetric(name, item, matrix.numpy(), rounding)

    def _span_checked(self, name: str, distances: wp.array, out_edges: wp.array, rounding: str) -> None:
        if self.backend is Backend.SIMD:
            # One pass over memory both measures and spans, so the edges wait in scratch for the verdict.
            self._span_simd(distances, self._unchecked, self._measures, self._immediate)
            self._require_symmetric(name, distances, rounding)
            wp.copy(out_edges, self._unchecked)
            return
        if self.backend is not Backend.REFERENCE:
            kernel, rows = symmetry_kernel(self.dtype), self._rows(distances)
            self._run.each(kernel, rows.shape[0], rows, self.points, self._measures, grain=self._grain)
        self._require_symmetric(name, distances, rounding)
        self._span(distances, out_edges, self._immediate)

    def _span(self, distances: wp.array, out_edges: wp.array, status: wp.array) -> None:
        if self.backend is Backend.SIMD:
            self._span_simd(distances, out_edges, None, status)
        elif self.backend is Backend.REFERENCE:
            matrices = distances.numpy()
            out_edges.numpy()[:] = [spanning_tree(matrix) for matrix in matrices]
            status.numpy()[0] |= np.isnan(matrices[:, ~np.eye(self.points, dtype=bool)]).any()
        else:
            state = (self.points, self._keys, self._nearest, self._tree, status)
            self._run.blocks(prim_kernel(self.dtype), self.batch, self._lanes, self._rows(distances), *state)
            self._run.each(sort_edges, self._edges, self._tree, self.points - 1, out_edges, grain=self._grain)

    def _span_simd(
        self, distances: wp.array, out_edges: wp.array, measures: wp.array | None, status: wp.array
    ) -> None:
        threads = min(get_num_threads(), max(self.batch * self.points**2 // _THREAD_GRAIN, 1))
        together = 2 if self.batch >= 2 * threads else 1
        arguments = (distances, together, self._state, out_edges, measures, status)
        self._run.workers(simd_prim_kernel(self.dtype), min(self.batch // together, threads), *arguments)


def prepare_h0(
    batch: int,
    points: int,
    *,
    precision: Precision | str = "float32",
    device: DeviceLike = None,
    stream: wp.Stream | None = None,
    backend: Backend | str | None = None,
) -> H0Workspace:
    """Choose a back end, load its kernels and allocate the scratch for `h0_edges`.

    Args:
        batch: The number of matrices, B.
        points: The size of each matrix, N.
        precision: "float32" or "float64": the type of the distances, in which they are compared.
        device: Where the buffers are. None is CUDA when present, else the CPU.
        stream: The CUDA stream for all calls. None is the device's current stream.
        backend: Forces a back end. None takes the first that accepts.
    """
    batch, points = whole_number("batch", batch, least=0), whole_number("points", points, least=0)
    if batch * points > MAX_ELEMENTS:
        raise ContractError(f"batch times points is {batch * points:,}; the limit is {MAX_ELEMENTS:,}")
    storage = one_of("precision", precision, Precision)
    resolved = resolve_device(device, stream, backend)

    def limits(offer: Backend) -> str | None:
        too_many = offer is Backend.SIMD and points > SIMD_MOST_POINTS
        return f"it takes at most {SIMD_MOST_POINTS:,} points" if too_many else None

    choice = choose([Formula.H0_EDGES], storage, on_cuda=resolved.is_cuda, forced=backend, limits=limits)
    return H0Workspace(batch, points, storage, resolved, stream, choice)


def h0_edges(
    distances: wp.array,
    *,
    workspace: H0Workspace,
    out_edges: wp.array,
    stream: wp.Stream | None = None,
    validate: bool = True,
) -> None:
    """Find the edges at which the H0 bars of each distance matrix die: its minimum spanning tree.

    Edges have i < j and ascend in (distances[b, i, j], i, j), with IEEE total order on the value. The
    same order breaks every tie, so all back ends give the same edges.

    Args:
        distances: (B, N, N), symmetric. The diagonal is ignored; infinite and negative values are allowed.
        workspace: From `prepare_h0`.
        out_edges: int32 or uint32, (B, N - 1, 2). Empty when N is 0 or 1.
        stream: None, or the workspace's stream.
        validate: Refuse NaN, and asymmetry beyond rounding, before writing. Without it the call does
            not synchronise, and a NaN that it meets gives indices in range and a fault for
            `workspace.check_status()`.
    """
    require_workspace(workspace, H0Workspace)
    find_edges("distances", distances, workspace, out_edges, stream, validate, workspace._precision)


def find_edges(
    name: str,
    distances: wp.array,
    workspace: H0Workspace,
    out_edges: wp.array,
    stream: wp.Stream | None,
    validate: bool,
    rounding: str,
) -> None:
    """`h0_edges` for an argument called `name`, whose values were once stored in the type `rounding`."""
    batch, points = workspace.batch, workspace.points
    unsigned = getattr(out_edges, "dtype", None) is wp.uint32
    workspace._refuse_tape("h0_edges")
    workspace._check_call(
        stream,
        [Buffer(name, distances, workspace.dtype, [(batch, points, points)])],
        [
            Buffer(
                "out_edges", out_edges, wp.uint32 if unsigned else wp.int32, [(batch, max(points - 1, 0), 2)]
            )
        ],
    )
    flag("validate", validate)
    if not workspace._edges:
        return
    edges = out_edges.view(wp.int32) if unsigned else out_edges
    if validate:
        workspace._span_checked(name, distances, edges, rounding)
    else:
        workspace._span(distances, edges, workspace._collected)


def batch_and_points(name: str, shape: Sequence[int]) -> tuple[int, int]:
    if len(shape) != 3 or shape[1] != shape[2]:
        raise ContractError(f"{name} has shape {tuple(shape)}; shape (B, N, N) is needed")
    return shape[0], shape[1]


@functools.lru_cache(maxsize=8)
def _host_workspace(thread: int, batch: int, points: int, precision: str) -> H0Workspace:
    """Keyed by thread, because a workspace serves one call at a time."""
    return prepare_h0(batch, points, precision=precision, device="cpu")


def h0_batched(distances: ArrayLike, *, validate: bool = True) -> NDArray[np.uint32]:
    """Return the edges of `h0_edges`, (B, N - 1, 2), for NumPy matrices (B, N, N).

    It runs on the CPU, where the matrices are. Types that FP32 cannot hold are compared in FP64.
    """
    matrices = real_array("distances", distances)
    batch, points = batch_and_points("distances", matrices.shape)
    edges = np.empty((batch, max(points - 1, 0), 2), np.int32)
    if edges.size:
        workspace = _host_workspace(threading.get_ident(), batch, points, matrices.dtype.name)
        rounding = "float16" if getattr(distances, "dtype", None) == np.float16 else workspace._precision
        shared = wp.array(ptr=matrices.ctypes.data, shape=matrices.shape, dtype=workspace.dtype, device="cpu")
        out_edges = wp.array(ptr=edges.ctypes.data, shape=edges.shape, dtype=wp.int32, device="cpu")
        find_edges("distances", shared, workspace, out_edges, None, validate, rounding)
    return edges.view(np.uint32)
