"""How each back end pairs the births and deaths of a grid. Values are flat and have been checked."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass

import numpy as np
import warp as wp

from dpt._arguments import ceil_div, finite_number, one_of
from dpt._reference.persistence import grid_pairs
from dpt._runtime.launcher import CUDA_LANES, Launcher
from dpt.backends._names import Backend, by_backend
from dpt.contracts import ContractError
from dpt.kernels.h0_bars import RUN, counts_to_offsets, listing_kernel
from dpt.kernels.h0_grid import DESCENT_JOB, FACES, FULL, descent_kernel, merge_kernel


@dataclass(frozen=True)
class Filtration:
    """The checked options of a grid's persistence."""

    superlevel: bool
    full: bool
    threshold: float

    @classmethod
    def parse(cls, filtration: str, connectivity: str, threshold: float) -> "Filtration":
        if finite_number("threshold", threshold) < 0:
            raise ContractError(f"threshold is {threshold}; a number that is not negative is needed")
        return cls(
            one_of("filtration", filtration, ("sublevel", "superlevel")) == "superlevel",
            one_of("connectivity", connectivity, ("face", "full")) == "full",
            float(threshold),
        )


class ReferenceEngine:
    def __init__(self, shape: tuple[int, ...], rule: Filtration, *unused: object) -> None:
        self._shape, self._rule = shape, rule

    def pair(self, values: wp.array, pairs: wp.array, count: wp.array, status: wp.array) -> None:
        """Write the first rows of `pairs`, and their `count`."""
        bars = grid_pairs(values.numpy().reshape(self._shape), **asdict(self._rule))
        pairs.numpy()[: len(bars)] = bars
        count.numpy()[0] = len(bars)
        status.numpy()[0] |= np.isnan(values.numpy()).any()


class ThreadEngine:
    """One thread per voxel: the cuda and portable back ends."""

    _SIMD = False

    def __init__(
        self, shape: tuple[int, ...], rule: Filtration, dtype: type, run: Launcher, allocate: Callable
    ) -> None:
        self._rule, self._dtype, self._run = rule, dtype, run
        # (nx, ny, nz), where an image has one slice.
        self._size = wp.vec3i(*(*shape[::-1], 1)[:3])
        voxels = math.prod(shape)
        self._downhill, self._apart = allocate(voxels, wp.int32), allocate(voxels, wp.int32)
        self._links = allocate(voxels, wp.int64)
        self._offsets = allocate(ceil_div(voxels, RUN), wp.int32)
        self._descend = descent_kernel(dtype, self._SIMD)
        for kernel in (self._descend, merge_kernel(dtype), listing_kernel(dtype)):
            run.load(kernel)
        run.load(counts_to_offsets, CUDA_LANES)

    def pair(self, values: wp.array, pairs: wp.array, count: wp.array, status: wp.array) -> None:
        run, rule = self._run, self._rule
        grid_and_rule = (values, self._size, -1 if rule.superlevel else 1, FULL if rule.full else FACES)
        arguments = (*grid_and_rule, self._downhill, self._apart, self._links)
        run.each(self._descend, values.size, *arguments, grain=DESCENT_JOB)
        run.each(merge_kernel(self._dtype), values.size, *arguments)

        listing, runs = listing_kernel(self._dtype), self._offsets.size
        tree = (values, self._downhill, self._links, rule.threshold)
        run.each(listing, runs, *tree, True, self._offsets, pairs, status, grain=1024)
        run.blocks(counts_to_offsets, 1, CUDA_LANES, self._offsets, count)
        run.each(listing, runs, *tree, False, self._offsets, pairs, status, grain=1024)


class SimdEngine(ThreadEngine):
    """The same steps, with the first in vectors."""

    _SIMD = True


ENGINES: dict[Backend, Callable] = by_backend(ReferenceEngine, ThreadEngine, SimdEngine)
