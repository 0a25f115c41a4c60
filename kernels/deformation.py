"""A volume resampled through a cubic B-spline field, and its derivatives.

The field is never held at the voxels. It is evaluated along z into `planes`, (nz, cy, cx) shifts in voxels,
then along y for a run of voxels that share four control points, then along x for each voxel.
"""

from functools import cache
from types import SimpleNamespace

import warp as wp

from dpt.kernels.indexing import square_adder
from dpt.kernels.simd import simd_kernel, simd_options

# What the kernel of the voxels does.
SAMPLE, TANGENT, TO_FIELD, TO_VOLUME = range(4)


@cache
def types(real: type) -> SimpleNamespace:
    vec3, vec4 = wp.types.vector(3, real), wp.types.vector(4, real)

    @wp.struct
    class Lattice:
        sizes: wp.vec3i  # voxels along (x, y, z)
        controls: wp.vec3i
        # For the voxels along x, then y, then z: the first of four control points, and their weights.
        firsts: wp.array[wp.int32]
        weights: wp.array[vec4]
        runs: wp.array[wp.int32]  # where each run of a row starts, and where the last one ends
        to_voxels: wp.types.matrix((3, 3), real)  # from mm in the object's frame

    return SimpleNamespace(vec3=vec3, vec4=vec4, Lattice=Lattice)


@cache
def _reader(dtype: type) -> wp.Function:
    @wp.func_native("return values.data[index];")
    def read(values: wp.array[dtype], index: int) -> dtype: ...

    return read


@cache
def planes_kernel(real: type, transposed: bool) -> wp.Kernel:
    """Evaluate the coefficients along z, with a thread for each item of `planes`; or the transpose."""
    vec3, Lattice = types(real).vec3, types(real).Lattice

    @wp.kernel(module="unique", enable_backward=False)
    def blend_planes(
        first: int, lattice: Lattice, coefficients: wp.array[real], planes: wp.array[vec3]
    ) -> None:
        item, area = first + wp.tid(), lattice.controls[0] * lattice.controls[1]
        layer, place, table, total = item // area, item % area, lattice.sizes[0] + lattice.sizes[1], vec3()
        if wp.static(transposed):
            for z in range(lattice.sizes[2]):
                tap = layer - lattice.firsts[table + z]
                if tap >= 0 and tap < 4:
                    total += lattice.weights[table + z][tap] * planes[z * area + place]
            total = wp.transpose(lattice.to_voxels) * total
            for axis in range(3):
                coefficients[3 * item + axis] = coefficients[3 * item + axis] + total[axis]
        else:
            for tap in range(4):
                at = 3 * ((lattice.firsts[table + layer] + tap) * area + place)
                control = vec3(coefficients[at], coefficients[at + 1], coefficients[at + 2])
                total += lattice.weights[table + layer][tap] * control
            planes[item] = lattice.to_voxels * total

    return blend_planes


