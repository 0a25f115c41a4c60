"""The measurements of a scan, and their noise."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpt._arguments import ceil_div
from dpt._counts import counts_to_depths, default_floor
from dpt._reconstruction.images import Images, LazyImages, check_images, check_real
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
        source: The measurements that these were cut from, whose noise they share.
    """

    depths: Images
    counts: Images | None = None
    open_beam: Images | None = None
    count_scale: float = 1.0
    source: "Measurements | None" = None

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
            depths, roots = ((image.T if rows > columns else image)[::stride] for image in (depths, roots))
            squares.append(np.mean((roots * depths) ** 2, dtype=np.float64))
            # Second differences remove the smooth image, and their median ignores its edges.
            bend = np.abs(np.diff(depths, 2)) * roots[:, 1:-1]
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


def check_measurements(
    views: Sequence[View], depths: ArrayLike | None, counts: ArrayLike | None, open_beam: ArrayLike | None
) -> Measurements:
    """Check the images that `reconstruct` was given. Without depths, they are taken from the counts."""
    if (counts is None) != (open_beam is None):
        given, missing = ("counts", "open_beam") if open_beam is None else ("open_beam", "counts")
        raise ContractError(f"{given} was given without {missing}; both are needed")
    if open_beam is None:
        return Measurements(check_images("depths", depths, views))
    counted = check_images("counts", counts, views)
    beam = _check_open_beam(open_beam, counted.shape)
    images = _convert_counts(counted, beam) if depths is None else check_images("depths", depths, views)
    is_normalised = default_floor(beam.max()) < 0.5
    scale = _COUNTS_IN_NORMALISED_BEAM / float(beam.max()) if is_normalised else 1.0
    return Measurements(images, counted, beam, scale)
