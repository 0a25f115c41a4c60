"""A dual step towards the proximal point of total variation, as it is specified.

The point is the x within bounds that minimises `sum((x - target)^2 / steps) / 2 + weight * TV(x)`, and is
zero where the step is. TV sums the length of the forward differences along x, y and z, times `scales`.
"""

import numpy as np

from dpt._arguments import Floats

_AXES = (2, 1, 0)


def _next(values: Floats, axis: int) -> Floats:
    size = values.shape[axis]
    return values.take(np.minimum(np.arange(size) + 1, size - 1), axis)


def primal(
    target: Floats, steps: Floats, dual: Floats, scales: Floats, bounds: tuple[float, float]
) -> Floats:
    """Return the volume (nz, ny, nx) that belongs to `dual` (3, nz, ny, nx)."""
    divergence = sum(scales[k] * np.diff(dual[k], axis=axis, prepend=0) for k, axis in enumerate(_AXES))
    return np.where(steps == 0, 0, np.clip(target + steps * divergence, *bounds))


def ascend(volume: Floats, steps: Floats, dual: Floats, scales: Floats, rate: float, weight: float) -> Floats:
    """Return `dual` moved along the volume's slope, and cut back to a length of `weight`."""
    slope = np.stack([scales[k] * (_next(volume, axis) - volume) for k, axis in enumerate(_AXES)])
    reach = steps + np.max([_next(steps, axis) for axis in _AXES], axis=0)
    moved = dual + rate / np.where(reach == 0, np.inf, reach) * slope
    return moved * weight / np.maximum(weight, np.linalg.norm(moved, axis=0))
