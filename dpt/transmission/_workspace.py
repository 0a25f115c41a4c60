"""What a transmission call needs ahead of time."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import warp as wp

from dpt._arguments import MAX_ELEMENTS, flag, instance_of, one_of, whole_number
from dpt._runtime.buffers import STORAGE
from dpt._runtime.devices import DeviceLike, resolve_device
from dpt._runtime.workspace import Workspace
from dpt.backends import Backend, Choice, Formula, Precision
from dpt.backends._table import choose
from dpt.transmission._engines import ENGINES


@dataclass(frozen=True, kw_only=True)
class TransmissionSpec:
    """What a transmission workspace computes.

    Attributes:
        active_depth: Whether L is differentiated.
        active_beam: Whether the open beam is differentiated. It must then be an array.
        precision: "float32" or "float64", the type of every buffer. The arithmetic is FP64 for both.
        signed: Whether checked calls accept negative depths, as a signed field gives.
    """

    active_depth: bool = True
    active_beam: bool = False
    precision: str = "float32"
    signed: bool = False

    def __post_init__(self) -> None:
        for name in ("active_depth", "active_beam", "signed"):
            flag(name, getattr(self, name))
        one_of("precision", self.precision, Precision)


class TransmissionWorkspace(Workspace):
    """Made by `prepare_transmission`.

    Attributes:
        pixels: The pixels of one view.
        views: The number of views.
        spec: What is computed.
        dtype: The Warp type of every buffer.
    """

    _FAULTS = ("the transmitted signal or its gradient is not finite",)

    def __init__(
        self,
        pixels: int,
        views: int,
        spec: TransmissionSpec,
        device: wp.Device,
        stream: wp.Stream | None,
        choice: Choice,
    ) -> None:
        super().__init__(device, stream, choice)
        self.pixels, self.views, self.spec = pixels, views, spec
        self.dtype = STORAGE[spec.precision]
        # A beam given as a number scales this one.
        self._unit_beam = self._scratch(1, self.dtype)
        self._run.upload(self._unit_beam, np.ones(1, spec.precision))
        self._engine = ENGINES[choice.backend](pixels, self.dtype, spec.active_beam, self._run, self._scratch)


def prepare_transmission(
    pixels: int,
    spec: TransmissionSpec | None = None,
    *,
    views: int = 1,
    device: DeviceLike = None,
    stream: wp.Stream | None = None,
    backend: Backend | str | None = None,
) -> TransmissionWorkspace:
    """Choose a back end, load its kernels and allocate all that later calls need.

    Args:
        pixels: The pixels of one view.
        spec: What to compute; by default FP32 with active depths.
        views: Buffers hold `views * pixels` values, view after view. The views share one open beam.
        device: By default CUDA when present, else the CPU.
        stream: The CUDA stream for all calls; by default the device's current one.
        backend: Forces a back end, and raises `ContractError` if it declines.
    """
    spec = TransmissionSpec() if spec is None else spec
    instance_of("spec", spec, TransmissionSpec)
    pixels = whole_number("pixels", pixels)
    views = whole_number("views", views, most=MAX_ELEMENTS // pixels)
    resolved = resolve_device(device, stream, backend)
    formulas = (Formula.TRANSMISSION, Formula.TRANSMISSION_VJP)
    choice = choose(formulas, spec.precision, on_cuda=resolved.is_cuda, forced=backend)
    return TransmissionWorkspace(pixels, views, spec, resolved, stream, choice)
