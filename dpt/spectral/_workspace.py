"""What a spectral call needs ahead of time, and how each back end runs it."""

import numpy as np
import warp as wp

from dpt._arguments import MAX_ELEMENTS, Floats, ceil_div, whole_number
from dpt._reference import spectral as reference
from dpt._runtime.buffers import STORAGE
from dpt._runtime.devices import DeviceLike, resolve_device
from dpt._runtime.host_results import as_floats, store_result
from dpt._runtime.workspace import Workspace
from dpt._spectrum import detector_response
from dpt.backends import Backend, Choice, Formula
from dpt.backends._table import choose
from dpt.contracts import ContractError
from dpt.kernels import spectral as kernels
from dpt.kernels.stripes import stripe_total_kernel
from dpt.spectral._spec import SpectralSpec, attenuation_table

# The spectrum's gradient has this many partial sums, shared among however many energies there are.
_PARTIALS = 1 << 16


class SpectralWorkspace(Workspace):
    """Made by `prepare_spectral`.

    Attributes:
        pixels: The pixels of all views together.
        spec: What is computed.
        dtype: The Warp type of every buffer.
    """

    _FAULTS = ("the spectral signal or its gradient is not finite",)

    def __init__(
        self, pixels: int, spec: SpectralSpec, device: wp.Device, stream: wp.Stream | None, choice: Choice
    ) -> None:
        super().__init__(device, stream, choice)
        self.pixels = pixels
        self.spec = spec
        self.dtype = STORAGE[spec.precision]
        real = self.dtype if spec.numerics == "fast" else wp.float64
        self._table = self._constants(attenuation_table(spec), real)
        self._response = self._constants(detector_response(spec.energies_kev, spec.detector), real)
        if spec.active_photons:
            self._partials = self._scratch(_PARTIALS, wp.float64)
        if self.backend is Backend.REFERENCE:
            return
        simd = self.backend is Backend.SIMD
        self._pixel_kernel = (kernels.simd_detect_kernel if simd else kernels.detect_kernel)(self.dtype, real)
        self._run.load(self._pixel_kernel)
        if spec.active_photons:
            factory = kernels.simd_photon_stripe_kernel if simd else kernels.photon_stripe_kernel
            self._stripe_kernel = factory(self.dtype, real)
            self._run.load(self._stripe_kernel)
            self._run.load(stripe_total_kernel(self.dtype))

    def _constants(self, values: Floats, dtype: type) -> wp.array:
        array = self._scratch(values.shape, dtype)
        with self._run.scope():
            array.assign(np.ascontiguousarray(values))
        return array

    def _detect(
        self,
        paths: wp.array,
        photons: wp.array,
        seeds: wp.array | None,
        out: wp.array,
        status: wp.array,
        accumulate: bool = False,
    ) -> None:
        """Write the signal or, given `seeds`, the cotangent of the paths."""
        arguments = (paths, photons, self._table, self._response, seeds, accumulate, out, status)
        if self.backend is Backend.REFERENCE:
            values = as_floats(paths).reshape(-1, self.pixels), as_floats(photons), *self._host_constants()
            if seeds is None:
                store_result(lambda: reference.signal(*values), out, status, accumulate)
            else:
                store_result(lambda: reference.path_vjp(*values, as_floats(seeds)), out, status, accumulate)
        elif self.backend is Backend.SIMD:
            self._run.workers(self._pixel_kernel, ceil_div(self.pixels, kernels.PIXELS_PER_JOB), *arguments)
        else:
            self._run.each(self._pixel_kernel, out.size, *arguments, grain=kernels.PIXELS_PER_JOB)

    def _photon_gradient(
        self, paths: wp.array, seeds: wp.array, out: wp.array, status: wp.array, accumulate: bool
    ) -> None:
        if self.backend is Backend.REFERENCE:
            values = as_floats(paths).reshape(-1, self.pixels), *self._host_constants(), as_floats(seeds)
            store_result(lambda: reference.photon_vjp(*values), out, status, accumulate)
            return
        simd = self.backend is Backend.SIMD
        stripes = min(_PARTIALS // out.size, -(-self.pixels // (kernels.PIXELS_PER_JOB if simd else 1)))
        arguments = (paths, self._table, self._response, seeds, stripes, self._partials)
        if simd:
            self._run.workers(self._stripe_kernel, stripes, *arguments)
        else:
            self._run.each(self._stripe_kernel, stripes * out.size, *arguments, grain=1024)
        total = stripe_total_kernel(self.dtype)
        self._run.each(total, out.size, self._partials, stripes, accumulate, out, status)

    def _host_constants(self) -> tuple[Floats, Floats]:
        return as_floats(self._table), as_floats(self._response)


def require_spec(spec: object) -> None:
    if not isinstance(spec, SpectralSpec):
        raise ContractError(f"spec is a {type(spec).__name__}; a SpectralSpec is needed")


def prepare_spectral(
    pixels: int,
    spec: SpectralSpec,
    *,
    device: DeviceLike = None,
    stream: wp.Stream | None = None,
    backend: Backend | str | None = None,
) -> SpectralWorkspace:
    """Choose a back end, load its kernels and allocate all that later calls need.

    The workspace holds the E x M attenuation table and, for active photons, 512 KiB of partial sums.
    Nothing in it depends on the number of pixels.

    Args:
        pixels: The pixels of all views together.
        spec: What to compute.
        device: By default CUDA when present, else the CPU.
        stream: The CUDA stream for all calls; by default the device's current one.
        backend: Forces a back end, and raises `ContractError` if it declines.
    """
    require_spec(spec)
    materials = len(spec.mass_attenuation)
    pixels = whole_number("pixels", pixels, most=MAX_ELEMENTS // materials)
    resolved = resolve_device(device, stream, backend)

    def limits(offer: Backend) -> str | None:
        if offer is Backend.SIMD and materials > kernels.SIMD_MATERIALS:
            return f"it takes at most {kernels.SIMD_MATERIALS} materials, not {materials}"
        return None

    choice = choose(
        (Formula.SPECTRAL, Formula.SPECTRAL_VJP),
        spec.precision,
        on_cuda=resolved.is_cuda,
        numerics=spec.numerics,
        forced=backend,
        limits=limits,
    )
    return SpectralWorkspace(pixels, spec, resolved, stream, choice)
