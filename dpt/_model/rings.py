"""Rings and bad pixels: what the detector adds to every view.

Both show in the mean of the views, where whatever turns with the object is blurred. So does an object that
is centred on the axis, but that has few edges, and they are mirrored about the axis.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy import ndimage, signal

from dpt._arguments import ceil_div
from dpt._model import defects
from dpt._model.broad_rings import enlarge, find_broad_errors
from dpt._model.finding import Finding, absent
from dpt._model.statistics import estimate_spread, spread
from dpt._scan import Scan, Stack, bin_pixels
from dpt._solvers.evidence import weigh_predictions

_MOST_VIEWS, _LEAST_VIEWS, _LEAST_COLUMNS = 400, 8, 32
NEEDS = f"that takes {_LEAST_COLUMNS} columns, and {_LEAST_VIEWS} views in a quarter turn"
_LINE_VIEWS, _TESTED_VIEWS = 128, 96
# The mean image is analysed in overlapping square tiles, which start every few pixels.
_TILE, _STRIDE = 12, 3
# Errors that span several pixels look smooth within a tile, so binned images are searched first.
_BINNINGS, _LEAST_BINNED_COLUMNS = (8, 4, 2), 8 * _TILE
# A tile's coefficient belongs to the object if it is this many times the detector's usual one.
_OBJECT_SIGMAS = 3.5
# By chance, stripes reach a correlation of about 0.4 with their best mirror image.
_MIRRORED = 0.55
# The mean image's fine detail must be this many times what differs between the halves of the scan.
_CLEAR_PIXELS, _CLEAR_COLUMNS = 1.2, 2.0
# A gain error below this leaves no visible ring.
_LEAST_ERROR = 2e-4


@dataclass(frozen=True)
class Detector:
    """Which pixels are bad, and the depth that each adds to every view, (rows, columns)."""

    bad: NDArray[np.bool_]
    errors: NDArray[np.float32]

    def correct(self, scan: Scan) -> Scan:
        if not (self.bad.any() or self.errors.any()):
            return scan
        return scan.map_rows(lambda block, _, rows: defects.fill(block - self.errors[rows], self.bad[rows]))

    def report(self) -> list[Finding]:
        count, size = int(self.bad.sum()), float(self.errors.std())
        bad = Finding("bad pixels", True, count, f"filled {count:,} from their neighbours")
        words = f"{size:.2%} RMS in the pixels' gain" if size < 1 else f"{size:.3g} RMS in the pixels' values"
        rings = Finding("rings", True, size, f"removed errors of {words}")
        return [finding if finding.size else absent(finding.name) for finding in (bad, rings)]


def examine_detector(scan: Scan, known: Detector | None, is_asserted: bool) -> Detector | None:
    """Find the bad pixels and each pixel's error in depth; None unless the scan has what `NEEDS` says.

    What is `known` from another scan is kept if this one confirms it.
    """
    count, _, columns = scan.depths.shape
    # The mean of the views must blur the object. Directions over a quarter turn have a mean of length 0.9.
    turns = np.linalg.norm(scan.trajectory.central_rays.mean(axis=0)) < 0.91
    if count < _LEAST_VIEWS or columns < _LEAST_COLUMNS or not turns:
        return None
    if known and known.bad.shape == scan.depths.shape[1:] and _is_shown(scan, known):
        rest = examine_detector(known.correct(scan), None, False)
        assert rest is not None
        # What is left beside the known errors is mostly the object, unless it is as large as they are.
        is_large = 2 * rest.errors.std() > known.errors.std()
        return Detector(known.bad | rest.bad, known.errors + rest.errors * is_large)
    halves, variances, lines = _average_views(scan)
    doubled_axes = defects.locate_axis(scan, halves.mean(axis=0))
    stripes = defects.find_stripes(halves, lines, doubled_axes)
    halves -= stripes
    bad = defects.find_bad_pixels(scan, halves.mean(axis=0), variances, doubled_axes)
    halves = defects.fill(halves, bad)
    pattern = _estimate_at_all_scales(halves, doubled_axes[1], is_asserted)
    pattern += defects.find_blemishes(halves - pattern, doubled_axes)
    pattern = np.where(bad, 0, pattern + stripes)
    is_visible = pattern.std() > _LEAST_ERROR or bool(stripes[~bad].any())
    pattern *= is_asserted or (is_visible and _is_shown(scan, Detector(bad, pattern)))
    return Detector(bad, pattern + find_broad_errors(Detector(bad, pattern).correct(scan)))


def _is_shown(scan: Scan, detector: Detector) -> bool:
    """Whether the errors predict the fine detail in all parts of the orbit, unlike an edge that lingers."""
    bends = np.diff(detector.errors, 2)
    chosen = Stack.of(scan.depths).select(spread(len(scan.views), _TESTED_VIEWS))
    filled = (defects.fill(block.astype(np.float32), detector.bad) for _, block in chosen.blocks())
    found = [np.tensordot(np.diff(block, 2), bends, 2) for block in filled]
    sectors = [part.mean() for part in np.array_split(np.concatenate(found), _LEAST_VIEWS)]
    return weigh_predictions(np.array(sectors), np.full(_LEAST_VIEWS, np.vdot(bends, bends))).is_shown


def _average_views(scan: Scan) -> tuple[NDArray, NDArray, NDArray]:
    """Return the means of the scan's halves, the variances for `find_bad_pixels`, and some views' bands."""
    chosen = Stack.of(scan.depths).select(np.s_[:: ceil_div(len(scan.views), _MOST_VIEWS)])
    count, sums = len(chosen), np.zeros((2, 3, *scan.depths.shape[1:]))
    bands, lines = defects.split_rows(sums.shape[2]), []
    bend = partial(ndimage.correlate1d, weights=(1, -2, 1), mode="mirror")
    for index, image in enumerate(image for _, block in chosen.blocks() for image in block):
        if index % ceil_div(count, _LINE_VIEWS) == 0:
            lines.append([image[band].mean(axis=0) for band in bands])
        values = image.astype(np.float64)
        sums[int(index >= count // 2)] += values, values**2, bend(values) ** 2
    sums /= np.reshape([count // 2, count - count // 2], (2, 1, 1, 1))
    variances = sums[:, 1:] - np.stack([sums[:, 0], bend(sums[:, 0])], axis=1) ** 2
    return sums[:, 0].astype(np.float32), variances.astype(np.float32), np.array(lines)


class _Tiles:
    """Overlapping tiles of an image, in a basis of polynomials, where smooth shapes have few terms."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.sides = [min(size, _TILE) for size in shape]
        lasts = np.subtract(shape, self.sides)
        self.tops, self.lefts = (np.union1d(np.arange(0, last, _STRIDE), last) for last in lasts)
        bases = (np.polynomial.legendre.legvander(np.linspace(-1, 1, n), n - 1) for n in self.sides)
        self._down, self._across = (np.linalg.qr(basis)[0].astype(np.float32) for basis in bases)

    def analyse(self, image: NDArray, top: int) -> NDArray:
        """Return one row of tiles' coefficients: (degree down, tile, degree across)."""
        band = self._down.T @ image[top : top + self.sides[0]]
        return sliding_window_view(band, self.sides[1], 1)[:, self.lefts] @ self._across

    def add(self, coefficients: NDArray, top: int, out_image: NDArray) -> None:
        tiles = np.tensordot(self._down, coefficients @ self._across.T, 1)
        for offset in range(self.sides[1]):
            out_image[top : top + self.sides[0], self.lefts + offset] += tiles[..., offset]

    def measure_levels(self, image: NDArray) -> NDArray:
        """Return each coefficient's standard deviation in the quieter tiles, (degree down, 1, across)."""
        tops = self.tops[:: len(self.tops) // 48 + 1]
        sizes = np.abs(np.concatenate([self.analyse(image, top) for top in tops], axis=1))
        # 38% of a normal variable's values are within half a standard deviation.
        return 2 * np.quantile(sizes, 0.383, axis=1, keepdims=True).astype(np.float32)


def _is_mirrored(mean: NDArray) -> bool:
    """Whether most of the fine detail along the rows is symmetric, as that of many concentric shells is."""
    scores = []
    for first in range(0, len(mean), defects.BAND_ROWS):
        profile = mean[first : first + defects.BAND_ROWS].mean(axis=0)
        for _ in range(2):
            profile = profile - ndimage.gaussian_filter1d(profile, 2.0)
        detail = np.tanh(profile / max(estimate_spread(profile), 1e-12))
        products = signal.fftconvolve(detail, detail)
        energies = signal.fftconvolve(detail**2, np.ones(len(detail)))
        middle = slice(2 * len(detail) // 3, 4 * len(detail) // 3)
        scores.append(np.max(products[middle] / np.maximum(energies[middle], 1e-6)))
    return bool(np.quantile(scores, 0.75) > _MIRRORED)


def _subtract_mirror_image(mean: NDArray, doubled_axis: NDArray) -> NDArray | None:
    """Return one side less the other, where a full turn leaves little of the object but all of the errors."""
    lefts, rights = (doubled_axis[:, None] - 1) // 2, doubled_axis[:, None] // 2 + 1
    steps = np.arange(min(lefts.min() + 1, mean.shape[1] - rights.max()))
    if len(steps) < 3 * _TILE:
        return None
    sides = np.take_along_axis(mean, lefts - steps, 1), np.take_along_axis(mean, rights + steps, 1)
    return (sides[0] - sides[1]) / np.sqrt(2, dtype=np.float32)


def _estimate_at_all_scales(halves: NDArray, doubled_axis: NDArray, is_asserted: bool) -> NDArray[np.float32]:
    """Return each pixel's error in depth, from the broad errors down to those of single pixels."""
    rows, columns = halves.shape[1:]
    pattern = np.zeros((rows, columns), np.float32)
    for across in _BINNINGS:
        if columns // across < _LEAST_BINNED_COLUMNS:
            continue
        down = int(np.clip(rows // (2 * _TILE), 1, across))
        binned_axis = np.rint((doubled_axis[: rows - down + 1 : down] - across + 1) / across).astype(int)
        coarse = _estimate_pattern(bin_pixels(halves - pattern, down, across), binned_axis, False)
        pattern += enlarge(coarse, (down, across), pattern.shape)
    return pattern + _estimate_pattern(halves - pattern, doubled_axis, is_asserted)


def _estimate_pattern(halves: NDArray, doubled_axis: NDArray, is_asserted: bool) -> NDArray[np.float32]:
    """Return the errors in depth that vary within a tile, from the mean images of the scan's two halves."""
    mean, tiles = halves.mean(axis=0), _Tiles(halves.shape[1:])
    # region book:rings
    levels = tiles.measure_levels(mean)
    if (lopsided := _subtract_mirror_image(mean, doubled_axis)) is not None:
        levels = np.minimum(levels, _Tiles(lopsided.shape).measure_levels(lopsided))
    if _is_mirrored(mean):
        # Then only the part that also changes from row to row is known to be the detector's.
        levels = np.minimum(levels, levels[-1] if len(levels) > 3 else 0)
    # Noise and the object's texture differ between the halves. The detector's errors do not.
    changing = tiles.measure_levels((halves[0] - halves[1]) / 2)
    levels = np.maximum(levels, 1e-9)
    shares = np.where(levels > 1.5 * changing, 1 - np.square(changing / levels), 0)
    # A few coefficients pass by chance. Real errors raise most of the fine ones, of pixels or of columns.
    fine = (levels / np.maximum(changing, 1e-9))[..., _TILE // 3 :]
    if not is_asserted and np.median(fine) < _CLEAR_PIXELS and np.median(fine[0]) < _CLEAR_COLUMNS:
        return np.zeros_like(mean)
    # Whatever is smooth, or constant along a row, makes no ring and may be the object.
    down, _, across = np.indices(levels.shape)
    shares[(down + across < 3) | (across == 0)] = 0
    # endregion book:rings
    pattern, totals = np.zeros((2, *mean.shape), np.float32)
    for top in tiles.tops if shares.any() else ():
        coefficients = tiles.analyse(mean, top)
        ratios = np.minimum(np.square(coefficients / (_OBJECT_SIGMAS * levels)), 1e3)
        is_error = 1 / (1 + ratios * ratios * ratios)
        # A tile that holds an edge says less about the pixels beside it than one that holds none.
        weights = 1 / (1 + ((1 - is_error) * (shares > 0)).sum(axis=(0, 2))) ** 2
        tiles.add(coefficients * shares * is_error * weights[:, None], top, pattern)
        for offset in range(tiles.sides[1]):
            totals[top : top + tiles.sides[0], tiles.lefts + offset] += weights
    return pattern / np.maximum(totals, 1e-12)
