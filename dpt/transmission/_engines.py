"""How each back end runs transmission. The inputs are the depths, and the beam as an array or a number."""

from collections.abc import Sequence
from typing import Any

import warp as wp

from dpt._reference import transmission as reference
from dpt._runtime.buffers import Output
from dpt._runtime.host_results import ReferenceEngine
from dpt.backends._names import by_backend
from dpt.kernels.stripes import stripe_total_kernel
from dpt.kernels.transmission import beam_stripe_kernel, transmit_kernel

# The gradient of a uniform beam is summed in this many interleaved stripes, whatever the thread count.
_STRIPES = 4096


class KernelEngine:
    """One thread per ray or stripe. It serves simd too, as the projection takes most of any job."""

    def __init__(self, workspace: Any) -> None:
        self._run, dtype = workspace._run, workspace.dtype
        # A beam given as a number scales this one.
        self._unit_beam = workspace._constant([1], dtype)
        self._run.load(transmit_kernel(dtype))
        if workspace.spec.active_beam:
            self._partials = workspace._scratch(max(workspace.pixels, _STRIPES), wp.float64)
            self._run.load(beam_stripe_kernel(dtype))
            self._run.load(stripe_total_kernel(dtype))

    def forward(self, inputs: Sequence[Any], out: Output, seeds: wp.array | None = None) -> None:
        """Write the signal or, given `seeds`, the cotangent of the depths."""
        depths, beam = inputs
        scaled = (beam, 1.0) if isinstance(beam, wp.array) else (self._unit_beam, float(beam))
        self._run.each(transmit_kernel(depths.dtype), depths.size, depths, *scaled, seeds, *out)

    def vjp(self, inputs: Sequence[Any], seeds: wp.array, outs: Sequence[Output | None]) -> None:
        (depths, beam), (by_depths, by_beam), each = inputs, outs, self._run.each
        if by_depths:
            self.forward(inputs, by_depths, seeds)
        if by_beam:
            stripes = min(_STRIPES, depths.size) if beam.size == 1 else beam.size
            each(beam_stripe_kernel(beam.dtype), stripes, depths, seeds, stripes, self._partials, grain=1024)
            each(stripe_total_kernel(beam.dtype), beam.size, self._partials, stripes // beam.size, *by_beam)


ENGINES = by_backend(
    lambda _: ReferenceEngine(reference.signal, reference.cotangents), KernelEngine, KernelEngine
)
