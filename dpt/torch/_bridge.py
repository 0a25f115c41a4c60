"""Sharing tensors and streams with Warp, keeping workspaces between calls, and following torch's modes."""

import logging
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import cache, lru_cache
from typing import Generic, Protocol, TypeVar

import torch
import warp as wp

from dpt._runtime.devices import resolve_device
from dpt._runtime.workspace import Workspace
from dpt.backends import Formula, coverage
from dpt.contracts import ContractError, Notice, warn

_log = logging.getLogger("dpt")

Shape = tuple[int, ...]


class _Devices:
    """All that dpt asks torch about devices. The tests replace it to lend CPU tensors to an emulated card."""

    def name(self, device: torch.device) -> str:
        return str(device) if device.type == "cuda" else "cpu"

    def current_stream(self, device: torch.device) -> int | None:
        """Return the handle of the current CUDA stream, or None on the CPU."""
        return torch._C._cuda_getCurrentRawStream(device.index) if device.type == "cuda" else None

    def is_capturing(self, device: torch.device) -> bool:
        return device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def address(self, tensor: torch.Tensor) -> int:
        return tensor.data_ptr()


devices = _Devices()


def require_tensor(name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise ContractError(f"{name} is a {type(value).__name__}; a torch.Tensor is needed")
    if not value.is_floating_point():
        raise ContractError(f"{name} has dtype {value.dtype}; a floating-point tensor is needed")
    if not (value.is_cpu or value.is_cuda):
        raise ContractError(f"{name} is on {value.device}; the CPU or a CUDA device is needed")


def broadcast(axes: Shape, batch: Sequence[int], name: str, tensor: torch.Tensor, against: str) -> Shape:
    """Return `axes` broadcast with a tensor's `batch`. `torch.broadcast_shapes` takes as long as a launch."""
    if not batch:
        return axes
    rank = max(len(axes), len(batch))
    pairs = list(
        zip((1,) * (rank - len(axes)) + axes, (1,) * (rank - len(batch)) + tuple(batch), strict=True)
    )
    if any(size != other and size != 1 and other != 1 for size, other in pairs):
        raise ContractError(
            f"{name} has shape {tuple(tensor.shape)}, whose batch does not broadcast against {axes}, "
            f"{against}; insert an axis of size 1 where the two are independent"
        )
    return tuple([other if size == 1 else size for size, other in pairs])


def require_batch_of(
    name: str, tensor: torch.Tensor, item: Shape, needed_by: str, like: torch.Tensor
) -> Shape:
    """Check a tensor whose last axes must be `item`, and return the axes before them."""
    require_tensor(name, tensor)
    shape = tuple(tensor.shape)
    if shape[-len(item) :] != item:
        raise ContractError(f"{name} has shape {shape}; {needed_by} needs {item}, after any batch axes")
    if tensor is not like and tensor.device != like.device:
        raise ContractError(
            f"{name} is on {tensor.device} and the rest on {like.device}; one device is needed"
        )
    return shape[: -len(item)]


def result_type(*tensors: torch.Tensor | None) -> torch.dtype:
    for tensor in tensors:
        if tensor is not None and tensor.dtype is torch.float64:
            return torch.float64
    return torch.float32


# torch's allocators hand out the same few addresses step after step. An entry holds no values, so it is
# right for whichever tensor lives there now.
@lru_cache(maxsize=256)
def _wrap(address: int, shape: Shape, dtype: torch.dtype, device: str) -> wp.array:
    # `resolve_device` comes first because it starts Warp, and names what a card or driver lacks.
    resolved = resolve_device(device)
    return wp.array(ptr=address, shape=shape, dtype=wp.dtype_from_torch(dtype), device=resolved)


def borrow(tensor: torch.Tensor, *, flat: bool = True) -> wp.array:
    """Return a Warp array over a contiguous tensor, which the caller keeps alive until the launch."""
    shape = (tensor.numel(),) if flat else tuple(tensor.shape)
    return _wrap(devices.address(tensor), shape, tensor.dtype, devices.name(tensor.device))


@cache
def _log_unchecked_capture() -> None:
    _log.warning("A CUDA graph replays dpt's kernels without their checks. validate=False hides this notice.")


def can_check(validate: bool, tensor: torch.Tensor) -> bool:
    """Return `validate`, or False while a CUDA graph is captured: a check would wait, which breaks that."""
    if validate and devices.is_capturing(tensor.device):
        _log_unchecked_capture()
        return False
    return validate


def refuse_capture(function: str, tensor: torch.Tensor) -> None:
    """Raise while a CUDA graph is captured, for a function that must read a size back from the device."""
    if devices.is_capturing(tensor.device):
        raise ContractError(
            f"{function} cannot be captured in a CUDA graph, since the size of its result depends on the "
            "values; call it outside the graph"
        )


def require_determinism(what: str, workspace: Workspace, formula: Formula) -> None:
    """Follow `torch.use_deterministic_algorithms` for a formula whose bits may differ from run to run."""
    if not torch.are_deterministic_algorithms_enabled():
        return
    cell = coverage(workspace.backend, formula)
    if cell.reproducible:
        return
    message = (
        f"{what} does not have a deterministic implementation on the {workspace.backend} back end "
        f"({cell.note}), but torch.use_deterministic_algorithms(True) is set"
    )
    if not torch.is_deterministic_algorithms_warn_only_enabled():
        raise RuntimeError(f"{message}; use CPU tensors, or pass warn_only=True")
    warn(Notice(message))


@cache
def _wrap_stream(device: str, handle: int) -> wp.Stream:
    """Return the one wrapper of a handle. Warp forgets a stream as soon as any wrapper of it is dropped."""
    return wp.Stream(resolve_device(device), cuda_stream=handle)


class _OnStream(Protocol):
    def _move_to(self, stream: wp.Stream) -> None: ...


_Workspace = TypeVar("_Workspace", bound=_OnStream)
# What is computed, the device's name, and the stream's handle.
_Key = tuple[Hashable, str, int | None]
# A graph holds the addresses of its workspaces, and torch does not say when a graph is deleted.
_kept_for_graphs: list[_OnStream] = []


def _wait_for(*streams: tuple[str, int | None]) -> None:
    """Call this before dropping workspaces, because Warp frees memory without waiting for torch's streams."""
    for device, handle in streams:
        if handle is not None:
            # The default stream's handle is the same on every card, and means the current card's.
            with resolve_device(device).context_guard:
                wp.synchronize_stream(_wrap_stream(device, handle))


# A fork drops the caches of all other threads, such as autograd's, and CUDA cannot wait or free in the child.
# So they are held through the fork, and the child never lets go.
_caches: weakref.WeakValueDictionary[int, OrderedDict] = weakref.WeakValueDictionary()
_held: list[OrderedDict] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lambda: _held.extend(_caches.values()), after_in_parent=_held.clear)


