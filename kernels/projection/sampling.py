"""Reading the field at a point, or scattering a weight there. Vectors are in a chord's order (m, a, b)."""

from functools import cache
from typing import NamedTuple

import warp as wp

from dpt.kernels.indexing import read_square, square_adder

wp.set_module_options({"enable_backward": False})


@wp.struct
class Box:
    """How the voxels lie in memory."""

    top: wp.vec3i  # the last index
    stride: wp.vec3i
    neighbour: wp.vec3i  # the stride, or 0 on an axis of one voxel


@wp.func
def order_axes(xyz: wp.vec3i, major: int) -> wp.vec3i:
    m = wp.where(major == 0, xyz[0], wp.where(major == 1, xyz[1], xyz[2]))
    return wp.vec3i(m, wp.where(major == 0, xyz[1], xyz[0]), wp.where(major == 2, xyz[1], xyz[2]))


@wp.func
def make_box(size: wp.vec3i, major: int) -> Box:
    top = order_axes(size, major) - wp.vec3i(1)
    stride = order_axes(wp.vec3i(1, size[0], size[0] * size[1]), major)
    return Box(top, stride, wp.cw_mul(stride, wp.min(top, wp.vec3i(1))))


@wp.struct
class LabelSums:
    """Stands for a field in a scatter. Each weight goes to one ray's length in its voxel's label."""

    labels: wp.array[wp.uint8]
    channels: wp.array[wp.int32]
    lengths: wp.array[wp.float32]
    first: int  # the ray's length in the first channel
    pixels: int


@wp.func
def add_to_labels(sums: LabelSums, at: int, a: int, b: int, weights: wp.vec4) -> None:
    for j in range(4):
        channel = sums.channels[int(sums.labels[at + wp.static(j // 2) * a + wp.static(j % 2) * b])]
        if channel >= 0:
            # No other thread has this ray, so the add need not be atomic.
            place = sums.first + channel * sums.pixels
            sums.lengths[place] = sums.lengths[place] + weights[j]


def field_type(stored: type) -> type:
    return LabelSums if stored is LabelSums else wp.array[stored]


class Samplers(NamedTuple):
    """Both return (f, grad f), or zeros after scattering `weight`."""

    on_plane: wp.Function  # (field, box, plane, at, weight): bilinear, in a plane of voxels
    in_cell: wp.Function  # (field, box, at, weight): trilinear


@cache
def samplers(real: type, stored: type, scatters: bool) -> Samplers:
    vec3 = wp.types.vector(3, real)
    vec4, Field = wp.types.vector(4, real), field_type(stored)
    Corners = wp.vec4 if stored is LabelSums else wp.types.vector(4, stored)
    add_to_square = add_to_labels if stored is LabelSums else square_adder(stored)

    @wp.func
    def locate(x: real, top: int) -> tuple[int, real]:
        """Return the lower voxel and the share of the upper. Clamping holds the edge value, and stops NaN."""
        held = wp.clamp(x, real(0.0), real(top))
        cell = wp.min(int(held), wp.max(top - 1, 0))
        return cell, held - real(cell)

    @wp.func
    def slope_at(x: real, top: int, slope: real) -> real:
        """The field is constant through the outer half voxel."""
        return wp.where(x >= real(0.0) and x < real(top), slope, real(0.0))

    @wp.func
    def on_plane(field: Field, box: Box, plane: int, at: vec3, weight: real) -> vec4:
        a, share_a = locate(at[1], box.top[1])
        b, share_b = locate(at[2], box.top[2])
        first = plane * box.stride[0] + a * box.stride[1] + b * box.stride[2]
        if wp.static(scatters):
            far = weight * share_a
            near = weight - far
            weights = vec4(near - near * share_b, near * share_b, far - far * share_b, far * share_b)
            add_to_square(field, first, box.neighbour[1], box.neighbour[2], Corners(weights))
            return vec4()
        else:
            corners = vec4(read_square(field, first, box.neighbour[1], box.neighbour[2]))
            near_step = corners[1] - corners[0]
            far_step = corners[3] - corners[2]
            near = corners[0] + share_b * near_step
            by_a = corners[2] + share_b * far_step - near
            by_b = near_step + share_a * (far_step - near_step)
            value = near + share_a * by_a
            return vec4(
                value, real(0.0), slope_at(at[1], box.top[1], by_a), slope_at(at[2], box.top[2], by_b)
            )

    @wp.func
    def in_cell(field: Field, box: Box, at: vec3, weight: real) -> vec4:
        m, share = locate(at[0], box.top[0])
        lower = on_plane(field, box, m, at, weight - weight * share)
        step = on_plane(field, box, wp.min(m + 1, box.top[0]), at, weight * share) - lower
        mixed = lower + share * step
        return vec4(mixed[0], slope_at(at[0], box.top[0], step[0]), mixed[2], mixed[3])

    return Samplers(on_plane, in_cell)
