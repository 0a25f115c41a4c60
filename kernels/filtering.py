"""The rebinning, the weights and the filter of FDK, each with its transpose. `FdkDesign` gives the maths."""

from functools import cache

import warp as wp

# A thread of the convolution sums this many columns, which share its loads.
CONVOLVED_RUN = 16
_Run = wp.types.vector(CONVOLVED_RUN, wp.float32)
_Near = wp.types.vector(5, wp.int32)
_Taps = wp.types.vector(2 * CONVOLVED_RUN, wp.float32)
# A run of rows in one column shares its set-up. On a GPU, so many threads take turns along it, so that a warp
# uses most of each sector that it reads or writes.
ROW_RUN, GPU_TURNS = 16, 4


@wp.func_native("return values.data[index];")
def load(values: wp.array[wp.float32], index: int) -> float:
    """Read a contiguous array without Warp's strides and negative indices."""


@wp.func_native("values.data[index] = value;")
def _store(values: wp.array[wp.float32], index: int, value: float) -> None: ...


@wp.func_native("#ifdef __CUDA_ARCH__\nreturn true;\n#else\nreturn false;\n#endif\n")
def _is_on_cuda() -> bool: ...


@wp.func
def _find_pixels(thread: int, columns: int, rows: int) -> tuple[int, int, int, int, int]:
    """Return a thread's view, its column, and the start, the end and the step of its rows."""
    turns = wp.where(_is_on_cuda(), GPU_TURNS, 1)
    runs = (rows + ROW_RUN - 1) // ROW_RUN
    rest = thread // turns // columns
    top = rest % runs * ROW_RUN
    return rest // runs, thread // turns % columns, top + thread % turns, wp.min(top + ROW_RUN, rows), turns


@cache
def _tap_function(transposed: bool) -> wp.Function:
    """Return `tap(values, index, weight, seed)`: a term of a weighted sum, or that term's transpose."""

    @wp.func
    def gather(values: wp.array[wp.float32], index: int, weight: float, seed: float) -> float:
        return weight * load(values, index)

    @wp.func
    def scatter(values: wp.array[wp.float32], index: int, weight: float, seed: float) -> float:
        wp.atomic_add(values, index, weight * seed)
        return 0.0

    return scatter if transposed else gather


@wp.func
def _keys(gap: float) -> float:
    """Keys' cubic convolution kernel, for gaps from 0 to 2."""
    return wp.where(
        gap < 1.0, (1.5 * gap - 2.5) * gap * gap + 1.0, ((2.5 - 0.5 * gap) * gap - 4.0) * gap + 2.0
    )


@cache
def rebinning_kernel(transposed: bool = False) -> wp.Kernel:
    """Resamples images, cubically along the rows and linearly between them. Edge pixels are held.

    `places[kinds[view], column]` is the source's column, its row under row 0, and its rows per row. The
    windows hold the first row, the rows and the columns of the two arrays.
    """
    tap = _tap_function(transposed)

    @wp.kernel(module="unique", enable_backward=False)
    def rebin_columns(
        first: int,
        places: wp.array[wp.vec3],
        kinds: wp.array[wp.int32],
        first_view: int,
        held: wp.vec3i,
        made: wp.vec3i,
        source: wp.array[wp.float32],
        target: wp.array[wp.float32],
    ) -> None:
        slot, column, row, end, step = _find_pixels(first + wp.tid(), made[2], made[1])
        place = places[kinds[first_view + slot] * made[2] + column]
        left = wp.floor(place[0])
        part = place[0] - left
        weights = wp.vec4(_keys(1.0 + part), _keys(part), _keys(1.0 - part), _keys(2.0 - part))
        while row < end:
            at = wp.clamp(
                place[1] + float(made[0] + row) * place[2], float(held[0]), float(held[0] + held[1] - 1)
            )
            down = at - float(int(at))
            above = (slot * held[1] + int(at) - held[0]) * held[2]
            below = above + wp.where(down > 0.0, held[2], 0)
            index = (slot * made[1] + row) * made[2] + column
            seed = float(0.0)
            if wp.static(transposed):
                seed = load(target, index)
            total = float(0.0)
            for i in range(4):
                c = wp.clamp(int(left) + i - 1, 0, held[2] - 1)
                total += tap(source, above + c, weights[i] * (1.0 - down), seed)
                total += tap(source, below + c, weights[i] * down, seed)
            if wp.static(not transposed):
                _store(target, index, total)
            row += step

    return rebin_columns


