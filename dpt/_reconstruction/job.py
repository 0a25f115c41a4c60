"""`dpt.reconstruct`."""

import hashlib
import json
import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np
import warp as wp
from numpy.typing import ArrayLike

from dpt._arguments import ceil_div, finite_number, flag, one_of, whole_number
from dpt._reconstruction import checkpoints, memory
from dpt._reconstruction.cgls import Cgls, sums_widely
from dpt._reconstruction.fdk import FILTERS, Fdk
from dpt._reconstruction.field_of_view import grid_for, require_overlap
from dpt._reconstruction.measurements import Measurements
from dpt._reconstruction.solver import Solver
from dpt._reconstruction.subsets import OrderedSubsets, default_subsets
from dpt._reconstruction.system import Setting
from dpt._reconstruction.team import Team, joined
from dpt._runtime.devices import DeviceLike
from dpt.backends import Backend
from dpt.contracts import ContractError, NumericalError
from dpt.geometry import View
from dpt.geometry._views import as_views
from dpt.volumes import GridSpec, Volume

_DEFAULT_ITERATIONS = {"cgls": 20, "sart": 10, "tv": 30, "poisson": 30}
_OPTIONS = {
    "fdk": ("filter",),
    "cgls": ("iterations", "checkpoint"),
    "sart": ("iterations", "checkpoint", "subsets"),
    "tv": ("iterations", "checkpoint", "subsets", "regularisation"),
    "poisson": ("iterations", "checkpoint", "subsets", "regularisation"),
}
_OVERFLOW = "the reconstruction overflowed; check that the images are optical depths and lengths are mm"


@dataclass(frozen=True)
class Progress:
    """What a callback receives. `reconstruct` describes the attributes."""

    done: int
    total: int
    misfit: float | None
    _values: wp.array = field(repr=False)
    _grid: GridSpec = field(repr=False)

    def volume(self) -> Volume:
        """Return a copy of the estimate. Call it before the callback returns."""
        return Volume(np.array(self._values.numpy()).reshape(self._grid.shape), self._grid, "per_mm")


Callback = Callable[[Progress], object]


@dataclass(frozen=True)
class _Plan:
    method: str
    iterations: int
    subsets: int
    regularisation: float


def reconstruct(
    depths: ArrayLike | None,
    views: View | Iterable[View],
    grid: GridSpec | None = None,
    *,
    method: str = "fdk",
    filter: str | None = None,
    iterations: int | None = None,
    subsets: int | None = None,
    regularisation: float | None = None,
    counts: ArrayLike | None = None,
    open_beam: ArrayLike | None = None,
    callback: Callback | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    distributed: bool = False,
    device: DeviceLike = None,
    backend: Backend | str | None = None,
) -> Volume:
    """Turn projections into a volume of attenuation in 1/mm.

    Args:
        depths: Optical depths, (V, rows, columns). None takes them from `counts`.
        views: One for each image.
        grid: Where the voxels are. By default it holds the field of view, at the detector's resolution.
        method: "fdk" is filtered back projection, for a circular orbit with a cone, fan or parallel beam.
            The others serve any trajectory: "cgls" is least squares; "sart" is ordered-subset SART; "tv" is
            least squares with total variation; "poisson" is the likelihood of `counts` with total
            variation. The last three keep the volume non-negative.
        filter: For "fdk": "ramp" (the default), "shepp-logan", "cosine", "hamming" or "hann".
        iterations: Passes over all views. By default 20 for "cgls", 10 for "sart", and otherwise 30.
        subsets: For "sart", "tv" and "poisson", the steps in a pass. By default it follows the number of
            views. One subset is slowest, but converges to the exact minimum.
        regularisation: For "tv" and "poisson", a factor on the weight of total variation that the noise in
            the images suggests. The default is 1, and 0 leaves it out.
        counts: Raw counts less the dark field, (V, rows, columns). Negative counts are read as 0.
        open_beam: The counts with nothing in the beam: a number, or an array that broadcasts to `counts`.
        callback: Called after each iteration with an object that has `done`, `total`, `misfit` (1 for an
            empty volume) and the method `volume()`. Returning True ends the run there. "fdk" counts views,
            has no misfit, and cannot be ended.
        checkpoint: A file that is kept up to date. If it exists, the run resumes from it, to the result
            that an unbroken run gives. A finished run can be taken further with more `iterations`.
        distributed: Share the views among the processes of torch.distributed's default group, which is
            started if need be. Every process makes the same call and gets the whole volume.
        device: By default CUDA when present, else the CPU.
        backend: Force one back end.

    Raises:
        ContractError: For images that are not finite or do not match the views, a trajectory that "fdk"
            cannot serve, an option that the method lacks, or a job too large for the free memory.
    """
    listed = as_views("views", views)
    options = {"filter": filter, "iterations": iterations, "subsets": subsets}
    _refuse_unused(
        one_of("method", method, _OPTIONS), **options, regularisation=regularisation, checkpoint=checkpoint
    )
    if callback is not None and not callable(callback):
        raise ContractError(f"callback is a {type(callback).__name__}; a function is needed")
    if checkpoint is not None and not isinstance(checkpoint, str | os.PathLike):
        raise ContractError(f"checkpoint is a {type(checkpoint).__name__}; a path is needed")
    plan = _plan(method, len(listed), iterations, subsets, regularisation)
    window = one_of("filter", "ramp" if filter is None else filter, FILTERS)

    with joined(flag("distributed", distributed), device, backend) as team:
        with team.together("check its input"):
            measured = Measurements(listed, depths, counts, open_beam)
            images = measured.photons() if method == "poisson" else (measured.depths,)
            setting = Setting(listed, _checked_grid(grid, listed), team, backend)
            fdk = Fdk(listed, setting.grid, window) if method == "fdk" else None
            _require_memory(setting, plan, fdk, keeps_checkpoint=checkpoint is not None)
        kept = None
        if checkpoint is not None or team.size > 1:
            job: checkpoints.Job = {
                "method": method,
                "images": checkpoints.digest_of_images(*images),
                "views": checkpoints.digest_of_views(listed),
                "grid": checkpoints.digest_of_grid(setting.grid),
                "subsets": plan.subsets,
                "regularisation": plan.regularisation,
            }
            _require_one_job(team, [job, window, plan.iterations, checkpoint is None])
            if checkpoint is not None:
                kept = checkpoints.Checkpoint(checkpoint, job, plan.iterations, team)
        if fdk is not None:
            result = _back_project(fdk, measured, setting, callback)
        else:
            result = _solve(_solver(setting, measured, plan), setting, plan.iterations, callback, kept)
    values = result.numpy().reshape(setting.grid.shape)
    if not (math.isfinite(values.min()) and math.isfinite(values.max())):
        raise NumericalError(_OVERFLOW)
    return Volume(values, setting.grid, "per_mm")


