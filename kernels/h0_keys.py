"""Floats as integers in the same order. Integers are totally ordered, so no NaN can stall a search."""

import warp as wp

BITS: dict[type, type] = {wp.float32: wp.int32, wp.float64: wp.int64}


@wp.func
def total_key(value: wp.float32) -> wp.int64:
    """IEEE total order, in which -0 comes before +0."""
    bits = wp.cast(value, wp.int32)
    return wp.int64(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@wp.func  # type: ignore[no-redef]
def total_key(value: wp.float64) -> wp.int64:  # noqa: F811
    bits = wp.cast(value, wp.int64)
    return bits ^ ((bits >> wp.int64(63)) & wp.int64(0x7FFFFFFFFFFFFFFF))


@wp.func
def level_key(value: wp.float32) -> wp.int32:
    """The order of the reals: -0 equals +0, and negating the key negates the value."""
    bits = wp.cast(value, wp.int32)
    return wp.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@wp.func  # type: ignore[no-redef]
def level_key(value: wp.float64) -> wp.int64:  # noqa: F811
    bits = wp.cast(value, wp.int64)
    return wp.where(bits < wp.int64(0), -(bits & wp.int64(0x7FFFFFFFFFFFFFFF)), bits)
