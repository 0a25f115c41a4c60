"""Taking NumPy input without losing any of its order."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpt.contracts import ContractError


def real_array(name: str, value: ArrayLike) -> NDArray:
    """Return a contiguous FP32 array if that holds every value of the input's type, else an FP64 one."""
    try:
        given = np.asarray(value)
    except (TypeError, ValueError, RuntimeError):
        raise ContractError(
            f"{name} is a {type(value).__name__}; an array of real numbers is needed"
        ) from None
    if given.dtype.kind not in "biuf":
        raise ContractError(f"{name} has dtype {given.dtype}; real numbers are needed")
    return np.asarray(given, np.float32 if np.can_cast(given.dtype, np.float32) else np.float64, order="C")
