"""Instruments as the share of each voxel that they fill, so that photons scatter and stop in them too."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dpt._limits import Limit
from dpt._simulation.instruments import Instrument
from dpt.geometry import ParallelGeometry
from dpt.projection._chords import overlay, prepare_solid
from dpt.spectral import Material
from dpt.volumes import GridSpec

# The rays that find the shares are about this far apart, which is less than a guide wire is thick.
_RAY_PITCH_MM = 0.4
_MOST_RAYS_PER_SIDE = 12


class InstrumentVoxels:
    """A volume's densities with instruments in them, on its grid enlarged to hold those in every view.

    Attributes:
        grid: The enlarged grid.
        materials: Those of the volume, and then the instruments' others.
        moving: Whether the densities differ from view to view.
    """

    def __init__(
        self,
        instruments: Sequence[Instrument],
        grid: GridSpec,
        materials: tuple[Material, ...],
        densities: NDArray[np.float32],
    ) -> None:
        self._instruments, self._tissue = instruments, densities.reshape(-1, *grid.shape)
        others = dict.fromkeys(one.material for one in instruments if one.material not in materials)
        self.materials = (*materials, *others)
        self.moving = any(np.ptp(one.pose.reshape(-1, 4, 4), axis=0).any() for one in instruments)
        sizes = np.array(grid.shape[::-1])
        low, high = np.zeros(3), sizes - 1.0
        for one in instruments:
            for to_index in np.linalg.inv(grid.affine) @ one.pose.reshape(-1, 4, 4):
                indices = one.mesh.vertices_mm @ to_index[:3, :3].T + to_index[:3, 3]
                low, high = np.minimum(low, indices.min(axis=0)), np.maximum(high, indices.max(axis=0))
        low, high = np.rint(low), np.rint(high)
        count = int(len(self.materials) * np.prod(high - low + 1))
        Limit.ELEMENTS.check(count, "the grid round the volume and its instruments", "check their poses")
        shape = tuple(int(size) for size in (high - low + 1)[::-1])
        self.grid = GridSpec(shape, grid.spacing_mm, grid.affine[:3] @ [*low, 1], grid.orientation)
        self._volume = tuple(slice(int(-a), int(n - a)) for a, n in zip(low, sizes, strict=True))[::-1]

    def densities(self, view: int) -> NDArray[np.float32]:
        """Return (M, nz, ny, nx) in g/cm^3, with the instruments where they are in one view."""
        if not self._instruments:
            return self._tissue
        shares = self._find_shares(view)
        densities = np.zeros((len(self.materials), *self.grid.shape), np.float32)
        left = np.clip(1 - shares.sum(axis=0), 0, 1)[self._volume]
        densities[: len(self._tissue), *self._volume] = left * self._tissue
        for one, share in zip(self._instruments, shares, strict=True):
            densities[self.materials.index(one.material)] += one.material.density_g_cm3 * share
        return densities

    def _find_shares(self, view: int) -> NDArray[np.float32]:
        """Return (instruments, nz, ny, nx), from exact chords along the grid's z axis."""
        (nz, ny, nx), spacing = self.grid.shape, np.array(self.grid.spacing_mm)
        across, down = np.clip(np.ceil(spacing[:2] / _RAY_PITCH_MM), 2, _MOST_RAYS_PER_SIDE).astype(int)
        axes = self.grid.affine[:3, :3].T
        steps_mm = np.linalg.norm(axes, axis=1)
        u, v, along = axes / steps_mm[:, None]
        first = self.grid.affine[:3] @ [0.5 / across - 0.5, 0.5 / down - 0.5, -0.5, 1]
        rays = ParallelGeometry(along, first, u, v, steps_mm[:2] / (across, down), (ny * down, nx * across))
        solids = [(prepare_solid(one.mesh), one._pose_in(view)) for one in self._instruments]
        chords = overlay([solid.find_chords(rays, pose, k) for k, (solid, pose) in enumerate(solids)])
        rows, columns = np.divmod(chords.pixels, nx * across)
        # A chord adds a ramp where it enters, and takes one away where it leaves.
        changes = np.zeros((len(solids), nz + 2, ny, nx))
        for end_mm, sign in ((chords.near, 1), (chords.far, -1)):
            plane, beyond = np.divmod(np.clip(end_mm / steps_mm[2], 0, nz), 1)
            for offset, weight in ((0, 1 - beyond), (1, beyond)):
                place = chords.owners, plane.astype(int) + offset, rows // down, columns // across
                np.add.at(changes, place, sign * weight / (across * down))
        shares = np.cumsum(changes, axis=1, out=changes)[:, :nz].astype(np.float32)
        # Rounding would leave a trace of metal behind every chord.
        return np.where(shares > 1e-6, shares, np.float32(0))
