"""Comparing rays with those that run the opposite way, which needs no volume and no starting guess."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter1d, map_coordinates, median_filter

from dpt._arguments import Floats
from dpt._scan import Images, Stack, split_views
from dpt.geometry._trajectory import Trajectory

# Views are moved only by this many standard errors, and by more than the interpolation between pixels blurs.
SIGMAS, NEGLIGIBLE_PIXELS = 4, 0.3
_COMPARED_VIEWS = 48
_SAMPLED_VIEWS = 720
_BANDS, _MOST_ROWS = 8, 32
_LEAST_OVERLAP = 0.04
# This share of the whole scan's variation is added to any overlap's, so that a sliver of air cannot win.
_ENERGY_FLOOR = 0.01
# A stripe is told from so many views. It is under half this wide, and stands out by so many deviations.
_STRIPE_VIEWS, _STRIPE_WINDOW, _STRIPE_SIGMAS = 9, 9, 5


@dataclass(frozen=True)
class Match:
    """The best place for the axis.

    Attributes:
        shift: In columns, from where the views have it.
        agreement: 1 if opposite rays are equal there, and 0 if they are unrelated.
        mismatch: The mean square difference, without the part that is the same in all views.
        significance: By how many standard errors it fits better than the given place.
    """

    shift: float = 0.0
    agreement: float = 0.0
    mismatch: float = np.inf
    significance: float = 0.0

    @property
    def is_found(self) -> bool:
        """Whether opposite rays have more in common than they differ by."""
        return self.agreement > 2 / 3

    @property
    def is_significant(self) -> bool:
        return self.is_found and abs(self.shift) > NEGLIGIBLE_PIXELS and self.significance > SIGMAS


def find_opposites(views: Trajectory, fans: Floats, chosen: NDArray) -> tuple[NDArray, ...]:
    """Say where the rays at fan coordinates `fans` in the `chosen` views are measured again, at `-fans`.

    Returns four arrays of shape (chosen, fans): the views before and after that angle, the share of the one
    after, and whether the scan reaches it.
    """
    # An angle up to a step beyond the arc is extrapolated, which closes a scan of half a turn.
    order, angles, margin = views.arc.order, views.arc.angles, 1.01 * views.arc.step
    if views.arc.is_full:
        order, angles, margin = np.append(order, order[0]), np.append(angles, 2 * np.pi), 0
    turned = views.angles[chosen, None] - views.angles[order[0]] + np.pi + 2 * fans * (not views.parallel)
    opposite = (turned + margin) % (2 * np.pi) - margin
    before = np.clip(np.searchsorted(angles, opposite) - 1, 0, len(angles) - 2)
    shares = (opposite - angles[before]) / np.diff(angles)[before]
    return order[before], order[before + 1], shares, opposite <= angles[-1] + margin


def _spread(indices: NDArray, most: int) -> NDArray:
    return indices[np.linspace(0, len(indices) - 1, min(most, len(indices))).round().astype(int)]


def find_stripes(lines: NDArray) -> NDArray:
    """Return the narrow, strong details of (views, columns, ...) that stay. Each is its own mirror image."""
    usual = np.median(lines, axis=0)
    details = usual - median_filter(usual, _STRIPE_WINDOW, mode="nearest", axes=(0,))
    details *= np.abs(details) > _STRIPE_SIGMAS * np.median(np.abs(np.diff(usual, axis=0)))
    # If there is little else, they are the object, such as a pin on the axis.
    return details * (2 * details.sum() < np.abs(usual).sum())


class OppositeRays:
    """A scan's rays at even steps of the fan, averaged in bands, and band-passed along the fan.

    Args:
        images: Only the views and the rows that are needed are read.
        views: Those of the images.
        whole_height: Use all the detector's height, and not only the rows in the plane of the orbit.
        most_rows: How many rows are used at most.
        is_raw: Whether the images may still have flawed columns, which are then left out.
    """

    def __init__(
        self,
        images: Images,
        views: Trajectory,
        *,
        whole_height: bool = False,
        most_rows: int = _MOST_ROWS,
        is_raw: bool = False,
    ) -> None:
        stack, views = Stack.of(images), replace(views, pinned_axis=views.axis)
        if len(views) > _SAMPLED_VIEWS and not views.parallel:
            kept = np.union1d(_spread(views.arc.order, _SAMPLED_VIEWS), views.arc.order[[1, -2]])
            stack, views = stack.select(kept), views[kept]
        self._views, arc, sides = views, views.arc, int(views.axis.transposed)
        first, last = np.median(views.fan_edges(0), axis=1)
        self._fans = np.linspace(first, last, views.shape[1 - sides])
        # Views are interpolated, so details that move far from one view to the next are blurred away.
        sharp = float(np.clip(arc.step * len(self._fans) / 8, 1.5, max(len(self._fans) / 16, 1.5)))
        self._blurs = sharp, max(len(self._fans) / 24, 4, 2.5 * sharp)

        rows, row_mm = views.shape[sides], views.pixel_mm[1 - sides]
        bands = _BANDS if whole_height or views.parallel else 1
        span = rows if whole_height else min(rows, most_rows, rows if views.parallel else max(rows // 25, 3))
        heights = (_spread(np.arange(span), most_rows) - (span - 1) / 2) * row_mm
        if whole_height:
            depth = np.median(views.image_of(views.axis.centre)[2])
            heights += depth * np.median((views.middles - views.axis.centre) @ views.axis.direction)

        # In an arc, only the views near the ends have rays that were measured again.
        reach = 2 * np.ptp(self._fans) * (not views.parallel) + 1.5 * arc.step
        is_paired = (arc.angles + np.pi + reach) % (2 * np.pi) <= arc.angles[-1] + 2 * reach
        self._compared = _spread(arc.order[is_paired | arc.is_full], _COMPARED_VIEWS)
        needed = np.arange(len(views))
        if views.parallel:
            needed = np.union1d(self._compared, find_opposites(views, np.zeros(1), self._compared)[:2])
        spread = _spread(arc.order, _STRIPE_VIEWS * is_raw)
        needed = np.union1d(needed, spread)
        self._lines = np.zeros((len(views), len(self._fans), min(bands, len(heights))), np.float32)
        blocks = [needed[block] for block in split_views(range(len(needed)), 8 * span * len(self._fans))]
        for block in blocks:
            self._lines[block] = self._sample(stack, block, heights)
        stripes = find_stripes(self._lines[spread]) if is_raw else 0
        self.had_stripes = bool(np.any(stripes))
        for block in blocks:
            self._lines[block] = self._pass_band(self._lines[block] - stripes)
        self._energy = float(np.square(self._lines[needed]).sum() / max(self._lines[needed].size, 1))

    def _locate(self, chosen: NDArray, fans: Floats, heights: Floats) -> Floats:
        """Return the rows and the columns of rays, (views, heights, fans, 2)."""
        views, axis = self._views[chosen], self._views.axis
        sideways, inward, fans = views.sideways[:, None], views.inward[:, None], fans[:, None]
        points = axis.centre + fans * sideways
        if not views.parallel:
            radii = np.linalg.norm(views.beams - axis.centre, axis=1)[:, None, None]
            points = axis.centre + radii * ((np.cos(fans) - 1) * inward + np.sin(fans) * sideways)
        points = points[:, None] + heights[:, None, None] * axis.direction
        return views.project(points.reshape(len(views), -1, 3)).reshape(*points.shape[:3], 2)

    def _sample(self, stack: Stack, chosen: NDArray, heights: Floats) -> Floats:
        """Return the lines of some views, (views, fans, bands)."""
        places = np.moveaxis(np.nan_to_num(self._locate(chosen, self._fans, heights)), -1, 1)
        low, high = (
            np.clip(bound, 0, np.array(stack.shape[1:]) - 1).astype(int)
            for bound in (places.min(axis=(0, 2, 3)), places.max(axis=(0, 2, 3)) + 1)
        )
        images = stack[chosen, low[0] : high[0] + 1, low[1] : high[1] + 1].astype(np.float32)
        values = [
            map_coordinates(image, where - low[:, None, None], order=1, mode="nearest")
            for image, where in zip(images, places, strict=True)
        ]
        lines = [band.mean(axis=1) for band in np.array_split(np.array(values), self._lines.shape[2], axis=1)]
        return np.stack(lines, axis=-1)

    def _pass_band(self, lines: NDArray) -> Floats:
        # The lines keep their slope past the ends, where a cut-off object would otherwise look like an edge.
        reach = int(3 * self._blurs[1])
        padded = np.pad(lines.mT, ((0, 0), (0, 0), (reach, reach)), "reflect", reflect_type="odd")
        sharp, smooth = (gaussian_filter1d(padded, width, mode="nearest") for width in self._blurs)
        return (sharp - smooth)[..., reach:-reach].mT

    def _compare(self, centre: int, sign: int, border: int) -> tuple[float, float, float]:
        """Return the agreement, the mismatch and the columns in common, about a centre in half steps."""
        fans = self._fans
        columns = np.arange(max(centre - len(fans) + 1, 0) + border, min(centre + 1, len(fans)) - border)
        turns = sign * (fans[columns] - fans[centre - columns]) / 2
        before, after, shares, seen = find_opposites(self._views, turns, self._compared)
        if not seen.any():
            return 0.0, np.inf, 0
        there, shares, seen = self._lines[before, centre - columns], shares[..., None], seen[..., None]
        there = there + shares * (self._lines[after, centre - columns] - there)
        here = self._lines[self._compared[:, None], columns]
        differences = here - there
        floor = _ENERGY_FLOOR * self._energy * len(fans) / len(columns) + 1e-30
        agreement = 2 * np.mean(here * there, where=seen) / (np.mean(here**2 + there**2, where=seen) + floor)
        if self._views.arc.is_full:
            differences -= differences.mean(axis=0)
        return float(agreement), float(np.mean(differences**2, where=seen)), seen.any(axis=0).sum()

    def search(self, reach: float = np.inf, sign: int = 1) -> Match:
        """Find the axis within `reach` columns. A `sign` of -1 supposes the other direction of rotation."""
        fans = self._fans
        given, edge = -2 * fans[0] / (fans[1] - fans[0]), int(max(2 * _LEAST_OVERLAP * len(fans), 6))
        centres = np.arange(edge, 2 * len(fans) - 1 - edge)
        centres = centres[np.abs(centres - given) <= 2 * reach + 1]
        if len(centres) < 3:
            return Match()
        # The band-pass is wrong near the detector's edges, which would bias a close search.
        narrowest = min(centres[0], 2 * len(fans) - 2 - centres[-1])
        border = int(min(2 * self._blurs[1], narrowest / 4)) if np.isfinite(reach) else 0
        agreements, mismatches, overlaps = np.array([self._compare(one, sign, border) for one in centres]).T
        inner = agreements[1:-1]
        is_peak = (inner >= agreements[:-2]) & (inner >= agreements[2:]) & (inner > 0)
        if not is_peak.any():
            return Match()
        # One wall of a tube is symmetric too, so a wide agreement counts for more than a narrow one.
        best = 1 + int(np.argmax(is_peak * np.sqrt(overlaps[1:-1]) * -np.log(1.001 - inner)))
        before, peak, after = agreements[best - 1 : best + 2]
        step = (after - before) / (2 * (2 * peak - before - after) + 1e-30)
        centre = centres[best] + step
        found = np.array([0, fans[0] + centre / 2 * (fans[1] - fans[0])])
        moved = np.diff(self._locate(np.zeros(1, int), found, np.zeros(1))[0, 0], axis=0)[0]
        # The views share much of their errors, so they count for little beside the details along a line.
        samples = overlaps[best] / (4 * self._blurs[0]) * np.sqrt(len(self._compared) / 2)
        gain = (2 * peak - before - after) / 2 * (centre - given) ** 2
        peak += step * (after - before) / 4
        if abs(centre - given) > 2:
            gain = peak - np.interp(given, centres, agreements)
        significance = np.sqrt(samples * max(gain, 0) / max(1 - peak, 1e-6))
        shift = moved[1 - self._views.axis.transposed]
        return Match(*map(float, (shift, peak, mismatches[best], significance)))
