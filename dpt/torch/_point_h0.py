"""The H0 deaths of point clouds as tensors, and a loss that matches them to a reference."""

import torch
from torch import Tensor

from dpt._arguments import flag, one_of
from dpt.persistence import prepare_h0_points
from dpt.persistence._points import METRICS, require_clouds
from dpt.torch._dense_h0 import BarsLoss, as_floating, mean_or_zero, span
from dpt.torch._indices import empty_edges, index_op


@index_op("h0_point_edges", empty_edges, batched=True)
def _find_edges(points: Tensor, name: str, metric: str, validate: bool) -> Tensor:
    return span(points, name, validate, prepare_h0_points, *points.shape, metric=metric)


def _norms(vectors: Tensor, extreme: bool) -> Tensor:
    """Return the lengths of FP64 vectors, with derivatives of 0 at 0. `extreme` squares may overflow."""
    if extreme:
        # A power of two changes no rounding.
        scales = vectors.detach().abs().amax(-1).log2().floor().clamp(-1000, 1000).exp2()
        return scales * _norms(vectors / scales[..., None], False)
    # torch's own norm has no second derivative at 0. This floor's root is 0 in FP32, and after scaling.
    return torch.linalg.vecdot(vectors, vectors).clamp(min=1e-300).sqrt()


def measure_edges(points: Tensor, idx: Tensor, metric: str) -> Tensor:
    """Return the lengths (B, K), of at least FP32, of edges (B, K, 2) between points (B, N, d)."""
    batch, count = points.shape[:2]
    clouds, extreme = points.flatten(0, 1), points.dtype == torch.float64
    if metric == "cosine":
        norms = _norms(clouds.double(), extreme).masked_fill(~clouds.any(-1), 1.0)
        clouds = clouds / norms[:, None]
    rows = idx + torch.arange(batch, device=idx.device)[:, None, None] * count
    # The edges were put in order by their lengths in FP64, which autocast also leaves alone.
    one, other = (clouds.index_select(0, ends.flatten()) for ends in rows.unbind(2))
    gaps = one.double().sub_(other.double()).unflatten(0, idx.shape[:2])
    # Half the squared chord is one minus the cosine, without its cancellation at small angles.
    lengths = gaps.square().sum(-1) / 2 if metric == "cosine" else _norms(gaps, extreme)
    return lengths.to(torch.promote_types(points.dtype, torch.float32))


def _persistence(name: str, points: Tensor, metric: str, validate: bool) -> tuple[Tensor, Tensor]:
    points = as_floating(name, points)
    require_clouds(name, points.shape)
    idx = _find_edges(points.detach(), name, metric, validate)
    return idx, measure_edges(points, idx, metric)


def h0_point_persistence(
    points: Tensor, *, metric: str = "euclidean", validate: bool = True
) -> tuple[Tensor, Tensor]:
    """Return the edges at which the H0 bars of each cloud die, and their lengths, in memory linear in N.

    Args:
        points: (B, N, d), of any real type and strides. FP64 and integers are compared in FP64.
        metric: "euclidean", or "cosine": one minus the cosine of the angle between two points.
        validate: Refuse NaN, infinities and, under cosine, zero vectors. False saves a GPU a synchronisation.

    Returns:
        `idx`, int64 (B, N - 1, 2), as from `dpt.persistence.h0_point_edges`; and `deaths`, (B, N - 1) and at
        least FP32, the ascending distances between those points. They carry gradients, which are 0 for an
        edge between equal points. Both are on the device of `points`.
    """
    return _persistence("points", points, one_of("metric", metric, METRICS), flag("validate", validate))


class TopoH0PointLoss(BarsLoss):
    """`TopoH0Loss` for point clouds: the mean squared difference between their sorted H0 deaths.

    Args:
        top_k: Compare only this many of the largest deaths. None, or more than N - 1, compares all.
        metric: "euclidean" or "cosine", for both batches.
        validate: As for `h0_point_persistence`.
    """

    def __init__(self, top_k: int | None = None, *, metric: str = "euclidean", validate: bool = True) -> None:
        super().__init__(top_k, validate=validate)
        self.metric = one_of("metric", metric, METRICS)

    def forward(self, points_live: Tensor, points_ref: Tensor) -> Tensor:
        """Return the loss, a scalar of at least FP32. It is 0 when there are no bars.

        Args:
            points_live: (B, N, d), or (1, N, d) to compare one cloud with every reference.
            points_ref: (B, N, d) or (1, N, d), with a d of its own. It gets no gradient. Its N may differ
                when both have at least `top_k` bars.
        """
        return mean_or_zero(self._square_gaps("points", points_live, points_ref))

    def _lengths(self, name: str, batch: Tensor) -> Tensor:
        return _persistence(name, batch, self.metric, self.validate)[1].flip(1)[:, : self.top_k]
