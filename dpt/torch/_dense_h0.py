"""The H0 deaths of distance matrices as tensors, and a loss that matches them to a reference."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch.nn.functional import pad

from dpt._arguments import flag, whole_number
from dpt.contracts import ContractError
from dpt.persistence import prepare_h0
from dpt.persistence._dense import batch_and_points
from dpt.persistence._trees import TreeWorkspace
from dpt.torch._bridge import WorkspaceCache, borrow, can_check, require_tensor
from dpt.torch._indices import empty_edges, index_op, prepare_for

_workspaces: WorkspaceCache[TreeWorkspace] = WorkspaceCache(capacity=16)
_ROUNDING = {torch.float64: "float64", torch.float32: "float32", torch.float16: "float16"}


def span(
    values: torch.Tensor, name: str, validate: bool, prepare: Callable, *sizes: int, **options: str
) -> torch.Tensor:
    """Return the spanning trees of matrices or clouds, with the workspace that `prepare` makes."""
    edges = empty_edges(values, dtype=torch.int32)
    if values.numel():
        workspace, exact = prepare_for(values, _workspaces, prepare, *sizes, **options)
        buffers = borrow(exact, flat=False), borrow(edges, flat=False)
        workspace._span(name, *buffers, can_check(validate, values), describe_rounding(values))
    return edges.long()


@index_op("h0_edges", empty_edges, batched=True)
def _find_edges(D: torch.Tensor, name: str, validate: bool) -> torch.Tensor:
    return span(D, name, validate, prepare_h0, *D.shape[:2])


def describe_rounding(values: torch.Tensor) -> str:
    return _ROUNDING.get(values.dtype, "bfloat16")


def as_floating(name: str, values: torch.Tensor) -> torch.Tensor:
    """Return a checked tensor, in FP64 if it holds integers."""
    if isinstance(values, torch.Tensor) and not (values.is_floating_point() or values.is_complex()):
        values = values.double()
    require_tensor(name, values)
    return values


def gather_entries(D: torch.Tensor, idx: torch.Tensor) -> torch.Tensor:
    """Return the entries (B, K) of matrices (B, N, N) at edges (B, K, 2), in their own type."""
    (batch, points, _), (i, j) = D.shape, idx.unbind(2)
    if D.is_contiguous():
        return D.view(batch, points * points).gather(1, j.add(i, alpha=points))
    return D[torch.arange(batch, device=D.device)[:, None], i, j]


def _persistence(name: str, D: torch.Tensor, validate: bool) -> tuple[torch.Tensor, torch.Tensor]:
    values = as_floating(name, D)
    batch_and_points(name, D.shape)
    idx = _find_edges(values.detach(), name, flag("validate", validate))
    return idx, gather_entries(D, idx)


def h0_persistence(D: torch.Tensor, *, validate: bool = True) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the edges at which the H0 bars of each distance matrix die, and their lengths.

    Args:
        D: (B, N, N), symmetric, of any real type and strides. FP64 is compared in FP64.
        validate: Refuse NaN, and asymmetry beyond rounding. False saves a pass over `D`, and on a GPU
            a synchronisation.

    Returns:
        `idx`, int64 (B, N - 1, 2), as from `dpt.persistence.h0_edges`; and `deaths`, (B, N - 1), the
        ascending values `D[b, i, j]`, which carry gradients. Both are on the device of `D`.
    """
    return _persistence("D", D, validate)


class BarsLoss(torch.nn.Module, ABC):
    """Compares the longest bars of two batches, whatever those are made of."""

    def __init__(self, top_k: int | None = None, *, validate: bool = True) -> None:
        super().__init__()
        self.top_k = None if top_k is None else whole_number("top_k", top_k, most=2**63 - 1)
        self.validate = flag("validate", validate)

    @abstractmethod
    def _lengths(self, name: str, batch: torch.Tensor) -> torch.Tensor:
        """Return the `top_k` longest bars' lengths, (B, K) and descending, of the argument called `name`."""

    def _square_gaps(self, stem: str, *batches: torch.Tensor, padded: bool = False) -> torch.Tensor:
        """Return (B, K) for the arguments `stem`_live and `stem`_ref. A bar that is `padded` in is 0."""
        live, reference = map(self._lengths, (f"{stem}_live", f"{stem}_ref"), batches)
        shapes = [tuple(batch.shape) for batch in batches]
        if live.shape[0] != 1 and reference.shape[0] != 1 and reference.shape[0] != live.shape[0]:
            raise ContractError(f"{stem}_ref has shape {shapes[1]}; a batch of 1 or {len(live)} is needed")
        if padded:
            live, reference = pad(live, (0, reference.shape[1])), pad(reference, (0, live.shape[1]))
        elif reference.shape[1] != live.shape[1]:
            raise ContractError(
                f"{stem}_live has shape {shapes[0]} and {stem}_ref {shapes[1]}; the same N is needed, or a "
                f"top_k of at most {min(live.shape[1], reference.shape[1])}"
            )
        reference = reference.detach().to(live.device)
        # Equal infinities agree, though their difference is NaN.
        return (live - reference).masked_fill(live == reference, 0.0).square()


def mean_or_zero(costs: torch.Tensor) -> torch.Tensor:
    return costs.mean() if costs.numel() else costs.sum()


class TopoH0Loss(BarsLoss):
    """The mean squared difference between the sorted H0 deaths of two batches of distance matrices.

    Args:
        top_k: Compare only this many of the largest deaths. None, or more than N - 1, compares all.
        validate: As for `h0_persistence`.
    """

    def forward(self, D_live: torch.Tensor, D_ref: torch.Tensor) -> torch.Tensor:
        """Return the loss, a scalar of at least FP32. It is 0 when there are no bars.

        Args:
            D_live: (B, N, N), or (1, N, N) to compare one matrix with every reference.
            D_ref: (B, N, N) or (1, N, N). It gets no gradient. Its N may differ when both have at
                least `top_k` bars.
        """
        return mean_or_zero(self._square_gaps("D", D_live, D_ref))

    def _lengths(self, name: str, batch: torch.Tensor) -> torch.Tensor:
        deaths = _persistence(name, batch, self.validate)[1].flip(1)[:, : self.top_k]
        return deaths.to(torch.promote_types(deaths.dtype, torch.float32))
