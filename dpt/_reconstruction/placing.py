"""What a scan's images say of its views before it is reconstructed: the axis, and the offsets of stacks."""

import warnings
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import scipy.fft
import warp as wp
from numpy.typing import NDArray
from scipy import ndimage

from dpt._arguments import Floats
from dpt._reconstruction.axis import match_axis, slide_detectors
from dpt._reconstruction.fbp.fdk import Fdk
from dpt._reconstruction.method import Options, Task
from dpt._reconstruction.opposite_rays import NEGLIGIBLE_PIXELS, SIGMAS
from dpt._scan import Scan
from dpt._solvers.group import ProcessGroup
from dpt.contracts import ContractError, InputNotice, Notice, ResultNotice, warn
from dpt.geometry._trajectory import UnfitTrajectoryError
from dpt.volumes import GridSpec

# The overlap of two stacks is compared on at most so many voxels, and searched over a quarter of its height.
_MOST_SIDE, _MOST_SLICES, _LEAST_REACH = 192, 96, 5
# The blur of the compared slices, in voxels.
_BLUR = 1.2
# Of two volumes that agree less, a peak is not believed, whatever its standard error.
_LEAST_AGREEMENT = 0.2
# Even without noise, two reconstructions' gradients differ by about this share of their energy.
_MODEL_ERROR = 0.01


def place_views(scan: Scan, device: wp.Device) -> Scan:
    """Return the scan with an axis that its file left open found, and with its stacks aligned.

    Views are moved only where the images clearly ask for it, and a notice says so.
    """
    try:
        if not scan.trajectory.axis.is_round:
            return scan
    except UnfitTrajectoryError:
        return scan
    scan = scan if scan.places_axis else _place_axis(scan)
    circles = scan.trajectory.split_circles()
    return _align_stacks(scan, circles, device) if circles and len(circles) > 1 else scan


def _place_axis(scan: Scan) -> Scan:
    column, match = match_axis(scan)
    text = "the file does not place the rotation axis"
    if match.is_significant:
        text += f"; it was found at column {column + match.shift:.2f}, {match.shift:+.2f} from the middle"
        warn(InputNotice(text))
        return replace(scan, views=tuple(slide_detectors(scan.trajectory, match.shift)), places_axis=True)
    if not match.is_found or abs(match.shift) > 1:
        text += f", and the images do not show it clearly, so it stays at column {column:.1f}"
        warn(ResultNotice(f"{text}; if it is elsewhere, give `axis_offset_pixels`"))
    return scan


def _align_stacks(scan: Scan, circles: list[NDArray], device: wp.Device) -> Scan:
    views, frame = scan.trajectory, scan.trajectory.axis.frame
    steps = [_measure_step(scan, pair, device) for pair in pairwise(circles)]
    # Only differences are measured, so most stacks keep their places.
    offsets = np.cumsum([np.zeros(3), *steps], axis=0)
    moves = (np.median(offsets, axis=0) - offsets) @ frame[:3, :3]
    if not moves.any():
        return scan
    listed = ", ".join(f"({', '.join(f'{x:.3g}' for x in move.round(4) + 0)})" for move in moves)
    notice = InputNotice(f"to make their overlaps agree, the stacks were moved by {listed} mm")
    warn(notice)
    translations = np.zeros((len(views), 3))
    for circle, move in zip(circles, moves, strict=True):
        translations[circle] = move
    return replace(scan, views=tuple(views.transform(np.eye(3), translations)))


