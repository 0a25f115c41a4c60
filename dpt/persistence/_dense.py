"""H0 persistence of distance matrices: the edges of their minimum spanning trees."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import warp as wp
from numpy.typing import ArrayLike, NDArray

from dpt._arguments import MAX_ELEMENTS, instance_of, one_of, whole_number
from dpt._runtime.buffers import STORAGE
from dpt._runtime.devices import DeviceLike, resolve_device
from dpt.backends import Backend, Formula, Precision
from dpt.backends._table import choose
from dpt.contracts import ContractError
from dpt.persistence._arrays import as_exact_floats
from dpt.persistence._dense_engines import ENGINES
from dpt.persistence._trees import TreeWorkspace


class H0Workspace(TreeWorkspace):
    """The scratch for `h0_edges`, linear in batch times points. Made by `prepare_h0`.

    Attributes:
        batch: The number of matrices, B.
        points: The size of each, N.
        dtype: The Warp type of the distances.
    """

    _FAULTS = ("distances holds NaN",)

    def __init__(self, batch: int, points: int, dtype: type, *where: Any) -> None:
        super().__init__(*where)
        self.batch, self.points, self._width, self.dtype = batch, points, points, dtype
        if batch and points > 1:
            self._engine = ENGINES[self.backend](batch, points, dtype, self._run, self._scratch)

    def _span(self, name: str, values: wp.array, edges: wp.array, validate: bool, rounding: str) -> None:
        if edges.size and validate:
            self._engine.check_and_span(name, values, rounding, edges, self._immediate)
        elif edges.size:
            self._engine.span(values, edges, self._collected)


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
        most = ENGINES[offer].MAX_POINTS
        return f"it takes at most {most:,} points" if points > most else None

    choice = choose([Formula.H0_EDGES], storage, on_cuda=resolved.is_cuda, forced=backend, limits=limits)
    return H0Workspace(batch, points, STORAGE[storage], resolved, stream, choice)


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
    instance_of("workspace", workspace, H0Workspace)
    workspace._refuse_tape("h0_edges")
    workspace._span_buffers("distances", distances, out_edges, stream, validate)


def batch_and_points(name: str, shape: Sequence[int]) -> tuple[int, int]:
    if len(shape) != 3 or shape[1] != shape[2]:
        raise ContractError(f"{name} has shape {tuple(shape)}; shape (B, N, N) is needed")
    return shape[0], shape[1]


@functools.lru_cache(maxsize=8)
def _host_workspace(thread: int, batch: int, points: int, dtype: np.dtype) -> H0Workspace:
    """Keyed by thread, because a workspace serves one call at a time."""
    return prepare_h0(batch, points, precision=dtype.name, device="cpu")


def h0_batched(
    distances: ArrayLike | None = None, *, validate: bool = True, d: ArrayLike | None = None
) -> NDArray[np.uint32]:
    """Return the edges of `h0_edges`, (B, N - 1, 2), for NumPy matrices (B, N, N).

    It runs on the CPU, where the matrices are. Types that FP32 cannot hold are compared in FP64.
    `d` is persist0's name for `distances`.
    """
    given = d if distances is None else distances
    if given is None or (distances is not None and d is not None):
        raise ContractError("the matrices are needed once: as distances, or under persist0's name d")
    matrices = as_exact_floats("distances", given)
    batch, points = batch_and_points("distances", matrices.shape)
    workspace = _host_workspace(threading.get_ident(), batch, points, matrices.dtype)
    rounding = "float16" if getattr(given, "dtype", None) == np.float16 else workspace.dtype.__name__
    return workspace._span_array("distances", matrices, validate, rounding)
