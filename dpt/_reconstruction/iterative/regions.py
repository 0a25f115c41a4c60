"""An iterative method on part of an object: a region of interest, or a slab.

A coarse pass reconstructs all that the rays cross. What it puts outside the region is projected and taken
from the measurements, and what it puts inside is the solver's start. The solver works on the region with a
margin, which takes up the coarse pass's errors and is then cut off.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from dpt._arguments import ceil_div
from dpt._reconstruction.boxes import Box, cover, resample, sub_grid, widen
from dpt._reconstruction.checkpoints import Checkpoint
from dpt._reconstruction.field_of_view import extend_rays
from dpt._reconstruction.iterative.solving import Solve, default_subsets
from dpt._reconstruction.iterative.surroundings import Surroundings
from dpt._reconstruction.memory import Needs
from dpt._reconstruction.method import Options, Report, Task
from dpt._scan import Images, Scan, Stack
from dpt._solvers.projector import Projector
from dpt._solvers.solver import Priors
from dpt.geometry import View
from dpt.geometry._placement import project_box
from dpt.volumes import GridSpec

# A coarse grid draws an edge as a staircase, whose projections would streak the region. So it is blurred,
# by a Gaussian whose sigma is the larger of these.
_BLUR_COARSE_VOXELS, _BLUR_FINE_VOXELS = 0.8, 1.0
_MARGIN_BLURS = 2.5
# The coarse pass may have this many voxels, or one for every so many of a large grid's.
_COARSE_VOXELS, _FINE_PER_COARSE = 1 << 20, 64
_COARSE_BYTES_PER_VOXEL = 64
_FEW_VIEWS = 32


def choose_coarsening(task: Task, surroundings: Surroundings) -> int:
    """Return the finest coarsening at which the coarse pass is a small part of the work, and fits."""
    coarsening, most_voxels = 1, max(_COARSE_VOXELS, task.grid.voxels / _FINE_PER_COARSE)
    budget = task.measure_budget()
    while True:
        voxels = surroundings.make_grid(task.grid, coarsening).voxels
        # Its images are about as large as its volume, and its solver holds several of each.
        needs = Needs(_COARSE_BYTES_PER_VOXEL * voxels, 0, 2 * voxels)
        if voxels <= _COARSE_VOXELS or (voxels <= most_voxels and budget.find_shortage(needs) is None):
            return coarsening
        coarsening += max(coarsening // 8, 1)


class CoarsePass:
    """The whole object on coarse voxels, from binned images. It is computed when it is first used.

    Attributes:
        ratios: The sides of its voxels along z, y and x, in fine voxels.
        margins: The fine voxels that a region needs beyond its faces, likewise.
    """

    def __init__(self, task: Task, surroundings: Surroundings, coarsening: int) -> None:
        self._task = task
        self.surroundings, self.grid = surroundings, surroundings.make_grid(task.grid, coarsening)
        self.ratios = np.divide(self.grid.spacing_mm, task.grid.spacing_mm)[::-1]
        self._blur = max(_BLUR_COARSE_VOXELS, _BLUR_FINE_VOXELS / coarsening)
        self.margins = np.ceil(_MARGIN_BLURS * self._blur * self.ratios).astype(int)
        self.views = extend_rays(task.views, self.grid, quietly=True)
        binning = int(coarsening * min(task.grid.spacing_mm) / surroundings.pixel_mm + 0.01)
        every = max(int(len(self.views) / (1.5 * max(self.grid.shape))), 1)
        scan = replace(task.scan, views=tuple(self.views), counts=None, open_beam=None)
        scan = scan.select(slice(None, None, every)).bin(binning, binning, centred=True)
        # The data leave a wide object's level open, and total variation would pull it from the envelope's.
        passes, factor = (10, 1.0) if surroundings.envelope is None else (6, 0.0)
        subsets = default_subsets("tv", len(scan.views))
        options = Options("tv", "ramp", passes, subsets, factor, backend=task.backend)
        initial = None if surroundings.envelope is None else partial(surroundings.envelope.draw, self.grid)
        self.solve = Solve(Task(scan, self.grid, options, task.group, Priors(initial)))

    @cached_property
    def values(self) -> NDArray:
        return ndimage.gaussian_filter(self.solve.run(), self._blur, mode="nearest")

    @cached_property
    def exposure(self) -> float:
        """That of the whole fine grid, from a few views."""
        task, scan, size = self._task, self._task.scan, np.array(self._task.grid.shape)
        inside = np.ones((1, 1, 1), bool)
        if task.priors.support:
            inside = task.priors.support()[tuple(slice(side // 128, None, side // 64 + 1) for side in size)]
        grid, total = cover(task.grid, inside.shape), 0.0
        views = range(0, len(scan.views), ceil_div(len(scan.views), _FEW_VIEWS))
        for view in views:
            terms = Projector(grid, [scan.views[view]], task.group.device, task.backend).apply(inside)[0]
            if task.options.method == "poisson":
                terms *= np.maximum(scan.count_scale * scan.photons()[0][view], 1)
            total += float(np.sum(terms * (1 if scan.weights is None else scan.weights[view])))
        return total * len(scan.views) / len(views) / max(task.grid.voxels * float(inside.mean()), 1)


def _find_windows(views: list[View], grid: GridSpec) -> tuple[NDArray, NDArray, tuple[int, ...]]:
    """Return the views that see the grid, and windows of one shape on its shadows, by first (row, column)."""
    shadows = np.array([project_box(view, grid.corners_mm) for view in views])
    whole = np.array(views[0].shape)
    # A grid that reaches behind a source may cast its shadow anywhere.
    low = np.clip(np.floor(np.nan_to_num(shadows.min(axis=1), nan=0)), 0, whole).astype(int)
    high = np.clip(np.ceil(np.nan_to_num(shadows.max(axis=1), nan=whole.max())) + 1, 0, whole).astype(int)
    seeing = np.flatnonzero(sees) if (sees := (high > low).all(axis=1)).any() else np.zeros(1, int)
    shape = np.maximum((high - low)[seeing].max(axis=0), 1)
    return seeing, np.minimum(low[seeing], whole - shape), tuple(shape.tolist())


def measure_slant(task: Task, box: Box) -> NDArray:
    """Return how many voxels along z, y and x the rays through a box advance as they cross the grid."""
    views, size = task.scan.trajectory[:: ceil_div(len(task.views), _FEW_VIEWS)], np.array(task.grid.shape)
    corners = sub_grid(task.grid, box).corners_mm[:, None]
    pixels = np.nan_to_num(views.project(corners[:, 0]).swapaxes(0, 1)).clip(0, np.subtract(views.shape, 1))
    rays = views.rays_to(views.points(pixels[..., 0], pixels[..., 1]))
    shares = np.abs(rays @ np.linalg.inv(task.grid.affine[:3, :3]).T)[..., ::-1] / size
    return np.ceil(size * (shares / shares.max(axis=-1, keepdims=True)).max(axis=(0, 1))).astype(int)


class Region:
    """Runs an iterative method on one box of the task's grid, and reads only the box's shadow."""

    def __init__(self, task: Task, box: Box, coarse: CoarsePass, *, starts_empty: bool = False) -> None:
        self._task, self._coarse, self._box, self._starts_empty = task, coarse, box, starts_empty
        # A method that stops early needs the whole of each ray that crosses the box at a slant.
        slant = measure_slant(task, box) * (task.options.method in ("cgls", "sart"))
        starts, stops = np.array([(part.start, part.stop) for part in widen(box, slant, task.grid.shape)]).T
        low = np.maximum(starts - coarse.margins, coarse.surroundings.low)
        high = np.minimum(stops + coarse.margins, coarse.surroundings.high)
        self.inner = tuple(slice(part.start - at, part.stop - at) for part, at in zip(box, low, strict=True))
        self._grid = sub_grid(task.grid, tuple(map(slice, low.tolist(), high.tolist())))
        self._seeing, self._corners, self._shape = _find_windows(list(coarse.views), self._grid)
        self._views = [
            coarse.views[index]._resample(row, column, self._shape)
            for index, (row, column) in zip(self._seeing, self._corners, strict=True)
        ]

    @property
    def task(self) -> Task:
        """The task on the box with its margin, with what lies outside taken from the images."""
        task, whole, support = self._task, self._task.scan, self._task.priors.support

        depths = self._stack(lambda views: self._crop(whole.depths, views) - self._project_outside(views))
        weights = None if whole.weights is None else self._stack(partial(self._crop, whole.weights))
        scan = Scan(depths, tuple(self._views), weights=weights, count_scale=whole.count_scale, source=whole)
        if task.options.method == "poisson":
            counts, beam = whole.photons()
            beam = beam if beam.ndim == 3 else np.broadcast_to(beam[:], counts.shape)
            # What lies outside weakens the beam, and the counts keep their statistics.
            weakened = self._stack(
                lambda views: self._crop(beam, views) * np.exp(-self._project_outside(views))
            )
            scan = replace(scan, counts=self._stack(partial(self._crop, counts)), open_beam=weakened)
        # A subset keeps its number of views, when only some of them see the box.
        subsets = max(task.options.subsets * len(self._views) // len(task.views), 1)
        priors = Priors(self._make_initial, support and (lambda: self._cut(support())), task.priors.bounds)
        exposure = None if task.options.regularisation == 0 else self._coarse.exposure
        return Task(scan, self._grid, replace(task.options, subsets=subsets), task.group, priors, exposure)

    def _cut(self, values: NDArray) -> NDArray:
        """Return an array of the task's grid on the solver's. Its faces are repeated outward."""
        return resample(values, self._task.grid, self._grid, order=0)

    def _make_initial(self) -> NDArray:
        initial = self._task.priors.initial
        if self._starts_empty:
            return self._cut(initial()) if initial else np.zeros((), np.float32)
        if initial is None:
            return self._inside
        values = self._inside.copy()
        values[self.inner] = initial()[self._box]
        return values

    def _stack(self, read: Callable[[slice], NDArray]) -> Stack:
        return Stack((len(self._views), *self._shape), lambda views, *part: read(views)[:, *part])

    def _crop(self, images: Images, views: slice) -> NDArray:
        (rows, columns), corners = self._shape, self._corners[views].tolist()
        windows = (
            images[view : view + 1, row : row + rows, column : column + columns]
            for view, (row, column) in zip(self._seeing[views].tolist(), corners, strict=True)
        )
        return np.concatenate(list(windows), dtype=np.float32)

    @cached_property
    def _inside(self) -> NDArray:
        """The coarse pass, interpolated to the solver's grid."""
        return resample(self._coarse.values, self._coarse.grid, self._grid)

    def _project_outside(self, views: slice) -> NDArray:
        where = self._views[views], self._task.group.device, self._task.backend
        grids = self._coarse.grid, self._grid
        everything = Projector(grids[0], *where).apply(self._coarse.values)
        inside = Projector(grids[1], *where).apply(self._inside)
        whole_chords, chords = (Projector(cover(grid, 1), *where).apply(np.ones(1)) for grid in grids)
        # For a ray that never leaves the box, the difference is only that of the two interpolations.
        return (everything - inside) * (whole_chords > 1.001 * chords)

    def needs(self, *, keeps_checkpoint: bool) -> Needs:
        fine = Solve(self.task).needs(keeps_checkpoint=keeps_checkpoint)
        held = 4 * ((2 if self._task.priors.initial else 1) * self._grid.voxels + self._coarse.grid.voxels)
        coarse = self._coarse.solve.needs(keeps_checkpoint=False)
        return Needs(*map(max, fine._replace(on_device=fine.on_device + held), coarse))

    def run(self, report: Report, checkpoint: Checkpoint | None) -> NDArray:
        def report_inner(done: int, total: int, misfit: float | None, fetch: Callable[[], NDArray]) -> bool:
            return report(done, total, misfit, lambda: fetch()[self.inner])

        # The coarse pass goes first, so that its buffers are gone before the solver takes its own.
        _ = self._inside
        values = Solve(self.task).run(report_inner, checkpoint)
        del self._inside
        return np.ascontiguousarray(values[self.inner])
