"""The merge tree of a grid's level sets, built in parallel and without sorting.

Voxels are ordered by (key, index), and the earlier of two is called older. The first pass points each voxel
at its oldest neighbour, which divides the grid into basins, and marks the voxels where basins may meet.
The second joins basins there. It keeps one word for each minimum, as the triplet merge trees of Smirnov
and Morozov do: the saddle at which it meets an older minimum, and that minimum.

A 3x3x3 neighbourhood is a mask, with bit 9 (dz + 1) + 3 (dy + 1) + (dx + 1) for each voxel.
"""

from functools import cache

import warp as wp

from dpt.kernels.h0_keys import BITS, level_key
from dpt.kernels.simd import simd_kernel, simd_options

FACES = sum(1 << bit for bit in (4, 10, 12, 14, 16, 22))
FULL = (1 << 27) - 1 - (1 << 13)
# The link of a minimum that has met no older one.
UNLINKED = -1
DESCENT_JOB = 1 << 15

_LOW_X = 0o111111111
_HIGH_X = _LOW_X << 2
_LOW_Y = 0o007007007
_HIGH_Y = _LOW_Y << 6
_LOW_Z = 0o777
_HIGH_Z = _LOW_Z << 18
_SIMD_CONSTANTS = dict(FACES=FACES, LOW_X=_LOW_X, LOW_Y=_LOW_Y, LOW_Z=_LOW_Z, DESCENT_JOB=DESCENT_JOB)


@wp.func
def _spread_x(mask: int) -> int:
    return mask | ((mask & ~_HIGH_X) << 1) | ((mask & ~_LOW_X) >> 1)


@wp.func
def _spread_y(mask: int) -> int:
    return mask | ((mask & ~_HIGH_Y) << 3) | ((mask & ~_LOW_Y) >> 3)


@wp.func
def _spread_z(mask: int) -> int:
    return mask | ((mask & ~_HIGH_Z) << 9) | (mask >> 9)


@wp.func
def _flood(seed: int, within: int, adjacent: int) -> int:
    """Return the part of the mask `within` that is connected to `seed`."""
    reached = int(0)
    grown = seed
    while grown != reached:
        reached = grown
        if adjacent == FULL:
            grown = _spread_z(_spread_y(_spread_x(reached))) & within
        else:
            grown = (_spread_x(reached) | _spread_y(reached) | _spread_z(reached)) & within
    return reached


@wp.func_native("""
#if defined(__CUDA_ARCH__)
    return __ffs(mask) - 1;
#else
    return __builtin_ctz(mask);
#endif
""")
def _lowest_bit(mask: int) -> int: ...


# Warp's own atomics are plain stores on the CPU, where several threads run these kernels.
@wp.func_native("""
#if defined(__CUDA_ARCH__)
    return wp::atomic_cas(links.data + index, expected, wanted);
#else
    return __sync_val_compare_and_swap(links.data + index, expected, wanted);
#endif
""")
def _compare_and_swap(
    links: wp.array[wp.int64], index: int, expected: wp.int64, wanted: wp.int64
) -> wp.int64: ...


@wp.func
def _minimum_below(downhill: wp.array[wp.int32], start: int) -> int:
    """Follow the pointers, halving the path. Threads may race, since any voxel further down will do."""
    voxel = start
    below = downhill[voxel]
    while below != voxel:
        further = downhill[below]
        if further == below:
            return below
        downhill[voxel] = further
        voxel = further
        below = downhill[voxel]
    return voxel


@wp.func
def saddle_of(link: wp.int64) -> int:
    return int(link >> wp.int64(32))


