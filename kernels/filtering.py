"""The weights and the ramp filter of FDK, for a GPU. `FilterDesign` gives the maths."""

from functools import cache

import warp as wp

# A warp weights a patch this many rows high, so that it uses most of each sector that it reads or writes.
PATCH_ROWS = 4
# A thread of the convolution sums this many columns, which share its loads.
CONVOLVED_RUN = 16
_Run = wp.types.vector(CONVOLVED_RUN, wp.float32)
_Taps = wp.types.vector(2 * CONVOLVED_RUN, wp.float32)
# The kinds of redundancy weight.
CONSTANT, PARKER, OFFSET = 0, 1, 2


@wp.func_native("return values.data[index];")
def load(values: wp.array[wp.float32], index: int) -> float:
    """Read a contiguous array without Warp's strides and negative indices."""


@wp.struct
class Weighting:
    """How to turn a band of depths into weighted images, (views, padded_columns, rows).

    `strides` are those of the depths' view, row and column. The depths hold `read_rows` rows from
    `first_read_row`, which reach past the band as far as `row_taps` needs. The redundancy is a number for
    CONSTANT, (arc, 0, 0) for PARKER, and (side, overlap, blend) for OFFSET.
    """

    components: wp.array[wp.mat33]
    scales: wp.array[wp.float32]
    travelled: wp.array[wp.float32]
    row_taps: wp.array[wp.float32]
    strides: wp.vec3i
    first_read_row: int
    read_rows: int
    first_row: int
    rows: int
    columns: int
    padded_columns: int
    parallel: bool
    kind: int
    redundancy: wp.vec3


@wp.func
def _rise(share: float) -> float:
    # The series of sin(x) to x^11, as the library's sine needs local memory for large arguments.
    x = 0.5 * wp.pi * wp.clamp(share, 0.0, 1.0)
    sine = 1.0
    for n in range(5):
        sine = 1.0 - sine * x * x * wp.static(1.0 / ((10 - 2 * n) * (11 - 2 * n)))
    return x * sine * x * sine


@wp.func
def _share(w: Weighting, view: int, fan: float) -> float:
    if w.kind == PARKER:
        arc, before = w.redundancy[0], w.travelled[view]
        spare = (arc - wp.pi) / 2.0
        opening = _rise(before / wp.max(2.0 * (spare - fan), 1.0e-6))
        return opening * _rise((arc - before) / wp.max(2.0 * (spare + fan), 1.0e-6))
    if w.kind == OFFSET:
        along, overlap, blend = w.redundancy[0] * fan, w.redundancy[1], w.redundancy[2]
        return (_rise((along + overlap) / blend) + _rise((along - overlap) / blend + 1.0)) / 2.0
    return w.redundancy[0]


@cache
def weighting_kernel() -> wp.Kernel:
    @wp.kernel(module="unique", enable_backward=False)
    def weight_depths(
        first: int,
        w: Weighting,
        depths: wp.array[wp.float32],
        first_view: int,
        view_step: int,
        out_weighted: wp.array[wp.float32],
    ) -> None:
        thread = first + wp.tid()
        down = (w.rows + PATCH_ROWS - 1) // PATCH_ROWS
        row = thread % PATCH_ROWS
        column = thread // PATCH_ROWS % w.padded_columns
        rest = thread // PATCH_ROWS // w.padded_columns
        row += rest % down * PATCH_ROWS
        slot = rest // down
        if row >= w.rows or column >= w.columns:
            return
        depth = float(0.0)
        top = w.first_row + row - w.row_taps.shape[0] // 2 - w.first_read_row
        for tap in range(w.row_taps.shape[0]):
            index = wp.vec3i(slot, wp.clamp(top + tap, 0, w.read_rows - 1), column)
            depth += load(w.row_taps, tap) * load(depths, wp.dot(index, w.strides))
        view = first_view + slot * view_step
        ray = w.components[view] * wp.vec3(1.0, float(column), float(w.first_row + row))
        weight = w.scales[view]
        if w.parallel:
            weight *= _share(w, view, ray[0])
        else:
            weight *= _share(w, view, wp.atan2(ray[0], ray[1])) * ray[1] / wp.length(ray)
        out_weighted[(slot * w.padded_columns + column) * w.rows + row] = weight * depth

    return weight_depths


@cache
def convolution_kernel() -> wp.Kernel:
    """Convolves along the columns directly, which costs far less than the back projection that follows.

    Column j gets the sum over c of weighted[c] * taps[padded_columns + j - c]. The images get a frame: one
    column on either side, and a copy of the edge rows followed by one row, of which this writes the copies.
    """

    @wp.kernel(module="unique", enable_backward=False)
    def convolve_columns(
        first: int,
        weighted: wp.array[wp.float32],
        taps: wp.array[wp.float32],
        padded_columns: int,
        rows: int,
        kept_columns: int,
        out_images: wp.array[wp.float32],
    ) -> None:
        thread = first + wp.tid()
        runs = (kept_columns + CONVOLVED_RUN - 1) // CONVOLVED_RUN
        row = thread % (rows + 2)
        column = thread // (rows + 2) % runs * CONVOLVED_RUN
        slot = thread // (rows + 2) // runs
        source = slot * padded_columns * rows + wp.clamp(row - 1, 0, rows - 1)
        sums = _Run()
        window = _Taps()
        for i in range(CONVOLVED_RUN):
            window[i] = load(taps, padded_columns + column + i)
        for block in range(0, padded_columns, CONVOLVED_RUN):
            for i in range(CONVOLVED_RUN):
                window[CONVOLVED_RUN + i] = window[i]
                window[i] = load(taps, padded_columns + column - block - CONVOLVED_RUN + i)
            for c in range(CONVOLVED_RUN):
                value = load(weighted, source + (block + c) * rows)
                for i in range(CONVOLVED_RUN):
                    sums[i] += value * window[CONVOLVED_RUN + i - c]
        for i in range(CONVOLVED_RUN):
            if column + i < kept_columns:
                out_images[(slot * (kept_columns + 2) + column + i + 1) * (rows + 4) + row + 1] = sums[i]

    return convolve_columns
