"""How each back end runs the spectral operator. The caller's arrays are flat and have been checked."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import warp as wp

from dpt._arguments import MAX_ELEMENTS, ceil_div
from dpt._reference import spectral as reference
from dpt._runtime.buffers import STORAGE
from dpt._runtime.host_results import as_floats, store_result
from dpt._runtime.launcher import Launcher
from dpt._runtime.signal_calls import Output
from dpt._spectrum import detector_response
from dpt.backends._names import Backend, by_backend
from dpt.kernels import spectral as kernels
from dpt.kernels.stripes import stripe_total_kernel
from dpt.spectral._spec import SpectralSpec, attenuation_table

# The spectrum's gradient has this many partial sums, shared among however many energies there are.
_PARTIALS = 1 << 16


class Engine(ABC):
    MAX_MATERIALS = MAX_ELEMENTS

    def __init__(self, pixels: int, spec: SpectralSpec, run: Launcher, allocate: Callable) -> None:
        self._pixels, self._run, self._dtype = pixels, run, STORAGE[spec.precision]
        real = self._dtype if spec.numerics == "fast" else wp.float64
        constants = attenuation_table(spec), detector_response(spec.energies_kev, spec.detector)
        self._table, self._response = (allocate(values.shape, real) for values in constants)
        for array, values in zip((self._table, self._response), constants, strict=True):
            run.upload(array, values.astype(wp.dtype_to_numpy(real), order="C"))

    @abstractmethod
    def detect(self, paths: wp.array, photons: wp.array, seeds: wp.array | None, out: Output) -> None:
        """Write the signal or, given `seeds`, the cotangent of the paths."""

    @abstractmethod
    def photon_vjp(self, paths: wp.array, seeds: wp.array, out: Output) -> None: ...


class ReferenceEngine(Engine):
    def detect(self, paths: wp.array, photons: wp.array, seeds: wp.array | None, out: Output) -> None:
        by_material = as_floats(paths).reshape(-1, self._pixels)
        values = by_material, as_floats(photons), as_floats(self._table), as_floats(self._response)
        if seeds is None:
            store_result(lambda: reference.signal(*values), *out)
        else:
            store_result(lambda: reference.path_vjp(*values, as_floats(seeds)), *out)

    def photon_vjp(self, paths: wp.array, seeds: wp.array, out: Output) -> None:
        values = [
            as_floats(a) for a in (paths.reshape((-1, self._pixels)), self._table, self._response, seeds)
        ]
        store_result(lambda: reference.photon_vjp(*values), *out)


class ThreadEngine(Engine):
    """One thread per pixel, or per energy and stripe: the cuda and portable back ends."""

    def __init__(self, pixels: int, spec: SpectralSpec, run: Launcher, allocate: Callable) -> None:
        super().__init__(pixels, spec, run, allocate)
        self._detect, self._sum_stripes = self._make_kernels(self._dtype, self._table.dtype)
        run.load(self._detect)
        if spec.active_photons:
            self._partials = allocate(_PARTIALS, wp.float64)
            run.load(self._sum_stripes)
            run.load(stripe_total_kernel(self._dtype))

    def _make_kernels(self, *types: type) -> tuple[wp.Kernel, wp.Kernel]:
        variant = (*types, self._table.shape[1])
        return kernels.detect_kernel(*variant), kernels.photon_stripe_kernel(*variant)

    def detect(self, paths: wp.array, photons: wp.array, seeds: wp.array | None, out: Output) -> None:
        arguments = (paths, photons, self._table, self._response, seeds, *out)
        self._run.each(self._detect, self._pixels, *arguments, grain=kernels.PIXELS_PER_JOB)

    def photon_vjp(self, paths: wp.array, seeds: wp.array, out: Output) -> None:
        energies = out.values.size
        stripes = self._fill_partials(energies, paths, self._table, self._response, seeds)
        self._run.each(stripe_total_kernel(self._dtype), energies, self._partials, stripes, *out)

    def _fill_partials(self, energies: int, *inputs: wp.array) -> int:
        """Return the number of partial sums for each energy."""
        stripes = min(_PARTIALS // energies, self._pixels)
        self._run.each(self._sum_stripes, stripes * energies, *inputs, stripes, self._partials, grain=1024)
        return stripes


class SimdEngine(ThreadEngine):
    """The same steps, with kernels that take a job of many pixels at a time."""

    MAX_MATERIALS = kernels.SIMD_MATERIALS

    def _make_kernels(self, *types: type) -> tuple[wp.Kernel, wp.Kernel]:
        return kernels.simd_detect_kernel(*types), kernels.simd_photon_stripe_kernel(*types)

    def detect(self, paths: wp.array, photons: wp.array, seeds: wp.array | None, out: Output) -> None:
        jobs = ceil_div(self._pixels, kernels.PIXELS_PER_JOB)
        self._run.workers(self._detect, jobs, paths, photons, self._table, self._response, seeds, *out)

    def _fill_partials(self, energies: int, *inputs: wp.array) -> int:
        stripes = min(_PARTIALS // energies, ceil_div(self._pixels, kernels.PIXELS_PER_JOB))
        self._run.workers(self._sum_stripes, stripes, *inputs, stripes, self._partials)
        return stripes


ENGINES: dict[Backend, type[Engine]] = by_backend(ReferenceEngine, ThreadEngine, SimdEngine)
