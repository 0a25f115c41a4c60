"""Taking NumPy input without losing any of its order."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpt._arguments import real_array


def as_exact_floats(name: str, value: ArrayLike) -> NDArray:
    """Return a contiguous FP32 array if that holds every value of the input's type, else an FP64 one."""
    given = real_array(name, value, booleans=True)
    return np.asarray(given, np.float32 if np.can_cast(given.dtype, np.float32) else np.float64, order="C")