@cache
def descent_kernel(dtype: type, simd: bool = False) -> wp.Kernel:
    bits, kernel = BITS[dtype], wp.kernel(module="unique", enable_backward=False)
    if simd:
        kernel = simd_kernel(
            "dpt::descend_jobs(ticket, values.data, size[0], size[1], size[2], sign, adjacent, "
            "out_downhill.data, out_apart.data, out_links.data);",
            simd_options("h0_keys.h", "h0_descent.h", **_SIMD_CONSTANTS),
        )

    @kernel
    def descend(
        first: int,
        values: wp.array[dtype],
        size: wp.vec3i,
        sign: int,
        adjacent: int,
        out_downhill: wp.array[wp.int32],
        out_apart: wp.array[wp.int32],
        out_links: wp.array[wp.int64],
    ) -> None:
        voxel = first + wp.tid()
        row = voxel // size[0]
        x = voxel - row * size[0]
        z = row // size[1]
        y = row - z * size[1]
        own = level_key(values[voxel]) * bits(sign)
        older = int(0)
        oldest = voxel
        oldest_key = own
        oldest_bit = int(0)
        for dz in range(wp.max(-1, -z), wp.min(2, size[2] - z)):
            for dy in range(wp.max(-1, -y), wp.min(2, size[1] - y)):
                for dx in range(wp.max(-1, -x), wp.min(2, size[0] - x)):
                    other = voxel + (dz * size[1] + dy) * size[0] + dx
                    key = level_key(values[other]) * bits(sign)
                    bit = wp.where(key < own or (key == own and other < voxel), 1, 0)
                    bit = bit << (9 * dz + 3 * dy + dx + 13)
                    older = older | bit
                    if (bit & adjacent) != 0 and (oldest_bit == 0 or key < oldest_key):
                        oldest = other
                        oldest_key = key
                        oldest_bit = bit
        # Older neighbours that are joined to the oldest within the neighbourhood bring nothing new.
        apart = older & ~_flood(oldest_bit, older, adjacent)
        out_apart[voxel] = wp.where((apart & adjacent) != 0, apart, 0)
        out_downhill[voxel] = oldest
        if oldest == voxel:
            out_links[voxel] = wp.int64(UNLINKED)

    return descend


@cache
def merge_kernel(dtype: type) -> wp.Kernel:
    bits = BITS[dtype]

    @wp.func
    def is_older(values: wp.array[dtype], sign: int, one: int, other: int) -> bool:
        key = level_key(values[one]) * bits(sign)
        other_key = level_key(values[other]) * bits(sign)
        return key < other_key or (key == other_key and one < other)

    # region book:h0-join
    @wp.func
    def join(values: wp.array[dtype], sign: int, links: wp.array[wp.int64], ends: wp.vec2i, at: int) -> None:
        """Record that two minima are connected once the voxel `at` has entered."""
        young = ends[0]
        old = ends[1]
        saddle = at
        while young != old:
            if is_older(values, sign, young, old):
                young, old = old, young
            link = links[young]
            wanted = (wp.int64(saddle) << wp.int64(32)) | wp.int64(old)
            while link == wp.int64(UNLINKED) or is_older(values, sign, saddle, saddle_of(link)):
                found = _compare_and_swap(links, young, link, wanted)
                if found == link:
                    if link == wp.int64(UNLINKED):
                        return
                    # The link that was displaced still holds, and is recorded further down.
                    saddle = saddle_of(link)
                link = found
            young = int(link & wp.int64(0x7FFFFFFF))

    # endregion book:h0-join

    @wp.kernel(module="unique", enable_backward=False)
    def merge_basins(
        first: int,
        values: wp.array[dtype],
        size: wp.vec3i,
        sign: int,
        adjacent: int,
        downhill: wp.array[wp.int32],
        apart: wp.array[wp.int32],
        links: wp.array[wp.int64],
    ) -> None:
        voxel = first + wp.tid()
        waiting = apart[voxel]
        if waiting == 0:
            return
        own = _minimum_below(downhill, voxel)
        while (waiting & adjacent) != 0:
            bit = _lowest_bit(waiting & adjacent)
            step = ((bit // 9 - 1) * size[1] + bit // 3 % 3 - 1) * size[0] + bit % 3 - 1
            join(values, sign, links, wp.vec2i(own, _minimum_below(downhill, voxel + step)), voxel)
            waiting = waiting & ~_flood(1 << bit, waiting, adjacent)

    return merge_basins
