"""Finding out whether the rays cross matter outside the grid, and how far it may reach."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from dpt._arguments import Floats, ceil_div
from dpt._reconstruction.field_of_view import extend_rays, find_field
from dpt._reconstruction.iterative.envelope import Envelope, fit_envelope
from dpt._reconstruction.iterative.solving import Solve
from dpt._reconstruction.method import Options, Task
from dpt._runtime.devices import resolve_device
from dpt._scan import Scan
from dpt._solvers.group import ProcessGroup
from dpt._solvers.projector import Projector
from dpt.contracts import GeometryNotice
from dpt.geometry._trajectory import Trajectory, UnfitTrajectoryError
from dpt.geometry._vectors import normalise
from dpt.volumes import GridSpec

_SAMPLED_VIEWS = 25
# Along the axis and across it. In a narrow cone, only the very last rows see past the ends of the grid.
_SAMPLED_SIDES = (96, 40)
# A ray has crossed matter if its depth exceeds both this share of the usual depth and so many sigma.
_LEAST_DEPTH, _LEAST_SIGMAS = 0.05, 5
# The share of all attenuation, or of a border's pixels, that counts as evidence.
_LEAST_SHARE, _LEAST_BORDER = 0.002, 0.02
# An object that is wider than the detector is given this many times the field of view's width,
# or this many times its envelope's if that is more.
_WIDENING, _ENVELOPE_MARGIN = 1.5, 1.1
# The trial fits have too few voxels along each axis to hide the outside matter in the grid's faces.
_TRIAL_SIDE = 16
_TRIAL = Options("tv", iterations=6, subsets=4)
# Matter lies outside if the grid alone leaves this many times the error of the grid with its surroundings.
_LEAST_GAIN = 1.2


@dataclass(frozen=True)
class Surroundings:
    """The box that holds the grid and all that the rays may cross.

    Attributes:
        low: Its first corner along z, y and x, in voxels from the grid's first corner.
        high: Its last corner, likewise.
        pixel_mm: The size of a pixel in the field of view.
        has_matter: Whether the images show matter outside the grid.
        is_all_round: Whether the views go far enough round an axis to tell where that matter lies.
        envelope: A first guess at an object that is wider than the detector.
    """

    low: NDArray[np.int64]
    high: NDArray[np.int64]
    pixel_mm: float
    has_matter: bool = False
    is_all_round: bool = False
    envelope: Envelope | None = None

    @classmethod
    def of_grid(cls, task: Task) -> "Surroundings":
        """Return the surroundings of a grid that holds everything."""
        grid, view = task.grid, task.views[0]
        moves = view.project(
            grid.centre_mm + np.multiply(min(grid.spacing_mm), np.array([(0, 0, 0), view.u, view.v]))
        )
        voxel_pixels = np.nan_to_num(np.abs(moves[1:] - moves[0]).max(), nan=1)
        return cls(np.zeros(3, np.int64), np.array(grid.shape), min(grid.spacing_mm) / float(voxel_pixels))

    def make_grid(self, grid: GridSpec, coarsening: int) -> GridSpec:
        """Return a grid on the box whose voxels are about `coarsening` times the finest side of `grid`'s."""
        wanted = np.maximum(coarsening * min(grid.spacing_mm) / np.array(grid.spacing_mm[::-1]), 1)
        return cover(grid, self.low, self.high, np.ceil((self.high - self.low) / wanted).astype(int))

    def warn_if_ignored(self) -> None:
        if self.has_matter and not self.is_all_round:
            notice = GeometryNotice(
                "the rays cross matter outside the grid, which will pile up inside it, and the views cover "
                "too few directions to place it; use a grid that holds the object, or set "
                "`region_of_interest`"
            )
            warnings.warn(notice, stacklevel=2)


def cover(grid: GridSpec, low: NDArray, high: NDArray, shape: NDArray) -> GridSpec:
    """Return a grid of `shape` on a box of `grid`, whose corners are given as in `Surroundings`."""
    ratios = ((high - low) / shape)[::-1]
    origin = grid.affine[:3] @ [*(low[::-1] + ratios / 2 - 0.5), 1]
    return GridSpec(tuple(shape.tolist()), ratios * grid.spacing_mm, origin, grid.orientation)


