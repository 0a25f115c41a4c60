"""The processes that share a reconstruction."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from importlib.util import find_spec
from typing import Any

import numpy as np
import warp as wp
from numpy.typing import NDArray

from dpt._arguments import ceil_div, flag
from dpt._runtime.devices import resolve_device
from dpt._solvers.group import ProcessGroup as ProcessGroup
from dpt.contracts import ContractError

_LAUNCH_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_MESSAGE_ITEMS = 1 << 22
# A process without a slab waits for the others' slabs, which can take longer than torch's half hour.
_PATIENCE = timedelta(hours=6)


class _TorchGroup(ProcessGroup):
    """The default process group of torch.distributed."""

    def __init__(self, device: wp.Device) -> None:
        import torch.distributed

        super().__init__(device)
        self.rank, self.size = torch.distributed.get_rank(), torch.distributed.get_world_size()
        # NCCL sums nothing in host memory.
        self._host_sums = "cpu" in torch.distributed.get_backend_config()
        if device.is_cpu and not self._host_sums:
            raise ContractError("the process group serves CUDA alone, but the device is the CPU; use gloo")

    def all_reduce(self, array: wp.array) -> None:
        import torch.distributed

        self._communicate(torch.distributed.all_reduce, array)

    def _communicate(self, operation: Callable[..., object], array: wp.array, *arguments: int) -> None:
        import torch

        # Warp and torch run on different streams.
        wp.synchronize_device(self.device)
        try:
            operation(wp.to_torch(array, requires_grad=False), *arguments)
            if self.device.is_cuda:
                torch.cuda.synchronize(self.device.ordinal)
        except RuntimeError as error:
            cause = str(error).strip().partition("\n")[0].partition(". ")[0]
            raise ConnectionError(
                f"process {self.rank} lost contact with another process: {cause}"
            ) from error

    def pass_to_first(self, values: NDArray, sender: int) -> None:
        import torch.distributed

        for piece in np.array_split(values.reshape(-1), ceil_div(values.size, _MESSAGE_ITEMS)):
            array = wp.array(
                piece, device="cpu" if self._host_sums else self.device, copy=not self._host_sums
            )
            if self.rank == sender:
                self._communicate(torch.distributed.send, array, 0)
            else:
                self._communicate(torch.distributed.recv, array, sender)
                piece[:] = array.numpy()

    def sum_on_host(self, values: NDArray) -> NDArray:
        device = "cpu" if self._host_sums else self.device
        array = wp.array(values.reshape(-1), device=device, copy=not self._host_sums)
        self.all_reduce(array)
        return array.numpy().reshape(values.shape)


@contextmanager
def join_group(keywords: Mapping[str, Any]) -> Iterator[ProcessGroup]:
    """Yield the group. If torch has none, one is started from torchrun's variables, and ended."""
    device = keywords.get("device")
    resolved = resolve_device(device, None, keywords.get("backend"))
    if not flag("distributed", keywords.get("distributed", False)):
        yield ProcessGroup(resolved)
        return
    if find_spec("torch") is None:
        raise ImportError("a distributed reconstruction needs the extra 'torch': install dpt-xray[torch]")
    import torch.distributed

    if resolved.is_cuda and device in (None, "cuda") and "LOCAL_RANK" in os.environ:
        resolved = resolve_device(f"cuda:{os.environ['LOCAL_RANK']}")
    if torch.distributed.is_initialized():
        yield _TorchGroup(resolved)
        return
    if missing := [name for name in _LAUNCH_VARIABLES if name not in os.environ]:
        raise ContractError(
            f"distributed is True, but there is no process group and {missing[0]} is not set; "
            "start the program with torchrun"
        )
    if resolved.is_cuda:
        torch.cuda.set_device(resolved.ordinal)
    torch.distributed.init_process_group(
        "cpu:gloo,cuda:nccl" if resolved.is_cuda else "gloo", timeout=_PATIENCE
    )
    try:
        yield _TorchGroup(resolved)
    finally:
        torch.distributed.destroy_process_group()
