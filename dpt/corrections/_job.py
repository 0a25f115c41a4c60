"""The corrections as calls: each alone, and all that a scan needs."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from dataclasses import fields, replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from dpt._arguments import flag
from dpt._calibration.job import calibrate
from dpt._runtime.devices import DeviceLike, resolve_device
from dpt._scan import Scan, Stack, as_scan
from dpt._spectrum import Spectrum
from dpt._version import __version__
from dpt.contracts import ContractError, ResultNotice
from dpt.corrections._drift import level_flux
from dpt.corrections._extension import is_circular
from dpt.corrections._hardening import linearise
from dpt.corrections._result import CorrectedScan
from dpt.corrections._rings import subtract_rings
from dpt.corrections._scatter import prepare_scatter
from dpt.corrections._truncation import extend_rows
from dpt.geometry import View
from dpt.transport import Collimator

Depths = ArrayLike | Scan
Views = View | Iterable[View] | None


def _run(given: Scan, *corrections: Callable[[CorrectedScan], CorrectedScan]) -> CorrectedScan:
    """Apply corrections to images whose columns are counted along the orbit, if there is one."""
    parts = {part.name: getattr(given, part.name) for part in fields(Scan)}
    scan = CorrectedScan(**parts, original=given, measured_views=given.views)
    is_sideways = is_circular(given) and given.trajectory.axis.transposed
    scan = scan.transpose() if is_sideways else scan
    for correct in corrections:
        scan = correct(scan)
    if is_sideways:
        scan = replace(scan.transpose(), padding=((0, 0), scan.padding[2], (0, 0)))
    # With a fingerprint, a run that was stopped can resume without reading the whole scan to recognise it.
    source = getattr(given.depths, "fingerprint", None)
    applied = [str(finding) for finding in scan.findings if finding.applied]
    depths = replace(Stack.of(scan.depths), fingerprint=source and f"{source} {__version__} {applied}")
    return scan.with_depths(depths) if applied else replace(scan, depths=depths)


def remove_rings(depths: Depths, views: Views = None) -> CorrectedScan:
    """Fill bad pixels from their neighbours, and remove the errors in each pixel's gain that make rings.

    The findings are "bad pixels", with their number, and "rings", with the RMS error in depth. The arguments
    are those of `correct_scan`.
    """
    return _run(as_scan(depths, views), subtract_rings)


def correct_drift(depths: Depths, views: Views = None) -> CorrectedScan:
    """Level a flux that drifts or flickers, so that air has a depth of 0 in every view.

    The finding is "drift", with the share by which the dimmest view falls short of the brightest. The
    arguments are those of `correct_scan`.
    """
    return _run(as_scan(depths, views), level_flux)


def correct_hardening(depths: Depths, views: Views = None, *, device: DeviceLike = None) -> CorrectedScan:
    """Undo beam hardening, so that each material is uniform. The views must be calibrated.

    The finding is "hardening", with the share by which the deepest rays are raised. The arguments are those
    of `correct_scan`.
    """
    return _run(as_scan(depths, views), partial(linearise, device=resolve_device(device)))


def extend_detector(depths: Depths, views: Views = None, *, device: DeviceLike = None) -> CorrectedScan:
    """Continue the rows of an object that is wider than the detector, which removes the bright rim.

    The finding is "truncation", with the share of the rows' ends that are cut off. The views must be
    calibrated. The arguments are those of `correct_scan`.
    """
    return _run(as_scan(depths, views), partial(extend_rows, device=resolve_device(device)))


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
    scan, device = as_scan(depths, views), resolve_device(device)
    subtract = prepare_scatter(scan.views[0], spectrum, detector, collimator, grid_transmission, device)
    return _run(scan, subtract)


def correct_scan(
    depths: Depths,
    views: Views = None,
    *,
    motion: bool = True,
    spectrum: Spectrum | None = None,
    detector: str = "integrating",
    collimator: Collimator | None = None,
    grid_transmission: ArrayLike = (1.0, 1.0),
    device: DeviceLike = None,
) -> CorrectedScan:
    """Find and apply every correction that the data show to be needed, as `dpt reconstruct --auto` does.

    In order, they are bad pixels, rings, the geometry, drift, beam hardening and truncation. The finding
    "geometry" has the axis's shift in pixels. If `dpt.calibrate` does not trust its result, the views stay as
    they are, with a warning.

    Args:
        depths: Optical depths, (V, rows, columns), which are not changed. They may stay on disk, as an open
            scan's, a memory map, or an array of h5py or zarr; only a reduced copy is held in memory. A scan
            may stand for the depths and the views.
        views: One for each image, in the order in which they were taken.
        motion: Whether to look for motion of the object, which takes the longest.
        spectrum: If it is given, scatter is removed after the drift. It and the next three arguments are
            those of `correct_scatter`.
        device: For the trial reconstructions. By default CUDA when present, else the CPU.
    """
    motion, device = flag("motion", motion), resolve_device(device)
    scan, scatter = as_scan(depths, views), []
    if spectrum is not None:
        scatter.append(
            prepare_scatter(scan.views[0], spectrum, detector, collimator, grid_transmission, device)
        )
    elif detector != "integrating" or collimator is not None or np.any(np.not_equal(grid_transmission, 1)):
        raise ContractError("detector, collimator and grid_transmission have a meaning only with a spectrum")
    # The detector's errors are undone first, then the source's. All but the first need the true geometry.
    return _run(
        scan,
        subtract_rings,
        partial(_correct_geometry, motion=motion, device=device),
        level_flux,
        *scatter,
        partial(linearise, device=device),
        partial(extend_rows, device=device),
    )


def _correct_geometry(scan: CorrectedScan, motion: bool, device: DeviceLike) -> CorrectedScan:
    try:
        found = calibrate(scan, motion=motion, device=device)
        reason = None if found.trusted else found.reason
    except ContractError as error:
        reason = str(error)
    if reason is not None:
        warnings.warn(ResultNotice(f"the geometry stays as it was given: {reason}"), stacklevel=4)
        return scan._add_finding("geometry", None, f"not determined; {reason}")
    text, moved = str(found).replace("\n", "\n  "), found.views != scan.views
    scan = replace(scan, views=found.views)
    if moved:
        is_sideways = is_circular(scan.original) and scan.original.trajectory.axis.transposed
        scan = replace(scan, measured_views=(scan.transpose() if is_sideways else scan).views)
    return scan._add_finding("geometry", found.axis_shift_pixels, text, applied=moved)