@cache
def voxels_kernel(real: type, mode: int) -> wp.Kernel:
    """A thread takes a run. `others` are the planes of a tangent, or those of the field's gradient."""
    vec3, vec4, Lattice = types(real).vec3, types(real).vec4, types(real).Lattice
    Shifts, read, read_shift = wp.types.matrix((4, 3), real), _reader(real), _reader(vec3)
    read_weights, add_to_square = _reader(vec4), square_adder(real)

    @wp.func
    def read_square(volume: wp.array[real], at: int, a: int, b: int) -> vec4:
        return vec4(read(volume, at), read(volume, at + b), read(volume, at + a), read(volume, at + a + b))

    @wp.func
    def blend_rows(planes: wp.array[vec3], corner: int, stride: int, weights: vec4) -> Shifts:
        shifts = Shifts()
        for i in range(4):
            for j in range(4):
                shifts[i] += weights[j] * read_shift(planes, corner + j * stride + i)
        return shifts

    @wp.kernel(module="unique", enable_backward=False)
    def deform_runs(
        first: int,
        lattice: Lattice,
        planes: wp.array[vec3],
        others: wp.array[vec3],
        volume: wp.array[real],
        values: wp.array[real],
    ) -> None:
        sizes, stride, runs = lattice.sizes, lattice.controls[0], lattice.runs.shape[0] - 1
        line, run = (first + wp.tid()) // runs, (first + wp.tid()) % runs
        z, y, start, stop = line // sizes[1], line % sizes[1], lattice.runs[run], lattice.runs[run + 1]
        corner = (z * lattice.controls[1] + lattice.firsts[sizes[0] + y]) * stride + lattice.firsts[start]
        down, row = lattice.weights[sizes[0] + y], line * sizes[0]
        shifts, sums = blend_rows(planes, corner, stride, down), Shifts()
        if wp.static(mode == TANGENT):
            sums = blend_rows(others, corner, stride, down)
        # An axis of one voxel reads that voxel twice.
        last_cell = wp.max(sizes - wp.vec3i(2), wp.vec3i(0))
        dx, dy, dz = wp.min(sizes[0] - 1, 1), wp.min(sizes[1] - 1, 1) * sizes[0], wp.min(sizes[2] - 1, 1)
        layer, last = dz * sizes[0] * sizes[1], vec3(sizes - wp.vec3i(1))
        for x in range(start, stop):
            across = read_weights(lattice.weights, x)
            point = vec3(real(x), real(y), real(z)) + across * shifts
            cell, part, inside = wp.vec3i(), vec3(), vec3()
            for axis in range(3):
                held = wp.where(point[axis] > real(0.0), point[axis], real(0.0))
                held = wp.where(held < last[axis], held, last[axis])
                cell[axis] = wp.min(int(held), last_cell[axis])
                # A point that is not finite makes the result NaN.
                part[axis] = held - real(cell[axis]) + real(0.0) * point[axis]
                inside[axis] = wp.where(held == point[axis], real(1.0), real(0.0))
            at = (cell[2] * sizes[1] + cell[1]) * sizes[0] + cell[0]
            if wp.static(mode == TO_VOLUME):
                rest = vec3(real(1.0)) - part
                shares = vec4(rest[0] * rest[1], part[0] * rest[1], rest[0] * part[1], part[0] * part[1])
                add_to_square(volume, at, dy, dx, read(values, row + x) * rest[2] * shares)
                add_to_square(volume, at + layer, dy, dx, read(values, row + x) * part[2] * shares)
            else:
                left = read_square(volume, at, layer, dy)
                rise = read_square(volume, at + dx, layer, dy) - left
                edges = left + part[0] * rise
                near, beyond = wp.lerp(edges[0], edges[1], part[1]), wp.lerp(edges[2], edges[3], part[1])
                if wp.static(mode == SAMPLE):
                    values[row + x] = wp.lerp(near, beyond, part[2])
                else:
                    along_x = wp.lerp(
                        wp.lerp(rise[0], rise[1], part[1]), wp.lerp(rise[2], rise[3], part[1]), part[2]
                    )
                    along_y = wp.lerp(edges[1] - edges[0], edges[3] - edges[2], part[2])
                    gradient = wp.cw_mul(inside, vec3(along_x, along_y, beyond - near))
                    if wp.static(mode == TANGENT):
                        values[row + x] = wp.dot(gradient, across * sums)
                    else:
                        sums += wp.outer(across, read(values, row + x) * gradient)
        if wp.static(mode == TO_FIELD):
            for i in range(4):
                for j in range(4):
                    wp.atomic_add(others, corner + j * stride + i, down[j] * sums[i])

    return deform_runs


@cache
def simd_voxels_kernel(mode: int) -> wp.Kernel:
    arguments = "ticket, lattice, (float*)planes.data, (float*)others.data, volume.data, values.data"
    Lattice = types(wp.float32).Lattice

    @simd_kernel(f"dpt::deform::run({arguments});", simd_options("pairs.h", "deformation.h", MODE=mode))
    def simd_deform(
        lattice: Lattice,
        planes: wp.array[wp.vec3],
        others: wp.array[wp.vec3],
        volume: wp.array[wp.float32],
        values: wp.array[wp.float32],
    ) -> None: ...

    return simd_deform
