"""The targets of a registration: measured images with their views, checked, downsampled and cropped."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import fft, sparse
from scipy.ndimage import gaussian_filter, uniform_filter

from dpt._arguments import Floats, real_array
from dpt._reference.registration import edge_weights, edges
from dpt._registration.clutter import Clutter
from dpt._registration.field import find_field
from dpt.contracts import ContractError
from dpt.geometry import View

Image = NDArray[np.float32]
Pair = NDArray[np.int_]

MIN_SIDE = 12
# In binned pixels: enough to keep fine detail from aliasing.
_MIN_BLUR = 0.4
# In pixels: edges that are smooth over the first length are no detail, and clutter is even over the second.
_DETAIL, _CLUTTER = 1.8, 2.5
# In pixels: the side of the squares over which a shadow's gain is taken to be constant.
_GAIN_SIDE = 13


class BlankImageError(ContractError):
    """An image shows nothing. That is a mistake in one registration, but only a lost frame in a sequence."""


def typical_edge(image: Image, weights: Image | None = None) -> float:
    """Return the median square of the edges that are not flat, or 1 if all are."""
    squares = np.square(edges(image)).sum(axis=0)
    squares = squares if weights is None else squares[edge_weights(weights) > 0]
    squares = squares[squares > max(1e-10 * squares.max(initial=0), 1e-12)]
    return float(np.median(squares[:: 1 + squares.size // 8192])) if squares.size else 1.0


def crop_view(view: View, corner: ArrayLike, shape: ArrayLike, factors: ArrayLike = (1, 1)) -> View:
    """Return the view whose pixels start at (row, column) `corner` and are `factors` pixels apart."""
    row, column = np.asarray(corner)
    return view._resample(row, column, tuple(np.asarray(shape).tolist()), np.flip(factors))


def pitch_at(view: View, point_mm: Floats) -> Floats:
    """Return the mm between the rays of neighbouring (rows, columns) as they pass a world point."""
    return np.array(view.spacing_mm[::-1]) * np.clip(view._depth(point_mm), 1e-3, 1)


def _binning(size: int, factor: int, sigma: float) -> sparse.csr_array:
    """Return the matrix of Gaussian weights about the middle of each run of `factor` pixels."""
    spare = int(np.ceil(max(2.5 * sigma - factor / 2, 0))) + 1
    offsets = np.arange(-spare, factor + spare)
    taps = np.exp(-0.5 * ((offsets - (factor - 1) / 2) / sigma) ** 2)
    bins = np.arange(size // factor)
    columns = np.clip(bins[:, None] * factor + offsets, 0, size - 1)
    values = np.tile(np.float32(taps / taps.sum()), len(bins))
    return sparse.csr_array((values, (np.repeat(bins, len(taps)), columns.ravel())), (len(bins), size))


def _gradients(image: Image) -> Image:
    """Return the differences down and across, (2, rows, columns), with zeros at the far borders."""
    return np.stack([np.diff(image, axis=0, append=image[-1:]), np.diff(image, axis=1, append=image[:, -1:])])


def _integrate(gradients: Image) -> Image:
    """Return the image whose `_gradients` are nearest to these: Poisson's equation, by cosine transform."""
    divergence = np.diff(gradients[0], axis=0, prepend=0) + np.diff(gradients[1], axis=1, prepend=0)
    down, across = (2 * np.cos(np.pi * np.arange(size) / size) - 2 for size in divergence.shape)
    factors = (down[:, None] + across).astype(np.float32)
    factors[0, 0] = np.inf
    return fft.idctn(fft.dctn(np.float32(divergence)) / factors)


