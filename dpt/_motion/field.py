"""A smooth displacement field: its operator, its folds, its inverse and its file."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import nrrd
import numpy as np
import warp as wp
from numpy.typing import ArrayLike, NDArray

from dpt import deformation
from dpt._arguments import Floats, finite_array, real_array
from dpt._reconstruction.boxes import cover
from dpt._reference.deformation import list_bases, make_basis
from dpt._runtime.buffers import allocate, to_device
from dpt._runtime.devices import DeviceLike
from dpt._whole_files import MARK, check_ending, whole_file
from dpt.io._common.reading import PathLike
from dpt.volumes import GridSpec

# Samples in each interval of the spline, where folds are looked for, and in a saved field.
_CHECKED_SAMPLES, _SAVED_SAMPLES = 3, 8
_NEWTON_STEPS = 40
# In voxels: the blur that keeps a coarse volume from aliasing.
BLUR = 0.5


def multiply_axes(values: NDArray, matrices: list[NDArray]) -> NDArray:
    """Apply a matrix along each of the first three axes."""
    for matrix in matrices[::-1]:
        values = np.tensordot(matrix.astype(values.dtype), values, (1, 2))
    return values


def gather(values: NDArray, controls: tuple[int, ...]) -> NDArray:
    """Return the sums of a volume, or of each of its components, under the splines of the control points."""
    return multiply_axes(np.asarray(values, np.float32), [b.T for b in list_bases(values.shape, controls)])


def measure_width(grid: GridSpec) -> float:
    """Return the side of the cube that is as large as the grid, in mm."""
    return float(grid.voxels * np.prod(grid.spacing_mm)) ** (1 / 3)


def coarsen(grid: GridSpec, voxel_mm: float, *volumes: NDArray) -> tuple[Any, ...]:
    """Return a grid of about such voxels, with the same faces so that a field fits both, and the volumes."""
    shape = np.clip(np.rint(np.multiply(grid.shape, grid.spacing_mm[::-1]) / voxel_mm), 1, grid.shape)
    matrices = []
    for size, count in zip(grid.shape, shape, strict=True):
        gaps = (np.arange(size) + 0.5) * count / size - (np.arange(count)[:, None] + 0.5)
        taps = np.exp(-0.5 * (gaps / BLUR) ** 2) * (np.abs(gaps) < 4 * BLUR)
        matrices.append(taps / taps.sum(1, keepdims=True))
    return cover(grid, shape), *(np.ascontiguousarray(multiply_axes(each, matrices)) for each in volumes)


def locate(grid: GridSpec, other: GridSpec) -> list[Floats]:
    """Return the indices in `grid`, along (z, y, x), of the voxels of a grid that has the same axes."""
    steps = np.linalg.solve(grid.affine, other.affine)
    return [steps[axis, 3] + steps[axis, axis] * np.arange(other.shape[2 - axis]) for axis in (2, 1, 0)]


def check_points(points_mm: ArrayLike) -> Floats:
    points = real_array("points_mm", points_mm)
    return finite_array("points_mm", points, (*points.shape[:-1], 3))


class Deformer:
    """`dpt.deformation` as one object. Volumes stay on the device, and fields are NumPy coefficients.

    Attributes:
        work: The volume that `apply` writes. Callers may use it until the next call.
    """

    def __init__(
        self, grid: GridSpec, controls: Sequence[int], device: DeviceLike, backend: Any = None
    ) -> None:
        spec = deformation.DeformationSpec(active_volume=True)
        workspace = deformation.prepare_deformation(grid, controls, spec, device=device, backend=backend)
        self.grid, self.device = grid, workspace.device
        self.work = allocate(grid.voxels, wp.float32, self.device)
        self._call: dict[str, Any] = {"workspace": workspace, "validate": False}

    def upload(self, values: NDArray) -> wp.array:
        return to_device(np.asarray(values, np.float32), self.device)

    def apply(self, volume: wp.array, coefficients: Floats, change: Floats | None = None) -> wp.array:
        """Return the deformed volume, or its derivative along a change of the coefficients."""
        inputs, call = (volume, self.upload(coefficients)), {"out_deformed": self.work, **self._call}
        if change is None:
            deformation.deform(*inputs, **call)
        else:
            deformation.deformation_jvp(*inputs, d_coefficients=self.upload(change), **call)
        return self.work

    def transpose(self, volume: wp.array, coefficients: Floats, seeds: wp.array, **out: Any) -> None:
        deformation.deformation_vjp(
            volume, self.upload(coefficients), adj_deformed=seeds, **out, **self._call
        )

    def pull_back(self, volume: wp.array, coefficients: Floats, seeds: wp.array) -> Floats:
        """Return the gradient to the coefficients."""
        self.transpose(volume, coefficients, seeds, out_coefficients=(out := self.upload(0 * coefficients)))
        return out.numpy().reshape(coefficients.shape).astype(np.float64)


@dataclass(frozen=True, eq=False)
class Field:
    """The field u of `dpt.deformation`: what comes to lie at x was at x + u(x)."""

    grid: GridSpec
    coefficients: Floats = field(repr=False)

    @property
    def controls(self) -> tuple[int, ...]:
        return self.coefficients.shape[:3]

    def at(self, points_mm: Floats) -> Floats:
        return deformation.displacements(self.grid, self.coefficients, points_mm)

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

    def apply(self, values: NDArray, device: DeviceLike) -> NDArray:
        """Return the deformed values, in FP32."""
        deformer = Deformer(self.grid, self.controls, device)
        return deformer.apply(deformer.upload(values), self.coefficients).numpy().reshape(self.grid.shape)

    def transfer(self, grid: GridSpec) -> Field:
        """Return the nearest field on another grid with the same axes."""
        lengths = np.multiply(self.grid.shape[::-1], self.grid.spacing_mm)
        wanted = deformation.control_grid(grid, 0.7 * lengths / np.subtract(self.controls[::-1], 3)).shape
        old = map(make_basis, locate(self.grid, grid), self.grid.shape, self.controls)
        fits = [np.linalg.lstsq(a, b)[0] for a, b in zip(list_bases(grid.shape, wanted), old, strict=True)]
        return Field(grid, multiply_axes(self.coefficients, fits))

    def _sample(self, indices: list[Floats]) -> Floats:
        """Return the field on a lattice of voxel indices along (z, y, x)."""
        bases = list(map(make_basis, indices, self.grid.shape, self.coefficients.shape))
        return multiply_axes(self.coefficients.astype(np.float32), bases)

    def find_least_volumes(self) -> Floats:
        """Return the least Jacobian determinant of x + u(x) in each interval. Below 0 the field folds."""
        counts = _CHECKED_SAMPLES * np.subtract(self.controls, 3)
        faces = [
            np.linspace(-0.5, n - 0.5, count + 1) for n, count in zip(self.grid.shape, counts, strict=True)
        ]
        moved = self._sample(faces) @ np.linalg.inv(self.grid.affine[:3, :3]).T.astype(np.float32)
        moved += np.stack(np.meshgrid(*faces, indexing="ij")[::-1], -1)
        z, y, x = (np.diff(moved, axis=axis)[: counts[0], : counts[1], : counts[2]] for axis in range(3))
        blocks = np.column_stack([counts // _CHECKED_SAMPLES, [_CHECKED_SAMPLES] * 3]).ravel()
        return (np.cross(x, y) * z).sum(-1).reshape(blocks).min((1, 3, 5)) * counts.prod() / self.grid.voxels

    def save(self, path: PathLike) -> None:
        """Write a displacement field as ITK and 3D Slicer read it: vectors in mm, in the frame LPS."""
        check_ending(path, [".nrrd"], "a displacement field")
        sizes = np.array(self.grid.shape)
        counts = np.minimum(sizes, _SAVED_SAMPLES * np.subtract(self.controls, 3) + 1)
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
