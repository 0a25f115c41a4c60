"""Implants and instruments: uniform bodies so dense that their shadow is little more than an outline.

Behind a few mm of metal only scatter is left, so the measured depth levels off. It is modelled as
tanh(path / saturation), and that length is fitted with the pose.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import warp as wp
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter

from dpt._arguments import Floats
from dpt._registration.anatomy import Anatomy
from dpt._registration.operators import DeviceVolume
from dpt._registration.targets import MIN_BLUR, crop_view
from dpt._scan import bin_pixels
from dpt.backends import Backend
from dpt.geometry import ParallelGeometry, View
from dpt.geometry._mesh import Mesh
from dpt.projection._chords import Solid, prepare_solid
from dpt.volumes import GridSpec, Volume

# That of steel or cobalt-chrome in a patient. The search starts with it.
_SATURATION_MM = 4.0
# Titanium attenuates more than this per mm, and no tissue does. A CT often clips it near this many HU.
_METAL_PER_MM, _METAL_HU = 0.1, 2500
# A mesh's voxels serve the search and the derivatives. The last steps take their depths from the mesh itself.
_VOXELS, _RAYS_PER_SIDE = 1_000_000, 2


def voxelise(mesh: Mesh) -> Volume:
    """Return the share of each voxel that is inside a mesh, on a grid along its principal axes."""
    solid = prepare_solid(mesh)
    sides = np.ptp(solid.corners_mm, axis=0)
    voxel_mm = max(np.cbrt(sides.prod() / _VOXELS), sides.max() / 1000)
    nx, ny, nz = (sides // voxel_mm).astype(int) + 5
    axes, first = solid.frame[:3, :3], solid.frame[:3] @ [*(voxel_mm * (1 - np.array([nx, ny, nz])) / 2), 1]
    view = ParallelGeometry(axes[:, 0], first, axes[:, 1], axes[:, 2], (voxel_mm, voxel_mm), (nz, ny))
    chords = solid.find_chords(_subdivide(view, _RAYS_PER_SIDE), np.eye(4), 0)
    rows, columns = np.divmod(chords.pixels, ny * _RAYS_PER_SIDE)
    lines, steps = rows // _RAYS_PER_SIDE * ny + columns // _RAYS_PER_SIDE, np.zeros(nz * ny * nx)
    for sign, places in ((1, chords.near), (-1, chords.far)):
        parts, whole = np.modf(places / voxel_mm + 0.5)
        for offset, shares in enumerate((1 - parts, parts)):
            steps += np.bincount(lines * nx + whole.astype(int) + offset, sign * shares, len(steps))
    inside = np.round(steps.reshape(nz, ny, nx).cumsum(axis=2) / _RAYS_PER_SIDE**2, 6).astype(np.float32)
    return Volume(inside, GridSpec(inside.shape, (voxel_mm,) * 3, first, axes), "per_mm")


def _subdivide(view: View, rays: int) -> View:
    step = 1 / rays
    return crop_view(view, [(step - 1) / 2] * 2, np.multiply(view.shape, rays), (step, step))


@dataclass(frozen=True, kw_only=True)
class _SaturatingVolume(DeviceVolume):
    """Gives tanh(path / saturation) in place of depths.

    Attributes:
        voxel_saturation_mm: Voxels spread a surface outward, which a longer saturation takes back.
        centre_mm: The origin of poses, in the mesh's frame.
    """

    saturation_mm: float
    rays: int
    voxel_saturation_mm: float
    solid: Solid | None
    centre_mm: Floats

    def adjust(
        self, views: Sequence[View], poses: Floats, depths: wp.array, jacobian: wp.array | None, exact: bool
    ) -> None:
        shadows = np.tanh(depths.numpy() / np.float32(self.voxel_saturation_mm))
        if jacobian is not None:
            rates = (1 - shadows.reshape(-1, 1) ** 2) / self.voxel_saturation_mm
            jacobian.assign((jacobian.numpy().reshape(-1, 6) * rates).ravel())
        if exact and self.solid is not None:
            shadows = np.reshape(list(map(self._trace, views, poses)), shadows.shape)
        depths.assign(shadows)

    def _trace(self, view: View, pose: Floats) -> NDArray[np.float32]:
        """Return the mesh's own shadow, blurred as a target is."""
        assert self.solid is not None
        own, fine = pose.copy(), _subdivide(view, self.rays)
        own[:3, 3] -= pose[:3, :3] @ self.centre_mm
        chords = self.solid.find_chords(fine, own, 0)
        per_unit = np.linalg.norm(view.rays(*view.project(pose[:3, 3]))[1]) if len(chords.pixels) else 1
        paths = np.bincount(chords.pixels, chords.far - chords.near, fine.pixels) * np.nan_to_num(per_unit)
        shadow = np.tanh(np.float32(paths / self.saturation_mm)).reshape(fine.shape)
        return bin_pixels(gaussian_filter(shadow, MIN_BLUR * self.rays), self.rays, self.rays)


class Metal(Anatomy):
    """A uniform body, from a mesh or from voxels.

    Attributes:
        saturation_mm: The path at which its shadow has three quarters of its full depth.
        rays: Along each side of a pixel. One suits pixels that are points, as simulated ones are.
        radius_mm: About half its thickness.
    """

    is_metal = True

    def __init__(self, body: Volume | Mesh, device: wp.Device, backend: Backend | str | None = None) -> None:
        self._mesh = prepare_solid(body) if isinstance(body, Mesh) else None
        super().__init__(voxelise(body) if isinstance(body, Mesh) else body, device, backend)
        self.radius_mm = 2 * float(np.sqrt(np.linalg.eigvalsh(np.cov(self.points.T))[0]))
        self.saturation_mm, self.rays = _SATURATION_MM, _RAYS_PER_SIDE

    def volume_at(self, voxel_mm: float, centre_mm: Floats) -> DeviceVolume:
        volume = super().volume_at(voxel_mm, centre_mm)
        # A ray that grazes a surface of this radius finds such a path in its voxels.
        grazing_mm = 1.2 * np.sqrt(self.radius_mm * np.mean(volume.grid.spacing_mm))
        return _SaturatingVolume(
            **vars(replace(volume, least_edge=min(0.2, self.radius_mm / self.saturation_mm / 5))),
            saturation_mm=self.saturation_mm,
            voxel_saturation_mm=float(np.hypot(self.saturation_mm, grazing_mm)),
            rays=self.rays,
            solid=self._mesh,
            centre_mm=centre_mm,
        )


def is_metal(body: Volume | Mesh) -> bool:
    """Whether a body is a mesh, or voxels of nearly one value that metal may have."""
    if not isinstance(body, Volume):
        return isinstance(body, Mesh)
    sample = body.values[tuple(slice(None, None, 1 + size // 48) for size in body.values.shape)]
    low, high = float(sample.min()), float(sample.max())
    if not high > max(low, {"per_mm": _METAL_PER_MM, "hu": _METAL_HU}.get(body.units, low)) or np.isinf(
        high - low
    ):
        return False
    shares = (sample - np.float32(low)) / (high - low)
    return bool(shares[shares > 0.9].sum() > 0.6 * shares.sum())
