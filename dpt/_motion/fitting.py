"""Fitting a field to a match by Gauss-Newton steps, under a smooth prior, and the errors of that fit."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import scipy.fft
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter, maximum_filter, uniform_filter

from dpt._arguments import Floats
from dpt._motion.bodies import Rigidity
from dpt._motion.field import Field, gather, measure_width
from dpt._motion.matching import Match
from dpt._solvers.gauss_newton import LargeBlock, solve_step
from dpt.deformation import control_grid
from dpt.volumes import Volume

# The control points' spacing, as a share of the volume's width.
_SPACING = 1 / 20
# The prior on what a level adds, for the whole body and for soft tissue: a sigma and a length in the level's
# voxels, and the power at which the spectrum falls.
_PARTS = ((0.5, 10, 2.0), (1, 5, 1.25))
# The share of bone round a control point that halves the soft part, and the least that is left of that.
_BONY_SHARE, _LEAST_SOFTNESS = 0.007, 0.1
# No tissue is squeezed to less than this share of its volume, which leaves a margin to folding.
_LEAST_VOLUME, _SMOOTHINGS = 0.2, 30
# Robust weights hold back the pixels that are still out of place, so steps fall short, in a steady direction.
_MOMENTUM = 0.5
_SAMPLES = 4
# The body's median is soft tissue, and none of that is denser than this many times the median.
_DENSEST_SOFT = 1.13


def find_bone(values: NDArray) -> NDArray:
    """Return what a volume has beyond the densest soft tissue."""
    sample = values[::2, ::3, ::3]
    return np.maximum(values - _DENSEST_SOFT * np.median(sample[sample >= sample.mean()]), 0)


class FieldFit:
    """A field that is two Gaussian processes with Matérn's spectrum. The unknowns are their white noise.

    One bends the whole body gently. The other fades near bone, so that organs slide past the skeleton.

    Args:
        volume: In 1/mm, or in proportion. Its grid is the field's.
        bodies: Points (N, 3) of each part that stays rigid.
    """

    def __init__(self, volume: Volume, bodies: Sequence[Floats] = ()) -> None:
        grid, self._bodies = volume.grid, bodies
        controls = control_grid(grid, _SPACING * measure_width(grid))
        axes = zip(controls.shape, controls.spacing_mm[::-1], strict=True)
        waves = np.ix_(*(np.pi * np.arange(count) / (count * pitch) for count, pitch in axes))
        self._squares = (waves[0] ** 2 + waves[1] ** 2 + waves[2] ** 2)[..., None]
        is_bone = find_bone(volume.values) > 0
        shares = gather(is_bone, controls.shape) / (gather(np.ones_like(is_bone), controls.shape) + 1e-9)
        softness = _LEAST_SOFTNESS + (1 - _LEAST_SOFTNESS) / (1 + shares / _BONY_SHARE)
        self._scales = np.array([np.ones_like(softness), softness])[..., None]
        self.field = Field(grid, np.zeros((*controls.shape, 3)))

    def _set_prior(self, voxel_mm: float) -> NDArray:
        """Return white noise of zeros."""
        sigmas, lengths, powers = np.reshape(np.transpose(_PARTS), (3, -1, 1, 1, 1, 1))
        gains = (1 + (lengths * voxel_mm) ** 2 * self._squares) ** -powers
        self._gains = np.float32(
            sigmas * voxel_mm * gains / np.sqrt(np.mean(gains**2, (1, 2, 3), keepdims=True))
        )
        return np.zeros((2, *self.field.coefficients.shape), np.float32)

    def _colour(self, white: NDArray) -> NDArray:
        return np.sum(
            self._scales * scipy.fft.idctn(self._gains * white, axes=(1, 2, 3), norm="ortho"), axis=0
        )

    def _linearise(self, match: Match, white: NDArray) -> tuple[NDArray, LargeBlock]:
        terms: list[Any] = [match, Rigidity(self.field, self._bodies)] if self._bodies else [match]
        residuals = [match.compare(self.field.coefficients), *(term.residuals for term in terms[1:])]

        def apply(white: NDArray) -> NDArray:
            change = self._colour(white)
            return np.concatenate([term.apply(change) for term in terms])

        def transpose(seeds: NDArray) -> NDArray:
            parts = zip(terms, np.split(seeds, [len(residuals[0])]), strict=False)
            gradient = np.float32(sum(term.transpose(part) for term, part in parts))
            return self._gains * scipy.fft.dctn(self._scales * gradient, axes=(1, 2, 3), norm="ortho")

        return np.concatenate(residuals), LargeBlock(white, apply, transpose, np.copy)

    def improve(self, match: Match, steps: int, iterations: int) -> None:
        """Add what one level shows, by Gauss-Newton steps of so many conjugate gradients."""
        white = change = self._set_prior(match.voxel_mm)
        for _ in range(steps):
            residuals, block = self._linearise(match, white)
            change = (
                solve_step(residuals, large=block, iterations=iterations).values - white + _MOMENTUM * change
            )
            white = white + change
            self._move(self._colour(change))

    def _move(self, change: NDArray) -> None:
        """Add to the field, and smooth it wherever it would squeeze the tissue too far."""
        tried = Field(self.field.grid, self.field.coefficients + change)
        for _ in range(_SMOOTHINGS):
            squeezed = ~(tried.find_least_volumes() >= _LEAST_VOLUME)
            if not squeezed.any():
                self.field = tried
                return
            # These are the eight control points that act most on each interval.
            near = maximum_filter(np.pad(squeezed, (1, 2)), 2)
            tried.coefficients[near] = uniform_filter(tried.coefficients, (3, 3, 3, 1), mode="nearest")[near]

    def sample_errors(self, match: Match, iterations: int) -> list[Field]:
        """Return draws from the linearised posterior: what a fit leaves of fields drawn from the prior.

        Where the fitted field is rougher than the fits to those draws, so is what it missed, as where organs
        slide. The draws are widened there by that ratio.
        """
        residuals, block = self._linearise(match, self._set_prior(match.voxel_mm))
        random, errors, roughness = np.random.default_rng(0), [], []
        for truth in random.standard_normal((_SAMPLES, *block.values.shape), np.float32):
            seen = block.apply(truth) + random.standard_normal(len(residuals), np.float32)
            found = solve_step(seen, large=block, iterations=iterations).values
            errors.append(self._colour(truth - found))
            roughness.append(_measure_roughness(self._colour(found)))
        ratios = _measure_roughness(self.field.coefficients) / (np.mean(roughness, axis=0) + 1e-12)
        return [Field(self.field.grid, np.sqrt(1 + ratios) * error) for error in errors]


def _measure_roughness(coefficients: NDArray) -> NDArray:
    """Return the mean square, round each control point, of how a field differs from its neighbours."""
    blur = partial(gaussian_filter, sigma=1, mode="nearest", axes=(0, 1, 2))
    return blur(np.square(coefficients - blur(coefficients)).sum(-1, keepdims=True))
