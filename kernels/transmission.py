"""signal = beam * exp(-L) and its cotangents. The arithmetic is FP64 for both storage types."""

from functools import cache

import warp as wp

from dpt.kernels.simd import simd_options

RAYS_PER_JOB = 1 << 15
STRIPES_PER_JOB = 1 << 10
_SIMD_OPTIONS = simd_options(
    "exponential.h", "transmission.h", RAYS_PER_JOB=RAYS_PER_JOB, STRIPES_PER_JOB=STRIPES_PER_JOB
)


@cache
def transmit_kernel(dtype: type) -> wp.Kernel:
    """Writes the signal or, when `seeds` is not empty, the cotangent of the depths."""

    @wp.kernel(module="unique", enable_backward=False)
    def transmit_rays(
        first: int,
        depths: wp.array[dtype],
        beam: wp.array[dtype],
        scale: wp.float64,
        seeds: wp.array[dtype],
        out_values: wp.array[dtype],
        out_status: wp.array[wp.int32],
        accumulate: bool,
    ) -> None:
        ray = first + wp.tid()
        # Applied twice, this keeps a bright beam's signal where exp(-L) alone would underflow.
        half = wp.exp(wp.float64(-0.5) * wp.float64(depths[ray]))
        rest = half
        if seeds.shape[0] > 0:
            rest = -wp.float64(seeds[ray]) * half
        value = scale * wp.float64(beam[ray % beam.shape[0]]) * half * rest
        if accumulate:
            value += wp.float64(out_values[ray])
        out_values[ray] = dtype(value)
        if not wp.isfinite(dtype(value)):
            out_status[0] = 1

    return transmit_rays


@cache
def beam_stripe_kernel(dtype: type) -> wp.Kernel:
    """Sums seed * exp(-L) over the rays stripe, stripe + stripes, ..."""

    @wp.kernel(module="unique", enable_backward=False)
    def sum_beam_stripes(
        first: int,
        depths: wp.array[dtype],
        seeds: wp.array[dtype],
        stripes: int,
        out_partials: wp.array[wp.float64],
    ) -> None:
        stripe = first + wp.tid()
        total = wp.float64(0.0)
        for turn in range((depths.shape[0] - 1 - stripe) // stripes + 1):
            ray = stripe + turn * stripes
            half = wp.exp(wp.float64(-0.5) * wp.float64(depths[ray]))
            total += wp.float64(seeds[ray]) * half * half
        out_partials[stripe] = total

    return sum_beam_stripes


@cache
def simd_transmit_kernel(dtype: type) -> wp.Kernel:
    @wp.func_native("return dpt::transmit_jobs(ticket, depths, beam, scale, seeds, accumulate, out);")
    def transmit_jobs(
        ticket: wp.array[wp.int64],
        depths: wp.array[dtype],
        beam: wp.array[dtype],
        scale: wp.float64,
        seeds: wp.array[dtype],
        accumulate: bool,
        out: wp.array[dtype],
    ) -> bool: ...

    @wp.kernel(module="unique", module_options=_SIMD_OPTIONS)
    def simd_transmit_rays(
        worker: int,
        ticket: wp.array[wp.int64],
        depths: wp.array[dtype],
        beam: wp.array[dtype],
        scale: wp.float64,
        seeds: wp.array[dtype],
        out_values: wp.array[dtype],
        out_status: wp.array[wp.int32],
        accumulate: bool,
    ) -> None:
        if not transmit_jobs(ticket, depths, beam, scale, seeds, accumulate, out_values):
            out_status[0] = 1

    return simd_transmit_rays


@cache
def simd_beam_stripe_kernel(dtype: type) -> wp.Kernel:
    @wp.func_native("dpt::beam_stripe_jobs(ticket, depths, seeds, stripes, out);")
    def beam_stripe_jobs(
        ticket: wp.array[wp.int64],
        depths: wp.array[dtype],
        seeds: wp.array[dtype],
        stripes: int,
        out: wp.array[wp.float64],
    ) -> None: ...

    @wp.kernel(module="unique", module_options=_SIMD_OPTIONS)
    def simd_sum_beam_stripes(
        worker: int,
        ticket: wp.array[wp.int64],
        depths: wp.array[dtype],
        seeds: wp.array[dtype],
        stripes: int,
        out_partials: wp.array[wp.float64],
    ) -> None:
        beam_stripe_jobs(ticket, depths, seeds, stripes, out_partials)

    return simd_sum_beam_stripes
