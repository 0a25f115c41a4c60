"""Finding indices from a tensor's values, also inside the transforms of `torch.func`."""

from collections.abc import Callable
from typing import Any

import torch

Finder = Callable[[torch.Tensor], torch.Tensor]


class _Indices(torch.autograd.Function):
    """The transforms wrap every tensor in one that has no memory to share, except inside such a function."""

    # Lets `jacfwd` map over its tangents.
    generate_vmap_rule = True

    @staticmethod
    def forward(find: Finder, values: torch.Tensor) -> torch.Tensor:
        return find(values)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        ctx.mark_non_differentiable(output)


def find_indices(find: Finder, values: torch.Tensor) -> torch.Tensor:
    """Return `find(values)`. Indices have no derivative: the values gathered at them carry it."""
    # The function costs tens of microseconds, which a small matrix would notice.
    if torch._C._are_functorch_transforms_active():
        return _Indices.apply(find, values.detach())
    return find(values.detach())
