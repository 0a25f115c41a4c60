"""A coarse volume as the model of a scan, and the norm in which the two are compared."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.fft
from numpy.typing import NDArray

from dpt._model.alignment import find_open_sides
from dpt.geometry._trajectory import Trajectory
from dpt.geometry._vectors import dots
from dpt.volumes import GridSpec

_BLUR_PIXELS = 0.8
# Rings and an uneven beam are the same in all views, so what all views share counts this much less.
STATIONARY_WEIGHT = 0.35
# An object is cut off if its depth at an edge of the detector is this share of its greatest.
_CUT_OFF_DEPTH = 0.2
_CUT_OFF_WIDENING = 1.4
_MOST_SLICES = 256
# It is not whole, since rows that lie exactly on slices sit on a kink of the interpolation.
_SPARE_ROWS = 3.3
# The weight of the penalty on differences between voxels where the volume is flat, against the data's.
_SMOOTHING = 0.1
# A difference counts as an edge, and is spared, from this share of the strong edges' size.
_EDGE_SHARE = 0.1


def _filter_matrix(size: int, *, ramp: bool) -> NDArray:
    """Return a blur, or a blur times the root of the ramp, with the ends reflected. It is symmetric."""
    frequencies = np.arange(size) / (2 * size)
    gains = np.exp(-2 * (np.pi * _BLUR_PIXELS * frequencies) ** 2) * (np.sqrt(frequencies) if ramp else 1)
    basis = scipy.fft.dct(np.eye(size), norm="ortho", axis=0)
    matrix = basis.T @ (gains[:, None] * basis)
    # Denormal numbers would slow the products down.
    return np.where(np.abs(matrix) > 1e-9, matrix, 0).astype(np.float32)


class BandPass:
    """The filter through which residuals are measured.

    Its square is the ramp of filtered back projection, so conjugate gradients converge in a few steps. It
    removes a drifting flux, and most of what hardening, scatter and an object outside the grid add.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._down, self._across = _filter_matrix(shape[0], ramp=False), _filter_matrix(shape[1], ramp=True)

    def filter_each(self, images: NDArray) -> NDArray:
        return self._down @ (images.reshape(-1, images.shape[-1]) @ self._across).reshape(images.shape)

    def __call__(self, images: NDArray) -> NDArray:
        return damp_stationary(self.filter_each(images))


def damp_stationary(images: NDArray) -> NDArray:
    return images - (1 - STATIONARY_WEIGHT) * images.mean(axis=0)


class Region(NamedTuple):
    """The cylinder about the z axis that the volume fills, in mm."""

    radius: float
    bottom: float
    top: float

    @classmethod
    def of(cls, views: Trajectory, images: NDArray) -> "Region":
        """Return the field of view, widened if the object leaves it, and as tall as the rays reach."""
        rows, columns = views.shape
        corners = np.array([views.points(r, c) for c in (-0.5, columns - 0.5) for r in (-0.5, rows - 0.5)])
        rays = views.rays_to(corners)
        rays /= np.linalg.norm(rays[..., :2], axis=-1, keepdims=True)
        nearest = corners - dots(corners[..., :2], rays[..., :2])[..., None] * rays
        edges = images[..., [0, -1]][..., find_open_sides(views)]
        is_cut_off = np.quantile(edges, 0.95) > _CUT_OFF_DEPTH * np.quantile(images, 0.99)
        radius = np.median(np.linalg.norm(nearest[..., :2], axis=-1), axis=1).max()
        radius *= _CUT_OFF_WIDENING if is_cut_off else 1
        if not views.parallel:
            radius = min(radius, 0.9 * views.radii.min())
        # Rays that a roll or a motion carries out of the region would count against it.
        reaches = radius * np.abs(rays[..., 2]) + (_SPARE_ROWS if rows > 1 else 0.03) * views.pixel_mm[1]
        return cls(radius, (nearest[..., 2] - reaches).min(), (nearest[..., 2] + reaches).max())

    def make_grid(self, views: Trajectory) -> tuple[GridSpec, NDArray]:
        """Return voxels as large as the pixels, and (ny, nx) with 1 inside the cylinder and 0 outside."""
        sides = np.array([2 * self.radius, 2 * self.radius, self.top - self.bottom])
        sizes = np.maximum(np.rint(sides / views.pixel_mm[[0, 0, 1]]), 1).astype(int)
        sizes[2] = min(sizes[2], _MOST_SLICES) if views.rows > 1 else 1
        spacing, offsets = sides / sizes, np.arange(sizes[0]) - (sizes[0] - 1) / 2
        grid = GridSpec(tuple(sizes[::-1].tolist()), spacing, spacing / 2 - (*sides[:2] / 2, -self.bottom))
        return grid, (np.hypot(offsets, offsets[:, None]) <= sizes[0] / 2 + 0.5).astype(np.float32)


def make_penalty(edges: NDArray, curvature: float, support: NDArray) -> Callable[[NDArray], NDArray]:
    """Return the precision of a quadratic penalty that follows total variation near the volume `edges`."""
    squares = np.zeros_like(edges)
    for axis in range(3):
        np.moveaxis(squares, axis, 0)[1:] += np.moveaxis(np.diff(edges, axis=axis), axis, 0) ** 2
    least = _EDGE_SHARE**2 * float(np.quantile(squares.ravel()[::7], 0.99)) + 1e-30
    all_weights = _SMOOTHING * curvature * np.sqrt(least / (squares + least))

    def penalise(volume: NDArray) -> NDArray:
        gradient = np.zeros_like(volume)
        for axis in range(3):
            values, weights, out = (each.swapaxes(axis, 0) for each in (volume, all_weights, gradient))
            flux = (values[1:] - values[:-1]) * weights[1:]
            out[1:] += flux
            out[:-1] -= flux
        return gradient * support

    return penalise
