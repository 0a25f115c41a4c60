"""One level of a tree that sums rows of twelve FP64 numbers in a fixed order."""

import warp as wp

from dpt.kernels.indexing import Twelve, conceal

wp.set_module_options({"enable_backward": False})

# The rows, or rays, that one block sums.
GROUP = 128


@wp.func
def add_block_sum(own: Twelve, block: int, lane: int, fresh: bool, out_rows: wp.array2d[wp.float64]) -> None:
    """Add to the block's row, or replace it if it is `fresh`. Every lane of the block must call this."""
    # Twelve unrolled reductions take seconds to compile. The values move up in turn, since an index that is
    # not constant would put them in CUDA's local memory.
    rest = own
    for k in range(conceal(12)):
        total = wp.tile_sum(wp.tile(rest[0]))
        for i in range(11):
            rest[i] = rest[i + 1]
        value = wp.tile_extract(total, 0)
        if lane == 0:
            if not fresh:
                value += out_rows[block, k]
            out_rows[block, k] = value


@wp.kernel(module="unique", enable_backward=False)
def sum_groups(rows: wp.array2d[wp.float64], segment: int, out_rows: wp.array2d[wp.float64]) -> None:
    """Sum each GROUP rows into one, never across the end of a run of `segment` rows."""
    block, lane = wp.tid()
    groups = (segment - 1) // GROUP + 1
    run = block // groups
    first = (block - run * groups) * GROUP
    own = Twelve()
    for offset in range(lane, wp.min(GROUP, segment - first), wp.block_dim()):
        for k in range(12):
            own[k] = own[k] + rows[run * segment + first + offset, k]
    add_block_sum(own, block, lane, True, out_rows)
