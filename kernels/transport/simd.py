"""The simd kernel for the image and its VJP. Its work is done in kernels/simd/transport.h."""

from functools import cache

import warp as wp

from dpt.kernels.simd import simd_kernel, simd_options
from dpt.kernels.transport import constants
from dpt.kernels.transport.scene import Beam, Medium, Tally

JOB_HISTORIES = 8192
# Longer queues keep the vectors fuller, and shorter ones stay in the first cache.
_QUEUE_RECORDS = 512


@cache
def simd_history_kernel() -> wp.Kernel:
    """Takes the arguments of `follow_histories`, after the number of histories."""
    shared = {name: value for name, value in vars(constants).items() if name.isupper()}
    headers = "quads.h", "queues.h", "photons.h", "transport.h"
    options = simd_options(*headers, JOB_HISTORIES=JOB_HISTORIES, QUEUE_RECORDS=_QUEUE_RECORDS, **shared)

    @simd_kernel(
        "const float* view_seeds = seeds.data ? seeds.data + first_seed : nullptr; "
        "dpt::follow_jobs(ticket, medium, beam, densities.data, key, first_batch, histories, view_seeds,"
        " steps, tally);",
        options,
    )
    def simd_follow_histories(
        histories: int,
        medium: Medium,
        beam: Beam,
        densities: wp.array[float],
        key: wp.uint64,
        first_batch: int,
        seeds: wp.array[float],
        first_seed: int,
        steps: float,
        tally: Tally,
    ) -> None: ...

    return simd_follow_histories
