"""The weights and the filter of FDK, applied to a band of the detector's rows.

Columns are counted along the orbit, as in `Orbit`. Filtered images are stored column by column.
"""

import math
from collections.abc import Callable

import numpy as np
import scipy.fft
import warp as wp
from numpy.typing import NDArray

from dpt._arguments import Floats, ceil_div
from dpt._reconstruction.fbp.redundancy import Redundancy
from dpt._reconstruction.images import BLOCK_PIXELS, Images, split_views
from dpt._reconstruction.memory import Needs
from dpt._reconstruction.orbit import Orbit, dots
from dpt._runtime.buffers import to_device
from dpt._runtime.launcher import Launcher
from dpt._runtime.threads import get_num_threads, run_on_threads
from dpt.kernels import filtering as kernels
from dpt.volumes import GridSpec

# Windows on the ramp, over frequencies from 0 to 1/2 cycle per pixel, sharpest first.
FILTERS: dict[str, Callable[[NDArray], NDArray]] = {
    "ramp": np.ones_like,
    "shepp-logan": np.sinc,
    "cosine": lambda frequency: np.cos(np.pi * frequency),
    "hamming": lambda frequency: 0.54 + 0.46 * np.cos(2 * np.pi * frequency),
    "hann": lambda frequency: 0.5 + 0.5 * np.cos(2 * np.pi * frequency),
}
# A filtered image gets a copy of its edge rows, so that a single row has a thickness, and then zeros.
FRAME_ROWS = 2
# Below this many pixels per voxel, the back projector's own interpolation gives every pixel its share.
_COARSE_VOXEL = 1.5
# The rows that are transformed at a time, so that they stay in the cache.
_CHUNK_ROWS = 64


def _make_tent(voxel_pixels: float, pixels: int) -> Floats:
    """Return the taps that share each pixel between the two nearest voxels, so that none is skipped."""
    width = min(voxel_pixels, pixels) if voxel_pixels >= _COARSE_VOXEL else 1.0
    reach = math.ceil(width - 1e-6) - 1
    taps = 1 - np.abs(np.arange(-reach, reach + 1)) / width
    return taps / taps.sum()


