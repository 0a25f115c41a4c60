"""The rebinning, the weights and the filter of FDK, each with its transpose. `FdkDesign` gives the maths."""

from functools import cache

import warp as wp

from dpt.kernels.simd import simd_options

# A thread of the convolution sums this many columns, which share its loads.
CONVOLVED_RUN = 16
_Run = wp.types.vector(CONVOLVED_RUN, wp.float32)
_Taps = wp.types.vector(2 * CONVOLVED_RUN, wp.float32)
# A thread goes along two rows, in a loop that the CPU's compiler vectorises. On a GPU so many threads take
# turns along them, and rows come in groups of as many, so that a warp uses all of each sector.
GPU_TURNS = 8
# A rebinned column's four weights, the first column that they take, its row under row 0, and rows per row.
Place = wp.types.vector(7, wp.float32)


@wp.func_native("return values.data[index];")
def load(values: wp.array[wp.float32], index: int) -> float:
    """Read a contiguous array without Warp's strides and negative indices."""


@wp.func_native("values.data[index] = value;")
def _store(values: wp.array[wp.float32], index: int, value: float) -> None: ...


@wp.func_native("#ifdef __CUDA_ARCH__\nreturn true;\n#else\nreturn false;\n#endif\n")
def _is_on_cuda() -> bool: ...


@wp.func
def _find_pixels(thread: int, rows: int) -> tuple[int, int, int, int]:
    """Return a thread's view, its first row, and the start and the step of its columns."""
    turns, group = wp.where(_is_on_cuda(), GPU_TURNS, 1), wp.where(_is_on_cuda(), GPU_TURNS, 2)
    pairs = (rows + group - 1) // group * group // 2
    return thread // turns // pairs, thread // turns % pairs * 2, thread % turns, turns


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


@cache
def rebinning_kernel(transposed: bool = False) -> wp.Kernel:
    """Resamples images by `places[kinds[view], column]`, linearly between the rows. Edge rows are held.

    The windows hold the first row, the rows and the columns of the two arrays.
    """
    tap = _tap_function(transposed)

    @wp.kernel(module="unique", module_options=simd_options())
    def rebin_rows(
        first: int,
        places: wp.array[Place],
        kinds: wp.array[wp.int32],
        first_view: int,
        held: wp.vec3i,
        made: wp.vec3i,
        source: wp.array[wp.float32],
        target: wp.array[wp.float32],
    ) -> None:
        slot, top, column, step = _find_pixels(first + wp.tid(), made[1])
        first_place, last_row = kinds[first_view + slot] * made[2], float(held[0] + held[1] - 1)
        # Warp's ranges take several times as long on the CPU.
        while column < made[2]:
            place = places[first_place + column]
            for j in range(2):
                if top + j < made[1]:
                    at = wp.clamp(place[5] + float(made[0] + top + j) * place[6], float(held[0]), last_row)
                    down, index = at - float(int(at)), (slot * made[1] + top + j) * made[2] + column
                    above = (slot * held[1] + int(at) - held[0]) * held[2] + int(place[4])
                    below, seed, sums = above + wp.where(down > 0.0, held[2], 0), float(0.0), wp.vec4()
                    if wp.static(transposed):
                        seed = load(target, index)
                    for i in range(4):
                        sums[i] = tap(source, above + i, 1.0 - down, place[i] * seed)
                        sums[i] += tap(source, below + i, down, place[i] * seed)
                    if wp.static(not transposed):
                        _store(target, index, wp.dot(sums, wp.vec4(place[0], place[1], place[2], place[3])))
            column += step

    return rebin_rows


