"""All of FDK that does not depend on the images: its weights, its filter and its matrices."""

import math
import warnings
from collections.abc import Callable, Sequence

import numpy as np
import scipy.fft
from numpy.typing import NDArray

from dpt._arguments import Floats
from dpt._reconstruction.fbp.redundancy import classify_scan
from dpt._reconstruction.rebinning import Rebinning
from dpt._scan import Images, Stack
from dpt.contracts import ContractError, GeometryNotice
from dpt.geometry import View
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


def _make_tent(voxel_pixels: float, pixels: int) -> Floats:
    """Return the taps that share each pixel between the two nearest voxels, so that none is skipped."""
    width = min(voxel_pixels, pixels) if voxel_pixels >= _COARSE_VOXEL else 1.0
    reach = math.ceil(width - 1e-6) - 1
    taps = 1 - np.abs(np.arange(-reach, reach + 1)) / width
    return taps / taps.sum()


class FdkDesign:
    """The design for one scan and one grid. It refuses a trajectory that FDK cannot serve.

    Attributes:
        views: Flat, with their columns counted along the orbit. `lay_out` gives their images.
        before: The columns that a filtered image gains before its first.
        kept: The columns of a filtered image.
        spectrum: The filter, as the FFT of a circular convolution that is long enough.
        row_taps: The weights of neighbouring rows, for voxels that are several rows thick.
        components: (V, 3, 3), from (1, column, row) to the ray's parts sideways, inward and along the axis.
        scales: Each view's constant factor.
        shares: (V or 1, nodes), the rays' redundancy weights, evenly over slopes from `-reach` to `reach`.
            A slope is a fan angle's tangent, or a parallel ray's offset in mm.
        matrices: (V, 3, 4), from (ix, iy, iz, 1) to (column * depth, row * depth, depth) in a framed image.
    """

    def __init__(self, given: Sequence[View], grid: GridSpec, window: str) -> None:
        given = Trajectory.of(given)
        try:
            self.rebinning = Rebinning(given) if given.curved else None
            flat = self.rebinning.views if self.rebinning else given
            views, axis = flat.along_orbit(), flat.axis
            if not axis.sways:
                views.require_circle()
            roll = np.arcsin(np.abs(normalise(views.column_steps) @ axis.direction).max())
            if roll > _STEEPEST_ROLL:
                raise UnfitTrajectoryError(f"the detector is turned by {np.degrees(roll):.0f} degrees")
            redundancy = classify_scan(views, grid)
        except UnfitTrajectoryError as reason:
            raise ContractError(
                f"method 'fdk' needs a circular orbit, but {reason}; "
                "the methods 'cgls', 'sart', 'tv' and 'poisson' serve any trajectory"
            ) from None
        if axis.sways:
            text = "so FDK is only approximate; the iterative methods serve any trajectory"
            warnings.warn(GeometryNotice(f"{axis.irregularity}, {text}"), stacklevel=2)
        self.views, self.transposed, self.grid = views, axis.transposed, grid

        self.before, after = (
            self._count_extra_columns(-redundancy.long_side) if redundancy.kind == "offset" else (0, 0)
        )
        self.kept = self.before + views.columns + after
        voxel_columns, voxel_rows = self._measure_voxel()
        self.row_taps = _make_tent(voxel_rows, views.rows)
        length = scipy.fft.next_fast_len(2 * (views.columns + max(self.before, after)), real=True)
        self.spectrum = _make_spectrum(length, window, _make_tent(voxel_columns, views.columns))
        to_frame = np.array([[1, 0, self.before + 1], [0, 1, FRAME_ROWS], [0, 0, 1]])
        self.matrices = to_frame @ views.matrices() @ grid.affine

        anchors = axis.centre if views.parallel else views.beams
        frames = np.stack(np.broadcast_arrays(views.sideways, views.inward, axis.direction), 1)
        self.components = frames @ np.stack(
            [views.origins - anchors, views.column_steps, views.row_steps], -1
        )
        if views.parallel:
            self.scales = redundancy.widths / np.abs(self.components[:, 0, 1])
        else:
            self.scales = redundancy.widths * dots(axis.centre - anchors, views.inward)
        widest = np.abs(views.fan_edges()).max()
        self.reach = widest if views.parallel else np.tan(widest)
        slopes = np.linspace(
            -self.reach, self.reach, 4 * views.columns + 1 if redundancy.travelled is None else 513
        )
        self.shares = np.atleast_2d(
            redundancy.shares(np.arange(len(views))[:, None], slopes if views.parallel else np.arctan(slopes))
        )
        if self.shares.size == 1:
            self.scales *= self.shares.item()

    def lay_out(self, depths: Images) -> Images:
        """Return the images of `views`, from those of the views that were given."""
        flat = self.rebinning.wrap(depths) if self.rebinning else depths
        return Stack.of(flat).transpose() if self.transposed else flat

    def framed_shape(self, band: range) -> tuple[int, int]:
        """The (columns, rows) of a filtered band with its frame."""
        return self.kept + 2, len(band) + 2 * FRAME_ROWS

    def widen(self, band: range) -> range:
        """Return the rows that must be read to filter a band."""
        reach = len(self.row_taps) // 2
        return range(max(band.start - reach, 0), min(band.stop + reach, self.views.rows))

    def _measure_voxel(self) -> Floats:
        """Return a voxel's size in columns and in rows, at the rotation axis."""
        direction, steps = self.views.axis.direction, self.grid.affine[:3, :3]
        along = direction @ steps
        narrowest_across = np.linalg.svd(steps - np.outer(direction, along), compute_uv=False)[1]
        # Rounding keeps a size that lies on the threshold on one side of it, in any frame.
        return ((narrowest_across, np.linalg.norm(along)) / self.views.pixel_mm).round(6)

    def _count_extra_columns(self, fan: float) -> tuple[int, int]:
        """Return the columns to add before and after, so that a filtered image reaches a fan coordinate."""
        views = self.views
        points = views.axis.centre + fan * views.sideways
        if not views.parallel:
            points = views.beams + np.cos(fan) * views.inward + np.sin(fan) * views.sideways
        columns = np.clip(
            np.nan_to_num(views.project(points[:, None])[..., 1]), -2 * views.columns, 3 * views.columns
        )
        return math.ceil(max(-columns.min(), 0)), math.ceil(max(columns.max() + 1 - views.columns, 0))


def _make_spectrum(length: int, window: str, tent: Floats) -> Floats:
    # These are the band-limited ramp's samples. Sampling |frequency| instead would add an offset.
    distance = np.minimum(np.arange(length), length - np.arange(length))
    taps = np.where(distance % 2, -1 / (np.pi * np.maximum(distance, 1)) ** 2, 0.0)
    taps[0] = 0.25
    smoothing = np.roll(np.pad(tent, (0, length - len(tent))), -(len(tent) // 2))
    return scipy.fft.fft(taps).real * scipy.fft.fft(smoothing).real * FILTERS[window](distance / length)
