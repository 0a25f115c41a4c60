"""How well a deformed CT casts some images, at one resolution, and the derivatives of that."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import warp as wp
from numpy.typing import NDArray
from scipy.ndimage import binary_dilation, gaussian_filter

from dpt._arguments import Floats
from dpt._motion.field import multiply_axes
from dpt._registration.targets import Target, pitch_at
from dpt._runtime.buffers import to_device
from dpt._solvers.projector import Projector
from dpt.deformation import deform, deformation_jvp, deformation_vjp, prepare_deformation
from dpt.volumes import GridSpec, Volume

# In pixels: what is smoother than this is left out, since scatter and hardening change it.
_BACKGROUND = 1.2
# In pixels: the gain is taken to be constant over this distance.
_GAIN_LENGTH = 12.0
# In voxels: the blur that keeps a coarse volume from aliasing.
_BLUR = 0.5
# Cauchy's weights, at the scale that loses 5% on Gaussian noise.
_ROBUST_SIGMAS = 2.385
_TURNS = 3
# At 30 keV, bone's excess over water is about three times that in a CT.
_MOST_BONE = 2.0


def coarsen(volume: Volume, voxel_mm: float) -> Volume:
    """Return the volume on voxels of about that size, between the same faces, so that a field fits both."""
    grid = volume.grid
    shape = np.clip(np.rint(np.multiply(grid.shape, grid.spacing_mm[::-1]) / voxel_mm), 1, grid.shape).astype(
        int
    )
    factors, matrices = np.divide(grid.shape, shape), []
    for size, count, factor in zip(grid.shape, shape, factors, strict=True):
        gaps = (np.arange(size) + 0.5) / factor - (np.arange(count)[:, None] + 0.5)
        taps = np.exp(-0.5 * (gaps / _BLUR) ** 2) * (np.abs(gaps) < 4 * _BLUR)
        matrices.append(taps / taps.sum(1, keepdims=True))
    origin = grid.affine[:3] @ [*(factors[::-1] - 1) / 2, 1]
    coarse = GridSpec(tuple(shape.tolist()), grid.spacing_mm * factors[::-1], origin, grid.orientation)
    return Volume(np.ascontiguousarray(multiply_axes(volume.values, matrices)), coarse, volume.units)


class _ViewMatch:
    """The fine detail of one image, against the model's under a gain that varies slowly."""

    def __init__(self, target: Target, volume: Volume, pose: Floats, **where: Any) -> None:
        grid, voxel_mm = volume.grid, float(np.mean(volume.grid.spacing_mm))
        centre = pose[:3] @ [*grid.centre_mm, 1]
        # The model is blurred by its coarsening, and by being interpolated twice.
        target = target.downsample(pitch_at(target.view, centre), voxel_mm, (_BLUR**2 + 1 / 3) * voxel_mm**2)
        self.projector = Projector(grid, [target.view], **where)
        self.projector.aim(pose=pose)
        # The patient goes on past the CT's faces, so those that the rays graze cast edges that are not there.
        beam = target.view.rays(*np.divide(target.view.shape, 2))[1] @ pose[:3, :3]
        normals, cuts = np.linalg.inv(grid.affine[:3, :3]), np.zeros_like(volume.values)
        for axis in np.flatnonzero(
            np.abs(normals @ beam) < 0.5 * np.linalg.norm(normals, axis=1) * np.linalg.norm(beam)
        ):
            cuts.swapaxes(0, 2 - axis)[[0, -1]] = (
                volume.values.swapaxes(0, 2 - axis)[[0, -1]] > volume.values.mean()
            )
        shadow, is_cut = self.projector.apply(volume.values)[0], self.projector.apply(cuts)[0] > 0
        near = binary_dilation(shadow > 0.02 * shadow.max(), iterations=3)
        self._used = (target.weights * (near & ~binary_dilation(is_cut, iterations=3))).astype(np.float32)
        self._image, self.similarity = target.image, 0.0
        self._reweight(self._used)

    def _reweight(self, weights: NDArray) -> None:
        self.weights, self._cover = weights, gaussian_filter(weights, _BACKGROUND, mode="constant") + 1e-6
        self.measured = self.sharpen(self._image)

    def sharpen(self, image: NDArray) -> NDArray:
        """Take out the weighted local mean, so that an instrument spoils only its own pixels."""
        return image - gaussian_filter(self.weights * image, _BACKGROUND, mode="constant") / self._cover

    def compare(self, rendered: NDArray) -> NDArray:
        """Fit the gain and the pixels' weights in turn, and return the residuals in units of their noise."""
        for turn in range(_TURNS + 1):
            model = self.sharpen(rendered)
            cross, power = self.weights * model * self.measured, self.weights * model**2
            # Where the model has little detail, the gain is that of the whole image.
            local = [gaussian_filter(sums, _GAIN_LENGTH) + 0.3 * sums.mean() for sums in (cross, power)]
            gain = np.maximum(local[0], 0) / (local[1] + 1e-30)
            residuals = self.measured - gain * model
            noise = 1.483 * np.median(np.abs(residuals[self._used > 0])) + 1e-6 if self._used.any() else 1.0
            if turn < _TURNS:
                self._reweight(self._used / (1 + (residuals / (_ROBUST_SIGMAS * noise)) ** 2))
        self._factors = gain * np.sqrt(self.weights) / noise
        self.similarity = float(
            cross.sum() / (np.sqrt(power.sum() * (self.weights * self.measured**2).sum()) + 1e-30)
        )
        return residuals * np.sqrt(self.weights) / noise

    def apply(self, change: NDArray) -> NDArray:
        return self._factors * self.sharpen(change)

    def transpose(self, residuals: NDArray) -> NDArray:
        seeds = self._factors * residuals.reshape(self._factors.shape)
        return seeds - self.weights * gaussian_filter(seeds / self._cover, _BACKGROUND, mode="constant")


