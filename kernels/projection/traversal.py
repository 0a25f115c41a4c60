"""Taking a rule's steps along the chords of a warp, so that its lanes read neighbouring voxels together.

Memory moves in sectors of eight voxels along x. Rays that cross x lie side by side in a sector, provided
that they are at the same step, so each lane takes its own ray and all count steps alike. Rays that run along
x would each need a sector of their own, so there the warp takes four rays at a time, with eight lanes on
consecutive steps of each.
"""

from functools import cache
from typing import Literal

import warp as wp

from dpt.kernels.lanes import any_lane, lane_count, lane_index, shuffler
from dpt.kernels.projection.cameras import Scene
from dpt.kernels.projection.rays import Chord, Integral
from dpt.kernels.projection.rules import line_type, make_rule
from dpt.kernels.projection.sampling import Box, make_box

wp.set_module_options({"enable_backward": False})

Action = Literal["sum", "gradient", "scatter"]

_SECTOR_VOXELS = 8
_NO_LIMIT = 2**31 - 1
shuffle_int = shuffler(wp.int32)


@wp.func
def common_steps(hit: bool, steps: wp.vec2i, rays: int, width: int) -> wp.vec2i:
    """Return the steps that each of `rays` neighbouring lanes takes, if it hits, in whole runs of `width`."""
    first = wp.where(hit, steps[0], 0)
    stop = wp.where(hit, steps[1], _NO_LIMIT)
    apart = int(1)
    while apart < rays:
        first = wp.max(first, shuffle_int(first, lane_index() ^ apart))
        stop = wp.min(stop, shuffle_int(stop, lane_index() ^ apart))
        apart *= 2
    first = (first + width - 1) & -width
    return wp.vec2i(first, wp.max(first, stop & -width))


@cache
def integrator(rule: str, real: type, action: Action, stored: type = wp.float32) -> wp.Function:
    """Return `integrate(field, scene, chord, seed) -> Integral`, which marches in the precision `real`.

    "sum" fills the value and "gradient" the whole Integral. "scatter" adds `seed` times the transpose
    of "sum" into `field`, whose type is `stored`. Every lane of a warp must call it, even for a miss.
    """
    vec3 = wp.types.vector(3, real)
    Line = line_type(real)
    shuffle = shuffler(real)
    Sums, list_steps, take_step, finish = make_rule(
        rule, real, stored, action == "scatter", action == "gradient"
    )
    summed = {"scatter": 0, "sum": 1, "gradient": 7}[action]

    @wp.func
    def shuffle_line(own: Line, lane: int) -> Line:
        low = vec3(shuffle(own.low[0], lane), shuffle(own.low[1], lane), shuffle(own.low[2], lane))
        slope = vec3(real(1.0), shuffle(own.slope[1], lane), shuffle(own.slope[2], lane))
        line = Line(low, slope, own.length, own.pitch, own.seed)
        # A shuffle stays in the code even if its result is not used.
        if wp.static(rule == "cell_gauss"):
            line.length = shuffle(own.length, lane)
        if wp.static(rule == "midpoint"):
            line.pitch = shuffle(own.pitch, lane)
        if wp.static(action == "scatter"):
            line.seed = shuffle(own.seed, lane)
        return line

    @wp.func
    def march(
        field: wp.array[stored],
        box: Box,
        line: Line,
        steps: wp.vec2i,
        common: wp.vec2i,
        part: int,
        width: int,
    ) -> Sums:
        """Take every `width`th step: the common ones, and then outward, so that the lanes stay abreast."""
        sums = Sums()
        k = common[0] + part
        # The compiler unrolls a counted loop, and so keeps several samples' loads in flight.
        for _ in range((common[1] - common[0]) // width):
            sums += take_step(field, box, line, k)
            k += width
        if lane_count() == 1:
            return sums
        while k < steps[1]:
            sums += take_step(field, box, line, k)
            k += width
        k = common[0] + part - width
        while k >= steps[0]:
            if k < steps[1]:
                sums += take_step(field, box, line, k)
            k -= width
        return sums

    @wp.func
    def integrate(field: wp.array[stored], scene: Scene, chord: Chord, seed: wp.float64) -> Integral:
        if not any_lane(chord.hit):
            return Integral()
        steps, pitch = list_steps(chord, scene.samples)
        own = Line(vec3(chord.low), vec3(chord.slope), real(chord.length), real(pitch), real(seed))
        crosses_x = any_lane(chord.hit and chord.major != 0)
        width = wp.where(crosses_x, 1, wp.min(_SECTOR_VOXELS, lane_count()))
        rays = wp.where(crosses_x, lane_count(), wp.max(lane_count() // _SECTOR_VOXELS, 1))
        common = common_steps(chord.hit, steps, rays, width)
        box = make_box(scene.size, wp.where(crosses_x, chord.major, 0))
        first = wp.where(chord.hit, steps[0], -1)
        part = lane_index() // rays
        sums = Sums()
        for turn in range(width):
            owner = (turn - part) * rays + lane_index()
            line = shuffle_line(own, owner)
            its_steps = wp.vec2i(shuffle_int(first, owner), shuffle_int(steps[1], owner))
            its_common = wp.vec2i(shuffle_int(common[0], owner), shuffle_int(common[1], owner))
            share = Sums()
            if its_steps[0] >= 0:
                share = march(field, box, line, its_steps, its_common, part, width)
            apart = int(rays)
            while apart < lane_count():
                for i in range(summed):
                    share[i] = share[i] + shuffle(share[i], lane_index() ^ apart)
                apart *= 2
            if turn == part:
                sums = share
        if chord.hit:
            return finish(field, box, chord, own, sums)
        return Integral()

    return integrate
