"""The corrections as calls: each alone, and all that a scan needs."""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from dpt._arguments import flag, one_of
from dpt._flaws import FLAWS
from dpt._model.finding import Finding, check_names
from dpt._model.scatter import Exposure
from dpt._reconstruction.memory import Budget, Needs, parse_memory
from dpt._reconstruction.options import METHODS
from dpt._runtime.devices import DeviceLike, resolve_device
from dpt._scan import Scan, as_scan
from dpt._spectrum import Spectrum
from dpt.contracts import ContractError
from dpt.corrections._recipe import Recipe
from dpt.corrections._result import CorrectedScan
from dpt.corrections._run import Run
from dpt.geometry import View
from dpt.transport import Collimator

# The fits hold so many bytes for each value of a reduced copy, and the detector's errors for each pixel.
_FIT_BYTES, _MOST_FITTED, _IMAGE_BYTES = 200, 1 << 20, 120

Depths = ArrayLike | Scan
Views = View | Iterable[View] | None


def remove_rings(depths: Depths, views: Views = None) -> CorrectedScan:
    """Fill bad pixels from their neighbours, and remove the errors in each pixel's gain that make rings.

    The findings are "bad pixels", with their number, and "rings", with the RMS error in depth. The arguments
    are those of `correct_scan`.
    """
    return Run(as_scan(depths, views), ("bad pixels", "rings"), "cpu").finish()


def correct_drift(depths: Depths, views: Views = None) -> CorrectedScan:
    """Level a flux that drifts or flickers, so that air has a depth of 0 in every view.

    The finding is "drift", with the share by which the dimmest view falls short of the brightest. The
    arguments are those of `correct_scan`.
    """
    return Run(as_scan(depths, views), ("drift",), "cpu").finish()


def correct_hardening(depths: Depths, views: Views = None, *, device: DeviceLike = None) -> CorrectedScan:
    """Undo beam hardening, so that each material is uniform and the object keeps its mean attenuation.

    The finding is "hardening", with the share by which the deepest rays are raised against the thinnest. The
    views must be calibrated. The arguments are those of `correct_scan`.
    """
    return Run(as_scan(depths, views), ("hardening",), device).finish()


def extend_detector(depths: Depths, views: Views = None, *, device: DeviceLike = None) -> CorrectedScan:
    """Continue the rows of an object that is wider than the detector, which removes the bright rim.

    The finding is "truncation", with the share of the rows' ends that are cut off. The views must be
    calibrated. The arguments are those of `correct_scan`.
    """
    return Run(as_scan(depths, views), ("truncation",), device).finish()


def correct_scatter(
    depths: Depths,
    views: Views = None,
    spectrum: Spectrum | None = None,
    *,
    detector: str = "integrating",
    collimator: Collimator | None = None,
    grid_transmission: ArrayLike = (1.0, 1.0),
    device: DeviceLike = None,
) -> CorrectedScan:
    """Remove the scatter that Monte Carlo finds in a first reconstruction. Needs the extra `spectral`.

    The object is taken to be water and bone, and to continue beyond the field of view. The views must have
    the detector where it really was. Beam hardening stays. The finding is "scatter", with the ratio to the
    primary beam that 1% of the pixels exceed. The other arguments are those of `correct_scan`.

    Args:
        spectrum: The tube's, with all its filters. The number of photons plays no part.
        detector: "integrating" or "counting".
        collimator: A `dpt.transport.Collimator`, outside whose field the depths stay as they are. By default
            the beam covers just these images, so give it if they were cropped.
        grid_transmission: The shares of the primary beam and of the scatter that an anti-scatter grid passes.
    """
    if spectrum is None:
        raise ContractError("`spectrum` is missing; scatter is simulated for the tube's dpt.Spectrum")
    exposure = Exposure.of(spectrum, detector, collimator, grid_transmission)
    return Run(as_scan(depths, views), ("scatter",), device, Recipe(exposure=exposure)).finish()


def correct_scan(
    depths: Depths,
    views: Views = None,
    *,
    only: Iterable[str] | None = None,
    skip: Iterable[str] = (),
    recipe: Recipe | str | os.PathLike[str] | None = None,
    motion: bool = True,
    spectrum: Spectrum | None = None,
    detector: str = "integrating",
    collimator: Collimator | None = None,
    grid_transmission: ArrayLike = (1.0, 1.0),
    method: str = "fdk",
    memory: int | str | None = None,
    device: DeviceLike = None,
    callback: Callable[[Finding], None] | None = None,
) -> CorrectedScan:
    """Find and apply every correction that the data show to be needed, as `dpt reconstruct --auto` does.

    In order, the findings are "zingers" (whose size is their share of the values), "bad pixels", "rings",
    "geometry" (the axis's shift in pixels), "motion" (in pixels), "drift", "scatter", "hardening" and
    "truncation". If `dpt.calibrate` does not trust its result, the views stay as they are, with a notice.

    Args:
        depths: A scan; or optical depths, (V, rows, columns). They are not changed, and may stay on disk, as
            a memory map or an array of h5py or zarr; only a reduced copy is held in memory.
        views: One for each image, in the order in which they were taken. A scan has its own.
        only: The names of the only flaws to correct. They are taken to be there, and are not tested for.
        skip: The names of flaws to leave alone.
        recipe: The `recipe` of an earlier result, or its file. Its settings serve where none are given here,
            and so do its corrections of the scanner: the pixels, the alignment and the beam.
        motion: False is the same as skipping "motion".
        spectrum: The tube's. With it, scatter is removed, and the values become those at its mean detected
            energy. It and the next three arguments are those of `correct_scatter`.
        method: The one that will reconstruct the result. A motion that it cannot follow is left alone.
        memory: As for `dpt.reconstruct`. Too little is refused before the work.
        device: For the trial reconstructions. By default CUDA when present, else the CPU.
        callback: Gets each `Finding` as it is made.
    """
    if recipe is None or isinstance(recipe, str | os.PathLike):
        recipe = Recipe() if recipe is None else Recipe.load(recipe)
    if not isinstance(recipe, Recipe):
        raise ContractError(f"`recipe` is a {type(recipe).__name__}; a Recipe, or its file, is needed")
    skip = check_names("skip", skip) + ("motion",) * (not flag("motion", motion))
    if only is not None or skip:
        recipe = replace(recipe, only=None if only is None else check_names("only", only), skip=skip)
    if both := set(recipe.only or ()) & set(recipe.skip):
        raise ContractError(f"{min(both)!r} is in both `only` and `skip`; name it in one")
    if spectrum is not None:
        recipe = replace(recipe, exposure=Exposure.of(spectrum, detector, collimator, grid_transmission))
    elif detector != "integrating" or collimator is not None or np.any(np.not_equal(grid_transmission, 1)):
        raise ContractError("detector, collimator and grid_transmission have a meaning only with a spectrum")
    if "scatter" in (recipe.only or ()) and recipe.exposure is None:
        raise ContractError("`only` names 'scatter', which is simulated for the tube's `spectrum`; give that")
    for_fdk = one_of("method", method, METHODS) == "fdk"
    scan = as_scan(depths, views)
    budget = Budget(resolve_device("cpu"), None if memory is None else parse_memory(memory))
    needed = _FIT_BYTES * min(scan.depths.size, _MOST_FITTED) + _IMAGE_BYTES * scan.views[0].pixels
    if shortage := budget.find_shortage(Needs(needed)):
        raise ContractError(f"correcting the scan {shortage}; raise `memory`, or bin the scan")
    return Run(scan, FLAWS, device, recipe, callback, for_fdk).finish()
