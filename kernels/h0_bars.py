"""Listing a merge tree's bars in order of birth voxel: count them by runs, add up, then write."""

from functools import cache

import warp as wp

from dpt.kernels.h0_grid import UNLINKED, saddle_of

RUN = 256


@cache
def listing_kernel(dtype: type) -> wp.Kernel:
    @wp.kernel(module="unique", enable_backward=False)
    def list_bars(
        first: int,
        values: wp.array[dtype],
        downhill: wp.array[wp.int32],
        links: wp.array[wp.int64],
        threshold: wp.float64,
        counting: bool,
        offsets: wp.array[wp.int32],
        out_pairs: wp.array2d[wp.int32],
        out_status: wp.array[wp.int32],
    ) -> None:
        run = first + wp.tid()
        start = run * RUN
        slot = wp.where(counting, 0, offsets[run])
        for voxel in range(start, start + wp.min(RUN, values.shape[0] - start)):
            if counting and wp.isnan(values[voxel]):
                out_status[0] = 1
            if downhill[voxel] == voxel:
                death = saddle_of(links[voxel])
                lasts = death == UNLINKED
                if not lasts:
                    lasts = wp.abs(wp.float64(values[death]) - wp.float64(values[voxel])) > threshold
                if lasts:
                    if not counting:
                        out_pairs[slot, 0] = voxel
                        out_pairs[slot, 1] = death
                    slot += 1
        if counting:
            offsets[run] = slot

    return list_bars


@wp.kernel(module="unique", enable_backward=False)
def counts_to_offsets(offsets: wp.array[wp.int32], out_count: wp.array[wp.int32]) -> None:
    """An exclusive prefix sum in one block. Warp's `array_scan` would allocate."""
    _block, lane = wp.tid()
    share = (offsets.shape[0] + wp.block_dim() - 1) // wp.block_dim()
    start = lane * share
    end = wp.min(start + share, offsets.shape[0])
    total = int(0)
    for run in range(start, end):
        total += offsets[run]
    offset = wp.untile(wp.tile_scan_exclusive(wp.tile(total)))
    for run in range(start, end):
        count = offsets[run]
        offsets[run] = offset
        offset += count
    if lane == wp.block_dim() - 1:
        out_count[0] = offset
