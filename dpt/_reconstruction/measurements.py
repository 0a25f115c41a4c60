"""The measurements of a scan, and their noise."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpt._arguments import ceil_div
from dpt._counts import counts_to_depths, default_floor
from dpt._reconstruction.images import (
    Images,
    LazyImages,
    check_images,
    check_real,
    is_masked,
    is_on_demand,
    map_images,
    read_on_demand,
)
from dpt.contracts import ContractError
from dpt.geometry import View

_NOISE_VIEWS = 16
_NOISE_PIXELS = 1 << 18
# Even noiseless depths differ from those of a voxel grid, by about this share of their size.
_MODEL_ERROR = 0.005
# The likelihood's minimum does not depend on the scale of the counts, but its steps take 1 to be few.
_COUNTS_IN_NORMALISED_BEAM = 2.0**16


def _check_open_beam(open_beam: ArrayLike, shape: tuple[int, ...]) -> NDArray[np.float32]:
    """Return (rows, columns), or (V, rows, columns) if the beam differs from view to view."""
    beam = check_real("open_beam", open_beam).astype(np.float32, copy=False)
    if not (np.isfinite(beam) & (beam > 0)).all():
        worst = beam[~(np.isfinite(beam) & (beam > 0))].flat[0]
        raise ContractError(f"open_beam holds {worst}; finite counts above zero are needed")
    try:
        spread = np.broadcast_to(beam, shape)
    except ValueError:
        raise ContractError(f"open_beam has shape {beam.shape}; it must broadcast to {shape}") from None
    return spread if beam.ndim == 3 and len(beam) > 1 else np.ascontiguousarray(spread[0])


@dataclass(eq=False)
class Measurements:
    """Checked depths, and the counts with their open beam where those were given.

    Attributes:
        open_beam: (rows, columns), or one image per view.
        count_scale: What turns counts and open beam into numbers of photons, if they were normalised.
        weights: Of each ray in the data term, if they were given.
        source: The measurements that these were cut from, whose noise they share.
    """

    depths: Images
    counts: Images | None = None
    open_beam: Images | None = None
    count_scale: float = 1.0
    source: "Measurements | None" = None
    weights: Images | None = None

    def __post_init__(self) -> None:
        self._noise: dict[bool, float] = {}

    def photons(self) -> tuple[Images, Images]:
        """Return the counts and the open beam."""
        if self.counts is None or self.open_beam is None:
            raise ContractError("method 'poisson' needs raw counts and their open beam, but has only depths")
        return self.counts, self.open_beam

    def noise(self, *, weighted: bool) -> float:
        """Estimate the error of a depth; if `weighted`, of a depth times the root of its count."""
        if self.source is not None:
            return self.source.noise(weighted=weighted)
        if weighted not in self._noise:
            self._noise[weighted] = self._estimate_noise(weighted)
        return self._noise[weighted]

    def _estimate_noise(self, weighted: bool) -> float:
        views, rows, columns = self.depths.shape
        stride = ceil_div(rows * columns, _NOISE_PIXELS)
        bends, squares = [], []
        for view in range(0, views, ceil_div(views, _NOISE_VIEWS)):
            one = slice(view, view + 1)
            depths = np.asarray((_convert_counts(*self.photons()) if weighted else self.depths)[one][0], "f4")
            roots = np.ones_like(depths)
            if weighted:
                roots = np.sqrt(np.maximum(self.count_scale * self.photons()[0][one][0], 1, dtype=np.float32))
            if self.weights is not None:
                roots *= np.sqrt(self.weights[one][0])
            depths, roots = ((image.T if rows > columns else image)[::stride] for image in (depths, roots))
            squares.append(np.mean((roots * depths) ** 2, dtype=np.float64))
            # Second differences remove the smooth image, and their median ignores its edges.
            bend = np.abs(np.diff(depths, 2)) * roots[:, 1:-1] * (roots[:, :-2] * roots[:, 2:] > 0)
            # Air may have been cleaned to exactly zero.
            bends.append(bend[bend > 0])
        pooled = np.concatenate(bends)
        random_error = np.median(pooled, overwrite_input=True) / (0.6745 * np.sqrt(6)) if pooled.size else 0.0
        return float(np.hypot(random_error, _MODEL_ERROR * np.sqrt(np.mean(squares))))


def _convert_counts(counts: Images, open_beam: Images) -> LazyImages:
    def read(views: slice, rows: slice, columns: slice) -> NDArray:
        beam = open_beam[views, rows, columns] if open_beam.ndim == 3 else open_beam[rows, columns]
        return counts_to_depths(counts[views, rows, columns], beam)

    return LazyImages(counts.shape, read)


def _check_weights(weights: ArrayLike, shape: tuple[int, ...]) -> LazyImages:
    def check_values(block: NDArray) -> NDArray:
        with np.errstate(over="ignore"):
            block = block.astype(np.float32, copy=False)
        if not (valid := np.isfinite(block) & (block >= 0)).all():
            raise ContractError(
                f"weights holds {block[~valid].flat[0]}; finite numbers, not negative, are needed"
            )
        return block

    if is_on_demand(weights) and np.shape(weights) == shape:
        return map_images(check_values, read_on_demand("weights", weights))
    is_boolean = getattr(weights, "dtype", None) == np.dtype(bool) and not is_masked(weights)
    values = np.asarray(weights) if is_boolean else check_real("weights", weights)
    if not values.any():
        raise ContractError("weights is 0 everywhere; some rays must have a weight")
    # A sinogram's weights lack the axis of rows, as its depths may.
    if values.ndim == 2 and shape[1] == 1 and len(values) == shape[0]:
        values = values[:, None]
    try:
        return map_images(check_values, np.broadcast_to(values, shape))
    except ValueError:
        raise ContractError(f"weights has shape {values.shape}; it must broadcast to {shape}") from None


def check_measurements(
    views: Sequence[View],
    depths: ArrayLike | None,
    counts: ArrayLike | None,
    open_beam: ArrayLike | None,
    weights: ArrayLike | None = None,
    *,
    uses_masks: bool = False,
) -> Measurements:
    """Check the images that `reconstruct` was given. Without depths, they are taken from the counts.

    Masked pixels get a weight of 0 if the method `uses_masks`, and are otherwise refused.
    """
    if (counts is None) != (open_beam is None):
        given, missing = ("counts", "open_beam") if open_beam is None else ("open_beam", "counts")
        raise ContractError(f"{given} was given without {missing}; both are needed")
    shape = (len(views), *views[0].shape)
    weighting = None if weights is None else _check_weights(weights, shape)

    def unmask(name: str, images: ArrayLike | None) -> ArrayLike | None:
        nonlocal weighting
        if not (uses_masks and is_masked(images)):
            return images
        masked = np.ma.stack(images) if isinstance(images, list | tuple) else np.ma.asarray(images)
        kept = check_images(name, (~np.ma.getmaskarray(masked)).view(np.uint8), views)
        weighting = map_images(np.multiply, kept, weighting or _check_weights(1.0, shape))
        return masked.data

    depths, counts = unmask("depths", depths), unmask("counts", counts)
    if open_beam is None:
        return Measurements(check_images("depths", depths, views, weighting), weights=weighting)
    counted = check_images("counts", counts, views, weighting)
    beam = _check_open_beam(open_beam, counted.shape)
    images = check_images(
        "depths", _convert_counts(counted, beam) if depths is None else depths, views, weighting
    )
    is_normalised = default_floor(beam.max()) < 0.5
    scale = _COUNTS_IN_NORMALISED_BEAM / float(beam.max()) if is_normalised else 1.0
    return Measurements(images, counted, beam, scale, weights=weighting)
