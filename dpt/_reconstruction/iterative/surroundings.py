"""Finding out whether the rays cross matter outside the grid, and how far it may reach."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from dpt._arguments import ceil_div
from dpt._reconstruction.boxes import cover
from dpt._reconstruction.field_of_view import extend_rays, find_field
from dpt._reconstruction.iterative.envelope import Envelope, fit_envelope
from dpt._reconstruction.iterative.solving import Solve
from dpt._reconstruction.method import Options, Task
from dpt._runtime.devices import resolve_device
from dpt._scan import Scan
from dpt._solvers.group import ProcessGroup
from dpt._solvers.projector import Projector
from dpt.deformation._lattice import find_indices
from dpt.geometry._trajectory import UnfitTrajectoryError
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
        moves = view.project(grid.centre_mm + min(grid.spacing_mm) * np.array([(0, 0, 0), view.u, view.v]))
        voxel_pixels = np.nan_to_num(np.abs(moves[1:] - moves[0]).max(), nan=1)
        return cls(np.zeros(3, np.int64), np.array(grid.shape), min(grid.spacing_mm) / float(voxel_pixels))

    def make_grid(self, grid: GridSpec, coarsening: int) -> GridSpec:
        """Return a grid on the box whose voxels are about `coarsening` times the finest side of `grid`'s."""
        wanted = np.maximum(coarsening * min(grid.spacing_mm) / np.array(grid.spacing_mm[::-1]), 1)
        return cover(grid, np.ceil((self.high - self.low) / wanted), self.low, self.high)


def _project(sample: Task, grid: GridSpec, values: NDArray) -> NDArray:
    return Projector(grid, sample.views, sample.group.device, sample.backend).apply(values)


