"""The H0 deaths of distance matrices as tensors, and a loss that matches them to a reference."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch

from dpt._arguments import flag, whole_number
from dpt._runtime.threads import get_num_threads
from dpt.contracts import ContractError
from dpt.persistence import prepare_h0
from dpt.persistence._dense import batch_and_points
from dpt.persistence._trees import TreeWorkspace
from dpt.torch._bridge import WorkspaceCache, borrow, can_check, require_tensor
from dpt.torch._indices import empty_edges, index_op

_workspaces: WorkspaceCache[TreeWorkspace] = WorkspaceCache(capacity=16)
_ROUNDING = {torch.float64: "float64", torch.float32: "float32", torch.float16: "float16"}


def span(
    values: torch.Tensor, name: str, validate: bool, prepare: Callable, *sizes: int, **options: str
) -> torch.Tensor:
    """Return the spanning trees of matrices or clouds, with the workspace that `prepare` makes."""
    edges = empty_edges(values, dtype=torch.int32)
    if values.numel():
        precision = "float64" if values.dtype == torch.float64 else "float32"
        workspace = _workspaces.get(
            (prepare, sizes, precision, *options.values(), get_num_threads()),
            values.device,
            lambda device, stream: prepare(
                *sizes, precision=precision, device=device, stream=stream, **options
            ),
        )
        exact = values.to(getattr(torch, precision)).contiguous()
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


class DeathsLoss(torch.nn.Module, ABC):
    """The mean squared difference between the largest deaths of two batches, whatever they are made of."""

    def __init__(self, top_k: int | None = None, *, validate: bool = True) -> None:
        super().__init__()
        self.top_k = None if top_k is None else whole_number("top_k", top_k, most=2**63 - 1)
        self.validate = flag("validate", validate)

    @abstractmethod
    def _deaths(self, name: str, batch: torch.Tensor) -> torch.Tensor:
        """Return the ascending deaths, (B, N - 1), of the argument called `name`."""

    def _compare(self, stem: str, live_batch: torch.Tensor, reference_batch: torch.Tensor) -> torch.Tensor:
        """Return the loss of the arguments called `stem`_live and `stem`_ref."""
        live = self._largest(f"{stem}_live", live_batch)
        reference = self._largest(f"{stem}_ref", reference_batch).detach()
        if live.shape[0] != 1 and reference.shape[0] != 1 and reference.shape[0] != live.shape[0]:
            raise ContractError(
                f"{stem}_ref has shape {tuple(reference_batch.shape)}; a batch of 1 or {len(live)} is needed"
            )
        if reference.shape[1] != live.shape[1]:
            raise ContractError(
                f"{stem}_live has shape {tuple(live_batch.shape)} and {stem}_ref "
                f"{tuple(reference_batch.shape)}; the same N is needed, or a top_k of at most "
                f"{min(live.shape[1], reference.shape[1])}"
            )
        reference = reference.to(live.device)
        # Equal infinities agree, though their difference is NaN.
        differences = (live - reference).masked_fill(live == reference, 0.0)
        return differences.square().mean() if differences.numel() else differences.sum()

    def _largest(self, name: str, batch: torch.Tensor) -> torch.Tensor:
        deaths = self._deaths(name, batch).flip(1)[:, : self.top_k]
        return deaths.to(torch.promote_types(deaths.dtype, torch.float32))


class TopoH0Loss(DeathsLoss):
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
        return self._compare("D", D_live, D_ref)

    def _deaths(self, name: str, batch: torch.Tensor) -> torch.Tensor:
        return _persistence(name, batch, self.validate)[1]
