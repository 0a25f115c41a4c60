"""`dpt.reconstruct`."""

from __future__ import annotations

import hashlib
import json
import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np
import warp as wp
from numpy.typing import ArrayLike

from dpt._arguments import flag
from dpt._reconstruction import checkpoints, memory
from dpt._reconstruction.field_of_view import grid_for, require_overlap
from dpt._reconstruction.measurements import Measurements
from dpt._reconstruction.method import OVERFLOW, Problem
from dpt._reconstruction.methods import METHODS, check_options
from dpt._reconstruction.processes import ProcessGroup, join_group
from dpt._runtime.devices import DeviceLike
from dpt.backends import Backend
from dpt.contracts import ContractError, NumericalError
from dpt.geometry import View
from dpt.geometry._views import as_views
from dpt.volumes import GridSpec, Volume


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
    callback: Callable[[Progress], object] | None = None,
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
    given = {"filter": filter, "iterations": iterations, "subsets": subsets, "regularisation": regularisation}
    options = check_options(method, len(listed), **given, checkpoint=checkpoint)
    if callback is not None and not callable(callback):
        raise ContractError(f"callback is a {type(callback).__name__}; a function is needed")
    if checkpoint is not None and not isinstance(checkpoint, str | os.PathLike):
        raise ContractError(f"checkpoint is a {type(checkpoint).__name__}; a path is needed")

    def report(done: int, total: int, misfit: float | None, values: wp.array) -> bool:
        answer = callback(Progress(done, total, misfit, values, problem.grid)) if callback else None
        # Only True stops the run: a callback may well pass on some other function's result.
        return answer is True or answer is np.True_

    with join_group(flag("distributed", distributed), device, backend) as group:
        with group.fail_together("check its input"):
            measured = Measurements(listed, depths, counts, open_beam)
            images = measured.photons() if METHODS[method].needs_counts else (measured.depths,)
            grid = _check_grid(grid, listed)
            problem = Problem(listed, grid, measured, options, group, backend)
            runner = METHODS[method](problem)
            on_device, on_host = runner.needs(keeps_checkpoint=checkpoint is not None)
            # A GPU's volumes pass through the host one at a time.
            on_host += 8 * grid.voxels if group.device.is_cuda else 0
            size = " x ".join(map(str, grid.shape[::-1]))
            memory.require_memory(f"method {method!r} on {size} voxels", group.device, on_device, on_host)
        kept = None
        if checkpoint is not None or group.size > 1:
            job: checkpoints.Job = {
                "method": method,
                "images": checkpoints.hash_images(*images),
                "views": checkpoints.hash_views(listed),
                "grid": checkpoints.hash_grid(grid),
                "subsets": options.subsets,
                "regularisation": options.regularisation,
            }
            _require_one_job(group, [job, options.filter, options.iterations, checkpoint is None])
            if checkpoint is not None:
                kept = checkpoints.Checkpoint(checkpoint, job, options.iterations, group)
        values = runner.run(report, kept).numpy().reshape(grid.shape)
    if not (math.isfinite(values.min()) and math.isfinite(values.max())):
        raise NumericalError(OVERFLOW)
    return Volume(values, grid, "per_mm")


def _check_grid(grid: GridSpec | None, views: tuple[View, ...]) -> GridSpec:
    if grid is None:
        return grid_for(views)
    if not isinstance(grid, GridSpec):
        raise ContractError(f"grid is a {type(grid).__name__}; a GridSpec or None is needed")
    require_overlap(grid, views)
    return grid


def _require_one_job(group: ProcessGroup, description: object) -> None:
    mine = np.frombuffer(hashlib.sha256(json.dumps(description).encode()).digest(), np.uint8).astype(float)
    if group.total(not np.array_equal(group.sum_on_host(mine.copy()), group.size * mine)):
        raise ContractError("the processes were given different images, views, grids or options")
