"""Rings that are too broad for the mean of the views to tell them from the object.

In a slice, a column's ring passes through the points where its rays come nearest to the axis. Where the
material is uniform along those, the slope across them is the ring's. A half turn gives each side of the
detector half a ring of its own, while an object that is round about the axis is the same on both.
"""

from functools import partial

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from dpt._arguments import ceil_div
from dpt._model.alignment import find_open_sides, is_circular
from dpt._model.statistics import estimate_noise
from dpt._model.trials import Trial, suits_fdk
from dpt._reconstruction.axis import match_axis, slide_detectors
from dpt._scan import Scan
from dpt._solvers.evidence import weigh_predictions
from dpt.geometry._vectors import across, dots

_VIEWS, _ROWS, _COLUMNS, _FEWEST_COLUMNS, _SECTORS, _ZONES = 240, 16, 160, 64, 8, 4
# A band of rows is no lower than the width over this number, as a broad error is no lower either.
_BANDS_ACROSS = 32
# What is broader than a blur over this share of the width is shading, as from hardening, and no ring.
_BROADEST = 0.08
# A material is uniform where it varies only by noise, or by this share of the object's attenuation.
_UNEVEN = 0.01
# A circle says little if under this share of it lies in uniform material.
_LEAST_UNIFORM = 0.1
# The least RMS contrast that shows, as shares of the object's attenuation and of the noise.
_FAINTEST, _FAINTEST_IN_NOISE = 0.007, 0.25


def _sample_circles(scan: Scan) -> tuple[NDArray, NDArray, float] | None:
    """Return a half turn's slices where the rays are nearest the axis, (V, rows, columns).

    Also return the columns' signed radii in voxels, and the angle between views.
    """
    match = match_axis(scan)[1]
    views = slide_detectors(scan.trajectory, match.shift * match.is_found)
    needed = np.pi + np.ptp(views.fan_edges()) * (not views.parallel) + views.arc.step / 2
    half = Scan(scan.depths, tuple(views)).select(views.arc.order[views.arc.angles < needed])
    if not suits_fdk(views := half.trajectory):
        return None
    pixels, trial = views.points(*np.indices(views.shape)[..., None]), Trial(half, (1, 1, 1), "cpu")
    level = across(rays := views.rays_to(pixels), views.axis.direction)
    nearest = pixels - rays * (dots(pixels - views.axis.centre, level) / dots(level, level))[..., None]
    radii = np.median(dots(nearest[0] - views.axis.centre, views.sideways), axis=1) / views.pixel_mm[0]
    values = trial.sample(trial.reconstruct(trial.depths), nearest) * views.pixel_mm[0]
    return np.moveaxis(values, -1, 0), radii, views.arc.step


def find_broad_errors(scan: Scan) -> NDArray | float:
    """Return the depth that each pixel adds to every view, (rows, columns), or 0 if the scan shows none."""
    views, (_, height, width) = scan.trajectory, scan.depths.shape
    bands = min(_ROWS, ceil_div(_BANDS_ACROSS * height, width))
    is_served = width >= _FEWEST_COLUMNS and is_circular(views) and find_open_sides(views).all()
    if not is_served or (sampled := _sample_circles(scan.shrink(_VIEWS, bands, _COLUMNS))) is None:
        return 0.0
    circles, radii, step = sampled
    sizes, mirrored = np.abs(radii), np.abs(radii + radii[:, None]).argmin(axis=1)
    usual = np.square(circles).sum() / (np.abs(circles).sum() + 1e-30)
    smooth = ndimage.gaussian_filter(circles, (1, 0, 1))
    along = np.gradient(smooth, axis=0) / (step * np.maximum(sizes, 1))
    roughness = ndimage.gaussian_filter(along**2 + (circles - smooth) ** 2, (2, 0, 1.5))
    noise = min(estimate_noise(circles[::2], axis) for axis in (0, 2))
    least = max(noise, _UNEVEN * usual, 1e-15) ** 2
    weights, starts = (1 + roughness / least) ** -2, np.arange(_SECTORS) * len(circles) // _SECTORS
    sectors = np.add.reduceat([weights, weights * np.gradient(circles, axis=2)], starts, 1) / len(circles)
    whole = sectors.sum(axis=1, keepdims=True)
    blur = partial(ndimage.gaussian_filter1d, sigma=_BROADEST * len(radii))

    def integrate(shares: NDArray, sums: NDArray, *, lopsided: bool) -> NDArray:
        slopes = sums / (shares + 1e-30)
        if lopsided:
            slopes, shares = (slopes + slopes[..., mirrored]) / 2, np.minimum(shares, shares[..., mirrored])
        slopes -= blur(shares * slopes) / (blur(shares) + 1e-30)
        slopes *= shares**2 / (shares**2 + _LEAST_UNIFORM**2)
        return (levels := slopes.cumsum(axis=-1) - slopes / 2) - blur(levels)

    rings = integrate(*whole, lopsided=False)[0]
    own, others = (integrate(*part, lopsided=True) for part in (_SECTORS * sectors, whole - sectors))
    zones = np.eye(_ZONES)[(_ZONES * sizes / (sizes.max() + 1)).astype(int)]
    evidence = weigh_predictions(*np.sum([own * others, others**2], axis=2) @ zones)
    # Errors of the detector are as often lopsided as not, so a far larger round part is the object.
    least = max(_FAINTEST * usual, _FAINTEST_IN_NOISE * noise, rings.std() / 3)
    if not evidence.is_shown or others.std() < least:
        return 0.0
    # Each half ring stands for a whole one on its own side of the detector.
    outer, inner = (np.maximum(sizes[:, None] + side, sizes) ** 2 - radii**2 for side in (0.5, -0.5))
    errors = rings @ (2 * (np.sqrt(outer) - np.sqrt(inner)) * (np.outer(radii, radii) > 0))
    factors = ceil_div(height, bands), ceil_div(width, _COLUMNS)
    return enlarge(errors - blur(errors), factors, (height, width))


def enlarge(binned: NDArray, factors: tuple[int, int], shape: tuple[int, ...]) -> NDArray:
    """Interpolate a binned image onto the detector's pixels."""
    enlarged = ndimage.zoom(binned.astype(np.float32), factors, mode="nearest", grid_mode=True)
    return np.pad(enlarged, np.c_[(0, 0), np.subtract(shape, enlarged.shape)], "edge")
