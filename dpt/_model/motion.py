"""The prior on an object's motion, which learns from the scan how large and how quick the motion is."""

from __future__ import annotations

import numpy as np
import scipy.fft

from dpt._arguments import Floats
from dpt.geometry._trajectory import Trajectory

# The motion that is expected at first, as a share of the field's radius.
_FIRST_GUESS = 0.03
# However still the object seems, this share of that motion stays possible.
_LEAST_SHARE = 0.01
# Motions that are ruled out keep this share of their size, so that the precision stays finite.
_PINNED = 1e-4
FEWEST_ROWS = 8


class MotionPrior:
    """Twists are sums of cosines in time, with a variance per octave for translations and one for rotations.

    A motion that all views share is a motion of the volume, and moving towards every source alike is a
    change of its scale. No scan determines these, so the prior excludes them.
    """

    def __init__(self, views: Trajectory, radius: float, *, turns: bool = True) -> None:
        count = len(views)
        self._cosines = scipy.fft.dct(np.eye(count), norm="ortho", axis=0)[1:]
        orders = np.arange(1, count)[:, None]
        octaves = np.log2(orders).astype(int)
        self._groups = 2 * octaves + np.arange(6) // 3
        units = radius ** np.array([1, 1, 1, 0, 0, 0]) * _FIRST_GUESS * np.sqrt(count / 4)
        units[3:] *= 1 if turns else _PINNED
        # A few rows show only what stays in their plane.
        units[2:5] *= 1 if views.rows >= FEWEST_ROWS else _PINNED
        self._variances = (units / np.maximum(2.0**octaves / 2, 1)) ** 2
        self._least = _LEAST_SHARE**2 * self._variances
        self._zoom = np.zeros_like(self._variances)
        if not views.parallel:
            self._zoom[:, :3] = self._cosines @ views.beams
            self._zoom /= np.linalg.norm(self._zoom)

    def make_precision(self) -> Floats:
        """Return the inverse covariance of the twists, (6 V, 6 V)."""
        count, inverse = self._cosines.shape[1], 1 / self._variances
        stiff = 1e3 / self._least[0]
        blocks = np.zeros((count, 6, count, 6))
        for axis in range(6):
            varying = (self._cosines.T * inverse[:, axis]) @ self._cosines
            blocks[:, axis, :, axis] = varying + stiff[axis] / count
        zoom = (self._cosines.T @ self._zoom).ravel()
        return blocks.reshape(6 * count, -1) + stiff[0] * np.outer(zoom, zoom)

    def learn(self, twists: Floats, covariance: Floats) -> None:
        """Update the variances from an estimate (V, 6) and its covariance, by MacKay's rule."""
        blocks = covariance.reshape(len(twists), 6, len(twists), 6)
        remaining = np.stack(
            [((self._cosines @ blocks[:, k, :, k]) * self._cosines).sum(1) for k in range(6)], 1
        )
        determined = np.bincount(self._groups.ravel(), np.clip(1 - remaining / self._variances, 0, 1).ravel())
        squares = np.bincount(self._groups.ravel(), ((self._cosines @ twists) ** 2).ravel())
        # One imagined coefficient of the present variance keeps a group with little evidence from collapsing.
        learnt = (squares[self._groups] + self._variances) / (determined[self._groups] + 1)
        self._variances = np.maximum(learnt, self._least)

    @property
    def jitter(self) -> Floats:
        """The variance of each part of a twist from one view to the next, (6,)."""
        return self._variances[-1]
