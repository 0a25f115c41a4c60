"""A smooth displacement field: its prior, its folds, its inverse and its file."""

from __future__ import annotations

from dataclasses import dataclass, field

import nrrd
import numpy as np
import scipy.fft
import warp as wp
from numpy.typing import NDArray

from dpt._arguments import Floats
from dpt._reference.deformation import make_basis
from dpt._runtime.buffers import to_device
from dpt._runtime.devices import DeviceLike
from dpt._whole_files import MARK, check_ending, whole_file
from dpt.deformation import deform, displacements, prepare_deformation
from dpt.io._common.reading import PathLike
from dpt.volumes import GridSpec, Volume

# Samples in each interval of the spline, where folds are looked for, and in a saved field.
_CHECKED_SAMPLES, _SAVED_SAMPLES = 3, 8
_NEWTON_STEPS = 40


def multiply_axes(values: NDArray, matrices: list[NDArray]) -> NDArray:
    """Apply a matrix along each of the first three axes."""
    for matrix in matrices[::-1]:
        values = np.tensordot(matrix.astype(values.dtype), values, (1, 2))
    return values


class Prior:
    """A Gaussian process on the control points, with Matérn's spectrum, as a map from white noise.

    Each component has about `sigma_mm` as its standard deviation, and varies over `length_mm`.
    """

    def __init__(self, controls: GridSpec, sigma_mm: float, length_mm: float) -> None:
        axes = zip(controls.shape, controls.spacing_mm[::-1], strict=True)
        waves = np.ix_(*(np.pi * np.arange(count) / (count * pitch) for count, pitch in axes))
        gains = (1 + length_mm**2 * sum(wave**2 for wave in waves)) ** -1.25
        self._gains, self.shape = (
            (sigma_mm * gains / np.sqrt(np.mean(gains**2)))[..., None],
            (*gains.shape, 3),
        )

    def colour(self, white: Floats) -> Floats:
        return scipy.fft.idctn(self._gains * white, axes=(0, 1, 2), norm="ortho")

    def whiten(self, coefficients: Floats) -> Floats:
        return scipy.fft.dctn(coefficients, axes=(0, 1, 2), norm="ortho") / self._gains

    def transpose(self, gradient: Floats) -> Floats:
        return self.whiten(gradient) * self._gains**2


@dataclass(frozen=True, eq=False)
class Field:
    """The field u of `dpt.deformation`: what comes to lie at x was at x + u(x)."""

    grid: GridSpec
    coefficients: Floats = field(repr=False)

    def at(self, points_mm: Floats) -> Floats:
        return displacements(self.grid, self.coefficients, points_mm)

    def carry(self, points_mm: Floats) -> Floats:
        """Return where points (..., 3) of the volume come to lie, by Newton's method."""
        found, probes = points_mm - self.at(points_mm), 1e-3 * np.eye(3)
        for _ in range(_NEWTON_STEPS):
            shifts = self.at(found)
            if np.abs(misses := found + shifts - points_mm).max(initial=0) < 1e-6:
                break
            slopes = np.eye(3) + (self.at(found[..., None, :] + probes) - shifts[..., None, :]).mT / 1e-3
            steps = np.linalg.solve(slopes, misses[..., None])[..., 0]
            # A step no longer than the miss cannot leap across a compressed region and back.
            lengths, allowed = (np.linalg.norm(each, axis=-1, keepdims=True) for each in (steps, misses))
            found = found - steps * np.minimum(1, 2 * allowed / np.maximum(lengths, 1e-30))
        return found

    def apply(self, volume: Volume, device: DeviceLike = None) -> Volume:
        """Return the deformed volume, in FP32."""
        workspace = prepare_deformation(self.grid, self.coefficients.shape[:3], device=device)
        inputs = [
            to_device(np.asarray(a, np.float32), workspace.device) for a in (volume.values, self.coefficients)
        ]
        deform(*inputs, workspace=workspace, out_deformed=(out := wp.empty_like(inputs[0])))
        return Volume(out.numpy().reshape(self.grid.shape), self.grid, volume.units)

    def _sample(self, indices: list[Floats]) -> Floats:
        """Return the field on a lattice of voxel indices along (z, y, x)."""
        bases = list(map(make_basis, indices, self.grid.shape, self.coefficients.shape))
        return multiply_axes(self.coefficients.astype(np.float32), bases)

    def find_least_volumes(self) -> Floats:
        """Return the least Jacobian determinant of x + u(x) in each interval. Below 0 the field folds."""
        counts = _CHECKED_SAMPLES * np.subtract(self.coefficients.shape[:3], 3)
        faces = [
            np.linspace(-0.5, size - 0.5, count + 1)
            for size, count in zip(self.grid.shape, counts, strict=True)
        ]
        in_voxels = self._sample(faces) @ np.linalg.inv(self.grid.affine[:3, :3]).T.astype(np.float32)
        z, y, x = (
            (np.diff(in_voxels, axis=axis) / (along[1] - along[0]))[: counts[0], : counts[1], : counts[2]]
            + unit
            for axis, (along, unit) in enumerate(zip(faces, np.eye(3)[::-1], strict=True))
        )
        blocks = np.column_stack([counts // _CHECKED_SAMPLES, [_CHECKED_SAMPLES] * 3]).ravel()
        return (np.cross(x, y) * z).sum(-1).reshape(blocks).min((1, 3, 5))

    def save(self, path: PathLike) -> None:
        """Write a displacement field as ITK and 3D Slicer read it: vectors in mm, in the frame LPS."""
        check_ending(path, [".nrrd"], "a displacement field")
        sizes = np.array(self.grid.shape)
        counts = np.minimum(sizes, _SAVED_SAMPLES * np.subtract(self.coefficients.shape[:3], 3) + 1)
        steps = np.maximum(sizes - 1, 1) / np.maximum(counts - 1, 1)
        header = {
            "space": "left-posterior-superior",
            "space directions": np.vstack([np.full(3, np.nan), (self.grid.affine[:3, :3] * steps[::-1]).T]),
            "space origin": np.array(self.grid.origin_mm),
            "kinds": ["vector", "domain", "domain", "domain"],
            "encoding": "raw",
            "content": MARK,
        }
        vectors = self._sample([step * np.arange(count) for step, count in zip(steps, counts, strict=True)])
        with whole_file(path) as draft, draft.open("wb") as file:
            nrrd.write(file, vectors.T, header)
