"""A checked reconstruction, which is cut into slabs that fit the memory and computed a box at a time."""

import hashlib
import json
import logging
import math
import os
import warnings
from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpt._arguments import ceil_div, flag
from dpt._reconstruction import checkpoints
from dpt._reconstruction.boxes import Box, cut_slabs, shape_of, sub_grid, whole_box
from dpt._reconstruction.fbp.fdk import Fdk
from dpt._reconstruction.field_of_view import extend_rays, grid_for, require_overlap
from dpt._reconstruction.measurements import check_measurements
from dpt._reconstruction.memory import Budget, parse_memory
from dpt._reconstruction.method import OVERFLOW, Method, Problem
from dpt._reconstruction.methods import METHODS, check_options
from dpt._reconstruction.processes import ProcessGroup
from dpt._reconstruction.solvers.priors import check_priors, touches_faces
from dpt._reconstruction.solvers.regions import CoarsePass, RegionSolver, choose_coarsening
from dpt._reconstruction.solvers.surroundings import Surroundings, survey
from dpt.backends import Backend
from dpt.contracts import ContractError, NumericalError
from dpt.geometry import View
from dpt.geometry._views import as_views
from dpt.volumes import GridSpec, Volume

_log = logging.getLogger("dpt")
# The simd back projector takes this many planes at a time, on the widest processors.
_PLANE_GROUP = 16
# Thicker slabs of FDK are no faster, and a killed run would lose more.
_THICKEST_FDK_SLAB = 256
_TRIED_SLABS = 7
# Slabs leave some of the free memory to other programs and to the cache of the files.
_SLAB_SHARE_OF_FREE = 0.75


@dataclass(frozen=True)
class Progress:
    """What the callback of a reconstruction receives.

    Attributes:
        done: The views or the iterations that are done, counted over all slabs.
        total: Those of the whole run.
        misfit: The root of the data term, as a share of an empty volume's; None for "fdk".
    """

    done: int
    total: int
    misfit: float | None
    _fetch: Callable[[], NDArray] = field(repr=False)
    _grid: GridSpec = field(repr=False)

    def volume(self) -> Volume:
        """Return a copy of the estimate, or of the current slab's. Call it before the callback returns."""
        return Volume(np.array(self._fetch()), self._grid, "per_mm")


class Plan(NamedTuple):
    """How a grid is computed.

    Attributes:
        axis: That of (z, y, x) across which it is cut into slabs.
        thickness: The planes in a slab.
        coarsening: How many times coarser the pass is that tells a solver what lies outside a slab or the
            grid; 0 for no such pass.
    """

    axis: int
    thickness: int
    coarsening: int


