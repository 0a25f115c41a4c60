"""The three integration rules for one ray, and what is done at each of their samples."""

from functools import cache
from typing import Literal

import warp as wp

from dpt.kernels.projection.rays import HALF, ZERO, Chord, Integral

wp.set_module_options({"enable_backward": False})

Action = Literal["sum", "gradient", "scatter"]


@cache
def integrator(rule: str, real: type, action: Action) -> wp.Function:
    """Return `integrate(field, chord, samples, seed) -> Integral`, marching in the precision `real`.

    "sum" fills the value and "gradient" the whole Integral. "scatter" adds `seed` times the transpose
    of "sum" into `field`.
    """
    vec2 = wp.types.vector(2, real)
    vec3 = wp.types.vector(3, real)
    # Rows: (f, grad f) and t (f, grad f).
    Sums = wp.types.matrix((2, 4), real)
    vec4 = wp.types.vector(4, real)
    scatters = action == "scatter"
    differentiates = action == "gradient"

    @wp.func
    def neighbours(cell: real, size: int, stride: int) -> wp.vec2i:
        """Clamping both voxels holds the edge value through the outer half voxel."""
        index = wp.clamp(int(cell), -1, size - 1)
        return wp.vec2i(wp.max(index, 0), wp.min(index + 1, size - 1)) * stride

    @wp.func
    def on_face(
        field: wp.array[wp.float32], plane: int, a: wp.vec2i, b: wp.vec2i, within: vec2, weight: real
    ) -> vec3:
        """Return the bilinear value and its slopes on a and b, or scatter `weight` on the four voxels."""
        if wp.static(scatters):
            far = weight * within[0]
            near = weight - far
            wp.atomic_add(field, plane + a[0] + b[0], wp.float32(near - near * within[1]))
            wp.atomic_add(field, plane + a[0] + b[1], wp.float32(near * within[1]))
            wp.atomic_add(field, plane + a[1] + b[0], wp.float32(far - far * within[1]))
            wp.atomic_add(field, plane + a[1] + b[1], wp.float32(far * within[1]))
            return vec3()
        else:
            near = real(field[plane + a[0] + b[0]])
            far = real(field[plane + a[1] + b[0]])
            near_step = real(field[plane + a[0] + b[1]]) - near
            far_step = real(field[plane + a[1] + b[1]]) - far
            near += within[1] * near_step
            by_a = far + within[1] * far_step - near
            return vec3(near + within[0] * by_a, by_a, near_step + within[0] * (far_step - near_step))

    @wp.func
    def in_cell(field: wp.array[wp.float32], chord: Chord, t: real, weight: real) -> vec4:
        """Return the trilinear value and its gradient at `t`, or scatter `weight` there."""
        at = vec3(chord.low) + t * vec3(chord.slope)
        cell = vec3(wp.floor(at[0]), wp.floor(at[1]), wp.floor(at[2]))
        within = at - cell
        m = neighbours(cell[0], chord.size[0], chord.stride[0])
        a = neighbours(cell[1], chord.size[1], chord.stride[1])
        b = neighbours(cell[2], chord.size[2], chord.stride[2])
        lower = on_face(field, m[0], a, b, vec2(within[1], within[2]), weight - weight * within[0])
        upper = on_face(field, m[1], a, b, vec2(within[1], within[2]), weight * within[0])
        mixed = lower + within[0] * (upper - lower)
        return vec4(mixed[0], upper[0] - lower[0], mixed[1], mixed[2])

    @wp.func
    def term(sample: vec4, t: real, weight: real) -> Sums:
        return wp.outer(vec2(weight, weight * t), sample)

    @wp.func
    def total(sums: Sums, weight: wp.float64) -> Integral:
        integral = Integral()
        integral.value = weight * wp.float64(sums[0, 0])
        if wp.static(differentiates):
            integral.gradient = weight * wp.vec3d(vec3(sums[0, 1], sums[0, 2], sums[0, 3]))
            integral.moment = weight * wp.vec3d(vec3(sums[1, 1], sums[1, 2], sums[1, 3]))
        return integral

    @wp.func
    def stretched(chord: Chord, integral: Integral) -> Integral:
        """Sliding an end stretches the samples evenly, or changes an exact integral in the same way."""
        result = integral
        high = (integral.value + wp.dot(integral.moment, chord.slope)) / chord.length
        result.slide = wp.vec2d(wp.dot(integral.gradient, chord.slope) - high, high)
        return result

    # region book:projection-midpoint
    @wp.func
    def midpoint(field: wp.array[wp.float32], chord: Chord, samples: int, seed: wp.float64) -> Integral:
        step = chord.length / wp.float64(samples)
        sums = Sums()
        for k in range(samples):
            t = (real(k) + real(0.5)) * real(step)
            sums += term(in_cell(field, chord, t, real(seed * step)), t, real(1.0))
        return stretched(chord, total(sums, step))

    # endregion book:projection-midpoint

    @wp.func
    def cell_gauss(field: wp.array[wp.float32], chord: Chord, samples: int, seed: wp.float64) -> Integral:
        gap = vec3()
        crossing = vec3()
        for i in range(3):
            apart = wp.float64(1.0) / wp.max(wp.abs(chord.slope[i]), wp.float64(1e-30))
            within = chord.low[i] - wp.floor(chord.low[i])
            gap[i] = real(apart)
            crossing[i] = real(wp.where(chord.slope[i] < ZERO, within, wp.float64(1.0) - within) * apart)
        # Planes are counted, since adding up their gaps would drift.
        passed = vec3()
        sums = Sums()
        t = real(0.0)
        while t < real(chord.length):
            planes = crossing + wp.cw_mul(passed, gap)
            end = wp.min(wp.min(planes), real(chord.length))
            weight = real(0.5) * (end - t)
            for side in range(2):
                node = t + weight + weight * real(wp.static((2 * side - 1) / 3**0.5))
                sums += term(in_cell(field, chord, node, real(seed) * weight), node, weight)
            for i in range(3):
                passed[i] = passed[i] + wp.where(planes[i] <= end, real(1.0), real(0.0))
            t = end
        return stretched(chord, total(sums, wp.float64(1.0)))

    @wp.func
    def joseph(field: wp.array[wp.float32], chord: Chord, samples: int, seed: wp.float64) -> Integral:
        first = wp.ceil(chord.low[0] + HALF)
        last = wp.floor(chord.high_m - HALF)
        sums = Sums()
        # Whole pieces are centred on planes of voxels, where the field is bilinear.
        for plane in range(int(first), int(last) + 1):
            t = real(plane) - real(chord.low[0])
            at = vec3(chord.low) + t * vec3(chord.slope)
            cell = vec2(wp.floor(at[1]), wp.floor(at[2]))
            a = neighbours(cell[0], chord.size[1], chord.stride[1])
            b = neighbours(cell[1], chord.size[2], chord.stride[2])
            f = on_face(field, plane * chord.stride[0], a, b, vec2(at[1], at[2]) - cell, real(seed))
            sums += term(vec4(f[0], real(0.0), f[1], f[2]), t, real(1.0))

        # The partial pieces at the two ends alone change when an end slides.
        uncut = last + HALF < first - HALF
        widths = wp.vec2d(first - HALF - chord.low[0], chord.high_m - last - HALF)
        widths = wp.where(uncut, wp.vec2d(chord.length), widths)
        weights = wp.vec2d(widths[0], wp.where(uncut, ZERO, widths[1]))
        middles = vec2(wp.vec2d(HALF * widths[0], chord.length - HALF * widths[1]))
        slide = wp.vec2d()
        for end in range(2):
            if weights[end] > ZERO or wp.static(differentiates):
                sample = in_cell(field, chord, middles[end], real(seed * weights[end]))
                sums += term(sample, middles[end], real(weights[end]))
                along = wp.dot(wp.vec3d(vec3(sample[1], sample[2], sample[3])), chord.slope)
                slide[end] = wp.float64(2 * end - 1) * wp.float64(sample[0]) + HALF * widths[end] * along
        integral = total(sums, wp.float64(1.0))
        integral.slide = slide
        return integral

    return {"midpoint": midpoint, "cell_gauss": cell_gauss, "joseph": joseph}[rule]
