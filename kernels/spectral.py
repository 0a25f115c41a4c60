"""The signal of a spectrum behind several materials, and its cotangents.

`dtype` is the storage type and `real` the type of the arithmetic. `paths` holds material after material,
`table` is (energies, materials), and nothing is stored for each pixel and energy.
"""

from collections.abc import Callable
from functools import cache
from typing import Literal

import warp as wp

from dpt.kernels.simd import simd_kernel, simd_options

PIXELS_PER_JOB = 2048
# The size of the arrays on the stack in spectral.h.
SIMD_MATERIALS = 16


def _define(simd: bool, statement: str) -> Callable[[Callable], wp.Kernel]:
    """Return the decorator of a Warp kernel, or that of its twin, whose body is `statement`."""
    if not simd:
        return wp.kernel(module="unique", enable_backward=False)
    sizes = {"SIMD_MATERIALS": SIMD_MATERIALS, "PIXELS_PER_JOB": PIXELS_PER_JOB}
    return simd_kernel(statement, simd_options("exponential.h", "spectral.h", **sizes))


@cache
def detect_kernel(dtype: type, real: type, materials: int, simd: bool = False) -> wp.Kernel:
    """One thread per pixel writes its signal or, when `seeds` is not empty, the cotangents of its paths.

    The number of materials is fixed, so that the paths stay in registers while the energies pass.
    """
    PerMaterial = wp.types.vector(materials, real)

    @_define(
        simd,
        "if (!dpt::detect_jobs(ticket, paths, photons, table, response, seeds, accumulate, out_values)) "
        "out_status.data[0] = 1;",
    )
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
        pixel = first + wp.tid()
        pixels = paths.shape[0] // materials
        own = PerMaterial()
        for m in range(materials):
            own[m] = real(paths[m * pixels + pixel])
        signal = real(0.0)
        slopes = PerMaterial()
        attenuation = PerMaterial()
        for energy in range(table.shape[0]):
            for m in range(materials):
                attenuation[m] = table[energy, m]
            share = real(photons[energy]) * response[energy] * wp.exp(-wp.dot(attenuation, own))
            signal += share
            slopes -= share * attenuation
        for m in range(materials):
            if m == 0 or seeds.shape[0] > 0:
                value = signal
                if seeds.shape[0] > 0:
                    value = real(seeds[pixel]) * slopes[m]
                if accumulate:
                    value += real(out_values[m * pixels + pixel])
                out_values[m * pixels + pixel] = dtype(value)
                if not wp.isfinite(dtype(value)):
                    out_status[0] = 1

    return detect_spectrum


@cache
def photon_stripe_kernel(dtype: type, real: type, materials: int, simd: bool = False) -> wp.Kernel:
    """A thread sums one energy's cotangent over the pixels stripe, stripe + stripes, ..."""

    @_define(simd, "dpt::photon_stripe_jobs(ticket, paths, table, response, seeds, stripes, out_partials);")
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
            depth = real(0.0)
            for m in range(materials):
                depth += table[energy, m] * real(paths[m * seeds.shape[0] + pixel])
            total += wp.float64(real(seeds[pixel]) * wp.exp(-depth))
        out_partials[index] = total * wp.float64(response[energy])

    return sum_photon_stripes
