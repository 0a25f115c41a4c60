"""Refusing a job that will not fit, before it starts."""

import os
from pathlib import Path
from typing import NamedTuple

import psutil
import warp as wp

from dpt.contracts import ContractError

_CGROUP = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
# The limit, the use, and the key of the file cache that can be dropped; for versions 2 and 1.
_CGROUP_FILES = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


class Needs(NamedTuple):
    """The bytes that a job holds on its device, which may be the CPU, and on the host besides."""

    on_device: int
    on_host: int = 0


def _container_room() -> float:
    """Return the room under the limits of this process's control groups, as a container or Slurm sets."""
    room = float("inf")
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, group = line.split(":", 2)
        for controller, limit, use, cache in _CGROUP_FILES:
            if controller not in controllers.split(","):
                continue
            for level in (Path(group), *Path(group).parents):
                folder = _CGROUP / controller / level.relative_to("/")
                try:
                    statistics = dict(
                        row.split() for row in (folder / "memory.stat").read_text().splitlines()
                    )
                    used = int((folder / use).read_text()) - int(statistics.get(cache, 0))
                    room = min(room, int((folder / limit).read_text()) - used)
                except (OSError, ValueError):  # the group is not visible here, or its limit is "max"
                    continue
    return room


def free_host_bytes() -> float:
    """Return this process's share of the free memory."""
    free = min(psutil.virtual_memory().available, _container_room())
    free /= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    process = psutil.Process()
    if hasattr(process, "rlimit") and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        free = min(free, limit - process.memory_info().vms)
    return free


def require_memory(job: str, device: wp.Device, on_device: int, on_host: int) -> None:
    """Raise `ContractError` with the estimate unless the bytes are free."""
    needs = [("memory", on_host + (on_device if device.is_cpu else 0), free_host_bytes())]
    if device.is_cuda:
        needs.append((f"memory on {device}", on_device, device.free_memory))
    for place, needed, free in needs:
        if needed > free:
            raise ContractError(
                f"{job} needs about {needed / 1e9:.3g} GB of {place}, but {max(free, 0) / 1e9:.3g} GB is "
                "free; use larger voxels, a smaller grid or binned images"
            )
