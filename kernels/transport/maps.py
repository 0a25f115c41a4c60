"""The small kernels before and after the histories, which the back ends share, in one module."""

import warp as wp

from dpt.kernels.transport import constants as c
from dpt.kernels.transport.scene import (
    Beam,
    Medium,
    Tally,
    bits_of,
    cell_of,
    clip,
    count_cells,
    from_bits,
    read,
    voxel_at,
)

wp.set_module_options({"enable_backward": False})

f64 = wp.float64

DENSITY_FAULT, OUTPUT_FAULT = 0, 1
_IMPORTANCE_SAMPLES = wp.constant(float(c.IMPORTANCE_SAMPLES))


@wp.func
def locate(cell: int, counts: wp.vec3i) -> wp.vec3i:
    return wp.vec3i(cell % counts[0], cell // counts[0] % counts[1], cell // (counts[0] * counts[1]))


@wp.func
def product(counts: wp.vec3i) -> int:
    return counts[0] * counts[1] * counts[2]


@wp.kernel
def pool_highest(
    first: int,
    values: wp.array[float],
    sizes: wp.vec3i,
    shift: int,
    out_highest: wp.array[float],
    out_status: wp.array[wp.int32],
) -> None:
    """Writes the highest of each material's values in each cell of 2^shift."""
    item = first + wp.tid()
    counts = count_cells(sizes, shift)
    start = item // product(counts) * product(sizes)
    low = locate(item % product(counts), counts) * (1 << shift)
    high = wp.min(low + wp.vec3i(1 << shift), sizes)
    highest = float(0.0)
    # The bits of a number that is negative, infinite or NaN lie above those of every other.
    worst = wp.uint32(0)
    for z in range(low[2], high[2]):
        for y in range(low[1], high[1]):
            row = start + (z * sizes[1] + y) * sizes[0]
            for x in range(low[0], high[0]):
                value = read(values, row + x) + 0.0
                highest = wp.where(value > highest, value, highest)
                worst = wp.max(worst, wp.uint32(bits_of(value)))
    out_highest[item] = highest
    if worst >= wp.uint32(0x7F800000):
        out_status[DENSITY_FAULT] = 1


@wp.kernel
def choose_cells(first: int, medium: Medium, pyramid: wp.array[float], top_shift: int) -> None:
    """Gives each block the cell around it that takes the fewest steps. `pyramid` holds level after level."""
    block = first + wp.tid()
    voxel = locate(block, count_cells(medium.sizes, c.BLOCK_SHIFT)) * (1 << c.BLOCK_SHIFT)
    level = int(0)
    least = float(0.0)
    for shift in range(c.BLOCK_SHIFT, top_shift + 1):
        cells = product(count_cells(medium.sizes, shift))
        at = level + cell_of(medium.sizes, voxel, shift)
        cost = c.CROSSINGS / (medium.voxel_mm * float(1 << shift))
        for material in range(medium.materials):
            cost += read(pyramid, at + material * cells) * read(medium.typical, material)
        if shift == c.BLOCK_SHIFT or cost < least:
            least = cost
            for material in range(medium.materials):
                medium.cells[block * medium.stride + material] = read(pyramid, at + material * cells)
            medium.cells[block * medium.stride + medium.materials] = float(shift)
        level += medium.materials * cells


@wp.kernel
def rate_cells(first: int, medium: Medium, beam: Beam, densities: wp.array[float]) -> None:
    """Writes the root of each cell's transmission to the nearest point of the detector."""
    cell = first + wp.tid()
    width = 1 << medium.importance_shift
    middle = locate(cell, count_cells(medium.sizes, medium.importance_shift)) * width + wp.vec3i(width >> 1)
    start = wp.vec3(wp.min(middle, medium.sizes - wp.vec3i(1))) + wp.vec3(0.5)
    point = beam.corner + beam.to_frame * start
    reach = 0.5 * wp.vec3(beam.size[0], beam.size[1], 0.0)
    way = wp.min(wp.max(point, -reach), reach) - point
    velocity = beam.to_index * way
    step = wp.min(clip(medium.sizes, start, velocity)[1], 1.0) / _IMPORTANCE_SAMPLES
    depth = float(0.0)
    along = float(0.4871)
    while along < _IMPORTANCE_SAMPLES:
        voxel = cell_of(medium.sizes, voxel_at(medium.sizes, start + along * step * velocity), 0)
        for material in range(medium.materials):
            depth += read(densities, material * medium.voxels + voxel) * read(medium.typical, material)
        along += 1.0
    root = wp.exp(-0.5 * depth * step * wp.length(way))
    medium.importance[cell] = wp.min(wp.where(root > c.LEAST_IMPORTANCE, root, c.LEAST_IMPORTANCE), 1.0)


@wp.kernel
def average_batches(
    first: int,
    sums: wp.array[wp.int64],
    batches: int,
    histories: wp.int64,
    scale: f64,
    first_out: int,
    out_means: wp.array[float],
    out_errors: wp.array[float],
    out_status: wp.array[wp.int32],
) -> None:
    """Writes `scale` times the mean of a history's steps, and its standard error if that has an array."""
    item = first + wp.tid()
    items = sums.shape[0] // batches
    used = int(wp.min(wp.int64(batches), histories))
    total = f64(0.0)
    for batch in range(used):
        total += f64(sums[batch * items + item])
    mean = total / f64(histories)
    out_means[first_out + item] = float(scale * mean)
    if not wp.isfinite(float(scale * mean)):
        out_status[OUTPUT_FAULT] = 1
    if out_errors.shape[0] > 0:
        squares = f64(0.0)
        for batch in range(used):
            count = f64((histories + wp.int64(batches - 1 - batch)) // wp.int64(batches))
            deviation = f64(sums[batch * items + item]) - count * mean
            squares += deviation * deviation / count
        out_errors[first_out + item] = float(scale * wp.sqrt(squares / (f64(used - 1) * f64(histories))))


@wp.kernel
def find_largest(first: int, seeds: wp.array[float], tally: Tally) -> None:
    """NaN counts as largest, and the least normal number as smallest, so that dividing by it is safe."""
    wp.atomic_max(tally.largest, 0, wp.max(bits_of(seeds[first + wp.tid()]) & 0x7FFFFFFF, 0x00800000))


@wp.kernel
def scale_gradient(
    first: int,
    tally: Tally,
    scale: f64,
    out_gradient: wp.array[float],
    out_status: wp.array[wp.int32],
    accumulate: bool,
) -> None:
    item = first + wp.tid()
    steps = f64(tally.gradient[item])
    value = steps * scale * f64(from_bits(tally.largest[0]))
    if accumulate:
        value += f64(out_gradient[item])
    out_gradient[item] = float(value)
    if not wp.isfinite(float(value)) or wp.abs(steps) > f64(0.5 * c.MOST_STEPS):
        out_status[OUTPUT_FAULT] = 1


KERNELS = (pool_highest, choose_cells, rate_cells, average_batches, find_largest, scale_gradient)
