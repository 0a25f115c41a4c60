"""Voxel grids, and volumes with their units."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import product

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpt._arguments import (
    Floats,
    finite_array,
    finite_tuple,
    instance_of,
    one_of,
    positive_number,
    positive_tuple,
    real_array,
    whole_number,
)
from dpt.contracts import ContractError, InputNotice, warn

__all__ = ["GridSpec"]

_UNITS = ("hu", "per_mm", "unknown")
# Water at 70 keV, about the effective energy of a 120 kVp CT beam.
_WATER_PER_MM = 0.01929
_CACHED_VOXELS = 1 << 16


@dataclass(frozen=True, init=False)
class GridSpec:
    """Where the voxels of a volume are, in the object frame.

    Voxel (ix, iy, iz) has its centre at `origin_mm + G diag(spacing_mm) (ix, iy, iz)`.

    Args:
        shape: (nz, ny, nx); x runs fastest in memory. One kernel call takes at most 2^31 - 1 voxels.
        spacing_mm: (hx, hy, hz).
        origin_mm: The centre of the first voxel.
        orientation: G, as nine row-major numbers or 3x3. Its columns are the grid's unit axes.
            It may be mirrored or sheared.
    """

    shape: tuple[int, ...]
    spacing_mm: tuple[float, ...]
    origin_mm: tuple[float, ...]
    orientation: tuple[float, ...]

    def __init__(
        self,
        shape: tuple[int, ...],
        spacing_mm: ArrayLike,
        origin_mm: ArrayLike = (0.0, 0.0, 0.0),
        orientation: ArrayLike = (1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0),
    ) -> None:
        axes = finite_array("orientation", orientation, (9,), (3, 3)).reshape(3, 3)
        if np.linalg.matrix_rank(axes, rtol=1e-9) < 3:
            raise ContractError(f"orientation is {axes.tolist()}; an invertible matrix is needed")
        sizes = tuple(shape) if isinstance(shape, Iterable) else ()
        if len(sizes) != 3:
            raise ContractError(f"shape is {shape!r}; (nz, ny, nx) is needed")
        named = zip(("nz", "ny", "nx"), sizes, strict=True)
        object.__setattr__(self, "shape", tuple(whole_number(f"{axis} in shape", n) for axis, n in named))
        object.__setattr__(self, "spacing_mm", positive_tuple("spacing_mm", spacing_mm, 3))
        object.__setattr__(self, "origin_mm", finite_tuple("origin_mm", origin_mm, 3))
        object.__setattr__(self, "orientation", tuple(axes.ravel().tolist()))

    @property
    def voxels(self) -> int:
        """The number of voxels."""
        return math.prod(self.shape)

    @property
    def affine(self) -> Floats:
        """The 4x4 matrix from (ix, iy, iz, 1) to the object frame, in mm."""
        matrix = np.eye(4)
        matrix[:3, :3] = np.reshape(self.orientation, (3, 3)) * self.spacing_mm
        matrix[:3, 3] = self.origin_mm
        return matrix

    @property
    def corners_mm(self) -> Floats:
        """The eight outer corners, (8, 3), half a voxel beyond the outermost centres."""
        indices = np.array(list(product(*((-0.5, size - 0.5) for size in self.shape[::-1]))))
        return indices @ self.affine[:3, :3].T + self.origin_mm

    @property
    def centre_mm(self) -> Floats:
        """The middle of the grid, (3,)."""
        return self.corners_mm.mean(axis=0)

    def bin(self, factors: int | Iterable[int]) -> GridSpec:
        """Return the grid whose voxels are blocks of this one's, counted from the first voxel.

        Voxels that do not fill a block are left out.

        Args:
            factors: The size of a block along (x, y, z), in the order of `spacing_mm`, or one for all three.
        """
        sizes = _block_sizes(factors, self.shape)
        origin = self.affine[:3] @ [*(sizes - 1) / 2, 1]
        return GridSpec(tuple(self.shape // sizes[::-1]), sizes * self.spacing_mm, origin, self.orientation)


def _block_sizes(factors: int | Iterable[int], shape: tuple[int, ...]) -> NDArray[np.int_]:
    listed = list(factors) if isinstance(factors, Iterable) else [factors] * 3
    if len(listed) != 3:
        raise ContractError(f"factors is {listed}; one number, or three for x, y and z, are needed")
    axes = zip("xyz", listed, shape[::-1], strict=True)
    return np.array([whole_number(f"the factor along {axis}", one, most=size) for axis, one, size in axes])


@dataclass(frozen=True, eq=False)
class Volume:
    """Values on a grid.

    Args:
        values: (nz, ny, nx), of any real type. The array is not copied.
        grid: Where the voxels are.
        units: "hu", "per_mm" (linear attenuation) or "unknown".
        notices: What a reader had to do to the file, in sentences.
    """

    values: NDArray = field(repr=False)
    grid: GridSpec
    units: str
    notices: tuple[str, ...] = field(default=(), kw_only=True)

    def __post_init__(self) -> None:
        values = real_array("values", self.values, booleans=True)
        if values.shape != instance_of("grid", self.grid, GridSpec).shape:
            raise ContractError(f"values has shape {values.shape}; the grid needs {self.grid.shape}")
        one_of("units", self.units, _UNITS)
        object.__setattr__(self, "values", values)
        object.__setattr__(self, "notices", tuple(self.notices))

    def attenuation(self, *, water_per_mm: float = _WATER_PER_MM) -> NDArray[np.float32]:
        """Return linear attenuation in 1/mm, as contiguous FP32 of shape (nz, ny, nx).

        HU become `water_per_mm * (1 + HU / 1000)`, and anything below -1000 HU is air. The default is
        water at 70 keV. Values of unknown units are read as HU, with a warning, if they hold air at
        -1000; otherwise they are refused.
        """
        if working_units(self) == "per_mm":
            return np.ascontiguousarray(self.values, dtype=np.float32)
        per_hu = np.float32(positive_number("water_per_mm", water_per_mm) / 1000)
        # The projector is faster when rows start on a cache line, which NumPy does not arrange.
        memory = np.empty(self.grid.voxels + 16, np.float32)
        start = -memory.ctypes.data % 64 // memory.itemsize
        mu = memory[start : start + self.grid.voxels].reshape(self.grid.shape)
        # A few slices at a time stay in the cache for all three passes.
        step = 1 + _CACHED_VOXELS // mu[0].size
        for first in range(0, len(mu), step):
            part = mu[first : first + step]
            np.add(self.values[first : first + step], 1000, dtype=np.float32, out=part)
            part *= per_hu
            np.clip(part, 0, np.inf, out=part)
        return mu

    def bin(self, factors: int | Iterable[int]) -> Volume:
        """Return the mean of each block of voxels, on `grid.bin(factors)`. It is FP32, or FP64 for FP64."""
        x, y, z = _block_sizes(factors, self.grid.shape)
        grid = self.grid.bin((x, y, z))
        nz, ny, nx = grid.shape
        blocks = self.values[: nz * z, : ny * y, : nx * x].reshape(nz, z, ny, y, nx, x)
        dtype = np.float64 if self.values.dtype == np.float64 else np.float32
        return replace(self, values=blocks.mean(axis=(1, 3, 5), dtype=dtype), grid=grid)

    def select(self, labels: Volume, keep: int | Iterable[int]) -> Volume:
        """Return a copy on the same grid, with everything but the chosen structures turned to air.

        Args:
            labels: Whole numbers on any grid in the same object frame. Each voxel takes the label at its
                centre, and 0 outside the label map.
            keep: The ids to keep.
        """
        require_volume(labels, "labels")
        listed = keep if isinstance(keep, Iterable) and not isinstance(keep, str) else [keep]
        ids = sorted({whole_number("an id in keep", one, least=-(2**62), most=2**62) for one in listed})
        if labels.values.dtype.kind == "f" and any((plane % 1 != 0).any() for plane in labels.values):
            raise ContractError("labels holds fractions or NaN; whole numbers are needed")
        chosen = np.stack([np.isin(plane, ids) for plane in labels.values])
        if not chosen.any():
            raise ContractError(f"keep is {ids}; at least one id that the label map holds is needed")
        kept = _resample_mask(chosen, labels.grid, self.grid, outside=0 in ids)
        if not kept.any():
            raise ContractError(
                f"the structures {ids} cover no voxel of the volume, whose centre is at "
                f"{self.grid.centre_mm.round(1).tolist()} mm; the label map's is at "
                f"{labels.grid.centre_mm.round(1).tolist()} mm, and both must be in one frame"
            )
        # Unknown units must still look like HU afterwards only if they did before.
        in_hu = self.units == "hu" or (self.units == "unknown" and looks_like_hu(self.values))
        air = np.int16(-1000) if in_hu else np.zeros((), self.values.dtype)
        return replace(self, values=np.where(kept, self.values, air))


def _resample_mask(
    mask: NDArray[np.bool_], source: GridSpec, target: GridSpec, *, outside: bool
) -> NDArray[np.bool_]:
    """Return a mask on the grid `source` at the voxel centres of `target`."""
    # Centres often fall exactly between two voxels. A nudge in the object frame settles that the same way
    # whichever way the mask is stored, and is larger than the rounding in a header.
    nudged = target.affine
    nudged[:3, 3] += np.multiply((3e-3, 2e-3, 1e-3), min(source.spacing_mm))
    to_source = np.linalg.solve(source.affine, nudged)[:3]
    bordered = np.pad(mask, 1, constant_values=outside)
    iy, ix = np.ogrid[: target.shape[1], : target.shape[2]]
    # Leaving out zero terms keeps the index arrays one-dimensional where the grids are aligned.
    in_plane = [(row[0] * ix if row[0] else 0.0) + (row[1] * iy if row[1] else 0.0) for row in to_source]
    result = np.empty(target.shape, bool)
    for iz, plane in enumerate(result):
        x, y, z = (
            np.clip(part + (row[2] * iz + row[3] + 1.5), 0, size + 1).astype(np.intp)
            for part, row, size in zip(in_plane, to_source, source.shape[::-1], strict=True)
        )
        plane[...] = bordered[z, y, x]
    return result


def looks_like_hu(values: NDArray) -> bool:
    """Whether the values hold the air of a CT: one voxel in a hundred near -1000, or padding below."""
    sample = values[::2, ::3, ::3]
    return bool(np.mean(sample < -900) > 0.01)


def require_volume(volume: object, name: str = "volume") -> Volume:
    return instance_of(name, volume, Volume, "dpt.Volume")


def working_units(volume: Volume) -> str:
    """Return "hu" or "per_mm" for a job that needs physical values."""
    if require_volume(volume).units != "unknown":
        return volume.units
    if not looks_like_hu(volume.values):
        raise ContractError(
            f"the volume's units are unknown, and its values ({volume.values.min():g} to "
            f"{volume.values.max():g}) do not look like HU; state units 'hu' or 'per_mm'"
        )
    notice = "the volume states no units; it holds air at -1000, so it is read as HU (state them to be sure)"
    warn(InputNotice(notice))
    return "hu"
