"""Closed surfaces of triangles, as plain data."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpt._arguments import Floats, finite_array, real_array
from dpt._limits import Limit
from dpt.contracts import ContractError

# The two sides of a seam may differ by this share of the mesh's size, as rounding leaves them.
_SEAM = 2e-6
# A surface that encloses less than this share of the cube of its size is a sheet.
_LEAST_VOLUME = 1e-12


@dataclass(frozen=True, init=False, eq=False)
class Mesh:
    """A closed surface of triangles. It may have several shells, which may touch or overlap.

    The solid is what the surface winds around. So shells that face the same way are united, and one that
    faces the other way inside another is a cavity. An open or two-sided surface is refused.

    Args:
        vertices_mm: (N, 3). Those that coincide are merged.
        triangles: (T, 3), each with the indices of its corners, in the same sense of rotation as its
            neighbours. Those that have a corner twice are dropped.
    """

    vertices_mm: Floats
    triangles: NDArray[np.int32]

    def __init__(self, vertices_mm: ArrayLike, triangles: ArrayLike) -> None:
        points, corners = finite_array("vertices_mm", vertices_mm), real_array("triangles", triangles)
        for name, array in (("vertices_mm", points), ("triangles", corners)):
            if array.ndim != 2 or array.shape[1] != 3 or not array.size:
                raise ContractError(f"{name} has shape {array.shape}; one or more rows of three are needed")
        Limit.TRIANGLES.check(len(corners), "triangles")
        if corners.dtype.kind == "f" or corners.min() < 0 or corners.max() >= len(points):
            raise ContractError(
                f"triangles holds {corners.dtype} from {corners.min()} to {corners.max()}; integers from 0 "
                f"to {len(points) - 1}, which count the vertices, are needed"
            )
        # Points compare as bytes, once adding zero has removed the sign of -0.0.
        keys = np.ascontiguousarray(points + 0.0).view("V24").ravel()
        _, firsts, copies = np.unique(keys, return_index=True, return_inverse=True)
        corners = _close_seams(points, _drop_collapsed(firsts[copies][corners]))
        _require_closed(points, corners)
        used, indices = np.unique(corners, return_inverse=True)
        object.__setattr__(self, "vertices_mm", points[used])
        object.__setattr__(self, "triangles", indices.reshape(-1, 3).astype(np.int32))
        self.vertices_mm.flags.writeable = self.triangles.flags.writeable = False
        if not used.size or _encloses_nothing(self.vertices_mm[self.triangles]):
            raise ContractError("the mesh encloses no volume; a solid with some thickness is needed")
        _refuse_two_sided(self.vertices_mm, self.triangles)

    def __repr__(self) -> str:
        size = " x ".join(f"{length:.4g}" for length in np.ptp(self.vertices_mm, axis=0))
        return f"<Mesh of {len(self.triangles):,} triangles, {size} mm>"


def _drop_collapsed(corners: NDArray) -> NDArray:
    return corners[(corners != np.roll(corners, 1, axis=1)).all(axis=1)]


def _find_unmatched_edges(corners: NDArray) -> tuple[NDArray, NDArray]:
    """Return the edges (E, 2) that triangles pass more often one way than the other, and how much more."""
    starts, ends = corners.ravel().astype(np.int64), np.roll(corners, 1, axis=1).ravel()
    keys, edges = np.unique(np.minimum(starts, ends) << 32 | np.maximum(starts, ends), return_inverse=True)
    surplus = np.bincount(edges, np.sign(ends - starts)).astype(int)
    return np.column_stack(np.divmod(keys[surplus != 0], 1 << 32)), surplus[surplus != 0]


def _label_groups(starts: NDArray, ends: NDArray, count: int) -> NDArray:
    """Return a label for each of `count` points, which those that are linked share."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    links = coo_array((np.ones(starts.size), (starts, ends)), (count, count))
    return connected_components(links, directed=False)[1]


def _close_seams(points: Floats, corners: NDArray) -> NDArray:
    """Merge the vertices on the rims of holes that differ only by rounding."""
    rim = np.unique(_find_unmatched_edges(corners)[0])
    if not rim.size:
        return corners
    from scipy.spatial import KDTree

    # A file's FP32 rounds more coarsely the further the mesh is from the origin.
    reach = max(_SEAM * np.ptp(points, axis=0).max(), 2 * np.finfo(np.float32).eps * np.abs(points).max())
    nearest = np.asarray(KDTree(points[rim]).query(points[rim], 8, distance_upper_bound=reach)[1])
    ones, ranks = np.nonzero(nearest < rim.size)
    groups = _label_groups(ones, nearest[ones, ranks], rim.size)
    merged = np.arange(len(points))
    merged[rim] = rim[np.unique(groups, return_index=True)[1]][groups]
    return _drop_collapsed(merged[corners])


def _require_closed(points: Floats, corners: NDArray) -> None:
    edges, surplus = _find_unmatched_edges(corners)
    if not len(edges):
        return
    is_open = (surplus % 2).any()
    faulty = edges[surplus % 2 == 1] if is_open else edges
    place = ", ".join(f"{round(x, 3) + 0.0:g}" for x in points[faulty[0]].mean(axis=0))
    where = f"{len(faulty):,} edges, such as at ({place}) mm"
    if is_open:
        raise ContractError(f"the mesh is open along {where}; a closed surface is needed, so fill its holes")
    raise ContractError(
        f"the mesh's triangles face opposite ways across {where}; unify its normals in a mesh editor"
    )


def _refuse_two_sided(points: Floats, corners: NDArray) -> None:
    """A shell that has each triangle in both senses winds around nothing. Solids may share some walls so."""
    senses = np.sign(corners - np.roll(corners, 1, axis=1)).prod(axis=1)
    faces = np.unique(np.sort(corners, axis=1).view("V12").ravel(), return_inverse=True)[1]
    is_kept = np.bincount(faces, senses)[faces] != 0
    if is_kept.all():
        return
    shells = _label_groups(corners.ravel(), np.roll(corners, 1, axis=1).ravel(), len(points))
    if (lost := ~np.isin(shells, shells[corners[is_kept, 0]])).any():
        raise ContractError(
            f"the mesh is two-sided at {points[lost][0].round(3).tolist()} mm: each triangle there faces "
            "both ways, so it has no inside; export it without back faces"
        )


def _encloses_nothing(corners_mm: Floats) -> bool:
    a, b, c = (corners_mm - corners_mm.mean(axis=(0, 1))).transpose(1, 0, 2)
    # Shells that face opposite ways are solids too, so the cones over the triangles count without signs.
    cones = np.abs(np.einsum("ti,ti->t", a, np.cross(b, c))).sum()
    return bool(cones <= _LEAST_VOLUME * np.ptp(corners_mm, axis=(0, 1)).max() ** 3)
