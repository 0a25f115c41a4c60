"""Metal, behind which too few photons arrive for any model of the beam to mend the depths.

The rays through it are taken from a volume that total variation fits to the other rays. What that volume
lacks is interpolated across the metal's shadow.
"""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from dpt._model.defects import fill
from dpt._model.trials import Trial
from dpt._scan import Scan

# Metal attenuates over this many times more than the usual material. Dense bone reaches under three.
_DENSEST_BONE = 4.0
# Less metal than this depth is left to the model of the beam.
_DEEPEST_METAL = 3.0
# More metal than this share of the object is the sample itself, whose inside must stay as it was measured.
_LARGEST_SHARE = 0.1
_ITERATIONS, _REGULARISATION = 10, 1.0


def _fill(images: NDArray, expected: NDArray, shadows: NDArray) -> NDArray:
    """Interpolate along the rows, in place, what the images have beyond the expected ones."""
    np.copyto(images, expected + fill(images - expected, shadows > 0), where=shadows > 0)
    return images


class Metal:
    """The metal in a trial's linearised volume, whose commonest material has the attenuation `usual`."""

    def __init__(self, trial: Trial, values: NDArray, usual: float) -> None:
        # Streaks can be as bright as bone, but are far from the metal's own level.
        blurred = ndimage.gaussian_filter(values, 1)
        least = max(_DENSEST_BONE * usual, blurred.max() / 3)
        self._trial, self._usual, self._core = trial, usual, np.minimum(values, 1.5 * blurred) > least
        self._mask = ndimage.binary_dilation(self._core, iterations=2).astype(np.float32)
        is_insert = 0 < self._core.sum() < _LARGEST_SHARE * np.count_nonzero(values > usual / 2)
        self.is_deep = is_insert and trial.project(values * self._core).max() > _DEEPEST_METAL
        self._prior: NDArray | None = None

    def without(self, depths: NDArray) -> NDArray:
        """Return the FDK of depths that are interpolated across the shadow."""
        return self._trial.reconstruct(_fill(depths.copy(), 0 * depths, self._trial.project(self._mask)))

    def reconstruct(self, depths: NDArray) -> NDArray:
        """Return the volume without the metal, from ever better depths of the trial."""
        if self._prior is None:
            self._prior = np.maximum(self.without(depths), 0)
        options = {
            "method": "tv",
            "iterations": _ITERATIONS,
            "regularisation": _REGULARISATION,
            "initial": self._prior,
        }
        self._prior = self._trial.solve(depths, weights=self._trial.project(self._mask) <= 0, **options)
        return self._prior

    def replace_rays(self, scan: Scan, scale: float) -> Scan:
        """Mend a linearised scan. The metal gets a soft edge and one level, as its own would streak."""
        assert self._prior is not None
        share = ndimage.gaussian_filter(self._core.astype(np.float32), 1.0) * self._mask
        prior = scale * (self._prior + share * (_DENSEST_BONE * self._usual - self._prior))
        expected, shadows = (self._trial.enlarge(volume, scan) for volume in (prior, self._mask))
        return scan.map_rows(lambda block, *index: _fill(block, expected[index], shadows[index]))
