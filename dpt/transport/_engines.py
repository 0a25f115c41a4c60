"""How each back end runs transport, one view at a time. The only input is the densities.

Besides `forward` and `vjp`, an engine has the steps for a job that adds histories until it has enough. After
`load`, each view is begun, followed through any ranges of histories, and read.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import warp as wp
from numpy.typing import NDArray

from dpt._arguments import Floats, whole_number
from dpt._reference import transport as reference
from dpt._runtime.buffers import Output
from dpt._runtime.host_results import as_floats, store_result
from dpt.backends._names import by_backend
from dpt.kernels.noise import _GOLDEN
from dpt.kernels.transport import constants as c
from dpt.kernels.transport import maps, scene
from dpt.kernels.transport.histories import follow_histories
from dpt.kernels.transport.simd import simd_history_kernel


class Problem(NamedTuple):
    """All that is fixed when a workspace is prepared.

    Attributes:
        signals: For each view, its signal if every photon scored 1 in one pixel.
        deepest: The most optical depth that a density of 1 g/cm^3 could give a typical photon.
    """

    tables: reference.Tables
    lattice: reference.Lattice
    beams: Sequence[reference.Beam]
    signals: Floats
    deepest: float
    batches: int
    planes: int

    @property
    def view_values(self) -> int:
        """The values in one view's signal."""
        return self.planes * int(self.beams[0].pixels.prod())


def make_keys(seed: int, views: int, gradient: bool = False) -> list[int]:
    """Return each view's key. The signal, its gradient and the quantum noise of one seed share none."""
    seed = whole_number("seed", seed, least=0, most=2**64 - 1)
    return np.random.SeedSequence(seed, spawn_key=(1 + gradient,)).generate_state(views, np.uint64).tolist()


def _split(histories: range, size: int) -> Iterator[range]:
    return (histories[start : start + size] for start in range(0, len(histories), size))


