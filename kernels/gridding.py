"""The loops of Fourier back projection, on the CPU. They take `PLANES` planes of the grid at a time."""

import math
from functools import cache

import warp as wp

from dpt.kernels.simd import simd_options

PLANES = 4
# The cells, along each axis, that a sample of a spectrum is spread over.
TAPS = 6
# The places between two cells at which the taps are tabulated.
PLACES = 2048
# Rows of cells that one thread owns. It writes up to TAPS / 2 rows beyond, so every other band runs at once.
BAND = 32
# The pixels that are kept on either side of a plane's shadow, for the tails of the interpolation.
MARGIN = 4
# Views that gather from a band while it is in the cache.
VIEW_GROUP = 32

# A complex number for each plane, as (real, imaginary) pairs.
Cell = wp.types.vector(2 * PLANES, wp.float32)
Taps = wp.types.vector(TAPS, wp.float32)


@wp.struct
class Planes:
    """Some planes of the grid under some views. A plane's middle voxel is its origin."""

    columns: wp.array2d[wp.float64]  # (views, PLANES): where each origin falls
    rows: wp.array2d[wp.float64]
    slopes: wp.array[wp.float64]  # the rows that a plane's image climbs in a column
    reaches: wp.array[wp.float64]  # the columns from the origin to the furthest voxel
    steps: wp.array[wp.vec2d]  # the cells from one sample of a view's spectrum to the next
    response: wp.array[wp.float32]  # a factor for each sample; their number is the period, in columns
    taps: wp.array[Taps]
    cells: wp.vec2i
    first_row: int


@cache
def sampling_kernel(transposed: bool) -> wp.Kernel:
    """Read each plane's line of pixels into `lines`, round a circle that starts at the origin's column."""

    @wp.kernel(module="unique", enable_backward=False)
    def sample_lines(
        first: int, planes: Planes, count: int, images: wp.array3d[wp.float32], lines: wp.array3d[wp.float32]
    ) -> None:
        view, period, last_row = first + wp.tid(), planes.response.shape[0], images.shape[2] - 1
        reach, slope = planes.reaches[view] + wp.float64(MARGIN), planes.slopes[view]
        for plane in range(count):
            origin, level = planes.columns[view, plane], planes.rows[view, plane]
            start, low = int(wp.floor(origin)), wp.max(int(origin - reach), 1)
            for column in range(low, wp.min(int(origin + reach) + 1, images.shape[1] - 1)):
                row = level + slope * (wp.float64(column) - origin) - wp.float64(planes.first_row)
                if row <= wp.float64(0.0) or row >= wp.float64(last_row):
                    continue
                r, at = int(row), wp.where(column < start, column - start + period, column - start)
                down = float(row - wp.float64(r))
                if wp.static(transposed):
                    images[view, column, r] += wp.where(r > 0, (1.0 - down) * lines[view, at, plane], 0.0)
                    images[view, column, r + 1] += wp.where(
                        r + 1 < last_row, down * lines[view, at, plane], 0.0
                    )
                else:
                    lines[view, at, plane] = wp.lerp(
                        images[view, column, r], images[view, column, r + 1], down
                    )

    return sample_lines


@wp.func
def _multiply(a: Cell, b: Cell) -> Cell:
    product = Cell()
    for i in range(PLANES):
        product[2 * i] = a[2 * i] * b[2 * i] - a[2 * i + 1] * b[2 * i + 1]
        product[2 * i + 1] = a[2 * i] * b[2 * i + 1] + a[2 * i + 1] * b[2 * i]
    return product


@wp.func
def _conjugate(a: Cell, sign: float) -> Cell:
    """Return `a` for a sign of 1, and its conjugate for -1."""
    return wp.cw_mul(a, Cell(1.0, sign, 1.0, sign, 1.0, sign, 1.0, sign))


@wp.func
def _phase(planes: Planes, view: int, sample: int) -> Cell:
    """Return what shifts one sample of the lines' spectra from a whole column to each plane's origin."""
    phase = Cell()
    for i in range(PLANES):
        origin = planes.columns[view, i]
        angle = float(origin - wp.floor(origin)) * math.tau * float(sample) / float(planes.response.shape[0])
        phase[2 * i] = wp.cos(angle)
        phase[2 * i + 1] = wp.sin(angle)
    return phase


