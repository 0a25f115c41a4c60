"""A checked reconstruction, which is cut into slabs that fit the memory and computed a box at a time."""

import hashlib
import json
import logging
import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpt._arguments import ceil_div
from dpt._reconstruction import identity
from dpt._reconstruction.boxes import Box, cut_slabs, shape_of, sub_grid, whole_box
from dpt._reconstruction.checkpoints import Checkpoint
from dpt._reconstruction.fbp.fdk import Fdk
from dpt._reconstruction.field_of_view import grid_for, require_overlap
from dpt._reconstruction.memory import Budget
from dpt._reconstruction.method import OVERFLOW, Method, Task
from dpt._reconstruction.options import Keywords, Progress, check_options
from dpt._reconstruction.placing import place_views
from dpt._reconstruction.priors import check_priors
from dpt._scan import Scan, as_scan
from dpt._solvers.group import ProcessGroup
from dpt.contracts import ContractError, NumericalError, ResultNotice, warn
from dpt.volumes import GridSpec

_log = logging.getLogger("dpt")
# The simd back projector takes this many planes at a time, on the widest processors.
_PLANE_GROUP = 16
# Thicker slabs of FDK are no faster, and a killed run would lose more.
_THICKEST_FDK_SLAB = 256
_TRIED_SLABS = 7
# Slabs leave some of the free memory to other programs and to the cache of the files.
_SLAB_SHARE_OF_FREE = 0.75


class Plan(NamedTuple):
    """How a grid is computed.

    Attributes:
        axis: That of (z, y, x) across which it is cut into slabs.
        thickness: The planes in a slab.
        coarsening: The method's.
    """

    axis: int
    thickness: int
    coarsening: int


def _prepare_method(task: Task) -> Method:
    if task.options.method == "fdk":
        return Fdk(task)
    from dpt._reconstruction.iterative.method import Iterative

    return Iterative(task)


