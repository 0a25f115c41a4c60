"""H1 persistence of distance matrices and point clouds: the loops of their Vietoris-Rips complexes.

gudhi's fork of Ripser does the reduction. It is given each edge's rank in place of its length, so that every
birth and death names one edge, ties are broken as for H0, and FP32 loses nothing.
"""

from collections import deque
from collections.abc import Callable
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpt._limits import Limit
from dpt._reference.persistence import scale_cloud, total_order
from dpt._runtime.threads import get_num_threads, run_on_threads
from dpt.contracts import ContractError
from dpt.persistence._arrays import as_exact_floats, sort_stably
from dpt.persistence._symmetry import require_symmetric

Edges = NDArray[np.int64]


@lru_cache(maxsize=2)
def _above_diagonal(points: int) -> NDArray[np.bool_]:
    return ~np.tri(points, dtype=bool)


def _find_loops(lengths: NDArray, points: int) -> Edges:
    """Return the bars (K, 2, 2), longest first. `lengths` are those of i < j, in order of (i, j)."""
    try:
        from gudhi.sklearn.rips_persistence import RipsPersistence
    except ModuleNotFoundError as error:
        raise ImportError("H1 persistence needs the extra 'loops': install dpt-xray[loops]") from error
    order = sort_stably(total_order(lengths))
    ranks, matrix = np.empty(len(order), np.float32), np.zeros((points, points), np.float32)
    ranks[order] = np.arange(1, len(order) + 1)
    matrix[_above_diagonal(points)] = ranks
    matrix += matrix.T
    rips = RipsPersistence(1, input_type="full distance matrix", homology_coeff_field=2)
    (diagram,) = rips.fit([matrix]).transform([matrix])
    bars = order[diagram[np.argsort(diagram[:, 0])].astype(np.int64) - 1]
    bars = bars[lengths[bars[:, 0]] < lengths[bars[:, 1]]]
    births, deaths = lengths[bars].astype(np.float64).T
    bars = bars[np.argsort(births - deaths, kind="stable")]
    row_starts = np.concatenate([[0], np.cumsum(np.arange(points - 1, 1, -1))])
    i = np.searchsorted(row_starts, bars, side="right") - 1
    return np.stack([i, bars - row_starts[i] + i + 1], axis=-1)


def _find_all(batch: NDArray, measure: Callable[[NDArray], NDArray]) -> list[Edges]:
    """Return the bars of each item, from the lengths of its edges. gudhi lets threads run side by side."""
    found, waiting = [np.empty((0, 2, 2), np.int64)] * len(batch), iter(range(len(batch)))

    def work(thread: int) -> None:
        for item in waiting:
            found[item] = _find_loops(measure(batch[item]), batch.shape[1])

    # A loop needs four points. Using up the items that wait cancels them.
    if len(batch) and batch.shape[1] >= 4:
        run_on_threads(work, min(get_num_threads(), len(batch)), cancel=lambda: deque(waiting, 0).clear())
    return found


def require_matrices(name: str, shape: tuple[int, ...]) -> None:
    if len(shape) not in (2, 3) or shape[-1] != shape[-2]:
        raise ContractError(f"{name} has shape {shape}; shape (N, N) or (B, N, N) is needed")
    Limit.LOOP_POINTS.check(shape[-1], name, "pass a sample of them")


def matrix_loops(name: str, matrices: NDArray, rounding: str, validate: bool) -> list[Edges]:
    """Return the bars of (B, N, N) matrices called `name`, whose values were once of the type `rounding`."""
    points = matrices.shape[-1]
    for item, matrix in enumerate(matrices if validate and points else ()):
        require_symmetric(name, item, matrix, rounding)
    return _find_all(matrices, lambda matrix: matrix[_above_diagonal(points)])


def cloud_loops(clouds: NDArray, cosine: bool) -> list[Edges]:
    """Return the bars of (B, N, d) clouds, whose distances are compared as their own type would hold them."""
    from scipy.spatial.distance import pdist

    def measure(cloud: NDArray) -> NDArray:
        scaled = scale_cloud(cloud, cosine, exponent=0)
        return (pdist(scaled, "sqeuclidean") if cosine else pdist(scaled)).astype(cloud.dtype)

    return _find_all(clouds, measure)


def h1_edges(distances: ArrayLike, *, validate: bool = True) -> Edges | list[Edges]:
    """Return the edges at which the loops of a distance matrix are born and die. Needs the extra `loops`.

    Args:
        distances: (N, N), or (B, N, N) for a list of results. The rules are those of `h0_edges`.
        validate: Refuse NaN, and asymmetry beyond rounding.

    Returns:
        (K, 2, 2): each bar's birth edge and death edge, with i < j. The longest bar comes first, and bars of
        no length are left out.
    """
    require_matrices("distances", np.shape(distances))
    matrices = as_exact_floats("distances", distances)
    rounding = "float16" if getattr(distances, "dtype", None) == np.float16 else matrices.dtype.name
    loops = matrix_loops("distances", matrices[None] if matrices.ndim == 2 else matrices, rounding, validate)
    return loops[0] if matrices.ndim == 2 else loops
