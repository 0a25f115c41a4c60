"""The simd kernel for the image and its VJP. Its work is done in kernels/simd/transport.h."""

from functools import cache

import warp as wp

from dpt.kernels.simd import SCRATCH_BYTES, simd_kernel, simd_options
from dpt.kernels.transport import constants
from dpt.kernels.transport.histories import follow_histories

# Longer queues keep the vectors fuller, and shorter ones stay in the first cache.
_SIZES = {"JOB_HISTORIES": 8192, "QUEUE_RECORDS": 512, "SCRATCH_BYTES": SCRATCH_BYTES}


@cache
def simd_history_kernel() -> wp.Kernel:
    """The twin of `follow_histories`."""
    shared = {name: value for name, value in vars(constants).items() if name.isupper()}
    return simd_kernel(
        "const float* view_seeds = seeds.data ? seeds.data + first_seed : nullptr; "
        "dpt::follow_jobs(ticket, medium, beam, densities.data, key, first_batch, count, view_seeds, "
        "steps, tally);",
        simd_options("quads.h", "queues.h", "photons.h", "transport.h", **_SIZES, **shared),
    )(follow_histories.func)
