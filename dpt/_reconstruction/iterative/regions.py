"""An iterative method on part of an object: a region of interest, or a slab.

A coarse pass reconstructs all that the rays cross. What it puts outside the region is projected and taken
from the measurements, and what it puts inside is the solver's start. The solver works on the region with a
margin, which takes up the coarse pass's errors and is then cut off.
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from dpt._reconstruction.boxes import Box, sub_grid
from dpt._reconstruction.checkpoints import Checkpoint
from dpt._reconstruction.field_of_view import extend_rays
from dpt._reconstruction.iterative.solving import Solve, default_subsets
from dpt._reconstruction.iterative.surroundings import Surroundings, survey
from dpt._reconstruction.memory import Needs
from dpt._reconstruction.method import Method, Options, Part, Report, Task
from dpt._scan import Images, Scan, Stack
from dpt._solvers.group import ProcessGroup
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


class Iterative(Method):
    """An iterative method. It looks at the scan for what lies outside the grid when it is made."""

    is_exact_in_boxes = False

    def __init__(self, task: Task) -> None:
        task = replace(task, scan=replace(task.scan, views=tuple(extend_rays(task.views, task.grid))))
        super().__init__(task)
        self._surroundings = Surroundings.of_grid(task)
        self._coarse_passes: dict[tuple[int, int], CoarsePass] = {}
        is_region, support = task.options.region_of_interest, task.priors.support
        if (support is None or _touches_faces(support())) if is_region is None else is_region:
            found = survey(task)
            if is_region or (found.has_matter and found.is_all_round):
                self._surroundings, self.coarsening = found, choose_coarsening(task, found)
                if found.envelope and task.group.rank == 0:
                    logging.getLogger("dpt").info(
                        "The object is wider than the detector, so the level of the result rests on an "
                        "estimate of its outline."
                    )
            else:
                found.warn_if_ignored()

    def choose_coarsening_for_slabs(self) -> int:
        return self.coarsening or choose_coarsening(self._task, self._surroundings)

    def restrict(self, box: Box, group: ProcessGroup) -> Part:
        task, key = replace(self._task, group=group), (self.coarsening, group.size)
        if not self.coarsening:
            return Solve(task)
        if key not in self._coarse_passes:
            self._coarse_passes[key] = CoarsePass(task, self._surroundings, self.coarsening)
        return Region(task, box, self._coarse_passes[key])


def _touches_faces(support: NDArray[np.bool_]) -> bool:
    """Whether the object may go on outside the grid. A single slice has no faces above and below."""
    return any(support.take([0, -1], axis).any() for axis in range(3) if support.shape[axis] > 1)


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
        self.surroundings, self.grid = surroundings, surroundings.make_grid(task.grid, coarsening)
        self.ratios = np.divide(self.grid.spacing_mm, task.grid.spacing_mm)[::-1]
        self._blur = max(_BLUR_COARSE_VOXELS, _BLUR_FINE_VOXELS / coarsening)
        self.margins = np.ceil(_MARGIN_BLURS * self._blur * self.ratios).astype(int)
        self.views = extend_rays(task.views, self.grid, quietly=True)
        factor = int(coarsening * min(task.grid.spacing_mm) / surroundings.pixel_mm + 0.01)
        every = max(int(len(self.views) / (1.5 * max(self.grid.shape))), 1)
        scan = replace(task.scan, views=tuple(self.views), counts=None, open_beam=None)
        scan = scan.select(slice(None, None, every)).bin(factor, factor, centred=True)
        options = Options("tv", "ramp", 20, default_subsets("tv", len(scan.views)), 1.0, backend=task.backend)
        initial = None if surroundings.envelope is None else partial(surroundings.envelope.draw, self.grid)
        self.solve = Solve(Task(scan, self.grid, options, task.group, Priors(initial)))

    @cached_property
    def values(self) -> NDArray:
        return ndimage.gaussian_filter(self.solve.run(), self._blur, mode="nearest")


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


class Region:
    """Runs an iterative method on one box of the task's grid, and reads only the box's shadow."""

    def __init__(self, task: Task, box: Box, coarse: CoarsePass) -> None:
        self._task, self._coarse, self._box = task, coarse, box
        starts, stops = np.array([(part.start, part.stop) for part in box]).T
        self._low = np.maximum(starts - coarse.margins, coarse.surroundings.low)
        high = np.minimum(stops + coarse.margins, coarse.surroundings.high)
        self._inner = tuple(map(slice, (starts - self._low).tolist(), (stops - self._low).tolist()))
        self._grid = sub_grid(task.grid, tuple(map(slice, self._low.tolist(), high.tolist())))
        self._seeing, self._corners, self._shape = _find_windows(list(coarse.views), self._grid)
        self._views = [
            coarse.views[index]._resample(row, column, self._shape)
            for index, (row, column) in zip(self._seeing, self._corners, strict=True)
        ]

    def _make_solve(self) -> Solve:
        task, whole, support = self._task, self._task.scan, self._task.priors.support

        def crop(images: Images) -> Stack:
            return self._stack(partial(self._crop, images))

        depths = self._stack(lambda views: self._crop(whole.depths, views) - self._project_outside(views))
        weights = None if whole.weights is None else crop(whole.weights)
        scan = Scan(depths, tuple(self._views), weights=weights, count_scale=whole.count_scale, source=whole)
        if task.options.method == "poisson":
            counts, beam = whole.photons()
            beam = beam if beam.ndim == 3 else np.broadcast_to(beam[:], counts.shape)
            # What lies outside weakens the beam, and the counts keep their statistics.
            weakened = self._stack(
                lambda views: self._crop(beam, views) * np.exp(-self._project_outside(views))
            )
            scan = replace(scan, counts=crop(counts), open_beam=weakened)
        # A subset keeps its number of views, when only some of them see the box.
        subsets = max(task.options.subsets * len(self._views) // len(task.views), 1)
        priors = Priors(self._make_initial, support and (lambda: self._cut(support())), task.priors.bounds)
        return Solve(Task(scan, self._grid, replace(task.options, subsets=subsets), task.group, priors))

    def _cut(self, values: NDArray) -> NDArray:
        """Return an array of the task's grid on the solver's. Its faces are repeated outward."""
        ranges = zip(self._low, self._grid.shape, values.shape, strict=True)
        return values[np.ix_(*(np.clip(np.arange(low, low + size), 0, end - 1) for low, size, end in ranges))]

    def _make_initial(self) -> NDArray:
        values = self._inside
        if (initial := self._task.priors.initial) is not None:
            values = values.copy()
            values[self._inner] = initial()[self._box]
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
        offsets = (self._low - self._coarse.surroundings.low + 0.5) / self._coarse.ratios - 0.5
        scales, shape = np.diag(1 / self._coarse.ratios), self._grid.shape
        return ndimage.affine_transform(self._coarse.values, scales, offsets, shape, order=1, mode="nearest")

    def _project_outside(self, views: slice) -> NDArray:
        where = self._views[views], self._task.group.device, self._task.backend
        everything = Projector(self._coarse.grid, *where).apply(self._coarse.values)
        return everything - Projector(self._grid, *where).apply(self._inside)

    def needs(self, *, keeps_checkpoint: bool) -> Needs:
        fine = self._make_solve().needs(keeps_checkpoint=keeps_checkpoint)
        held = 4 * ((2 if self._task.priors.initial else 1) * self._grid.voxels + self._coarse.grid.voxels)
        coarse = self._coarse.solve.needs(keeps_checkpoint=False)
        return Needs(*map(max, fine._replace(on_device=fine.on_device + held), coarse))

    def run(self, report: Report, checkpoint: Checkpoint | None) -> NDArray:
        def report_inner(done: int, total: int, misfit: float | None, fetch: Callable[[], NDArray]) -> bool:
            return report(done, total, misfit, lambda: fetch()[self._inner])

        # The coarse pass goes first, so that its buffers are gone before the solver takes its own.
        _ = self._inside
        values = self._make_solve().run(report_inner, checkpoint)
        del self._inside
        return np.ascontiguousarray(values[self._inner])