class FilterDesign:
    """The weights and the filter for one scan and one voxel size.

    Attributes:
        before: The columns that a filtered image gains before its first.
        kept: The columns of a filtered image.
        length: That of the circular convolution.
        spectrum: The filter, as a real FFT of that length.
        row_taps: The weights of neighbouring rows, for voxels that are several rows thick.
        components: (V, 3, 3), from (1, column, row) to the ray's parts sideways, inward and along the axis.
        scales: Each view's constant factor.
        matrices: (V, 3, 4), from (ix, iy, iz, 1) to (column * depth, row * depth, depth) in a framed image.
    """

    def __init__(self, orbit: Orbit, redundancy: Redundancy, grid: GridSpec, window: str) -> None:
        self.orbit, self.redundancy, detectors = orbit, redundancy, orbit.detectors
        self.rows, self.columns = detectors.rows, detectors.columns
        self.before, after = self._count_extra_columns()
        self.kept = self.before + self.columns + after
        self.length = scipy.fft.next_fast_len(2 * (self.columns + max(self.before, after)), real=True)
        voxel_columns, voxel_rows = self._measure_voxel(grid)
        self.row_taps = _make_tent(voxel_rows, self.rows).astype(np.float32)
        self.spectrum = self._make_spectrum(window, _make_tent(voxel_columns, self.columns))

        to_frame = np.array([[1, 0, self.before + 1], [0, 1, FRAME_ROWS], [0, 0, 1]])
        self.matrices = to_frame @ detectors.matrices() @ grid.affine
        anchors = orbit.centre if detectors.parallel else detectors.beams
        frames = np.stack(np.broadcast_arrays(orbit.sideways, orbit.inward, orbit.axis), 1)
        steps = [detectors.origins - anchors, detectors.column_steps, detectors.row_steps]
        self.components = frames @ np.stack(steps, -1)
        self.scales = redundancy.widths / self._measure_steps()
        if not detectors.parallel:
            self.scales *= dots(orbit.centre - anchors, orbit.inward)

    def framed_shape(self, band: range) -> tuple[int, int]:
        """The (columns, rows) of a filtered band with its frame."""
        return self.kept + 2, len(band) + 2 * FRAME_ROWS

    def widen(self, band: range) -> range:
        """Return the rows that must be read to filter a band."""
        reach = len(self.row_taps) // 2
        return range(max(band.start - reach, 0), min(band.stop + reach, self.rows))

    def read(self, depths: Images, views: slice, band: range) -> NDArray:
        """Return the depths that a band needs, with the axes that they have in the scan."""
        rows = slice(self.widen(band).start, self.widen(band).stop)
        return depths[views, :, rows] if self.orbit.transposed else depths[views, rows]

    def _make_spectrum(self, window: str, tent: Floats) -> NDArray[np.float32]:
        # These are the band-limited ramp's samples. Sampling |frequency| instead would add an offset.
        distance = np.minimum(np.arange(self.length), self.length - np.arange(self.length))
        taps = np.where(distance % 2, -1 / (np.pi * np.maximum(distance, 1)) ** 2, 0.0)
        taps[0] = 0.25
        frequencies = scipy.fft.rfftfreq(self.length)
        smoothing = np.roll(np.pad(tent, (0, self.length - len(tent))), -(len(tent) // 2))
        spectrum = scipy.fft.rfft(taps).real * scipy.fft.rfft(smoothing).real * FILTERS[window](frequencies)
        return spectrum.astype(np.float32)

    def _measure_voxel(self, grid: GridSpec) -> tuple[float, float]:
        """Return a voxel's size in columns and in rows, at the rotation axis."""
        orbit, steps = self.orbit, grid.affine[:3, :3]
        shrinking = orbit.detectors.image_of(orbit.centre)[2]
        column_mm, row_mm = (
            np.median(np.linalg.norm(step, axis=1) * shrinking)
            for step in (orbit.detectors.column_steps, orbit.detectors.row_steps)
        )
        along = orbit.axis @ steps
        narrowest_across = np.linalg.svd(steps - np.outer(orbit.axis, along), compute_uv=False)[1]
        # Rounding keeps a size that lies on the threshold on one side of it, in any frame.
        return round(narrowest_across / column_mm, 6), round(float(np.linalg.norm(along) / row_mm), 6)

    def _count_extra_columns(self) -> tuple[int, int]:
        """Return the columns to add before and after: a filtered offset view reaches past its short side."""
        if self.redundancy.kind != "offset":
            return 0, 0
        orbit, mirrored = self.orbit, -self.redundancy.long_side
        if orbit.detectors.parallel:
            points = orbit.centre + mirrored * orbit.sideways
        else:
            points = (
                orbit.detectors.beams + np.cos(mirrored) * orbit.inward + np.sin(mirrored) * orbit.sideways
            )
        matrices = orbit.detectors.matrices()
        scaled, _, depth = (dots(matrices[:, :, :3], points[:, None]) + matrices[:, :, 3]).T
        columns = np.clip(scaled / np.maximum(depth, 1e-12), -2 * self.columns, 3 * self.columns)
        return math.ceil(max(-columns.min(), 0)), math.ceil(max(columns.max() + 1 - self.columns, 0))

    def _measure_steps(self) -> Floats:
        """Return the ramp's step in mm; for a source, times its distance from the detector in its plane."""
        detectors = self.orbit.detectors
        if detectors.parallel:
            return np.abs(dots(detectors.column_steps, self.orbit.sideways))
        normals = np.cross(detectors.column_steps, detectors.row_steps)
        in_plane = np.linalg.norm(np.cross(normals, self.orbit.axis), axis=1)
        distances = np.abs(dots(detectors.origins - detectors.beams, normals)) / in_plane
        return distances * np.linalg.norm(detectors.column_steps, axis=1)

    def weights(self, view: int, band: range) -> NDArray | float:
        """The weights before filtering, which broadcast to (rows, columns)."""
        columns = np.arange(self.columns, dtype=np.float32)
        rows = np.arange(band.start, band.stop, dtype=np.float32)[:, None]
        # Leaving out an index that a part does not depend on spares an upright detector most of the work.
        sideways, inward, up = (
            np.full((1, 1), start, np.float32)
            + (across * columns if abs(across) > 1e-9 else 0)
            + (down * rows if abs(down) > 1e-9 else 0)
            for start, across, down in self.components[view].tolist()
        )
        scale = float(self.scales[view])
        if self.orbit.detectors.parallel:
            return scale * self.redundancy.shares(view, sideways)
        shares = self.redundancy.shares(view, np.arctan2(sideways, inward))
        return scale * shares * inward / np.sqrt(sideways**2 + inward**2 + up**2)


class HostFilter:
    """Filters batches of up to `batch` views by FFT, on the CPU's threads."""

    def __init__(self, design: FilterDesign, band: range, batch: int, device: wp.Device) -> None:
        self._design, self._band = design, band
        self._images = np.zeros((batch, *design.framed_shape(band)), np.float32)
        self._flat_images = to_device(self._images, device)

    @staticmethod
    def needs(design: FilterDesign, band: range, batch: int) -> Needs:
        pixels = len(design.widen(band)) * design.columns
        # A block as it is read and as it is converted, and a chunk with its weights and its transforms.
        per_thread = 8 * min(max(pixels, BLOCK_PIXELS), batch * pixels) + 24 * design.length * _CHUNK_ROWS
        return Needs(
            4 * batch * math.prod(design.framed_shape(band)), min(get_num_threads(), batch) * per_thread
        )

    def apply(self, depths: Images, views: range) -> wp.array:
        """Return the filtered bands of `views`, flat. The next call overwrites them."""
        design, threads = self._design, min(get_num_threads(), len(views))

        def filter_some(thread: int) -> None:
            mine = views[len(views) * thread // threads : len(views) * (thread + 1) // threads]
            padded = np.zeros((_CHUNK_ROWS, design.length), np.float32)
            for block in split_views(mine, len(design.widen(self._band)) * design.columns):
                read = design.read(depths, block, self._band)
                for view, image in zip(range(block.start, block.stop, block.step), read, strict=True):
                    # Overflow is reported once, from the finished volume.
                    with np.errstate(over="ignore", invalid="ignore"):
                        upright = image.T if design.orbit.transposed else image
                        self._filter_view(upright, view, padded, self._images[views.index(view)])

        run_on_threads(filter_some, threads)
        return self._flat_images[: len(views) * self._images[0].size]

    def _filter_view(self, image: NDArray, view: int, padded: NDArray, out_image: NDArray) -> None:
        design, inside = self._design, out_image[1:-1]
        for first in range(0, len(self._band), _CHUNK_ROWS):
            rows = self._band[first : first + _CHUNK_ROWS]
            chunk, weighted = padded[: len(rows)], self._average_rows(image, rows)
            np.multiply(
                weighted, design.weights(view, rows), out=chunk[:, design.before :][:, : design.columns]
            )
            spectrum = scipy.fft.rfft(chunk)
            spectrum.view(np.float32)[...] *= np.repeat(design.spectrum, 2)
            filtered = scipy.fft.irfft(spectrum, design.length, overwrite_x=True)
            inside[:, FRAME_ROWS + first :][:, : len(rows)] = filtered[:, : design.kept].T
        inside[:, 1], inside[:, -2] = inside[:, FRAME_ROWS], inside[:, -1 - FRAME_ROWS]

    def _average_rows(self, image: NDArray, rows: range) -> NDArray:
        taps, first = self._design.row_taps, rows.start - self._design.widen(self._band).start
        if len(taps) == 1:
            return image[first : first + len(rows)]
        reach = len(taps) // 2
        near = image[np.clip(np.arange(first - reach, first + len(rows) + reach), 0, len(image) - 1)]
        total = np.zeros((len(rows), image.shape[1]), np.float32)
        for offset, tap in enumerate(taps):
            total += tap * near[offset : offset + len(rows)]
        return total


class DeviceFilter:
    """Filters batches of up to `batch` views with kernels. The host only reads the depths and sends them."""

    def __init__(self, design: FilterDesign, band: range, batch: int, device: wp.Device) -> None:
        self._design, self._band, self._run = design, band, Launcher(device)
        self._depths, self._weighted, self._images = (
            self._run.zeros(batch * size, wp.float32) for size in self._count_pixels(design, band)
        )
        self._weighting = w = kernels.Weighting()
        read, redundancy = design.widen(band), design.redundancy
        w.components = wp.array(design.components, dtype=wp.mat33, device=device)
        w.scales, w.row_taps = (
            to_device(values.astype(np.float32), device) for values in (design.scales, design.row_taps)
        )
        strides = (1, len(read)) if design.orbit.transposed else (design.columns, 1)
        w.strides = wp.vec3i(len(read) * design.columns, *strides)
        w.first_read_row, w.read_rows, w.first_row, w.rows = read.start, len(read), band.start, len(band)
        w.columns, w.padded_columns = design.columns, self._pad(design.columns)
        w.parallel = design.orbit.detectors.parallel
        if redundancy.travelled is not None:
            w.travelled = to_device(redundancy.travelled.astype(np.float32), device)
            w.kind, w.redundancy = kernels.PARKER, wp.vec3(redundancy.arc, 0, 0)
        elif redundancy.kind == "offset":
            side, overlap = math.copysign(1, redundancy.long_side), abs(redundancy.short_side)
            w.kind, w.redundancy = kernels.OFFSET, wp.vec3(side, overlap, redundancy.blend)
        else:
            w.kind, w.redundancy = kernels.CONSTANT, wp.vec3(float(redundancy.shares(0, np.zeros(1))))
        offsets = np.arange(-w.padded_columns, self._pad(design.kept)) - design.before
        taps = scipy.fft.irfft(design.spectrum.astype(np.float64), design.length)[offsets % design.length]
        self._taps = to_device(taps.astype(np.float32), device)

    @staticmethod
    def _pad(columns: int) -> int:
        return kernels.CONVOLVED_RUN * ceil_div(columns, kernels.CONVOLVED_RUN)

    @classmethod
    def _count_pixels(cls, design: FilterDesign, band: range) -> tuple[int, int, int]:
        """Return the size of one view as it is read, weighted and filtered."""
        read = len(design.widen(band)) * design.columns
        return read, cls._pad(design.columns) * len(band), math.prod(design.framed_shape(band))

    @classmethod
    def needs(cls, design: FilterDesign, band: range, batch: int) -> Needs:
        sizes = cls._count_pixels(design, band)
        return Needs(4 * batch * sum(sizes), 12 * batch * sizes[0])

    def apply(self, depths: Images, views: range) -> wp.array:
        """Return the filtered bands of `views`, flat. The next call overwrites them."""
        design, rows, padded = self._design, len(self._band), self._weighting.padded_columns
        read = design.read(depths, slice(views.start, views[-1] + 1, views.step), self._band)
        # The copy returns once it has read the host's array, so the next batch is read meanwhile.
        self._depths[: read.size].assign(np.ascontiguousarray(read, np.float32).ravel())
        threads = len(views) * padded * kernels.PATCH_ROWS * ceil_div(rows, kernels.PATCH_ROWS)
        arguments = (self._weighting, self._depths, views.start, views.step, self._weighted)
        self._run.each(kernels.weighting_kernel(), threads, *arguments)
        threads = len(views) * ceil_div(design.kept, kernels.CONVOLVED_RUN) * (rows + 2)
        sizes = (padded, rows, design.kept)
        self._run.each(
            kernels.convolution_kernel(), threads, self._weighted, self._taps, *sizes, self._images
        )
        return self._images[: len(views) * math.prod(design.framed_shape(self._band))]


def choose_filter(device: wp.Device) -> type[HostFilter | DeviceFilter]:
    return DeviceFilter if device.is_cuda else HostFilter
