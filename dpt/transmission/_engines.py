"""How each back end runs transmission. Every array here is flat and has been checked."""

from collections.abc import Callable

import warp as wp

from dpt._arguments import ceil_div
from dpt._reference import transmission as reference
from dpt._runtime.host_results import as_floats, store_result
from dpt._runtime.launcher import Launcher
from dpt._runtime.signal_calls import Output
from dpt.backends._names import Backend, by_backend
from dpt.kernels import transmission as kernels
from dpt.kernels.stripes import stripe_total_kernel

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
    """One thread per ray or stripe: the cuda and portable back ends."""

    _KERNELS = (kernels.transmit_kernel, kernels.beam_stripe_kernel, stripe_total_kernel)

    def __init__(
        self, pixels: int, dtype: type, active_beam: bool, run: Launcher, allocate: Callable
    ) -> None:
        self._run = run
        self._transmit, self._sum_stripes, self._total = (factory(dtype) for factory in self._KERNELS)
        run.load(self._transmit)
        if active_beam:
            self._partials = allocate(max(pixels, _STRIPES), wp.float64)
            run.load(self._sum_stripes)
            run.load(self._total)

    def attenuate(
        self, depths: wp.array, beam: wp.array, scale: float, seeds: wp.array | None, out: Output
    ) -> None:
        self._launch(self._transmit, depths.size, kernels.RAYS_PER_JOB, depths, beam, scale, seeds, *out)

    def beam_vjp(self, depths: wp.array, seeds: wp.array, out: Output) -> None:
        pixels = out.values.size
        stripes = min(_STRIPES, depths.size) if pixels == 1 else pixels
        self._launch(
            self._sum_stripes, stripes, kernels.STRIPES_PER_JOB, depths, seeds, stripes, self._partials
        )
        self._run.each(self._total, pixels, self._partials, stripes // pixels, *out)

    def _launch(self, kernel: wp.Kernel, count: int, per_job: int, *arguments: object) -> None:
        self._run.each(kernel, count, *arguments, grain=per_job)


class SimdEngine(ThreadEngine):
    """The same steps, with kernels that take a job of many items at a time."""

    _KERNELS = (kernels.simd_transmit_kernel, kernels.simd_beam_stripe_kernel, stripe_total_kernel)

    def _launch(self, kernel: wp.Kernel, count: int, per_job: int, *arguments: object) -> None:
        self._run.workers(kernel, ceil_div(count, per_job), *arguments)


ENGINES: dict[Backend, type[ReferenceEngine | ThreadEngine]] = by_backend(
    ReferenceEngine, ThreadEngine, SimdEngine
)
