"""Keeping the workspaces of recent jobs, so that a repeated call need not prepare them again."""

from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, TypeVar

import warp as wp

_KEYS = 32
_IDLE_PER_KEY = 4

Prepared = TypeVar("Prepared")


@lru_cache(maxsize=_KEYS)
def _idle(key: Hashable) -> deque[Any]:
    return deque(maxlen=_IDLE_PER_KEY)


@contextmanager
def borrow(key: Hashable, device: wp.Device, prepare: Callable[[], Prepared]) -> Iterator[Prepared]:
    """Lend an idle workspace that was prepared for `key` on the device's current stream, or a new one.

    A workspace must hold nothing of a volume's values. It leaves the pool while it is lent, so no two threads
    share one, and there is no lock for a fork to inherit. After an exception it is dropped with its status.
    """
    idle = _idle((key, device.alias, wp.get_stream(device) if device.is_cuda else None))
    try:
        workspace = idle.pop()
    except IndexError:
        workspace = None
    if workspace is None:
        workspace = prepare()
    yield workspace
    idle.append(workspace)
