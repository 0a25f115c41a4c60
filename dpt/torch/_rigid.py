"""Rigid motions from six free parameters."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from dpt.contracts import ContractError
from dpt.torch._bridge import require_tensor

# Below this squared angle the closed forms cancel, and the series is exact in FP64.
_SERIES_BELOW = 0.01
_SERIES_TERMS = 5


def _coefficients(squared_angle: Tensor) -> list[Tensor]:
    """Return sin(a) / a, (1 - cos(a)) / a^2 and (a - sin(a)) / a^3, with finite derivatives at 0."""
    small = squared_angle < _SERIES_BELOW
    # Each branch gets a harmless value where the other is used, or its gradient would be NaN there.
    near, far = squared_angle.masked_fill(~small, 0.0), squared_angle.masked_fill(small, 1.0)
    angle = far.sqrt()
    first = angle.sin() / angle
    closed = first, (1 - angle.cos()) / far, (1 - first) / far
    series = []
    for order in (1, 2, 3):
        total = torch.zeros_like(near)
        for term in reversed(range(_SERIES_TERMS)):
            total = 1 / math.factorial(2 * term + order) - near * total
        series.append(total)
    return [torch.where(small, *pair) for pair in zip(series, closed, strict=True)]


def se3_exp(twist: Tensor) -> Tensor:
    """Return the poses `exp(twist^)`, (..., 4, 4), as `dpt.geometry.se3_exp` does, with gradients.

    They are computed in FP64, so they are rigid under autocast and TF32 too. The result is FP64 for an FP64
    twist, and FP32 otherwise.

    Args:
        twist: (..., 6): (tx, ty, tz, rx, ry, rz), in mm and radians.
    """
    require_tensor("twist", twist)
    if twist.shape[-1:] != (6,):
        raise ContractError(f"twist has shape {tuple(twist.shape)}; (..., 6) is needed")
    shift, turn = twist.double()[..., None].split(3, dim=-2)
    identity = torch.eye(4, dtype=torch.float64, device=twist.device)
    cross = torch.linalg.cross(*torch.broadcast_tensors(identity[:3, :3], turn.mT))
    square = cross @ cross
    first, second, third = _coefficients(turn.mT @ turn)
    rotation = identity[:3, :3] + first * cross + second * square
    translation = shift + (second * cross + third * square) @ shift
    top = torch.cat([rotation, translation], dim=-1)
    pose = torch.cat([top, identity[3:].expand(*twist.shape[:-1], 1, 4)], dim=-2)
    return pose.to(torch.promote_types(twist.dtype, torch.float32))
