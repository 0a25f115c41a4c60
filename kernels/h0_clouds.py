"""What comes before and after the spanning trees of point clouds: scaling the points, and measuring edges.

Points are scaled by a power of two, which changes no comparison, so that their squared distances neither
overflow nor vanish. Under the cosine metric they become unit vectors, whose chords are in the same order
as their cosine distances. A coordinate that is not finite becomes 0, so no later kernel meets NaN.

Each cloud has a row of `slots` in the arrays of edges. An edge is the code of `h0_prim.edge_code`, and a
slot without one holds LAST.
"""

from functools import cache
from typing import NamedTuple

import warp as wp

from dpt.kernels.h0_keys import BITS, level_key, total_key
from dpt.kernels.h0_prim import LAST, edge_ends

NOT_FINITE, ZERO_VECTOR = 0, 1
# The exponent that the largest coordinate gets. It leaves room for the sum of 2^22 squares.
_TOP_EXPONENT = {wp.float32: 50, wp.float64: 498}
_INFINITE_BITS = {wp.float32: 0xFF << 23, wp.float64: 0x7FF << 52}


@cache
def lowerer(dtype: type) -> wp.Function:
    """Return `lower(array, index, value)`, an atomic minimum. Floats must not be negative."""
    bits = "int" if dtype is wp.float32 else "long long"

    # Warp's own atomics are plain stores on the CPU, where several threads run these kernels.
    @wp.func_native(f"""
        {bits} wanted;
        memcpy(&wanted, &value, sizeof wanted);
        auto* held = reinterpret_cast<{bits}*>(array.data + index);
        #if defined(__CUDA_ARCH__)
        if (wanted < *held) atomicMin(held, wanted);
        #else
        if (wanted < __atomic_load_n(held, __ATOMIC_RELAXED))
            __atomic_fetch_min(held, wanted, __ATOMIC_RELAXED);
        #endif
    """)
    def lower(array: wp.array[dtype], index: int, value: dtype) -> None: ...

    return lower


@cache
def reader(dtype: type) -> wp.Function:
    """Return `read(array, index)`, which leaves out Warp's strides and negative indices."""

    @wp.func_native("return array.data[index];")
    def read(array: wp.array[dtype], index: int) -> dtype: ...

    return read


class CloudKernels(NamedTuple):
    survey: wp.Kernel
    stage: wp.Kernel
    measure: wp.Kernel
    write: wp.Kernel


