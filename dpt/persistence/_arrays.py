"""Taking NumPy input without losing any of its order."""

from functools import lru_cache

import numpy as np
import warp as wp
from numpy.typing import ArrayLike, NDArray

from dpt._arguments import real_array


def as_exact_floats(name: str, value: ArrayLike) -> NDArray:
    """Return a contiguous FP32 array if that holds every value of the input's type, else an FP64 one."""
    given = real_array(name, value, booleans=True)
    return np.asarray(given, np.float32 if np.can_cast(given.dtype, np.float32) else np.float64, order="C")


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
