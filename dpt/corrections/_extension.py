"""Continuing each row of the images beyond its ends, down to zero.

At `t` pixels past an edge the depth is `edge * sqrt((1 - t / length) * (1 + bulge * t / length))`. That is
exact for an elliptical cylinder, and a bulge of -1 gives the straight line of a box's corner.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from dpt._arguments import Floats
from dpt.corrections._stage import Stage, estimate_noise

# A row is cut off if its end is deeper than this share of the scan's largest depths.
_CUT_OFF = 0.08
# The shares of a row whose depths give the object's outline, and the slope at the edge.
_OUTLINE_SHARE, _SLOPE_SHARE = 0.4, 0.08
# No row is continued by more than this share of its width on one side.
_LONGEST = 0.75
# A detector whose sides differ more than this was offset on purpose, to widen the field of view.
_OFFSET = 0.75
_BULGES = np.linspace(-1, 3, 17)


def _shape_profile(position: NDArray, bulge: NDArray) -> NDArray:
    position = np.minimum(position, 1)
    return np.sqrt((1 - position) * np.maximum(1 + bulge * position, 0))


_AREAS = _shape_profile((np.arange(200) + 0.5) / 200, _BULGES[:, None]).mean(axis=1)


@dataclass(frozen=True)
class Extension:
    """How the rows continue. The arrays are (2, V, bands), for the low columns and then the high ones.

    Attributes:
        lengths: As shares of the detector's width.
        share: Of all rows' ends, those that are cut off.
    """

    lengths: Floats
    bulges: Floats
    share: float

    def apply(self, stage: Stage, step: int = 1, down: int = 1) -> Stage:
        """Extend a stage that has `step` views and `down` rows for each of those measured here."""
        count, height, width = stage.images.shape
        pads = before, after = tuple(int(np.ceil(width * side.max())) for side in self.lengths)
        places = np.arange(count) / step, (np.arange(height) - (down - 1) / 2) / down

        def extend(block: NDArray, views: slice, rows: slice) -> NDArray:
            where = np.meshgrid(places[0][views], places[1][rows], indexing="ij")
            wings = []
            for side, pad in enumerate(pads):
                lengths, bulges = (
                    ndimage.map_coordinates(table[side], where, np.float32, 1, "nearest")[..., None]
                    for table in (self.lengths, self.bulges)
                )
                positions = np.arange(1, pad + 1, dtype=np.float32) / np.maximum(width * lengths, 1e-3)
                wings.append(block[..., -side, None] * _shape_profile(positions, bulges))
            return np.concatenate([wings[0][..., ::-1], block, wings[1]], axis=2)

        shape = (height, width + before + after)
        views = tuple(view._resample(0, -before, shape) for view in stage.views)
        return replace(
            stage.map_rows(extend, widening=before + after), views=views, added_columns=(before, after)
        )


def estimate_extension(reduced: Stage, scale: float = 1.0) -> Extension | None:
    """Return how the rows of a reduced scan in memory continue, or None if they end in air."""
    depths = np.asarray(reduced.images, np.float64)
    width = depths.shape[2]
    if width < 16:
        return None
    # Both sides, with the columns counted inwards from the edge.
    inwards = np.stack([depths, depths[..., ::-1]])
    edges = np.maximum(inwards[..., 0], 0)
    is_cut = edges > max(_CUT_OFF * np.quantile(depths, 0.99), 6 * estimate_noise(depths))
    measured_twice = _find_overlapping_side(reduced)
    if measured_twice is not None:
        is_cut[measured_twice] = False
    if is_cut.mean() < 0.01:
        return None

    near = max(round(_SLOPE_SHARE * width), 3)
    level, rise = _fit_polynomials(inwards[..., :near], 1)
    slopes = _smooth(rise / np.maximum(level, 1e-3))
    lengths = _smooth(_fit_outline(inwards[..., : round(_OUTLINE_SHARE * width)], slopes, width))
    if measured_twice is None:
        lengths = _equalise_totals(reduced, depths, edges, slopes, lengths)
    lengths = np.clip(scale * lengths, 1, _LONGEST * width)
    # A row that ends near zero needs no long tail, and must not widen the detector for all the others.
    longest = np.where(is_cut, lengths, 0).max(axis=(1, 2), keepdims=True)
    lengths = np.minimum(lengths, longest)
    return Extension(lengths / width, _match_slope(slopes, lengths), float(is_cut.mean()))


def _find_overlapping_side(reduced: Stage) -> int | None:
    """Return the side of an offset detector whose missing rays are measured half a turn later."""
    orbit, redundancy = reduced.orbit, reduced.redundancy
    if orbit is None or redundancy is None or redundancy.kind != "offset":
        return None
    if abs(redundancy.short_side) > _OFFSET * abs(redundancy.long_side):
        return None
    return int(np.median(orbit.detectors.image_of(orbit.centre)[1]) > orbit.detectors.columns / 2)


def _fit_polynomials(values: Floats, degree: int) -> Floats:
    """Return the coefficients along the last axis, lowest first, as the first axis."""
    inverse = np.linalg.pinv(np.vander(np.arange(values.shape[-1]), degree + 1, increasing=True))
    return np.moveaxis(values @ inverse.T, -1, 0)


def _smooth(table: Floats) -> Floats:
    """Remove from (2, V, bands) what small features do to a fit as they pass the edge."""
    return ndimage.median_filter(table, (1, table.shape[1] // 40 * 2 + 1, 5), mode="nearest")


def _match_slope(slopes: Floats, lengths: Floats) -> Floats:
    return np.clip(1 - 2 * slopes * lengths, _BULGES[0], _BULGES[-1])


def _fit_outline(inwards: Floats, slopes: Floats, width: int) -> Floats:
    """Return how many columns past the edge an ellipse ends, whose squared depths are a parabola."""
    level, rise, bend = _fit_polynomials(np.square(np.maximum(inwards, 0)), 2)
    level = np.square(np.maximum(inwards[..., 0], 0))
    root = rise + np.sqrt(rise**2 + 4 * level * np.maximum(-bend, 0))
    lengths = np.minimum(2 * level / np.maximum(root, 1e-12), 1 / np.maximum(slopes, 1e-12))
    return np.clip(lengths, 1, _LONGEST * width)


def _equalise_totals(
    reduced: Stage, depths: Floats, edges: Floats, slopes: Floats, lengths: Floats
) -> Floats:
    """Change the lengths so that a band of rows adds up to the same in every view, as a whole object does."""
    width = depths.shape[2]

    def measure_wings(lengths: Floats) -> Floats:
        areas = np.interp(_match_slope(slopes, lengths), _BULGES, _AREAS)
        return (edges * np.maximum(lengths * areas - 0.5, 0)).sum(axis=0)

    seen, wings = depths.sum(axis=2), measure_wings(lengths)
    magnification = _measure_magnification(reduced, depths)
    # The views that lack least know the total best.
    weights = 1 / (wings + 0.01 * np.abs(seen).mean()) ** 2
    totals = np.quantile((seen + wings) / magnification, 0.5, 0, weights=weights, method="inverted_cdf")
    missing = np.maximum(totals * magnification - seen, 0)
    for _ in range(4):
        slack = 0.005 * np.abs(seen).mean()
        lengths = np.clip(lengths * (missing + slack) / (measure_wings(lengths) + slack), 1, _LONGEST * width)
    return lengths


def _measure_magnification(reduced: Stage, depths: Floats) -> Floats:
    """Return (V, 1): how much larger the object's centre of mass is imaged than a point on the axis."""
    orbit = reduced.orbit
    if orbit is None or orbit.detectors.parallel:
        return np.ones((len(depths), 1))
    profiles = np.maximum(depths.mean(axis=1), 1e-9)
    middles = profiles @ np.arange(profiles.shape[1]) / profiles.sum(axis=1)
    fans = orbit.fan_coordinates(orbit.detectors.points(orbit.middle_row(), middles))
    terms = np.column_stack([orbit.sideways, np.ones(len(fans))])
    # The centre of mass, in units of the source's distance from the axis.
    centre = np.linalg.lstsq(terms, fans, rcond=1e-3)[0][:3]
    return 1 / (1 + orbit.inward @ centre)[:, None]