class Reconstruction:
    """The arguments of `reconstruct`, checked. All processes make the same calls on it, but for `compute`."""

    def __init__(
        self,
        depths: Scan | ArrayLike | None,
        views: Any,
        grid: GridSpec | None,
        method: str,
        keywords: Keywords,
        group: ProcessGroup,
    ) -> None:
        if isinstance(depths, Scan) and isinstance(views, GridSpec) and grid is None:
            views, grid = None, views
        given: Callable[[str], Any] = keywords.get
        self._group, self._callback, self._checkpoint_path = group, given("callback"), given("checkpoint")
        with group.fail_together("check its input"):
            measured = {name: given(name) for name in ("counts", "open_beam", "weights")}
            scan = as_scan(depths, views, uses_masks=method != "fdk", **measured)
            self._options = check_options(method, len(scan.views), keywords)
            scan = place_views(scan, group.device)
            if method == "poisson":
                scan.photons()
            elif not isinstance(depths, Scan | None):
                scan = replace(scan, counts=None, open_beam=None)
            if not isinstance(grid, GridSpec | None):
                raise ContractError(f"grid is a {type(grid).__name__}; a GridSpec or None is needed")
            self.grid = grid or grid_for(scan.views)
            self.views = scan.views
            require_overlap(self.grid, scan.views)
            priors = check_priors(self.grid, given("initial"), given("support"), given("bounds"))
            self._task = Task(scan, self.grid, self._options, group, priors)
            self.method = _prepare_method(self._task)
            self._reported = 0
        if group.size > 1:
            self._require_one_job()

    def _describe(self, images: str, **more: object) -> identity.Job:
        """Return what decides the result, with digests of the weights and the priors that were given."""
        task, options, priors = self._task, self._options, self._task.priors
        places = {"views": identity.hash_views(task.views), "grid": identity.hash_grid(self.grid)}
        job = identity.Job({"method": options.method, "images": images, **places, **more}, task.scan)
        job.update(subsets=options.subsets, regularisation=options.regularisation)
        arrays = {"initial": priors.initial, "support": priors.support}
        job.update({name: identity.hash_images(fetch()) for name, fetch in arrays.items() if fetch})
        if task.scan.weights is not None:
            job["weights"] = identity.hash_images(task.scan.weights)
        if priors.bounds:
            job["bounds"] = str(priors.bounds)
        return job

    def describe(self) -> identity.Job:
        """Return what decides the slabs of a file. Images that offer a fingerprint are not read for it."""
        options, scan = self._options, replace(self._task.scan, weights=None)
        iterations = options.iterations or {"fdk": 1, "cgls": 20, "sart": 10}.get(options.method, 30)
        more = {"iterations": iterations, "region_of_interest": bool(self.method.coarsening)}
        return self._describe(scan.identity, filter=options.filter, **more)

    def _require_one_job(self) -> None:
        # Each machine may have its own copy of a scan on disk, so a few views stand for it.
        with self._group.fail_together("read its images"):
            options = repr(replace(self._options, memory=None, backend=None))
            job = self._describe(identity.hash_sample(self._task.scan), options=options)
        job["checkpoint"] = self._checkpoint_path is None
        digest = int.from_bytes(hashlib.sha256(json.dumps(job).encode()).digest()[:6])
        if len(set(self._group.gather(digest))) > 1:
            raise ContractError("the processes were given different images, views, grids or options")

    def _find_shortage(
        self, budget: Budget, slabs: list[Box], group: ProcessGroup, besides: int
    ) -> str | None:
        """Say what the slabs lack, if the host holds so many bytes besides."""
        is_whole = len(slabs) == 1
        for index in np.unique(np.linspace(0, len(slabs) - 1, _TRIED_SLABS).round().astype(int)):
            part = self.method.restrict(slabs[index], group)
            needs = part.needs(keeps_checkpoint=is_whole and self._checkpoint_path is not None)
            # A GPU's volumes pass through the host one at a time.
            copies = 8 * math.prod(shape_of(slabs[index])) if group.device.is_cuda else 0
            needs = needs._replace(on_host=needs.on_host + copies + besides)
            if shortage := budget.find_shortage(needs, 1.0 if is_whole else _SLAB_SHARE_OF_FREE):
                return shortage
        return None

    def _refuse(self, shortage: str, remedy: str) -> ContractError:
        size = " x ".join(map(str, self.grid.shape[::-1]))
        return ContractError(f"method {self._options.method!r} on {size} voxels {shortage}; {remedy}")

    def find_shortage_for_whole(self, besides: int = 0) -> ContractError | None:
        """Return why the processes cannot each hold the whole grid, or None if they can."""
        budget, whole = self._task.measure_budget(), whole_box(self.grid.shape)
        shortage = self._find_shortage(budget, [whole], self._group, besides)
        if not self._group.total(shortage is not None):
            return None
        return self._refuse(
            shortage or "does not fit the memory of another process",
            "use larger voxels, a smaller grid or binned images, or go slab by slab with reconstruct_to_file",
        )

    def plan_slabs(self, workers: ProcessGroup, besides: int, saved: Plan | None = None) -> Plan:
        """Return the thickest slabs that fit every process, each of which is computed by `workers`.

        A run that goes on from a `saved` plan keeps all of it that affects the result.
        """
        budget, is_exact = self._task.measure_budget(), self.method.is_exact_in_boxes
        coarsening = self.method.choose_coarsening_for_slabs()
        self.method.coarsening = saved.coarsening if saved else round(max(self._group.gather(coarsening)))
        axis = saved.axis if saved else self._slab_axis
        planes = self.grid.shape[axis]
        choices = [*range(1, min(planes, _PLANE_GROUP)), *range(_PLANE_GROUP, planes, _PLANE_GROUP), planes]
        if is_exact:
            # Processes that work alone get a slab each, if there are planes enough.
            most = _THICKEST_FDK_SLAB if workers is self._group else ceil_div(planes, self._group.size)
            choices = choices[: bisect_left(choices, min(most, _THICKEST_FDK_SLAB)) + 1]
        elif saved:
            choices = [saved.thickness]

        def find_shortage(thickness: int) -> str | None:
            return self._find_shortage(budget, cut_slabs(self.grid.shape, axis, thickness), workers, besides)

        with self._group.fail_together("fit a slab into its memory"):
            fitting = bisect_left(choices, True, key=lambda thickness: find_shortage(thickness) is not None)
            if not fitting:
                slabs = "thinnest slabs" if is_exact or not saved else "slabs that the run began with"
                remedy = "allow more memory, or use larger voxels or binned images"
                raise self._refuse(f"{find_shortage(choices[0])}, in the {slabs}", remedy)
        thickest = round(min(self._group.gather(choices[fitting - 1])))
        count = ceil_div(planes, thickest)
        if is_exact and workers is not self._group:
            count = self._group.size * ceil_div(count, self._group.size)
        # The thinnest slabs that are no more in number leave no sliver at the end.
        return Plan(axis, choices[bisect_left(choices, ceil_div(planes, count))], self.method.coarsening)

    @cached_property
    def _slab_axis(self) -> int:
        """The axis of the grid that the rays run least along, so that a slab's shadow is a narrow band."""
        rays = self._task.scan.trajectory.rays_to(self.grid.centre_mm)
        rays = np.abs(np.linalg.solve(np.reshape(self.grid.orientation, (3, 3)), rays.T))
        alignments = (rays / rays.max(axis=0)).mean(axis=1)[::-1]
        return int(np.argmin(alignments.round(2) + (np.array(self.grid.shape) == 1)))

    def settle(self, regularisation: float | None) -> float:
        """Fix the regularisation before the first box: to that of the run which goes on, if one does."""
        return self.method.settle(self._slab_axis, regularisation)

    def compute_whole(self) -> NDArray:
        """Return the whole grid, whose views the processes share. It resumes from the checkpoint."""
        checkpoint = None if self._checkpoint_path is None else self._open_checkpoint()
        if self.method.coarsening:
            _log.info("A coarse pass accounts for what the rays cross outside the grid.")
        regularisation = self.settle(checkpoint.regularisation if checkpoint else None)
        if checkpoint:
            checkpoint.coarsening, checkpoint.regularisation = self.method.coarsening, regularisation
        return self.compute(whole_box(self.grid.shape), self._group, checkpoint=checkpoint)

    def _open_checkpoint(self) -> Checkpoint:
        """Return the checkpoint. A run that goes on from it takes its coarsening."""
        path = self._checkpoint_path
        with self._group.fail_together("read its images"):
            job = self._describe(identity.hash_measured(self._task.scan))
        checkpoint = Checkpoint(path, job, self._options.iterations, self._group)
        if checkpoint.coarsening is None:
            return checkpoint
        if bool(checkpoint.coarsening) != bool(self.method.coarsening):
            if checkpoint.coarsening or self._options.region_of_interest:
                raise ContractError(
                    f"{path} is the checkpoint of a run that differs in its region_of_interest; remove it to "
                    "start again, or name another file"
                )
            text = f"the run in {path} ignores the matter outside the grid, and goes on so"
            warn(ResultNotice(f"{text}; remove the file to account for it"))
        self.method.coarsening = checkpoint.coarsening
        return checkpoint

    def compute(
        self,
        box: Box,
        workers: ProcessGroup,
        turns: tuple[int, int] = (0, 1),
        checkpoint: Checkpoint | None = None,
    ) -> NDArray:
        """Return one box in 1/mm. Progress is reported as that of one turn among several, as `turns` says."""
        grid = self.grid if box == whole_box(self.grid.shape) else sub_grid(self.grid, box)
        earlier, (turn, count) = self._reported, turns

        def report(done: int, total: int, misfit: float | None, fetch: Callable[[], NDArray]) -> bool:
            # A method that stops when it has converged takes another number of steps in each turn.
            before = earlier or turn * total
            progress = Progress(before + done, before + (count - turn) * total, misfit, fetch, grid)
            self._reported = progress.done
            answer = self._callback(progress) if self._callback else None
            # Only True stops the run: a callback may well pass on some other function's result.
            return answer is True or answer is np.True_

        values = self.method.restrict(box, workers).run(report, checkpoint)
        if not (math.isfinite(values.min()) and math.isfinite(values.max())):
            raise NumericalError(OVERFLOW)
        return values
