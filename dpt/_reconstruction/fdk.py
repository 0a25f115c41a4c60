"""FDK for a cone beam, which is filtered back projection for a fan or a parallel beam."""

from collections.abc import Callable, Iterator

import numpy as np
import scipy.fft
import warp as wp
from numpy.typing import NDArray

from dpt._arguments import Floats
from dpt._reconstruction.backprojector import Backprojector
from dpt._reconstruction.checkpoints import Checkpoint
from dpt._reconstruction.memory import Needs
from dpt._reconstruction.method import Method, Problem, Report
from dpt._reconstruction.orbit import UnfitTrajectoryError, dots, fit_orbit, normalise
from dpt._reconstruction.redundancy import classify_scan
from dpt._runtime.buffers import to_device
from dpt._runtime.threads import get_num_threads, run_on_threads
from dpt.contracts import ContractError

# Windows on the ramp, over frequencies from 0 to 1/2 cycle per pixel, sharpest first.
FILTERS: dict[str, Callable[[NDArray], NDArray]] = {
    "ramp": np.ones_like,
    "shepp-logan": np.sinc,
    "cosine": lambda frequency: np.cos(np.pi * frequency),
    "hamming": lambda frequency: 0.54 + 0.46 * np.cos(2 * np.pi * frequency),
    "hann": lambda frequency: 0.5 + 0.5 * np.cos(2 * np.pi * frequency),
}
_STEEPEST_ROLL = np.radians(10)
# A filtered image gets a copy of its edge rows, so that a single row has a thickness, and then zeros.
_FRAME_ROWS = 2
_BATCH_BYTES = 1 << 25
_FEWEST_IN_BATCH = 16


def _ramp(length: int, window: str) -> NDArray[np.float32]:
    """The spectrum of the band-limited ramp's samples. Sampling |frequency| instead would add an offset."""
    distance = np.minimum(np.arange(length), length - np.arange(length))
    taps = np.where(distance % 2, -1 / (np.pi * np.maximum(distance, 1)) ** 2, 0.0)
    taps[0] = 0.25
    return (scipy.fft.rfft(taps).real * FILTERS[window](scipy.fft.rfftfreq(length))).astype(np.float32)


