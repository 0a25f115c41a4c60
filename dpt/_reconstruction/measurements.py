"""The measured images: their checks, and their noise."""

import reprlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpt._arguments import ceil_div
from dpt.contracts import ContractError
from dpt.geometry import View

# A pixel that counted nothing is given the depth of half a photon.
_FEWEST_COUNTS = 0.5
_NOISE_VIEWS = 16
# Even noiseless depths differ from those of a voxel grid, by about this share of their size.
_MODEL_ERROR = 0.005
_LARGEST = float(np.finfo(np.float32).max)


def _real_array(name: str, values: ArrayLike | None) -> NDArray:
    try:
        array = np.asarray(values)
    except (TypeError, ValueError):
        array = np.asarray(None)
    if array.dtype.kind not in "iuf":
        raise ContractError(f"{name} is {reprlib.repr(values)}; an array of real numbers is needed")
    return array


def check_images(name: str, images: ArrayLike | None, views: Sequence[View]) -> NDArray:
    """Return (V, rows, columns) finite numbers, one image for each view, without copying them."""
    array, shape = _real_array(name, images), views[0].shape
    if array.shape == shape and len(views) == 1:
        array = array[None]
    elif array.ndim == 2 and shape[0] == 1:
        array = array[:, None]
    if array.ndim != 3:
        raise ContractError(f"{name} has shape {array.shape}; (views, rows, columns) is needed")
    if len(array) != len(views):
        raise ContractError(f"{name} holds {len(array)} images, but the geometry has {len(views)} views")
    if array.shape[1:] != shape:
        raise ContractError(f"{name} holds images of shape {array.shape[1:]}, but the views have {shape}")
    for index, image in enumerate(array):
        if not (float(image.min()) >= -_LARGEST and float(image.max()) <= _LARGEST):
            row, column = np.argwhere(~(np.abs(image, dtype=np.float64) <= _LARGEST))[0]
            raise ContractError(
                f"{name} holds {image[row, column]} in view {index}, at row {row} and column {column}; "
                "finite numbers are needed"
            )
    return array


def _check_open_beam(open_beam: ArrayLike, shape: tuple[int, ...]) -> NDArray[np.float32]:
    """Return (rows, columns), or (V, rows, columns) if the beam differs from view to view."""
    beam = _real_array("open_beam", open_beam).astype(np.float32)
    if not (np.isfinite(beam) & (beam > 0)).all():
        worst = beam[~(np.isfinite(beam) & (beam > 0))].flat[0]
        raise ContractError(f"open_beam holds {worst}; finite counts above zero are needed")
    try:
        spread = np.broadcast_to(beam, shape)
    except ValueError:
        raise ContractError(f"open_beam has shape {beam.shape}; it must broadcast to {shape}") from None
    return spread if beam.ndim == 3 and len(beam) > 1 else np.ascontiguousarray(spread[0])


class Measurements:
    """Checked depths, or counts with their open beam, or both."""

    def __init__(
        self,
        views: Sequence[View],
        depths: ArrayLike | None,
        counts: ArrayLike | None,
        open_beam: ArrayLike | None,
    ) -> None:
        if (counts is None) != (open_beam is None):
            given, missing = ("counts", "open_beam") if open_beam is None else ("open_beam", "counts")
            raise ContractError(f"{given} was given without {missing}; both are needed")
        self._photons, self._depths = None, None
        if depths is not None or counts is None:
            self._depths = check_images("depths", depths, views)
        if open_beam is not None:
            counted = check_images("counts", counts, views)
            self._photons = counted, _check_open_beam(open_beam, counted.shape)

    def photons(self) -> tuple[NDArray, NDArray]:
        """Return the counts and the open beam."""
        if self._photons is None:
            raise ContractError("method 'poisson' needs raw counts and their open beam, but has only depths")
        return self._photons

    @property
    def depths(self) -> NDArray:
        if self._depths is None:
            self._depths = self._logarithms(slice(None))
        return self._depths

    def _logarithms(self, chosen: slice) -> NDArray[np.float32]:
        counts, beam = self.photons()
        ratios = np.maximum(counts[chosen], _FEWEST_COUNTS, dtype=np.float32)
        np.divide(beam[chosen] if beam.ndim == 3 else beam, ratios, out=ratios)
        return np.log(ratios, out=ratios)

    def noise(self, *, weighted: bool) -> float:
        """Estimate the error of a depth; if `weighted`, of a depth times the root of its count."""
        images = self.photons()[0] if weighted else self.depths
        chosen = slice(None, None, ceil_div(len(images), _NOISE_VIEWS))
        depths = self._logarithms(chosen) if weighted else images[chosen].astype(np.float32)
        roots = np.sqrt(np.maximum(images[chosen], 1, dtype=np.float32)) if weighted else np.ones_like(depths)
        model_error = _MODEL_ERROR * np.sqrt(np.mean((roots * depths) ** 2, dtype=np.float64))
        if depths.shape[1] > depths.shape[2]:
            depths, roots = depths.swapaxes(1, 2), roots.swapaxes(1, 2)
        # Second differences remove the smooth image, and their median ignores its edges.
        bends = np.abs(np.diff(depths, 2)) * roots[..., 1:-1]
        # Air may have been cleaned to exactly zero.
        bends = bends[bends > 0]
        random_error = np.median(bends) / (0.6745 * np.sqrt(6)) if bends.size else 0.0
        return float(np.hypot(random_error, model_error))
