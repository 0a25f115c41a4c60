"""Kernels that cost nothing until they are used."""

from collections.abc import Callable
from functools import cache

import warp as wp


def on_first_use(function: Callable[..., None]) -> Callable[[], wp.Kernel]:
    """Return a function that returns the kernel, in a module of its own, which it parses only then."""
    return cache(lambda: wp.kernel(function, module="unique", enable_backward=False))
