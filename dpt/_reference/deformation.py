"""A volume resampled through a cubic B-spline field, and its derivatives, as they are specified.

`coefficients` is (cz, cy, cx, 3), in voxels along (x, y, z).
"""

from collections.abc import Iterator
from itertools import product

import numpy as np
from numpy.typing import NDArray

from dpt._arguments import Floats


def find_taps(indices: NDArray, voxels: int, controls: int) -> tuple[NDArray[np.int_], Floats]:
    """Return the first of the four control points that act at some indices along an axis, and their weights.

    The `controls - 3` intervals of the spline span the voxels from face to face. Beyond, it keeps its value.
    """
    along = np.clip((indices + 0.5) / voxels, 0, 1) * (controls - 3)
    first = np.minimum(along.astype(int), controls - 4)
    t = along - first
    weights = [(1 - t) ** 3, 3 * t**3 - 6 * t**2 + 4, 3 * (1 - t) ** 3 - 6 * (1 - t) ** 2 + 4, t**3]
    return first, np.stack(weights, -1) / 6


def make_basis(indices: NDArray, voxels: int, controls: int) -> Floats:
    """Return the weights of `find_taps` as a matrix, (indices, controls)."""
    (first, weights), basis = find_taps(indices, voxels, controls), np.zeros((len(indices), controls))
    np.put_along_axis(basis, first[:, None] + np.arange(4), weights, 1)
    return basis


def list_bases(shape: tuple[int, ...], controls: tuple[int, ...]) -> list[Floats]:
    """Return the matrices along z, y and x that take coefficients to the voxels' centres."""
    return list(map(make_basis, map(np.arange, shape), shape, controls))


def _expand(field: Floats, shape: tuple[int, ...]) -> Floats:
    return np.einsum("zc,yb,xa,cbad->zyxd", *list_bases(shape, field.shape), field, optimize=True)


def _list_corners(coefficients: Floats, shape: tuple[int, ...]) -> Iterator[tuple[tuple, Floats, Floats]]:
    """Yield each of the eight voxels round every sample, its weight, and that weight's gradient."""
    points = np.moveaxis(np.indices(shape)[::-1], 0, -1) + _expand(coefficients, shape)
    last = np.subtract(shape[::-1], 1)
    held = np.clip(np.nan_to_num(points), 0, last)
    low = np.minimum(held.astype(int), np.maximum(last - 1, 0))
    for corner in product((0, 1), repeat=3):
        shares = np.where(corner, points * 0 + held - low, 1 - held + low)
        slopes = np.roll(shares, 1, -1) * np.roll(shares, 2, -1) * np.where(corner, 1, -1) * (held == points)
        yield tuple(np.moveaxis(np.minimum(low + corner, last), -1, 0)[::-1]), shares.prod(-1), slopes


def deform(volume: Floats, coefficients: Floats) -> Floats:
    """Return the trilinear volume at each voxel's centre plus the field there. It holds its edge values."""
    return np.sum([weights * volume[at] for at, weights, _ in _list_corners(coefficients, volume.shape)], 0)


def _find_gradients(volume: Floats, coefficients: Floats) -> Floats:
    corners = _list_corners(coefficients, volume.shape)
    return np.sum([slopes * volume[at][..., None] for at, _, slopes in corners], 0)


def jvp(volume: Floats, coefficients: Floats, changes: Floats) -> Floats:
    return (_find_gradients(volume, coefficients) * _expand(changes, volume.shape)).sum(-1)


def coefficient_vjp(volume: Floats, coefficients: Floats, seeds: Floats) -> Floats:
    forces = seeds[..., None] * _find_gradients(volume, coefficients)
    return np.einsum(
        "zc,yb,xa,zyxd->cbad", *list_bases(volume.shape, coefficients.shape), forces, optimize=True
    )


def volume_vjp(coefficients: Floats, seeds: Floats) -> Floats:
    total = np.zeros(seeds.shape)
    for at, weights, _ in _list_corners(coefficients, seeds.shape):
        np.add.at(total, at, weights * seeds)
    return total
