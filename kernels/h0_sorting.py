"""Sorting runs of entries within the rows of a flat array, without allocating as Warp's own sorts do.

An entry is (payload, key). Entries are ordered by key and then by payload, and no two in a row are equal.
"""

from functools import cache

import warp as wp

from dpt.kernels.simd import simd_kernel, simd_options


@wp.kernel(module="unique", enable_backward=False)
def merge_runs(
    first: int, entries: wp.array[wp.vec2l], slots: int, width: int, out_entries: wp.array[wp.vec2l]
) -> None:
    """Merge pairs of sorted runs, whose `width` is a power of two. An entry finds its place by bisection."""
    index = first + wp.tid()
    row = index - index % slots
    own = entries[index]
    start = (index - row) & ~(width - 1)
    other = wp.min(start ^ width, slots)
    low = other
    high = wp.min(other + width, slots)
    while low < high:
        middle = low + (high - low) // 2
        entry = entries[row + middle]
        if entry[1] < own[1] or (entry[1] == own[1] and entry[0] < own[0]):
            low = middle + 1
        else:
            high = middle
    out_entries[index - (start & width) + (low - other)] = own


@cache
def simd_order_kernel() -> wp.Kernel:
    @simd_kernel(
        "dpt::order_runs(ticket, (dpt::Entry*)entries.data, (dpt::Entry*)spare.data, entries.shape[0] / "
        "slots, slots, width, together);",
        simd_options("h0_sorting.h"),
    )
    def simd_order(
        entries: wp.array[wp.vec2l], spare: wp.array[wp.vec2l], slots: int, width: int, together: int
    ) -> None: ...

    return simd_order
