"""The volume as registration needs it: without empty margins, at several resolutions, and as points."""

from collections.abc import Callable
from functools import cached_property
from itertools import product

import numpy as np
import warp as wp
from numpy.typing import NDArray
from scipy.ndimage import binary_closing, binary_fill_holes

from dpt._arguments import Floats, ceil_div, instance_of
from dpt._registration.operators import DeviceVolume
from dpt._runtime.buffers import to_device
from dpt._runtime.threads import get_num_threads, run_on_threads
from dpt.backends import Backend
from dpt.contracts import ContractError
from dpt.volumes import GridSpec, Volume, looks_like_hu, working_units

Voxels = NDArray[np.float32]
# How often each of x, y and z is halved.
Halvings = tuple[int, ...]

_POINTS = 2000
# The grid that the points come from has about this many voxels along a side.
_POINT_GRID = 24
# Slabs of this many voxels stay in the cache between the steps that convert and halve them.
_SLAB = 1 << 17


def _holds_only_bone(hu: NDArray) -> bool:
    """Whether this is bone cut out of a CT: dense, and with no blurred border to the air."""
    sample = hu[:: 1 + len(hu) // 64, :: 1 + hu.shape[1] // 128, :: 1 + hu.shape[2] // 128]
    inside = sample[sample > -1000]
    return bool(
        0 < inside.size < sample.size and np.mean(inside < -500) < 0.02 and np.mean(inside > 100) > 0.5
    )


def _background(volume: Volume, low: float, high: float) -> float:
    """Return the value that attenuates no more than the surroundings."""
    if volume.units == "per_mm":
        return 0.0
    if volume.units == "hu" or looks_like_hu(volume.values):
        working_units(volume)
        # In an X-ray such a bone lies in soft tissue, so only what it has beyond water casts a shadow.
        return 0.0 if _holds_only_bone(volume.values) else -1000.0
    percentile = float(np.percentile(volume.values[::2, ::3, ::3].astype(np.float64), 1))
    return next((value for value in (percentile, low) if value < high), 0.0)


def _sum_pairs(values: NDArray, axes: list[int], air: float) -> NDArray:
    """Add up pairs along each of the grid's `axes`. An odd last voxel is paired with air."""
    for axis in sorted(axes, reverse=True):
        before = (slice(None),) * (2 - axis)
        if values.shape[2 - axis] % 2:
            values = np.concatenate([values, np.full_like(values[(*before, slice(1))], air)], axis=2 - axis)
        values, air = values[(*before, slice(0, None, 2))] + values[(*before, slice(1, None, 2))], 2 * air
    return values


def over_slabs(shape: tuple[int, ...], task: Callable[[slice], None]) -> None:
    """Share out runs of planes, each of which starts at an even one."""
    step = 2 * max(1, _SLAB // (2 * shape[1] * shape[2]))
    starts = range(0, shape[0], step)
    threads = min(get_num_threads(), len(starts))

    def take(thread: int) -> None:
        for start in starts[thread::threads]:
            task(slice(start, start + step))

    run_on_threads(take, threads)


def _span(filled: NDArray[np.bool_]) -> slice:
    indices = np.flatnonzero(filled)
    return slice(max(indices[0] - 1, 0), indices[-1] + 2)


def _find_sides(values: NDArray, air: float) -> tuple[slice, slice]:
    """Return the rows and the columns that hold more than air, and one more at each end."""
    if min(side.max() for side in (values[:, 0], values[:, -1], values[..., 0], values[..., -1])) > air:
        return slice(0, None), slice(0, None)
    filled = []
    over_slabs(values.shape, lambda planes: filled.append((values[planes] > air).any(axis=0)))
    return _span(np.any(filled, axis=(0, 2))), _span(np.any(filled, axis=(0, 1)))


class Anatomy:
    """A volume's pyramid, whose levels are made when first asked for.

    Attenuation here has no unit, as the images' gain is free.

    Attributes:
        grid: The grid without its empty margins.
        unit: The volume's own value of an attenuation of 1 here.
        points: (N, 3) in the object frame, spread as the attenuation is.
        hull: (N, 3) points that enclose all but the faintest parts.
        detail_mm: The largest pixel at which it stands out from other anatomy, if that is known.
        blur_pixels: The standard deviation by which its images are blurred after rendering.
        bone: Its bone, if that is what must match.
    """

    detail_mm, blur_pixels, is_metal = np.inf, 0.0, False
    bone: "Anatomy | None" = None

    def __init__(self, volume: Volume, device: wp.Device, backend: Backend | str | None = None) -> None:
        instance_of("volume", volume, Volume, "dpt.Volume or a dpt.Mesh")
        self._device, self._backend = device, backend
        self._trim(volume)
        self._levels: dict[Halvings, Voxels] = {}
        self._on_device: dict[Halvings, wp.array] = {}
        self._sample()

    @property
    def holds_tissue(self) -> bool:
        """Whether this is a CT in HU that has not been cut down to its bone."""
        return self._zero == -1000

    @property
    def width_mm(self) -> float:
        """The side of a cube as large as the grid."""
        return float(np.prod(np.multiply(self.grid.shape[::-1], self.grid.spacing_mm))) ** (1 / 3)

    def contains(self, points: Floats) -> NDArray[np.bool_]:
        """Return whether each of the points (..., 3), in the object frame, is inside the anatomy."""
        solid, to_index = self._solid
        index = np.rint(points @ to_index[:3, :3].T + to_index[:3, 3])[..., ::-1] + 2
        index = np.clip(index, 0, np.array(solid.shape) - 1).astype(int)
        return solid[index[..., 0], index[..., 1], index[..., 2]]

    @cached_property
    def _solid(self) -> tuple[NDArray[np.bool_], Floats]:
        """The anatomy with its marrow filled in and a margin of two voxels, and the map to its indices."""
        halvings = self._halvings(self.width_mm / _POINT_GRID / 2)
        filled = np.pad(self._level(halvings) > 0.2 * self._typical, 2)
        to_index = np.linalg.inv(self._grid(halvings).affine).astype(np.float64)
        return binary_fill_holes(filled | binary_closing(filled)), to_index

    def _sample(self) -> None:
        """Choose the points and the hull."""
        halvings = self._halvings(self.width_mm / _POINT_GRID)
        coarse, affine = self._level(halvings), self._grid(halvings).affine
        self._typical = float(np.average(coarse, weights=coarse))
        filled = coarse > 0.02 * self._typical
        centres = np.einsum("nk,ik->ni", np.argwhere(filled)[:, ::-1], affine[:3, :3]) + affine[:3, 3]
        mass = np.cumsum(coarse[filled], dtype=np.float64)
        # Spreading the points within their voxels gives even a single voxel a size.
        draws = np.random.default_rng(0).uniform(-0.5, 0.5, (_POINTS, 4))
        chosen = np.searchsorted(mass, (np.arange(_POINTS) + 0.5 + draws[:, 3]) / _POINTS * mass[-1])
        self.points: Floats = centres[chosen] + draws[:, :3] @ affine[:3, :3].T
        directions = np.array(list(product(range(-1, 2), repeat=3)), np.float64)
        outermost = centres[np.unique(np.einsum("dk,nk->dn", directions, centres).argmax(axis=1))]
        corners = np.array(list(product((-1, 1), repeat=3))) @ affine[:3, :3].T
        self.hull: Floats = (outermost[:, None] + corners).reshape(-1, 3)

    def volume_at(self, voxel_mm: float, centre_mm: Floats) -> DeviceVolume:
        """Return the level whose voxels are nearest `voxel_mm`, in a frame whose origin is `centre_mm`."""
        halvings = self._halvings(voxel_mm)
        if halvings not in self._on_device:
            self._on_device[halvings] = to_device(self._level(halvings), self._device)
        return self._centred(self._grid(halvings), self._on_device[halvings], centre_mm)

    def cut_faces(self, centre_mm: Floats) -> list[DeviceVolume]:
        """Return the outer half voxel of each face at which the grid cuts through the anatomy."""
        return [self._centred(grid, sheet, centre_mm) for grid, sheet in self._faces]

    def _centred(self, grid: GridSpec, values: wp.array, centre_mm: Floats) -> DeviceVolume:
        moved = GridSpec(grid.shape, grid.spacing_mm, grid.origin_mm - centre_mm, grid.orientation)
        return DeviceVolume(moved, values, self._backend)

    @cached_property
    def _faces(self) -> list[tuple[GridSpec, wp.array]]:
        faces = []
        for axis, high in product(range(3), (False, True)):
            sheet = self._attenuation(
                self._values[(slice(None),) * (2 - axis) + (np.s_[-1:] if high else np.s_[:1],)]
            )
            if self._is_cut(sheet):
                spacing, index = np.array(self.grid.spacing_mm), np.zeros(3)
                spacing[axis] /= 2
                index[axis] = self.grid.shape[2 - axis] - 0.75 if high else -0.25
                origin = self.grid.affine[:3] @ [*index, 1]
                grid = GridSpec(sheet.shape, spacing, origin, self.grid.orientation)
                faces.append((grid, to_device(sheet, self._device)))
        return faces

    def _is_cut(self, sheet: Voxels) -> bool:
        return bool(sheet.mean() > 0.01 * self._typical)

    def _trim(self, volume: Volume) -> None:
        """Find the values' range, and cut off empty margins but for the voxel that interpolation reads."""
        values, grid = volume.values, volume.grid
        least, most = np.empty((2, len(values)))

        def scan(planes: slice) -> None:
            least[planes], most[planes] = values[planes].min(), values[planes].max(axis=(1, 2))

        over_slabs(values.shape, scan)
        low, high = float(least.min()), float(most.max())
        if not np.isfinite([low, high]).all():
            raise ContractError("volume holds NaN or infinity; finite values are needed")
        self._zero = _background(volume, low, high)
        if high <= self._zero:
            raise ContractError("volume holds nothing but air; there is nothing to register")
        self.unit = high - self._zero
        planes = _span(most > self._zero)
        box = planes, *_find_sides(values[planes], self._zero)
        origin = grid.affine[:3] @ [*(part.start for part in box[::-1]), 1]
        self._values = values[box]
        self.grid = GridSpec(self._values.shape, grid.spacing_mm, origin, grid.orientation)

    def _attenuation(self, values: NDArray) -> Voxels:
        mu = np.subtract(values, self._zero, dtype=np.result_type(values, np.float32), order="C")
        mu *= 1 / self.unit
        return np.maximum(mu, 0, out=mu).astype(np.float32, copy=False)

    def _halvings(self, voxel_mm: float) -> Halvings:
        wanted = np.rint(np.log2(voxel_mm / np.array(self.grid.spacing_mm)))
        return tuple(np.clip(wanted, 0, np.log2(self.grid.shape[::-1])).astype(int).tolist())

    def _grid(self, halvings: Halvings) -> GridSpec:
        factors = 2 ** np.array(halvings)
        shape = tuple(map(ceil_div, self.grid.shape, factors[::-1].tolist()))
        origin = self.grid.affine[:3] @ [*(factors - 1) / 2, 1]
        return GridSpec(shape, factors * self.grid.spacing_mm, origin, self.grid.orientation)

    def _halved_widths(self, halvings: Halvings) -> Floats:
        """Return the voxels' sides in mm, with 0 for those that are not halved."""
        return np.where(halvings, 2.0 ** np.array(halvings) * self.grid.spacing_mm, 0)

    def _is_made_from_values(self, finer: Halvings) -> bool:
        """The first level comes straight from the caller's values, so a full-size copy is rarely made."""
        return not any(finer)

    def _level(self, halvings: Halvings) -> Voxels:
        if halvings in self._levels:
            return self._levels[halvings]
        # Undoing the halving of the widest voxel sides leads through the levels that are wanted later.
        widths = self._halved_widths(halvings)
        axes = [axis for axis in range(3) if widths[axis] > 0.99 * widths.max()]
        finer = tuple(count - (axis in axes) for axis, count in enumerate(halvings))
        first_level = self._is_made_from_values(finer)
        source = self._values if first_level else self._level(finer)
        air, unit = (self._zero, self.unit) if first_level else (0.0, 1.0)
        level = np.empty(self._grid(halvings).shape, np.float32)

        def fill(planes: slice) -> None:
            # Clipping is the only step that cannot wait until there are fewer voxels.
            slab = source[planes]
            slab = np.maximum(slab, air, dtype=np.result_type(slab, np.float32)) if first_level else slab
            slab = (_sum_pairs(slab, axes, air) / 2 ** len(axes) - air) / unit
            first = planes.start // 2 if 2 in axes else planes.start
            level[first : first + len(slab)] = slab

        over_slabs(source.shape, fill)
        self._levels[halvings] = level
        return level