class WorkspaceCache(threading.local, Generic[_Workspace]):
    """The workspaces used last. Each thread has its own, since a workspace serves one call at a time."""

    def __init__(self, capacity: int = 8) -> None:
        self._capacity = capacity
        self._entries: OrderedDict[_Key, _Workspace] = OrderedDict()
        _caches[id(self._entries)] = self._entries
        self._captured: dict[_Key, _Workspace] = {}
        streams: set[tuple[str, int | None]] = set()
        self._streams = streams
        # The entries are dropped when the thread ends.
        weakref.finalize(self._entries, lambda: _wait_for(*streams)).atexit = False

    def get(
        self,
        key: Hashable,
        device: torch.device,
        prepare: Callable[[wp.Device, wp.Stream | None], _Workspace],
    ) -> _Workspace:
        """Return the workspace for `key` on torch's current stream, preparing it if it is new."""
        name, handle = devices.name(device), devices.current_stream(device)
        if handle is not None and devices.is_capturing(device):
            return self._take_for_graph(key, name, handle)
        full_key = (key, name, handle)
        if full_key in self._entries:
            self._entries.move_to_end(full_key)
            return self._entries[full_key]
        workspace = prepare(resolve_device(name), None if handle is None else _wrap_stream(name, handle))
        self._entries[full_key] = workspace
        # The next graph takes this one, so graphs that were each warmed up can be replayed side by side.
        self._captured = {known: kept for known, kept in self._captured.items() if known[:2] != (key, name)}
        if len(self._entries) > self._capacity:
            oldest = next(iter(self._entries))
            _wait_for(oldest[1:])
            del self._entries[oldest]
        self._streams.clear()
        self._streams.update(known[1:] for known in self._entries)
        return workspace

    def _take_for_graph(self, key: Hashable, name: str, handle: int) -> _Workspace:
        """Give a warmed-up workspace to the graph for good. Preparing one would be captured, not run."""
        full_key = (key, name, handle)
        if full_key not in self._captured:
            warm = [known for known in self._entries if known[:2] == (key, name)]
            if not warm:
                raise ContractError(
                    "dpt has no workspace for this call, and cannot prepare one while a CUDA graph is "
                    "captured; run the same step once before the capture, in the same thread and with its "
                    f"backward pass (the last {self._capacity} workspaces are kept)"
                )
            # torch waits for the whole device before a capture, so the warm-up's work is done.
            workspace = self._entries.pop(full_key if full_key in warm else warm[-1])
            workspace._move_to(_wrap_stream(name, handle))
            _kept_for_graphs.append(workspace)
            self._captured[full_key] = workspace
        return self._captured[full_key]
