"""What lies outside the field of view: the rod by which FDK continues the rows, with a size for each view."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dpt._arguments import ceil_div
from dpt._model.alignment import find_open_sides, is_circular
from dpt._model.finding import Finding, absent
from dpt._reconstruction.fbp.coverage import Overhang, measure_overhangs
from dpt._scan import Scan
from dpt.geometry._trajectory import Trajectory

_REDUCED = (180, 16, 128)
# No row is continued by more than this share of its width on one side.
_LONGEST = 0.75
# The factors on a rod's size that are tried for each view.
_FACTORS = np.geomspace(1 / 16, 4, 25)
# The total of a view's depths is uncertain by about this share, even where nothing is cut off.
_SLACK = 0.005


class Extension(NamedTuple):
    """The rods past the first column and past the last, and the factor on their size in each view."""

    rods: list[Overhang]
    factors: NDArray

    def make_wings(self, block: NDArray, views: slice = np.s_[:]) -> list[NDArray]:
        rods = (Overhang(d, size * self.factors[views, None, None], n) for d, size, n in self.rods)
        return [rod.continue_rows(block[..., -side, None]) for side, rod in enumerate(rods)]

    def extend(self, block: NDArray, views: slice = np.s_[:]) -> NDArray:
        before, after = self.make_wings(block, views)
        return np.concatenate([before[..., ::-1], block, after], axis=2, dtype=np.float32)


def estimate_extension(depths: NDArray, views: Trajectory, stretch: float) -> Extension | None:
    """Return how the rows of a reduced scan continue, or None if they end in air.

    The rods are exp(`stretch`) times as large as their slopes suggest. Each view then gets the size at which
    its depths add up to the same as the others', as those of a whole object do.
    """
    (count, rows, width), is_open = depths.shape, find_open_sides(views)
    middle = np.median(views.image_of(views.axis.centre)[1]) if is_circular(views) else width / 2
    rods = measure_overhangs(depths, range(rows), np.full(count, middle), is_open[:, None].repeat(count, 1))
    if not any(rod.half_chord for rod in rods):
        return None
    rods = [rod._replace(columns=int(_LONGEST * width * is_open[side])) for side, rod in enumerate(rods)]
    factors, lines = np.exp(stretch) * _FACTORS, np.maximum(depths.mean(axis=1, keepdims=True), 0)
    if not is_open.all():
        return Extension(rods, np.full(count, np.exp(stretch), np.float32))
    totals = np.array([Extension(rods, np.full(1, f)).extend(lines).sum(axis=(1, 2)) for f in factors])
    first, slack = totals[np.abs(_FACTORS - 1).argmin()], _SLACK * totals[0].mean() + 1e-30
    # The views that lack least know the total best. In a cone beam it grows as the object nears the source.
    weights = 1 / (first - totals[0] + 2 * slack)
    is_cone = is_circular(views) and not views.parallel
    terms = np.c_[np.ones(count), views.inward] if is_cone else np.ones((count, 1))
    wanted = terms @ np.linalg.lstsq(weights[:, None] * terms, weights * first, rcond=0.1)[0]
    pairs = zip(wanted, totals.T + slack * np.log(_FACTORS), strict=True)
    return Extension(rods, np.array([np.interp(*pair, factors) for pair in pairs], np.float32))


def extend_rows(scan: Scan, stretch: float) -> tuple[Scan, Finding, tuple[int, int]]:
    """Widen the detector until the object's shadow ends on it. Also return the columns added on each side."""
    reduced, (step, _, across) = scan.shrink(*_REDUCED), map(ceil_div, scan.depths.shape, _REDUCED)
    if (found := estimate_extension(reduced.depths[:], reduced.trajectory, stretch)) is None:
        return scan, absent("truncation"), (0, 0)
    lengths = np.array([np.count_nonzero(wing > 0, axis=2) for wing in found.make_wings(reduced.depths[:])])
    most = [rod.columns for rod in found.rods]
    added = before, after = (across * np.minimum(lengths.max(axis=(1, 2)) + 1, most)).tolist()
    rods = [Overhang(across * d, across * h, n) for (d, h, _), n in zip(found.rods, added, strict=True)]
    factors = np.interp(np.arange(len(scan.views)) / step, np.arange(len(found.factors)), found.factors)
    whole, share = Extension(rods, factors.astype(np.float32)), float(np.mean(lengths > 0))
    scan = scan.map_rows(lambda block, views, _: whole.extend(block, views), added_columns=(before, after))
    text = f"{share:.0%} of the rows' ends are cut off; continued them over {before + after} more columns"
    finding = Finding("truncation", True, share, f"{text}, which can leave the values some percent off")
    return scan, finding, (before, after)
