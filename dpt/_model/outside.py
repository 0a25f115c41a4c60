"""Continuing each row of the images beyond its ends, down to zero.

At `t` pixels past an edge the depth is `edge * sqrt((1 - t / length) * (1 + bulge * t / length))`. That is
exact for an elliptical cylinder, and a bulge of -1 gives the straight line of a box's corner.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from dpt._arguments import Floats, ceil_div
from dpt._model.finding import Finding, absent
from dpt._model.statistics import estimate_noise
from dpt._scan import Scan
from dpt.geometry._trajectory import Trajectory

_REDUCED = (180, 16, 128)
# A row is cut off if its end is deeper than this share of the scan's largest depths.
_CUT_OFF = 0.08
# The shares of a row whose depths give the object's outline, and the slope at the edge.
_OUTLINE_SHARE, _SLOPE_SHARE = 0.4, 0.08
# No row is continued by more than this share of its width on one side.
_LONGEST = 0.75
# A detector whose sides differ more than this was offset on purpose, to widen the field of view.
_OFFSET = 0.75
_BULGES = np.linspace(-1, 3, 17)


def is_circular(views: Trajectory) -> bool:
    """Whether flat views follow a circle, from which they may sway a little."""
    if views.curved or views.are_parallel.any() != views.are_parallel.all() or len(views) < 3:
        return False
    return views.axis.irregularity is None or views.axis.sways


def _shape_profile(position: NDArray, bulge: NDArray) -> NDArray:
    position = np.minimum(position, 1)
    return np.sqrt((1 - position) * np.maximum(1 + bulge * position, 0))


_AREAS = _shape_profile((np.arange(200) + 0.5) / 200, _BULGES[:, None]).mean(axis=1)


@dataclass(frozen=True)
class Extension:
    """How the rows continue. The arrays are (2, V, bands), for the low columns and then the high ones.

    Attributes:
        lengths: As shares of the detector's width.
        slopes: The share by which the depth falls at the edge, over that width.
        share: Of all rows' ends, those that are cut off.
    """

    lengths: Floats
    slopes: Floats
    angles: Floats
    share: float

    def stretch(self, logs: Floats) -> Extension:
        """Multiply the lengths by exp(logs . (1, cos 2 angle, sin 2 angle))."""
        factors = np.exp(logs[0] + logs[1] * np.cos(2 * self.angles) + logs[2] * np.sin(2 * self.angles))
        return replace(self, lengths=np.minimum(self.lengths * factors[:, None], _LONGEST))

    def count_columns(self, width: int) -> tuple[int, int]:
        """Return how many columns are added before and after so many."""
        before, after = np.ceil(width * self.lengths.max(axis=(1, 2)))
        return int(before), int(after)

    def extend(self, block: NDArray, views: NDArray, bands: NDArray) -> NDArray:
        """Continue the rows of a block, whose views and rows lie at these places of the arrays."""
        where, width, wings = np.meshgrid(views, bands, indexing="ij"), block.shape[2], []
        for side, pad in enumerate(self.count_columns(width)):
            lengths, slopes = (
                ndimage.map_coordinates(table[side], where, np.float32, 1, "nearest")[..., None]
                for table in (self.lengths, self.slopes)
            )
            positions = np.arange(1, pad + 1, dtype=np.float32) / np.maximum(width * lengths, 1e-3)
            wings.append(block[..., -side, None] * _shape_profile(positions, _match_slope(slopes, lengths)))
        return np.concatenate([wings[0][..., ::-1], block, wings[1]], axis=2)


def extend_rows(scan: Scan, stretch: Floats) -> tuple[Scan, Finding, tuple[int, int]]:
    """Widen the detector until the object's shadow ends on it. Also return the columns added on each side."""
    reduced = scan.shrink(*_REDUCED)
    extension = estimate_extension(reduced.depths[:], reduced.trajectory)
    if extension is None:
        return scan, absent("truncation"), (0, 0)
    (count, height, width), stretched = scan.depths.shape, extension.stretch(stretch)
    step, down, _ = map(ceil_div, scan.depths.shape, _REDUCED)
    places, added = (
        (np.arange(count) / step, (np.arange(height) - (down - 1) / 2) / down),
        stretched.count_columns(width),
    )
    text = (
        f"{extension.share:.0%} of the rows' ends are cut off; continued them over {sum(added)} more "
        "columns, by an estimate that can leave the values some percent off"
    )
    extended = scan.map_rows(
        lambda block, views, rows: stretched.extend(block, places[0][views], places[1][rows]),
        added_columns=added,
    )
    return extended, Finding("truncation", True, extension.share, text), added


