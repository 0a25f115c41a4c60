"""The signal of a spectrum behind several materials, and its cotangents.

`dtype` is the storage type and `real` the type of the arithmetic. `paths` holds material after material,
`table` is (energies, materials), and nothing is stored for each pixel and energy.
"""

from functools import cache
from typing import Literal

import warp as wp

from dpt.kernels.simd import simd_options

PIXELS_PER_JOB = 2048
# The size of the arrays on the stack in spectral.h.
SIMD_MATERIALS = 16
_SIMD_OPTIONS = simd_options(
    "exponential.h", "spectral.h", SIMD_MATERIALS=SIMD_MATERIALS, PIXELS_PER_JOB=PIXELS_PER_JOB
)


@cache
def transmitted_function(dtype: type, real: type) -> wp.Function:
    @wp.func
    def transmitted(
        paths: wp.array[dtype], table: wp.array[real, Literal[2]], energy: int, pixel: int
    ) -> real:
        pixels = paths.shape[0] // table.shape[1]
        depth = real(0.0)
        for material in range(table.shape[1]):
            depth += table[energy, material] * real(paths[material * pixels + pixel])
        return wp.exp(-depth)

    return transmitted


@cache
def detect_kernel(dtype: type, real: type) -> wp.Kernel:
    """One thread per output: a pixel's signal or, when `seeds` is not empty, the cotangent of one path."""
    transmitted = transmitted_function(dtype, real)

    @wp.kernel(module="unique", enable_backward=False)
    def detect_spectrum(
        first: int,
        paths: wp.array[dtype],
        photons: wp.array[dtype],
        table: wp.array[real, Literal[2]],
        response: wp.array[real],
        seeds: wp.array[dtype],
        out_values: wp.array[dtype],
        out_status: wp.array[wp.int32],
        accumulate: bool,
    ) -> None:
        index = first + wp.tid()
        pixels = paths.shape[0] // table.shape[1]
        material = index // pixels
        pixel = index % pixels
        total = real(0.0)
        for energy in range(table.shape[0]):
            share = real(photons[energy]) * response[energy] * transmitted(paths, table, energy, pixel)
            if seeds.shape[0] > 0:
                share *= table[energy, material]
            total += share
        if seeds.shape[0] > 0:
            total *= -real(seeds[pixel])
        if accumulate:
            total += real(out_values[index])
        out_values[index] = dtype(total)
        if not wp.isfinite(dtype(total)):
            out_status[0] = 1

    return detect_spectrum


@cache
def photon_stripe_kernel(dtype: type, real: type) -> wp.Kernel:
    """A thread sums one energy's cotangent over the pixels stripe, stripe + stripes, ..."""
    transmitted = transmitted_function(dtype, real)

    @wp.kernel(module="unique", enable_backward=False)
    def sum_photon_stripes(
        first: int,
        paths: wp.array[dtype],
        table: wp.array[real, Literal[2]],
        response: wp.array[real],
        seeds: wp.array[dtype],
        stripes: int,
        out_partials: wp.array[wp.float64],
    ) -> None:
        index = first + wp.tid()
        energy = index // stripes
        stripe = index % stripes
        total = wp.float64(0.0)
        for turn in range((seeds.shape[0] - 1 - stripe) // stripes + 1):
            pixel = stripe + turn * stripes
            total += wp.float64(real(seeds[pixel]) * transmitted(paths, table, energy, pixel))
        out_partials[index] = total * wp.float64(response[energy])

    return sum_photon_stripes


@cache
def simd_detect_kernel(dtype: type, real: type) -> wp.Kernel:
    @wp.func_native(
        "return dpt::detect_jobs(ticket, paths, photons, table, response, seeds, accumulate, out);"
    )
    def detect_jobs(
        ticket: wp.array[wp.int64],
        paths: wp.array[dtype],
        photons: wp.array[dtype],
        table: wp.array[real, Literal[2]],
        response: wp.array[real],
        seeds: wp.array[dtype],
        accumulate: bool,
        out: wp.array[dtype],
    ) -> bool: ...

    @wp.kernel(module="unique", module_options=_SIMD_OPTIONS)
    def simd_detect_spectrum(
        worker: int,
        ticket: wp.array[wp.int64],
        paths: wp.array[dtype],
        photons: wp.array[dtype],
        table: wp.array[real, Literal[2]],
        response: wp.array[real],
        seeds: wp.array[dtype],
        out_values: wp.array[dtype],
        out_status: wp.array[wp.int32],
        accumulate: bool,
    ) -> None:
        if not detect_jobs(ticket, paths, photons, table, response, seeds, accumulate, out_values):
            out_status[0] = 1

    return simd_detect_spectrum


@cache
def simd_photon_stripe_kernel(dtype: type, real: type) -> wp.Kernel:
    @wp.func_native("dpt::photon_stripe_jobs(ticket, paths, table, response, seeds, stripes, out);")
    def photon_stripe_jobs(
        ticket: wp.array[wp.int64],
        paths: wp.array[dtype],
        table: wp.array[real, Literal[2]],
        response: wp.array[real],
        seeds: wp.array[dtype],
        stripes: int,
        out: wp.array[wp.float64],
    ) -> None: ...

    @wp.kernel(module="unique", module_options=_SIMD_OPTIONS)
    def simd_sum_photon_stripes(
        worker: int,
        ticket: wp.array[wp.int64],
        paths: wp.array[dtype],
        table: wp.array[real, Literal[2]],
        response: wp.array[real],
        seeds: wp.array[dtype],
        stripes: int,
        out_partials: wp.array[wp.float64],
    ) -> None:
        photon_stripe_jobs(ticket, paths, table, response, seeds, stripes, out_partials)

    return simd_sum_photon_stripes