def _refuse_unused(method: str, **options: object) -> None:
    for name, value in options.items():
        if value is not None and name not in _OPTIONS[method]:
            takers = ", ".join(repr(other) for other, known in _OPTIONS.items() if name in known)
            raise ContractError(f"method {method!r} takes no {name}; it is an option of {takers}")


def _plan(
    method: str, views: int, iterations: int | None, subsets: int | None, regularisation: float | None
) -> _Plan:
    if iterations is None:
        iterations = _DEFAULT_ITERATIONS.get(method, 1)
    if subsets is None:
        subsets = default_subsets(method, views) if "subsets" in _OPTIONS[method] else 1
    if regularisation is None:
        regularisation = float("regularisation" in _OPTIONS[method])
    if finite_number("regularisation", regularisation) < 0:
        raise ContractError(f"regularisation is {regularisation}; a factor that is not negative is needed")
    counts = whole_number("iterations", iterations), whole_number("subsets", subsets, most=views)
    return _Plan(method, *counts, float(regularisation))


def _checked_grid(grid: GridSpec | None, views: tuple[View, ...]) -> GridSpec:
    if grid is None:
        return grid_for(views)
    if not isinstance(grid, GridSpec):
        raise ContractError(f"grid is a {type(grid).__name__}; a GridSpec or None is needed")
    require_overlap(grid, views)
    return grid


def _require_memory(setting: Setting, plan: _Plan, fdk: Fdk | None, *, keeps_checkpoint: bool) -> None:
    device, voxels = setting.team.device, setting.grid.voxels
    views, pixels = len(setting.views), setting.views[0].pixels
    # A GPU's volumes pass through the host one at a time.
    on_host = 8 * voxels if device.is_cuda else 0
    if fdk is not None:
        on_device = 4 * voxels + fdk.batch_bytes
        on_host += fdk.filter_bytes + (fdk.batch_bytes if device.is_cuda else 0)
    else:
        rays = ceil_div(views, setting.team.size) * pixels
        on_device = memory.solver_bytes(
            plan.method,
            voxels,
            rays,
            plan.subsets,
            regularised=plan.regularisation > 0,
            wide_sums=sums_widely(setting.team),
        )
        if keeps_checkpoint:
            on_host += 4 * max(voxels, views * pixels if plan.method == "cgls" else 0)
    size = " x ".join(map(str, setting.grid.shape[::-1]))
    memory.require_memory(f"method {plan.method!r} on {size} voxels", device, on_device, on_host)


def _require_one_job(team: Team, description: object) -> None:
    mine = np.frombuffer(hashlib.sha256(json.dumps(description).encode()).digest(), np.uint8).astype(float)
    if team.total(not np.array_equal(team.summed(mine.copy()), team.size * mine)):
        raise ContractError("the processes were given different images, views, grids or options")


def _back_project(fdk: Fdk, measured: Measurements, setting: Setting, callback: Callback | None) -> wp.array:
    team = setting.team
    volume = wp.zeros(setting.grid.voxels, dtype=wp.float32, device=team.device)
    share = range(team.rank, len(setting.views), team.size)
    for done in fdk.add_views(measured.depths, share, setting.backend, volume):
        if callback is not None:
            callback(Progress(done, len(share), None, volume, setting.grid))
    team.add_up(volume)
    return volume


def _solver(setting: Setting, measured: Measurements, plan: _Plan) -> Solver:
    if plan.method == "cgls":
        return Cgls(setting, measured.depths)
    return OrderedSubsets(setting, measured, plan.method, plan.subsets, plan.regularisation)


def _solve(
    solver: Solver,
    setting: Setting,
    iterations: int,
    callback: Callback | None,
    checkpoint: checkpoints.Checkpoint | None,
) -> wp.array:
    for done in range(checkpoint.resume(solver) if checkpoint else 0, iterations):
        misfit = solver.iterate(done)
        if not math.isfinite(misfit):
            raise NumericalError(_OVERFLOW)
        if checkpoint:
            checkpoint.keep(solver, done + 1, always=done + 1 == iterations)
        answer = (
            callback(Progress(done + 1, iterations, misfit, solver.volume, setting.grid))
            if callback
            else None
        )
        # Only True stops the run: a callback may well pass on some other function's result.
        if setting.team.total(answer is True or answer is np.True_):
            if checkpoint:
                checkpoint.keep(solver, done + 1, always=True)
            break
    return solver.volume