class ImageMatch:
    """All the views. `compare` sets the field about which `apply` and `transpose` are linear."""

    def __init__(
        self, volume: Volume, targets: Sequence[Target], pose: Floats, controls: GridSpec, **where: Any
    ) -> None:
        self.views = [_ViewMatch(target, volume, pose, **where) for target in targets]
        workspace = prepare_deformation(volume.grid, controls.shape, **where)
        self._call: dict[str, Any] = {"workspace": workspace, "validate": False}
        self._volume, self._shape = to_device(volume.values, workspace.device), (*controls.shape, 3)
        self._work = wp.empty_like(self._volume)

    def _upload(self, values: NDArray) -> wp.array:
        return to_device(values.astype(np.float32), wp.get_device(self._volume.device))

    def _project(self, view: _ViewMatch) -> NDArray:
        return view.projector.apply(self._work).numpy().reshape(view.projector.shape[1:])

    def compare(self, coefficients: Floats) -> NDArray:
        self._inputs = self._volume, self._upload(coefficients)
        deform(*self._inputs, out_deformed=self._work, **self._call)
        return np.concatenate([view.compare(self._project(view)).ravel() for view in self.views])

    def add_bone(self, coefficients: Floats, bone: NDArray) -> None:
        """Add as much more of the bone as the images show. X-rays are softer than a CT's, so it is denser."""
        self.compare(coefficients)
        layers = [[view.sharpen(self._project(view)) for view in self.views]]
        deform(self._upload(bone), self._inputs[1], out_deformed=self._work, **self._call)
        layers.append([view.sharpen(self._project(view)) for view in self.views])
        shares = []
        for view, *parts in zip(self.views, *layers, strict=True):
            rows = (np.sqrt(view.weights) * np.array([*parts, view.measured])).reshape(3, -1)
            whole, extra = np.linalg.lstsq(rows[:2].T, rows[2])[0]
            shares.append(np.clip(extra / whole, 0, _MOST_BONE) if whole > 0 else 0)
        self._volume = self._upload(self._volume.numpy() + np.mean(shares) * bone.ravel())

    def apply(self, change: Floats) -> NDArray:
        deformation_jvp(
            *self._inputs, d_coefficients=self._upload(change), out_deformed=self._work, **self._call
        )
        return np.concatenate([view.apply(self._project(view)).ravel() for view in self.views])

    def transpose(self, residuals: NDArray) -> Floats:
        parts = np.split(residuals, np.cumsum([view.projector.rays for view in self.views]))
        for index, (view, part) in enumerate(zip(self.views, parts, strict=False)):
            view.projector.transpose(self._upload(view.transpose(part)), out=self._work, accumulate=index > 0)
        gradient = wp.empty_like(self._inputs[1])
        deformation_vjp(*self._inputs, adj_deformed=self._work, out_coefficients=gradient, **self._call)
        return gradient.numpy().reshape(self._shape).astype(np.float64)