class Fdk(Method):
    """The weights, the filter and the matrices of one scan and one grid."""

    takes = ("filter",)

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        views, grid = problem.views, problem.grid
        try:
            self._orbit = orbit = fit_orbit(views)
            roll = np.arcsin(np.abs(normalise(orbit.detectors.column_steps) @ orbit.axis).max())
            if roll > _STEEPEST_ROLL:
                raise UnfitTrajectoryError(f"the detector is turned by {np.degrees(roll):.0f} degrees")
            self._redundancy = classify_scan(orbit, grid)
        except UnfitTrajectoryError as reason:
            raise ContractError(
                f"method 'fdk' needs a circular orbit, but {reason}; "
                "the methods 'cgls', 'sart', 'tv' and 'poisson' serve any trajectory"
            ) from None
        detectors = orbit.detectors
        self._before, after = self._extension()
        self._kept = self._before + detectors.columns + after
        self._length = scipy.fft.next_fast_len(2 * (detectors.columns + max(self._before, after)), real=True)
        self._ramp = _ramp(self._length, problem.options.filter)[:, None]
        self._image_shape = (self._kept + 2, detectors.rows + 2 * _FRAME_ROWS)
        to_frame = np.array([[1, 0, self._before + 1], [0, 1, _FRAME_ROWS], [0, 0, 1]])
        self._matrices = to_frame @ detectors.matrices() @ grid.affine
        self._scales = self._redundancy.widths / self._filter_lengths()
        self._frames = np.stack(
            [orbit.sideways, orbit.inward, np.broadcast_to(orbit.axis, (len(views), 3))], 1
        )

        image_bytes = 4 * self._image_shape[0] * self._image_shape[1]
        self._batch = min(len(views), max(_FEWEST_IN_BATCH, _BATCH_BYTES // image_bytes))

    def needs(self, *, keeps_checkpoint: bool) -> Needs:
        batch = 4 * self._batch * self._image_shape[0] * self._image_shape[1]
        filtering = get_num_threads() * 16 * self._length * self._orbit.detectors.rows
        staging = 0 if self._problem.group.device.is_cpu else batch
        return Needs(4 * self._problem.grid.voxels + batch, filtering + staging)

    def _extension(self) -> tuple[int, int]:
        """Return the columns to add before and after: a filtered offset view reaches past its short side."""
        if self._redundancy.kind != "offset":
            return 0, 0
        orbit, mirrored = self._orbit, -self._redundancy.long_side
        detectors = orbit.detectors
        if detectors.parallel:
            points = orbit.centre + mirrored * orbit.sideways
        else:
            points = detectors.beams + np.cos(mirrored) * orbit.inward + np.sin(mirrored) * orbit.sideways
        matrices = detectors.matrices()
        scaled, _, depth = (dots(matrices[:, :, :3], points[:, None]) + matrices[:, :, 3]).T
        columns = np.clip(scaled / np.maximum(depth, 1e-12), -2 * detectors.columns, 3 * detectors.columns)
        return int(np.ceil(max(-columns.min(), 0))), int(
            np.ceil(max(columns.max() + 1 - detectors.columns, 0))
        )

    def _filter_lengths(self) -> Floats:
        """The ramp's step in mm; for a source, times its distance from the detector in the orbit's plane."""
        detectors = self._orbit.detectors
        if detectors.parallel:
            return np.abs(dots(detectors.column_steps, self._orbit.sideways))
        normals = np.cross(detectors.column_steps, detectors.row_steps)
        in_plane = np.linalg.norm(np.cross(normals, self._orbit.axis), axis=1)
        distances = np.abs(dots(detectors.origins - detectors.beams, normals)) / in_plane
        return distances * np.linalg.norm(detectors.column_steps, axis=1)

    def _weights(self, view: int) -> NDArray | float:
        """Return the weights before filtering, which broadcast to (columns, rows)."""
        orbit, detectors = self._orbit, self._orbit.detectors
        anchor = orbit.centre if detectors.parallel else detectors.beams[view]
        vectors = (detectors.origins[view] - anchor, detectors.column_steps[view], detectors.row_steps[view])

        def component(direction: Floats) -> NDArray:
            """Leaves out an index that it does not depend on, which spares an upright detector most work."""
            start, *steps = (float(vector @ direction) for vector in vectors)
            across, down = (
                step * np.arange(count if abs(step) > 1e-9 else 1, dtype=np.float32)
                for step, count in zip(steps, (detectors.columns, detectors.rows), strict=True)
            )
            return (start + across)[:, None] + down

        sideways, inward, up = map(component, self._frames[view])
        scale = float(self._scales[view])
        if detectors.parallel:
            return scale * self._redundancy.shares(view, sideways)
        radius = float((orbit.centre - anchor) @ orbit.inward[view])
        shares = self._redundancy.shares(view, np.arctan2(sideways, inward))
        return scale * radius * shares * inward / np.sqrt(sideways**2 + inward**2 + up**2)

    def _filter(self, depths: NDArray, view: int, padded: NDArray, out_image: NDArray) -> None:
        image = depths[view] if self._orbit.transposed else depths[view].T
        np.multiply(image, self._weights(view), out=padded[self._before : self._before + len(image)])
        spectrum = scipy.fft.rfft(padded, axis=0)
        spectrum.view(np.float32)[...] *= self._ramp
        filtered = scipy.fft.irfft(spectrum, self._length, axis=0, overwrite_x=True)[: self._kept]
        out_image[1:-1, _FRAME_ROWS:-_FRAME_ROWS] = filtered
        out_image[1:-1, [1, -2]] = filtered[:, [0, -1]]

    def run(self, report: Report, checkpoint: Checkpoint | None) -> wp.array:
        problem, group = self._problem, self._problem.group
        volume = wp.zeros(problem.grid.voxels, dtype=wp.float32, device=group.device)
        share = range(group.rank, len(problem.views), group.size)
        for done in self._add_views(share, volume) if share else ():
            report(done, len(share), None, volume)
        group.all_reduce(volume)
        return volume

    def _add_views(self, share: range, out_volume: wp.array) -> Iterator[int]:
        """Add the views in `share` to the volume, yielding after each batch how many are done."""
        problem, device, depths = self._problem, self._problem.group.device, self._problem.measured.depths
        projector = Backprojector(
            problem.grid.shape,
            self._matrices[share],
            self._image_shape,
            device=device,
            backend=problem.backend,
        )
        images = np.zeros((min(self._batch, len(share)), *self._image_shape), np.float32)
        on_device = to_device(images, device)
        for first in range(0, len(share), self._batch):
            batch = share[first : first + self._batch]
            self._filter_batch(depths, batch, images)
            if not device.is_cpu:
                # The copy returns once it has read `images`, so the next batch is filtered meanwhile.
                on_device.assign(images.ravel())
            projector.add(on_device[: len(batch) * images[0].size], first, len(batch), out_volume=out_volume)
            yield first + len(batch)

    def _filter_batch(self, depths: NDArray, batch: range, out_images: NDArray) -> None:
        threads = min(get_num_threads(), len(batch))

        def filter_some(thread: int) -> None:
            padded = np.zeros((self._length, self._orbit.detectors.rows), np.float32)
            # Overflow is reported once, from the finished volume.
            with np.errstate(over="ignore", invalid="ignore"):
                for slot in range(thread, len(batch), threads):
                    self._filter(depths, batch[slot], padded, out_images[slot])

        run_on_threads(filter_some, threads)