@wp.struct
class Weighting:
    """How to turn depths (views, read_rows, columns) into weighted images, which are stored by columns.

    The depths start at `first_read_row`. `layout` holds the index of the images' first pixel, and their
    strides from view to view and from column to column. `shares` has a row of `share_nodes` for each view, or
    one for all, evenly over the slopes from `-reach` to `reach`. Before and after the columns, the images
    fall evenly to zero over as many more as `wings` says.
    """

    components: wp.array[wp.mat33]
    flows: wp.array[wp.mat33]
    scales: wp.array[wp.float32]
    shares: wp.array[wp.float32]
    row_taps: wp.array[wp.float32]
    share_nodes: int
    reach: float
    first_read_row: int
    read_rows: int
    columns: int
    wings: wp.vec2i
    layout: wp.vec3i


@cache
def _sample_function(transposed: bool, differentiates: bool) -> wp.Function:
    """Return `sample(values, index, near, flow, weight, seed)`: one pixel's term, as in `_tap_function`.

    If it `differentiates`, that is the change at a fixed direction, half a column before the pixel. `near`
    holds the offsets of the column before, the rows above and below, and the views before and after. `flow`
    holds the factors on the differences between those columns and between those rows.
    """
    tap = _tap_function(transposed)

    @wp.func
    def sample(
        values: wp.array[wp.float32], index: int, near: _Near, flow: wp.vec2, weight: float, seed: float
    ) -> float:
        if wp.static(not differentiates):
            return tap(values, index, weight, seed)
        total = float(0.0)
        for side in range(2):
            at = index + side * near[0]
            total += tap(values, at, float(1 - 2 * side) * weight * flow[0], seed)
            for i in range(2):
                half = (float(i) - 0.5) * weight
                total += tap(values, at + near[1 + i], half * flow[1], seed) + tap(
                    values, at + near[3 + i], half, seed
                )
        return total

    return sample