@cache
def gridding_kernel(transposed: bool) -> wp.Kernel:
    """Spread the views' spectra along their lines through the planes' spectra, or gather them from there.

    The planes are real, so `grid` holds half of their spectra, with TAPS spare cells along both axes. A line
    that leaves that half comes back mirrored and conjugated. A thread spreads into every other band from
    `parity` on, or gathers a group of views.
    """

    # Warp's own loop over the taps makes the kernel 1.5 times as slow, and 2.6 times when it gathers.
    @wp.func_native(
        """
        using namespace dpt;
        constexpr int SIZE = 2 * PLANES;
        const Vec<float, SIZE> given = load<SIZE>(value.c);
        Vec<float, SIZE> total = 0.0f;
        for (int i = 0; i < TAPS; ++i) {
            float* cell = grid.data[i64(row + i) * grid.shape[1] + column].c;
            Vec<float, SIZE> sum = 0.0f, share = down[i] * given;
            for (int k = 0; k < TAPS; ++k, cell += SIZE)
                if (GATHERS) sum += across[k] * load<SIZE>(cell);
                else store(cell, load<SIZE>(cell) + across[k] * share);
            total += down[i] * sum;
        }
        store(value.c, total);
        return value;
        """
    )
    def exchange(
        grid: wp.array2d[Cell], row: int, column: int, down: Taps, across: Taps, value: Cell
    ) -> Cell:
        """Spread `value` over a square of cells, or return what is gathered from it."""

    @wp.func
    def visit(
        planes: Planes, view: int, band: int, spectra: wp.array2d[Cell], grid: wp.array2d[Cell]
    ) -> None:
        period, half, step = planes.response.shape[0], planes.cells[0] // 2, planes.steps[view]
        pace, end = wp.max(wp.abs(step[0]), wp.float64(1e-12)), wp.float64(period)
        turn = _phase(planes, view, 1)
        for leg in range(int(end * pace) // half + 1):
            way, base = 1 - 2 * (leg % 2), (leg + leg % 2) * half
            near, far = base + way * band * BAND, base + way * wp.min((band + 1) * BAND, half)
            first = int(wp.min(wp.ceil(wp.float64(wp.min(near, far)) / pace), end))
            stop = int(wp.min(wp.ceil(wp.float64(wp.max(near, far)) / pace), end))
            sign, phase = float(way) * wp.sign(float(step[0])), _phase(planes, view, first)
            laps = wp.float64(sign) * step[1] / wp.float64(planes.cells[1])
            for j in range(first, stop):
                a = int(wp.float64(way * PLACES) * (wp.float64(j) * pace - wp.float64(base)))
                lap = wp.float64(j) * laps
                b = int((lap - wp.floor(lap)) * wp.float64(planes.cells[1] * PLACES))
                down, across = planes.taps[a % PLACES], planes.taps[b % PLACES]
                # Past the lines' Nyquist frequency, their spectra repeat in a mirror.
                source, mirror = wp.min(j, period - j), wp.where(2 * j > period, -1.0, 1.0)
                factor, value = planes.response[j] * phase, Cell()
                if wp.static(not transposed):
                    value = _conjugate(_multiply(_conjugate(spectra[view, source], mirror), factor), sign)
                value = exchange(grid, a // PLACES, b // PLACES, down, across, value)
                if wp.static(transposed):
                    value = _conjugate(_multiply(_conjugate(value, sign), _conjugate(factor, -1.0)), mirror)
                    spectra[view, source] = spectra[view, source] + value
                phase = _multiply(phase, turn)

    @wp.kernel(
        module="unique", module_options=simd_options(PLANES=PLANES, TAPS=TAPS, GATHERS=int(transposed))
    )
    def grid_spectra(
        first: int, planes: Planes, parity: int, spectra: wp.array2d[Cell], grid: wp.array2d[Cell]
    ) -> None:
        job, views = first + wp.tid(), spectra.shape[0]
        if wp.static(transposed):
            for band in range((planes.cells[0] // 2 + BAND - 1) // BAND):
                for view in range(job * VIEW_GROUP, wp.min((job + 1) * VIEW_GROUP, views)):
                    visit(planes, view, band, spectra, grid)
        else:
            for view in range(views):
                visit(planes, view, 2 * job + parity, spectra, grid)

    return grid_spectra
