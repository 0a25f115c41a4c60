"""What a transmission call needs ahead of time, and how each back end runs it."""

from dataclasses import dataclass
from numbers import Real

import warp as wp

from dpt._arguments import MAX_ELEMENTS, ceil_div, flag, one_of, whole_number
from dpt._reference import transmission as reference
from dpt._runtime.buffers import STORAGE
from dpt._runtime.devices import DeviceLike, resolve_device
from dpt._runtime.host_results import as_floats, store_result
from dpt._runtime.workspace import Workspace
from dpt.backends import Backend, Choice, Formula, Precision
from dpt.backends._table import choose
from dpt.contracts import ContractError
from dpt.kernels import transmission as kernels
from dpt.kernels.stripes import stripe_total_kernel

# The gradient of a uniform beam is summed in this many interleaved stripes, whatever the thread count.
_STRIPES = 4096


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
        self.pixels = pixels
        self.views = views
        self.spec = spec
        self.dtype = STORAGE[spec.precision]
        # A beam given as a number scales this one.
        self._unit_beam = self._scratch(1, self.dtype)
        with self._run.scope():
            self._unit_beam.fill_(1)
        if spec.active_beam:
            self._partials = self._scratch(max(pixels, _STRIPES), wp.float64)
        if self.backend is Backend.REFERENCE:
            return
        simd = self.backend is Backend.SIMD
        self._ray_kernel = (kernels.simd_transmit_kernel if simd else kernels.transmit_kernel)(self.dtype)
        self._run.load(self._ray_kernel)
        if spec.active_beam:
            factory = kernels.simd_beam_stripe_kernel if simd else kernels.beam_stripe_kernel
            self._stripe_kernel = factory(self.dtype)
            self._run.load(self._stripe_kernel)
            self._run.load(stripe_total_kernel(self.dtype))

    def _attenuate(
        self,
        depths: wp.array,
        open_beam: wp.array | float,
        seeds: wp.array | None,
        out: wp.array,
        status: wp.array,
        accumulate: bool = False,
    ) -> None:
        """Write the signal or, given `seeds`, the cotangent of the depths."""
        beam = open_beam if isinstance(open_beam, wp.array) else self._unit_beam
        scale = float(open_beam) if isinstance(open_beam, Real) else 1.0
        arguments = (depths, beam, scale, seeds, accumulate, out, status)
        if self.backend is Backend.REFERENCE:
            values = as_floats(depths), scale * as_floats(beam)
            if seeds is None:
                store_result(lambda: reference.signal(*values), out, status, accumulate)
            else:
                store_result(lambda: reference.depth_vjp(*values, as_floats(seeds)), out, status, accumulate)
        elif self.backend is Backend.SIMD:
            self._run.workers(self._ray_kernel, ceil_div(depths.size, kernels.RAYS_PER_JOB), *arguments)
        else:
            self._run.each(self._ray_kernel, depths.size, *arguments)

    def _beam_gradient(
        self, depths: wp.array, seeds: wp.array, out: wp.array, status: wp.array, accumulate: bool
    ) -> None:
        if self.backend is Backend.REFERENCE:
            store_result(
                lambda: reference.beam_vjp(as_floats(depths), as_floats(seeds), out.size),
                out,
                status,
                accumulate,
            )
            return
        stripes = min(_STRIPES, depths.size) if out.size == 1 else out.size
        arguments = (depths, seeds, stripes, self._partials)
        if self.backend is Backend.SIMD:
            self._run.workers(self._stripe_kernel, ceil_div(stripes, kernels.STRIPES_PER_JOB), *arguments)
        else:
            self._run.each(self._stripe_kernel, stripes, *arguments, grain=kernels.STRIPES_PER_JOB)
        total = stripe_total_kernel(self.dtype)
        self._run.each(total, out.size, self._partials, stripes // out.size, accumulate, out, status)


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
    if not isinstance(spec, TransmissionSpec):
        raise ContractError(f"spec is a {type(spec).__name__}; a TransmissionSpec is needed")
    pixels = whole_number("pixels", pixels)
    views = whole_number("views", views, most=MAX_ELEMENTS // pixels)
    resolved = resolve_device(device, stream, backend)
    formulas = (Formula.TRANSMISSION, Formula.TRANSMISSION_VJP)
    choice = choose(formulas, spec.precision, on_cuda=resolved.is_cuda, forced=backend)
    return TransmissionWorkspace(pixels, views, spec, resolved, stream, choice)
