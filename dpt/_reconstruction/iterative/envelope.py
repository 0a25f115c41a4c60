"""The uniform ellipsoid that best explains a scan of an object wider than the detector.

Such a scan leaves open how much of each ray's depth belongs inside the field of view. A solver keeps
whatever its start assumed about that, and an empty start spreads the object thinly over all its grid.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from dpt._arguments import Floats
from dpt._scan import Scan
from dpt.geometry._vectors import dots
from dpt.volumes import GridSpec

_FITTED_RAYS = 6000
# Limits on a semi-axis across the rotation axis, in radii of the field of view.
_NARROWEST, _WIDEST = 0.2, 4.0


@dataclass(frozen=True)
class Envelope:
    """A uniform ellipsoid, which may be endless along the rotation axis.

    Attributes:
        to_ball: (3, 3), which takes mm from the centre to the unit ball.
        reach: How far it extends from the rotation axis, in radii of the field of view.
    """

    centre_mm: Floats
    to_ball: Floats
    per_mm: float
    reach: float

    def measure_depths(self, starts: Floats, directions: Floats) -> Floats:
        """Return the optical depths of whole lines, given a point and a unit vector of each."""
        points, steps = (starts - self.centre_mm) @ self.to_ball.T, directions @ self.to_ball.T
        squares = np.maximum(dots(steps, steps), 1e-30)
        missed_by = dots(points, points) - dots(points, steps) ** 2 / squares
        return 2 * self.per_mm * np.sqrt(np.maximum(1 - missed_by, 0) / squares)

    def draw(self, grid: GridSpec) -> NDArray[np.float32]:
        """Return its attenuation on a grid, with an edge that is about one voxel wide."""
        steps = self.to_ball @ grid.affine[:3, :3]
        first = self.to_ball @ (grid.origin_mm - self.centre_mm)
        z, y, x = (index.astype(np.float32) for index in np.indices(grid.shape, sparse=True))
        rows = np.column_stack([steps, first]).astype(np.float32)
        radii = np.sqrt(sum(np.square(a * x + b * y + c * z + d) for a, b, c, d in rows))
        inside = np.clip(0.5 + (1 - radii) / float(np.linalg.norm(steps, 2)), 0, 1)
        return np.float32(self.per_mm) * inside


def fit_envelope(scan: Scan, axes: Floats, centre_mm: Floats, radius_mm: float) -> Envelope:
    """Fit a small sample of a scan. The last column of `axes` is the rotation axis."""
    from scipy import optimize

    views, depths = scan.trajectory, scan.depths[:].ravel().astype(np.float64)
    pixels = views.points(*np.indices(views.shape)[..., None])
    starts, directions = (np.moveaxis(each, 2, 0).reshape(-1, 3) for each in (pixels, views.rays_to(pixels)))
    usable = np.arange(depths.size) if scan.weights is None else np.flatnonzero(scan.weights[:])
    # A regular stride could pick the same few columns in every row.
    chosen = np.random.default_rng(0).permutation(usable)[:_FITTED_RAYS]
    starts, directions, depths = starts[chosen], directions[chosen], depths[chosen]
    scale = float(np.sqrt(np.mean(depths**2)))

    def make(numbers: Floats) -> Envelope:
        shift, (long, short, turn, flatness, level) = numbers[:3], numbers[3:]
        cos, sin = np.cos(turn), np.sin(turn)
        to_ball = [[cos / long, sin / long, 0], [-sin / short, cos / short, 0], [0, 0, np.sqrt(flatness)]]
        return Envelope(
            centre_mm + radius_mm * axes @ shift,
            np.array(to_ball) @ axes.T / radius_mm,
            level * scale / radius_mm,
            float(np.hypot(*shift[:2]) + max(long, short)),
        )

    def measure_errors(numbers: Floats) -> Floats:
        return (make(numbers).measure_depths(starts, directions) - depths) / scale

    start = np.array([0, 0, 0, 1.4, 1.3, 0.4, 0.01, 0.4])
    lowest = [-_WIDEST / 2] * 3 + [_NARROWEST, _NARROWEST, -np.inf, 0, 0]
    highest = [_WIDEST / 2] * 3 + [_WIDEST, _WIDEST, np.inf, np.inf, np.inf]
    fit = optimize.least_squares(measure_errors, start, bounds=(lowest, highest), ftol=1e-4, max_nfev=40)
    # An object of several materials has no such sharp outline. What the fit leaves out is spread evenly.
    unexplained = float(np.sqrt(np.mean(fit.fun**2))) * scale / (float(depths.std()) or scale)
    best = make(fit.x)
    return replace(best, per_mm=best.per_mm * max(1 - unexplained, 0))
