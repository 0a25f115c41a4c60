"""How each back end runs the spectral operator. The inputs are the paths and the photons."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import warp as wp

from dpt._arguments import ceil_div
from dpt._reference import spectral as reference
from dpt._runtime.buffers import Output
from dpt._runtime.host_results import ReferenceEngine
from dpt._spectrum import detector_response
from dpt.backends._names import by_backend
from dpt.kernels.spectral import PIXELS_PER_JOB, detect_kernel, photon_stripe_kernel
from dpt.kernels.stripes import stripe_total_kernel
from dpt.spectral._spec import attenuation_table

# The spectrum's gradient has this many partial sums, shared among however many energies there are.
_PARTIALS = 1 << 16


def _upload_tables(workspace: Any, real: type) -> tuple[wp.array, wp.array]:
    """Return the attenuation (energies, materials), and the detector's response."""
    spec, table = workspace.spec, attenuation_table(workspace.spec)
    response = workspace._constant(detector_response(spec.energies_kev, spec.detector), real)
    return workspace._constant(table.ravel(), real).reshape(table.shape), response


def _make_reference(workspace: Any) -> ReferenceEngine:
    tables = [array.numpy() for array in _upload_tables(workspace, wp.float64)]
    return ReferenceEngine(partial(reference.signal, *tables), partial(reference.cotangents, *tables))


class KernelEngine:
    """One thread per pixel, or per energy and stripe. The `simd` twins take a job of many pixels at once."""

    def __init__(self, workspace: Any, simd: bool = False) -> None:
        self._run, self._pixels, spec = workspace._run, workspace.pixels, workspace.spec
        real = workspace.dtype if spec.numerics == "fast" else wp.float64
        self._tables = _upload_tables(workspace, real)
        variant = workspace.dtype, real, len(spec.mass_attenuation), simd
        self._detect = detect_kernel(*variant)
        self._run.load(self._detect)
        if spec.active_photons:
            shares = ceil_div(self._pixels, PIXELS_PER_JOB if simd else 1)
            self._stripes = min(_PARTIALS // len(spec.energies_kev), shares)
            self._partials = workspace._scratch(_PARTIALS, wp.float64)
            self._sum_stripes = photon_stripe_kernel(*variant)
            self._run.load(self._sum_stripes)
            self._run.load(stripe_total_kernel(workspace.dtype))

    def forward(self, inputs: Sequence[wp.array], out: Output, seeds: wp.array | None = None) -> None:
        """Write the signal or, given `seeds`, the cotangent of the paths."""
        self._run.each(self._detect, self._pixels, *inputs, *self._tables, seeds, *out, grain=PIXELS_PER_JOB)

    def vjp(self, inputs: Sequence[wp.array], seeds: wp.array, outs: Sequence[Output | None]) -> None:
        (paths, photons), (by_paths, by_photons), each = inputs, outs, self._run.each
        if by_paths:
            self.forward(inputs, by_paths, seeds)
        if by_photons:
            arguments = paths, *self._tables, seeds, self._stripes, self._partials
            each(self._sum_stripes, self._stripes * photons.size, *arguments, grain=photons.size)
            each(stripe_total_kernel(seeds.dtype), photons.size, self._partials, self._stripes, *by_photons)


ENGINES = by_backend(_make_reference, KernelEngine, partial(KernelEngine, simd=True))
