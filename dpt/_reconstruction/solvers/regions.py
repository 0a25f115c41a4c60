"""An iterative method on part of an object: a region of interest, or a slab.

A coarse pass reconstructs all that the rays cross. What it puts outside the region is projected and taken
from the measurements, and what it puts inside is the solver's start. The solver works on the region with a
margin, which takes up the coarse pass's errors and is then cut off.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import warp as wp
from numpy.typing import NDArray
from scipy import ndimage

from dpt._reconstruction.boxes import Box, sub_grid
from dpt._reconstruction.checkpoints import Checkpoint
from dpt._reconstruction.field_of_view import extend_rays
from dpt._reconstruction.images import Images, LazyImages
from dpt._reconstruction.measurements import Measurements
from dpt._reconstruction.memory import Budget, Needs
from dpt._reconstruction.method import Method, Problem, Report
from dpt._reconstruction.solvers.binning import bin_measurements
from dpt._reconstruction.solvers.subset_methods import LeastSquaresTv
from dpt._reconstruction.solvers.surroundings import Surroundings
from dpt._reconstruction.solvers.system import project_once
from dpt._runtime.buffers import to_device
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


def choose_coarsening(problem: Problem, surroundings: Surroundings, budget: Budget) -> int:
    """Return the finest coarsening at which the coarse pass is a small part of the work, and fits."""
    coarsening, most_voxels = 1, max(_COARSE_VOXELS, problem.grid.voxels / _FINE_PER_COARSE)
    while True:
        voxels = surroundings.make_grid(problem.grid, coarsening).voxels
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

    def __init__(self, problem: Problem, surroundings: Surroundings, coarsening: int) -> None:
        self.surroundings, self.grid = surroundings, surroundings.make_grid(problem.grid, coarsening)
        self.ratios = np.divide(self.grid.spacing_mm, problem.grid.spacing_mm)[::-1]
        self._blur = max(_BLUR_COARSE_VOXELS, _BLUR_FINE_VOXELS / coarsening)
        self.margins = np.ceil(_MARGIN_BLURS * self._blur * self.ratios).astype(int)
        self.views = extend_rays(problem.views, self.grid, quietly=True)
        factor = int(coarsening * min(problem.grid.spacing_mm) / surroundings.pixel_mm + 0.01)
        every = max(int(len(self.views) / (1.5 * max(self.grid.shape))), 1)
        views, measured = bin_measurements(self.views, problem.measured, every, factor, factor)
        options = replace(LeastSquaresTv.default_options(len(views)), iterations=20)
        start = None if surroundings.envelope is None else partial(surroundings.envelope.draw, self.grid)
        self._solver = LeastSquaresTv(
            Problem(views, self.grid, measured, options, problem.group, problem.backend, start)
        )

    def needs(self) -> Needs:
        return self._solver.needs(keeps_checkpoint=False)

    @cached_property
    def values(self) -> NDArray:
        return ndimage.gaussian_filter(self._solver.run(lambda *_: False, None), self._blur, mode="nearest")


def _find_windows(views: list[View], grid: GridSpec) -> tuple[NDArray, NDArray, tuple[int, ...]]:
    """Return the views that see the grid, and windows of one shape on its shadows, by first (row, column)."""
    shadows = np.array([project_box(view, grid.corners_mm) for view in views])
    whole = np.array(views[0].shape)
    # A grid that reaches behind a source may cast its shadow anywhere.
    low = np.clip(np.floor(np.nan_to_num(shadows.min(axis=1), nan=0)), 0, whole).astype(int)
    high = np.clip(np.ceil(np.nan_to_num(shadows.max(axis=1), nan=whole.max())) + 1, 0, whole).astype(int)
    seeing = np.flatnonzero((high > low).all(axis=1))
    if not seeing.size:
        seeing = np.zeros(1, int)
    shape = np.maximum((high - low)[seeing].max(axis=0), 1)
    return seeing, np.minimum(low[seeing], whole - shape), tuple(shape.tolist())


class RegionSolver(Method):
    """Runs an iterative method on one box of the problem's grid, and reads only the box's shadow."""

    def __init__(self, problem: Problem, kind: type[Method], box: Box, coarse: CoarsePass) -> None:
        super().__init__(problem)
        self._coarse, self._box = coarse, box
        starts, stops = np.array([(part.start, part.stop) for part in box]).T
        self._low = np.maximum(starts - coarse.margins, coarse.surroundings.low)
        high = np.minimum(stops + coarse.margins, coarse.surroundings.high)
        self._inner = tuple(map(slice, (starts - self._low).tolist(), (stops - self._low).tolist()))
        self._grid = sub_grid(problem.grid, tuple(map(slice, self._low.tolist(), high.tolist())))
        self._seeing, self._corners, self._shape = _find_windows(list(coarse.views), self._grid)
        self._views = [
            coarse.views[index]._resample(row, column, self._shape)
            for index, (row, column) in zip(self._seeing, self._corners, strict=True)
        ]
        self._kind = kind

    def _make_solver(self) -> Method:
        problem, measured, support = self._problem, self._problem.measured, self._problem.support
        depths = self._stack(lambda views: self._crop(measured.depths, views) - self._project_outside(views))
        counts = open_beam = weights = None
        if (all_weights := measured.weights) is not None:
            weights = self._stack(lambda views: self._crop(all_weights, views))
        if self._kind.needs_counts:
            all_counts, beam = measured.photons()
            if beam.ndim == 2:
                beam = np.broadcast_to(beam[:], all_counts.shape)
            counts = self._stack(lambda views: self._crop(all_counts, views))
            # What lies outside weakens the beam, and the counts keep their statistics.
            open_beam = self._stack(
                lambda views: self._crop(beam, views) * np.exp(-self._project_outside(views))
            )
        return self._kind(
            replace(
                problem,
                views=self._views,
                grid=self._grid,
                measured=Measurements(depths, counts, open_beam, measured.count_scale, measured, weights),
                options=replace(problem.options, subsets=self._count_subsets()),
                start=self._make_start,
                support=None if support is None else lambda: self._cut(support()),
            )
        )

    def _cut(self, values: NDArray) -> NDArray:
        """Return an array of the problem's grid on the solver's. Its faces are repeated outward."""
        ranges = zip(self._low, self._grid.shape, values.shape, strict=True)
        return values[np.ix_(*(np.clip(np.arange(low, low + size), 0, end - 1) for low, size, end in ranges))]

    def _make_start(self) -> NDArray:
        values = self._inside.numpy().reshape(self._grid.shape)
        if self._problem.start is not None:
            values = values.copy()
            values[self._inner] = self._problem.start()[self._box]
        return values

    def _count_subsets(self) -> int:
        """Keep the number of views in a subset, when only some of them see the box."""
        return max(self._problem.options.subsets * len(self._views) // len(self._problem.views), 1)

    def _stack(self, read: Callable[[slice], NDArray]) -> LazyImages:
        return LazyImages((len(self._views), *self._shape), lambda views, *part: read(views)[:, *part])

    def _crop(self, images: Images, views: slice) -> NDArray:
        (rows, columns), corners = self._shape, self._corners[views].tolist()
        windows = (
            images[view : view + 1, row : row + rows, column : column + columns]
            for view, (row, column) in zip(self._seeing[views].tolist(), corners, strict=True)
        )
        return np.concatenate(list(windows), dtype=np.float32)

    @cached_property
    def _inside(self) -> wp.array:
        """The coarse pass, interpolated to the solver's grid."""
        offsets = (self._low - self._coarse.surroundings.low + 0.5) / self._coarse.ratios - 0.5
        values = ndimage.affine_transform(
            self._coarse.values,
            np.diag(1 / self._coarse.ratios),
            offsets,
            self._grid.shape,
            order=1,
            mode="nearest",
        )
        return to_device(values, self._problem.group.device)

    def _project_outside(self, views: slice) -> NDArray:
        everything = project_once(self._problem, self._coarse.grid, self._coarse.values, self._views[views])
        return everything - project_once(self._problem, self._grid, self._inside, self._views[views])

    def needs(self, *, keeps_checkpoint: bool) -> Needs:
        fine = self._make_solver().needs(keeps_checkpoint=keeps_checkpoint)
        held = 4 * ((2 if self._problem.start else 1) * self._grid.voxels + self._coarse.grid.voxels)
        return Needs(*map(max, fine._replace(on_device=fine.on_device + held), self._coarse.needs()))

    def run(self, report: Report, checkpoint: Checkpoint | None) -> NDArray:
        def report_inner(done: int, total: int, misfit: float | None, fetch: Callable[[], NDArray]) -> bool:
            return report(done, total, misfit, lambda: fetch()[self._inner])

        # The coarse pass goes first, so that its buffers are gone before the solver takes its own.
        _ = self._inside
        values = self._make_solver().run(report_inner, checkpoint)
        del self._inside
        return np.ascontiguousarray(values[self._inner])
