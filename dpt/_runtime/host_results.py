"""Running a NumPy formula of the reference back end on caller-owned CPU buffers."""

from collections.abc import Callable

import numpy as np
import warp as wp

from dpt._arguments import Floats


def as_floats(array: wp.array) -> Floats:
    return array.numpy().astype(np.float64)


def store_result(
    formula: Callable[[], Floats], out: wp.array, status: wp.array, accumulate: bool, slot: int = 0
) -> None:
    """Write or add the result, and report a value that is not finite in the status as a kernel would."""
    stored = out.numpy()
    with np.errstate(all="ignore"):
        result = formula().reshape(stored.shape)
        stored[...] = result + stored if accumulate else result
    if not np.isfinite(stored).all():
        status.numpy()[slot] = 1
