"""How much memory a job may take."""

import math
import os
import re
from numbers import Real
from typing import NamedTuple

import psutil
import warp as wp

from dpt._arguments import MAX_ELEMENTS
from dpt._runtime.devices import free_memory, resolve_device
from dpt.contracts import ContractError

# For the scan's reader, the compiler, and what the allocator holds back.
_RESERVE = 160_000_000


class Needs(NamedTuple):
    """What a job asks of the machine.

    Attributes:
        on_device: The bytes that it holds on its device, which may be the CPU.
        on_host: The bytes that it holds on the host besides.
        largest_call: The most voxels or rays in one kernel call.
    """

    on_device: int
    on_host: int = 0
    largest_call: int = 0


def parse_memory(memory: int | str) -> int:
    """Return the bytes in a number, or in a text such as "2G", "500 MB" or "1.5GiB"."""
    if isinstance(memory, str):
        if match := re.fullmatch(r"(\d+\.?\d*|\.\d+) *(?:([KMGT])(I?))?B?", memory.strip().upper()):
            power = "KMGT".index(match[2]) + 1 if match[2] else 0
            return int(float(match[1]) * (1024 if match[3] else 1000) ** power)
    elif isinstance(memory, Real) and not isinstance(memory, bool) and 0 < memory < math.inf:
        return int(memory)
    raise ContractError(
        f"memory is {memory!r}; a number of bytes, or a size such as '4G' or '500M', is needed"
    )


def free_host_bytes() -> float:
    """Return this process's share of the free memory."""
    free = free_memory(resolve_device("cpu")) / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    process = psutil.Process()
    if hasattr(process, "rlimit") and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        free = min(free, limit - process.memory_info().vms)
    return free


def _in_gb(size: float) -> str:
    return f"{max(size, 0) / 1e9:.3g} GB"


class Budget:
    """The memory that is left for a job, under what is free and under the caller's limit on the process."""

    def __init__(self, device: wp.Device, limit: int | None) -> None:
        self._device, self._limit = device, limit
        self._free = free_host_bytes()
        self._free_on_device = free_memory(device) if device.is_cuda else math.inf
        self._held = psutil.Process().memory_info().rss + _RESERVE

    def find_shortage(self, needs: Needs, share_of_free: float = 1.0) -> str | None:
        """Return a clause that says what is lacking, or None if the job fits."""
        on_host = needs.on_host + (needs.on_device if self._device.is_cpu else 0)
        places = (("", on_host, self._free), (f" on {self._device}", needs.on_device, self._free_on_device))
        for place, needed, free in places:
            if needed > share_of_free * free:
                return f"needs about {_in_gb(needed)} of memory{place}, but {_in_gb(free)} is free"
        if self._limit is not None and self._held + on_host > self._limit:
            return (
                f"needs about {_in_gb(self._held + on_host)} of memory, with what the process holds "
                f"already, but the limit is {_in_gb(self._limit)}"
            )
        if needs.largest_call > MAX_ELEMENTS:
            return f"needs {needs.largest_call:,} voxels or rays in one kernel call, whose limit is 2^31 - 1"
        return None
