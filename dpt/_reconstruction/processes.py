"""The processes that share a reconstruction."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from importlib.util import find_spec
from typing import Any

import warp as wp
from numpy.typing import NDArray

from dpt._arguments import flag
from dpt._runtime.devices import resolve_device
from dpt._solvers.group import ProcessGroup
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
        self._torch = torch
        # NCCL sums nothing in host memory.
        self._host = "cpu" if "cpu" in torch.distributed.get_backend_config() else str(device)
        if device.is_cpu and "cpu" not in torch.distributed.get_backend_config():
            raise ContractError("the process group serves CUDA alone, but the device is the CPU; use gloo")

    def _communicate(self, operation: str, tensor: Any, *arguments: int) -> Any:
        # Warp and torch run on different streams.
        wp.synchronize_device(self.device)
        try:
            getattr(self._torch.distributed, operation)(tensor, *arguments)
            if self.device.is_cuda:
                self._torch.cuda.synchronize(self.device.ordinal)
        except RuntimeError as error:
            cause = str(error).strip().partition("\n")[0].partition(". ")[0]
            raise ConnectionError(
                f"process {self.rank} lost contact with another process: {cause}"
            ) from error
        return tensor

    def all_reduce(self, array: wp.array) -> None:
        self._communicate("all_reduce", wp.to_torch(array, requires_grad=False))

    def sum_on_host(self, values: NDArray) -> NDArray:
        return self._communicate("all_reduce", self._torch.from_numpy(values).to(self._host)).cpu().numpy()

    def pass_to_first(self, values: NDArray, sender: int) -> None:
        operation, other = ("send", 0) if self.rank == sender else ("recv", sender)
        for piece in self._torch.from_numpy(values).view(-1).split(_MESSAGE_ITEMS):
            piece.copy_(self._communicate(operation, piece.to(self._host), other))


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
