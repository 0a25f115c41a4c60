"""Operations that work under autograd, forward mode, `torch.func`, `torch.compile` and export alike.

A custom op alone drops tangents and fails under `torch.func`, and an `autograd.Function` alone cannot be
traced. So each operation is both: the function holds the derivative rules, and the op runs the kernels.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

_library = torch.library.Library("dpt", "FRAGMENT")


class Operation(torch.autograd.Function):
    """The base of operations whose tensors all begin with the same batch axes.

    A subclass gives `op_name`, and the static methods `allocate`, which returns empty results, and
    `compute`, whose annotations make the op's schema. It adds the usual `setup_context`, `backward` and
    `jvp`, and is used through `call`.
    """

    op_name: ClassVar[str]
    allocate: ClassVar[Callable[..., Any]]
    compute: ClassVar[Callable[..., Any]]

    def __init_subclass__(cls) -> None:
        name = cls.op_name
        _library.define(
            name + torch.library.infer_schema(cls.compute, mutates_args=()),
            tags=(torch.Tag.pt2_compliant_tag,),
        )
        _library.impl(name, torch.compiler.disable(cls.compute), "CompositeExplicitAutograd")
        _library.impl(name, cls.call, "Autograd")
        torch.library.register_fake(f"dpt::{name}", cls.allocate, lib=_library)
        op = getattr(torch.ops.dpt, name).default

        def forward(*arguments: Any) -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return op(*arguments)

        # `apply` would otherwise work the signature out on every call, which costs as much as a launch.
        forward.__signature__ = inspect.signature(forward)  # type: ignore[attr-defined]
        cls.forward = staticmethod(forward)  # type: ignore[method-assign]

    @classmethod
    def call(cls, *arguments: Any) -> Any:
        """Return `apply(*arguments)`, without its cost when no derivative can be asked for."""
        recording = torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)
        if recording or forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
            return cls.apply(*arguments)
        return cls.forward(*arguments)

    @classmethod
    def vmap(cls, info: Any, in_dims: Sequence[Any], *arguments: Any) -> tuple[Any, int]:
        def with_batch_first(value: Any, dim: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            return value.expand(info.batch_size, *value.shape) if dim is None else value.movedim(dim, 0)

        return cls.call(*map(with_batch_first, arguments, in_dims)), 0


def batch_items(batch: Sequence[int], *tensors: Tensor | None) -> Iterator[list[Any]]:
    """Yield each item of the batch from all tensors, contiguous. New tensors give views, to be written."""
    if not batch:
        yield [None if tensor is None else tensor.contiguous() for tensor in tensors]
        return
    for index in np.ndindex(*batch):
        yield [None if tensor is None else tensor[index].contiguous() for tensor in tensors]


def save_inputs(ctx: Any, tensors: Sequence[Tensor | None], options: Sequence[Any]) -> None:
    """Keep all that the rules need. Workspaces keep nothing, so many forward calls may precede a backward."""
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)
    ctx.options = options
    # A missing tangent or seed then comes as None, and can be told from one that is zero.
    ctx.set_materialize_grads(False)


def keep_outer_tangents() -> forward_ad._set_fwd_grad_enabled:
    """Enclose arithmetic in a `jvp` rule: torch turns forward mode off, so an outer jvp would get 0."""
    return forward_ad._set_fwd_grad_enabled(True)


def add_tangents(*terms: Tensor | None) -> Tensor:
    """Return the sum of the terms of a `jvp` rule, leaving out None."""
    with keep_outer_tangents():
        first, *others = [term for term in terms if term is not None]
        return sum(others, first.view_as(first))


class _RefusedGradient(torch.autograd.Function):
    @staticmethod
    def forward(tensor: Tensor, message: str) -> Tensor:
        return tensor.view_as(tensor)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.message = inputs[1]

    @staticmethod
    def backward(ctx: Any, *seeds: Any) -> Any:
        raise RuntimeError(ctx.message)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        return add_tangents(tangents[0])

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[Any], *arguments: Any) -> tuple[Tensor, int]:
        return _RefusedGradient.apply(*arguments), in_dims[0]


def refuse_gradient(tensor: Tensor | None, message: str) -> Tensor | None:
    """Return the tensor behind a node that raises if a backward pass needs to go through it.

    An operation's own `backward` cannot tell that: `needs_input_grad` is also true for the inputs that
    `torch.autograd.grad` was not asked about.
    """
    if tensor is None or not torch.is_grad_enabled():
        return tensor
    return _RefusedGradient.apply(tensor, message)