def _fits_better_around(sample: Task, low: NDArray, high: NDArray, ray_sets: Sequence[NDArray]) -> bool:
    """Whether any set of rays is explained better once matter may lie outside the grid too.

    A shadow on the detector's border does not tell, as an object that just fills the grid casts one too.
    """
    grid, size = sample.grid, np.array(sample.grid.shape)
    shape = np.minimum((size + 1) // 2, _TRIAL_SIDE)
    step = size / shape
    before, after = (np.minimum(np.ceil(gap / step), np.ceil(shape / 2)) for gap in (-low, high - size))
    around = cover(grid, shape + before + after, -before * step, size + after * step)
    alone, helped = (
        np.square(_project(sample, one, Solve(replace(sample, grid=one)).run()) - sample.scan.depths[:])
        for one in (cover(grid, shape), around)
    )
    return any(alone[rays].sum() > _LEAST_GAIN**2 * helped[rays].sum() for rays in ray_sets)


def survey(task: Task) -> Surroundings:
    """Look at a few views for matter outside the grid: in rays that miss it, and on the borders."""
    grid, scan, size = task.grid, task.scan, np.array(task.grid.shape)
    try:
        trajectory = scan.trajectory.flatten()
        axes, field_low, field_high, pixel_mm = find_field(trajectory)
    except UnfitTrajectoryError:
        return Surroundings.of_grid(task)
    centre, half = axes @ (field_low + field_high) / 2, (field_high - field_low) / 2
    rays = trajectory.central_rays
    spreads, directions = np.linalg.eigh(rays.T @ rays / len(rays))
    axis, is_all_round = directions[:, 0], bool(spreads[0] < 0.1 and spreads[1] > 0.25)
    along = int(np.argmax(np.abs(axis @ axes)))
    # From here on the rows are stacked along the axis, so the first and last columns are the sides.
    if np.diff(np.abs(normalise(trajectory.vectors[:, 2:]) @ axis).mean(axis=0)) < 0:
        scan, trajectory = scan.transpose(), trajectory.transpose()
    factors = list(map(ceil_div, scan.depths.shape[1:], _SAMPLED_SIDES))
    binned = scan.select(slice(None, None, ceil_div(len(rays), _SAMPLED_VIEWS))).bin(*factors, centred=True)
    depths = binned.depths[:].astype(np.float64)
    usual = np.sum(depths**2) / (np.abs(depths).sum() or 1)
    noise = task.scan.noise(weighted=False) / math.sqrt(math.prod(factors))
    in_shadow = depths > max(_LEAST_DEPTH * usual, _LEAST_SIGMAS * noise)
    edges = np.array(list(product((0, trajectory.rows - 1), (0, trajectory.columns - 1))))
    sine = np.abs(trajectory.rays_to(trajectory.points(*edges.T[..., None])) @ axis).max()
    steepest, radius = math.tan(math.asin(min(sine, 0.5**0.5))), float(np.delete(half, along).max())

    def find_bounds(widening: float) -> tuple[NDArray, NDArray]:
        """Return the box of a wider field of view, which is as tall as the rays rise in it."""
        height = half[along] - pixel_mm[along] / 2 + steepest * widening * radius
        reach = np.where(np.arange(3) == along, height, widening * half)
        indices = find_indices(centre + (reach * list(product((-1, 1), repeat=3))) @ axes.T, grid) + 0.5
        return np.floor(indices.min(axis=0) + 0.01).astype(int), np.ceil(indices.max(axis=0) - 0.01).astype(
            int
        )

    low, high = find_bounds(1.0)
    upright = np.arange(3) == 2 - np.argmax(np.abs(axis @ np.reshape(grid.orientation, (3, 3))))
    # An offset detector always has the object on its short side. A grid wider than the field holds it all.
    reaches = np.abs(np.median(trajectory.project(centre[None])[..., 1]) - edges[:2, 1])
    covered_sides = in_shadow[..., [0, -1]].mean(axis=(0, 1))[reaches > 0.9 * reaches.max()]
    is_wide = (covered_sides > _LEAST_BORDER).any() and (size < 1.1 * (high - low))[~upright].any()
    if is_wide:
        low, high = find_bounds(_WIDENING)
    low, high = np.minimum(low, 0), np.maximum(high, size)

    views = tuple(extend_rays(binned.views, cover(grid, 1, low, high), quietly=True))
    binned = Scan(depths, views, weights=binned.weights)
    # The sample is small, and on the CPU it gives every device and process the same answer.
    backend = task.backend if task.group.device.is_cpu else None
    options = replace(_TRIAL, subsets=min(_TRIAL.subsets, len(views)), backend=backend)
    sample = Task(binned, grid, options, ProcessGroup(resolve_device("cpu")))
    chords = _project(sample, cover(grid, 1), np.ones(1))
    # A binned pixel on the edge of the grid's shadow holds rays of both kinds.
    misses, hits = (ndimage.minimum_filter(rays, (1, 3, 3)) for rays in (chords == 0, chords > 0))
    has_matter = depths[in_shadow & misses].sum() > _LEAST_SHARE * depths[in_shadow].sum()
    if not has_matter:
        tall = cover(grid, 1, np.where(upright, low, 0), np.where(upright, high, size))
        leaving = in_shadow & (_project(sample, tall, np.ones(1)) > 1.05 * chords)
        ray_sets = [leaving & hits] if leaving[:, [0, -1]].mean() > _LEAST_BORDER else []
        if is_wide or depths[in_shadow & (chords == 0)].sum() > _LEAST_SHARE * depths[in_shadow].sum():
            ray_sets.append(hits)
        weights = hits * (np.float32(1) if binned.weights is None else binned.weights[:])
        sample = replace(sample, scan=replace(binned, weights=weights))
        ray_sets = [rays & (weights > 0) for rays in ray_sets]
        has_matter = bool(ray_sets) and _fits_better_around(sample, low, high, ray_sets)
    envelope = None
    if has_matter and is_wide and is_all_round:
        envelope = fit_envelope(binned, np.roll(axes, 2 - along, axis=1), centre, radius)
        wider = find_bounds(_ENVELOPE_MARGIN * envelope.reach)
        low, high = np.minimum(low, wider[0]), np.maximum(high, wider[1])
    return Surroundings(low, high, float(pixel_mm.min()), bool(has_matter), is_all_round, envelope)
