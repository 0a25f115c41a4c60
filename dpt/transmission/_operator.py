"""The transmission operator and its VJP, over caller-owned buffers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import warp as wp

from dpt._arguments import MAX_ELEMENTS, instance_of, whole_number
from dpt._runtime.buffers import Buffer
from dpt._runtime.devices import DeviceLike
from dpt._runtime.operators import OperatorWorkspace, Where, settle_spec
from dpt.backends import Backend, Formula
from dpt.contracts import ContractError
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
        settle_spec(self)


class TransmissionWorkspace(OperatorWorkspace):
    """Made by `prepare_transmission`.

    Attributes:
        pixels: The pixels of one view.
        views: The number of views.
        spec: What is computed.
        dtype: The Warp type of every buffer.
    """

    _ENGINES, _FORMULAS = ENGINES, (Formula.TRANSMISSION, Formula.TRANSMISSION_VJP)
    _FAULTS = ("the transmitted signal or its gradient is not finite",)

    def __init__(self, pixels: int, views: int, spec: TransmissionSpec, where: Where) -> None:
        self.pixels = whole_number("pixels", pixels)
        self.views = whole_number("views", views, most=MAX_ELEMENTS // self.pixels)
        super().__init__(instance_of("spec", spec, TransmissionSpec), self.views * self.pixels, where)

    def _describe(self, inputs: Sequence[Any]) -> list[Buffer]:
        depths, beam = inputs
        if not isinstance(beam, wp.array):
            if isinstance(beam, bool) or not isinstance(beam, Real):
                raise ContractError(f"open_beam is a {type(beam).__name__}; a number or a wp.array is needed")
            if not 0 <= float(beam) < math.inf:
                raise ContractError(f"open_beam is {beam}; a finite number that is not negative is needed")
            if self.spec.active_beam:
                raise ContractError("open_beam is a number, so has no gradient; active_beam needs a wp.array")
            beam = None
        return [
            Buffer("L", depths, self.dtype, [(self._size,)], "active_depth", self.spec.signed),
            Buffer(
                "open_beam", beam, self.dtype, [(1,), (self.pixels,)], "active_beam", False, optional=True
            ),
        ]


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
    return TransmissionWorkspace(pixels, views, spec, (device, stream, backend))


def transmit(
    L: wp.array,
    open_beam: wp.array | float,
    *,
    workspace: TransmissionWorkspace,
    out_signal: wp.array,
    stream: wp.Stream | None = None,
    tape: wp.Tape | None = None,
    validate: bool = True,
) -> None:
    """Write `open_beam * exp(-L)`. It is the open beam itself at L = 0, and falls to 0 when opaque.

    Args:
        L: Optical depths, (views * pixels,).
        open_beam: The signal with nothing in the beam, in any unit: a number, or an array of shape (1,)
            or (pixels,).
        workspace: From `prepare_transmission`.
        out_signal: (views * pixels,), in the unit of `open_beam`.
        stream: None, or the workspace's stream.
        tape: Records one step that adds into the `.grad` of the active inputs.
        validate: Whether to check the values before and after. Otherwise faults collect until
            `workspace.check_status()`.
    """
    instance_of("workspace", workspace, TransmissionWorkspace)
    workspace._apply((L, open_beam), out_signal, stream, tape, validate)


def transmission_vjp(
    L: wp.array,
    open_beam: wp.array | float,
    *,
    adj_signal: wp.array,
    workspace: TransmissionWorkspace,
    out_L: wp.array | None = None,
    out_open_beam: wp.array | None = None,
    stream: wp.Stream | None = None,
    validate: bool = True,
    accumulate: bool = False,
) -> None:
    """Write the cotangents of `transmit`'s inputs. The other arguments are those of `transmit`.

    Args:
        adj_signal: The cotangent of the signal, (views * pixels,).
        out_L: `-adj_signal * signal`, which the projector takes as `adj_L` or `depth_seeds`.
        out_open_beam: Shaped like `open_beam`; each value is summed, in a fixed order, over its rays.
        accumulate: Whether to add to the outputs.
    """
    instance_of("workspace", workspace, TransmissionWorkspace)._refuse_tape("transmission_vjp")
    outs = {"out_L": out_L, "out_open_beam": out_open_beam}
    workspace._pull_back((L, open_beam), adj_signal, outs, stream, validate, accumulate)
