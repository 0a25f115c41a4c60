"""How each back end deforms. The inputs are the volume, the coefficients, and for a tangent their change."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import warp as wp

from dpt._arguments import Floats, ceil_div
from dpt._reference import deformation as reference
from dpt._runtime.buffers import Output
from dpt._runtime.host_results import ReferenceEngine
from dpt.backends._names import by_backend
from dpt.kernels import deformation as kernels
from dpt.kernels.values import scan_kernel

# The most voxels in a run: one sector of a GPU's memory.
_LONGEST_RUN = 8
# The fewest voxels that are worth a CPU's thread.
_GRAIN = 1 << 14


def _make_reference(workspace: Any) -> ReferenceEngine:
    shape, to_voxels = workspace.grid.shape, np.linalg.inv(workspace.grid.affine[:3, :3])

    def arrange(volume: Floats, *fields: Floats) -> list[Floats]:
        return [volume.reshape(shape), *(one.reshape(*workspace.controls, 3) @ to_voxels.T for one in fields)]

    def result(*inputs: Floats) -> Floats:
        return reference.deform(*arrange(*inputs)) if len(inputs) == 2 else reference.jvp(*arrange(*inputs))

    def cotangents(seeds: Floats, *inputs: Floats) -> tuple[Floats, Floats]:
        (volume, field), seeds = arrange(*inputs), seeds.reshape(shape)
        return reference.volume_vjp(field, seeds), reference.coefficient_vjp(volume, field, seeds) @ to_voxels

    return ReferenceEngine(result, cotangents)


class ThreadEngine:
    def __init__(self, workspace: Any) -> None:
        self._workspace, upload = workspace, workspace._constant
        self._run, self._real, self._shape = workspace._run, workspace.dtype, workspace.grid.shape
        types, sizes, controls = kernels.types(self._real), self._shape[::-1], workspace.controls[::-1]
        taps = [reference.find_taps(np.arange(n), n, count) for n, count in zip(sizes, controls, strict=True)]
        firsts, weights = map(np.concatenate, zip(*taps, strict=True))
        along_run = np.arange(sizes[0]) - np.searchsorted(taps[0][0], taps[0][0])
        runs = np.append(np.flatnonzero(along_run % _LONGEST_RUN == 0), sizes[0])

        self._lattice = lattice = types.Lattice()
        lattice.sizes, lattice.controls = wp.vec3i(*sizes), wp.vec3i(*controls)
        lattice.firsts, lattice.runs = upload(firsts, wp.int32), upload(runs, wp.int32)
        lattice.weights = upload(weights, types.vec4)
        lattice.to_voxels = np.linalg.inv(workspace.grid.affine[:3, :3])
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

    def forward(self, inputs: Sequence[wp.array], out: Output) -> None:
        volume, coefficients, *change = inputs
        if change:
            self._blend(change[0], self._others)
        self._visit(kernels.TANGENT if change else kernels.SAMPLE, coefficients, volume, out.values)
        self._workspace._scan(out.values, out.status)

    def vjp(self, inputs: Sequence[wp.array], seeds: wp.array, outs: Sequence[Output | None]) -> None:
        (volume, coefficients), (by_volume, _) = inputs, outs
        for out in filter(None, outs):
            if not out.accumulate:
                self._run.zero(out.values)
            if out is by_volume:
                self._visit(kernels.TO_VOLUME, coefficients, out.values, seeds)
            else:
                self._run.zero(self._others)
                self._visit(kernels.TO_FIELD, coefficients, volume, seeds)
                self._blend(out.values, self._others, transposed=True)
            self._workspace._scan(out.values, out.status)


class SimdEngine(ThreadEngine):
    def _launch(self, mode: int, *arguments: object) -> None:
        jobs = min(self._shape[0], ceil_div(math.prod(self._shape), _GRAIN))
        self._run.workers(kernels.simd_voxels_kernel(mode), jobs, *arguments)


ENGINES = by_backend(_make_reference, ThreadEngine, SimdEngine)
