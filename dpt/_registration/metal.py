"""Implants and instruments: uniform bodies so dense that their shadow is little more than an outline.

Behind a few mm of metal only scatter is left, so the measured depth levels off. It is modelled as
tanh(path / saturation), and that length is fitted with the pose.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import warp as wp
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter, minimum_filter

from dpt._arguments import Floats
from dpt._registration.anatomy import Anatomy
from dpt._registration.operators import DeviceVolume
from dpt._registration.problem import move_origin
from dpt._registration.targets import crop_view
from dpt._scan import bin_pixels
from dpt._solvers.projector import Projector
from dpt.backends import Backend
from dpt.geometry import ParallelGeometry, View
from dpt.geometry._mesh import Mesh
from dpt.projection._chords import Solid, prepare_solid
from dpt.volumes import GridSpec, Volume

# Between those of cobalt-chrome and titanium in a patient. The search starts with it.
_SATURATION_MM = 2.5
# In pixels: both images are blurred by this. An outline is sharper than any pixel, and the steps that this
# leaves along it would otherwise count for more than its place.
_BLUR = 0.9
# Titanium attenuates more than this per mm, and no tissue does. A CT often clips it near this many HU.
_METAL_PER_MM, _METAL_HU = 0.1, 2500
# A mesh's voxels serve the search. The last steps trace the mesh itself.
_VOXELS, _RAYS_PER_SIDE = 1_000_000, 2


def voxelise(mesh: Mesh) -> Volume:
    """Return the share of each voxel that is inside a mesh, on a grid along its principal axes."""
    solid = prepare_solid(mesh)
    sides = np.ptp(solid.corners_mm, axis=0)
    voxel_mm = max(np.cbrt(sides.prod() / _VOXELS), sides.max() / 1000)
    nx, ny, nz = (sides // voxel_mm).astype(int) + 5
    axes, first = solid.frame[:3, :3], solid.frame[:3] @ [*(voxel_mm * (1 - np.array([nx, ny, nz])) / 2), 1]
    view = ParallelGeometry(axes[:, 0], first, axes[:, 1], axes[:, 2], (voxel_mm, voxel_mm), (nz, ny))
    chords = solid.find_chords(_subdivide(view), np.eye(4), 0)
    rows, columns = np.divmod(chords.pixels, ny * _RAYS_PER_SIDE)
    lines, steps = rows // _RAYS_PER_SIDE * ny + columns // _RAYS_PER_SIDE, np.zeros(nz * ny * nx)
    for sign, places in ((1, chords.near), (-1, chords.far)):
        parts, whole = np.modf(places / voxel_mm + 0.5)
        for offset, shares in enumerate((1 - parts, parts)):
            steps += np.bincount(lines * nx + whole.astype(int) + offset, sign * shares, len(steps))
    inside = np.round(steps.reshape(nz, ny, nx).cumsum(axis=2) / _RAYS_PER_SIDE**2, 6).astype(np.float32)
    return Volume(inside, GridSpec(inside.shape, (voxel_mm,) * 3, first, axes), "per_mm")


def _subdivide(view: View) -> View:
    step = 1 / _RAYS_PER_SIDE
    return crop_view(view, [(step - 1) / 2] * 2, np.multiply(view.shape, _RAYS_PER_SIDE), (step, step))


def _blur(images: NDArray) -> NDArray:
    return gaussian_filter(images, _BLUR, axes=(1, 2), truncate=2.5)


@dataclass(frozen=True, kw_only=True)
class _SaturatingVolume(DeviceVolume):
    """Gives tanh(path / saturation) in place of depths.

    Attributes:
        voxel_saturation_mm: Voxels spread a surface outward, which a longer saturation takes back.
        centre_mm: The origin of poses, in the mesh's frame.
    """

    saturation_mm: float
    voxel_saturation_mm: float
    solid: Solid | None
    centre_mm: Floats

    def project(self, projector: Projector, poses: Floats) -> wp.array:
        depths = super().project(projector, poses)
        depths.assign(_blur(np.tanh(depths.numpy() / np.float32(self.voxel_saturation_mm))))
        return depths

    def differentiate(
        self, views: Sequence[View], projector: Projector, poses: Floats, out: list[wp.array], exact: bool
    ) -> None:
        if exact and self.solid is not None:
            rough = np.tanh(super().project(projector, poses).numpy() / self.voxel_saturation_mm)
            shadows, jacobian = map(np.array, zip(*map(self._trace, views, poses, rough), strict=True))
        else:
            super().differentiate(views, projector, poses, out, exact)
            shadows = np.tanh(out[0].numpy() / np.float32(self.voxel_saturation_mm))
            rates = (1 - shadows[..., None] ** 2) / self.voxel_saturation_mm
            shadows, jacobian = _blur(shadows), _blur(out[1].numpy().reshape(*shadows.shape, 6) * rates)
        out[0].assign(shadows)
        out[1].assign(jacobian.ravel())

    def _trace(self, view: View, pose: Floats, rough: NDArray) -> tuple[NDArray[np.float32], Floats]:
        """Return the mesh's own shadow, and its derivatives (rows, columns, 6).

        Each part of the outline moves with the point at which its ray grazes the mesh. No ray is cast
        where the voxels' `rough` shadow is empty or saturated.
        """
        assert self.solid is not None
        fine, jacobian = _subdivide(view), np.zeros((*view.shape, 6))
        is_full = minimum_filter(rough, 3) > 0.98
        cast = ((rough > 0) & ~is_full).repeat(_RAYS_PER_SIDE, axis=0).repeat(_RAYS_PER_SIDE, axis=1)
        own = move_origin(pose, -self.centre_mm)
        pixels, near, far, _ = self.solid.find_chords(fine, own, 0, np.flatnonzero(cast).astype(np.int32))
        mm_per_unit = np.linalg.norm(view.rays(*np.divide(view.shape, 2))[1])
        paths = np.bincount(pixels, (far - near) * mm_per_unit / self.saturation_mm, fine.pixels)
        grazing = (paths[pixels] + 0.2) ** -3
        sums = [np.bincount(pixels, each, fine.pixels) for each in (grazing, grazing * (near + far) / 2)]
        images = np.array([np.tanh(paths), *sums], np.float32).reshape(3, *fine.shape)
        images = bin_pixels(images, _RAYS_PER_SIDE, _RAYS_PER_SIDE)
        images[0, is_full] = 1
        shadow, weights, middles = _blur(images)
        slopes = np.moveaxis(np.gradient(shadow), 0, -1)
        edge = np.nonzero((weights > 0) & (np.abs(slopes).max(axis=2) > 1e-4))
        starts, rays = view.rays(*edge)
        points = starts + rays * (middles[edge] / weights[edge])[:, None]
        moves = (view.project(points[:, None] + 0.01 * pose[:3, :3].T) - view.project(points)[:, None]) / 0.01
        shifts = -np.nan_to_num(np.einsum("nij,nj->ni", moves, slopes[edge]))
        jacobian[edge] = np.c_[shifts, np.cross((points - pose[:3, 3]) @ pose[:3, :3], shifts)]
        return shadow, jacobian


class Metal(Anatomy):
    """A uniform body, from a mesh or from voxels.

    Attributes:
        saturation_mm: The path at which its shadow has three quarters of its full depth.
        radius_mm: About half its thickness.
    """

    is_metal, blur_pixels = True, _BLUR

    def __init__(self, body: Volume | Mesh, device: wp.Device, backend: Backend | str | None = None) -> None:
        self._mesh = prepare_solid(body) if isinstance(body, Mesh) else None
        super().__init__(voxelise(body) if isinstance(body, Mesh) else body, device, backend)
        self.radius_mm = 2 * float(np.sqrt(np.linalg.eigvalsh(np.cov(self.points.T))[0]))
        self.saturation_mm = _SATURATION_MM

    def volume_at(self, voxel_mm: float, centre_mm: Floats) -> DeviceVolume:
        volume = super().volume_at(voxel_mm, centre_mm)
        # A ray that grazes a surface of this radius finds such a path in its voxels.
        grazing_mm = 1.2 * np.sqrt(self.radius_mm * np.mean(volume.grid.spacing_mm))
        return _SaturatingVolume(
            **vars(replace(volume, least_edge=min(0.2, self.radius_mm / self.saturation_mm / 5))),
            saturation_mm=self.saturation_mm,
            voxel_saturation_mm=float(np.hypot(self.saturation_mm, grazing_mm)),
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
