"""Weighting and filtering a band of the detector's rows, and the transpose of that."""

import math
from collections.abc import Callable

import numpy as np
import scipy.fft
import warp as wp
from numpy.typing import ArrayLike

from dpt._arguments import ceil_div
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


def upload(run: Launcher, values: ArrayLike, dtype: type = wp.float32) -> wp.array:
    """Return a flat array of the values, made on the launcher's stream."""
    rows = np.ascontiguousarray(values).reshape(-1, *getattr(dtype, "_shape_", ()))
    array = run.zeros(len(rows), dtype)
    run.upload(array, rows)
    return array


def _pad(columns: int) -> int:
    return kernels.CONVOLVED_RUN * ceil_div(columns, kernels.CONVOLVED_RUN)


class Filter:
    """Makes the framed images (views, columns, rows) that are back-projected, up to `batch` at a time.

    One kernel weights the depths on any device. The CPU then convolves by FFT, and a GPU directly.
    """

    def __init__(self, design: FdkDesign, band: range, batch: int, run: Launcher) -> None:
        self._design, self._run, read = design, run, design.widen(band)
        framed, columns = design.framed_shape(band), design.views.columns
        self._pixels, self._layout = math.prod(framed), wp.vec3i(framed[1] + 1, math.prod(framed), framed[1])
        self._weighting = w = kernels.Weighting()
        w.components = upload(run, design.components, wp.mat33)
        w.scales, w.shares, w.row_taps = (
            upload(run, v) for v in (design.scales, design.shares, design.row_taps)
        )
        w.share_nodes, w.reach, w.parallel = design.shares.shape[1], design.reach, design.views.parallel
        w.first_read_row, w.read_rows, w.first_row, w.rows = (
            read.start,
            len(read),
            band.start - 1,
            len(band) + 2,
        )
        w.columns, w.layout = columns, self._layout
        if run.device.is_cpu:
            self._host_images = np.zeros((batch, *framed), np.float32)
            self._images = self._weighted = to_device(self._host_images, run.device)
            self._runs = [Launcher(run.device) for _ in range(min(get_num_threads(), batch))]
            # The weighted columns start where the filtered ones do, so the filter also moves them along.
            moved = np.exp(-2j * np.pi * design.before * scipy.fft.fftfreq(len(design.spectrum)))
            self._spectrum = (design.spectrum * moved).astype(np.complex64)[:, None]
            return
        height = kernels.PATCH_ROWS * ceil_div(w.rows, kernels.PATCH_ROWS)
        w.layout = wp.vec3i(0, _pad(columns) * height, height)
        self._images, self._weighted = (run.zeros(batch * n, wp.float32) for n in (self._pixels, w.layout[1]))
        offsets = np.arange(-_pad(design.kept), _pad(design.kept) + 1)
        taps = np.take(scipy.fft.ifft(design.spectrum).real, offsets - design.before, mode="wrap")
        self._taps = upload(run, taps), upload(run, taps[::-1])

    @staticmethod
    def needs(design: FdkDesign, band: range, batch: int, device: wp.Device) -> Needs:
        images, read = math.prod(design.framed_shape(band)), len(design.widen(band)) * design.views.columns
        if device.is_cuda:
            return Needs(4 * batch * (2 * images + read), 12 * batch * read)
        # A block as it is read, converted and rebinned, and a tile with its transform.
        block = (20 if design.rebinning else 12) * min(max(read, _BLOCK_PIXELS), batch * read)
        tile = (
            12
            * len(design.spectrum)
            * min(_TILE_ROWS * max(_TILE_VALUES // images, 1), batch * (len(band) + 4))
        )
        return Needs(4 * batch * images, min(get_num_threads(), batch) * (block + tile))

    def images(self, count: int) -> wp.array:
        """Return the buffer of the first `count` framed images, flat."""
        return self._images[: count * self._pixels]

    def apply(self, depths: Depths, views: range, *, transposed: bool = False) -> None:
        """Fill `images` with the views; or add the transpose of that to the depths, which spoils `images`."""
        w, on_cuda = self._weighting, self._run.device.is_cuda

        def filter_block(run: Launcher, slots: range) -> None:
            block, weighted = views[slots.start : slots.stop], self._weighted[slots.start * w.layout[1] :]
            convolve = self._convolve_directly if on_cuda else self._convolve_by_fft
            if transposed:
                convolve(slots, transposed)
            arguments = (w, block.start, depths(block), weighted)
            launch_on_pixels(
                run, kernels.weighting_kernel(transposed), (len(block), w.rows, w.columns), *arguments
            )
            if not transposed:
                convolve(slots, transposed)

        if on_cuda:
            filter_block(self._run, range(len(views)))
            return
        threads, step = min(len(self._runs), len(views)), max(_BLOCK_PIXELS // (w.read_rows * w.columns), 1)

        def filter_share(thread: int) -> None:
            mine = range(len(views) * thread // threads, len(views) * (thread + 1) // threads)
            # Overflow is reported once, from the finished volume.
            with np.errstate(over="ignore", invalid="ignore"):
                for first in range(0, len(mine), step):
                    filter_block(self._runs[thread], mine[first : first + step])

        run_on_threads(filter_share, threads)

    def _convolve_by_fft(self, slots: range, transposed: bool) -> None:
        images, length = self._host_images[slots.start : slots.stop, 1:-1, 1:-1], len(self._spectrum)
        given, made = (self._weighting.columns, self._design.kept)[:: -1 if transposed else 1]
        spectrum = self._spectrum.conj() if transposed else self._spectrum
        # The filter is real, so two rows pass through it as the parts of one complex row.
        height = 2 * ceil_div(images.shape[2], 2 * ceil_div(images.shape[2], _TILE_ROWS))
        count = min(max(_TILE_VALUES // (length * height), 1), len(images))
        tile = np.zeros((count, length, height), np.float32)
        for first in range(0, len(images), count):
            for top in range(0, images.shape[2], height):
                part = images[first : first + count, :, top : top + height]
                values, rows = tile[: len(part)], part.shape[2]
                values[:, :given, :rows], values[:, :given, rows:], values[:, given:] = part[:, :given], 0, 0
                pairs = scipy.fft.fft(values.view(np.complex64), axis=1, overwrite_x=True)
                pairs *= spectrum
                filtered = scipy.fft.ifft(pairs, axis=1, overwrite_x=True).view(np.float32)
                part[:, :made] = filtered[:, :made, :rows]

    def _convolve_directly(self, slots: range, transposed: bool) -> None:
        w = self._weighting
        sides = (w.columns, self._weighted, w.layout), (self._design.kept, self._images, self._layout)
        (given, *source), (made, *target) = sides[:: -1 if transposed else 1]
        threads = len(slots) * ceil_div(made, kernels.CONVOLVED_RUN) * w.rows
        arguments = (self._taps[transposed], wp.vec3i(given, made, w.rows), *source, *target)
        self._run.each(kernels.convolution_kernel(transposed), threads, *arguments)
