"""Weighting and filtering a band of the detector's rows for the back projector, and the transpose of that."""

import math
from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np
import scipy.fft
import warp as wp
from numpy.typing import NDArray

from dpt._arguments import ceil_div
from dpt._reconstruction.fbp.backprojector import Backprojector, upload
from dpt._reconstruction.fbp.design import FRAME_ROWS, FdkDesign
from dpt._reconstruction.memory import Needs
from dpt._reconstruction.rebinning import launch_on_rows
from dpt._runtime.buffers import to_device
from dpt._runtime.launcher import Launcher
from dpt._runtime.threads import get_num_threads, run_on_threads
from dpt.kernels import filtering as kernels

# Takes some views, and returns their depths on the device: flat, with the rows of `FdkDesign.widen`.
Depths = Callable[[range], wp.array]
# Weights some views and rows of the depths that were read into an array, or adds the transpose of that.
Weigh = Callable[[wp.array, range, range], None]

# A thread reads this many pixels at a time, and transforms this many values, so that they stay in its caches.
_BLOCK_PIXELS, _TILE_VALUES = 1 << 19, 150_000
# They fill two cache lines in each column of the filtered image.
_FEWEST_PAIRS = 16


def _pad(columns: int) -> int:
    return kernels.CONVOLVED_RUN * ceil_div(columns, kernels.CONVOLVED_RUN)


