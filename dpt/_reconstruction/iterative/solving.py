"""Running a solver on a scan, with reports and checkpoints."""

import math
from functools import partial

import numpy as np
from numpy.typing import NDArray

from dpt._reconstruction.checkpoints import Checkpoint
from dpt._reconstruction.memory import Needs
from dpt._reconstruction.method import OVERFLOW, Report, Task
from dpt._scan import map_images
from dpt._solvers.cgls import Cgls
from dpt._solvers.projector import Projector
from dpt._solvers.solver import Solver, System
from dpt._solvers.subset_methods import LeastSquaresTv, PoissonTv, Sart
from dpt.contracts import NumericalError

SOLVERS = {"cgls": Cgls, "sart": Sart, "tv": LeastSquaresTv, "poisson": PoissonTv}


def default_subsets(method: str, views: int) -> int:
    """A subset needs enough views to stand for the scan, and to outweigh its pass over the volume."""
    return max(1, min(views // 5, {"sart": 24, "tv": 12, "poisson": 12}.get(method, 1)))


class Solve:
    """The task's solver on all of the task's grid."""

    def __init__(self, task: Task) -> None:
        self._task = task

    def _make_solver(self) -> Solver:
        task, scan, options = self._task, self._task.scan, self._task.options
        kind, photons = SOLVERS[options.method], None
        if kind.fits_photons:
            scale, (counts, beam) = partial(np.multiply, np.float32(scan.count_scale)), scan.photons()
            photons = map_images(scale, counts), map_images(scale, beam) if beam.ndim == 3 else scale(beam)
        smoothing = options.regularisation and options.regularisation * scan.noise(weighted=kind.fits_photons)

        def prepare(views: slice) -> Projector:
            return Projector(task.grid, scan.views[views], task.group.device, task.backend)

        known = (scan.depths, scan.weights, photons, task.priors)
        return kind(System(task.grid, prepare, *known, task.group, task.backend, options.subsets, smoothing))

    def needs(self, *, keeps_checkpoint: bool) -> Needs:
        solver = self._make_solver()
        buffers = solver.declare_buffers().values()
        saving = 4 * max(size for size, _ in solver.state_layout().values()) if keeps_checkpoint else 0
        held = sum(size * np.dtype(dtype).itemsize for size, dtype in buffers)
        return Needs(held, max(saving, solver.set_up_bytes), max(size for size, _ in buffers))

    def run(self, report: Report = lambda *_: False, checkpoint: Checkpoint | None = None) -> NDArray:
        solver, iterations = self._make_solver(), self._task.options.iterations
        solver.start()
        for done in range(checkpoint.resume(solver) if checkpoint else 0, iterations):
            misfit = solver.iterate(done)
            if not math.isfinite(misfit):
                raise NumericalError(OVERFLOW)
            if checkpoint:
                checkpoint.save(solver, done + 1, always=done + 1 == iterations)
            if self._task.group.total(report(done + 1, iterations, misfit, solver.fetch_volume)):
                if checkpoint:
                    checkpoint.save(solver, done + 1, always=True)
                break
        return solver.fetch_volume()
