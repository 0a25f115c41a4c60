"""H0 persistence of distance matrices, point clouds and grids."""

import itertools
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray


def total_order(values: NDArray) -> NDArray[np.int64]:
    """Return integers that sort as `values` do in IEEE total order."""
    bits = values.astype(np.float64).view(np.int64)
    return np.where(bits < 0, bits ^ np.iinfo(np.int64).max, bits)


def _prim(points: int, row: Callable[[int], NDArray]) -> NDArray[np.int64]:
    """Return the edges (N - 1, 2), with i < j, as they join the tree. `row(i)` is point i's distances."""
    outside = np.arange(1, points)
    nearest = np.zeros_like(outside)
    held = total_order(row(0))[outside]
    edges = np.empty((len(outside), 2), np.int64)
    for edge in edges:
        i, j = np.minimum(nearest, outside), np.maximum(nearest, outside)
        first = np.lexsort((j, i, held))[0]
        edge[:] = i[first], j[first]
        joined = outside[first]
        outside, nearest, held = (np.delete(values, first) for values in (outside, nearest, held))
        offered = total_order(row(joined))[outside]
        nearest[(offered < held) | ((offered == held) & (joined < nearest))] = joined
        held = np.minimum(held, offered)
    return edges


def spanning_tree(distances: NDArray) -> NDArray[np.int64]:
    """Return the minimum spanning tree's edges (N - 1, 2), with i < j, ascending in (value, i, j).

    This is Prim's algorithm from point 0. It reads the rows of the points in the tree, which settles
    the result when the matrix is symmetric only to rounding.
    """
    edges = _prim(len(distances), distances.__getitem__)
    i, j = edges.T
    return edges[np.lexsort((j, i, total_order(distances[i, j])))]


def scale_cloud(points: NDArray, cosine: bool, exponent: int) -> NDArray[np.float64]:
    """Return points (N, d) just under 2^exponent in size, or as unit vectors. What is not finite counts as 0.

    A power of two changes no comparison, and keeps the squares within range. One minus a cosine is half the
    squared distance between unit vectors, so those put the edges in the same order.
    """
    cloud = np.where(np.isfinite(points), points, 0).astype(np.float64)
    largest = np.abs(cloud).max(axis=1 if cosine else None, keepdims=True)
    cloud = np.ldexp(cloud, exponent + cosine - np.frexp(largest)[1])
    return cloud / np.maximum(np.linalg.norm(cloud, axis=1, keepdims=True), 1.0) if cosine else cloud


def point_spanning_tree(points: NDArray, *, cosine: bool) -> NDArray[np.int64]:
    """Return `spanning_tree` of the distances between points (N, d)."""
    cloud = scale_cloud(points, cosine, 490)
    edges = _prim(len(cloud), lambda point: np.linalg.norm(cloud - cloud[point], axis=1))
    i, j = edges.T
    return edges[np.lexsort((j, i, np.linalg.norm(cloud[i] - cloud[j], axis=1)))]


def asymmetry(distances: NDArray) -> NDArray[np.float64]:
    """Return sqrt(|a^2 - b^2|) for each pair a, b of one sign; infinity for NaN; zero on the diagonal."""
    a = distances.astype(np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        gaps = np.where(a == a.T, 0.0, np.sqrt(np.abs(a - a.T)) * np.sqrt(np.abs(a) + np.abs(a.T)))
    np.fill_diagonal(gaps, 0.0)
    return np.where(np.isnan(gaps), np.inf, gaps)


def grid_pairs(values: NDArray, *, superlevel: bool, full: bool, threshold: float) -> NDArray[np.int64]:
    """Return (birth, death) flat indices, by birth, of the bars longer than `threshold`.

    Voxels enter one at a time. When components meet, the oldest lives on. The last has death -1.
    """
    levels = values.astype(np.float64).ravel() * (-1 if superlevel else 1)
    order = np.argsort(levels, kind="stable").tolist()
    age = {voxel: rank for rank, voxel in enumerate(order)}
    steps = [s for s in itertools.product((-1, 0, 1), repeat=values.ndim) if full or sum(map(abs, s)) == 1]
    indices = {position: index for index, position in enumerate(np.ndindex(values.shape))}
    positions = list(indices)
    parent: dict[int, int] = {}

    def find_root(voxel: int) -> int:
        while parent[voxel] != voxel:
            parent[voxel] = parent[parent[voxel]]
            voxel = parent[voxel]
        return voxel

    pairs = [(order[0], -1)]
    for voxel in order:
        parent[voxel] = voxel
        around = (tuple(p + d for p, d in zip(positions[voxel], step, strict=True)) for step in steps)
        meeting = {voxel} | {find_root(indices[place]) for place in around if indices.get(place) in parent}
        oldest, *ending = sorted(meeting, key=age.__getitem__)
        for birth in ending:
            parent[birth] = oldest
            if float(levels[voxel]) - float(levels[birth]) > threshold:
                pairs.append((birth, voxel))
    return np.array(sorted(pairs), np.int64)