@cache
def weighting_kernel(
    transposed: bool = False,
    parallel: bool = False,
    varies: bool = True,
    differentiates: bool = False,
    thick: bool = True,
) -> wp.Kernel:
    """`tile` is the first view, its place among the depths, the first row and the rows.

    Shares are looked up only if that table `varies`, and rows are averaged only for `thick` voxels. If it
    `differentiates`, the depths also hold the views before and after.
    """
    sample = _sample_function(transposed, differentiates)

    @wp.func
    def exchange(images: wp.array[wp.float32], index: int, stride: int, wing: int, value: float) -> float:
        """Write a pixel and its wing, or return the transpose of that."""
        total, i = float(0.0), int(0)
        while i <= wing:
            share = wp.where(i == 0, 1.0, 1.0 - float(i) / float(wing + 1))
            if wp.static(transposed):
                total += share * load(images, index + i * stride)
            else:
                _store(images, index + i * stride, share * value)
            i += 1
        return total

    @wp.kernel(module="unique", enable_backward=False)
    def weight_depths(
        first: int,
        w: Weighting,
        tile: wp.vec4i,
        depths: wp.array[wp.float32],
        weighted: wp.array[wp.float32],
    ) -> None:
        slot, column, row, end, step = _find_pixels(first + wp.tid(), w.columns, tile[3])
        view, shares, row_taps = tile[0] + slot, w.shares, w.row_taps
        parts, scale = w.components[view], load(w.scales, view)
        first_share = wp.where(shares.shape[0] > w.share_nodes, view * w.share_nodes, 0)
        middle_node, last_row, reach = (
            0.5 * float(w.share_nodes - 1),
            w.read_rows - 1,
            wp.where(wp.static(thick), row_taps.shape[0] // 2, 0),
        )
        across, image = float(column) - wp.static(0.5 * differentiates), w.read_rows * w.columns
        top, down = parts * wp.vec3(1.0, across, 0.0), parts * wp.vec3(0.0, 0.0, 1.0)
        read, written = (tile[1] + slot) * image + column, wp.dot(w.layout, wp.vec3i(1, slot, column))
        near = _Near(
            -wp.min(column, 1),
            0,
            0,
            -wp.min(view, 1) * image,
            wp.min(w.scales.shape[0] - 1 - view, 1) * image,
        )
        wing = wp.where(column == 0, w.wings[0], wp.where(column == w.columns - 1, w.wings[1], 0))
        outward = wp.where(column == 0, -w.layout[2], w.layout[2])
        # Warp's ranges take several times as long on the CPU.
        while row < end:
            # Rows past the detector's are copies of its edge rows.
            own = wp.clamp(tile[2] + row - w.first_read_row, 0, last_row)
            ray = top + float(w.first_read_row + own) * down
            weight, slope, flow = scale, ray[0], wp.vec2()
            if wp.static(differentiates):
                pixel = wp.vec3(1.0, across, float(w.first_read_row + own))
                change = w.flows[view] * pixel
                change -= change[0] * pixel
                flow = wp.vec2(change[1], change[2])
                weight /= wp.length(ray)
            elif wp.static(not parallel):
                weight *= ray[1] / (wp.length(ray) * wp.abs(ray[1] * parts[0, 1] - ray[0] * parts[1, 1]))
                slope /= ray[1]
            if wp.static(varies):
                at = middle_node * wp.clamp(1.0 + slope / w.reach, 0.0, 1.99999)
                node = first_share + int(at)
                weight *= wp.lerp(load(shares, node), load(shares, node + 1), at - float(int(at)))
            seed = float(0.0)
            if wp.static(transposed):
                seed = weight * exchange(weighted, written + row, outward, wing, 0.0)
            total = float(0.0)
            i = int(0)
            while i <= 2 * reach:
                at_row = wp.clamp(own + i - reach, 0, last_row)
                above, below = wp.min(at_row, 1), wp.min(last_row - at_row, 1)
                near[1] = -above * w.columns
                near[2] = below * w.columns
                rates = wp.vec2(flow[0], flow[1] * wp.where(above + below == 2, 0.5, 1.0))
                total += sample(depths, read + at_row * w.columns, near, rates, load(row_taps, i), seed)
                i += 1
            if wp.static(not transposed):
                exchange(weighted, written + row, outward, wing, weight * total)
            row += step

    return weight_depths


@cache
def convolution_kernel(transposed: bool = False) -> wp.Kernel:
    """Convolves along the columns directly, which on a GPU costs far less than the back projection.

    Column j gets the sum over c of source[c] * taps[middle + j - c]. The layouts are as in `Weighting`, and
    `sizes` holds the source's columns, the target's, and the rows. Unless it is `transposed`, the source
    has zeros up to a whole run of columns.
    """

    @wp.kernel(module="unique", enable_backward=False)
    def convolve_columns(
        first: int,
        taps: wp.array[wp.float32],
        sizes: wp.vec3i,
        source: wp.array[wp.float32],
        source_layout: wp.vec3i,
        target: wp.array[wp.float32],
        target_layout: wp.vec3i,
    ) -> None:
        thread = first + wp.tid()
        runs = (sizes[1] + CONVOLVED_RUN - 1) // CONVOLVED_RUN
        row = thread % sizes[2]
        column = thread // sizes[2] % runs * CONVOLVED_RUN
        slot = thread // sizes[2] // runs
        start = source_layout[0] + slot * source_layout[1] + row
        middle = taps.shape[0] // 2 + column
        sums = _Run()
        window = _Taps()
        for i in range(CONVOLVED_RUN):
            window[i] = load(taps, middle + i)
        for block in range(0, sizes[0], CONVOLVED_RUN):
            for i in range(CONVOLVED_RUN):
                window[CONVOLVED_RUN + i] = window[i]
                window[i] = load(taps, middle - block - CONVOLVED_RUN + i)
            for c in range(CONVOLVED_RUN):
                value = float(0.0)
                if wp.static(not transposed) or block + c < sizes[0]:
                    value = load(source, start + (block + c) * source_layout[2])
                for i in range(CONVOLVED_RUN):
                    sums[i] += value * window[CONVOLVED_RUN + i - c]
        for i in range(CONVOLVED_RUN):
            if column + i < sizes[1]:
                _store(target, wp.dot(target_layout, wp.vec3i(1, slot, column + i)) + row, sums[i])

    return convolve_columns


@cache
def clearing_kernel() -> wp.Kernel:
    @wp.kernel(module="unique", enable_backward=False)
    def clear_voxels(first: int, outside: wp.array[wp.bool], volume: wp.array[wp.float32]) -> None:
        if outside[first + wp.tid()]:
            volume[first + wp.tid()] = 0.0

    return clear_voxels
