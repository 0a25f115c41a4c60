"""Finding where the rotation axis falls on the detector, from rays that were measured twice."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dpt._arguments import ceil_div
from dpt._reconstruction.opposite_rays import NEGLIGIBLE_PIXELS, SIGMAS, Match, OppositeRays, find_stripes
from dpt._scan import Scan, Stack, as_scan
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.geometry._trajectory import Trajectory

_SEARCHED_COLUMNS = 128
_LEAST_TILT = np.sin(np.radians(5))
_AVERAGED_VIEWS, _CENTROID_VIEWS = 180, 48
# An object is cut off if its mass, or the depth at the detector's sides, varies by this share.
_MOST_RIM = 0.1


@dataclass(frozen=True)
class RotationAxis:
    """What `find_axis` found.

    Attributes:
        column: Where the axis falls, counted from the centre of the first pixel. It is a row if the
            axis runs along the rows.
        shift_pixels: `column`, less where the given views had the axis.
        views: The views, with each detector slid in its plane, or along its arc, to agree.
        is_significant: Whether the images clearly fit it better than the given axis.
    """

    column: float
    shift_pixels: float
    views: tuple[View, ...] = field(repr=False)
    is_significant: bool = True


def slide_detectors(views: Trajectory, shift: float) -> Trajectory:
    """Return the views whose axis falls so many columns higher."""
    return views.crop(-shift, 0) if views.axis.transposed else views.crop(0, -shift)


def _search(images: Stack, views: Trajectory, reach: float, **options: Any) -> Match:
    """Match without the stripes. They may be a wire or a tube's walls, so they count where they fit."""
    rays = OppositeRays(images, views, is_raw=True, **options)
    match = rays.search(reach)
    if not rays.had_stripes:
        return match
    whole = OppositeRays(images, views, **options).search(reach)
    do_fit = abs(whole.shift - match.shift) < 1 and whole.agreement > match.agreement - 0.01
    return whole if do_fit else match


def match_axis(scan: Scan) -> tuple[float, Match]:
    """Return the column at which views that go round have their axis, and where opposite rays put it."""
    views, images, axis = scan.trajectory, Stack.of(scan.depths), scan.trajectory.axis
    side, circles, is_level = 1 - axis.transposed, views.split_circles(), True
    if circles is None or len(circles) > 1:
        # Of a helix or of stacks, take the views that see one height.
        height = views.shape[1 - side] * views.pixel_mm[side]
        kept = circles[len(circles) // 2] if circles else np.flatnonzero(np.abs(views.heights) < height / 2)
        lift = views.heights[kept].mean() - views.heights.mean() if circles else 0
        axis = replace(axis, centre=axis.centre + lift * axis.direction)
        views, images, is_level = views[kept], images.select(kept), bool(circles)
    elif np.abs(views.rays_to(axis.centre) @ axis.direction).min() > _LEAST_TILT and views.arc.is_full:
        # In laminography no ray is measured twice, but the mean of a turn is its own mirror image.
        some = images.select(views.arc.order[:: ceil_div(len(views), _AVERAGED_VIEWS)])
        mean = sum(block.sum(axis=0) for _, block in some.blocks()) / len(some)
        images = Stack.of(np.broadcast_to(mean, images.shape))
    options: dict[str, Any] = {"whole_height": views.parallel} if is_level else {"most_rows": 3}
    views, factor = replace(views, pinned_axis=axis), ceil_div(views.shape[side], _SEARCHED_COLUMNS)
    column = float(np.median(views.image_of(axis.centre)[side]))
    binning = (1, factor)[:: 1 if side else -1]
    coarse = _search(images.bin(*binning), views.bin(*binning), np.inf, **options)
    # Near the given axis, the close search starts from it, and so tells how much better its own place is.
    shift = factor * coarse.shift if abs(coarse.shift) > 2 else 0
    match = _search(images, slide_detectors(views, shift), 3 * factor, **options)
    significance = coarse.significance if shift else match.significance
    match = replace(match, shift=shift + match.shift, significance=significance)
    # Half a turn is closed by extrapolating a view. Its error in columns grows as the square of the motion.
    doubt = (views.arc.step * views.shape[side] / 16) ** 2
    if views.parallel and abs(views.arc.length - np.pi) < views.arc.step / 2 and doubt > NEGLIGIBLE_PIXELS:
        shift, error = _fit_centroids(images.transpose() if axis.transposed else images, views.along_orbit())
        if error < doubt:
            return column, Match(shift, 1.0, 0.0, abs(shift) / max(error, 1e-6))
        match = replace(match, significance=min(significance, SIGMAS * abs(match.shift) / doubt))
    return column, match


def _fit_centroids(images: Stack, views: Trajectory) -> tuple[float, float]:
    """Return the shift of a parallel beam's axis, about which the centre of mass swings, and its error."""
    chosen = np.arange(0, len(views), ceil_div(len(views), _CENTROID_VIEWS))
    lines = np.array([images[view].mean(axis=0, dtype=float) for view in chosen])
    lines -= find_stripes(lines)
    rim = max(views.columns // 32, 1)
    ends = np.array([lines[:, :rim].mean(axis=1), lines[:, -rim:].mean(axis=1)])
    lines -= np.median(ends)
    masses = lines.sum(axis=1)
    is_whole = np.ptp(ends) < _MOST_RIM * lines.max() and np.ptp(masses) < _MOST_RIM * masses.mean()
    if len(chosen) < 5 or not is_whole:
        return 0.0, np.inf
    places = lines @ np.arange(views.columns) / masses - views.image_of(views.axis.centre)[1][chosen]
    terms = np.column_stack([np.ones(len(views)), np.cos(views.angles), np.sin(views.angles)])[chosen]
    solved = np.linalg.lstsq(terms, places)[0]
    # The views' errors need not be independent, so their number does not narrow the estimate.
    error = np.std(places - terms @ solved) * np.sqrt(len(chosen) * np.linalg.inv(terms.T @ terms)[0, 0])
    # An uneven flat field is the same in all views, and so leaves no residual.
    slope = np.diff(np.median(ends, axis=1))[0]
    return float(solved[0]), float(np.hypot(error, slope * views.columns**2 / 12 / masses.mean()))


def find_axis(depths: ArrayLike | Scan, views: Iterable[View] | None = None) -> RotationAxis:
    """Find the rotation axis of a scan of at least half a turn, anywhere on the detector.

    The axis is where rays agree best with the rays that run the opposite way. Its tilt is not sought.

    Args:
        depths: A scan, or optical depths (V, rows, columns). Of those on disk, only a part is read.
        views: One for each image, unless a scan is given.

    Returns:
        An object with `column`, where the axis falls (the first pixel's centre is 0); `shift_pixels`, how
        far that is from where `views` had it; and `views`, corrected, to pass to `reconstruct`.
    """
    scan = as_scan(depths, views)
    if not scan.trajectory.axis.is_round:
        reason = scan.trajectory.axis.irregularity
        raise ContractError(
            f"finding the axis needs a circular orbit, a helix or stacked circles, but {reason}"
        )
    column, match = match_axis(scan)
    if not match.is_found:
        raise ContractError(
            "the rotation axis was not found: no column makes opposite rays agree; "
            "the scan must cover half a turn, with the object in view"
        )
    moved = tuple(slide_detectors(scan.trajectory, match.shift))
    return RotationAxis(column + match.shift, match.shift, moved, match.is_significant)
