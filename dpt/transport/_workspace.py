"""What a transport call needs ahead of time."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import warp as wp
from numpy.typing import ArrayLike

from dpt._arguments import instance_of, whole_number
from dpt._limits import Limit
from dpt._runtime.buffers import Buffer
from dpt._runtime.devices import DeviceLike
from dpt._runtime.operators import OperatorWorkspace
from dpt._spectrum import detector_response
from dpt.backends import Backend, Formula
from dpt.contracts import ResultNotice
from dpt.geometry import View
from dpt.geometry._placement import poses_for_views
from dpt.geometry._views import as_views
from dpt.transport._engines import ENGINES, Problem
from dpt.transport._scenes import describe_grid, describe_view, measure_grid
from dpt.transport._spec import Collimator, TransportSpec
from dpt.transport._tables import make_tables
from dpt.volumes import GridSpec


def checked_histories(histories: int) -> int:
    """One history has no standard error, and more than the limit would overflow the integer tallies."""
    return whole_number("histories", histories, least=2, most=Limit.HISTORIES.most)


def warn_of_empty_voxels() -> None:
    notice = (
        "some voxels are empty; no photon collides there, so their gradient lacks the scatter that "
        "matter would add. Give those that may fill a small density, or hold them fixed"
    )
    # The filters show a warning from one place once, and this is the place for every call.
    warnings.warn(ResultNotice(notice), stacklevel=1)


class TransportWorkspace(OperatorWorkspace):
    """Made by `prepare_transport`.

    Attributes:
        grid: Where the voxels are.
        views: The views, as a tuple.
        spec: What is computed.
        dtype: The Warp type of every buffer, which is FP32.
        shape: What the flat signal stands for: (V, rows, columns), or (V, 3, rows, columns) by kind.
    """

    _ENGINES, _FORMULAS = ENGINES, (Formula.TRANSPORT, Formula.TRANSPORT_VJP)
    _FAULTS = ("a density is negative or not finite", "the scatter or its gradient is not finite")

    def __init__(
        self,
        grid: GridSpec,
        views: View | Sequence[View],
        spec: TransportSpec,
        pose: ArrayLike | None,
        collimator: Collimator | None,
        cells: tuple[int, ...] | None,
        *where: Any,
    ) -> None:
        """The signal is the mean of the pixels in each of (rows, columns) equal `cells`, or the pixels."""
        self.grid, self.views = instance_of("grid", grid, GridSpec), as_views("views", views)
        instance_of("spec", spec, TransportSpec)
        if collimator is not None:
            instance_of("collimator", collimator, Collimator, "dpt.transport.Collimator")
        views, poses, cells = self.views, poses_for_views(pose, len(self.views)), cells or self.views[0].shape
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
        self._problem = Problem(tables, describe_grid(grid), beams, signals, deepest, spec.batches, planes)
        super().__init__(spec, math.prod(self.shape), where)

    def _describe(self, inputs: Sequence[Any]) -> list[Buffer]:
        size = len(self.spec.materials) * self.grid.voxels
        return [Buffer("densities", inputs[0], wp.float32, [(size,)], "active_densities", signed=False)]

    def _backward(self, inputs: Sequence[Any], *arguments: Any, validate: bool, **options: Any) -> None:
        if validate and not self._run.download(inputs[0]).reshape(-1, self.grid.voxels).any(axis=0).all():
            warn_of_empty_voxels()
        super()._backward(inputs, *arguments, validate=validate, **options)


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
    return TransportWorkspace(grid, views, spec, pose, collimator, None, device, stream, backend)
