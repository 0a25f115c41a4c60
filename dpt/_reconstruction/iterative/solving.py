"""Running a solver on a scan, with reports and checkpoints."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from dpt._reconstruction.checkpoints import Checkpoint
from dpt._reconstruction.memory import Needs
from dpt._reconstruction.method import OVERFLOW, Report, Task
from dpt._scan import map_images
from dpt._solvers.cgls import Cgls
from dpt._solvers.primal_dual import PrimalDual
from dpt._solvers.projector import Projector
from dpt._solvers.sart import Sart
from dpt._solvers.solver import Solver, System
from dpt.contracts import NumericalError
from dpt.geometry._vectors import normalise

# For each method: its solver, the most subsets by default, and the most iterations by default.
SOLVERS: dict[str, tuple[Callable[[System], Solver], int, int]] = {
    "cgls": (Cgls, 1, 20),
    "sart": (Sart, 24, 10),
    "tv": (PrimalDual, 12, 100),
    "poisson": (PrimalDual, 12, 100),
}
# The passes that rebuild the duals which a checkpoint lacks.
_SETTLING_PASSES = 6


def default_subsets(method: str, views: int) -> int:
    """A subset needs enough views to stand for the scan, and to outweigh its pass over the volume."""
    return max(1, min(views // 5, SOLVERS[method][1] if method in SOLVERS else 1))


def describe_system(task: Task) -> System:
    """Return the equations of a task whose regularisation is settled."""
    scan, options, photons = task.scan, task.options, None
    if options.method == "poisson":
        scale, (counts, beam) = partial(np.multiply, np.float32(scan.count_scale)), scan.photons()
        photons = map_images(scale, counts), map_images(scale, beam) if beam.ndim == 3 else scale(beam)
    # The rays turn from view to view, and the detector's axis that turns with them lies across the orbit's.
    steps = normalise(scan.trajectory.vectors[:, [3, 2]])
    rays = scan.trajectory.central_rays
    across = 1 + int(np.argmax(np.square(steps @ (rays.T @ rays)).sum(axis=(0, 2)) + np.array([0, 1e-6])))

    def prepare(views: range) -> Projector:
        return Projector(task.grid, [scan.views[view] for view in views], task.group.device, task.backend)

    factor = 1.0 if options.regularisation is None else options.regularisation
    noise = factor and scan.noise(weighted=photons is not None)
    equations = task.grid, prepare, scan.depths, scan.weights, task.priors
    return System(
        *equations, task.group, options.subsets, noise, factor, across, photons, task.exposure, task.backend
    )


class Solve:
    """The task's solver on all of the task's grid."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self._kind, _, self._most_iterations = SOLVERS[task.options.method]

    def needs(self, *, keeps_checkpoint: bool) -> Needs:
        solver = self._kind(describe_system(self.task))
        buffers = solver.layout.values()
        saving = 4 * max(size for size, _ in solver.state.values()) if keeps_checkpoint else 0
        held = sum(size * np.dtype(dtype).itemsize for size, dtype in buffers)
        return Needs(held, max(saving, solver.set_up_bytes), max(size for size, _ in buffers))

    def run(self, report: Report = lambda *_: False, checkpoint: Checkpoint | None = None) -> NDArray:
        task, asked, done = self.task, self.task.options.iterations, checkpoint.done if checkpoint else 0
        if checkpoint and not checkpoint.holds_state:
            volume = checkpoint.read("volume", task.grid.voxels).reshape(task.grid.shape)
            task = replace(task, priors=replace(task.priors, initial=lambda: volume))
        solver = self._kind(describe_system(task))
        solver.start()
        if checkpoint:
            checkpoint.resume(solver)
            if not checkpoint.holds_state and 0 < done < (asked or 0):
                for settled in range(_SETTLING_PASSES):
                    solver.iterate(settled)

        def count_total() -> int:
            remaining = solver.count_remaining(done)
            likely = self._most_iterations if remaining is None else done + remaining
            return asked or min(likely, self._most_iterations)

        while done < count_total():
            misfit, done = solver.iterate(done), done + 1
            if not math.isfinite(misfit):
                raise NumericalError(OVERFLOW)
            if checkpoint:
                checkpoint.save(solver, done, always=done == count_total())
            if task.group.total(report(done, count_total(), misfit, solver.fetch_volume)):
                if checkpoint:
                    checkpoint.save(solver, done, always=True)
                break
        if done == self._most_iterations and not asked and solver.count_remaining(done):
            logging.getLogger("dpt").info("The solver has not converged in %d passes; ask for more.", done)
        return solver.fetch_volume()
