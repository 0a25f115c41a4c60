"""An object's motion, whose prior learns from the scan how large and how quick the motion is."""

import numpy as np
from numpy.typing import NDArray

from dpt._arguments import Floats
from dpt.geometry._trajectory import Trajectory

# The motion that is expected at first, as a share of the field's radius.
_FIRST_GUESS = 0.03
# However still the object seems, this share of that motion stays possible.
_LEAST_SHARE = 0.01
#: Fewer rows show only what stays in their plane.
FEWEST_ROWS = 8


class Motion:
    """Twists are sums of cosines in time, with a variance per octave for translations and one for rotations.

    A motion that all views share is a motion of the volume, and moving towards every source alike is a
    change of its scale. No scan determines these, so they are excluded.

    Attributes:
        axes: The K parts of a twist that may move.
        cosines: (V, N), as many as the `chosen` views tell apart.
        variances: (N, K), of the cosines' sizes. The last are those from one view to the next.
    """

    def __init__(self, views: Trajectory, chosen: NDArray, radius: float, *, turns: bool) -> None:
        count, axes = len(chosen), np.arange(6) if views.rows >= FEWEST_ROWS else np.array([0, 1, 5])
        self.axes = axes = axes[(axes < 3) | turns]
        times, orders = np.interp(np.arange(len(views)), chosen, np.arange(count) + 0.5), np.arange(1, count)
        self.cosines = np.sqrt(2 / count) * np.cos(np.pi / count * np.outer(times, orders))
        octaves = np.log2(orders[:, None]).astype(int)
        self._groups = 2 * octaves + axes // 3
        units = radius ** (axes < 3) * _FIRST_GUESS * np.sqrt(count / 4)
        self.variances = (units / np.maximum(2.0**octaves / 2, 1)) ** 2
        self._least = _LEAST_SHARE**2 * self.variances
        zoom = self.cosines[chosen].T @ np.pad(views.beams[chosen], ((0, 0), (0, 3)))[:, axes]
        self._zoom = zoom.ravel() / np.linalg.norm(zoom) * (not views.parallel)

    def make_precision(self) -> Floats:
        """Return the inverse covariance of the sizes, (N K, N K)."""
        zoom = 1e3 / self._least[0, 0] * np.outer(self._zoom, self._zoom)
        return np.diag(1 / self.variances.ravel()) + zoom

    def learn(self, sizes: Floats, remaining: Floats) -> None:
        """Update the variances by MacKay's rule, from the sizes that were fitted and their own variances."""
        groups = self._groups
        determined = np.bincount(groups.ravel(), np.clip(1 - remaining / self.variances.ravel(), 0, 1))
        # One imagined size of the present variance keeps a group with little evidence from collapsing.
        squares = np.bincount(groups.ravel(), sizes**2)[groups] + self.variances
        self.variances = np.maximum(squares / (determined[groups] + 1), self._least)
