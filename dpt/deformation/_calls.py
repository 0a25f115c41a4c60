"""The deformation operator and its derivatives, over caller-owned buffers."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import warp as wp

from dpt._arguments import instance_of
from dpt._runtime.buffers import Buffer
from dpt._runtime.signal_calls import Input, SignalCall
from dpt._runtime.workspace import require_workspace
from dpt.contracts import ContractError
from dpt.deformation._workspace import DeformationWorkspace


def _bind(
    volume: wp.array, coefficients: wp.array, workspace: DeformationWorkspace, changes: wp.array | None = None
) -> SignalCall:
    require_workspace(workspace, DeformationWorkspace)
    spec, engine, dtype, voxels = workspace.spec, workspace._engine, workspace.dtype, workspace.grid.voxels

    def scanned(write: Callable[..., None], *inputs: object) -> Callable[..., None]:
        def call(*arguments: Any) -> None:
            write(*inputs, *arguments)
            workspace._scan(*arguments[-1][:2])

        return call

    field = Buffer("coefficients", coefficients, dtype, [(3 * math.prod(workspace.controls),)])
    values = Buffer("volume", volume, dtype, [(voxels,)])
    inputs = [
        Input(values, True, spec.active_volume, scanned(engine.volume_vjp, coefficients)),
        Input(field, True, spec.active_coefficients, scanned(engine.coefficient_vjp, volume, coefficients)),
    ]
    if changes is not None:
        inputs.append(inputs[1]._replace(buffer=field._replace(name="d_coefficients", array=changes)))
    forward = scanned(engine.sample, volume, coefficients, changes)
    return SignalCall(workspace, inputs, forward, dtype, voxels, "deformed")


def _require_active(given: str, array: wp.array | None, is_active: bool) -> None:
    if array is not None and not is_active:
        name = given.partition("_")[2]
        raise ContractError(f"{given} was given but the spec holds the {name} fixed; set active_{name}=True")


def deform(
    volume: wp.array,
    coefficients: wp.array,
    *,
    workspace: DeformationWorkspace,
    out_deformed: wp.array,
    stream: wp.Stream | None = None,
    tape: wp.Tape | None = None,
    validate: bool = True,
) -> None:
    """Write `volume(x + u(x))` at each voxel's centre x, where u is the cubic B-spline of the coefficients.

    The volume is trilinear between centres, and holds its edge values beyond them, however far.

    Args:
        volume: Flat (nz, ny, nx), in any unit.
        coefficients: Flat (cz, cy, cx, 3), in mm along the object's (x, y, z). See `control_grid`.
        workspace: From `prepare_deformation`.
        out_deformed: Like `volume`.
        stream: None, or the workspace's stream.
        tape: Records one step that adds into the `.grad` of the active inputs.
        validate: Whether to check the values before and after. Otherwise faults collect until
            `workspace.check_status()`.
    """
    _bind(volume, coefficients, workspace).write_signal(out_deformed, stream, tape, validate)


def deformation_vjp(
    volume: wp.array,
    coefficients: wp.array,
    *,
    adj_deformed: wp.array,
    workspace: DeformationWorkspace,
    out_volume: wp.array | None = None,
    out_coefficients: wp.array | None = None,
    stream: wp.Stream | None = None,
    validate: bool = True,
    accumulate: bool = False,
) -> None:
    """Write the cotangents of `deform`'s inputs. The other arguments are those of `deform`.

    Args:
        adj_deformed: The cotangent of the deformed volume.
        out_volume: The exact transpose of the resampling.
        out_coefficients: Per mm. A sample on a voxel plane takes the slope of one side.
        accumulate: Whether to add to the outputs.
    """
    call = _bind(volume, coefficients, workspace)
    workspace._refuse_tape("deformation_vjp")
    _require_active("out_volume", out_volume, workspace.spec.active_volume)
    _require_active("out_coefficients", out_coefficients, workspace.spec.active_coefficients)
    if out_volume is None and out_coefficients is None:
        raise ContractError("no gradient was asked for; out_volume or out_coefficients is needed")
    call.write_cotangents(adj_deformed, [out_volume, out_coefficients], stream, validate, accumulate)


def deformation_jvp(
    volume: wp.array,
    coefficients: wp.array,
    *,
    d_coefficients: wp.array,
    workspace: DeformationWorkspace,
    out_deformed: wp.array,
    stream: wp.Stream | None = None,
    validate: bool = True,
) -> None:
    """Write the derivative of `deform` along `d_coefficients`. In the volume, `deform` is linear."""
    call = _bind(volume, coefficients, workspace, instance_of("d_coefficients", d_coefficients, wp.array))
    workspace._refuse_tape("deformation_jvp")
    _require_active("d_coefficients", d_coefficients, workspace.spec.active_coefficients)
    call.write_signal(out_deformed, stream, None, validate)
