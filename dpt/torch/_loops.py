"""The H1 bars of distance matrices and point clouds as tensors, and losses that match them to a reference."""

import torch
from torch import Tensor

from dpt._arguments import flag, one_of
from dpt._limits import Limit
from dpt.persistence._loops import cloud_loops, matrix_loops, require_matrices
from dpt.persistence._points import METRICS, require_clouds, require_distances
from dpt.torch._bridge import refuse_capture
from dpt.torch._dense_h0 import BarsLoss, as_floating, describe_rounding, gather_entries, mean_or_zero
from dpt.torch._indices import index_op
from dpt.torch._point_h0 import measure_edges

Bars = tuple[Tensor, Tensor, Tensor]


def _empty_loops(values: Tensor, *options: object) -> Tensor:
    bars = torch.library.get_ctx().new_dynamic_size()
    return values.new_empty((values.shape[0], bars, 2, 2), dtype=torch.int64)


@index_op("h1_edges", _empty_loops, waits=True)
def _find_loops(values: Tensor, name: str, metric: str | None, most: int | None, validate: bool) -> Tensor:
    """Return the `most` longest bars of each matrix, or of each cloud under a `metric`, padded with -1."""
    refuse_capture("H1 persistence", values)
    host = values.to("cpu", torch.promote_types(values.dtype, torch.float32)).numpy()
    if metric is None:
        loops = matrix_loops(name, host, describe_rounding(values), validate)
    else:
        if validate:
            require_distances(name, host, metric)
        loops = cloud_loops(host, metric == "cosine")
    edges = torch.full((len(loops), max((len(bars[:most]) for bars in loops), default=0), 2, 2), -1)
    for row, bars in zip(edges, loops, strict=True):
        row[: len(bars)] = torch.from_numpy(bars[:most])
    return edges.to(values.device)


def _find_bars(name: str, given: Tensor, metric: str | None, most: int | None, validate: bool) -> Bars:
    """Return the edges, births and deaths of a batch. Where edges are -1, the values mean nothing."""
    # Sizes come first, because converting integers would take memory.
    if isinstance(given, Tensor) and metric is None:
        require_matrices(name, tuple(given.shape))
    elif isinstance(given, Tensor):
        require_clouds(name, given.shape if given.ndim != 2 else (1, *given.shape))
        Limit.LOOP_POINTS.check(given.shape[-2], name, "pass a sample of them")
    values = as_floating(name, given)
    if given.ndim == 2:
        given, values = given[None], values[None]
    idx = _find_loops(values.detach(), name, metric, most, flag("validate", validate))
    births, deaths = (
        gather_entries(given, edges) if metric is None else measure_edges(values, edges, metric)
        for edges in idx.clamp(min=0).unbind(2)
    )
    return idx, births, deaths


def _unpad(bars: Bars, given: Tensor) -> Bars | list[Bars]:
    counts = (bars[0][:, :, 0, 0] >= 0).sum(1).tolist()
    items = [(i[:count], b[:count], d[:count]) for count, i, b, d in zip(counts, *bars, strict=True)]
    return items[0] if given.ndim == 2 else items


def h1_persistence(D: Tensor, *, validate: bool = True) -> Bars | list[Bars]:
    """Return the loops of a distance matrix, longest first. Needs the extra `loops`, and runs on the CPU.

    Args:
        D: (N, N), or (B, N, N) for a list of results. The rules are those of `h0_persistence`.
        validate: Refuse NaN, and asymmetry beyond rounding.

    Returns:
        `idx`, int64 (K, 2, 2): each bar's birth edge and death edge, with i < j; and `births` and `deaths`,
        each (K,): the values of `D` there, which carry gradients. Bars of no length are left out.
    """
    return _unpad(_find_bars("D", D, None, None, validate), D)


def h1_point_persistence(
    points: Tensor, *, metric: str = "euclidean", validate: bool = True
) -> Bars | list[Bars]:
    """Return `h1_persistence` of the distances between points, (N, d) or (B, N, d).

    The options are those of `h0_point_persistence`.
    """
    return _unpad(_find_bars("points", points, one_of("metric", metric, METRICS), None, validate), points)


class _LoopsLoss(BarsLoss):
    metric: str | None = None

    def _lengths(self, name: str, batch: Tensor) -> Tensor:
        idx, births, deaths = _find_bars(name, batch, self.metric, self.top_k, self.validate)
        dtype = torch.promote_types(deaths.dtype, torch.float32)
        return (deaths.to(dtype) - births.to(dtype)).masked_fill(idx[:, :, 0, 0] < 0, 0.0)


class TopoH1Loss(_LoopsLoss):
    """The squared differences between the sorted lengths of two matrices' loops, summed over the bars.

    A bar with no partner is compared with 0, so the loss is continuous as loops come and go.

    Args:
        top_k: Compare only this many of the longest bars. None compares all.
        validate: As for `h1_persistence`.
    """

    def forward(self, D_live: Tensor, D_ref: Tensor) -> Tensor:
        """Return the mean over the batch, of at least FP32. `D_ref` gets no gradient, and may have any N.

        Each is (N, N) or (B, N, N), and a batch of one is compared with every matrix of the other.
        """
        return mean_or_zero(self._square_gaps("D", D_live, D_ref, padded=True).sum(1))


class TopoH1PointLoss(_LoopsLoss):
    """`TopoH1Loss` for point clouds. The options are those of `TopoH0PointLoss`."""

    def __init__(self, top_k: int | None = None, *, metric: str = "euclidean", validate: bool = True) -> None:
        super().__init__(top_k, validate=validate)
        self.metric = one_of("metric", metric, METRICS)

    def forward(self, points_live: Tensor, points_ref: Tensor) -> Tensor:
        """Return the loss of clouds that are each (N, d) or (B, N, d), with an N and a d of their own."""
        return mean_or_zero(self._square_gaps("points", points_live, points_ref, padded=True).sum(1))
