"""The deformation operator and its derivatives, over caller-owned buffers."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import warp as wp

from dpt._arguments import instance_of, whole_number
from dpt._runtime.buffers import Buffer, Output
from dpt._runtime.devices import DeviceLike
from dpt._runtime.operators import OperatorWorkspace, Where, settle_spec
from dpt.backends import Backend, Formula
from dpt.deformation._engines import ENGINES
from dpt.deformation._lattice import check_controls
from dpt.volumes import GridSpec


@dataclass(frozen=True, kw_only=True)
class DeformationSpec:
    """What a deformation workspace computes.

    Attributes:
        active_coefficients: Whether the field is differentiated.
        active_volume: Whether the volume is.
        precision: "float32" or "float64", the type of every buffer and of the arithmetic.
    """

    active_coefficients: bool = True
    active_volume: bool = False
    precision: str = "float32"

    def __post_init__(self) -> None:
        settle_spec(self)


class DeformationWorkspace(OperatorWorkspace):
    """Made by `prepare_deformation`.

    Attributes:
        grid: That of the volume, and of the deformed volume.
        controls: The numbers of control points, (cz, cy, cx).
        spec: What is computed.
        dtype: The Warp type of every buffer.
    """

    _ENGINES, _FORMULAS = ENGINES, (Formula.DEFORMATION, Formula.DEFORMATION_VJP, Formula.DEFORMATION_JVP)
    _FAULTS, _RESULT = ("the deformed volume or its derivative is not finite",), "deformed"

    def __init__(self, grid: GridSpec, controls: Iterable[int], spec: DeformationSpec, where: Where) -> None:
        self.grid, self.controls = grid, check_controls("controls", controls, grid)
        voxels = whole_number("the number of voxels", grid.voxels)
        super().__init__(instance_of("spec", spec, DeformationSpec), voxels, where)

    def _decline(self, backend: Backend) -> str | None:
        return "it needs two voxels along x" if backend is Backend.SIMD and self.grid.shape[2] == 1 else None

    def _describe(self, inputs: Sequence[Any]) -> list[Buffer]:
        (volume, coefficients), numbers = inputs[:2], 3 * math.prod(self.controls)
        return [
            Buffer("volume", volume, self.dtype, [(self._size,)], "active_volume"),
            Buffer("coefficients", coefficients, self.dtype, [(numbers,)], "active_coefficients"),
        ]


def prepare_deformation(
    grid: GridSpec,
    controls: Iterable[int],
    spec: DeformationSpec | None = None,
    *,
    device: DeviceLike = None,
    stream: wp.Stream | None = None,
    backend: Backend | str | None = None,
) -> DeformationWorkspace:
    """Choose a back end, and allocate all that later calls need.

    Args:
        grid: Where the voxels are.
        controls: The numbers of control points, (cz, cy, cx), such as `control_grid(grid, 20).shape`.
        spec: What to compute; by default FP32 with an active field.
        device: By default CUDA when present, else the CPU.
        stream: The CUDA stream for all calls; by default the device's current one.
        backend: Forces a back end, and raises `ContractError` if it declines.
    """
    spec = DeformationSpec() if spec is None else spec
    return DeformationWorkspace(grid, controls, spec, (device, stream, backend))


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
    instance_of("workspace", workspace, DeformationWorkspace)
    workspace._apply((volume, coefficients), out_deformed, stream, tape, validate)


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
    instance_of("workspace", workspace, DeformationWorkspace)._refuse_tape("deformation_vjp")
    outs = {"out_volume": out_volume, "out_coefficients": out_coefficients}
    workspace._pull_back((volume, coefficients), adj_deformed, outs, stream, validate, accumulate)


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
    instance_of("workspace", workspace, DeformationWorkspace)._refuse_tape("deformation_jvp")
    inputs = workspace._describe((volume, coefficients))
    change = inputs[1]._replace(name="d_coefficients", array=d_coefficients)
    output = workspace._like_result("out_deformed", out_deformed)
    status = workspace._begin(inputs, [change], [output], stream, validate)
    workspace._engine.forward((volume, coefficients, d_coefficients), Output(out_deformed, status))
    workspace._finish(validate)