def _measure_tile(design: FdkDesign, band: range, batch: int) -> tuple[int, int, int]:
    """Return the views, the pairs of rows and the columns that the CPU transforms at a time."""
    pairs, length = ceil_div(len(band) + 2, 2), len(design.spectrum)
    height = ceil_div(pairs, ceil_div(pairs, max(_TILE_VALUES // (2 * length), _FEWEST_PAIRS)))
    return min(max(_TILE_VALUES // (2 * length * height), 1), batch), height, length


class FilteredProjector:
    """Makes the framed images (views, columns, rows) of up to `batch` views, and back-projects them.

    One kernel weights the depths on any device. The CPU then convolves by FFT, and a GPU directly. The
    `options` are those of `Backprojector`.
    """

    def __init__(self, design: FdkDesign, band: range, batch: int, **options: Any) -> None:
        geometry = design.grid.shape, design.matrices, design.framed_shape(range(design.views.rows))
        options.update(window=design.window, field=design.weights.field.disc)
        self.workspace = Backprojector(
            *geometry, rows=range(band.start, band.stop + 2 * FRAME_ROWS), **options
        )
        self._design, run, read = design, self.workspace._run, design.widen(band)
        framed, before = design.framed_shape(band), design.before - design.wings[0]
        weights, wing = design.weights, design.wings[0]
        self._columns = columns = design.views.columns + sum(design.wings) - design.differentiates
        self._pixels, self._layout = math.prod(framed), wp.vec3i(framed[1] + 1, math.prod(framed), framed[1])
        self._weighting = w = kernels.Weighting()
        w.components, w.flows = (upload(run, v, wp.mat33) for v in (weights.components, weights.flows))
        w.scales, w.shares = upload(run, weights.scales), upload(run, weights.shares)
        w.row_taps, w.wings = upload(run, design.row_taps), wp.vec2i(*design.wings)
        w.share_nodes, w.reach = weights.shares.shape[1], weights.reach
        w.first_read_row, w.read_rows, w.columns = read.start, len(read), design.views.columns
        self._halo = int(design.differentiates)
        self._rows = rows = range(band.start - 1, band.stop + 1)
        if run.device.is_cpu:
            self._host_images = np.zeros((batch, *framed), np.float32)
            self._images = to_device(self._host_images, run.device)
            _, pairs, length = tile = _measure_tile(design, band, batch)
            w.layout = wp.vec3i(2 * wing, 2 * pairs * length, length)
            threads = range(min(get_num_threads(), batch))
            self._threads = [(Launcher(run.device), np.zeros(tile, np.complex64)) for _ in threads]
            # The weighted columns start where the filtered ones do, so the filter also moves them along.
            moved = np.exp(-2j * np.pi * before * scipy.fft.fftfreq(len(design.spectrum)))
            self._spectrum = (design.spectrum * moved).astype(np.complex64)
            return
        height = kernels.GPU_TURNS * ceil_div(len(rows), kernels.GPU_TURNS)
        w.layout = wp.vec3i(wing * height, _pad(columns) * height, height)
        self._weighted_layout = wp.vec3i(0, _pad(columns) * height, height)
        self._images = run.zeros(batch * self._pixels, wp.float32)
        self._weighted = run.zeros(batch * _pad(columns) * height, wp.float32)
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
        tile = 8 * math.prod(_measure_tile(design, band, batch))
        return Needs(4 * batch * images, min(get_num_threads(), batch) * (block + tile))

    def add(self, depths: Depths, views: range, volume: wp.array) -> None:
        """Add a batch of views to the volume."""
        self._filter(depths, views, transposed=False)
        images = self._images[: len(views) * self._pixels]
        self.workspace.add(images, views.start, len(views), out_volume=volume)

    def splat(self, depths: Depths, views: range, volume: wp.array) -> None:
        """Add the transpose of that to the depths. The back projector leaves the images' frame at zero."""
        images = self._images[: len(views) * self._pixels]
        self.workspace.splat(volume, views.start, len(views), out_images=images)
        self._filter(depths, views, transposed=True)

    def _filter(self, depths: Depths, views: range, *, transposed: bool) -> None:
        w, halo, all_views = self._weighting, self._halo, self._design.views
        # Python 3.11 cannot parse in two threads at once, so the kernel is made before they start.
        kernel = kernels.weighting_kernel(transposed, all_views.parallel, halo > 0)

        def weigh(run: Launcher, block: range) -> Weigh:
            read = range(max(block.start - halo, 0), min(block.stop + halo, len(all_views)))
            values = depths(read)

            def launch(weighted: wp.array, some: range, rows: range) -> None:
                tile = wp.vec4i(some.start, some.start - read.start, rows.start, len(rows))
                launch_on_rows(run, kernel, len(some), len(rows), w, tile, values, weighted)

            return launch

        if self.workspace.device.is_cuda:
            self._filter_on_cuda(weigh(self.workspace._run, views), views, transposed)
            return
        # Neighbouring blocks would add to the same views.
        threads = 1 if transposed and halo else min(len(self._threads), len(views))
        step = max(_BLOCK_PIXELS // (w.read_rows * w.columns), 4 * halo, 1)

        def filter_share(thread: int) -> None:
            (run, tile), end = self._threads[thread], len(views) * (thread + 1) // threads
            for first in range(len(views) * thread // threads, end, step):
                block = views[first:end][:step]
                images = self._host_images[first : first + len(block)]
                self._filter_on_cpu(weigh(run, block), block, images, tile, transposed)

        run_on_threads(filter_share, threads)

    # Overflow is reported once, from the finished volume.
    @np.errstate(over="ignore", invalid="ignore")
    def _filter_on_cpu(
        self, weigh: Weigh, views: range, images: NDArray, tile: NDArray, transposed: bool
    ) -> None:
        """The filter is real, so two rows pass through it as the parts of one complex row."""
        columns, kept, (count, height, _) = self._columns, self._design.kept, tile.shape
        weighted = to_device(tile.view(np.float32), self.workspace.device)
        pairs = images[:, 1:-1, 1 : 1 + 2 * ceil_div(len(self._rows), 2)].view(np.complex64).mT
        for slot, top in product(range(0, len(views), count), range(0, pairs.shape[1], height)):
            filtered = pairs[slot : slot + count, top : top + height]
            values = tile[: len(filtered), : filtered.shape[1]]
            values[..., kept if transposed else columns :] = 0
            if transposed:
                values[..., :kept] = filtered
                values[..., :columns] = _convolve(values, self._spectrum.conj())[..., :columns]
            weigh(weighted, views[slot:][:count], self._rows[2 * top :][: 2 * height])
            if not transposed:
                filtered[...] = _convolve(values, self._spectrum)[..., :kept]
        # An odd row's partner lies on the frame.
        images[..., -1] = 0

    def _filter_on_cuda(self, weigh: Weigh, views: range, transposed: bool) -> None:
        layout, rows = self._weighted_layout, len(self._rows)
        sides = (self._columns, self._weighted, layout), (self._design.kept, self._images, self._layout)
        (given, *source), (made, *target) = sides[:: -1 if transposed else 1]
        threads = len(views) * ceil_div(made, kernels.CONVOLVED_RUN) * rows
        arguments = (self._taps[transposed], wp.vec3i(given, made, rows), *source, *target)
        if not transposed:
            weigh(self._weighted, views, self._rows)
        self.workspace._run.each(kernels.convolution_kernel(transposed), threads, *arguments)
        if transposed:
            weigh(self._weighted, views, self._rows)


def _convolve(rows: NDArray, spectrum: NDArray) -> NDArray:
    """Return the filtered rows, which may overwrite those given."""
    rows = scipy.fft.fft(rows, overwrite_x=True)
    rows *= spectrum
    return scipy.fft.ifft(rows, overwrite_x=True)
