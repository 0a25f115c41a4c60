"""The limits that Linux control groups put on this process, as containers and job schedulers set them."""

import math
from collections.abc import Iterator
from functools import cache
from pathlib import Path

_MEMBERSHIP = Path("/proc/self/cgroup")
_ROOT = Path("/sys/fs/cgroup")


def _groups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's group and of its ancestors, whose limits all apply."""
    for line in _read(_MEMBERSHIP).splitlines():
        _, controllers, group = line.split(":", 2)
        # Version 2 has one tree, which names no controller. Version 1 has a tree for each.
        if not controllers or controller in controllers.split(","):
            tree, own = _ROOT / (controller if controllers else ""), Path(group.lstrip("/"))
            yield from (tree / folder for folder in (own, *own.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _number(text: str) -> float:
    """No limit is written as "max" or -1, or by a missing file."""
    return int(text) if text.isdecimal() else math.inf


@cache
def cores_in_quota() -> float:
    """Return how many cores' worth of time this process may use, or infinity."""
    cores = math.inf
    for group in _groups("cpu"):
        words = _read(group / "cpu.max").split()
        quota, period = words or (_read(group / f"cpu.cfs_{name}_us") for name in ("quota", "period"))
        if quota.isdecimal():
            cores = min(cores, int(quota) / int(period))
    return cores


def memory_left_in_quota() -> float:
    """Return the bytes that this process may still take, or infinity. Cached files do not count as used."""
    left = math.inf
    for group in _groups("memory"):
        limit = min(_number(_read(group / name)) for name in ("memory.max", "memory.limit_in_bytes"))
        usage = dict(line.split() for line in _read(group / "memory.stat").splitlines())
        left = min(left, limit - int(usage.get("anon") or usage.get("total_rss") or 0))
    return left