def _project(sample: Task, grid: GridSpec, values: NDArray) -> NDArray:
    return Projector(grid, sample.views, sample.group.device, sample.backend).apply(values)


def _measure_chords(sample: Task, low: NDArray, high: NDArray) -> NDArray:
    return _project(sample, cover(sample.grid, low, high, np.ones(3, int)), np.ones(1))


def _measure_misfits(sample: Task, grid: GridSpec) -> NDArray:
    """Return each ray's squared error after a fit on `grid`."""
    return np.square(_project(sample, grid, Solve(replace(sample, grid=grid)).run()) - sample.scan.depths[:])


def _fits_better_around(sample: Task, low: NDArray, high: NDArray, ray_sets: Sequence[NDArray]) -> bool:
    """Whether any set of rays is explained better once matter may lie outside the grid too.

    A shadow on the detector's border does not tell, as an object that just fills the grid casts one too.
    """
    grid, size = sample.grid, np.array(sample.grid.shape)
    shape = np.minimum((size + 1) // 2, _TRIAL_SIDE)
    step = size / shape
    before, after = (np.minimum(np.ceil(gap / step), np.ceil(shape / 2)) for gap in (-low, high - size))
    around = cover(grid, -before * step, size + after * step, (shape + before + after).astype(int))
    alone, helped = (_measure_misfits(sample, one) for one in (cover(grid, 0 * size, size, shape), around))
    return any(alone[rays].sum() > _LEAST_GAIN**2 * helped[rays].sum() for rays in ray_sets)


def survey(task: Task) -> Surroundings:
    """Look at a few views for matter outside the grid: in rays that miss it, and on the borders."""
    grid, scan = task.grid, task.scan
    zero, size = np.zeros(3, np.int64), np.array(grid.shape)
    try:
        trajectory = scan.trajectory.flatten()
        axes, field_low, field_high, pixel_mm = find_field(trajectory)
    except UnfitTrajectoryError:
        return Surroundings.of_grid(task)
    spreads, directions = np.linalg.eigh(
        trajectory.central_rays.T @ trajectory.central_rays / len(task.views)
    )
    axis, is_all_round = directions[:, 0], bool(spreads[0] < 0.1 and spreads[1] > 0.25)
    along = int(np.argmax(np.abs(axis @ axes)))

    rows_rise = (
        np.abs(normalise(trajectory.row_steps) @ axis).mean()
        >= np.abs(normalise(trajectory.column_steps) @ axis).mean()
    )
    factors = list(map(ceil_div, task.views[0].shape, _SAMPLED_SIDES[:: 1 if rows_rise else -1]))
    binned = scan.select(slice(None, None, ceil_div(len(scan.views), _SAMPLED_VIEWS))).bin(
        *factors, centred=True
    )
    depths = binned.depths[:].astype(np.float64)
    usual = np.sum(depths**2) / (np.abs(depths).sum() or 1)
    noise = scan.noise(weighted=False) / math.sqrt(math.prod(factors))
    in_shadow = depths > max(_LEAST_DEPTH * usual, _LEAST_SIGMAS * noise)
    ends, sides = (np.s_[:, [0, -1]], np.s_[:, :, [0, -1]])[:: 1 if rows_rise else -1]

    def find_bounds(widening: float) -> tuple[NDArray, NDArray]:
        half = (field_high - field_low) / 2
        reach = widening * half
        reach[along] = (
            half[along]
            - pixel_mm[along] / 2
            + _find_steepest(trajectory, axis) * np.delete(reach, along).max()
        )
        corners = ((field_low + field_high) / 2 + reach * list(product((-1, 1), repeat=3))) @ axes.T
        indices = np.linalg.solve(grid.affine[:3, :3], (corners - grid.origin_mm).T)[::-1] + 0.5
        low, high = np.floor(indices.min(axis=1) + 0.01), np.ceil(indices.max(axis=1) - 0.01)
        return low.astype(np.int64), high.astype(np.int64)

    low, high = find_bounds(1.0)
    upright = np.arange(3) == 2 - np.argmax(np.abs(axis @ np.reshape(grid.orientation, (3, 3))))
    # An offset detector always has the object on one side. A grid wider than the field was made to hold it.
    covered_sides = in_shadow[sides].mean(axis=(0, 1) if rows_rise else (0, 2))
    centre = axes @ (field_low + field_high) / 2
    long_side = _find_long_sides(trajectory, centre, rows_rise)
    is_wide = bool(
        (covered_sides[long_side] > _LEAST_BORDER).any() and (size < 1.1 * (high - low))[~upright].any()
    )
    if is_wide:
        low, high = find_bounds(_WIDENING)
    low, high = np.minimum(low, 0), np.maximum(high, size)

    views = tuple(extend_rays(binned.views, cover(grid, low, high, size), quietly=True))
    binned = Scan(depths, views, weights=binned.weights)
    # The sample is small, and on the CPU it gives every device and process the same answer.
    backend = task.backend if task.group.device.is_cpu else None
    options = replace(_TRIAL, subsets=min(_TRIAL.subsets, len(views)), backend=backend)
    sample = Task(binned, grid, options, ProcessGroup(resolve_device("cpu")))
    chords = _measure_chords(sample, zero, size)
    # A binned pixel on the edge of the grid's shadow holds rays of both kinds.
    misses, hits = (ndimage.minimum_filter(rays, (1, 3, 3)) for rays in (chords == 0, chords > 0))
    has_matter = depths[in_shadow & misses].sum() > _LEAST_SHARE * depths[in_shadow].sum()
    if not has_matter:
        tall_chords = _measure_chords(sample, np.where(upright, low, 0), np.where(upright, high, size))
        leaving = in_shadow & (tall_chords > 1.05 * chords)
        ray_sets = [leaving & hits] if leaving[ends].mean() > _LEAST_BORDER else []
        if is_wide or depths[in_shadow & (chords == 0)].sum() > _LEAST_SHARE * depths[in_shadow].sum():
            ray_sets.append(hits)
        weights = hits * (np.float32(1) if binned.weights is None else binned.weights[:])
        sample = replace(sample, scan=replace(binned, weights=weights))
        ray_sets = [rays & (weights > 0) for rays in ray_sets]
        has_matter = bool(ray_sets) and _fits_better_around(sample, low, high, ray_sets)
    envelope = None
    if has_matter and is_wide and is_all_round:
        radius = float(np.delete(field_high - field_low, along).max()) / 2
        envelope = fit_envelope(binned, np.roll(axes, 2 - along, axis=1), centre, radius)
        wider = find_bounds(_ENVELOPE_MARGIN * envelope.reach)
        low, high = np.minimum(low, wider[0]), np.maximum(high, wider[1])
    return Surroundings(low, high, float(pixel_mm.min()), bool(has_matter), is_all_round, envelope)


def _find_long_sides(trajectory: Trajectory, centre: Floats, rows_rise: bool) -> NDArray[np.bool_]:
    """Return which of the detector's two sides, the first and the last, bound the field of view."""
    matrices = trajectory.matrices() @ [*centre, 1]
    place = np.median(matrices[:, 0 if rows_rise else 1] / np.maximum(matrices[:, 2], 1e-12))
    reaches = np.abs(np.array([0, (trajectory.columns if rows_rise else trajectory.rows) - 1]) - place)
    return reaches > 0.9 * reaches.max()


def _find_steepest(trajectory: Trajectory, axis: Floats) -> float:
    """Return how far the steepest ray rises along the axis, per mm across it."""
    corners = np.array(list(product((0, trajectory.rows - 1), (0, trajectory.columns - 1))))
    sine = np.abs(trajectory.rays_to(trajectory.points(*corners.T[..., None])) @ axis).max()
    return math.tan(min(math.asin(min(sine, 1)), math.pi / 4))
