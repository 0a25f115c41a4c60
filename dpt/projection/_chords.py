"""The stretches of a view's rays that lie inside meshes.

They are found on the CPU whatever the job's device. Only the rays near a mesh are cast, and their crossings
are sorted and merged on the host.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import warp as wp
from numpy.typing import NDArray

from dpt._arguments import Floats
from dpt._runtime.buffers import allocate, to_device
from dpt._runtime.devices import resolve_device
from dpt._runtime.launcher import Launcher
from dpt.geometry import View, pack_views
from dpt.geometry._mesh import Mesh
from dpt.kernels.meshes import STEP_BITS, list_crossings
from dpt.kernels.projection.cameras import Camera

# The crossings of a ray that the first pass has room for: those of a tube. Rays with more are cast again.
_SLOTS = 4
_RAYS_PER_CHUNK = 1024

Indices = NDArray[np.intp]


class Chords(NamedTuple):
    """Stretches of rays, from `near` to `far` in the parameter of `View.rays`, and the mesh of each."""

    pixels: Indices
    near: Floats
    far: Floats
    owners: Indices

    def select(self, which: NDArray) -> Chords:
        return Chords(*(values[which] for values in self))


def _join(parts: Sequence[Chords]) -> Chords:
    return Chords(*map(np.concatenate, zip(*parts, strict=True)))


class Solid:
    """A mesh with its tree, scaled into the unit ball and turned to its principal axes.

    Along those axes the boxes round a wire's long triangles are thin, however the file has it lying.

    Attributes:
        frame: The 4x4 matrix from those axes to the mesh's own, in mm.
        corners_mm: (8, 3), of the box round the mesh along those axes.
    """

    def __init__(self, mesh: Mesh) -> None:
        device = resolve_device("cpu")
        axes = np.linalg.eigh(np.cov(mesh.vertices_mm.T))[1]
        turned = mesh.vertices_mm @ axes
        middle = (turned.min(axis=0) + turned.max(axis=0)) / 2
        turned -= middle
        self.frame = np.block([[axes, (axes @ middle)[:, None]], [np.eye(4)[3:]]])
        self.corners_mm = np.array(list(product((-1, 1), repeat=3))) * turned.max(axis=0)
        self.radius_mm = 1.0001 * float(np.linalg.norm(turned, axis=1).max())
        points = wp.array(turned / self.radius_mm, dtype=wp.vec3, device=device)
        self._mesh = wp.Mesh(points, to_device(mesh.triangles.copy(), device))

    def find_chords(self, view: View, pose: Floats, owner: int, pixels: NDArray | None = None) -> Chords:
        """Return the chords of a view's rays, in order along each. `pose` takes the mesh to the world.

        `pixels` are the flat int32 indices of the rays to cast, by default all that may meet the mesh.
        """
        placed, run = pose @ self.frame, Launcher(resolve_device("cpu"))
        if pixels is None:
            pixels = _list_shaded_pixels(view, self.corners_mm @ placed[:3, :3].T + placed[:3, 3])
        crossings = self._cross(_make_camera(view, placed), view.shape[1], pixels, _SLOTS, run)
        crossings.sort()
        # Every line leaves as often as it enters, so the winding number is 0 between two pixels' crossings.
        inside = np.cumsum(2 * (crossings & 1) - 1) != 0
        ends = crossings[np.diff(inside, prepend=False)].reshape(-1, 2)
        pixels, steps = ends[:, 0] >> 32, ((ends & 0xFFFFFFFF) >> 1) - (1 << 30)
        starts, directions = view.rays(*np.divmod(pixels, view.shape[1]))
        squares = np.einsum("ri,ri->r", directions, directions)
        feet = np.einsum("ri,ri->r", placed[:3, 3] - starts, directions) / squares
        places = feet + steps.T * (self.radius_mm / (1 << STEP_BITS) / np.sqrt(squares))
        near, far = places if view.parallel else places.clip(0, 1)
        return Chords(pixels, near, far, np.full(len(pixels), owner)).select(far > near)

    def _cross(self, camera: Camera, columns: int, pixels: NDArray, slots: int, run: Launcher) -> NDArray:
        """Return an int64 for each crossing, which sorts by the pixel and then along its ray."""
        if not pixels.size:
            return np.zeros(0, np.int64)
        outputs = [allocate(shape, wp.int32, run.device) for shape in (pixels.size, (pixels.size, slots))]
        inputs = wp.uint64(self._mesh.id), self.radius_mm, camera, columns, to_device(pixels, run.device)
        run.each(list_crossings, pixels.size, *inputs, *outputs, grain=_RAYS_PER_CHUNK)
        counts, crossings = map(run.download, outputs)
        whole = np.flatnonzero((counts > 0) & (counts <= slots))
        keys = (pixels[whole, None].astype(np.int64) << 32) + (1 << 31) + crossings[whole]
        found = keys[np.arange(slots) < counts[whole, None]]
        # Growing by steps keeps a few rays with very many crossings from setting the room for all.
        return np.concatenate([found, self._cross(camera, columns, pixels[counts > slots], 4 * slots, run)])


_solids: WeakKeyDictionary[Mesh, Solid] = WeakKeyDictionary()


def prepare_solid(mesh: Mesh) -> Solid:
    """Return a mesh's solid, which is built once and lives as long as the mesh."""
    if mesh not in _solids:
        _solids[mesh] = Solid(mesh)
    return _solids[mesh]


def _make_camera(view: View, pose: Floats) -> Camera:
    camera = Camera()
    camera.rotation, camera.translation = wp.mat33d(*pose[:3, :3].ravel()), wp.vec3d(*pose[:3, 3])
    vectors = (wp.vec3d(*row) for row in pack_views(view).reshape(4, 3))
    camera.beam, camera.origin, camera.column_step, camera.row_step = vectors
    camera.parallel, camera.curvature = view.parallel, wp.float64(view.curvature)
    return camera


def _list_shaded_pixels(view: View, corners_mm: Floats) -> NDArray[np.int32]:
    """Return the flat indices of a rectangle of pixels that holds the shadow of a box."""
    places = view.project(corners_mm)
    low, high = np.zeros(2), np.array(view.shape, float)
    # Corners bound the shadow only on a plane, and only if all are in front of the source.
    if not view.curvature and np.isfinite(places).all():
        low, high = np.clip([np.floor(places.min(axis=0)), np.ceil(places.max(axis=0)) + 1], low, high)
    rows, columns = (np.arange(int(a), int(b), dtype=np.int32) for a, b in zip(low, high, strict=True))
    return (rows[:, None] * np.int32(view.shape[1]) + columns).ravel()


def overlay(layers: Sequence[Chords]) -> Chords:
    """Return the chords of several meshes in one view. Where they overlap, the highest owner stays."""
    chords = _join(layers)
    is_shared = np.bincount(chords.pixels)[chords.pixels] > 1
    if len(layers) == 1 or not is_shared.any():
        return chords
    shared = chords.select(is_shared)
    pixels, places = np.tile(shared.pixels, 2), np.concatenate([shared.near, shared.far])
    order = np.lexsort((places, pixels))
    pixels, places, owners = pixels[order], places[order], np.tile(shared.owners, 2)[order]
    steps, top = np.where(order < len(shared.pixels), 1, -1), np.full(len(order), -1)
    for owner in np.unique(shared.owners):
        top[np.cumsum(steps * (owners == owner)) > 0] = owner
    pieces = Chords(pixels[:-1], places[:-1], places[1:], top[:-1])
    return _join(
        [chords.select(~is_shared), pieces.select((pieces.owners >= 0) & (pieces.far > pieces.near))]
    )
