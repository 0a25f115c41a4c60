"""How each back end compares rendered images with measured ones. Rendered depths are (V, rows, columns)."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
import warp as wp
from numpy.typing import NDArray

from dpt._arguments import Floats, ceil_div
from dpt._reference import registration as reference
from dpt._runtime.buffers import allocate, to_device
from dpt._runtime.host_results import as_floats
from dpt._runtime.launcher import Launcher
from dpt.backends import Backend, Formula
from dpt.backends._table import choose
from dpt.kernels import patch_sums, shifts
from dpt.kernels.patch_constants import BLOCK, SUMS
from dpt.kernels.stripes import stripe_total_kernel


class PatchSettings(NamedTuple):
    """The settings of the similarity, as `dpt._reference.registration.patch_sums` takes them."""

    floors: tuple[float, float]
    cell: int
    sharpness: float


@cache
def _choose(formula: Formula, on_cuda: bool, forced: Backend | str | None) -> Backend:
    return choose([formula], "float32", on_cuda=on_cuda, numerics="fast", forced=forced).backend


def score_shifts(
    depths: wp.array, measured_edges: NDArray, floor: float, forced: Backend | str | None
) -> NDArray[np.float32]:
    """Return (V, shifts down, shifts across)."""
    run = Launcher(device := wp.get_device(depths.device))
    backend = _choose(Formula.PROJECTION_SHIFT_SCORES, device.is_cuda, forced)
    if backend is Backend.REFERENCE:
        exact = measured_edges.astype(np.float64)
        return np.array([reference.shift_scores(one, exact, floor) for one in as_floats(depths)], np.float32)
    # Shifts are padded to whole groups, which are scored together.
    (count, rows, columns), is_simd = depths.shape, backend is Backend.SIMD
    size = np.subtract(measured_edges.shape[1:], (rows, columns)) + 2
    spare = -size % (shifts.SHIFT_ROWS, shifts.SHIFT_COLUMNS if is_simd else 1)
    padded = np.pad(measured_edges.astype(np.float32, copy=False), [(0, 0), (0, spare[0]), (0, spare[1])])
    edges = to_device(padded, device).reshape(padded.shape)
    scores = allocate((count, *(size + spare).tolist()), wp.float32, device)
    if is_simd:
        run.workers(shifts.simd_shift_scores, count, depths, edges, floor, scores)
    else:
        own = allocate((count, rows - 1, columns - 1), wp.vec2, device)
        run.each(shifts.normalise_edges, own.size, depths, floor, own)
        run.each(shifts.shift_scores, scores.size // shifts.SHIFT_ROWS, own, edges, scores, grain=64)
    return scores.numpy()[:, : size[0], : size[1]]


def sum_patches(images: list[wp.array], settings: PatchSettings, forced: Backend | str | None) -> Floats:
    """Return the sums of each block of patches, (V, blocks down, blocks across, SUMS).

    `images` holds the depths, and then their Jacobian, the targets and the weights, all three flat.
    """
    run, (count, *sides) = Launcher(device := wp.get_device(images[0].device)), images[0].shape
    backend = _choose(Formula.PROJECTION_NORMAL_EQUATIONS, device.is_cuda, forced)
    if backend is Backend.REFERENCE:
        stacks = zip(*(as_floats(image).reshape(count, *sides, -1) for image in images), strict=True)
        return np.array([reference.patch_sums(d, j, t, w[..., 0], *settings) for d, j, t, w in stacks])
    cells = [(side - 1) // settings.cell for side in sides]
    layout = (count, *(ceil_div(each - 1, BLOCK) for each in cells))
    blocks, numbers = math.prod(layout), (wp.vec2(*settings.floors), settings.cell, settings.sharpness)
    sums = allocate(blocks * SUMS, wp.float64, device)
    if backend is Backend.SIMD:
        run.workers(patch_sums.simd_patch_sums, blocks, *images, *numbers, sums)
    else:
        from dpt.kernels import patches

        # Each moment has a plane of its own, so that neighbouring threads use neighbouring words.
        moments = allocate((patches.MOMENTS, count, *cells), wp.float32, device).transpose((1, 2, 3, 0))
        run.each(patches.cell_moments, count * math.prod(cells), *images, settings.cell, moments, grain=256)
        terms = allocate((blocks, SUMS, BLOCK**2), wp.float64, device)
        run.each(patches.patch_terms, blocks * BLOCK**2, moments, *numbers, terms, grain=256)
        # Nothing reads this status, because the caller checks the sums themselves.
        status = allocate(1, wp.int32, device)
        run.each(stripe_total_kernel(wp.float64), sums.size, terms.flatten(), BLOCK**2, sums, status, False)
    return sums.numpy().reshape(*layout, SUMS).copy()
