"""Custom ops that find indices from a tensor's values.

Indices have no derivative: the values gathered at them carry it. So these ops take detached tensors and need
no rules, and they work as they are under forward mode, `torch.func`, `torch.compile` and export.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from dpt._runtime.threads import get_num_threads
from dpt.torch._bridge import WorkspaceCache

_Find = TypeVar("_Find", bound=Callable[..., Any])
_library = torch.library.Library("dpt", "FRAGMENT")
# Keeps an op out of the compiler's CUDA graphs, in the versions of torch that can.
_WAITS = (torch.Tag.cudagraph_unsafe,) if hasattr(torch.Tag, "cudagraph_unsafe") else ()


def index_op(
    name: str, allocate: Callable[..., Any], *, batched: bool = False, waits: bool = False
) -> Callable[[_Find], _Find]:
    """Return a decorator that replaces a function with the op `dpt::name`, whose schema is its annotations.

    Args:
        name: The op's name.
        allocate: Returns empty results for the same arguments, while a graph is traced.
        batched: The first argument, the only tensor, begins with a batch axis, which `vmap` can extend.
        waits: The function reads a size back from the device.
    """

    def define(find: _Find) -> _Find:
        tags = (torch.Tag.pt2_compliant_tag, *(_WAITS if waits else ()))
        _library.define(name + torch.library.infer_schema(find, mutates_args=()), tags=tags)
        _library.impl(name, torch.compiler.disable(find), "CompositeExplicitAutograd")
        torch.library.register_fake(f"dpt::{name}", allocate, lib=_library)
        op = getattr(torch.ops.dpt, name).default

        def map_batches(
            info: Any, in_dims: Sequence[Any], values: Tensor, *options: Any
        ) -> tuple[Tensor, int]:
            batches = values.movedim(in_dims[0], 0)
            return op(batches.flatten(0, 1), *options).unflatten(0, batches.shape[:2]), 0

        if batched:
            torch.library.register_vmap(f"dpt::{name}", map_batches, lib=_library)
        return cast(_Find, op)

    return define


def prepare_for(
    values: Tensor, cache: WorkspaceCache, prepare: Callable, *sizes: Any, **options: Any
) -> tuple[Any, Tensor]:
    """Return the workspace that `prepare` makes for `values`, and those as contiguous FP32 or FP64."""
    precision = "float64" if values.dtype == torch.float64 else "float32"
    workspace = cache.get(
        (prepare, sizes, precision, *options.values(), get_num_threads()),
        values.device,
        lambda device, stream: prepare(*sizes, precision=precision, device=device, stream=stream, **options),
    )
    return workspace, values.to(getattr(torch, precision)).contiguous()


def empty_edges(values: Tensor, *options: object, dtype: torch.dtype = torch.int64) -> Tensor:
    """Return room for the spanning trees of (B, N, ...) values."""
    return values.new_empty((values.shape[0], torch.sym_max(values.shape[1] - 1, 0), 2), dtype=dtype)
