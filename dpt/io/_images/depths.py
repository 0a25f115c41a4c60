"""From a detector's values to optical depth."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dpt._arguments import one_of
from dpt.contracts import ContractError

Images = NDArray[np.float32]
PIXELS = ("counts", "depth", "log_counts", "scaled_depth")

# No detector measures a beam weakened by e^30, so larger values are not depths.
_DEEPEST = 30.0
# A pixel is dead if it answers the open beam with less than this share of the usual signal.
_DEAD = 0.01
# Fewer views could all be blocked at one pixel by the object itself.
_VIEWS_TO_JUDGE = 8


@dataclass
class Converted:
    """Depths; and where they came from counts, those and the open beam, both less the dark field."""

    depths: Images
    counts: Images | None = None
    open_beam: Images | None = None


def _check_finite(values: NDArray) -> None:
    if values.dtype.kind == "f":
        for index, image in enumerate(values):
            if not (np.abs(image) <= np.finfo(np.float32).max).all():
                row, column = np.argwhere(~(np.abs(image) <= np.finfo(np.float32).max))[0]
                raise ContractError(
                    f"view {index} holds {image[row, column]} at row {row}, column {column}; "
                    "finite values are needed"
                )


def _sample(values: NDArray) -> NDArray:
    """Return about a million values, spread over all frames."""
    return values.reshape(-1)[:: (values.size // 2**20) | 1]


def _assumed_pixels(values: NDArray, notices: list[str]) -> str:
    if values.dtype.kind != "f" or np.percentile(_sample(values), 99) > _DEEPEST:
        notices.append("the values are read as counts, with bone dark; if they are not, give `pixels`")
        return "counts"
    notices.append("the values are read as optical depth, with bone bright; if they are not, give `pixels`")
    return "depth"


def _mean_image(name: str, images: NDArray, shape: tuple[int, ...]) -> Images:
    if images.ndim and images.shape[-2:] != shape:
        raise ContractError(f"{name} has images of {images.shape[-2:]}, but the projections have {shape}")
    stack = images.reshape(-1, *shape) if images.ndim else np.full((1, *shape), images)
    return stack.mean(axis=0, dtype=np.float64).astype(np.float32)


def _mend(depths: Images, dead: NDArray[np.bool_]) -> None:
    """Give each dead pixel the mean of the live ones around it, or else the value of the nearest."""
    from scipy.ndimage import distance_transform_edt

    rows, columns = np.nonzero(dead)
    steps = np.indices((3, 3)).reshape(2, 9, 1) - 1
    around = (
        np.clip(rows + steps[0], 0, dead.shape[0] - 1),
        np.clip(columns + steps[1], 0, dead.shape[1] - 1),
    )
    weights = ~dead[around]
    lonely = ~weights.any(axis=0)
    if lonely.any():
        nearest = np.asarray(distance_transform_edt(dead, return_distances=False, return_indices=True))
        for axis in (0, 1):
            around[axis][0, lonely] = nearest[axis, rows[lonely], columns[lonely]]
        weights[0, lonely] = True
    for image in depths:
        image[rows, columns] = np.where(weights, image[around], 0).sum(axis=0) / weights.sum(axis=0)


def _from_counts(
    values: NDArray, flat: NDArray | None, dark: NDArray | None, notices: list[str], turning: bool
) -> Converted:
    shape = values.shape[1:]
    offset = _mean_image("dark", np.zeros(()) if dark is None else dark, shape)
    counts = np.subtract(values, offset, dtype=np.float32, order="C")
    if flat is None:
        sample = _sample(counts)
        # A few hot pixels should not set the level.
        level = float(np.nanpercentile(sample, 99.9, method="higher"))
        notices.append(f"the open beam is taken to be {level:g}, the brightest level; if not, give `flat`")
        open_beam = np.full(shape, level, np.float32)
    else:
        open_beam = _mean_image("flat", flat, shape) - offset
    lit = np.isfinite(open_beam) & (open_beam > 0)
    if not lit.any():
        raise ContractError(
            "the open beam is no brighter than the dark field: a blank image, or flat and dark swapped?"
        )
    usual = float(np.percentile(open_beam[lit], 75))
    dead = ~(lit & np.isfinite(offset)) | (open_beam < _DEAD * usual)
    if turning and len(counts) >= _VIEWS_TO_JUDGE:
        dead |= counts.max(axis=0) <= 0
    if dead.all():
        raise ContractError("no pixel is brighter than the dark field")
    open_beam[dead] = usual

    # Half a count stands for none. Values scaled to about 1 have no counts, and stop at a millionth.
    least = 0.5 if values.dtype.kind != "f" or usual > _DEEPEST else 1e-6 * usual
    depths, starved, log_open = np.empty_like(counts), 0, np.log(open_beam)
    for image, depth in zip(counts, depths, strict=True):
        image[dead] = usual
        starved += int(np.count_nonzero(image <= 0))
        np.maximum(image, 0, out=image)
        np.subtract(log_open, np.log(np.where(image > 0, image, np.float32(least))), out=depth)
    if starved:
        notices.append(
            f"{starved:,} values have no counts; their depth is capped at about {np.log(usual / least):.1f}"
        )
    if dead.any():
        _mend(depths, dead)
        counts[:, dead] = usual * np.exp(-depths[:, dead])
        notices.append(f"{np.count_nonzero(dead):,} dead pixels were filled in from their neighbours")
    return Converted(depths, counts, open_beam)


def to_depths(
    values: NDArray,
    pixels: str | None,
    flat: NDArray | None,
    dark: NDArray | None,
    notices: list[str],
    *,
    turning: bool = False,
) -> Converted:
    """Convert (frames, rows, columns). `flat` and `dark` are one number, an image or a stack to average.

    If the object is `turning`, a pixel that never counts is dead. In a cine run it is only collimated.
    """
    _check_finite(values)
    corrected = flat is not None or dark is not None
    if pixels is None:
        pixels = "counts" if corrected else _assumed_pixels(values, notices)
    if one_of("pixels", pixels, PIXELS) == "counts":
        with np.errstate(invalid="ignore", over="ignore"):
            return _from_counts(values, flat, dark, notices, turning)
    if corrected:
        raise ContractError(
            f"flat and dark fields correct counts, but the values are {pixels!r}; check `pixels`"
        )
    depths = np.ascontiguousarray(values, dtype=np.float32)
    if pixels == "depth":
        return Converted(depths)
    notices.append(
        "the values give optical depth only up to a scale and an offset; it was scaled from 0 to 1"
    )
    low, high = depths.min(), depths.max()
    return Converted(
        (high - depths if pixels == "log_counts" else depths - low) / ((high - low) or np.float32(1))
    )