def _measure_step(scan: Scan, pair: tuple[NDArray, NDArray], device: wp.Device) -> Floats:
    """Return how far the upper stack shows the object from where the lower one does, in the axis's frame."""
    views, (rows, columns) = scan.trajectory, scan.trajectory.along_orbit().shape
    column_mm, row_mm = views.along_orbit().pixel_mm
    # The detectors' middles, slid along their rays to the axis.
    heights = views.heights + views.image_of(views.axis.centre)[2] * (
        (views.middles - views.axis.centre) @ views.axis.direction - views.heights
    )
    low, high = (heights[circle].mean() for circle in pair)
    overlap = rows - (high - low) / row_mm
    if overlap < 1:
        return np.zeros(3)
    pixels = np.maximum([columns / _MOST_SIDE, columns / _MOST_SIDE, overlap / _MOST_SLICES], 1)
    spacing = pixels * (column_mm, column_mm, row_mm)
    sizes = np.ceil((columns, columns, overlap) / pixels).astype(int)
    reach = np.array([_LEAST_REACH, _LEAST_REACH, max(sizes[2] // 4, _LEAST_REACH)])
    sizes += 2 * reach
    corner = np.linalg.inv(views.axis.frame) @ [*((0, 0, (low + high) / 2) - spacing * (sizes - 1) / 2), 1]
    grid = GridSpec(tuple(sizes[::-1].tolist()), spacing, corner[:3], views.axis.frame[:3, :3].T)
    volumes = []
    with warnings.catch_warnings(action="ignore", category=Notice):
        for circle in pair:
            task = Task(scan.select(circle), grid, Options(filter="hann"), ProcessGroup(device))
            try:
                volumes.append(Fdk(task).run(lambda *_: False, None))
            except ContractError:
                return np.zeros(3)
    shift = _register(volumes[0], volumes[1], reach[::-1])[::-1]
    return spacing * shift * (np.abs(shift * pixels) > NEGLIGIBLE_PIXELS)


def _register(lower: NDArray, upper: NDArray, reach: NDArray) -> Floats:
    """Return the shift (z, y, x) of `upper` in voxels. It is 0 along an axis that the volumes leave open.

    The volumes are zero outside their fields of view. Their agreement is the masked cross-correlation of
    their gradients within the slices, which the level's drift in a cone beam does not reach.
    """
    # Each volume fills one end of the grid, and those must not meet as they wrap round.
    spectra, padded = [], [scipy.fft.next_fast_len(int(n)) for n in lower.shape + reach * (1, 0, 0)]
    for values in (lower, upper):
        mask = ndimage.minimum_filter(values != 0, (3, 7, 7), mode="constant")
        blur = partial(ndimage.gaussian_filter, values, _BLUR, axes=(1, 2))
        edges = mask * (blur((0, 1)) + 1j * blur((1, 0)))
        parts = np.array([edges, np.abs(edges) ** 2, mask], np.complex64)
        spectra.append(scipy.fft.fftn(parts, padded, axes=(1, 2, 3)))
    first, second, window = spectra[0].conj(), spectra[1], np.ix_(*(np.arange(-n, n + 1) for n in reach))
    products = [2 * first[0] * second[0], first[1] * second[2] + first[2] * second[1], first[2] * second[2]]
    shared, energy, counts = (scipy.fft.ifftn(product).real[window].astype(float) for product in products)
    # A sliver of overlap could agree by chance.
    scores = shared / (np.abs(energy) + 1e-4 * energy.max() + 1e-30)
    peak = np.array(np.unravel_index(np.argmax(scores[1:-1, 1:-1, 1:-1]), 2 * reach - 1)) + 1
    best = scores[tuple(peak)]
    if best < _LEAST_AGREEMENT:
        return np.zeros(3)
    beside = tuple(np.moveaxis(peak + np.multiply.outer((-1, 1), np.eye(3, dtype=int)), -1, 0))
    sides, misfit = scores[beside], 1 - best + _MODEL_ERROR
    curvatures = np.maximum(2 * best - sides.sum(axis=0), 1e-12)
    shift = peak - reach + (sides[1] - sides[0]) / (2 * curvatures)
    # The variance of a score. Voxels count by their share of the edges, and neighbours share their noise.
    powers = np.abs(edges).astype(float) ** 2
    samples = powers.sum() ** 2 / np.sum(powers**2) * counts[tuple(peak)] / mask.sum()
    variance = misfit / max(samples / (4 * np.pi * _BLUR**2), 1)
    is_peak = (curvatures > SIGMAS * np.sqrt(variance * misfit)) & (sides.max(axis=0) <= best)
    # A score also falls where the overlap ends.
    is_peak &= counts[beside].min(axis=0) > counts[tuple(peak)] / 3
    return shift * (is_peak & (np.abs(shift) > SIGMAS * np.sqrt(variance / curvatures)))
