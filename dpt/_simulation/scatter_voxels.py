"""A CT volume as the densities that photons are followed through."""

import numpy as np
from numpy.typing import NDArray

from dpt._arguments import Floats
from dpt.spectral import Material
from dpt.spectral._densities import Decomposition
from dpt.volumes import GridSpec, Volume

# The most that blocks are stretched along an axis on which the volume changes little.
_MOST_STRETCH = 3.0


def _grow_blocks(grid: GridSpec, costs: Floats, most_voxels: int) -> NDArray[np.int_]:
    """`costs` are what it costs to add a voxel to a block's width, along x, y and z."""
    sizes, factors = np.array(grid.shape[::-1]), np.ones(3, int)
    while np.prod(-(-sizes // factors)) > most_voxels:
        factors[np.argmin(np.where(factors < sizes, (factors + 1) * costs, np.inf))] += 1
    return factors


def choose_factors(volume: Volume, most_voxels: int) -> NDArray[np.int_]:
    """Return the sizes (x, y, z) of the smallest blocks of a CT volume that number at most `most_voxels`.

    Blocks blur surfaces, which adds scatter where rays graze them. So they are shortest along the axes that
    cross the most surfaces, and longest along a body.
    """
    spacing = np.array(volume.grid.spacing_mm)
    x, y, z = cubes = _grow_blocks(volume.grid, spacing, most_voxels)
    if cubes.max() == 1:
        return cubes
    sample = np.fmin(np.fmax(volume.values[::z, ::y, ::x].astype(np.float32), -1000), 1000)
    surfaces = [np.square(np.diff(sample, axis=axis)).sum() + 1 for axis in (2, 1, 0)] / (cubes * spacing)
    costs = spacing * np.maximum(surfaces, surfaces.max() / _MOST_STRETCH)
    return _grow_blocks(volume.grid, costs, most_voxels)


def bin_densities(
    parts: Decomposition, grid: GridSpec, factors: NDArray[np.int_]
) -> tuple[GridSpec, tuple[Material, ...], NDArray[np.float32]]:
    """Return a grid of blocks that covers `grid`, the materials present, and their densities (M, blocks).

    Each material keeps its mass. Averaging CT numbers instead would turn bone beside air into water.
    """
    sizes = np.array(grid.shape[::-1])
    covering = tuple((-(-sizes // factors) * factors)[::-1])
    binned = GridSpec(covering, grid.spacing_mm, grid.origin_mm, grid.orientation).bin(factors)
    densities = parts.bin(factors.tolist()).reshape(len(parts.materials), -1)
    # Every material costs time at every step, so those that fill nothing are left out.
    present = np.flatnonzero(densities.max(axis=1)).tolist() or [0]
    kept = densities if len(present) == len(densities) else densities[present]
    return binned, tuple(parts.materials[index] for index in present), kept
