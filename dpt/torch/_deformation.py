"""The deformation operator as a differentiable torch function."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from dpt._arguments import flag, instance_of
from dpt.contracts import ContractError
from dpt.deformation import DeformationSpec, DeformationWorkspace, prepare_deformation
from dpt.torch._bridge import broadcast, require_batch_of, require_tensor, result_type
from dpt.torch._operations import add_tangents, in_graph
from dpt.torch._workspace_operations import TANGENT, WorkspaceOperation
from dpt.volumes import GridSpec


class Deform(WorkspaceOperation):
    """`grid` brings the spacing and then the orientation."""

    op_name, axes = "deform", 3
    schema = "(Tensor volume, Tensor coefficients, float[] grid, bool validate) -> Tensor"
    refusal = "deform has no second derivatives; take its Jacobian with torch.func.jacfwd or jacrev"

    @staticmethod
    def allocate(volume: Tensor, *_: Any) -> Tensor:
        return volume.new_empty(volume.shape)

    @staticmethod
    def prepare(shapes: Any, precision: str, grid: Sequence[float], **where: Any) -> DeformationWorkspace:
        spec = DeformationSpec(active_volume=True, precision=precision)
        return prepare_deformation(
            GridSpec(shapes[0], grid[:3], orientation=grid[3:]), shapes[1][:3], spec, **where
        )

    @classmethod
    def push_forward(cls, tangents: Sequence[Any], *arguments: Any) -> Tensor:
        d_volume, d_field = tangents[:2]
        return add_tangents(
            None if d_volume is None else cls.call(d_volume, *arguments[1:-1], False),
            None if d_field is None else cls.derivative.call(TANGENT, d_field, *arguments),
        )


_deform = in_graph(Deform)


def deform(volume: Tensor, coefficients: Tensor, grid: GridSpec, *, validate: bool = True) -> Tensor:
    """Return `volume(x + u(x))` for a cubic B-spline field u, with gradients to both inputs.

    Args:
        volume: (..., nz, ny, nx). It is trilinear, and holds its edge values. FP64 is computed in FP64, and
            other types in FP32.
        coefficients: (..., cz, cy, cx, 3), in mm along the object's (x, y, z), at the points of
            `dpt.deformation.control_grid`. The leading axes of the two broadcast.
        grid: Where the voxels are.
        validate: Whether to check the inputs and the result, which on a GPU synchronises. Gradients are
            never checked.
    """
    batch = require_batch_of("volume", volume, instance_of("grid", grid, GridSpec).shape, "the grid", volume)
    require_tensor("coefficients", coefficients)
    if coefficients.ndim < 4 or coefficients.shape[-1] != 3 or min(coefficients.shape[-4:-1]) < 4:
        needed = "(..., cz, cy, cx, 3) is needed, with at least 4 control points along each axis"
        raise ContractError(f"coefficients has shape {tuple(coefficients.shape)}; {needed}")
    batch = broadcast(batch, coefficients.shape[:-4], "coefficients", coefficients, "the batch of volume")
    dtype = result_type(volume)
    field = coefficients.to(volume.device, dtype).expand(*batch, *coefficients.shape[-4:])
    axes = [*grid.spacing_mm, *grid.orientation]
    return _deform(volume.to(dtype).expand(*batch, *grid.shape), field, axes, flag("validate", validate))
