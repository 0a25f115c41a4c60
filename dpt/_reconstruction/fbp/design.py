"""The plan of a filtered back projection: the views that are filtered, the filter and the matrices."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product

import numpy as np
import scipy.fft
from numpy.typing import NDArray

from dpt._arguments import Floats, ceil_div
from dpt._reconstruction.boxes import Box, whole_box
from dpt._reconstruction.fbp.coverage import FEWEST_COLUMNS, Overhang, extend_rows, measure_overhangs
from dpt._reconstruction.fbp.weights import RayWeights
from dpt._reconstruction.rebinning import Rebinning
from dpt._scan import Images, Scan, Stack
from dpt.contracts import ContractError, GeometryNotice, ResultNotice, warn
from dpt.geometry import View
from dpt.geometry._axis import measure_play
from dpt.geometry._trajectory import Trajectory, UnfitTrajectoryError
from dpt.geometry._vectors import dots, normalise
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
_STEEPEST_ROLL = np.radians(10)
# Bands start and end on multiples of this, so that vectorised code treats a row alike in every band.
_ROW_ALIGNMENT = 16
# In a wide cone, rows are slanted by this share of the helix's slope. The lines along which Katsevich's exact
# method filters have all of that slope in the middle of the detector, and none at the edges of its window.
_WIDE_CONE, _SLANT = np.radians(7), 0.6
# Rows that are not continued as rods fall evenly to zero over this share of their width.
_WING = 0.25


def _make_tent(voxel_pixels: float, pixels: int) -> Floats:
    """Return the taps that share each pixel between the two nearest voxels, so that none is skipped."""
    width = min(voxel_pixels, pixels) if voxel_pixels >= _COARSE_VOXEL else 1.0
    reach = math.ceil(width - 1e-6) - 1
    taps = 1 - np.abs(np.arange(-reach, reach + 1)) / width
    return taps / taps.sum()


def _flatten(given: Trajectory, *, is_helix: bool) -> Trajectory:
    """Return the flat views that are filtered; `given` itself, unless its images must be rebinned."""
    flat = given.flatten()
    if not is_helix or given.axis.transposed:
        return flat
    # A steep helix needs the corners of a cylinder, which reach above and below the flat detector.
    extra = flat.rows / 2 * (1 / np.cos(np.abs(flat.fan_edges()).max()) - 1) if given.curved else 0
    if not flat.parallel and flat.rows * flat.pixel_mm[1] / 2 > np.tan(_WIDE_CONE) * np.median(flat.radii):
        climb = np.polyfit(np.unwrap(flat.angles), flat.heights, 1)[0] / np.median(flat.radii)
        climbs = climb * dots(flat.column_steps, flat.sideways)
        slants = -_SLANT * climbs / (flat.row_steps @ flat.axis.direction)
        vectors = flat.crop(-slants * (flat.columns - 1) / 2, 0).vectors
        vectors[:, 2] += slants[:, None] * flat.row_steps
        flat, extra = flat.with_vectors(vectors), extra + np.abs(slants).max() * flat.columns / 2
    extra = math.ceil(extra)
    return flat.crop(-extra, 0, (flat.rows + 2 * extra, flat.columns)) if extra else flat


def _check_path(views: Trajectory, *, travels: bool) -> None:
    axis = views.axis
    # One window serves all the views, so the detector must travel with the source.
    lag = np.ptp(views.middles @ axis.direction - views.heights) if travels else 0
    if not axis.is_round or lag > 2 * measure_play(views, transposed=False):
        raise UnfitTrajectoryError(axis.irregularity)
    roll = np.arcsin(np.abs(normalise(views.column_steps) @ axis.direction).max())
    if roll > _STEEPEST_ROLL:
        raise UnfitTrajectoryError(f"the detector is turned by {np.degrees(roll):.0f} degrees")
    # A steady tilt is laminography.
    if axis.sways and np.ptp(views.central_rays @ axis.direction) + np.ptp(views.heights) > 1e-3:
        text = "so FDK is only approximate; the iterative methods serve any trajectory"
        warn(GeometryNotice(f"{axis.irregularity}, {text}"))


class FdkDesign:
    """The design for one scan and one grid. It refuses a trajectory that FDK cannot serve.

    Given the `scan`, it continues the rows of an object that is wider than the detector as a rod's chords.

    Attributes:
        views: Flat, with their columns counted along the orbit.
        depths: Their images, if a scan was given; and `has_rods`, whether those were continued.
        wings: The columns over which a weighted row falls to zero on each side, which is linear in it.
        before: The columns that a filtered image gains before its first; negative if it loses some.
        kept: The columns of a filtered image.
        spectrum: The filter, as the FFT of a circular convolution that is long enough.
        row_taps: The weights of neighbouring rows, for voxels that are several rows thick.
        matrices: (V, 3, 4), from (ix, iy, iz, 1) to (column * depth, row * depth, depth) in a framed image.
        window: The weights of each voxel, if the source travels along the axis.
    """

    def __init__(
        self, views: Sequence[View], grid: GridSpec, filter_name: str, scan: Scan | None = None
    ) -> None:
        given, self.grid = Trajectory.of(views), grid
        try:
            circles, self.transposed = given.split_circles(), given.axis.transposed
            given = replace(given, pinned_axis=given.axis)
            _check_path(given.flatten().along_orbit(), travels=len(circles or ()) != 1)
            flat = _flatten(given, is_helix=circles is None)
            self.views = flat.along_orbit()
            measured, radius = self.views if self.transposed else given, scan and scan.field_radius_mm
            self.weights = RayWeights(self.views, measured, circles, grid, radius or math.inf)
        except UnfitTrajectoryError as reason:
            raise ContractError(
                f"method 'fdk' needs a circular orbit, a helix or stacked circles, but {reason}; "
                "the methods 'cgls', 'sart', 'tv' and 'poisson' serve any trajectory"
            ) from None
        self.rebinning = None if flat is given else Rebinning(given, flat)
        self.differentiates, travel = self.weights.flows.size > 0, self.weights.travel
        voxel_columns, voxel_rows = self._measure_voxel()
        self.row_taps = _make_tent(voxel_rows, self.views.rows)
        self.before, after = self._count_extra_columns(self.weights.fan)
        self.kept = self.before + self.views.columns + after
        to_frame = np.array([[1, 0, self.before + 1], [0, 1, FRAME_ROWS], [0, 0, 1]])
        self.matrices = to_frame @ self.views.matrices() @ grid.affine
        self.window = travel.make_window(grid, -self.before - 1, self.kept - self.before) if travel else None
        # A derivative holds the edges' depths.
        has_wings = self.views.columns >= FEWEST_COLUMNS and not self.differentiates
        wing = int(_WING * self.views.columns) * has_wings
        self.wings = [wing if is_open.any() else 0 for is_open in self.weights.find_open_sides()]
        if scan:
            depths = self.rebinning.wrap(scan.depths) if self.rebinning else Stack.of(scan.depths)
            self.depths = depths.transpose() if self.transposed else depths
            first, last = self.find_overhangs(self.depths)
            self.has_rods = first.columns + last.columns > 0
            if self.has_rods:
                self.depths, self.wings = extend_rows(self.depths, first, last), [0, 0]
                self.views = self.views.crop(0, -first.columns, self.depths.shape[1:])
                self.before -= first.columns
                self.weights.add_columns(first.columns)
        reach = max(self.views.columns + self.before, self.kept - self.before)
        length = scipy.fft.next_fast_len(2 * reach, real=True)
        tent = _make_tent(voxel_columns, self.views.columns)
        self.spectrum = _make_spectrum(length, filter_name, tent, differentiated=self.differentiates)

    def find_overhangs(self, depths: Images) -> list[Overhang]:
        """Return how the object reaches past the first and the last column, with a notice if it does."""
        views, band = self.views, self.find_shadow(whole_box(self.grid.shape))[1]
        axis_columns = views.image_of(views.axis.centre)[1]
        overhangs = measure_overhangs(depths, band, axis_columns, self.weights.find_open_sides())
        if any(overhang.columns for overhang in overhangs):
            text = (
                "the depths do not fall to zero at the detector's side: the object is wider than the "
                "detector, or the flat field is off, so the level of the result is uncertain"
            )
            warn(ResultNotice(text))
        return overhangs

    def find_shadow(self, box: Box) -> tuple[NDArray[np.bool_], range]:
        """Return which views see a box, and the rows that hold its shadow in those."""
        rows = self.views.rows
        corners = list(product(*((part.start, part.stop - 1) for part in box[::-1]), [1]))
        scaled, depths = np.moveaxis(self.matrices[:, 1:] @ np.transpose(corners), 1, 0)
        if depths.min() <= 0:
            return np.ones(len(depths), bool), range(rows)
        places = scaled / depths - FRAME_ROWS
        sees = (places.max(axis=1) > -FRAME_ROWS) & (places.min(axis=1) < rows + 1) | (self.window is None)
        low = np.clip(places[sees].min(initial=rows) - 1, 0, max(rows - _ROW_ALIGNMENT, 0))
        high = np.clip(places[sees].max(initial=0) + 3, low + 1, rows)
        first, end = int(low) // _ROW_ALIGNMENT, ceil_div(int(high), _ROW_ALIGNMENT)
        return sees, range(first * _ROW_ALIGNMENT, min(end * _ROW_ALIGNMENT, rows))

    def framed_shape(self, band: range) -> tuple[int, int]:
        """The (columns, rows) of a filtered band with its frame."""
        return self.kept + 2, len(band) + 2 * FRAME_ROWS

    def widen(self, band: range) -> range:
        """Return the rows that must be read to filter a band."""
        reach = len(self.row_taps) // 2 + self.differentiates
        return range(max(band.start - reach, 0), min(band.stop + reach, self.views.rows))

    def _measure_voxel(self) -> Floats:
        """Return a voxel's size in columns and in rows, at the rotation axis."""
        direction, steps = self.views.axis.direction, self.grid.affine[:3, :3]
        along = direction @ steps
        narrowest_across = np.linalg.svd(steps - np.outer(direction, along), compute_uv=False)[1]
        # Rounding keeps a size that lies on the threshold on one side of it, in any frame.
        return ((narrowest_across, np.linalg.norm(along)) / self.views.pixel_mm).round(6)

    def _count_extra_columns(self, fan: float) -> tuple[int, int]:
        """Return the columns to add before and after, so that a filtered image spans the field of view."""
        views, fans = self.views, np.array([-fan, fan])[:, None, None]
        points = views.axis.centre + fans * views.sideways
        if not views.parallel:
            points = views.beams + np.cos(fans) * views.inward + np.sin(fans) * views.sideways
        columns = np.nan_to_num(views.project(points.swapaxes(0, 1))[..., 1])
        # The frame's own column serves the outermost half pixel.
        extra = np.clip([-columns.min() - 0.51, columns.max() + 0.49 - views.columns], 0, 2 * views.columns)
        return math.ceil(extra[0]), math.ceil(extra[1])


def _make_spectrum(length: int, filter_name: str, tent: Floats, *, differentiated: bool) -> NDArray:
    frequencies = scipy.fft.fftfreq(length)
    offsets = np.rint(length * frequencies)
    if differentiated:
        # The Hilbert transform of differences, which lie half a column after their pixels.
        taps = 1 / (np.pi * (offsets - 0.5))
    else:
        # These are the band-limited ramp's samples. Sampling |frequency| instead would add an offset.
        taps = (offsets == 0) / 4 - offsets % 2 / (np.pi * np.maximum(np.abs(offsets), 1)) ** 2
    smoothing = np.roll(np.pad(tent, (0, length - len(tent))), -(len(tent) // 2))
    return scipy.fft.fft(taps) * scipy.fft.fft(smoothing).real * FILTERS[filter_name](np.abs(frequencies))
