"""How well a deformed volume matches images or another volume, at one resolution, and the derivatives."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np
import warp as wp
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter, uniform_filter

from dpt._arguments import Floats
from dpt._motion.field import Deformer
from dpt._solvers.projector import Projector

# In pixels or voxels: what is smoother than this is left out, since scatter and hardening change it.
_BACKGROUND = 1.2
# The gain is taken to be constant over this share of the longest side.
_GAIN_LENGTH = 1 / 4
# Cauchy's weights, at the scale that loses 5% on Gaussian noise.
_ROBUST_SIGMAS = 2.385

_blur = partial(gaussian_filter, sigma=_BACKGROUND, mode="constant", truncate=2.5)


class Detail:
    """The fine detail of an image or a volume, against the model's under a gain that varies slowly.

    Args:
        used: How much each pixel or voxel counts, from 0 to 1.
        projector: What makes the image of the deformed volume. Without one, the volume itself is compared.

    Attributes:
        similarity: The correlation of the two details at the last comparison.
    """

    def __init__(self, measured: NDArray, used: NDArray, projector: Projector | None = None) -> None:
        self._image, self._used, self.projector = measured, used.astype(np.float32), projector
        self._reweight(self._used)

    def _reweight(self, weights: NDArray) -> None:
        self.weights, self._cover = weights, _blur(weights) + 1e-6
        self.measured = self.sharpen(self._image)

    def sharpen(self, image: NDArray) -> NDArray:
        """Take out the weighted local mean, so that an instrument spoils only its own pixels."""
        return image - _blur(self.weights * image) / self._cover

    def render(self, volume: wp.array) -> NDArray:
        return (self.projector.apply(volume) if self.projector else volume).numpy().reshape(self._used.shape)

    def compare(self, rendered: NDArray) -> NDArray:
        """Fit the gain, and an image's robust weights in turn with it. Return residuals of unit noise."""
        side = int(_GAIN_LENGTH * max(rendered.shape)) | 1
        for turns_left in reversed(range(4 if self.projector else 1)):
            model = self.sharpen(rendered)
            cross, power = self.weights * model * self.measured, self.weights * model**2
            # Where the model has little detail, the gain is that of the whole image.
            local = [
                uniform_filter(uniform_filter(sums, side), side) + 0.3 * sums.mean()
                for sums in (cross, power)
            ]
            gain = np.maximum(local[0], 0) / (local[1] + 1e-30)
            residuals = self.measured - gain * model
            noise = 1.483 * np.median(np.abs(residuals[self._used > 0])) + 1e-6 if self._used.any() else 1.0
            if turns_left:
                self._reweight(self._used / (1 + (residuals / (_ROBUST_SIGMAS * noise)) ** 2))
        powers = float(power.sum()) * float(np.sum(self.weights * self.measured**2))
        self.similarity, self._factors = (
            float(cross.sum()) / (powers**0.5 or 1),
            gain * np.sqrt(self.weights) / noise,
        )
        return residuals * np.sqrt(self.weights) / noise

    def apply(self, change: NDArray) -> NDArray:
        return self._factors * self.sharpen(change)

    def transpose(self, residuals: NDArray) -> NDArray:
        seeds = self._factors * residuals.reshape(self._factors.shape)
        return seeds - self.weights * _blur(seeds / self._cover)


class Match:
    """Some images, or one volume. `compare` sets the field about which `apply` and `transpose` are linear."""

    def __init__(self, deformer: Deformer, values: NDArray, parts: Sequence[Detail]) -> None:
        self._deformer, self._volume, self.parts = deformer, deformer.upload(values), parts
        self.voxel_mm = float(np.mean(deformer.grid.spacing_mm))

    def compare(self, coefficients: Floats) -> NDArray:
        self._field, deformed = coefficients, self._deformer.apply(self._volume, coefficients)
        return np.concatenate([part.compare(part.render(deformed)).ravel() for part in self.parts])

    def apply(self, change: Floats) -> NDArray:
        tangent = self._deformer.apply(self._volume, self._field, change)
        return np.concatenate([part.apply(part.render(tangent)).ravel() for part in self.parts])

    def transpose(self, residuals: NDArray) -> Floats:
        pieces = np.split(residuals, np.cumsum([part.weights.size for part in self.parts]))
        for index, (part, piece) in enumerate(zip(self.parts, pieces, strict=False)):
            seeds = self._deformer.upload(part.transpose(piece))
            if part.projector:
                seeds = part.projector.transpose(seeds, out=self._deformer.work, accumulate=index > 0)
        return self._deformer.pull_back(self._volume, self._field, seeds)
