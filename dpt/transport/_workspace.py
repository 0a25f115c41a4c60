"""What a transport call needs ahead of time."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import warp as wp
from numpy.typing import ArrayLike

from dpt._arguments import Floats, instance_of, whole_number
from dpt._limits import Limit
from dpt._runtime.devices import DeviceLike, resolve_device
from dpt._runtime.workspace import Workspace
from dpt._spectrum import detector_response
from dpt.backends import Backend, Choice, Formula, Precision
from dpt.backends._names import by_backend
from dpt.backends._table import choose
from dpt.geometry import View
from dpt.geometry._placement import poses_for_views
from dpt.geometry._views import as_views
from dpt.transport._engines import Engine, Problem, ReferenceEngine, SimdEngine, ThreadEngine
from dpt.transport._scenes import describe_grid, describe_view, measure_grid
from dpt.transport._spec import Collimator, TransportSpec
from dpt.transport._tables import make_tables
from dpt.volumes import GridSpec

_ENGINES: dict[Backend, type[Engine]] = by_backend(ReferenceEngine, ThreadEngine, SimdEngine)


def checked_histories(histories: int) -> int:
    """One history has no standard error, and more than the limit would overflow the integer tallies."""
    return whole_number("histories", histories, least=2, most=Limit.HISTORIES.most)


def make_keys(seed: int, views: int, gradient: bool = False) -> list[int]:
    """Return each view's key. The signal, its gradient and the quantum noise of one seed share none."""
    seed = whole_number("seed", seed, least=0, most=2**64 - 1)
    return np.random.SeedSequence(seed, spawn_key=(1 + gradient,)).generate_state(views, np.uint64).tolist()


class TransportWorkspace(Workspace):
    """Made by `prepare_transport`.

    Attributes:
        grid: Where the voxels are.
        views: The views, as a tuple.
        spec: What is computed.
        dtype: The Warp type of every buffer, which is FP32.
        shape: What the flat signal stands for: (V, rows, columns), or (V, 3, rows, columns) by kind.
    """

    _FAULTS = ("a density is negative or not finite", "the scatter or its gradient is not finite")

    def __init__(
        self,
        grid: GridSpec,
        views: tuple[View, ...],
        poses: Floats,
        collimator: Collimator | None,
        cells: tuple[int, ...],
        spec: TransportSpec,
        device: wp.Device,
        stream: wp.Stream | None,
        choice: Choice,
    ) -> None:
        super().__init__(device, stream, choice)
        self.grid, self.views, self.spec, self.dtype = grid, views, spec, wp.float32
        self.shape = (len(views), 3, *cells) if spec.by_kind else (len(views), *cells)
        planes = 3 if spec.by_kind else 1
        Limit.ELEMENTS.check(len(spec.materials) * grid.voxels, "the buffer of densities")
        Limit.ELEMENTS.check(
            max(spec.batches, len(views)) * planes * math.prod(cells), "the buffer of tallies"
        )
        beams = [
            describe_view(grid, view, poses[index % len(poses)], collimator, cells, spec.method == "forced")
            for index, view in enumerate(views)
        ]
        tables = make_tables(spec)
        fullest = sum(spec.photons) * detector_response(spec.energies_kev, spec.detector).max()
        signals = np.array([fullest * (b.field_size / b.size * b.pixels).prod() for b in beams])
        deepest = float(tables.typical.max()) * measure_grid(grid)
        self._problem = Problem(
            tables, describe_grid(grid), beams, signals, deepest, spec.batches, planes, spec.active_densities
        )
        self._engine = _ENGINES[choice.backend](self._problem, self._run, self._scratch)


def prepare_cells(
    grid: GridSpec,
    views: View | Sequence[View],
    spec: TransportSpec,
    pose: ArrayLike | None,
    collimator: Collimator | None,
    cells: tuple[int, ...] | None,
    device: DeviceLike,
    stream: wp.Stream | None,
    backend: Backend | str | None,
) -> TransportWorkspace:
    """Prepare for the mean of the pixels in each of (rows, columns) equal `cells`, or for the pixels."""
    instance_of("grid", grid, GridSpec)
    listed = as_views("views", views)
    instance_of("spec", spec, TransportSpec)
    poses = poses_for_views(pose, len(listed))
    if collimator is not None:
        instance_of("collimator", collimator, Collimator, "dpt.transport.Collimator")
    resolved = resolve_device(device, stream, backend)
    formulas = (Formula.TRANSPORT, Formula.TRANSPORT_VJP)
    choice = choose(formulas, Precision.FLOAT32, on_cuda=resolved.is_cuda, numerics="fast", forced=backend)
    cells = cells or listed[0].shape
    return TransportWorkspace(grid, listed, poses, collimator, cells, spec, resolved, stream, choice)


def prepare_transport(
    grid: GridSpec,
    views: View | Sequence[View],
    spec: TransportSpec,
    *,
    pose: ArrayLike | None = None,
    collimator: Collimator | None = None,
    device: DeviceLike = None,
    stream: wp.Stream | None = None,
    backend: Backend | str | None = None,
) -> TransportWorkspace:
    """Choose a back end, load its kernels and allocate all that later calls need. Needs the extra `spectral`.

    Args:
        grid: Each voxel is uniform, and outside the grid is vacuum.
        views: One view, or a sequence of views of one shape. Scatter is smooth, and its noise grows with
            the number of pixels, so bin them.
        spec: What to compute.
        pose: The 4x4 matrix from the grid's frame to the world, or (V, 4, 4). It is not differentiated.
        collimator: The beam's field. By default it covers just the detector.
        device: By default CUDA when present, else the CPU.
        stream: The CUDA stream for all calls; by default the device's current one.
        backend: Forces a back end, and raises `ContractError` if it declines.
    """
    return prepare_cells(grid, views, spec, pose, collimator, None, device, stream, backend)
