"""Weighting and filtering a band of the detector's rows, and the transpose of that."""

import math
from collections.abc import Callable
from functools import partial
from itertools import product

import numpy as np
import scipy.fft
import warp as wp
from numpy.typing import NDArray

from dpt._arguments import ceil_div
from dpt._reconstruction.fbp.backprojector import upload
from dpt._reconstruction.fbp.design import FILTERS as FILTERS
from dpt._reconstruction.fbp.design import FdkDesign
from dpt._reconstruction.memory import Needs
from dpt._reconstruction.rebinning import launch_on_pixels
from dpt._runtime.buffers import to_device
from dpt._runtime.launcher import Launcher
from dpt._runtime.threads import get_num_threads, run_on_threads
from dpt.kernels import filtering as kernels

# Takes some views, and returns their depths on the device: flat, with the rows of `FdkDesign.widen`.
Depths = Callable[[range], wp.array]

# A thread reads this many pixels at a time, and transforms this many values, so that they stay in its caches.
_BLOCK_PIXELS, _TILE_VALUES = 1 << 19, 1 << 17
_TILE_ROWS = 64


def _pad(columns: int) -> int:
    return kernels.CONVOLVED_RUN * ceil_div(columns, kernels.CONVOLVED_RUN)


def _measure_tile(design: FdkDesign, band: range, batch: int) -> tuple[int, int, int]:
    """Return the views, columns and rows that the CPU transforms at a time. The rows come in pairs."""
    rows, length = len(band) + 2, len(design.spectrum)
    height = 2 * ceil_div(rows, 2 * ceil_div(rows, _TILE_ROWS))
    return min(max(_TILE_VALUES // (length * height), 1), batch), length, height


class Filter:
    """Makes the framed images (views, columns, rows) that are back-projected, up to `batch` at a time.

    One kernel weights the depths on any device. The CPU then convolves by FFT, and a GPU directly.
    """

    def __init__(self, design: FdkDesign, band: range, batch: int, run: Launcher) -> None:
        self._design, self._run, read = design, run, design.widen(band)
        framed, before = design.framed_shape(band), design.before - design.wings[0]
        self._columns = columns = design.views.columns + int(design.wings.sum())
        self._pixels, self._layout = math.prod(framed), wp.vec3i(framed[1] + 1, math.prod(framed), framed[1])
        weights, w = design.weights, kernels.Weighting()
        self._weighting = w
        w.components, w.flows = (upload(run, v, wp.mat33) for v in (weights.components, weights.flows))
        w.scales, w.shares, w.row_taps = (
            upload(run, v) for v in (weights.scales, weights.shares, design.row_taps)
        )
        w.share_nodes, w.reach = weights.shares.shape[1], weights.reach
        w.first_read_row, w.read_rows, w.columns = read.start, len(read), design.views.columns
        w.wings = wp.vec2i(*design.wings.tolist())
        self._halo = int(design.differentiates)
        self._rows = rows = range(band.start - 1, band.stop + 1)
        if run.device.is_cpu:
            self._host_images = np.zeros((batch, *framed), np.float32)
            self._images = to_device(self._host_images, run.device)
            _, length, height = tile = _measure_tile(design, band, batch)
            w.layout = wp.vec3i(w.wings[0] * height, length * height, height)
            self._threads = [
                (Launcher(run.device), np.zeros(tile, np.float32))
                for _ in range(min(get_num_threads(), batch))
            ]
            # The weighted columns start where the filtered ones do, so the filter also moves them along.
            moved = np.exp(-2j * np.pi * before * scipy.fft.fftfreq(len(design.spectrum)))
            self._spectrum = (design.spectrum * moved).astype(np.complex64)[:, None]
            return
        height = kernels.GPU_TURNS * ceil_div(len(rows), kernels.GPU_TURNS)
        w.layout = wp.vec3i(w.wings[0] * height, _pad(columns) * height, height)
        self._images, self._weighted = (
            run.zeros(batch * n, wp.float32) for n in (self._pixels, _pad(columns) * height)
        )
        offsets = np.arange(-_pad(max(design.kept, columns)), _pad(max(design.kept, columns)) + 1)
        taps = np.take(scipy.fft.ifft(design.spectrum).real, offsets - before, mode="wrap")
        self._taps = upload(run, taps), upload(run, taps[::-1])

    @staticmethod
    def needs(design: FdkDesign, band: range, batch: int, device: wp.Device) -> Needs:
        images, read = math.prod(design.framed_shape(band)), len(design.widen(band)) * design.views.columns
        if device.is_cuda:
            return Needs(4 * batch * (images + 3 * read), 12 * batch * read)
        # A block as it is read, converted and rebinned, and a tile.
        block = (20 if design.rebinning else 12) * min(
            max(read * (6 if design.differentiates else 1), _BLOCK_PIXELS), (batch + 2) * read
        )
        tile = 4 * math.prod(_measure_tile(design, band, batch))
        return Needs(4 * batch * images, min(get_num_threads(), batch) * (block + tile))

    def images(self, count: int) -> wp.array:
        """Return the buffer of the first `count` framed images, flat."""
        return self._images[: count * self._pixels]

    def apply(self, depths: Depths, views: range, *, transposed: bool = False) -> None:
        """Fill `images` with the views; or add the transpose of that to the depths, which spoils `images`."""
        if self._run.device.is_cuda:
            self._filter_on_cuda(depths(self._surround(views)), views, transposed)
            return
        w, threads = self._weighting, min(len(self._threads), len(views))
        step = max(_BLOCK_PIXELS // (w.read_rows * w.columns), 4 * self._halo, 1)
        # Neighbouring blocks would add to the same views.
        threads = 1 if transposed and self._halo else threads

        def filter_share(thread: int) -> None:
            end = len(views) * (thread + 1) // threads
            # Overflow is reported once, from the finished volume.
            with np.errstate(over="ignore", invalid="ignore"):
                for first in range(len(views) * thread // threads, end, step):
                    block = views[first:end][:step]
                    images = self._host_images[first : first + len(block), 1:-1, 1:-1]
                    self._filter_on_cpu(depths(self._surround(block)), block, images, thread, transposed)

        # Python 3.11 cannot parse in two threads at once, so the kernel is made before they start.
        self._weighting_kernel(transposed)
        run_on_threads(filter_share, threads)

    def _surround(self, views: range) -> range:
        """Return the views that are read to filter some."""
        return range(max(views.start - self._halo, 0), min(views.stop + self._halo, len(self._design.views)))

    def _weighting_kernel(self, transposed: bool) -> wp.Kernel:
        w = self._weighting
        return kernels.weighting_kernel(
            transposed, self._design.views.parallel, w.share_nodes > 1, self._halo > 0, w.row_taps.size > 1
        )

    def _weigh(
        self,
        run: Launcher,
        views: range,
        slot: int,
        rows: range,
        arrays: tuple[wp.array, ...],
        transposed: bool,
    ) -> None:
        slot += min(views.start - slot, self._halo)
        w, tile = self._weighting, wp.vec4i(views.start, slot, rows.start, len(rows))
        kernel = self._weighting_kernel(transposed)
        launch_on_pixels(run, kernel, (len(views), len(rows), w.columns), w, tile, *arrays)

    def _filter_on_cpu(
        self, depths: wp.array, views: range, images: NDArray, thread: int, transposed: bool
    ) -> None:
        (run, tile), columns, kept = self._threads[thread], self._columns, self._design.kept
        (count, _, height), arrays = tile.shape, (depths, to_device(tile, run.device))
        for slot, top in product(range(0, len(views), count), range(0, len(self._rows), height)):
            some, rows = views[slot:][:count], self._rows[top:][:height]
            values, filtered = tile[: len(some)], images[slot : slot + count, :, top : top + height]
            values[:, kept if transposed else columns :], values[..., len(rows) :] = 0, 0
            if transposed:
                values[:, :kept, : len(rows)] = filtered
                values[:, :columns] = _convolve(values, self._spectrum.conj())[:, :columns]
            self._weigh(run, some, slot, rows, arrays, transposed)
            if not transposed:
                filtered[...] = _convolve(values, self._spectrum)[:, :kept, : len(rows)]

    def _filter_on_cuda(self, depths: wp.array, views: range, transposed: bool) -> None:
        w, rows = self._weighting, len(self._rows)
        sides = (
            (self._columns, self._weighted, wp.vec3i(0, w.layout[1], w.layout[2])),
            (self._design.kept, self._images, self._layout),
        )
        (given, *source), (made, *target) = sides[:: -1 if transposed else 1]
        threads = len(views) * ceil_div(made, kernels.CONVOLVED_RUN) * rows
        arguments = (self._taps[transposed], wp.vec3i(given, made, rows), *source, *target)
        stages = (
            partial(self._weigh, self._run, views, 0, self._rows, (depths, self._weighted), transposed),
            partial(self._run.each, kernels.convolution_kernel(transposed), threads, *arguments),
        )
        for stage in stages[:: -1 if transposed else 1]:
            stage()


def _convolve(tile: NDArray, spectrum: NDArray) -> NDArray:
    """Overwrite a tile. The filter is real, so two rows pass through it as the parts of one complex row."""
    pairs = scipy.fft.fft(tile.view(np.complex64), axis=1, overwrite_x=True)
    pairs *= spectrum
    return scipy.fft.ifft(pairs, axis=1, overwrite_x=True).view(np.float32)
