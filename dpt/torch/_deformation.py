"""The deformation operator as a differentiable torch function."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import warp as wp
from torch import Tensor

from dpt import deformation
from dpt._arguments import flag, instance_of
from dpt.backends import Formula
from dpt.contracts import ContractError
from dpt.torch._bridge import WorkspaceCache, borrow, can_check, require_determinism, require_tensor
from dpt.torch._operations import Operation, add_tangents, batch_items, save_inputs
from dpt.volumes import GridSpec

_SECOND_ORDER = "deform has no second derivatives; take its Jacobian with torch.func.jacfwd or jacrev"
_workspaces: WorkspaceCache[deformation.DeformationWorkspace] = WorkspaceCache()


def _get_workspace(volume: Tensor, coefficients: Tensor, axes: Sequence[float]) -> Any:
    """A custom op takes no objects, so `axes` brings the grid's spacing and then its orientation."""
    shape, controls = tuple(volume.shape[-3:]), tuple(coefficients.shape[-4:-1])
    precision = "float64" if volume.dtype == torch.float64 else "float32"

    def prepare(device: wp.Device, stream: wp.Stream | None) -> deformation.DeformationWorkspace:
        spec = deformation.DeformationSpec(active_volume=True, precision=precision)
        grid = GridSpec(shape, axes[:3], orientation=axes[3:])
        return deformation.prepare_deformation(grid, controls, spec, device=device, stream=stream)

    return _workspaces.get((shape, controls, precision, tuple(axes)), volume.device, prepare)


class Deform(Operation):
    op_name = "deform"

    @staticmethod
    def allocate(volume: Tensor, *_: Any) -> Tensor:
        return volume.new_empty(volume.shape)

    @staticmethod
    def compute(volume: Tensor, coefficients: Tensor, axes: Sequence[float], validate: bool) -> Tensor:
        workspace, results = _get_workspace(volume, coefficients, axes), Deform.allocate(volume)
        for item in batch_items(volume.shape[:-3], volume, coefficients, results):
            *inputs, out = map(borrow, item)
            deformation.deform(
                *inputs, workspace=workspace, out_deformed=out, validate=can_check(validate, volume)
            )
        return results

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        save_inputs(ctx, inputs[:2], inputs[2:3])

    @staticmethod
    def backward(ctx: Any, seeds: Any) -> tuple[Tensor | None, ...]:
        gradients = [
            Derivative.call(kind, seeds, *ctx.saved_tensors, *ctx.options)
            if needed and seeds is not None
            else None
            for kind, needed in zip(("volume", "coefficients"), ctx.needs_input_grad, strict=False)
        ]
        return *gradients, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        (volume, coefficients), (d_volume, d_field) = ctx.saved_tensors, tangents[:2]
        return add_tangents(
            None if d_volume is None else Deform.call(d_volume, coefficients, *ctx.options, False),
            None
            if d_field is None
            else Derivative.call("tangent", d_field, volume, coefficients, *ctx.options),
        )


class Derivative(Operation):
    """The cotangent of the "volume" or the "coefficients" from seeds, or the "tangent" from a field's."""

    op_name = "deformation_derivative"

    @staticmethod
    def allocate(kind: str, given: Tensor, volume: Tensor, coefficients: Tensor, *_: Any) -> Tensor:
        return volume.new_empty(coefficients.shape if kind == "coefficients" else volume.shape)

    @staticmethod
    def compute(
        kind: str, given: Tensor, volume: Tensor, coefficients: Tensor, axes: Sequence[float]
    ) -> Tensor:
        workspace = _get_workspace(volume, coefficients, axes)
        results = Derivative.allocate(kind, given, volume, coefficients)
        for item in batch_items(volume.shape[:-3], volume, coefficients, given, results):
            *inputs, vector, out = map(borrow, item)
            # Gradients that overflow must flow on, so that loss scaling can skip the step.
            options: dict[str, Any] = {"workspace": workspace, "validate": False}
            if kind == "tangent":
                deformation.deformation_jvp(*inputs, d_coefficients=vector, out_deformed=out, **options)
            else:
                require_determinism("the gradient of dpt's deform", workspace, Formula.DEFORMATION_VJP)
                options[f"out_{kind}"] = out
                deformation.deformation_vjp(*inputs, adj_deformed=vector, **options)
        return results

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        """Nothing is needed to refuse."""

    @staticmethod
    def backward(ctx: Any, *seeds: Any) -> Any:
        raise RuntimeError(_SECOND_ORDER)

    jvp = backward


@torch.compiler.allow_in_graph
def _deform(*arguments: Any) -> Tensor:
    return Deform.call(*arguments)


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
    require_tensor("volume", volume)
    require_tensor("coefficients", coefficients)
    if volume.shape[-3:] != instance_of("grid", grid, GridSpec).shape:
        raise ContractError(f"volume has shape {tuple(volume.shape)}; it must end in the grid's {grid.shape}")
    if coefficients.ndim < 4 or coefficients.shape[-1] != 3 or min(coefficients.shape[-4:-1]) < 4:
        needed = "(..., cz, cy, cx, 3) is needed, with at least 4 control points along each axis"
        raise ContractError(f"coefficients has shape {tuple(coefficients.shape)}; {needed}")
    try:
        batch = torch.broadcast_shapes(volume.shape[:-3], coefficients.shape[:-4])
    except RuntimeError:
        shapes = f"{tuple(volume.shape[:-3])} and {tuple(coefficients.shape[:-4])}"
        raise ContractError(
            f"the leading axes of volume and coefficients, {shapes}, do not broadcast"
        ) from None
    dtype = torch.float64 if volume.dtype == torch.float64 else torch.float32
    field = coefficients.to(volume.device, dtype).expand(*batch, *coefficients.shape[-4:])
    axes = [*grid.spacing_mm, *grid.orientation]
    return _deform(volume.to(dtype).expand(*batch, *grid.shape), field, axes, flag("validate", validate))
