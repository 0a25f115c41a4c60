"""How each back end compares rendered images with measured ones. Rendered depths are (V, rows, columns)."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
import warp as wp
from numpy.typing import NDArray

from dpt._arguments import Floats
from dpt._reference import registration as reference
from dpt._runtime.buffers import allocate, to_device
from dpt._runtime.host_results import as_floats
from dpt._runtime.launcher import Launcher
from dpt.backends import Backend
from dpt.backends._names import by_backend
from dpt.kernels import patch_sums, shifts
from dpt.kernels.patch_constants import BLOCK, SUMS
from dpt.kernels.stripes import stripe_total_kernel


class PatchSettings(NamedTuple):
    """The settings of the similarity, as `dpt._reference.registration.patch_sums` takes them."""

    floors: tuple[float, float]
    cell: int
    sharpness: float


class Engine(ABC):
    def __init__(self, device: wp.Device) -> None:
        self._run = Launcher(device)

    @abstractmethod
    def score_shifts(self, depths: wp.array, measured_edges: NDArray, floor: float) -> NDArray[np.float32]:
        """Return (V, shifts down, shifts across)."""

    @abstractmethod
    def sum_patches(self, images: list[wp.array], settings: PatchSettings, out_sums: wp.array) -> None:
        """`images` holds the depths, and then their Jacobian, the targets and the weights, all three flat."""


class ReferenceEngine(Engine):
    def score_shifts(self, depths: wp.array, measured_edges: NDArray, floor: float) -> NDArray[np.float32]:
        edges = measured_edges.astype(np.float64)
        return np.array([reference.shift_scores(one, edges, floor) for one in as_floats(depths)], np.float32)

    def sum_patches(self, images: list[wp.array], settings: PatchSettings, out_sums: wp.array) -> None:
        stacks = (as_floats(image).reshape(*images[0].shape, -1) for image in images)
        sums: list[Floats] = [
            reference.patch_sums(depths, jacobian, target, weights[..., 0], *settings)
            for depths, jacobian, target, weights in zip(*stacks, strict=True)
        ]
        out_sums.numpy()[:] = np.ravel(sums)


class KernelEngine(Engine):
    """What the kernel back ends share: shifts are padded to whole groups, which are scored together."""

    _SHIFT_GROUP: tuple[int, int]

    def score_shifts(self, depths: wp.array, measured_edges: NDArray, floor: float) -> NDArray[np.float32]:
        size = np.subtract(measured_edges.shape[1:], depths.shape[1:]) + 2
        spare = -size % self._SHIFT_GROUP
        padded = np.pad(measured_edges.astype(np.float32, copy=False), [(0, 0), (0, spare[0]), (0, spare[1])])
        scores = allocate((len(depths), *(size + spare).tolist()), wp.float32, self._run.device)
        self._correlate(depths, to_device(padded, self._run.device).reshape(padded.shape), floor, scores)
        return scores.numpy()[:, : size[0], : size[1]]

    @abstractmethod
    def _correlate(self, depths: wp.array, edges: wp.array, floor: float, out_scores: wp.array) -> None: ...


class ThreadEngine(KernelEngine):
    """One thread per edge, column of shifts, cell or patch: the cuda and portable back ends."""

    _SHIFT_GROUP = (shifts.SHIFT_ROWS, 1)

    def _correlate(self, depths: wp.array, edges: wp.array, floor: float, out_scores: wp.array) -> None:
        count, rows, columns = depths.shape
        own = allocate((count, rows - 1, columns - 1), wp.vec2, self._run.device)
        self._run.each(shifts.normalise_edges, own.size, depths, floor, own)
        self._run.each(
            shifts.shift_scores, out_scores.size // shifts.SHIFT_ROWS, own, edges, out_scores, grain=64
        )

    def sum_patches(self, images: list[wp.array], settings: PatchSettings, out_sums: wp.array) -> None:
        from dpt.kernels import patches

        blocks, slots, device = out_sums.size // SUMS, BLOCK**2, self._run.device
        count, *sides = images[0].shape
        cells = (count, *((side - 1) // settings.cell for side in sides))
        # Each moment has a plane of its own, so that neighbouring threads use neighbouring words.
        moments = allocate((patches.MOMENTS, *cells), wp.float32, device).transpose((1, 2, 3, 0))
        self._run.each(patches.cell_moments, math.prod(cells), *images, settings.cell, moments, grain=256)
        terms = allocate((blocks, SUMS, slots), wp.float64, device)
        numbers = (wp.vec2(*settings.floors), settings.cell, settings.sharpness)
        self._run.each(patches.patch_terms, blocks * slots, moments, *numbers, terms, grain=256)
        # Nothing reads this status, because the caller checks the sums themselves.
        status = allocate(1, wp.int32, device)
        total = stripe_total_kernel(wp.float64)
        self._run.each(total, out_sums.size, terms.flatten(), slots, out_sums, status, False)


class SimdEngine(KernelEngine):
    _SHIFT_GROUP = (shifts.SHIFT_ROWS, shifts.SHIFT_COLUMNS)

    def _correlate(self, depths: wp.array, edges: wp.array, floor: float, out_scores: wp.array) -> None:
        self._run.workers(shifts.simd_shift_scores, len(depths), depths, edges, floor, out_scores)

    def sum_patches(self, images: list[wp.array], settings: PatchSettings, out_sums: wp.array) -> None:
        numbers = (wp.vec2(*settings.floors), settings.cell, settings.sharpness)
        self._run.workers(patch_sums.simd_patch_sums, out_sums.size // SUMS, *images, *numbers, out_sums)


ENGINES: dict[Backend, type[Engine]] = by_backend(ReferenceEngine, ThreadEngine, SimdEngine)
