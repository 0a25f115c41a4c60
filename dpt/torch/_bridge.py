"""Sharing tensors and streams with Warp, and keeping workspaces between calls."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import torch
import warp as wp
from torch.autograd import forward_ad

from dpt._runtime.devices import start_warp
from dpt._runtime.workspace import Workspace
from dpt.contracts import ContractError

_Workspace = TypeVar("_Workspace", bound=Workspace)


def require_tensor(name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise ContractError(f"{name} is a {type(value).__name__}; a torch.Tensor is needed")
    if not value.is_floating_point():
        raise ContractError(f"{name} has dtype {value.dtype}; a floating-point tensor is needed")
    if value.device.type not in ("cpu", "cuda"):
        raise ContractError(f"{name} is on {value.device}; the CPU or a CUDA device is needed")


class _TangentDetector(torch.autograd.Function):
    """torch calls `jvp` if an input has a tangent, however deeply the transforms are nested."""

    generate_vmap_rule = True

    @staticmethod
    def forward(message: str, *tensors: torch.Tensor) -> torch.Tensor:
        return tensors[0].new_zeros(())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        ctx.message = inputs[0]

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> torch.Tensor:
        raise NotImplementedError(ctx.message)


def refuse_forward_mode(function: str, *tensors: torch.Tensor) -> None:
    """Raise if a tensor has a tangent. A custom op drops tangents, which would give a derivative of zero."""
    if forward_ad._current_level >= 0:
        message = f"{function} has no forward-mode derivative; use backward() or torch.autograd.grad"
        _TangentDetector.apply(message, *tensors)


def shared(tensor: torch.Tensor) -> wp.array:
    """Return a Warp array over the memory of a contiguous tensor."""
    start_warp()
    return wp.from_torch(tensor.detach(), requires_grad=False)


def shared_flat(tensor: torch.Tensor) -> wp.array:
    """Return a flat Warp array over a tensor's memory, or over a copy if it is not contiguous."""
    # A tensor of one element counts as contiguous whatever its stride, which Warp would refuse.
    return shared(tensor.contiguous().as_strided((tensor.numel(),), (1,)))


class WorkspaceCache(threading.local, Generic[_Workspace]):
    """The workspaces used last. Each thread has its own, since a workspace serves one call at a time."""

    def __init__(self, capacity: int = 8) -> None:
        self._capacity = capacity
        self._entries: OrderedDict[Hashable, _Workspace] = OrderedDict()

    def get(
        self,
        key: Hashable,
        device: torch.device,
        prepare: Callable[[wp.Device, wp.Stream | None], _Workspace],
    ) -> _Workspace:
        """Return the workspace for `key` on torch's current stream, preparing it if it is new."""
        current = torch.cuda.current_stream(device) if device.type == "cuda" else None
        full_key = (key, device, current.cuda_stream if current is not None else None)
        if full_key not in self._entries:
            start_warp()
            stream = wp.stream_from_torch(current) if current is not None else None
            self._entries[full_key] = prepare(wp.device_from_torch(device), stream)
            if len(self._entries) > self._capacity:
                oldest = self._entries.popitem(last=False)[1]
                # Warp frees memory without waiting for torch's non-blocking streams.
                if oldest.stream is not None:
                    wp.synchronize_stream(oldest.stream)
        self._entries.move_to_end(full_key)
        return self._entries[full_key]
