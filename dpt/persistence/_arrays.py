"""Taking NumPy input without losing any of its order, and with little overhead."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache, partial
from typing import Any, TypeVar

import numpy as np
import warp as wp
from numpy.typing import ArrayLike, NDArray

from dpt._arguments import real_array
from dpt._runtime.devices import DeviceLike, resolve_device
from dpt._runtime.reuse import borrow
from dpt._runtime.threads import get_num_threads

_Workspace = TypeVar("_Workspace")
# No workspace is kept for more values than this: preparing it is little beside the call.
_MOST_KEPT = 1 << 18


def as_exact_floats(name: str, value: ArrayLike) -> NDArray:
    """Return a contiguous FP32 array if that holds every value of the input's type, else an FP64 one."""
    given = real_array(name, value, booleans=True)
    return np.asarray(given, np.float32 if np.can_cast(given.dtype, np.float32) else np.float64, order="C")


def lend(
    values: NDArray, prepare: Callable[..., _Workspace], *sizes: Any, device: DeviceLike, **options: Any
) -> AbstractContextManager[_Workspace]:
    """Lend the workspace that `prepare` makes for `values`, which is kept for the next such call."""
    resolved = resolve_device(device, None, options["backend"])
    make = partial(prepare, *sizes, precision=values.dtype.name, device=resolved, **options)
    key = (prepare, sizes, values.dtype, repr(options), get_num_threads())
    return borrow(key, resolved, make) if values.size <= _MOST_KEPT else nullcontext(make())


def share(values: NDArray) -> wp.array:
    """Return a Warp array over a contiguous array, which the caller keeps alive until the launch."""
    return _wrap(values.ctypes.data, values.shape, values.dtype)


# The allocator hands out the same few addresses call after call, and wrapping one is a tenth of a small call.
@lru_cache(maxsize=64)
def _wrap(address: int, shape: tuple[int, ...], dtype: np.dtype) -> wp.array:
    return wp.array(ptr=address, shape=shape, dtype=wp.dtype_from_numpy(dtype), device="cpu")


def sort_stably(keys: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the stable argsort. NumPy's unstable sorts use vectors, so two of them are the quicker way."""
    order = keys.argsort()
    ascending = keys[order]
    order[1:] |= np.cumsum(ascending[1:] != ascending[:-1]) << 32
    order.sort()
    return order & 0xFFFFFFFF
