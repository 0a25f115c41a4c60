"""Back projection of a parallel beam in O(N² log N) a plane, by the Fourier slice theorem and gridding.

A view's spectrum is a line through the plane's. Its samples are spread over a grid of cells with a
Kaiser-Bessel window, the grid is transformed back, and the window's transform is divided out. The direct
method's linear interpolation is a factor sinc² on the spectrum, which is kept up to its first zero.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import scipy.fft
import warp as wp
from numpy.typing import NDArray

from dpt._arguments import Floats, ceil_div
from dpt._reconstruction.boxes import Box, shape_of
from dpt._runtime.launcher import Launcher
from dpt._runtime.threads import get_num_threads, run_on_threads
from dpt.kernels import gridding as kernels
from dpt.kernels.gridding import PLACES, PLANES, TAPS

# Cells for each voxel, along both axes.
_OVERSAMPLING = 1.25
# How far, in pixels, a plane's image may be from a line.
_FLATNESS = 0.01
# Rows a column. The margin of a steeper line could leave the band of rows that is passed.
_STEEPEST = 0.2
# Columns from a plane's middle to its corner.
_WIDEST = 1 << 20
# The cells that a thread transforms at a time, so that they stay in its cache.
_CHUNK_CELLS = 1 << 14
# The time of a sample of a view, of a cell, and of a pass over some planes, in the direct method's updates.
_SAMPLE_COST, _CELL_COST, _PASS_COST = 120, 40, 3e7
# A cell's taps start this many cells before it.
_LEAD = TAPS // 2 - 1


def _tabulate_window() -> tuple[Floats, Floats]:
    """Return the taps, (PLACES, TAPS), of the window that aliases least, and their distances in cells."""
    distances = np.arange(TAPS, dtype=np.float64) - _LEAD - (np.arange(PLACES)[:, None] + 0.5) / PLACES
    shape = math.pi * math.sqrt((TAPS * (1 - 0.5 / _OVERSAMPLING)) ** 2 - 0.8)
    return np.i0(shape * np.sqrt(1 - (2 * distances / TAPS) ** 2)) / np.i0(shape), distances


class PlaneGeometry:
    """A scan as the Fourier method sees it: planes of the grid, each of which is a line in every image.

    Attributes:
        obstacle: Why the method cannot serve the scan, or None. The rest is then undefined.
        axes: Those of (z, y, x) across the planes, and along their slow and their fast direction.
        period: That of the lines, in columns: no voxel meets a second copy of its line.
        cells: The size of a plane's spectrum, along the fast and the slow direction.
    """

    def __init__(self, shape: tuple[int, ...], matrices: Floats, columns: int) -> None:
        self.shape, self.views = shape, len(matrices)
        self.is_parallel = np.abs(matrices[:, 2] - [0, 0, 0, 1]).max() < 1e-12
        self.obstacle: str | None = "the beam is not parallel"
        if not self.is_parallel:
            return
        for axes in ((0, 1, 2), (1, 0, 2), (2, 0, 1)):
            across, slow, fast = (2 - axis for axis in axes)
            self.sizes = np.array(shape[::-1])[[fast, slow]]
            self.steps, climbs = np.moveaxis(matrices[:, :2, [fast, slow]], 1, 0)
            self.slopes = (self.steps * climbs).sum(1) / np.maximum((self.steps**2).sum(1), 1e-300)
            bends = np.abs(climbs - self.slopes[:, None] * self.steps) @ self.sizes
            if bends.max() < _FLATNESS and np.abs(self.slopes).max() < _STEEPEST:
                break
        else:
            self.obstacle = "the rays do not lie in planes of the grid"
            return
        self.axes, self.reaches = axes, np.abs(self.steps) @ (self.sizes // 2)
        self.obstacle = "the grid is far wider than any detector" if self.reaches.max() > _WIDEST else None
        if self.obstacle:
            return
        self._origins = matrices[:, :2, [fast, slow, 3]] @ [*self.sizes // 2, 1], matrices[:, :2, across]
        ends = self.find_origins(np.array([0, shape[self.axes[0]] - 1]))[0].T
        data = np.minimum(np.maximum(ends, columns - ends), self.reaches + kernels.MARGIN)
        self.period = 2 * scipy.fft.next_fast_len(
            int((self.reaches + data).max()) // 2 + kernels.MARGIN, True
        )
        self.cells = [
            2 * scipy.fft.next_fast_len(max(math.ceil(_OVERSAMPLING * size / 2), TAPS), True)
            for size in self.sizes
        ]

    def find_origins(self, planes: NDArray) -> Floats:
        """Return the columns and the rows of some planes' middle voxels, (2, V, planes)."""
        return self._origins[0].T[:, :, None] + self._origins[1].T[:, :, None] * planes

    @property
    def is_faster(self) -> bool:
        """Whether it takes less time than the direct method."""
        work = _SAMPLE_COST * self.views * self.period + _CELL_COST * math.prod(self.cells)
        planes = self.shape[self.axes[0]]
        # The direct method takes 16 planes at a time, and thinner grids at a third of its rate.
        updates = self.views * math.prod(self.sizes.tolist()) * min(3 * planes, 16 * ceil_div(planes, 16))
        return ceil_div(planes, PLANES) * (PLANES * work + _PASS_COST) < updates

    def count_bytes(self) -> int:
        """Return the scratch that a call with all the views takes."""
        cells = (self.cells[0] // 2 + TAPS) * (self.cells[1] + TAPS) + self.views * (self.period // 2 + 1)
        return 8 * PLANES * (cells + 6 * get_num_threads() * max(_CHUNK_CELLS, self.period, *self.cells))


def _in_chunks(count: int, cells: int, task: Callable[[slice], object]) -> None:
    """Share `count` lines of so many cells among the threads."""
    size = max(_CHUNK_CELLS // cells, 1)
    starts = itertools.count(0, size)

    def take_chunks(thread: int) -> None:
        # Overflow is reported once, from the finished volume.
        with np.errstate(over="ignore", invalid="ignore"):
            while (start := next(starts)) < count:
                task(slice(start, min(start + size, count)))

    run_on_threads(take_chunks, min(get_num_threads(), ceil_div(count, size)))


def clear(values: NDArray) -> NDArray:
    """Fill with zeros on all threads, which share the faults of new pages."""
    flat = values.reshape(-1).view(np.uint8)
    _in_chunks(ceil_div(flat.size, 128), 1, lambda some: flat[128 * some.start : 128 * some.stop].fill(0))
    return values


def _allocate_cells(rows: int, columns: int) -> NDArray:
    """Return (rows, columns, PLANES) complex numbers, of which no cell lies across two cache lines."""
    memory = np.empty((rows * columns + 1) * PLANES, np.complex64)
    return memory[-memory.ctypes.data // 8 % PLANES :][: memory.size - PLANES].reshape(rows, columns, PLANES)


def _share(values: NDArray, dtype: type) -> Any:
    return wp.array(values, dtype=dtype, device="cpu", copy=False)


class FourierEngine:
    """The back projector's engine, for images whose outermost pixels are zero."""

    def __init__(self, run: Launcher, geometry: PlaneGeometry, box: Box, columns: int, rows: range) -> None:
        self._run, self._geometry, self._box, self._columns, self._rows = run, geometry, box, columns, rows
        # Thin grids transform only the planes that they have. A slab does as its whole grid does.
        self._used = min(PLANES, geometry.shape[geometry.axes[0]])
        window, distances = _tabulate_window()
        self._taps = window.astype(np.float32)
        frequencies = np.arange(geometry.period) / geometry.period
        self._response = (np.sinc(frequencies) ** 2 / geometry.period).astype(np.float32)
        self._response[0] /= 2
        # For the fast and the slow direction, where the box's voxels are among the cells, and their factors.
        self._places, self._factors = [], []
        for axis, size, cells in zip(geometry.axes[:0:-1], geometry.sizes, geometry.cells, strict=True):
            offsets = np.arange(box[axis].start, box[axis].stop) - size // 2
            coarse = np.s_[PLACES // 64 :: PLACES // 32]
            waves = np.cos(2 * np.pi / cells * offsets[:, None, None] * distances[coarse])
            self._places.append(offsets % cells)
            self._factors.append((1 / (waves * window[coarse]).mean(1).sum(1)).astype(np.float32))
        # The grid's rows from the lead to this hold the frequencies 0 to Nyquist. Those beyond are mirrored.
        self._stop = _LEAD + geometry.cells[0] // 2 + 1
        self._beyond = np.r_[:_LEAD, self._stop : geometry.cells[0] // 2 + TAPS]
        self._mirrored = 2 * np.clip(self._beyond, _LEAD, self._stop - 1) - self._beyond
        # The lead along the slow direction shifts the spectrum, which turns each row of voxels.
        turns = np.exp(-2j * np.pi * _LEAD / geometry.cells[1] * self._places[1])
        self._factors[1] = (self._factors[1] * turns).astype(np.complex64)[:, None]

    def run(self, given: wp.array, views: range, out: wp.array, transposed: bool) -> None:
        """Take `PLANES` planes at a time from the images to the voxels, or back. Transforms are in place."""
        geometry, (images, volume) = self._geometry, (out, given) if transposed else (given, out)
        voxels = volume.numpy().reshape(shape_of(self._box)).transpose(geometry.axes)
        spectra = _allocate_cells(len(views), geometry.period // 2 + 1)
        grid = _allocate_cells(geometry.cells[0] // 2 + TAPS, geometry.cells[1] + TAPS)
        lines = spectra.view(np.float32).reshape(len(views), -1, PLANES)
        arrays = [cells[..., : self._used] for cells in (lines[:, : geometry.period], spectra, grid)]
        sampled = images.reshape((len(views), self._columns, len(self._rows))), _share(lines, wp.float32)
        gridded = [_share(cells.view(np.float32), kernels.Cell) for cells in (spectra, grid)]
        planes = kernels.Planes()
        planes.slopes = _share(geometry.slopes[views], wp.float64)
        planes.reaches = _share(geometry.reaches[views], wp.float64)
        planes.steps = _share(geometry.steps[views] * geometry.cells / geometry.period, wp.vec2d)
        planes.response, planes.taps = _share(self._response, wp.float32), _share(self._taps, kernels.Taps)
        planes.cells, planes.first_row = wp.vec2i(*geometry.cells), self._rows.start
        sample = partial(self._run.each, kernels.sampling_kernel(transposed), len(views), planes, grain=8)
        spread = partial(self._run.each, kernels.gridding_kernel(transposed), grain=1)
        for start in range(0, len(voxels), PLANES):
            origins = geometry.find_origins(self._box[geometry.axes[0]].start + start + np.arange(PLANES))
            planes.columns, planes.rows = (_share(values[views], wp.float64) for values in origins)
            some = voxels[start : start + PLANES]
            clear(spectra)
            clear(grid)
            if transposed:
                self._transform_planes(some, arrays[2])
                spread(ceil_div(len(views), kernels.VIEW_GROUP), planes, 0, *gridded)
                self._invert_views(*arrays[:2])
                sample(len(some), *sampled)
                continue
            sample(len(some), *sampled)
            self._transform_views(*arrays[:2])
            bands = range(ceil_div(geometry.cells[0] // 2, kernels.BAND))
            for parity in (0, 1):
                spread(len(bands[parity::2]), planes, parity, *gridded)
            self._invert_planes(arrays[2], some)

    def _transform_views(self, lines: NDArray, spectra: NDArray) -> None:
        def transform(some: slice) -> None:
            spectra[some] = scipy.fft.rfft(lines[some], axis=1)

        _in_chunks(len(lines), self._geometry.period, transform)

    def _invert_views(self, lines: NDArray, spectra: NDArray) -> None:
        def invert(some: slice) -> None:
            spectra[some, [0, -1]] *= 2
            lines[some] = scipy.fft.irfft(spectra[some], axis=1, norm="forward")

        _in_chunks(len(lines), self._geometry.period, invert)

    def _invert_planes(self, grid: NDArray, voxels: NDArray) -> None:
        (fast, slow), rows = self._geometry.cells, len(self._places[1])

        def invert_slow(some: slice) -> None:
            grid[some, :TAPS] += grid[some, slow:]
            values = scipy.fft.ifft(grid[some, :slow], axis=1, norm="forward", overwrite_x=True)
            np.multiply(values.take(self._places[1], 1), self._factors[1], out=grid[some, :rows])

        def invert_fast(some: slice) -> None:
            values = scipy.fft.irfft(grid[_LEAD : self._stop, some].transpose(2, 1, 0), fast, norm="forward")
            voxels[:, some] += values[: len(voxels)].take(self._places[0], 2) * self._factors[0]

        _in_chunks(len(grid), slow, invert_slow)
        with np.errstate(over="ignore", invalid="ignore"):
            np.add.at(grid, self._mirrored, grid[self._beyond].conj())
            grid[[_LEAD, self._stop - 1]] *= 2
        _in_chunks(rows, fast // 2, invert_fast)

    def _transform_planes(self, voxels: NDArray, grid: NDArray) -> None:
        (fast, slow), rows = self._geometry.cells, len(self._places[1])

        def transform_fast(some: slice) -> None:
            values = np.zeros((len(voxels), some.stop - some.start, fast), np.float32)
            values[..., self._places[0]] = voxels[:, some] * self._factors[0]
            grid[_LEAD : self._stop, some, : len(values)] = scipy.fft.rfft(values).transpose(2, 1, 0)

        def transform_slow(some: slice) -> None:
            values = np.zeros_like(grid[some, :slow])
            values[:, self._places[1]] = grid[some, :rows] * self._factors[1].conj()
            grid[some, :slow] = scipy.fft.fft(values, axis=1, overwrite_x=True)
            grid[some, slow:] = grid[some, :TAPS]

        _in_chunks(rows, fast // 2, transform_fast)
        grid[self._beyond] = grid[self._mirrored].conj()
        _in_chunks(len(grid), slow, transform_slow)
