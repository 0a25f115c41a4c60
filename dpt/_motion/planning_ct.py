"""Laying an earlier CT over the reference volume of a moving scan."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import warp as wp
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter

from dpt._arguments import Floats
from dpt._motion.field import Field
from dpt._motion.matching import coarsen
from dpt._motion.modes import improve, resample, sum_tensors, transfer
from dpt._registration.job import register
from dpt._runtime.devices import DeviceLike
from dpt._scan import Scan
from dpt._solvers.gauss_newton import dot
from dpt._solvers.vectors import Vectors
from dpt.contracts import ContractError
from dpt.deformation import deform, deformation_jvp, deformation_vjp, prepare_deformation
from dpt.volumes import GridSpec, Volume

# In voxels: what is smoother than this is left out, since scatter and hardening change it.
_BACKGROUND = 2.0
# In voxels: the gain is taken to be constant over this distance.
_GAIN_LENGTH = 4.0
_STEPS = 4
# As a share of the tensors. It is stiffer than the motion's, so that other anatomy cannot be bent to fit.
_STIFFNESS = 0.1
_LEAST_SIMILARITY = 0.9


@dataclass(frozen=True, eq=False)
class PlacedPrior:
    """The CT at `pose`, deformed by `field`, times `gain`, has this correlation with the reference."""

    volume: Volume
    pose: Floats
    field: Field
    gain: float = 1.0
    similarity: float = 0.0

    @property
    def matches(self) -> bool:
        return bool(self.similarity >= _LEAST_SIMILARITY and self.field.find_least_volumes().min() > 0)

    def carry(self, points_mm: Floats) -> Floats:
        return self.field.carry(points_mm @ self.pose[:3, :3].T + self.pose[:3, 3])

    def place(self, grid: GridSpec) -> tuple[NDArray, NDArray]:
        """Return the CT at its pose on a grid, and 1 where it reaches."""
        small, back = coarsen(self.volume, min(grid.spacing_mm)), np.linalg.inv(self.pose)
        axes = back[:3, :3] @ np.reshape(grid.orientation, (3, 3))
        grid = GridSpec(grid.shape, grid.spacing_mm, back[:3] @ [*grid.origin_mm, 1], axes)
        inside = np.pad(np.ones(np.maximum(np.subtract(small.grid.shape, 2), 0), np.float32), 1)
        return resample(small, grid), resample(Volume(inside, small.grid, "unknown"), grid)

    def render(self, grid: GridSpec, device: DeviceLike) -> NDArray:
        values, inside = self.place(grid)
        return (
            transfer(self.field, grid)
            .apply(Volume(self.gain * values * inside, grid, "per_mm"), device)
            .values
        )


def _sharpen(values: NDArray, weights: NDArray) -> NDArray:
    local = [gaussian_filter(each, _BACKGROUND, truncate=2.5) for each in (weights * values, weights)]
    return weights * (values - local[0] / np.maximum(local[1], 1e-6))


def _align(prior: PlacedPrior, target: Volume, seen: NDArray, device: DeviceLike) -> PlacedPrior:
    grid, fields = target.grid, prior.field.coefficients[None]
    workspace = prepare_deformation(grid, fields.shape[1:4], device=device)
    call: dict[str, Any] = {"workspace": workspace, "validate": False}
    upload, (values, inside) = Vectors(workspace.device).to_device, prior.place(grid)
    weights = np.asarray(
        seen * Field(grid, fields[0]).apply(Volume(inside, grid, "unknown"), device).values > 0.7, np.float32
    )
    wanted, volume, gradient = (
        _sharpen(target.values, weights),
        upload(values),
        upload(np.zeros(fields.shape)),
    )
    work = wp.empty_like(volume)

    def transpose(residuals: NDArray) -> Floats:
        deformation_vjp(
            volume, upload(fields), adj_deformed=upload(residuals), out_coefficients=gradient, **call
        )
        return gradient.numpy().reshape(fields.shape).astype(np.float64)

    def normal(change: Floats) -> Floats:
        deformation_jvp(volume, upload(fields), d_coefficients=upload(change), out_deformed=work, **call)
        return transpose(weights.ravel() * work.numpy())

    for step in range(_STEPS + 1):
        deform(volume, upload(fields), out_deformed=work, **call)
        model = Volume(work.numpy().reshape(grid.shape).copy(), grid, "per_mm")
        detail = _sharpen(model.values, weights)
        powers = dot(wanted, wanted), dot(detail, detail)
        if not min(powers) > 0:
            return PlacedPrior(prior.volume, prior.pose, prior.field)
        if step < _STEPS:
            # Scatter lowers the contrast most where the body is thick.
            ours, theirs = (gaussian_filter(each**2, _GAIN_LENGTH, truncate=2) for each in (detail, wanted))
            gains = np.sqrt((ours + 0.3 * ours.mean()) / (theirs + 0.3 * theirs.mean()))
            descent = transpose(_sharpen(gains * wanted - detail, weights))
            fields = improve(
                fields, descent, normal, sum_tensors(model, weights, fields.shape[1:4]), _STIFFNESS
            )
    gain = dot(weights, target.values) / dot(weights, model.values)
    similarity = dot(wanted, detail) / np.sqrt(np.prod(powers))
    return PlacedPrior(prior.volume, prior.pose, Field(grid, fields[0]), gain, similarity)


def place_prior(
    volume: Volume,
    reference: Volume,
    seen: NDArray,
    controls: tuple[int, ...],
    scan: Scan,
    device: DeviceLike,
) -> PlacedPrior:
    """Align the CT from where it lies and, if that fails, from where three views put it."""
    voxel_mm, fits = min(reference.grid.spacing_mm), []
    coarsest = max(np.multiply(reference.grid.shape[::-1], reference.grid.spacing_mm)) / 24
    halvings = range(max(round(np.log2(coarsest / voxel_mm)), 0), -1, -1)
    pyramid = [
        [coarsen(each, voxel_mm * 2**n) for each in (reference, Volume(seen, reference.grid, "unknown"))]
        for n in halvings
    ]

    def fit_from(pose: Floats) -> None:
        prior = PlacedPrior(volume, pose, Field(reference.grid, np.zeros((*controls, 3))))
        for target, weights in pyramid:
            prior = _align(prior, target, weights.values, device)
        fits.append(prior)

    fit_from(np.eye(4))
    if not fits[0].matches:
        few = scan.select(np.arange(3) * len(scan.views) // 5)
        with suppress(ContractError):
            fit_from(register(volume, few.depths[:], few.views, device=device).pose)
    return max(fits, key=lambda fit: fit.similarity)
