"""The three integration rules. Each is a range of steps that can be taken in any order, by any lane."""

from functools import cache
from typing import NamedTuple

import warp as wp

from dpt.kernels.projection.cameras import ONE, ZERO
from dpt.kernels.projection.rays import HALF, Chord, Integral
from dpt.kernels.projection.sampling import Box, field_type, samplers

wp.set_module_options({"enable_backward": False})


class Rule(NamedTuple):
    """A rule's functions. Scattering adds the line's seed times the transpose of the sum of f."""

    sums: type  # a vector: the sum of f, and for derivatives those of grad f and of t grad f
    steps: wp.Function  # (chord, samples) -> (first, stop), and the t that a step covers
    take_step: wp.Function  # (field, box, line, k) -> Sums
    finish: wp.Function  # (field, box, chord, line, sums) -> Integral


@cache
def line_type(real: type) -> type:
    """Return the struct that holds what a step needs of a chord, in the precision of the march."""
    vec3 = wp.types.vector(3, real)

    @wp.struct
    class Line:
        low: vec3
        slope: vec3
        length: real
        pitch: real  # the t that a step covers
        seed: real

    return Line


@cache
def make_rule(name: str, real: type, stored: type, scatters: bool, differentiates: bool) -> Rule:
    vec2, vec3, vec4 = (wp.types.vector(length, real) for length in (2, 3, 4))
    Sums = wp.types.vector(7 if differentiates else 1, real)
    Line, Field = line_type(real), field_type(stored)
    on_plane, in_cell = samplers(real, stored, scatters)

    @wp.func
    def weigh(sample: vec4, t: real, weight: real) -> Sums:
        terms = Sums(weight * sample[0])
        if wp.static(differentiates):
            for i in range(3):
                terms[1 + i] = weight * sample[1 + i]
                terms[4 + i] = weight * t * sample[1 + i]
        return terms

    @wp.func
    def sample_at(field: Field, box: Box, line: Line, t: real, weight: real) -> vec4:
        return in_cell(field, box, line.low + t * line.slope, line.seed * weight)

    @wp.func
    def to_integral(sums: Sums) -> Integral:
        integral = Integral()
        integral.value = wp.float64(sums[0])
        if wp.static(differentiates):
            integral.gradient = wp.vec3d(vec3(sums[1], sums[2], sums[3]))
            integral.moment = wp.vec3d(vec3(sums[4], sums[5], sums[6]))
        return integral

    @wp.func
    def stretch(field: Field, box: Box, chord: Chord, line: Line, sums: Sums) -> Integral:
        """Sliding an end stretches the samples evenly, or changes an exact integral in the same way."""
        integral = to_integral(sums)
        high = (integral.value + wp.dot(integral.moment, chord.slope)) / chord.length
        integral.slide = wp.vec2d(wp.dot(integral.gradient, chord.slope) - high, high)
        return integral

    # region book:projection-midpoint
    @wp.func
    def midpoint_steps(chord: Chord, samples: int) -> tuple[wp.vec2i, wp.float64]:
        return wp.vec2i(0, samples), chord.length / wp.float64(samples)

    @wp.func
    def midpoint_step(field: Field, box: Box, line: Line, k: int) -> Sums:
        t = (real(k) + real(0.5)) * line.pitch
        return weigh(sample_at(field, box, line, t, line.pitch), t, line.pitch)

    # endregion book:projection-midpoint

    @wp.func
    def cell_gauss_steps(chord: Chord, samples: int) -> tuple[wp.vec2i, wp.float64]:
        return wp.vec2i(int(wp.floor(chord.low[0])) + 1, int(wp.ceil(chord.high_m)) + 1), ONE

    @wp.func
    def crossing(low: real, slope: real, enter: real, leave: real) -> real:
        """Return the t from `enter` to `leave` at which a lateral coordinate is whole, else one of those."""
        plane = wp.floor(low + slope * wp.where(slope > real(0.0), leave, enter))
        return wp.clamp((plane - low) * (real(1.0) / slope), enter, leave)

    @wp.func
    def cell_gauss_step(field: Field, box: Box, line: Line, k: int) -> Sums:
        """Between the planes k - 1 and k, a ray crosses at most one plane on each lateral axis."""
        t = wp.max(real(k - 1) - line.low[0], real(0.0))
        leave = wp.min(real(k) - line.low[0], line.length)
        on_a = crossing(line.low[1], line.slope[1], t, leave)
        on_b = crossing(line.low[2], line.slope[2], t, leave)
        sums = Sums()
        while t < leave:
            end = wp.min(wp.where(on_a > t, on_a, leave), wp.where(on_b > t, on_b, leave))
            weight = real(0.5) * (end - t)
            for side in range(2):
                node = t + weight + weight * real(wp.static((2 * side - 1) / 3**0.5))
                sums += weigh(sample_at(field, box, line, node, weight), node, weight)
            t = end
        return sums

    @wp.func
    def joseph_steps(chord: Chord, samples: int) -> tuple[wp.vec2i, wp.float64]:
        return wp.vec2i(int(wp.ceil(chord.low[0] + HALF)), int(wp.floor(chord.high_m - HALF)) + 1), ONE

    @wp.func
    def joseph_step(field: Field, box: Box, line: Line, k: int) -> Sums:
        """Whole pieces are centred on planes of voxels, where the field is bilinear."""
        t = real(k) - line.low[0]
        return weigh(on_plane(field, box, k, line.low + t * line.slope, line.seed), t, real(1.0))

    @wp.func
    def joseph_ends(field: Field, box: Box, chord: Chord, line: Line, whole: Sums) -> Integral:
        """Add the partial pieces at the two ends, which alone change when an end slides."""
        planes, _pitch = joseph_steps(chord, 0)
        uncut = planes[1] < planes[0]
        cuts = wp.vec2d(planes) - wp.vec2d(HALF)
        widths = wp.where(
            uncut, wp.vec2d(chord.length), wp.vec2d(cuts[0] - chord.low[0], chord.high_m - cuts[1])
        )
        weights = wp.vec2d(widths[0], wp.where(uncut, ZERO, widths[1]))
        middles = vec2(wp.vec2d(HALF * widths[0], chord.length - HALF * widths[1]))
        sums = whole
        slide = wp.vec2d()
        for end in range(2):
            if weights[end] > ZERO or wp.static(differentiates):
                sample = sample_at(field, box, line, middles[end], real(weights[end]))
                sums += weigh(sample, middles[end], real(weights[end]))
                along = wp.dot(wp.vec3d(vec3(sample[1], sample[2], sample[3])), chord.slope)
                slide[end] = wp.float64(2 * end - 1) * wp.float64(sample[0]) + HALF * widths[end] * along
        integral = to_integral(sums)
        integral.slide = slide
        return integral

    return {
        "midpoint": Rule(Sums, midpoint_steps, midpoint_step, stretch),
        "cell_gauss": Rule(Sums, cell_gauss_steps, cell_gauss_step, stretch),
        "joseph": Rule(Sums, joseph_steps, joseph_step, joseph_ends),
    }[name]
