"""signal = beam * exp(-L) and its cotangents. The arithmetic is FP64 for both storage types."""

from functools import cache

import warp as wp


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
