"""How each back end deforms. Every array here is flat and has been checked."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
import warp as wp

from dpt._arguments import Floats, ceil_div
from dpt._reference import deformation as reference
from dpt._runtime.host_results import as_floats, store_result
from dpt._runtime.signal_calls import Output
from dpt.backends._names import Backend, by_backend
from dpt.kernels import deformation as kernels
from dpt.kernels.values import scan_kernel

if TYPE_CHECKING:
    from dpt.deformation._workspace import DeformationWorkspace

# The most voxels in a run: one sector of a GPU's memory.
_LONGEST_RUN = 8
# The fewest voxels that are worth a CPU's thread.
_GRAIN = 1 << 14


class ReferenceEngine:
    def __init__(self, workspace: DeformationWorkspace) -> None:
        self._shape, self._controls = workspace.grid.shape, workspace.controls
        self._to_voxels = np.linalg.inv(workspace.grid.affine[:3, :3])

    def _shape_up(self, volume: wp.array, coefficients: wp.array) -> tuple[Floats, Floats]:
        in_mm = as_floats(coefficients).reshape(*self._controls, 3)
        return as_floats(volume).reshape(self._shape), in_mm @ self._to_voxels.T

    def sample(self, volume: wp.array, coefficients: wp.array, changes: wp.array | None, out: Output) -> None:
        """Write the deformed volume or, given `changes` of the coefficients, its tangent."""
        inputs = self._shape_up(volume, coefficients)
        if changes is None:
            store_result(lambda: reference.deform(*inputs), *out)
        else:
            store_result(lambda: reference.jvp(*inputs, self._shape_up(volume, changes)[1]), *out)

    def volume_vjp(self, coefficients: wp.array, seeds: wp.array, out: Output) -> None:
        store_result(lambda: reference.volume_vjp(*self._shape_up(seeds, coefficients)[::-1]), *out)

    def coefficient_vjp(self, volume: wp.array, coefficients: wp.array, seeds: wp.array, out: Output) -> None:
        inputs = *self._shape_up(volume, coefficients), as_floats(seeds).reshape(self._shape)
        store_result(lambda: reference.coefficient_vjp(*inputs) @ self._to_voxels, *out)


class ThreadEngine:
    def __init__(self, workspace: DeformationWorkspace) -> None:
        self._run, self._real, self._shape = workspace._run, workspace.dtype, workspace.grid.shape
        types, sizes, controls = kernels.types(self._real), self._shape[::-1], workspace.controls[::-1]
        taps = [reference.find_taps(np.arange(n), n, count) for n, count in zip(sizes, controls, strict=True)]
        firsts, weights = map(np.concatenate, zip(*taps, strict=True))
        along_run = np.arange(sizes[0]) - np.searchsorted(taps[0][0], taps[0][0])
        runs = np.append(np.flatnonzero(along_run % _LONGEST_RUN == 0), sizes[0])

        def upload(values: np.ndarray, dtype: type) -> wp.array:
            array = workspace._scratch(len(values), dtype)
            self._run.upload(array, values)
            return array

        self._lattice = lattice = types.Lattice()
        lattice.sizes, lattice.controls = wp.vec3i(*sizes), wp.vec3i(*controls)
        lattice.firsts, lattice.runs = upload(firsts, wp.int32), upload(runs, wp.int32)
        lattice.weights, lattice.to_voxels = (
            upload(weights, types.vec4),
            np.linalg.inv(workspace.grid.affine[:3, :3]),
        )
        self._runs = sizes[2] * sizes[1] * (len(runs) - 1)
        items, spec = sizes[2] * controls[0] * controls[1], workspace.spec
        self._planes = workspace._scratch(items, types.vec3)
        self._others = workspace._scratch(items if spec.active_coefficients else 1, types.vec3)
        if workspace.device.is_cuda:
            modes = [kernels.SAMPLE] + [kernels.TO_VOLUME] * spec.active_volume
            for mode in modes + [kernels.TANGENT, kernels.TO_FIELD] * spec.active_coefficients:
                self._run.load(kernels.voxels_kernel(self._real, mode))
            for transposed in {False, spec.active_coefficients}:
                self._run.load(kernels.planes_kernel(self._real, transposed))
            self._run.load(scan_kernel(self._real))

    def _blend(self, coefficients: wp.array, planes: wp.array, *, transposed: bool = False) -> None:
        count = coefficients.size // 3 if transposed else self._planes.size
        arguments = self._lattice, coefficients, planes
        self._run.each(kernels.planes_kernel(self._real, transposed), count, *arguments, grain=4096)

    def _launch(self, mode: int, *arguments: object) -> None:
        # Sums take one thread on the CPU, where Warp's atomics are plain adds.
        kernel, serial = kernels.voxels_kernel(self._real, mode), mode >= kernels.TO_FIELD
        self._run.each(kernel, self._runs, *arguments, grain=_GRAIN // _LONGEST_RUN, serial=serial)

    def _visit(self, mode: int, coefficients: wp.array, volume: wp.array, values: wp.array) -> None:
        self._blend(coefficients, self._planes)
        self._launch(mode, self._lattice, self._planes, self._others, volume, values)

    def sample(self, volume: wp.array, coefficients: wp.array, changes: wp.array | None, out: Output) -> None:
        if changes is not None:
            self._blend(changes, self._others)
        self._visit(kernels.SAMPLE if changes is None else kernels.TANGENT, coefficients, volume, out.values)

    def volume_vjp(self, coefficients: wp.array, seeds: wp.array, out: Output) -> None:
        if not out.accumulate:
            self._run.zero(out.values)
        self._visit(kernels.TO_VOLUME, coefficients, out.values, seeds)

    def coefficient_vjp(self, volume: wp.array, coefficients: wp.array, seeds: wp.array, out: Output) -> None:
        self._run.zero(self._others)
        self._visit(kernels.TO_FIELD, coefficients, volume, seeds)
        if not out.accumulate:
            self._run.zero(out.values)
        self._blend(out.values, self._others, transposed=True)


class SimdEngine(ThreadEngine):
    def _launch(self, mode: int, *arguments: object) -> None:
        jobs = min(self._shape[0], ceil_div(math.prod(self._shape), _GRAIN))
        self._run.workers(kernels.simd_voxels_kernel(mode), jobs, *arguments)


ENGINES: dict[Backend, type[ReferenceEngine | ThreadEngine]] = by_backend(
    ReferenceEngine, ThreadEngine, SimdEngine
)
