"""The roll in a parallel beam, from one view and its mirror image half a turn later.

Without a full turn, a leaning volume takes up much of a roll. It cannot do so for two opposite views.
"""

from __future__ import annotations

import numpy as np
from scipy.ndimage import gaussian_filter, map_coordinates
from scipy.optimize import least_squares

from dpt._arguments import Floats
from dpt._model.alignment import ROLL, SHIFT, adjust
from dpt._scan import Stack
from dpt.geometry._trajectory import Trajectory

# In binned pixels. Near the image's border the blur follows the rows, which would pull the roll towards 0.
_BLUR, _BORDER = 1.0, 2
# Samples this near each other share their noise after the blur.
_SAMPLES_PER_SPECKLE = 4 * np.pi * _BLUR**2
_LEAST_AGREEMENT = 0.95


def fit_roll(
    finest: Stack, views: Trajectory, errors: Floats, binning: tuple[int, int]
) -> tuple[float, float] | None:
    """Return the roll and its standard error in radians, or None if the views are no mirror images.

    `errors` is the start, and `binning` is that of the `finest` level's images.
    """
    arc = views.arc
    # A scan that ends short of half a turn is extrapolated equally at both ends, so that the errors cancel.
    angles = (arc.angles[-1] + np.array([-np.pi, np.pi])) / 2
    before = np.clip(np.searchsorted(arc.angles, angles) - 1, 0, len(arc.angles) - 2)
    shares = ((angles - arc.angles[before]) / np.diff(arc.angles)[before])[:, None]
    chosen = arc.order[np.concatenate([before, before + 1])]
    images = gaussian_filter(finest[chosen].astype(float), _BLUR, mode="nearest", axes=(1, 2))
    ends = views[chosen]
    shape = np.array(images.shape[1:])[:, None]

    # The points lie in the plane through the axis that faces the first view, and cover its image.
    binned = adjust(ends, errors).bin(*binning)
    points = binned[:1].points(*np.indices(images.shape[1:]).reshape(2, -1, 1))[:, 0]
    offsets = (points @ binned.sideways[0])[:, None]
    # Each view has such a plane, and those of the later two are mirrored.
    sideways = binned.sideways * np.array([1, -1, 1, -1])[:, None]
    points = offsets * sideways[:, None] + points[:, 2:] * (0, 0, 1)

    def locate(change: Floats) -> Floats:
        """Return the points' rows and columns, (4, 2, N), for a change of shift, roll and height."""
        changed = errors.copy()
        changed[[SHIFT, ROLL]] += change[:2]
        matrices = adjust(ends, changed).bin(*binning).matrices()
        scaled = matrices[..., :3] @ points.swapaxes(1, 2) + matrices[..., 3:]
        places = scaled[:, 1::-1] / scaled[:, 2:]
        # A stage that has sunk meanwhile must not pass for a roll.
        places[1::2, 0] += change[2]
        return places

    places = locate(np.zeros(3))
    is_seen = ((places >= _BORDER) & (places < shape - _BORDER)).all(axis=(0, 1))
    if is_seen.sum() < 4 * _SAMPLES_PER_SPECKLE:
        return None
    points = points[:, is_seen]

    def sample(change: Floats) -> Floats:
        values = [
            map_coordinates(image, where, order=3, mode="nearest")
            for image, where in zip(images, locate(change), strict=True)
        ]
        pair = (1 - shares) * np.array(values[:2]) + shares * np.array(values[2:])
        # A drift of the flux adds a constant to each image.
        return pair - pair.mean(axis=1, keepdims=True)

    def subtract(change: Floats) -> Floats:
        return np.diff(sample(change), axis=0)[0]

    fit = least_squares(subtract, np.zeros(3), x_scale="jac", max_nfev=20)
    first, opposite = sample(fit.x)
    if not 2 * first @ opposite > _LEAST_AGREEMENT * (first @ first + opposite @ opposite):
        return None
    jacobian = np.asarray(fit.jac)
    variance = _SAMPLES_PER_SPECKLE * np.mean(fit.fun**2) * np.linalg.pinv(jacobian.T @ jacobian)[1, 1]
    return float(errors[ROLL] + fit.x[1]), float(np.sqrt(variance))