def _local_gain(image: Image, weights: Image, other: Image, own: Image) -> Image:
    """Return the gain of `other` at each pixel, when it and `own` are fitted to the image's fine edges."""
    measured, first, second = (
        gradients - uniform_filter(gradients, (1, 5, 5)) for gradients in map(_gradients, (image, other, own))
    )
    # An instrument's edges are so strong that they would decide the gain all around it.
    weights = weights / (1 + np.square(measured).sum(axis=0) / (10 * typical_edge(image, weights)))
    pairs = ((first, first), (second, second), (first, second), (first, measured), (second, measured))
    aa, bb, ab, am, bm = (uniform_filter(weights * (a * b).sum(axis=0), _GAIN_SIDE) for a, b in pairs)
    aa, bb = (1.01 * np.float64(sums) + 0.003 * sums.mean() + 1e-30 for sums in (aa, bb))
    # Neither may cast a negative shadow. Where `own` would, `other` is fitted alone.
    gain = np.where(bm * aa > am * ab, (am * bb - bm * ab) / (aa * bb - ab * ab), am / aa)
    return uniform_filter(np.maximum(gain, 0), _GAIN_SIDE // 2 | 1).astype(np.float32)


@dataclass(frozen=True)
class Target:
    """A measured image, how much each pixel counts (from 0 to 1), and the view that made it."""

    image: Image
    weights: Image
    view: View

    @cached_property
    def bounds(self) -> Pair:
        """The first and the last (row, column) of the pixels that count."""
        used = (np.flatnonzero(self.weights.any(axis=axis)) for axis in (1, 0))
        return np.transpose([along[[0, -1]] if along.size else (0, 0) for along in used])

    def sees(self, points: Floats) -> NDArray[np.bool_]:
        """Return which world points (N, 3) fall on pixels that count."""
        pixels = np.rint(np.nan_to_num(self.view.project(points), nan=-1))
        nearest = pixels.clip(0, np.array(self.view.shape) - 1).astype(int)
        return (pixels == nearest).all(axis=1) & (self.weights[tuple(nearest.T)] > 0)

    def downsample(self, pitch_mm: Floats, pixel_mm: float, blur: float) -> "Target":
        """Return the target with pixels near `pixel_mm`, blurred as a volume with the variance `blur` is."""
        most = np.array(self.view.shape) // MIN_SIDE
        factors = np.clip(np.rint(pixel_mm / pitch_mm), 1, most).astype(int)
        sigmas = np.maximum(np.sqrt(blur) / pitch_mm, _MIN_BLUR * factors)
        down, across = (_binning(*each) for each in zip(self.view.shape, factors, sigmas, strict=True))
        if self.weights.min() == 1:
            image = down @ self.image @ across.T
            weights = np.ones_like(image)
        else:
            covered = down @ self.weights @ across.T
            image = down @ (self.image * self.weights) @ across.T / np.maximum(covered, 1e-6)
            # A mean over only one side of a pixel stands for another place than its middle.
            weights = np.clip(2 * covered - 1, 0, 1) ** 2
        return Target(image, weights, crop_view(self.view, (factors - 1) / 2, image.shape, factors))

    def flip(self, axis: int) -> "Target":
        return Target(np.flip(self.image, axis).copy(), np.flip(self.weights, axis).copy(), self.view)

    @cached_property
    def whitened(self) -> "Target":
        """The image of the fine edges, divided by their local covariance as in a matched filter.

        Other anatomy is mostly broad, so a faint body stands out in it. A strong edge of something else,
        such as an instrument, hides only the edges that run along it.
        """
        weights, blur = edge_weights(self.weights), partial(gaussian_filter, axes=(-2, -1), truncate=2.5)
        own = edges(self.image) * weights
        own -= weights * blur(own, _DETAIL) / np.maximum(blur(weights, _DETAIL), 1e-3)
        downs, ups, both = blur(own[[0, 1, 0]] * own[[0, 1, 1]], _CLUTTER).astype(np.float64)
        floor = 0.05 * np.median((downs + ups)[weights >= weights.max() / 2]) + 1e-12
        downs, ups = downs + floor, ups + floor
        own = np.array([ups * own[0] - both * own[1], downs * own[1] - both * own[0]])
        # The power leaves every neighbourhood with the same strength.
        down, up = np.pad(own / (downs * ups - both**2) ** 0.75, [(0, 0), (1, 1), (1, 1)])
        rows, columns = down - up, down + up
        gradients = np.array([rows[1:, 1:] + rows[1:, :-1], columns[1:, 1:] + columns[:-1, 1:]])
        return replace(self, image=_integrate(gradients))

    @cached_property
    def clutter(self) -> Clutter:
        return Clutter(self.image, self.weights)

    def explain_away(self, corner: Pair, other: Image, own: Image) -> "Target":
        """Return the target without the edges of the shadow `other`, which lies in a window at `corner`.

        Its gain is fitted locally, so nothing is taken away where that shadow is not in the image. `own` is
        the shadow of what is being registered, whose edges must stay.
        """
        image, weights = self.cut_pixels(corner, np.array(other.shape))
        explained = _integrate(_local_gain(image, weights, other, own) * _gradients(other))
        margins = np.transpose([corner, np.array(self.view.shape) - corner - other.shape])
        return replace(self, image=self.image - np.pad(explained, margins, "edge"))

    def cut_pixels(self, corner: Pair, shape: Pair) -> tuple[Image, Image]:
        """Return a rectangle of the image and of its weights. Pixels beyond the image have no weight."""
        rows, columns = (first + np.arange(size) for first, size in zip(corner, shape, strict=True))
        nearest = np.ix_(rows.clip(0, self.view.shape[0] - 1), columns.clip(0, self.view.shape[1] - 1))
        inside = (rows[:, None] == nearest[0]) & (columns == nearest[1])
        return self.image[nearest], self.weights[nearest] * inside


def _split_by_view(name: str, given: object, views: Sequence[View]) -> list[NDArray]:
    """Split one image, a stack or a sequence into real arrays of the views' shapes."""
    try:
        listed = list(given)  # type: ignore[call-overload]
        arrays = [np.asarray(given)] if np.ndim(listed[0]) == 1 else [np.asarray(one) for one in listed]
    except (TypeError, ValueError, IndexError):
        raise ContractError(f"{name} is a {type(given).__name__}; one 2D array per view is needed") from None
    if len(arrays) != len(views):
        raise ContractError(
            f"{name} has {len(arrays)} images but there are {len(views)} views; one per view is needed"
        )
    for index, (array, view) in enumerate(zip(arrays, views, strict=True)):
        real_array(f"{name}[{index}]", array, booleans=True)
        if array.shape != view.shape:
            raise ContractError(f"{name}[{index}] has shape {array.shape}; its view needs {view.shape}")
    return arrays


def as_targets(
    images: object, masks: object, views: Sequence[View], *, has_metal: bool = False
) -> list[Target]:
    """Check a job's images and masks, and scale each image to the range 0 to 1. Without masks, find them."""
    arrays, targets = _split_by_view("images", images, views), []
    if masks is None:
        masks = [
            find_field(image, has_metal=has_metal) if np.isfinite(image).all() else np.ones(image.shape, bool)
            for image in arrays
        ]
    for index, (image, mask, view) in enumerate(
        zip(arrays, _split_by_view("masks", masks, views), views, strict=True)
    ):
        if mask.dtype != bool and not np.isin(mask, (0, 1)).all():
            raise ContractError(
                f"masks[{index}] holds other values than 0 and 1; True marks the pixels to use"
            )
        used = mask.astype(bool)
        if not used.any():
            raise ContractError(f"masks[{index}] leaves no pixel; True marks the pixels to use")
        values = image if used.all() else image[used]
        low, high = float(values.min()), float(values.max())
        if not np.isfinite(high - low):
            raise (ContractError if np.isfinite(values).any() else BlankImageError)(
                f"images[{index}] holds NaN or infinity; finite values are needed, or a mask over the others"
            )
        if low == high:
            raise BlankImageError(f"images[{index}] is {low:g} throughout; an image with contrast is needed")
        scaled = np.subtract(image, low, dtype=np.result_type(image, np.float32)) / (high - low)
        scaled[~used] = 0
        targets.append(Target(np.ascontiguousarray(scaled, np.float32), used.astype(np.float32), view))
    return targets
