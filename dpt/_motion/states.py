"""A moving scan at one resolution. Views in like states of breath share one deformation of the volume."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.fft
import warp as wp
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter

from dpt._arguments import Floats
from dpt._motion.modes import Motion, improve, sum_tensors
from dpt._reconstruction.field_of_view import extend_rays
from dpt._runtime.buffers import allocate
from dpt._runtime.devices import DeviceLike
from dpt._scan import Scan
from dpt._solvers.projector import Projector
from dpt._solvers.total_variation import TotalVariation
from dpt._solvers.vectors import Vectors
from dpt.deformation import DeformationSpec, deform, deformation_jvp, deformation_vjp, prepare_deformation
from dpt.volumes import GridSpec, Volume

_FEWEST_IN_STATE = 10
_STIFFNESS = 0.01
# In voxels. Interpolation damps finer detail by an amount that varies with the shift, which mimics motion.
_BLUR = 0.7
# Views within this many radians of each other say the same about the volume.
_ALIKE = 0.14
# Total variation's pull on a voxel in one step, as a share of the noise that the step brings.
_SMOOTHING = 0.3


@dataclass(frozen=True)
class _State:
    views: NDArray
    projector: Projector
    signals: Floats
    directions: float


class MovingScan:
    """Fits the volume, the signals and the modes, each with the others held.

    Attributes:
        depths: Binned to about the voxels' size, and blurred unless `is_final`.
        grid: That of the reference volume.
        world: That of the deformed volumes, and of the fields.
    """

    def __init__(
        self,
        scan: Scan,
        grid: GridSpec,
        motion: Motion,
        states: int,
        device: DeviceLike,
        *,
        is_final: bool = False,
    ) -> None:
        self._noise, pixel_mm = scan.noise(weighted=False), scan.trajectory.pixel_mm
        across, down = np.maximum(min(grid.spacing_mm) / pixel_mm + 0.2, 1).astype(int)
        self._scan = scan = scan.bin(down, across, centred=True)
        self._noise /= np.sqrt(down * across)
        self.grid, self.motion, self.depths = grid, motion, np.array(scan.depths[:], np.float32)
        self._weights = np.ones((len(self.depths), 1, 1), np.float32)
        if scan.weights is not None:
            self._weights = np.sqrt(scan.weights[:] / scan.weights[:].max(), dtype=np.float32)
        # Interpolation has a kink at each voxel's centre, so what stays still is read between the centres.
        self._offset = grid.affine[:3, :3].sum(1) * (0 if is_final else 0.5)
        self.world = replace(grid, origin_mm=tuple(grid.origin_mm + self._offset))
        if not is_final:
            sigmas = 0, *(_BLUR * min(grid.spacing_mm) / scan.trajectory.pixel_mm[::-1])
            cover = np.maximum(gaussian_filter(self._weights, sigmas), 1e-9)
            self.depths = gaussian_filter(self._weights * self.depths, sigmas) / cover
        self._views, self._targets = extend_rays(scan.views, self.world, quietly=True), self.depths
        self._pairs = max(min(states, len(scan.views) // _FEWEST_IN_STATE) // 2, 1)
        spec = DeformationSpec(active_volume=True)
        workspace = prepare_deformation(grid, motion.modes.shape[1:4], spec, device=device)
        self._call: dict[str, Any] = {"workspace": workspace, "validate": False}
        self._vectors = Vectors(workspace.device)
        self._upload = self._vectors.to_device
        self._work, self._gradient, *dual = (
            allocate(grid.voxels, wp.float32, workspace.device, zeroed=True) for _ in range(5)
        )
        self._variation = TotalVariation(grid, dual, bounds=(-np.inf, np.inf))
        self.group()

    def group(self) -> None:
        """Sort the views into states of equal size, by the first signal and then by the last."""
        signals, self._states = self.motion.signals, []
        # Ties, as in a still scan, are broken so that each state has views from all round.
        keys = signals + 1e-9 * (np.arange(len(signals))[:, None] * [0.618, 0.414][: signals.shape[1]] % 1)
        for band in np.array_split(np.argsort(keys[:, 0]), self._pairs):
            for views in map(np.sort, np.array_split(band[np.argsort(keys[band, -1])], 2)):
                projector = Projector(self.world, [self._views[view] for view in views], self._vectors.device)
                angles = self._scan.trajectory.angles[views]
                alike = np.abs(np.sin(angles - angles[:, None])) < _ALIKE
                directions = len(views) / alike.sum(1).max()
                self._states.append(_State(views, projector, signals[views].mean(0), directions))

    def _field(self, state: _State) -> wp.array:
        return self._upload(self.motion.mix(state.signals) + self._offset)

    def _project(self, state: _State, volume: wp.array, change: Floats | None = None) -> NDArray:
        """Return the images of the volume in a state, or their derivative along a change of its field."""
        inputs, outputs = (volume, self._field(state)), {"out_deformed": self._work, **self._call}
        if change is None:
            deform(*inputs, **outputs)
        else:
            deformation_jvp(*inputs, d_coefficients=self._upload(change), **outputs)
        return state.projector.apply(self._work).numpy().reshape(state.projector.shape)

    def _pull_back(self, state: _State, volume: wp.array, images: NDArray, **out: Any) -> None:
        state.projector.transpose(self._upload(images), out=self._work)
        deformation_vjp(volume, self._field(state), adj_deformed=self._work, **out, **self._call)

    def _filter(self, state: _State, images: NDArray, *, for_volume: bool = False) -> NDArray:
        """Weigh residuals by a ramp along the rows. It evens out the convergence, and mutes scatter."""
        columns, weights = images.shape[-1], self._weights[state.views]
        most = min(state.directions if for_volume else np.inf, columns / 3)
        gains = np.clip(0.75 * np.arange(columns, dtype=np.float32), 1, float(most))
        filtered = weights * scipy.fft.idct(gains * scipy.fft.dct(weights * images))
        # The outer rows cross what few views see, and the blur has mirrored them.
        filtered[..., [0, -1], :] *= for_volume
        return filtered

    def take_off(self, other: MovingScan, values: NDArray) -> None:
        """Subtract the images of a volume on another grid, which moves alike."""
        volume = other._upload(values)
        for state in self._states:
            views = extend_rays([self._scan.views[view] for view in state.views], other.world, quietly=True)
            theirs = replace(state, projector=Projector(other.world, views, self._vectors.device))
            self.depths[state.views] -= other._project(theirs, volume)

    def fit_volume(self, values: NDArray, passes: int, base: NDArray | float = 0.0) -> NDArray:
        """Take ordered-subset steps, with total variation on what differs from `base`."""
        width = max(np.multiply(self.grid.shape[::-1], self.grid.spacing_mm))
        bases = self._upload(np.broadcast_to(base, values.shape))
        change, volume, mean = self._upload(values - base), wp.empty_like(bases), wp.zeros_like(bases)
        curvatures = np.zeros(values.size, np.float32)
        for state in self._states:
            self._pull_back(state, change, np.ones(state.projector.shape), out_volume=self._gradient)
            np.maximum(curvatures, self._gradient.numpy(), out=curvatures)
        typical = np.median(curvatures[curvatures > 0][::7]) if curvatures.any() else 1.0
        steps = self._upload(1 / (width * np.maximum(curvatures, 0.2 * typical)))
        noise = _SMOOTHING * typical * self._noise
        order = np.argsort(np.arange(len(self._states)) * 0.618 % 1)
        for last in np.arange(passes) == passes - 1:
            for state in (self._states[place] for place in order):
                self._vectors.combine(1, change, 1, bases, out=volume)
                excess = self._project(state, volume) - self._targets[state.views]
                excess = self._filter(state, excess, for_volume=True)
                self._pull_back(state, volume, excess, out_volume=self._gradient)
                weight = noise * state.directions / np.sqrt(len(state.views))
                self._variation.descend(change, steps, self._gradient, weight, 1)
                # Each step leans towards its own state, which would pass for motion. Their mean does not.
                if last:
                    self._vectors.combine(1, mean, 1 / len(order), change, out=mean)
        return mean.numpy().reshape(values.shape) + base

    def fit_signals(self, values: NDArray, free: int) -> NDArray:
        """Improve each view's first `free` signals, and return the residuals.

        How a view differs from its state is taken off its image, to first order.
        """
        volume, signals = self._upload(values), self.motion.signals.copy()
        residuals, self._targets = np.empty_like(self.depths), np.empty_like(self.depths)
        for state in self._states:
            views, model = state.views, self._project(state, volume)
            tangents = np.array([self._project(state, volume, mode) for mode in self.motion.modes])
            if free:
                rows, filtered = (
                    a.reshape(len(a), len(views), -1).swapaxes(0, 1)
                    for a in (tangents, self._filter(state, tangents[:free]))
                )
                products = np.asarray(filtered @ rows.mT, np.float64)
                descents = filtered @ (self.depths[views] - model).reshape(len(views), -1, 1)
                descents = descents - products @ (signals[views] - state.signals)[..., None]
                normals = products[..., :free]
                # A mode that runs along the beam hardly shows, and its signal then stays as it was.
                damping = np.diag(0.05 * normals.mean(0).diagonal() + 1e-30)
                signals[views, :free] += np.linalg.solve(normals + damping, descents)[..., 0]
            beyond = np.einsum("vk,kvrc->vrc", np.float32(signals[views] - state.signals), tangents)
            self._targets[views] = self.depths[views] - beyond
            residuals[views] = self._targets[views] - model
        self.motion = replace(self.motion, signals=signals)
        return residuals

    def _fit_modes(self, values: NDArray, residuals: NDArray, tensors: Floats) -> None:
        volume, modes = self._upload(values), self.motion.modes
        gradient = self._upload(np.zeros(modes[0].shape))

        def share(state: _State, images: NDArray) -> Floats:
            self._pull_back(state, volume, self._filter(state, images), out_coefficients=gradient)
            return np.multiply.outer(state.signals, gradient.numpy().reshape(modes[0].shape))

        def normal(change: Floats) -> Floats:
            images = (self._project(s, volume, np.tensordot(s.signals, change, 1)) for s in self._states)
            return np.sum(list(map(share, self._states, images)), axis=0)

        descent = np.sum([share(state, residuals[state.views]) for state in self._states], axis=0)
        self.motion = replace(self.motion, modes=improve(modes, descent, normal, tensors, _STIFFNESS))

    def refine(self, values: NDArray, seen: NDArray, free: int) -> tuple[NDArray, Floats, Floats]:
        """Improve the signals, the modes and the volume. Return it, its tensors, and each view's misfit."""
        views = self._scan.trajectory
        # Between A' and A, the ramp filter leaves about this multiple of the identity.
        scale = 0.5 * len(views) * views.columns * np.prod(self.grid.spacing_mm) / views.pixel_mm[1]
        tensors = scale * sum_tensors(Volume(values, self.grid, "per_mm"), seen, self.motion.modes.shape[1:4])
        self.motion = self.motion.normalise(tensors)
        self.group()
        residuals = self.fit_signals(values, free)
        self._fit_modes(values, residuals, tensors)
        values, self.motion = self.fit_volume(values, 2), self.motion.normalise(tensors)
        return values, tensors, np.diff(residuals * self._weights, axis=1)[:, 1:-1].std(axis=(1, 2))
