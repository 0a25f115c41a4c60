"""What a deformation call needs ahead of time."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import warp as wp

from dpt._arguments import flag, instance_of, one_of, whole_number
from dpt._runtime.buffers import STORAGE
from dpt._runtime.devices import DeviceLike, resolve_device
from dpt._runtime.workspace import Workspace
from dpt.backends import Backend, Choice, Formula, Precision
from dpt.backends._table import choose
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
        flag("active_coefficients", self.active_coefficients)
        flag("active_volume", self.active_volume)
        one_of("precision", self.precision, Precision)


class DeformationWorkspace(Workspace):
    """Made by `prepare_deformation`.

    Attributes:
        grid: That of the volume, and of the deformed volume.
        controls: The numbers of control points, (cz, cy, cx).
        spec: What is computed.
        dtype: The Warp type of every buffer.
    """

    _FAULTS = ("the deformed volume or its derivative is not finite",)

    def __init__(
        self,
        grid: GridSpec,
        controls: tuple[int, ...],
        spec: DeformationSpec,
        device: wp.Device,
        stream: wp.Stream | None,
        choice: Choice,
    ) -> None:
        super().__init__(device, stream, choice)
        self.grid, self.controls, self.spec, self.dtype = grid, controls, spec, STORAGE[spec.precision]
        self._engine = ENGINES[choice.backend](self)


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
    spec = instance_of("spec", DeformationSpec() if spec is None else spec, DeformationSpec)
    checked = check_controls("controls", controls, grid)
    whole_number("the number of voxels", grid.voxels)
    resolved = resolve_device(device, stream, backend)
    formulas = (Formula.DEFORMATION, Formula.DEFORMATION_VJP, Formula.DEFORMATION_JVP)

    def limits(offered: Backend) -> str | None:
        return "it needs two voxels along x" if offered is Backend.SIMD and grid.shape[2] == 1 else None

    choice = choose(
        formulas, spec.precision, on_cuda=resolved.is_cuda, numerics="fast", forced=backend, limits=limits
    )
    return DeformationWorkspace(grid, checked, spec, resolved, stream, choice)
