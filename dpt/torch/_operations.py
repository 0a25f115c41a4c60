"""Operations that work under autograd, forward mode, `torch.func`, `torch.compile` and export alike.

A custom op alone drops tangents and fails under `torch.func`, and an `autograd.Function` alone cannot be
traced. So each operation is both: the function holds the derivative rules, and the op runs the kernels.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from dpt.contracts import ContractError

_library = torch.library.Library("dpt", "FRAGMENT")


class NotOffered(ContractError, RuntimeError):
    """A derivative that an operation does not have. It is also the kind of error that torch would raise."""


class Operation(torch.autograd.Function):
    """The base of operations whose tensors all begin with the same batch axes.

    A subclass gives `op_name`, `allocate`, which returns empty results, and `compute`, whose annotations make
    the op's `schema` unless that is given. It is used through `call`. Its derivatives are `pull_back` and
    `push_forward`, and without them it raises its `refusal`.
    """

    op_name: ClassVar[str] = ""
    schema: ClassVar[str] = ""
    refusal: ClassVar[str]
    allocate: ClassVar[Callable[..., Any]]
    compute: ClassVar[Callable[..., Any]]

    def __init_subclass__(cls) -> None:
        if not (name := cls.op_name):
            return
        schema = cls.schema or torch.library.infer_schema(cls.compute, mutates_args=())
        _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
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

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        """Keep the arguments. Workspaces keep nothing, so many forward calls may precede a backward."""
        tensors = [each if isinstance(each, Tensor) else None for each in inputs]
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.settings = [None if isinstance(each, Tensor) else each for each in inputs]
        # A missing tangent or seed then comes as None, and can be told from one that is zero.
        ctx.set_materialize_grads(False)

    @classmethod
    def backward(cls, ctx: Any, *seeds: Any) -> tuple[Tensor | None, ...]:
        needed, given = ctx.needs_input_grad, any(seed is not None for seed in seeds)
        gradients = cls.pull_back(needed, *seeds, *_recall(ctx)) if given else ()
        return *gradients, *[None] * (len(needed) - len(gradients))

    @classmethod
    def jvp(cls, ctx: Any, *tangents: Any) -> Any:
        return cls.push_forward(tangents, *_recall(ctx))

    @classmethod
    def pull_back(cls, *arguments: Any, **_: Any) -> Sequence[Tensor | None]:
        """Return the first arguments' gradients, from which are needed, each result's seeds, and them all."""
        raise NotOffered(cls.refusal)

    @classmethod
    def push_forward(cls, *arguments: Any, **_: Any) -> Any:
        """Return the results' tangents, from a sequence of the arguments' tangents, and the arguments."""
        raise NotOffered(cls.refusal)


def _recall(ctx: Any) -> list[Any]:
    return [
        setting if tensor is None else tensor
        for tensor, setting in zip(ctx.saved_tensors, ctx.settings, strict=True)
    ]


def in_graph(operation: type[Operation]) -> Callable[..., Any]:
    """Return `call` for compiled code. Dynamo cannot trace a forward-mode rule, but later stages can."""
    return torch.compiler.allow_in_graph(lambda *arguments: operation.call(*arguments))


def batch_items(batch: Sequence[int], *tensors: Tensor | None) -> Iterator[list[Any]]:
    """Yield each item of the batch from all tensors, contiguous. New tensors give views, to be written."""
    for index in product(*map(range, batch)):
        yield [None if each is None else (each[index] if index else each).contiguous() for each in tensors]


def keep_outer_tangents() -> forward_ad._set_fwd_grad_enabled:
    """Enclose arithmetic in a `jvp` rule: torch turns forward mode off, so an outer jvp would get 0."""
    return forward_ad._set_fwd_grad_enabled(True)


def add_tangents(*terms: Tensor | None) -> Any:
    """Return the sum of the terms of a derivative, leaving out None; or None if they all are."""
    given = [term for term in terms if term is not None]
    with keep_outer_tangents():
        return sum(given[1:], given[0].view_as(given[0])) if given else None


class _RefusedGradient(torch.autograd.Function):
    @staticmethod
    def forward(tensor: Tensor, message: str) -> Tensor:
        return tensor.view_as(tensor)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.message = inputs[1]

    @staticmethod
    def backward(ctx: Any, *seeds: Any) -> Any:
        raise NotOffered(ctx.message)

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
