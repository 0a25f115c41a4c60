"""Laying an earlier CT over the reference volume of a moving scan."""

from __future__ import annotations

from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from dpt._arguments import Floats
from dpt._motion.field import Deformer, Field, coarsen, measure_width
from dpt._motion.fitting import FieldFit
from dpt._motion.matching import Detail, Match
from dpt._reconstruction.boxes import resample
from dpt._registration.job import register
from dpt._runtime.devices import DeviceLike
from dpt._scan import Scan
from dpt.contracts import ContractError
from dpt.volumes import GridSpec, Volume

# For each level: voxels across the reference, Gauss-Newton steps, and the conjugate gradients in each.
_LEVELS = ((20, 4, 8), (40, 4, 12), (80, 4, 15), (128, 2, 15))
_LEAST_SIMILARITY = 0.85


class PlacedPrior:
    """A CT in 1/mm, deformed from a pose onto a reference volume, which counts where `seen` is 1.

    Attributes:
        similarity: The correlation of the two volumes' detail.
        matches: Whether that is high enough for the same anatomy.
    """

    def __init__(
        self, volume: Volume, pose: Floats, reference: Volume, seen: NDArray, device: DeviceLike
    ) -> None:
        self._volume, self._pose, self._device = volume, pose, device
        fit = FieldFit(reference)
        for across, steps, iterations in _LEVELS:
            grid, wanted, weights = coarsen(
                reference.grid, measure_width(reference.grid) / across, reference.values, seen
            )
            (values, inside), field = self._place(grid), Field(grid, fit.field.coefficients)
            detail = Detail(wanted, weights * field.apply(inside, device) > 0.7)
            fit.improve(Match(Deformer(grid, field.controls, device), values, [detail]), steps, iterations)
            if grid.shape == reference.grid.shape:
                break
        self._field = Field(grid, fit.field.coefficients)
        detail.compare(model := self._field.apply(values, device))
        self._gain = np.vdot(detail.weights, wanted) / (np.vdot(detail.weights, model) or 1)
        self.similarity, self.matches = detail.similarity, detail.similarity >= _LEAST_SIMILARITY

    def _place(self, grid: GridSpec) -> list[NDArray]:
        """Return the CT at its pose on a grid, and 1 where it reaches."""
        source, values = coarsen(self._volume.grid, min(grid.spacing_mm), self._volume.values)
        axes = self._pose[:3, :3] @ np.reshape(source.orientation, (3, 3))
        source = GridSpec(source.shape, source.spacing_mm, self._pose[:3] @ [*source.origin_mm, 1], axes)
        inside = np.pad(np.ones(np.maximum(np.subtract(source.shape, 2), 0), np.float32), 1)
        return [resample(each, source, grid) for each in (values, inside)]

    def carry(self, points_mm: Floats) -> Floats:
        return self._field.carry(points_mm @ self._pose[:3, :3].T + self._pose[:3, 3])

    def render(self, grid: GridSpec) -> NDArray:
        return self._gain * self._field.transfer(grid).apply(np.multiply(*self._place(grid)), self._device)


def place_prior(
    volume: Volume, reference: Volume, seen: NDArray, scan: Scan, device: DeviceLike
) -> PlacedPrior:
    """Align the CT from where it lies and, if that fails, from where three views put it."""
    fits = [PlacedPrior(volume, np.eye(4), reference, seen, device)]
    if not fits[0].matches:
        few = scan.select(np.arange(3) * len(scan.views) // 5)
        with suppress(ContractError):
            pose = register(volume, few.depths[:], few.views, device=device).pose
            fits.append(PlacedPrior(volume, pose, reference, seen, device))
    return max(fits, key=lambda fit: fit.similarity)