class ReferenceEngine:
    _CHUNK = 1 << 16

    def __init__(self, workspace: Any) -> None:
        self._problem: Problem = workspace._problem

    def load(self, densities: wp.array, status: wp.array) -> None:
        values = densities.numpy()
        if not (np.isfinite(values) & (values >= 0)).all():
            status.numpy()[maps.DENSITY_FAULT] = 1

    @np.errstate(all="ignore")
    def begin(self, densities: wp.array, view: int) -> None:
        problem = self._problem
        values = as_floats(densities).reshape(len(problem.tables.typical), -1)
        self._transport = reference.Transport(values, problem.tables, problem.lattice, problem.beams[view])
        self._images = np.zeros((problem.batches, problem.planes, problem.view_values // problem.planes))
        self._totals = np.zeros(c.TOTALS)

    @np.errstate(all="ignore")
    def follow(self, densities: wp.array, view: int, key: int, histories: range) -> None:
        for part in _split(histories, self._CHUNK):
            self._transport.tally(key, np.arange(part.start, part.stop), self._images, self._totals)

    def read(self, view: int) -> tuple[Floats, Floats]:
        """Return the batches' scores (batches, values), and the weights' sums times 1, E and E^2 in keV."""
        return self._images.reshape(len(self._images), -1), self._totals[c.MOMENTS :]

    @np.errstate(all="ignore")
    def forward(self, inputs: Sequence[wp.array], out: Output, *also: Any, histories: int, seed: int) -> None:
        self.load(inputs[0], out.status)
        for view, key in enumerate(make_keys(seed, len(self._problem.beams))):
            self.begin(inputs[0], view)
            self.follow(inputs[0], view, key, range(histories))
            mean, deviations = reference.deviate(self.read(view)[0] * self._problem.signals[view], histories)
            results = mean, np.linalg.norm(deviations, axis=0), self._totals[: c.MOMENTS] / histories
            for values, array in zip(results, (out.values, *also), strict=False):
                if array is not None:
                    part = array[view * values.size : (view + 1) * values.size]
                    store_result(values, Output(part, out.status), maps.OUTPUT_FAULT)

    @np.errstate(all="ignore")
    def vjp(
        self, inputs: Sequence[wp.array], seeds: wp.array, outs: list[Output], histories: int, seed: int
    ) -> None:
        (densities,), (out,), problem = inputs, outs, self._problem
        self.load(densities, out.status)
        keys = make_keys(seed, len(problem.beams), gradient=True)
        gradient = np.zeros(densities.size).reshape(len(problem.tables.typical), -1)
        for view, cotangents in enumerate(as_floats(seeds).reshape(len(keys), problem.planes, -1)):
            self.begin(densities, view)
            scaled = cotangents * problem.signals[view] / histories
            for part in _split(range(histories), self._CHUNK):
                self._transport.differentiate(keys[view], np.arange(part.start, part.stop), scaled, gradient)
        store_result(gradient, out, maps.OUTPUT_FAULT)


def _fill(struct: Any, **fields: Any) -> Any:
    for name, value in fields.items():
        if isinstance(value, np.ndarray):
            value = struct._cls.vars[name].type(*value.ravel().tolist())
        setattr(struct, name, value)
    return struct


class KernelEngine:
    """One thread per history. The `simd` twin takes a job of many histories at once."""

    # The histories of one launch. A display's watchdog would end a kernel that ran for seconds.
    _CHUNK = 1 << 22

    def __init__(self, workspace: Any, simd: bool = False) -> None:
        self._problem: Problem = workspace._problem
        self._run, self._kernel = workspace._run, simd_history_kernel() if simd else follow_histories
        problem, allocate = self._problem, workspace._scratch
        tables, lattice = problem.tables, problem.lattice
        materials, voxels = len(tables.typical), int(lattice.sizes.prod())
        stride = 4 * (materials // 4 + 1)

        def upload(values: NDArray, width: int | None = None) -> wp.array:
            padded = values if width is None else np.pad(values, ((0, 0), (0, width - values.shape[1])))
            return workspace._constant(padded.ravel(), wp.float32)

        counts = [int(lattice.count_cells(shift).prod()) for shift in lattice.shifts]
        self._pyramid = allocate(materials * sum(counts), wp.float32)
        ends = (materials * np.cumsum([0, *counts])).tolist()
        self._levels = [self._pyramid[start:end] for start, end in pairwise(ends)]
        self._medium = _fill(
            scene.Medium(),
            attenuation=upload(tables.attenuation, stride),
            kinds=upload(tables.kinds),
            quantiles=upload(np.stack([tables.quantiles[:, :, :-1], tables.quantiles[:, :, 1:]], axis=-1)),
            factors=upload(tables.factors),
            lines=upload(tables.lines, 4),
            typical=upload(tables.typical),
            cells=allocate(counts[0] * stride, wp.float32),
            importance=allocate(int(lattice.count_cells(lattice.importance_shift).prod()), wp.float32),
            response=tables.response,
            hardness_per_kev=1 / float(tables.lines[:, 1].max()),
            voxels=voxels,
            materials=materials,
            stride=stride,
            **lattice._asdict(),
        )
        self._tally = _fill(
            scene.Tally(),
            images=allocate(problem.batches * problem.view_values, wp.int64),
            totals=allocate(problem.batches * c.TOTALS, wp.int64),
            gradient=allocate(materials * voxels if workspace.spec.active_densities else 1, wp.int64),
            largest=allocate(1, wp.int32),
            batches=problem.batches,
            planes=problem.planes,
        )
        self._beams = [_fill(scene.Beam(), **beam._asdict()) for beam in problem.beams]
        for kernel in (*maps.KERNELS, self._kernel):
            self._run.load(kernel)

    def load(self, densities: wp.array, status: wp.array) -> None:
        """Make what all views share. It holds until the densities change."""
        lattice, values, below = self._problem.lattice, densities, 0
        for shift, level in zip(lattice.shifts, self._levels, strict=True):
            sizes = wp.vec3i(*lattice.count_cells(below).tolist())
            self._run.each(
                maps.pool_highest, level.size, values, sizes, shift - below, level, status, grain=4096
            )
            values, below = level, shift
        blocks = self._medium.cells.size // self._medium.stride
        self._run.each(maps.choose_cells, blocks, self._medium, self._pyramid, below, grain=4096)

    def begin(self, densities: wp.array, view: int) -> None:
        self._run.zero(self._tally.images)
        self._run.zero(self._tally.totals)
        self._rate_cells(densities, view)

    def follow(self, densities: wp.array, view: int, key: int, histories: range) -> None:
        self._follow(densities, view, key, histories, None, self._score_steps(view))

    def read(self, view: int) -> tuple[Floats, Floats]:
        images, totals = (
            self._run.download(sums).reshape(self._problem.batches, -1) / self._score_steps(view)
            for sums in (self._tally.images, self._tally.totals)
        )
        return images, totals[:, c.MOMENTS :].sum(axis=0) / self._medium.hardness_per_kev ** np.arange(3)

    def forward(self, inputs: Sequence[wp.array], out: Output, *also: Any, histories: int, seed: int) -> None:
        """`also` is nothing, or the standard error and the energies, each of which may be None."""
        problem, (errors, energies) = self._problem, also or (None, None)

        def average(view: int, sums: wp.array, count: int, scale: float, *outputs: wp.array | None) -> None:
            arguments = sums, problem.batches, histories, scale, view * count, *outputs, out.status
            self._run.each(maps.average_batches, count, *arguments, grain=2048)

        self.load(inputs[0], out.status)
        for view, key in enumerate(make_keys(seed, len(problem.beams))):
            self.begin(inputs[0], view)
            self.follow(inputs[0], view, key, range(histories))
            scale = float(problem.signals[view] / self._score_steps(view))
            average(view, self._tally.images, problem.view_values, scale, out.values, errors)
            if energies is not None:
                average(view, self._tally.totals, c.MOMENTS, 1 / c.ENERGY_STEPS, energies, None)

    def vjp(
        self, inputs: Sequence[wp.array], seeds: wp.array, outs: list[Output], histories: int, seed: int
    ) -> None:
        (densities,), (out,), problem, tally = inputs, outs, self._problem, self._tally
        self.load(densities, out.status)
        self._run.zero(tally.gradient)
        self._run.zero(tally.largest)
        self._run.each(maps.find_largest, seeds.size, seeds, tally, serial=True)
        # A history's weights add up to a chance, which is about 1 / trials at most. This size of step leaves
        # the sums of all the histories a margin of 2^14 against overflow.
        heaviest = math.fsum(
            s / max(b.trials, 1) for s, b in zip(problem.signals, problem.beams, strict=True)
        )
        step = heaviest * (1 + problem.deepest) * 2**14 / c.MOST_STEPS
        for view, key in enumerate(make_keys(seed, len(problem.beams), gradient=True)):
            self._rate_cells(densities, view)
            steps = float(problem.signals[view] / (histories * step))
            self._follow(densities, view, key, range(histories), seeds, steps)
        self._run.each(maps.scale_gradient, densities.size, tally, step, *out)

    def _score_steps(self, view: int) -> float:
        return c.SCORE_STEPS * max(self._problem.beams[view].trials, 1)

    def _rate_cells(self, densities: wp.array, view: int) -> None:
        if self._problem.beams[view].trials:
            cells = self._medium.importance.size
            self._run.each(maps.rate_cells, cells, self._medium, self._beams[view], densities, grain=512)

    def _follow(
        self, densities: wp.array, view: int, key: int, histories: range, seeds: wp.array | None, steps: float
    ) -> None:
        for part in _split(histories, self._CHUNK):
            # SplitMix64 adds this constant to its state once per draw.
            moved = wp.uint64((key + part.start * int(_GOLDEN)) % 2**64)
            of_view = self._medium, self._beams[view], densities, moved, part.start % self._problem.batches
            arguments = *of_view, seeds, view * self._problem.view_values, steps, self._tally
            self._run.each(self._kernel, len(part), *arguments, grain=1024, scratch=True)


ENGINES = by_backend(ReferenceEngine, KernelEngine, partial(KernelEngine, simd=True))