def estimate_extension(depths: NDArray, views: Trajectory) -> Extension | None:
    """Return how the rows of a reduced scan in memory continue, or None if they end in air."""
    width = depths.shape[2]
    if width < 16:
        return None
    # Both sides, with the columns counted inwards from the edge.
    inwards = np.stack([depths, depths[..., ::-1]])
    edges = np.maximum(inwards[..., 0], 0)
    is_cut = edges > max(_CUT_OFF * np.quantile(depths, 0.99), 6 * estimate_noise(depths))
    measured_twice = _find_overlapping_side(views)
    if measured_twice is not None:
        is_cut[measured_twice] = False
    if is_cut.mean() < 0.01:
        return None

    near = max(round(_SLOPE_SHARE * width), 3)
    level, rise = _fit_polynomials(inwards[..., :near], 1)
    slopes = _smooth(rise / np.maximum(level, 1e-3))
    lengths = _smooth(_fit_outline(inwards[..., : round(_OUTLINE_SHARE * width)], slopes, width))
    if measured_twice is None:
        lengths = _equalise_totals(views, depths, edges, slopes, lengths)
    lengths = np.clip(lengths, 1, _LONGEST * width)
    # A row that ends near zero needs no long tail, and must not widen the detector for all the others.
    longest = np.where(is_cut, lengths, 0).max(axis=(1, 2), keepdims=True)
    lengths = np.minimum(lengths, longest)
    angles = views.angles if is_circular(views) else np.zeros(len(depths))
    return Extension(lengths / width, slopes * width, angles, float(is_cut.mean()))


def _find_overlapping_side(views: Trajectory) -> int | None:
    """Return the side of an offset detector whose missing rays are measured half a turn later."""
    if not is_circular(views) or not views.arc.is_full:
        return None
    column = np.median(views.image_of(views.axis.centre)[1]) + 0.5
    sides = column, views.columns - column
    return None if min(sides) > _OFFSET * max(sides) else int(np.argmin(sides))


def _fit_polynomials(values: Floats, degree: int) -> Floats:
    """Return the coefficients along the last axis, lowest first, as the first axis."""
    inverse = np.linalg.pinv(np.vander(np.arange(values.shape[-1]), degree + 1, increasing=True))
    return np.moveaxis(values @ inverse.T, -1, 0)


def _smooth(table: Floats) -> Floats:
    """Remove from (2, V, bands) what small features do to a fit as they pass the edge."""
    return ndimage.median_filter(table, (1, table.shape[1] // 40 * 2 + 1, 5), mode="nearest")


def _match_slope(slopes: NDArray, lengths: NDArray) -> NDArray:
    return np.clip(1 - 2 * slopes * lengths, float(_BULGES[0]), float(_BULGES[-1]))


def _fit_outline(inwards: Floats, slopes: Floats, width: int) -> Floats:
    """Return how many columns past the edge an ellipse ends, whose squared depths are a parabola."""
    level, rise, bend = _fit_polynomials(np.square(np.maximum(inwards, 0)), 2)
    level = np.square(np.maximum(inwards[..., 0], 0))
    root = rise + np.sqrt(rise**2 + 4 * level * np.maximum(-bend, 0))
    lengths = np.minimum(2 * level / np.maximum(root, 1e-12), 1 / np.maximum(slopes, 1e-12))
    return np.clip(lengths, 1, _LONGEST * width)


def _equalise_totals(
    views: Trajectory, depths: Floats, edges: Floats, slopes: Floats, lengths: Floats
) -> Floats:
    """Change the lengths so that a band of rows adds up to the same in every view, as a whole object does."""
    width = depths.shape[2]

    def measure_wings(lengths: Floats) -> Floats:
        areas = np.interp(_match_slope(slopes, lengths), _BULGES, _AREAS)
        return (edges * np.maximum(lengths * areas - 0.5, 0)).sum(axis=0)

    seen, wings = depths.sum(axis=2), measure_wings(lengths)
    magnification = _measure_magnification(views, depths)
    # The views that lack least know the total best.
    weights = 1 / (wings + 0.01 * np.abs(seen).mean()) ** 2
    totals = np.quantile((seen + wings) / magnification, 0.5, 0, weights=weights, method="inverted_cdf")
    missing = np.maximum(totals * magnification - seen, 0)
    for _ in range(4):
        slack = 0.005 * np.abs(seen).mean()
        lengths = np.clip(lengths * (missing + slack) / (measure_wings(lengths) + slack), 1, _LONGEST * width)
    return lengths


def _measure_magnification(views: Trajectory, depths: Floats) -> Floats:
    """Return (V, 1): how much larger the object's centre of mass is imaged than a point on the axis."""
    if not is_circular(views) or views.parallel:
        return np.ones((len(depths), 1))
    profiles = np.maximum(depths.mean(axis=1), 1e-9)
    middles = profiles @ np.arange(profiles.shape[1]) / profiles.sum(axis=1)
    fans = views.fan_coordinates(views.points(views.middle_row(), middles))
    terms = np.column_stack([views.sideways, np.ones(len(fans))])
    # The centre of mass, in units of the source's distance from the axis.
    centre = np.linalg.lstsq(terms, fans, rcond=1e-3)[0][:3]
    return 1 / (1 + views.inward @ centre)[:, None]
