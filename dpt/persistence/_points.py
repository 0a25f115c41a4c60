"""H0 persistence of point clouds: their minimum spanning trees, with no distance matrix."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import warp as wp
from numpy.typing import ArrayLike, NDArray

from dpt._arguments import MAX_ELEMENTS, instance_of, one_of, whole_number
from dpt._runtime.buffers import STORAGE, flat
from dpt._runtime.devices import DeviceLike, resolve_device
from dpt.backends import Backend, Formula, Precision
from dpt.backends._names import by_backend
from dpt.backends._table import choose
from dpt.contracts import ContractError
from dpt.kernels.h0_prim import SMALL_POINTS
from dpt.persistence import _point_engines as engines
from dpt.persistence._arrays import as_exact_floats, lend
from dpt.persistence._point_engines import Clouds
from dpt.persistence._trees import TreeWorkspace

METRICS = ("euclidean", "cosine")
_ENGINES: dict[str, dict[Backend, type[engines.Engine]]] = {
    "prim": by_backend(engines.ReferenceEngine, engines.ThreadPrim, engines.SimdPrim),
    "boruvka": by_backend(engines.ReferenceEngine, engines.ThreadBoruvka, engines.SimdBoruvka),
}
# Half of what kernels can index, since the tree's runs of slots are powers of two.
_MOST_COORDINATES = MAX_ELEMENTS // 2
# The scaling of the points leaves room for the sum of this many squares.
_MOST_DIMENSIONS = 1 << 22
# Where Borůvka's method overtakes Prim's on Gaussian clouds, which fill their dimensions and so are the k-d
# tree's worst ordinary case: at this many points, up to this many dimensions, and by this factor later for
# each further one. `examples/benchmarks/point_persistence.py --only methods` measures them.
_SIMD_CROSSOVER = (5000, 4, 1.65)
_THREAD_CROSSOVER = (800, 3, 1.3)
# Not measured: Prim's method gives a cloud one block, so a few large clouds would leave most of a GPU idle.
_CUDA_FEW_CLOUDS, _CUDA_LARGE_CLOUD = 16, 4096


class H0PointsWorkspace(TreeWorkspace):
    """The scratch for `h0_point_edges`, linear in the size of the clouds. Made by `prepare_h0_points`.

    Attributes:
        batch: The number of clouds, B.
        points: The points in each, N.
        dimensions: The coordinates of each point, d.
        metric: "euclidean" or "cosine".
        method: "prim" or "boruvka".
        dtype: The Warp type of the points.
    """

    _FAULTS = ("points holds NaN or an infinity", "points holds a zero vector, which has no cosine distance")

    def __init__(self, clouds: Clouds, method: str, *where: Any) -> None:
        super().__init__(*where)
        self.batch, self.points = clouds.batch, clouds.points
        self.dimensions = self._width = clouds.dimensions
        self.metric, self.method, self.dtype = METRICS[clouds.cosine], method, clouds.dtype
        if clouds.batch and clouds.points > 1:
            engine = _ENGINES[method][self.backend]
            if engine is engines.SimdPrim and clouds.points <= SMALL_POINTS and not clouds.cosine:
                engine = engines.SmallPrim
            self._engine = engine(clouds, self._run, self._scratch)

    def _span(self, name: str, values: wp.array, edges: wp.array, validate: bool, rounding: str) -> None:
        status = self._status(validate)
        if edges.size:
            if self._engine.span_at_once(values, edges):
                return
            self._engine.survey(flat(values), status)
        # No kernel looks at clouds of one point.
        if validate and values.size and (not edges.size or self._take(status)):
            require_distances(name, self._run.download(values), self.metric)
        if edges.size:
            self._engine.span(flat(values), edges)


def require_distances(name: str, clouds: NDArray, metric: str) -> None:
    """Raise `ContractError` for the first point of (B, N, d) that has no distances."""
    faulty = ~np.isfinite(clouds)
    if faulty.any():
        item, point, axis = np.unravel_index(faulty.argmax(), clouds.shape)
        value = "NaN" if np.isnan(clouds[item, point, axis]) else clouds[item, point, axis]
        raise ContractError(f"{name}[{item}, {point}, {axis}] is {value}; finite coordinates are needed")
    if metric == "cosine" and (zero := ~clouds.any(axis=2)).any():
        item, point = np.unravel_index(zero.argmax(), zero.shape)
        raise ContractError(f"{name}[{item}, {point}] is a zero vector; the cosine metric needs a direction")


def point_method(backend: Backend, batch: int, points: int, dimensions: int) -> str:
    """Return "prim" or "boruvka", whichever finds the spanning trees of such clouds sooner."""
    if backend is Backend.CUDA and batch < _CUDA_FEW_CLOUDS and points > _CUDA_LARGE_CLOUD:
        return "boruvka"
    least, few_dimensions, factor = _SIMD_CROSSOVER if backend is Backend.SIMD else _THREAD_CROSSOVER
    overtaken = points > least and math.log(points / least, factor) > dimensions - few_dimensions
    return "boruvka" if overtaken else "prim"


def prepare_h0_points(
    batch: int,
    points: int,
    dimensions: int,
    *,
    metric: str = "euclidean",
    method: str | None = None,
    precision: Precision | str = "float32",
    device: DeviceLike = None,
    stream: wp.Stream | None = None,
    backend: Backend | str | None = None,
) -> H0PointsWorkspace:
    """Choose a back end and a method, load their kernels and allocate the scratch for `h0_point_edges`.

    Args:
        batch: The number of clouds, B.
        points: The points in each cloud, N.
        dimensions: The coordinates of each point, d.
        metric: "euclidean", or "cosine": one minus the cosine of the angle between two points.
        method: Forces "prim", which computes every distance, or "boruvka", which searches a k-d tree.
            None takes the one that was measured faster at these sizes. Their edges are the same.
        precision: "float32" or "float64": the type of the points, in which distances are compared.
        device: Where the buffers are. None is CUDA when present, else the CPU.
        stream: The CUDA stream for all calls. None is the device's current stream.
        backend: Forces a back end. None takes the first that accepts.
    """
    storage = one_of("precision", precision, Precision)
    clouds = Clouds(
        whole_number("batch", batch, least=0),
        whole_number("points", points, least=0),
        whole_number("dimensions", dimensions, most=_MOST_DIMENSIONS),
        STORAGE[storage],
        one_of("metric", metric, METRICS) == "cosine",
    )
    if (coordinates := clouds.batch * clouds.slots * clouds.dimensions) > _MOST_COORDINATES:
        raise ContractError(
            f"the padded clouds have {coordinates:,} coordinates; the limit is {_MOST_COORDINATES:,}"
        )
    resolved = resolve_device(device, stream, backend)
    choice = choose([Formula.H0_POINT_EDGES], storage, on_cuda=resolved.is_cuda, forced=backend)
    if method is None:
        method = point_method(choice.backend, clouds.batch, clouds.points, clouds.dimensions)
    return H0PointsWorkspace(clouds, one_of("method", method, _ENGINES), resolved, stream, choice)


def h0_point_edges(
    points: wp.array,
    *,
    workspace: H0PointsWorkspace,
    out_edges: wp.array,
    stream: wp.Stream | None = None,
    validate: bool = True,
) -> None:
    """Find the edges at which the H0 bars of each cloud die: its minimum spanning tree.

    Edges have i < j and ascend in (distance, i, j), which also breaks every tie, as in `h0_edges`. Back
    ends may differ only where two distances tie within rounding.

    Args:
        points: (B, N, d), finite, of any scale. Points may repeat.
        workspace: From `prepare_h0_points`.
        out_edges: int32 or uint32, (B, N - 1, 2). Empty when N is 0 or 1.
        stream: None, or the workspace's stream.
        validate: Refuse NaN, infinities and, under cosine, zero vectors before writing. Without it the
            call does not synchronise, and those give indices in range and a fault for
            `workspace.check_status()`.
    """
    instance_of("workspace", workspace, H0PointsWorkspace)
    workspace._refuse_tape("h0_point_edges")
    workspace._span_buffers("points", points, out_edges, stream, validate)


def require_clouds(name: str, shape: Sequence[int]) -> None:
    if len(shape) != 3 or shape[2] < 1:
        hint = f", so pass one cloud as {name}[None]" if len(shape) == 2 else ", with d at least 1"
        raise ContractError(f"{name} has shape {tuple(shape)}; shape (B, N, d) is needed{hint}")


def h0_points(
    points: ArrayLike,
    *,
    metric: str = "euclidean",
    method: str | None = None,
    validate: bool = True,
    device: DeviceLike = None,
    backend: Backend | str | None = None,
) -> NDArray[np.uint32]:
    """Return the edges of `h0_point_edges`, (B, N - 1, 2), for NumPy clouds (B, N, d).

    Types that FP32 cannot hold are compared in FP64. The options are those of `prepare_h0_points`.
    """
    clouds = as_exact_floats("points", points)
    require_clouds("points", clouds.shape)
    with lend(
        clouds, prepare_h0_points, *clouds.shape, metric=metric, method=method, device=device, backend=backend
    ) as workspace:
        return workspace._span_array("points", clouds, validate, clouds.dtype.name)
