"""The last step of a sum over rays that was made in stripes, each in a fixed order."""

from functools import cache

import warp as wp


@cache
def stripe_total_kernel(dtype: type) -> wp.Kernel:
    """Output i is the sum of the `stripes` partial sums from `i * stripes` on."""

    @wp.kernel(module="unique", enable_backward=False)
    def total_stripes(
        first: int,
        partials: wp.array[wp.float64],
        stripes: int,
        out_totals: wp.array[dtype],
        out_status: wp.array[wp.int32],
        accumulate: bool,
    ) -> None:
        index = first + wp.tid()
        total = wp.float64(0.0)
        for stripe in range(stripes):
            total += partials[index * stripes + stripe]
        if accumulate:
            total += wp.float64(out_totals[index])
        out_totals[index] = dtype(total)
        if not wp.isfinite(dtype(total)):
            out_status[0] = 1

    return total_stripes