@cache
def cloud_kernels(dtype: type) -> CloudKernels:
    kernel = wp.kernel(module=f"{__name__}.{dtype.__name__}", enable_backward=False)
    top, lower, read = _TOP_EXPONENT[dtype], lowerer(wp.int64), reader(dtype)
    bits = BITS[dtype]
    infinite = wp.constant(bits(_INFINITE_BITS[dtype]))

    @wp.func
    def finite(value: dtype) -> wp.float64:
        return wp.float64(wp.where(value - value == dtype(0), value, dtype(0)))

    @wp.func
    def scale_for(negated_exponent: wp.int64) -> wp.float64:
        """Return the power of two that takes a biased FP64 exponent to the top one, as far as FP64 can."""
        biased = wp.min(negated_exponent + wp.int64(top + 2046), wp.int64(2046))
        return wp.cast(biased << wp.int64(52), wp.float64)

    @wp.func
    def unit(value: dtype, factors: wp.vec2d) -> wp.float64:
        # A quotient is not fused into the difference that follows, so equal points stay 0 apart.
        return finite(value) * factors[0] / factors[1]

    # The loops over axes use `while`, because on the CPU a `range` costs more than their bodies.
    @kernel
    def survey_points(
        first: int,
        values: wp.array[dtype],
        size: wp.vec2i,
        cosine: bool,
        out_exponents: wp.array[wp.int64],
        out_factors: wp.array[wp.vec2d],
        out_status: wp.array[wp.int32],
    ) -> None:
        """Find each cloud's largest exponent, negated; or under cosine each point's scale and scaled norm."""
        point = first + wp.tid()
        at, end = point * size[1], (point + 1) * size[1]
        largest, faults = bits(0), bits(0)
        while at < end:
            magnitude = wp.abs(level_key(read(values, at)))
            faults |= infinite - bits(1) - magnitude
            largest = wp.max(largest, wp.where(magnitude < infinite, magnitude, bits(0)))
            at += 1
        if faults < bits(0):
            out_status[NOT_FINITE] = 1
        exponent = -(wp.cast(wp.float64(wp.cast(largest, dtype)), wp.int64) >> wp.int64(52))
        if not cosine:
            lower(out_exponents, point // size[0], exponent)
            return
        if largest == bits(0) and faults >= bits(0):
            out_status[ZERO_VECTOR] = 1
        scale = scale_for(exponent)
        squares = wp.float64(0)
        at = point * size[1]
        while at < end:
            coordinate = finite(read(values, at)) * scale
            squares += coordinate * coordinate
            at += 1
        out_factors[point] = wp.vec2d(scale, wp.max(wp.sqrt(squares), wp.float64(1)))

    @kernel
    def stage_points(
        first: int,
        values: wp.array[dtype],
        size: wp.vec2i,
        cosine: bool,
        exponents: wp.array[wp.int64],
        factors: wp.array[wp.vec2d],
        by_axis: bool,
        out_staged: wp.array[dtype],
    ) -> None:
        """Write the scaled points as (B, N, d), or `by_axis` as (B, d, N)."""
        point = first + wp.tid()
        item = point // size[0]
        at, end = point * size[1], (point + 1) * size[1]
        to = wp.where(by_axis, point + item * size[0] * (size[1] - 1), at)
        step = wp.where(by_axis, size[0], 1)
        if cosine:
            own = factors[point]
            while at < end:
                out_staged[to] = dtype(unit(read(values, at), own))
                at, to = at + 1, to + step
        else:
            scale = scale_for(exponents[item])
            while at < end:
                out_staged[to] = dtype(finite(read(values, at)) * scale)
                at, to = at + 1, to + step

    @kernel
    def measure_edges(
        first: int,
        values: wp.array[dtype],
        size: wp.vec2i,
        cosine: bool,
        exponents: wp.array[wp.int64],
        factors: wp.array[wp.vec2d],
        slots: int,
        edges: wp.array[wp.int64],
        out_entries: wp.array[wp.vec2l],
    ) -> None:
        """Key each edge by its length in FP64, so that rounding does not disturb the order of FP32 deaths."""
        slot = first + wp.tid()
        code = edges[slot]
        if code == LAST:
            out_entries[slot] = wp.vec2l(wp.int64(slot), LAST)
            return
        item = slot // slots
        ends = edge_ends(code) + wp.vec2i(item * size[0])
        at, end, apart = ends[0] * size[1], (ends[0] + 1) * size[1], (ends[1] - ends[0]) * size[1]
        squares = wp.float64(0)
        if cosine:
            one, other = factors[ends[0]], factors[ends[1]]
            while at < end:
                gap = unit(read(values, at), one) - unit(read(values, at + apart), other)
                squares += gap * gap
                at += 1
        else:
            scale = scale_for(exponents[item])
            while at < end:
                gap = finite(read(values, at)) * scale - finite(read(values, at + apart)) * scale
                squares += gap * gap
                at += 1
        out_entries[slot] = wp.vec2l(code, total_key(wp.sqrt(squares)))

    @kernel
    def write_edges(
        first: int, entries: wp.array[wp.vec2l], slots: int, out_edges: wp.array3d[wp.int32]
    ) -> None:
        index = first + wp.tid()
        item = index // out_edges.shape[1]
        edge = index - item * out_edges.shape[1]
        ends = edge_ends(entries[item * slots + edge][0])
        out_edges[item, edge, 0] = ends[0]
        out_edges[item, edge, 1] = ends[1]

    return CloudKernels(survey_points, stage_points, measure_edges, write_edges)
