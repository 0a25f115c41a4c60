"""Reading contiguous arrays without Warp's strides and negative indices, which cost more than the read."""

from functools import cache

import warp as wp

Twelve = wp.types.vector(12, wp.float64)


@wp.func_native("const double* p = values.data + first; return wp::vec3d(p[0], p[1], p[2]);")
def read_vector(values: wp.array[wp.float64], first: int) -> wp.vec3d: ...


@wp.func_native("const float* p = field.data + at; return wp::vec4f(p[0], p[b], p[a], (p + a)[b]);")
def read_square(field: wp.array[wp.float32], at: int, a: int, b: int) -> wp.vec4:
    """Return the values at the offsets 0, b, a and a + b from `at`."""


@cache
def square_adder(stored: type) -> wp.Function:
    """Return `add_to_square(field, at, a, b, values)`, which adds atomically where `read_square` reads."""
    vec4 = wp.types.vector(4, stored)

    @wp.func_native(
        """
        auto* p = field.data + at;
        wp::atomic_add(p, values[0]), wp::atomic_add(p + b, values[1]);
        wp::atomic_add(p + a, values[2]), wp::atomic_add(p + a + b, values[3]);
        """
    )
    def add_to_square(field: wp.array[stored], at: int, a: int, b: int, values: vec4) -> None: ...

    return add_to_square


@wp.func_native('asm volatile("" : "+r"(index)); return index;')
def conceal(index: int) -> int:
    """Return `index`, with its value hidden from the compiler, which then neither reuses nor unrolls."""
