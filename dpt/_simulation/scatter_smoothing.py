"""Smoothing a noisy image of scatter as far as its own noise allows, and enlarging it to the pixels."""

from functools import lru_cache

import numpy as np
from scipy.interpolate import CubicSpline

from dpt._arguments import Floats

_CUTOFFS = 24


@lru_cache(maxsize=16)
def _bending_modes(cells: int) -> tuple[Floats, Floats]:
    """Return the squared wavenumbers, in 1/cell^2, and the orthonormal modes (as columns) of a free beam.

    Unlike cosines, they need no flat slope at the ends, where scatter falls most steeply.
    """
    curvatures = np.diff(np.eye(cells), 2, axis=0)
    eigenvalues, modes = np.linalg.eigh(curvatures.T @ curvatures)
    return np.sqrt(np.maximum(eigenvalues, 0)), modes


def smooth(image: Floats, deviations: Floats, cell_mm: Floats) -> tuple[Floats, Floats]:
    """Return the image after the low-pass filter that is estimated to err least, and its standard error.

    The error is the posterior one of a smoothing spline (the filter is Wiener's for some prior), so it covers
    the detail that is smoothed away as well as the noise that is left.

    Args:
        image: (rows, columns).
        deviations: (batches, rows, columns), whose squares add up to the image's variance.
        cell_mm: A cell's height and width.
    """
    (down, rows), (across, columns) = map(_bending_modes, image.shape)
    squares = np.add.outer(down / cell_mm[0] ** 2, across / cell_mm[1] ** 2)
    signal, noise = rows.T @ image @ columns, rows.T @ deviations @ columns
    variance = np.einsum("brc,brc->rc", noise, noise)
    lowest, highest = (3 / (image.shape * cell_mm).max()) ** 2, 16 / cell_mm.min() ** 2
    ratios = squares / np.geomspace(lowest, highest, _CUTOFFS)[:, None, None]
    gains = 1 / (1 + ratios * ratios * ratios)
    risks = gains**2 * variance + (1 - gains) ** 2 * (signal**2 - variance)
    gain = gains[np.argmin(risks.sum(axis=(1, 2)))]
    left = rows @ (np.sqrt(gain) * noise) @ columns.T
    return rows @ (gain * signal) @ columns.T, np.sqrt(np.einsum("brc,brc->rc", left, left))


@lru_cache(maxsize=16)
def _enlargers(cells: int, pixels: int) -> tuple[Floats, Floats]:
    """Return two matrices (pixels, cells): a smooth one that keeps every cell's mean, and a linear one."""
    if cells == pixels:
        return np.eye(cells), np.eye(cells)
    edges = np.linspace(0, cells, pixels + 1)
    running = CubicSpline(np.arange(cells + 1), np.tri(cells + 1, cells, -1))(edges)
    middles = np.clip((edges[1:] + edges[:-1] - 1) / 2, 0, cells - 1)
    linear = np.maximum(1 - np.abs(middles[:, None] - np.arange(cells)), 0)
    return np.diff(running, axis=0) * pixels / cells, linear


def enlarge(image: Floats, error: Floats, shape: tuple[int, ...]) -> tuple[Floats, Floats]:
    """Return a smoothed image of equal cells, and its standard error, at pixels over the same area."""
    (down, linear_down), (across, linear_across) = map(_enlargers, image.shape, shape)
    return np.maximum(down @ image @ across.T, 0), linear_down @ error @ linear_across.T
