"""The two similarities of registration, in NumPy.

Both compare edges: the two diagonal differences of each 2x2 block of pixels. Differences drop an image's
offset and most of its scatter, and do not see a checkerboard, which is mostly noise.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from dpt._arguments import Floats, ceil_div
from dpt.kernels.patch_constants import BLOCK, MIN_CORRELATION, SUMS


def edges(image: NDArray) -> NDArray:
    """Return (2, rows - 1, columns - 1, ...) for an image (rows, columns, ...)."""
    return np.stack([image[1:, 1:] - image[:-1, :-1], image[:-1, 1:] - image[1:, :-1]])


def edge_weights(weights: NDArray) -> NDArray:
    """An edge counts as much as the least of its four pixels."""
    return np.minimum(
        np.minimum(weights[1:, 1:], weights[:-1, :-1]), np.minimum(weights[:-1, 1:], weights[1:, :-1])
    )


def shift_scores(depths: Floats, measured: Floats, floor: float) -> Floats:
    """Return the sum of the image's unit edges times `measured`, for each place where they fit inside it."""
    own = edges(depths)
    own = own / np.sqrt(np.square(own).sum(axis=0) + floor)
    return np.einsum("yxkrc,krc->yx", sliding_window_view(measured, own.shape)[0], own)


def _patch_terms(values: Floats, weights: Floats, floors: tuple[float, float], sharpness: float) -> Floats:
    """`values` is (2, side, side, 8): the edges of the depths, the target and the six derivatives."""
    if not weights.any():
        return np.zeros(SUMS)
    shares = weights[..., None] / weights.sum()
    centred = values - (shares * values).sum(axis=(1, 2), keepdims=True)
    flat = (np.sqrt(shares) * centred).reshape(-1, 8)
    # The floors keep a patch that is nearly flat from counting as a whole one.
    length = np.sqrt(flat[:, 0] @ flat[:, 0] + floors[0])
    moving, fixed = flat[:, 0] / length, flat[:, 1] / np.sqrt(flat[:, 1] @ flat[:, 1] + floors[1])
    derivatives = flat[:, 2:] / length
    across = derivatives - np.outer(moving, moving @ derivatives)

    correlation, most = moving @ fixed, float(np.linalg.norm(moving) * np.linalg.norm(fixed))
    score = correlation / (1 - sharpness * correlation)
    influence = 1 / (1 - sharpness * correlation) ** 2
    gradient = influence * fixed @ across
    curvature = influence * max(correlation, MIN_CORRELATION * most) * derivatives.T @ across
    return weights.mean() * np.r_[score, correlation, most, gradient, curvature.ravel()]


def patch_sums(
    depths: Floats,
    jacobian: Floats,
    target: Floats,
    weights: Floats,
    floors: tuple[float, float],
    cell: int,
    sharpness: float,
) -> Floats:
    """Return (blocks down, blocks across, SUMS) for one image.

    A patch is a square of `2 * cell` edges per side, and one starts at every multiple of `cell`. With r the
    correlation of its rendered and measured edges, it scores r / (1 - sharpness r). The sums are of the
    score, r, the most that r could be, the score's gradient, and the Gauss-Newton curvature of its negative.
    """
    values, counts = edges(np.dstack([depths, target, jacobian])), edge_weights(weights)
    patches = np.array(counts.shape) // cell - 1
    sums = np.zeros((*(ceil_div(count, BLOCK) for count in patches), SUMS))
    for y, x in np.ndindex(*patches):
        rows, columns = slice(y * cell, (y + 2) * cell), slice(x * cell, (x + 2) * cell)
        sums[y // BLOCK, x // BLOCK] += _patch_terms(
            values[:, rows, columns], counts[rows, columns], floors, sharpness
        )
    return sums
