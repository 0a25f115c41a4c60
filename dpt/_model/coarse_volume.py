"""A coarse volume as the model of a scan, and the norm in which the two are compared."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.fft
from numpy.typing import NDArray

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


@dataclass(frozen=True)
class Region:
    """The cylinder about the z axis that the volume fills, in mm."""

    radius: float
    bottom: float
    top: float

    def make_grid(self, views: Trajectory) -> GridSpec:
        sides = np.array([2 * self.radius, 2 * self.radius, self.top - self.bottom])
        sizes = np.maximum(np.rint(sides / views.pixel_mm[[0, 0, 1]]), 1).astype(int)
        sizes[2] = min(sizes[2], _MOST_SLICES) if views.shape[0] > 1 else 1
        spacing = sides / sizes
        return GridSpec(tuple(sizes[::-1].tolist()), spacing, spacing / 2 - (*sides[:2] / 2, -self.bottom))


def find_region(views: Trajectory, images: NDArray) -> Region:
    """Return the field of view, widened if the object leaves it, and as tall as the rays reach."""
    rows, columns = views.shape
    corners = np.array([views.points(r, c) for c in (-0.5, columns - 0.5) for r in (-0.5, rows - 0.5)])
    rays = views.rays_to(corners)
    rays /= np.linalg.norm(rays[..., :2], axis=-1, keepdims=True)
    nearest = corners - dots(corners[..., :2], rays[..., :2])[..., None] * rays
    reaches = np.median(np.linalg.norm(nearest[..., :2], axis=-1), axis=1).reshape(2, 2).mean(axis=1)
    # The short side of an offset detector always cuts the object, and the opposite views make up for it.
    edges = [edge for edge, reach in zip((0, -1), reaches, strict=True) if reach > 0.8 * reaches.max()]
    is_cut_off = np.quantile(images[..., edges], 0.95) > _CUT_OFF_DEPTH * np.quantile(images, 0.99)
    radius = reaches.max() * (_CUT_OFF_WIDENING if is_cut_off else 1)
    if not views.parallel:
        radius = min(radius, 0.9 * np.linalg.norm(views.beams[:, :2], axis=1).min())
    climbs = radius * np.abs(rays[..., 2])
    # Rays that a roll or a motion carries out of the region would count against it.
    spare = (_SPARE_ROWS if rows > 1 else 0.03) * views.pixel_mm[1]
    return Region(radius, (nearest[..., 2] - climbs).min() - spare, (nearest[..., 2] + climbs).max() + spare)


def resample(volume: NDArray, shape: tuple[int, ...]) -> NDArray:
    """Interpolate a volume onto another grid of the same region."""
    for size in shape:
        old = len(volume)
        places = np.clip((np.arange(size) + 0.5) * old / size - 0.5, 0, old - 1)
        weights = np.maximum(1 - np.abs(places - np.arange(old)[:, None]), 0).astype(np.float32)
        volume = np.tensordot(volume, weights, (0, 0))
    return volume


def make_support(grid: GridSpec) -> NDArray:
    """Return (ny, nx): 1 inside the region's cylinder, and 0 outside."""
    size = grid.shape[2]
    offsets = np.arange(size) - (size - 1) / 2
    return (np.hypot(offsets, offsets[:, None]) <= size / 2 + 0.5).astype(np.float32)


class Roughness:
    """A quadratic penalty that follows total variation near a given volume."""

    def __init__(self, volume: NDArray, curvature: float) -> None:
        squares = np.zeros_like(volume)
        for axis in range(3):
            np.moveaxis(squares, axis, 0)[1:] += np.moveaxis(np.diff(volume, axis=axis), axis, 0) ** 2
        edge = _EDGE_SHARE**2 * float(np.quantile(squares.ravel()[::7], 0.99)) + 1e-30
        self._weights = _SMOOTHING * curvature * np.sqrt(edge / (squares + edge))

    def __call__(self, volume: NDArray) -> NDArray:
        """Return the gradient of half the penalty."""
        gradient = np.zeros_like(volume)
        for axis in range(3):
            values, weights, out = (np.moveaxis(each, axis, 0) for each in (volume, self._weights, gradient))
            flux = values[1:] - values[:-1]
            flux *= weights[1:]
            out[1:] += flux
            out[:-1] -= flux
        return gradient