@wp.struct
class Weighting:
    """How to turn depths (views, read_rows, columns), which start at `first_read_row`, into weighted images.

    A GPU stores the images by columns, and the CPU by pairs of rows, which are interleaved. `layout` holds
    the index of their first pixel, and their strides from view to view and between columns, or between rows.
    Before and after the columns, they fall evenly to zero over as many more as `wings` says. `shares` has a
    row of `share_nodes` for each view, or one for all, evenly over the slopes from `-reach` to `reach`.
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


@wp.struct
class _Row:
    """A row of the depths as a term of a weighted one, which it shares with others if voxels are thick."""

    number: float  # the weighted row's
    scale: float
    read: int
    near: wp.vec4i  # the offsets of the rows above and below, and of the views before and after
    per_row: float  # one over the rows between the first two


@wp.func
def _find_row(w: Weighting, tile: wp.vec4i, slot: int, row: int, term: int) -> _Row:
    view, last, image = tile[0] + slot, w.read_rows - 1, w.read_rows * w.columns
    # Rows past the detector's are copies of its edge rows.
    own = wp.clamp(tile[2] + row - w.first_read_row, 0, last)
    read = wp.clamp(own + term - w.row_taps.shape[0] // 2, 0, last)
    above, below = wp.min(read, 1), wp.min(last - read, 1)
    before, after = wp.min(view, 1), wp.min(w.scales.shape[0] - 1 - view, 1)
    return _Row(
        float(w.first_read_row + own),
        wp.where(row < tile[3], load(w.scales, view) * load(w.row_taps, term), 0.0),
        (tile[1] + slot) * image + read * w.columns,
        wp.vec4i(-above * w.columns, below * w.columns, -before * image, after * image),
        wp.where(above + below == 2, 0.5, 1.0),
    )


@cache
def weighting_kernel(
    transposed: bool = False, parallel: bool = False, differentiates: bool = False
) -> wp.Kernel:
    """`tile` is the first view, its place among the depths, the first row and the rows.

    If it `differentiates`, the depths also hold the views before and after, and the images get the change at
    a fixed direction between each two columns.
    """
    tap = _tap_function(transposed)

    @wp.func
    def exchange_wing(images: wp.array[wp.float32], edge: int, stride: int, columns: int) -> None:
        """Write an edge pixel's wing, or add the transpose of that to the pixel."""
        value, fall, i = load(images, edge), 1.0 / float(columns + 1), int(1)
        while i <= columns:
            if wp.static(transposed):
                value += (1.0 - float(i) * fall) * load(images, edge + i * stride)
            else:
                _store(images, edge + i * stride, (1.0 - float(i) * fall) * value)
            i += 1
        _store(images, edge, value)

    @wp.func
    def finish_rows(
        w: Weighting, images: wp.array[wp.float32], written: int, view: int, row: int, start: int
    ) -> None:
        """Apply the shares to a pair of rows and write their wings, or do the transpose of that.

        A look-up in the loop that weights them would keep it from being vectorised.
        """
        stride, step = wp.where(_is_on_cuda(), w.layout[2], 2), wp.where(_is_on_cuda(), GPU_TURNS, 1)
        parts, shares, last = w.components[view], w.shares, w.columns - 1
        first_share = wp.where(shares.shape[0] > w.share_nodes, view * w.share_nodes, 0)
        for stage in range(2):
            if wp.static(stage == int(transposed)):
                column = wp.where(w.share_nodes > 1, start, w.columns)
                while column <= last:
                    ray = parts * wp.vec3(1.0, float(column), float(row) + 0.5)
                    slope = ray[0] / (w.reach * wp.where(wp.static(parallel), 1.0, ray[1]))
                    node = 0.5 * float(w.share_nodes - 1) * wp.clamp(1.0 + slope, 0.0, 1.99999)
                    left, index = first_share + int(node), written + column * stride
                    share = wp.lerp(load(shares, left), load(shares, left + 1), node - float(int(node)))
                    for j in range(2):
                        _store(images, index + j, share * load(images, index + j))
                    column += step
            else:
                for j in range(2):
                    if start == 0:
                        exchange_wing(images, written + j, -stride, w.wings[0])
                    if start == last % step and w.wings[1] > 0:
                        exchange_wing(images, written + j + last * stride, stride, w.wings[1])

    @wp.kernel(module="unique", module_options=simd_options())
    def weight_depths(
        first: int, w: Weighting, tile: wp.vec4i, depths: wp.array[wp.float32], weighted: wp.array[wp.float32]
    ) -> None:
        slot, top, start, step = _find_pixels(first + wp.tid(), tile[3])
        view = tile[0] + slot
        parts, flows = w.components[view], wp.mat33()
        if wp.static(differentiates):
            flows = w.flows[view]
        written = w.layout[0] + slot * w.layout[1] + top * wp.where(_is_on_cuda(), 1, w.layout[2])
        stride, end = wp.where(_is_on_cuda(), w.layout[2], 2), w.columns - wp.static(int(differentiates))
        if wp.static(transposed):
            finish_rows(w, weighted, written, view, tile[2] + top, start)
        for term in range(w.row_taps.shape[0]):
            upper, lower = _find_row(w, tile, slot, top, term), _find_row(w, tile, slot, top + 1, term)
            column = start + 0
            while column < end:
                for j in range(2):
                    row = wp.where(j == 0, upper, lower)
                    pixel = wp.vec3(1.0, float(column) + wp.static(0.5 * differentiates), row.number)
                    ray, index, at = parts * pixel, written + column * stride + j, row.read + column
                    weight, total = float(row.scale), float(0.0)
                    if wp.static(differentiates):
                        weight = weight / wp.length(ray)
                    elif wp.static(not parallel):
                        stretch = wp.abs(ray[1] * parts[0, 1] - ray[0] * parts[1, 1])
                        weight = weight * ray[1] / (wp.length(ray) * stretch)
                    seed = load(weighted, index)
                    if wp.static(differentiates):
                        change = flows * pixel
                        change -= change[0] * pixel
                        per_row = change[2] * row.per_row
                        for side in range(2):
                            total += tap(depths, at + side, float(2 * side - 1) * change[1] * weight, seed)
                            for i in range(2):
                                half = (float(i) - 0.5) * weight
                                total += tap(depths, at + side + row.near[i], half * per_row, seed)
                                total += tap(depths, at + side + row.near[2 + i], half, seed)
                    else:
                        total = tap(depths, at, weight, seed)
                    if wp.static(not transposed):
                        _store(weighted, index, wp.where(term > 0, seed, 0.0) + total)
                column += step
        if wp.static(not transposed):
            finish_rows(w, weighted, written, view, tile[2] + top, start)

    return weight_depths


@cache
def convolution_kernel(transposed: bool = False) -> wp.Kernel:
    """Convolves along the columns directly, which on a GPU costs far less than the back projection.

    Column j gets the sum over c of source[c] * taps[middle + j - c]. The layouts are as a GPU's in
    `Weighting`, and `sizes` holds the source's columns, the target's, and the rows. Unless it is
    `transposed`, the source has zeros up to a whole run of columns.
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
