"""How each back end runs transmission. Every array here is flat and has been checked."""

from collections.abc import Callable

import warp as wp

from dpt._reference import transmission as reference
from dpt._runtime.host_results import as_floats, store_result
from dpt._runtime.launcher import Launcher
from dpt._runtime.signal_calls import Output
from dpt.backends._names import Backend, by_backend
from dpt.kernels.stripes import stripe_total_kernel
from dpt.kernels.transmission import beam_stripe_kernel, transmit_kernel

# The gradient of a uniform beam is summed in this many interleaved stripes, whatever the thread count.
_STRIPES = 4096


class ReferenceEngine:
    def __init__(self, *settings: object) -> None:
        """NumPy needs no kernels and no scratch."""

    def attenuate(
        self, depths: wp.array, beam: wp.array, scale: float, seeds: wp.array | None, out: Output
    ) -> None:
        """Write the signal of `scale * beam` or, given `seeds`, the cotangent of the depths."""
        values = as_floats(depths), scale * as_floats(beam)
        if seeds is None:
            store_result(lambda: reference.signal(*values), *out)
        else:
            store_result(lambda: reference.depth_vjp(*values, as_floats(seeds)), *out)

    def beam_vjp(self, depths: wp.array, seeds: wp.array, out: Output) -> None:
        store_result(lambda: reference.beam_vjp(as_floats(depths), as_floats(seeds), out.values.size), *out)


class ThreadEngine:
    """One thread per ray or stripe. It serves simd too, as the projection takes most of any job."""

    def __init__(
        self, pixels: int, dtype: type, active_beam: bool, run: Launcher, allocate: Callable
    ) -> None:
        self._run, self._dtype = run, dtype
        run.load(transmit_kernel(dtype))
        if active_beam:
            self._partials = allocate(max(pixels, _STRIPES), wp.float64)
            run.load(beam_stripe_kernel(dtype))
            run.load(stripe_total_kernel(dtype))

    def attenuate(
        self, depths: wp.array, beam: wp.array, scale: float, seeds: wp.array | None, out: Output
    ) -> None:
        self._run.each(transmit_kernel(self._dtype), depths.size, depths, beam, scale, seeds, *out)

    def beam_vjp(self, depths: wp.array, seeds: wp.array, out: Output) -> None:
        pixels, sum_stripes = out.values.size, beam_stripe_kernel(self._dtype)
        stripes = min(_STRIPES, depths.size) if pixels == 1 else pixels
        self._run.each(sum_stripes, stripes, depths, seeds, stripes, self._partials, grain=1024)
        self._run.each(stripe_total_kernel(self._dtype), pixels, self._partials, stripes // pixels, *out)


ENGINES: dict[Backend, type[ReferenceEngine | ThreadEngine]] = by_backend(
    ReferenceEngine, ThreadEngine, ThreadEngine
)
