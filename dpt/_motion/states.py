"""A moving scan at one resolution. Views in like states of breath share one deformation of the volume."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import scipy.fft
import warp as wp
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter

from dpt._arguments import Floats
from dpt._motion.field import Deformer
from dpt._motion.modes import Motion, make_membrane, sum_tensors
from dpt._reconstruction.field_of_view import extend_rays
from dpt._runtime.devices import DeviceLike
from dpt._scan import Scan
from dpt._solvers.gauss_newton import LargeBlock, solve_step
from dpt._solvers.group import ProcessGroup
from dpt._solvers.primal_dual import PrimalDual
from dpt._solvers.projector import Projector
from dpt._solvers.solver import Priors, System
from dpt.geometry import View

_FEWEST_IN_STATE = 10
_MODE_ITERATIONS = 3
# In voxels. Interpolation damps finer detail by an amount that varies with the shift, which mimics motion.
_BLUR = 0.7
# Longer steps would leave the volume leaning towards the last states, which would pass for motion.
_BALANCE = 0.4


class _State:
    """The projector of some views, after the deformation that they share. A solver can use it."""

    def __init__(self, level: MovingScan, views: Sequence[View], signals: Floats) -> None:
        self._deformer, self.signals, grid = level.deformer, signals, level.motion.grid
        self._projector = Projector(grid, extend_rays(views, grid, quietly=True), level.deformer.device)
        self._field, self.rays = level.motion.mix(signals) + level.offset, self._projector.rays

    def apply(
        self, volume: wp.array, change: Floats | None = None, *, out: wp.array | None = None
    ) -> wp.array:
        """Return the images of the volume, or their derivative along a change of the field."""
        return self._projector.apply(self._deformer.apply(volume, self._field, change), out=out)

    def render(self, volume: wp.array, change: Floats | None = None) -> NDArray:
        return self.apply(volume, change).numpy().reshape(self._projector.shape)

    def transpose(self, rays: wp.array, *, out: wp.array, accumulate: bool) -> None:
        seeds = self._projector.transpose(rays, out=self._deformer.work)
        self._deformer.transpose(seeds, self._field, seeds, out_volume=out, accumulate=accumulate)

    def pull_back(self, volume: wp.array, images: NDArray) -> Floats:
        """Return the gradient to the field."""
        seeds = self._projector.transpose(self._deformer.upload(images), out=self._deformer.work)
        return self._deformer.pull_back(volume, self._field, seeds)


class MovingScan:
    """Fits the volume, the signals and the modes, each with the others held.

    Attributes:
        depths: Binned to about the voxels' size, and blurred unless `is_final`.
        grid: That of the reference volume. The deformed volumes lie on that of the motion.
    """

    def __init__(self, scan: Scan, motion: Motion, states: int, device: DeviceLike, is_final: bool) -> None:
        self.grid = grid = motion.grid
        self._noise, pixel_mm = scan.noise(weighted=False), scan.trajectory.pixel_mm
        across, down = np.maximum(min(grid.spacing_mm) / pixel_mm + 0.2, 1).astype(int)
        self._scan = scan = scan.bin(down, across, centred=True)
        self._noise /= np.sqrt(down * across)
        self.depths = np.array(scan.depths[:], np.float32)
        self._weights = np.ones((len(self.depths), 1, 1), np.float32)
        if scan.weights is not None:
            self._weights = np.sqrt(scan.weights[:] / scan.weights[:].max(), dtype=np.float32)
        # Interpolation has a kink at each voxel's centre, so what stays still is read between the centres.
        self.offset = grid.affine[:3, :3].sum(1) * (0 if is_final else 0.5)
        self.motion = replace(motion, grid=replace(grid, origin_mm=tuple(grid.origin_mm + self.offset)))
        if not is_final:
            sigmas = 0, *(_BLUR * min(grid.spacing_mm) / scan.trajectory.pixel_mm[::-1])
            cover = np.maximum(gaussian_filter(self._weights, sigmas), 1e-9)
            self.depths = gaussian_filter(self._weights * self.depths, sigmas) / cover
        self._pairs = max(min(states, len(scan.views) // _FEWEST_IN_STATE) // 2, 1)
        self.deformer, self._targets = Deformer(grid, motion.modes.shape[1:4], device), self.depths
        self.group()

    def group(self) -> None:
        """Sort the views into states of equal size, by the first signal and then by the last."""
        signals = self.motion.signals
        # Ties, as in a still scan, are broken so that each state has views from all round.
        keys = signals + 1e-9 * (np.arange(len(signals))[:, None] * [0.618, 0.414][: signals.shape[1]] % 1)
        bands = np.array_split(np.argsort(keys[:, 0]), self._pairs)
        halves = (half for band in bands for half in np.array_split(band[np.argsort(keys[band, -1])], 2))
        self._groups = [
            (np.sort(half), signals[half].mean(0)) for half in sorted(halves, key=len, reverse=True)
        ]

    def _list_states(self, level: MovingScan | None = None) -> list[tuple[NDArray, _State]]:
        """Return each state's views and its operator, which may be on the grid of another level."""
        return [
            (views, _State(level or self, self._scan.trajectory[views], signals))
            for views, signals in self._groups
        ]

    def _whiten(self, images: NDArray, views: NDArray, *, transposed: bool = False) -> NDArray:
        """Weigh residuals by the root of a ramp along the rows. It speeds convergence, and mutes scatter."""
        columns, weights = images.shape[-1], self._weights[views]
        gains = np.sqrt(np.clip(0.75 * np.arange(columns), 1, columns / 3), dtype=np.float32)
        # The outer rows cross what few views see, and the blur has mirrored them.
        gains = np.pad(np.tile(gains, (images.shape[-2] - 2, 1)), ((1, 1), (0, 0)))
        if transposed:
            return weights * scipy.fft.idct(gains * images, norm="ortho")
        return gains * scipy.fft.dct(weights * images, norm="ortho")

    def take_off(self, level: MovingScan, values: NDArray) -> None:
        """Leave out of the next `fit_volume` the images of a volume on a level's grid, which moves alike."""
        volume = level.deformer.upload(values)
        for views, state in self._list_states(level):
            self._targets[views] -= state.render(volume)

    def fit_volume(self, values: NDArray, passes: int) -> NDArray:
        """Run the solver with total variation. Its subsets are the states, so their views are interleaved."""
        count, order = len(self._groups), np.empty(len(self.depths), int)
        for first, (views, _) in enumerate(self._groups):
            order[first::count] = views

        def prepare(share: range) -> _State:
            return _State(self, self._scan.trajectory[order[share]], self._groups[share.start % count][1])

        weights = None if self._scan.weights is None else self._weights[order] ** 2
        priors, group = Priors(lambda: values, bounds=(-np.inf, np.inf)), ProcessGroup(self.deformer.device)
        equations = self.grid, prepare, self._targets[order], weights, priors
        solver = PrimalDual(System(*equations, group, count, self._noise, regularisation=1.0), _BALANCE)
        solver.start()
        for done in range(passes):
            solver.iterate(done)
        return solver.fetch_volume()

    def fit_signals(self, values: NDArray, free: int) -> NDArray:
        """Improve each view's first `free` signals, and return the residuals.

        How a view differs from its state is taken off its image, to first order.
        """
        volume, signals = self.deformer.upload(values), self.motion.signals.copy()
        residuals, self._targets = np.empty_like(self.depths), np.empty_like(self.depths)
        for views, state in self._list_states():
            model = state.render(volume)
            tangents = np.array([state.render(volume, mode) for mode in self.motion.modes])
            if free:
                rows = self._whiten(np.array([*tangents, self.depths[views] - model]), views)
                rows = rows.reshape(len(rows), len(views), -1).swapaxes(0, 1)
                products = np.asarray(rows[:, :free] @ rows.mT, np.float64)
                descents = (
                    products[..., -1:] - products[..., :-1] @ (signals[views] - state.signals)[..., None]
                )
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
        volume, states, every = self.deformer.upload(values), self._list_states(), np.arange(len(residuals))

        def apply(change: Floats) -> NDArray:
            images = np.empty_like(residuals)
            for views, state in states:
                images[views] = state.render(volume, np.tensordot(state.signals, change, 1))
            return self._whiten(images, every)

        def transpose(seeds: NDArray) -> Floats:
            images = self._whiten(seeds, every, transposed=True)
            shares = [state.pull_back(volume, images[views]) for views, state in states]
            return np.tensordot([state.signals for _, state in states], shares, (0, 0))

        block = LargeBlock(self.motion.modes, apply, transpose, *make_membrane(tensors))
        step = solve_step(self._whiten(residuals, every), large=block, iterations=_MODE_ITERATIONS)
        self.motion = replace(self.motion, modes=step.values)

    def refine(self, values: NDArray, seen: NDArray, free: int) -> tuple[NDArray, Floats, Floats]:
        """Improve the signals, the modes and the volume. Return it, its tensors, and each view's misfit."""
        views = self._scan.trajectory
        # Between A' and A, the ramp filter leaves about this multiple of the identity.
        scale = 0.5 * len(views) * views.columns * np.prod(self.grid.spacing_mm) / views.pixel_mm[1]
        tensors = scale * sum_tensors(values, self.grid, seen, self.motion.modes.shape[1:4])
        self.motion = self.motion.normalise(tensors)
        self.group()
        residuals = self.fit_signals(values, free)
        self._fit_modes(values, residuals, tensors)
        values, self.motion = self.fit_volume(values, 2), self.motion.normalise(tensors)
        return values, tensors, np.diff(residuals * self._weights, axis=1)[:, 1:-1].std(axis=(1, 2))
