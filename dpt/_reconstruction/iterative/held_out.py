"""Choosing the weight of total variation by how well the volume predicts views that it was not fitted to."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import scipy.fft
from numpy.typing import NDArray
from scipy import ndimage

from dpt._reconstruction.iterative.solving import default_subsets, describe_system
from dpt._reconstruction.method import Task
from dpt._solvers.primal_dual import PrimalDual
from dpt._solvers.projector import Projector
from dpt.volumes import GridSpec

_HELD_EVERY = 8
# One solver runs through the factors, which are powers of two. Each starts from the volume of the one before.
_FIRST_POWER, _POWERS = 2, range(-4, 6)
_FIRST_PASSES, _LATER_PASSES = 4, 2
# The variance, in voxels squared, of the blur that voxels add to a projection: that of a voxel's box, and
# that of the linear interpolation.
_VOXEL_BLUR = 1 / 12 + 1 / 6


def find_blur(images: NDArray, grid: GridSpec, pixel_mm: float) -> NDArray:
    """Return what a blur whose variance is a voxel squared adds to images, to first order."""
    return (min(grid.spacing_mm) / pixel_mm) ** 2 / 2 * ndimage.laplace(images, mode="nearest", axes=(1, 2))


def _prepare_score(task: Task, held: slice, pixel_mm: float) -> Callable[[NDArray], float]:
    """Return a measure of a volume's error, up to a constant, from the held-out views.

    It is the squared residual through the ramp filter, which by Parseval's theorem weights each frequency as
    the volume's own squared error does. The voxels' blur is undone first, or a volume that rings at its edges
    would seem better than the true one.
    """
    scan, across = task.scan.select(held), describe_system(task).across
    projector, depths = Projector(task.grid, scan.views, task.group.device, task.backend), scan.depths[:]
    weights = np.float32(1) if scan.weights is None else scan.weights[:]
    if task.options.method == "poisson":
        # Rays that are starved of photons would add only noise.
        counts = np.maximum(scan.photons()[0][:], 0)
        weights = weights * np.minimum(counts / (0.1 * float(np.median(counts)) or 1), 1)
    roots, ramp = np.sqrt(weights), np.arange(depths.shape[across]) + 0.5

    def score(volume: NDArray) -> float:
        predicted = projector.apply(volume)
        predicted -= _VOXEL_BLUR * find_blur(predicted, task.grid, pixel_mm)
        spectra = scipy.fft.dct(np.moveaxis(roots * (predicted - depths), across, -1))
        return float(np.square(spectra).sum(axis=(0, 1), dtype=np.float64) @ ramp)

    return score


def choose_regularisation(task: Task, pixel_mm: float) -> float:
    """Return the factor that predicts every eighth view best, when the volume is fitted to the others."""
    views, held = np.arange(len(task.views)), slice(_HELD_EVERY // 2, None, _HELD_EVERY)
    if len(views) < _HELD_EVERY:
        return 1.0
    scan = task.scan.select(np.delete(views, held))
    options = replace(task.options, subsets=default_subsets("tv", len(scan.views)), regularisation=1.0)
    exposure = task.exposure and task.exposure * len(scan.views) / len(views)
    solver = PrimalDual(describe_system(replace(task, scan=scan, options=options, exposure=exposure)))
    score, power, done = _prepare_score(task, held, pixel_mm), _FIRST_POWER, 0
    scores: dict[int, float] = {}
    # With few views the solver is slower, and a factor would seem better for being tried later.
    patience = 2 if 2 * len(views) < max(task.grid.shape) else 1
    solver.start()
    while power in _POWERS and power not in scores:
        solver.change_regularisation(2.0**power)
        for _ in range(patience * (_LATER_PASSES if scores else _FIRST_PASSES)):
            solver.iterate(done := done + 1)
        scores[power] = score(solver.fetch_volume())
        best = min(scores, key=scores.__getitem__)
        power = best - 1 if best - 1 not in scores else best + 1
    if not {best - 1, best + 1} <= scores.keys():
        return 2.0**best
    below, middle, above = (scores[best + step] for step in (-1, 0, 1))
    shift = (below - above) / (2 * (below - 2 * middle + above) or math.inf)
    return 2.0 ** (best + shift) if math.isfinite(shift) else 1.0
