"""Refusing a job that will not fit, before it starts."""

import os
from pathlib import Path

import psutil
import warp as wp

from dpt._arguments import ceil_div
from dpt.contracts import ContractError

_CGROUP = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
# The limit, the use, and the key of the file cache that can be dropped; for versions 2 and 1.
_CGROUP_FILES = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def solver_bytes(
    method: str, voxels: int, rays: int, subsets: int, *, regularised: bool, wide_sums: bool
) -> int:
    """Return what a solver allocates in a process that holds `rays` rays."""
    if method == "cgls":
        return 4 * ((5 if wide_sums else 3) * voxels + 2 * rays)
    volumes = 3 if method == "sart" else 7 if regularised else 4
    # Copies of the measurements, with SART's weights or an open beam for each view; and a subset's buffers.
    return 4 * (volumes * voxels + (1 if method == "tv" else 2) * rays + 4 * ceil_div(rays, subsets))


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
