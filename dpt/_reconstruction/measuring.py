"""`dpt.measure`: the mean of a region, with its standard error."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import ndimage

from dpt._arguments import Floats, instance_of
from dpt._reconstruction.boxes import sub_grid, whole_box, widen
from dpt._reconstruction.field_of_view import require_overlap
from dpt._reconstruction.iterative.held_out import find_blur
from dpt._reconstruction.iterative.method import Iterative
from dpt._reconstruction.iterative.regions import measure_slant
from dpt._reconstruction.memory import Needs
from dpt._reconstruction.method import Options, Task
from dpt._reconstruction.placing import place_views
from dpt._reconstruction.priors import check_priors
from dpt._runtime.devices import DeviceLike, resolve_device
from dpt._scan import Scan, as_scan
from dpt._solvers.gauss_newton import LargeBlock, dot, solve_step
from dpt._solvers.group import ProcessGroup
from dpt._solvers.projector import Projector
from dpt.contracts import ContractError, ResultNotice, warn
from dpt.volumes import Volume

_STEPS = 25
# In voxels squared. Voxels blur a projection by between nothing and twice this more than a detector does.
_BLUR = 1 / 12
# Voxels also misstate a mean by about this share.
_MODEL_ERROR = 1e-3
# The share of a region's smoothed mask that no sum of the rays gives, as on a short arc.
_MOST_UNSEEN = 0.2
_WIDE = "the object is wider than the detector, so the means share an error that their standard errors lack"
_UNSEEN = "the views do not determine every region's mean, so some standard errors are widened"
_NOISE_LEVELS, _NOISE_SAMPLES = 8, 1 << 20


@dataclass(frozen=True, eq=False)
class RegionMeans:
    """What `measure` found, each (K,).

    Attributes:
        mean: In 1/mm.
        standard_error: One sigma, likewise.
        labels: Each region's label, or its index among the masks.
    """

    mean: Floats
    standard_error: Floats
    labels: NDArray


def _estimate_variances(scan: Scan, predicted: NDArray) -> tuple[NDArray, float]:
    """Return each depth's variance, from the images' fourth differences, and its log's slope in depth."""
    scales = np.float32(1) if scan.counts is None else 1 / scan.photons()[1][:]
    kept = np.ones(predicted.shape, bool) if scan.weights is None else scan.weights[:] > 0
    axis = 1 + int(np.argmax(predicted.shape[1:]))
    differences = ndimage.correlate1d(scan.depths[:], [1, -4, 6, -4, 1], axis, np.float32, "mirror")
    usable = np.flatnonzero(ndimage.minimum_filter1d(kept, 5, axis) & (differences != 0))
    usable = usable[:: len(usable) // _NOISE_SAMPLES | 1]
    squares, depths = (differences**2 / scales).flat[usable], predicted.flat[usable]
    groups = [group for group in np.array_split(np.argsort(depths), _NOISE_LEVELS) if group.size]
    # The median ignores edges. It is 0.455 times a normal square's mean, and the differences gain 70 times.
    levels = np.array(
        [(np.median(depths[group]), np.median(squares[group]) / (70 * 0.455)) for group in groups]
        or [(0, 1e-12)]
    )
    depths, logarithms = levels[:, 0], np.log(levels[:, 1])
    # The slope is 1 for the noise of photons, and 0 for noise that is the same everywhere.
    slope = 1.0
    if scan.counts is None:
        centred = depths - depths.mean()
        slope = float(np.clip(centred @ logarithms / (centred @ centred or 1), 0, 1))
    offsets = np.interp(predicted, depths, logarithms - slope * depths)
    return (scales * np.exp(offsets + slope * np.minimum(predicted, 30))).astype(np.float32), slope


def measure(
    scan: Scan, volume: Volume, regions: ArrayLike | Volume, *, device: DeviceLike = None
) -> RegionMeans:
    """Estimate the true mean attenuation of regions, free of the bias that a prior leaves in a volume.

    A region's mean is a weighted sum of the rays' depths. The weights with the least noise are found by least
    squares, and the same sum of what the volume leaves unexplained is added to its mean.

    Args:
        scan: What the volume was reconstructed from, with the same corrections.
        volume: By any method.
        regions: Booleans (K, nz, ny, nx), or one mask; or labels (nz, ny, nx), in which 0 is no region.
        device: By default CUDA when present, else the CPU.
    """
    grid, group = instance_of("volume", volume, Volume).grid, ProcessGroup(resolve_device(device))
    scan = place_views(as_scan(instance_of("scan", scan, Scan), uses_masks=True), group.device)
    if isinstance(regions, Volume) and not np.allclose(regions.grid.affine, grid.affine, atol=1e-3):
        raise ContractError("regions lies on another grid than volume; resample it")
    given = np.asarray(regions.values if isinstance(regions, Volume) else regions)
    is_masks = given.dtype == bool
    if given.shape[is_masks * (given.ndim == 4) :] != grid.shape or (not is_masks and np.any(given % 1)):
        raise ContractError(
            f"regions has shape {given.shape} and type {given.dtype}; booleans or whole labels of shape "
            f"{grid.shape} are needed, or a stack of such booleans"
        )
    given = given.reshape(-1, *grid.shape)
    labels = np.arange(len(given)) if is_masks else np.setdiff1d(given, 0).astype(int)
    if not labels.size or not (filled := given.any(axis=(1, 2, 3))).all():
        raise ContractError(f"region {np.argmin(filled) if labels.size else 0} is empty; each needs a voxel")
    require_overlap(grid, scan.views)
    options = Options("tv" if scan.counts is None else "poisson")
    whole = Task(scan, grid, options, group, check_priors(grid, volume, None, None))
    if shortage := whole.measure_budget().find_shortage(Needs(4 * (6 * grid.voxels + 11 * scan.depths.size))):
        raise ContractError(f"measuring {shortage}; use binned images, or a volume of part of the object")
    # If matter lies outside the grid, this task has a margin, and images from which that matter is taken.
    part = (method := Iterative(whole)).restrict_whole()
    if method.surroundings.envelope:
        warn(ResultNotice(_WIDE))
    task, inner = part.task, getattr(part, "inner", whole_box(grid.shape))
    assert task.priors.initial
    values = task.priors.initial()
    predicted = Projector(task.grid, task.views, group.device).apply(values)
    variances, slope = _estimate_variances(task.scan, predicted)
    blur = _BLUR * find_blur(predicted, task.grid, method.surroundings.pixel_mm)
    roots = (task.scan.weights is None or task.scan.weights[:] > 0) / np.sqrt(variances)
    # On average, the logarithm of a count is too low by half its variance.
    residuals = task.scan.depths[:] - (predicted - blur) - slope * np.minimum(variances, 1) / 2
    results = []
    for label in labels:
        share = np.zeros(task.grid.shape, np.float32)
        share[inner] = given[label] if is_masks else given[0] == label
        results.append(_measure_region(task, share, values, roots, residuals, blur))
    means, errors = np.transpose(results)
    return RegionMeans(means, errors, labels)


def _measure_region(
    task: Task, mask: NDArray, values: NDArray, roots: NDArray, residuals: NDArray, blur: NDArray
) -> tuple[float, float]:
    """Return a mask's mean and its standard error. `roots` give the residuals unit variance."""
    # Only the voxels matter that share rays with the region.
    (box,) = ndimage.find_objects(mask.astype(np.uint8))
    box = widen(box, measure_slant(task, box) + 2, mask.shape)
    projector = Projector(sub_grid(task.grid, box), task.views, task.group.device)
    mask, scale = mask[box], float(roots.max())
    weighted = roots / scale
    block = LargeBlock(
        np.zeros_like(roots),
        lambda rays: projector.transpose(weighted * rays),
        lambda voxels: weighted * projector.apply(voxels),
        np.zeros_like,
    )
    step = solve_step(mask, large=block, iterations=_STEPS)
    size, weights = float(mask.sum(dtype=np.float64)), step.values * weighted
    terms, values = (weights * residuals).sum(axis=(1, 2), dtype=np.float64), values[box]
    # The views' scatter also shows noise that a detector's blur has spread over pixels.
    noise = max(float(np.linalg.norm(step.values)) / scale, float(np.linalg.norm(np.diff(terms))) / 2**0.5)
    # What the rays leave of the mask is read from the volume, with its grain.
    curvatures = ndimage.laplace(values, mode="nearest")
    grain = float(np.median(np.abs(curvatures[mask > 0]))) / 3 * float(np.linalg.norm(step.residuals))
    errors = [noise, grain, dot(weights, blur), _MODEL_ERROR * dot(mask, values)]
    unseen, seen = (np.linalg.norm(ndimage.gaussian_filter(each, 2)) for each in (step.residuals, mask))
    if unseen > _MOST_UNSEEN * seen:
        errors.append(size * float(unseen / seen) ** 2 * float(values.std()))
        warn(ResultNotice(_UNSEEN))
    return (float(np.sum(mask * values, dtype=np.float64)) + terms.sum()) / size, math.hypot(*errors) / size
