"""Instruments and implants: meshes of one material each, which displace the tissue that they fill."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import warp as wp
from numpy.typing import ArrayLike, NDArray

from dpt._arguments import Floats, instance_of
from dpt._runtime.buffers import allocate, to_device
from dpt.contracts import ContractError, GeometryNotice, ResultNotice, warn
from dpt.geometry import View
from dpt.geometry._mesh import Mesh
from dpt.geometry._se3 import rigid_matrices
from dpt.kernels.densities import VoxelMap
from dpt.projection import prepare_rays
from dpt.projection._batches import Batch, VolumeProjector
from dpt.projection._chords import overlay, prepare_solid
from dpt.spectral import Material
from dpt.transport import Collimator

# Instruments that stop more than this share of the beam change the scatter by more than its usual error.
_MOST_STOPPED = 0.05


@dataclass(frozen=True, init=False, eq=False)
class Instrument:
    """A solid of one material, for `dpt.simulate`. Needs the extra `spectral`.

    Args:
        mesh: Its surface. Instruments may share one, which is then prepared only once.
        material: A `dpt.spectral.Material`, or a name that it takes, such as "steel" or "titanium".
        pose: The 4x4 matrix from the mesh's frame to the volume's, or (V, 4, 4) if it moves between views.
            So it moves with the volume. The default is the identity.
    """

    mesh: Mesh
    material: Material
    pose: Floats

    def __init__(self, mesh: Mesh, material: Material | str, pose: ArrayLike | None = None) -> None:
        instance_of("mesh", mesh, Mesh, "dpt.Mesh, as dpt.io.load_mesh returns,")
        matrices = np.eye(4) if pose is None else rigid_matrices("pose", pose)
        if matrices.ndim > 3:
            raise ContractError(f"pose has shape {matrices.shape}; (4, 4) or (V, 4, 4) is needed")
        solid = material if isinstance(material, Material) else Material(material)
        vars(self).update(mesh=mesh, material=solid, pose=matrices)

    def _pose_in(self, view: int) -> Floats:
        """Return the 4x4 pose in the view of this index."""
        poses = self.pose.reshape(-1, 4, 4)
        return poses[view % len(poses)]


def as_instruments(instruments: Instrument | Iterable[Instrument], views: int) -> list[Instrument]:
    """Return a job's instruments as a checked list."""
    listed = list(instruments) if isinstance(instruments, Iterable) else [instruments]
    for index, one in enumerate(listed):
        instance_of(f"instruments[{index}]", one, Instrument, "dpt.Instrument")
        if one.pose.size not in (16, 16 * views):
            raise ContractError(f"instruments[{index}] has {len(one.pose)} poses; 1 or {views} are needed")
    return listed


class InstrumentSet:
    """The instruments of one job.

    Attributes:
        materials: Those of the instruments, each once.
    """

    def __init__(self, instruments: Sequence[Instrument], views: Sequence[View], poses: Floats) -> None:
        self._listed = instruments
        self.materials = tuple(dict.fromkeys(one.material for one in self._listed))
        self._views, self._poses = views, np.broadcast_to(poses, (len(views), 4, 4))
        self._seen = np.zeros(len(self._listed), bool)
        self._has_warned = False

    def insert(
        self, tissue: NDArray[np.float32], batch: Batch, densities: Sequence[tuple[VolumeProjector, VoxelMap]]
    ) -> NDArray[np.float32]:
        """Return the tissue's paths less what is displaced, followed by a row for each of `materials`.

        `tissue` is (len(densities), rays) in mm g/cm^3.
        """
        rays, owners, segments = self._find_segments(batch)
        paths = np.pad(tissue, ((0, len(self.materials)), (0, 0)))
        if not rays.size:
            return paths
        rows = len(densities) + np.array([self.materials.index(one.material) for one in self._listed])
        g_cm3 = np.array([one.material.density_g_cm3 for one in self._listed])
        spans = segments[:, 1] - segments[:, 0]
        masses = g_cm3[owners] * np.sqrt(np.einsum("ri,ri->r", spans, spans))
        np.add.at(paths.reshape(-1), rows[owners] * paths.shape[1] + rays, masses.astype(np.float32))
        whole = batch.workspace
        workspace = prepare_rays(
            whole.grid, rays.size, whole.spec, device=whole.device, backend=whole.backend
        )
        ends, displaced = to_device(segments, whole.device), allocate(rays.size, wp.float32, whole.device)
        for row, (projector, mapping) in zip(paths, densities, strict=False):
            projector.project(Batch(batch.views, workspace, (ends,)), mapping, displaced)
            np.subtract.at(row, rays, displaced.numpy())
            # The rule samples a part of a ray at other places than the whole.
            np.maximum(row, 0, out=row)
        workspace.check_status()
        return paths

    def _find_segments(self, batch: Batch) -> tuple[NDArray, NDArray, Floats]:
        """Return the ray and the instrument of each chord, and its ends (N, 2, 3) in the volume's frame."""
        found = []
        for place, index in enumerate(range(len(self._views))[batch.views]):
            view, pose, layers = self._views[index], self._poses[index], []
            for owner, one in enumerate(self._listed):
                layers.append(prepare_solid(one.mesh).find_chords(view, pose @ one._pose_in(index), owner))
                self._seen[owner] |= layers[-1].pixels.size > 0
            chords = overlay(layers)
            starts, directions = view.rays(*np.divmod(chords.pixels, view.shape[1]))
            starts, directions = (starts - pose[:3, 3]) @ pose[:3, :3], directions @ pose[:3, :3]
            ends = np.stack([starts + end[:, None] * directions for end in (chords.near, chords.far)], axis=1)
            found.append((chords.pixels + place * view.pixels, chords.owners, ends))
        rays, owners, segments = map(np.concatenate, zip(*found, strict=True))
        return rays, owners, segments

    def warn_of_shadows(
        self, paths: NDArray, batch: Batch, energy_kev: float, collimator: Collimator | None
    ) -> None:
        """Warn a job's caller, once, of instruments too large to have been left out of a given scatter."""
        per_path = np.array([one.mass_attenuation(energy_kev) / 10 for one in self.materials], np.float32)
        views = self._views[batch.views]
        stopped = -np.expm1(-per_path @ paths[-len(per_path) :]).reshape(len(views), *views[0].shape)
        fields = [collimator.open_share(view) if collimator else np.ones(view.shape) for view in views]
        most = max(np.vdot(one, lit) / (lit.sum() or 1) for one, lit in zip(stopped, fields, strict=True))
        if most > _MOST_STOPPED and not self._has_warned:
            self._has_warned = True
            notice = (
                f"the instruments stop {most:.0%} of the beam, but the given scatter is that of the volume "
                "without them; pass them to simulate_scatter too"
            )
            warn(ResultNotice(notice))

    def warn_of_unseen(self, middle_mm: Floats) -> None:
        """Warn a job's caller of the first instrument that no ray has crossed."""
        for index in np.flatnonzero(~self._seen)[:1]:
            one = self._listed[index]
            centre = (one._pose_in(0) @ (*one.mesh.vertices_mm.mean(axis=0), 1))[:3]
            size = np.ptp(one.mesh.vertices_mm, axis=0).max()
            here, there = (", ".join(f"{x:g}" for x in at.round(1) + 0.0) for at in (centre, middle_mm))
            notice = (
                f"no ray crosses instrument {index}: it is {size:.3g} mm across and at ({here}) mm in the "
                f"volume's frame, whose middle is at ({there}) mm"
            )
            warn(GeometryNotice(notice))