class Reconstruction:
    """The arguments of `reconstruct`, checked. All processes make the same calls on it, but for `compute`."""

    def __init__(
        self,
        depths: ArrayLike | None,
        views: View | Iterable[View],
        grid: GridSpec | None,
        group: ProcessGroup,
        *,
        method: str,
        counts: ArrayLike | None,
        open_beam: ArrayLike | None,
        callback: Callable[[Progress], object] | None,
        memory: int | str | None,
        backend: Backend | str | None,
        **options: Any,
    ) -> None:
        self._group, self._name, self._callback = group, method, callback
        self._checkpoint_path, self._is_region = options["checkpoint"], options["region_of_interest"]
        with group.fail_together("check its input"):
            self._views = as_views("views", views)
            checked = check_options(method, len(self._views), **options)
            if callback is not None and not callable(callback):
                raise ContractError(f"callback is a {type(callback).__name__}; a function is needed")
            if not isinstance(self._checkpoint_path, str | os.PathLike | None):
                raise ContractError(
                    f"checkpoint is a {type(self._checkpoint_path).__name__}; a path is needed"
                )
            if self._is_region is not None:
                self._is_region = flag("region_of_interest", self._is_region)
            self._limit = None if memory is None else parse_memory(memory)
            uses_masks = "weights" in METHODS[method].takes
            measured = check_measurements(
                self._views, depths, counts, open_beam, options["weights"], uses_masks=uses_masks
            )
            self._images = measured.photons() if METHODS[method].needs_counts else (measured.depths,)
            if not isinstance(grid, GridSpec | None):
                raise ContractError(f"grid is a {type(grid).__name__}; a GridSpec or None is needed")
            self.grid = grid or grid_for(self._views)
            require_overlap(self.grid, self._views)
            priors = check_priors(self.grid, options["initial"], options["support"], options["bounds"])
            self._problem = Problem(self._views, self.grid, measured, checked, group, backend, *priors)
            # FDK is exact in any box. The other methods need to know what lies outside it.
            self._fdk = Fdk(self._problem) if METHODS[method] is Fdk else None
            if self._fdk is None:
                self._problem = replace(self._problem, views=extend_rays(self._views, self.grid))
            self._coarse_passes: dict[tuple[int, int], CoarsePass] = {}
            self._surroundings, self._coarsening = self._survey()
        if group.size > 1:
            self._require_one_job()

    @property
    def has_exact_slabs(self) -> bool:
        """Whether slabs give the very result of the whole grid."""
        return self._fdk is not None

    def _survey(self) -> tuple[Surroundings, int]:
        """Return what a coarse pass must cover, and its coarsening if the whole grid needs one."""
        support = self._problem.support
        may_reach_out = support is None or touches_faces(support())
        if self._fdk is None and (may_reach_out if self._is_region is None else self._is_region):
            found = survey(self._problem)
            if self._is_region or (found.has_matter and found.is_all_round):
                if found.envelope and self._group.rank == 0:
                    _log.info(
                        "The object is wider than the detector, so the level of the result rests on an "
                        "estimate of its outline."
                    )
                return found, choose_coarsening(self._problem, found, self._measure_budget())
            found.warn_if_ignored()
        return Surroundings.of_grid(self._problem), 0

    def _measure_budget(self) -> Budget:
        return Budget(self._group.device, self._limit)

    def _describe(self, images: str) -> dict[str, str | int | float]:
        return {
            "method": self._name,
            "images": images,
            "views": checkpoints.hash_views(self._views),
            "grid": checkpoints.hash_grid(self.grid),
            **asdict(self._problem.options),
            **self._priors,
        }

    @cached_property
    def _priors(self) -> dict[str, str]:
        """Digests of the weights and of what is known of the volume, for those that were given."""
        problem = self._problem
        arrays = {"initial": problem.start, "support": problem.support}
        digests = {name: checkpoints.hash_images(fetch()) for name, fetch in arrays.items() if fetch}
        if problem.measured.weights is not None:
            digests["weights"] = checkpoints.hash_images(problem.measured.weights)
        return {**digests, "bounds": str(problem.bounds)} if problem.bounds else digests

    def describe(self) -> dict[str, str | int | float]:
        """Return all that decides the result. Images that offer a fingerprint are not read for it."""
        images = (
            getattr(stack, "fingerprint", None) or checkpoints.hash_images(stack) for stack in self._images
        )
        return {**self._describe(" ".join(images)), "region_of_interest": bool(self._coarsening)}

    def _require_one_job(self) -> None:
        # Each machine may have its own copy of a scan on disk, so a few views stand for it.
        stride = ceil_div(len(self._views), 4)
        with self._group.fail_together("read its images"):
            samples = (
                stack[view : view + 1]
                for stack in self._images
                for view in range(0, len(stack), 1 if isinstance(stack, np.ndarray) else stride)
            )
            job = [
                self._describe(checkpoints.hash_images(*samples)),
                self._checkpoint_path is None,
                self._is_region,
            ]
        digest = int.from_bytes(hashlib.sha256(json.dumps(job).encode()).digest()[:6])
        if len(set(self._group.gather(digest))) > 1:
            raise ContractError("the processes were given different images, views, grids or options")

    def _make_method(self, box: Box, coarsening: int, group: ProcessGroup) -> Method:
        if self._fdk is not None:
            return self._fdk.restrict(box, group)
        problem = replace(self._problem, group=group)
        if not coarsening:
            return METHODS[self._name](problem)
        if (coarsening, group.size) not in self._coarse_passes:
            self._coarse_passes[coarsening, group.size] = CoarsePass(problem, self._surroundings, coarsening)
        return RegionSolver(problem, METHODS[self._name], box, self._coarse_passes[coarsening, group.size])

    def _find_shortage(self, budget: Budget, plan: Plan, group: ProcessGroup, besides: int) -> str | None:
        """Say what the plan lacks, if the host holds so many bytes besides."""
        slabs = cut_slabs(self.grid.shape, plan.axis, plan.thickness)
        is_whole = len(slabs) == 1
        for index in np.unique(np.linspace(0, len(slabs) - 1, _TRIED_SLABS).round().astype(int)):
            method = self._make_method(slabs[index], plan.coarsening, group)
            needs = method.needs(keeps_checkpoint=is_whole and self._checkpoint_path is not None)
            # A GPU's volumes pass through the host one at a time.
            copies = 8 * math.prod(shape_of(slabs[index])) if group.device.is_cuda else 0
            needs = needs._replace(on_host=needs.on_host + copies + besides)
            if shortage := budget.find_shortage(needs, 1.0 if is_whole else _SLAB_SHARE_OF_FREE):
                return shortage
        return None

    def _refuse(self, shortage: str, remedy: str) -> ContractError:
        size = " x ".join(map(str, self.grid.shape[::-1]))
        return ContractError(f"method {self._name!r} on {size} voxels {shortage}; {remedy}")

    def find_shortage_for_whole(self, besides: int = 0) -> ContractError | None:
        """Return why the processes cannot each hold the whole grid, or None if they can."""
        plan = Plan(0, self.grid.shape[0], self._coarsening)
        shortage = self._find_shortage(self._measure_budget(), plan, self._group, besides)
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
        with self._group.fail_together("fit a slab into its memory"):
            budget = self._measure_budget()
            coarsening = 0
            if self._fdk is None:
                coarsening = self._coarsening or choose_coarsening(self._problem, self._surroundings, budget)
        coarsening = saved.coarsening if saved else round(max(self._group.gather(coarsening)))
        axis = saved.axis if saved else self._slab_axis
        planes = self.grid.shape[axis]
        choices = [*range(1, min(planes, _PLANE_GROUP)), *range(_PLANE_GROUP, planes, _PLANE_GROUP), planes]
        if self._fdk is not None:
            # Processes that work alone get a slab each, if there are planes enough.
            most = _THICKEST_FDK_SLAB if workers is self._group else ceil_div(planes, self._group.size)
            choices = choices[: bisect_left(choices, min(most, _THICKEST_FDK_SLAB)) + 1]
        elif saved:
            choices = [saved.thickness]

        def find_shortage(thickness: int) -> str | None:
            return self._find_shortage(budget, Plan(axis, thickness, coarsening), workers, besides)

        with self._group.fail_together("fit a slab into its memory"):
            fitting = bisect_left(choices, True, key=lambda thickness: find_shortage(thickness) is not None)
            if not fitting:
                slabs = (
                    "the slabs that the run began with" if saved and not self._fdk else "the thinnest slabs"
                )
                raise self._refuse(
                    f"{find_shortage(choices[0])}, in {slabs}",
                    "allow more memory, or use larger voxels or binned images",
                )
        thickest = round(min(self._group.gather(choices[fitting - 1])))
        count = ceil_div(planes, thickest)
        if self._fdk is not None and workers is not self._group:
            count = self._group.size * ceil_div(count, self._group.size)
        # The thinnest slabs that are no more in number leave no sliver at the end.
        return Plan(axis, choices[bisect_left(choices, ceil_div(planes, count))], coarsening)

    @cached_property
    def _slab_axis(self) -> int:
        """The axis of the grid that the rays run least along, so that a slab's shadow is a narrow band."""
        views = self._views[:: ceil_div(len(self._views), 32)]
        # Points along a ray share a pixel, so the ray's direction is the one in which the image stands still.
        steps = self.grid.centre_mm + np.vstack([np.zeros(3), self.grid.affine[:3, :3].T])
        images = np.nan_to_num([view.project(steps) for view in views])
        moves = images[:, 1:] - images[:, :1]
        rays = np.abs(np.cross(moves[:, :, 0], moves[:, :, 1])) * self.grid.spacing_mm
        alignments = (rays / np.maximum(rays.max(axis=1, keepdims=True), 1e-300)).mean(axis=0)[::-1]
        return int(np.argmin(alignments.round(2) + (np.array(self.grid.shape) == 1)))

    def compute_whole(self) -> NDArray:
        """Return the whole grid, whose views the processes share. It resumes from the checkpoint."""
        checkpoint, coarsening = None, self._coarsening
        if self._checkpoint_path is not None:
            with self._group.fail_together("read its images"):
                job = self._describe(checkpoints.hash_images(*self._images))
            del job["filter"], job["iterations"]
            checkpoint = checkpoints.Checkpoint(
                self._checkpoint_path, job, self._problem.options.iterations, self._group
            )
            coarsening = self._agree_with(checkpoint)
            checkpoint.coarsening = coarsening
        if coarsening:
            _log.info("A coarse pass accounts for what the rays cross outside the grid.")
        return self.compute(whole_box(self.grid.shape), coarsening, self._group, checkpoint=checkpoint)

    def _agree_with(self, checkpoint: checkpoints.Checkpoint) -> int:
        """Return the coarsening of a run that goes on from the checkpoint."""
        if checkpoint.coarsening is None:
            return self._coarsening
        if bool(checkpoint.coarsening) != bool(self._coarsening):
            if checkpoint.coarsening or self._is_region:
                raise ContractError(
                    f"{self._checkpoint_path} is the checkpoint of a run that differs in its "
                    "region_of_interest; remove it to start again, or name another file"
                )
            warnings.warn(
                f"the run in {self._checkpoint_path} ignores the matter outside the grid, and goes on so; "
                "remove the file to account for it",
                stacklevel=2,
            )
        return checkpoint.coarsening

    def compute(
        self,
        box: Box,
        coarsening: int,
        workers: ProcessGroup,
        *,
        turn: int = 0,
        turns: int = 1,
        checkpoint: checkpoints.Checkpoint | None = None,
    ) -> NDArray:
        """Return one box in 1/mm. Progress is reported as that of one `turn` among `turns`."""
        grid = self.grid if box == whole_box(self.grid.shape) else sub_grid(self.grid, box)

        def report(done: int, total: int, misfit: float | None, fetch: Callable[[], NDArray]) -> bool:
            progress = Progress(turn * total + done, turns * total, misfit, fetch, grid)
            answer = self._callback(progress) if self._callback else None
            # Only True stops the run: a callback may well pass on some other function's result.
            return answer is True or answer is np.True_

        values = self._make_method(box, coarsening, workers).run(report, checkpoint)
        if not (math.isfinite(values.min()) and math.isfinite(values.max())):
            raise NumericalError(OVERFLOW)
        return values
