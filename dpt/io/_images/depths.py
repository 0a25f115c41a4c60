"""From a detector's values to optical depth, a block at a time.

What holds for all the images is decided once, from a sample of them. A depth then depends only on its own
pixel and, if that is dead, on its neighbours, so it is the same however the images are cut into blocks.
"""

import hashlib
import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from dpt._counts import counts_to_depths, default_floor
from dpt._scan.checks import require_finite
from dpt._scan.scan import Scan
from dpt._scan.stack import ALL, Images, Stack, bin_pixels, map_images, take
from dpt.contracts import ContractError, InputNotice, warn
from dpt.io._common.reading import note
from dpt.io._images.references import Reference

PIXELS = ("counts", "depth", "log_counts", "scaled_depth")

# No detector measures a beam weakened by e^30, so larger values are not depths.
_DEEPEST = 30.0
# A pixel is dead if its signal in the open beam is less than this share of the usual one.
_DEAD = 0.01
# Fewer views could all be blocked at one pixel by the object itself.
VIEWS_TO_JUDGE = 8
_SAMPLED_VALUES = 2**20
# A beam that changes by less than this share counts as steady: the mean of all flats has less noise.
_STEADY = 0.003
_NOT_FINITE = "view {1} holds {0} at row {2}, column {3}; finite values are needed"


def broadcast_reference(name: str, image: NDArray | None, size: tuple[int, ...]) -> NDArray:
    """Return a field, which is 0 by default, as an FP32 image of the projections' size."""
    image = np.zeros(()) if image is None else image
    if image.ndim and image.shape != size:
        raise ContractError(f"{name} has images of {image.shape}, but the projections have {size}")
    return np.broadcast_to(image.astype(np.float32, copy=False), size)


class _Sample:
    """What one pass over some of the images shows.

    Attributes:
        values: About a million values, less the dark field.
        sides: The stored values of the first and the last column.
        zero_counts: (rows, columns), in how many images each pixel is no brighter than the dark field.
        digest: Of the images as they are stored.
    """

    def __init__(self, images: Stack, dark: NDArray) -> None:
        stride = (images.size // _SAMPLED_VALUES) | 1
        self.count, self.lowest, self.highest = len(images), math.inf, -math.inf
        self.zero_counts = np.zeros(images.shape[1:], np.min_scalar_type(len(images)))
        values, sides, self.digest = [], [], hashlib.sha256()
        for _, block in images.blocks():
            self.digest.update(block.data)
            places = np.arange(0, block.size, stride)
            values.append(np.subtract(block.take(places), dark.flat[places % dark.size], dtype=np.float32))
            sides.append(block[..., (0, -1)].ravel())
            self.zero_counts += (block <= dark).sum(axis=0, dtype=self.zero_counts.dtype)
            self.lowest, self.highest = min(self.lowest, block.min()), max(self.highest, block.max())
        self.values, self.sides = np.concatenate(values), np.concatenate(sides)

    def looks_like_transmission(self) -> bool:
        """Flat-corrected images are as common as depths, and as small, but brightest beside the object."""
        level = float(np.median(self.sides))
        return 0.8 < level < 1.2 and self.lowest >= 0 and self.values.mean(dtype=np.float64) < 0.98 * level


class _DeadPixels:
    """Gives each dead pixel the mean depth of the live ones around it, or else that of the nearest."""

    def __init__(self, dead: NDArray[np.bool_]) -> None:
        self._width = dead.shape[1]
        self._targets = np.flatnonzero(dead)
        rows, columns = np.divmod(self._targets, self._width)
        around = np.empty((len(rows), 9), np.int32)
        for place, (down, right) in enumerate(np.ndindex(3, 3)):
            at = (rows + down - 1, columns + right - 1)
            around[:, place] = np.ravel_multi_index(at, dead.shape, mode="clip")
        live = ~dead.ravel()[around]
        if (enclosed := ~live.any(axis=1)).any():
            from scipy.ndimage import distance_transform_edt

            nearest = np.asarray(distance_transform_edt(dead, return_distances=False, return_indices=True))
            row, column = nearest[:, rows[enclosed], columns[enclosed]]
            around[enclosed, 0], live[enclosed, 0] = row * self._width + column, True
        # The sources of target k are sources[starts[k] : starts[k + 1]].
        self._sources = around[live]
        self._starts = np.concatenate([[0], np.cumsum(live.sum(axis=1))])

    def fill(self, images: Stack, dark: NDArray, open_beam: NDArray | None = None, floor: float = 0) -> Stack:
        """Return the images less the dark field, with dead pixels filled. With no beam, they are depths."""
        beam, width = None if open_beam is None else open_beam.reshape(-1), self._width

        def read(views: slice, rows: slice, columns: slice) -> NDArray:
            first, last = np.searchsorted(self._targets, (rows.start * width, rows.stop * width))
            targets, starts = self._targets[first:last], self._starts[first : last + 1]
            sources = self._sources[starts[0] : starts[-1]]
            top = int(sources.min(initial=rows.start * width)) // width
            band = slice(top, int(sources.max(initial=rows.stop * width - 1)) // width + 1)
            with np.errstate(invalid="ignore"):
                counts = np.subtract(images.part(views, band, ALL), dark[band], dtype=np.float32, order="C")
            for image in counts.reshape(len(counts), -1) if targets.size else ():
                near = image[sources - top * width]
                depths = near if beam is None else counts_to_depths(near, beam[sources], floor=floor)
                means = np.add.reduceat(depths, starts[:-1] - starts[0], dtype=np.float64) / np.diff(starts)
                image[targets - top * width] = means if beam is None else beam[targets] * np.exp(-means)
            return take(counts, slice(rows.start - top, rows.stop - top, rows.step), columns)

        return replace(images, read=read, dtype=np.dtype(np.float32))


def _assume_pixels(images: Stack, sample: _Sample, turning: bool) -> str:
    if images.dtype.kind != "f" or np.percentile(sample.values, 99) > _DEEPEST:
        note("the values are read as counts, with bone dark; if they are not, give `pixels`")
        return "counts"
    if turning and images.shape[2] >= 8 and sample.looks_like_transmission():
        raise ContractError(
            "its values are near 1 at the sides and lower between, like transmission; give `flat` as 1 "
            "if so, or else `pixels` as 'depth'"
        )
    note("the values are read as optical depth, with bone bright; if they are not, give `pixels`")
    return "depth"


def _find_beams(
    sample: _Sample, flat: Reference | None, dark: NDArray, count: int, doses: NDArray | None
) -> tuple[NDArray, NDArray]:
    """Return the flat fields less the dark, and how much of each is in each projection's open beam."""
    if flat is not None:
        beams = [broadcast_reference("flat", image, dark.shape) - dark for image in flat.images]
        return np.array(beams, order="C"), flat.mix(count, doses)
    # A few hot pixels should not set the level.
    level = float(np.nanpercentile(sample.values, 99.9, method="higher"))
    note(f"the open beam is taken to be {level:g}, the brightest level; if not, give `flat`")
    shares = np.ones(count) if doses is None else doses / doses.max()
    return np.full((1, *dark.shape), level, np.float32), shares[:, None]


def _follow_beam(beams: NDArray, shares: NDArray, mean: NDArray) -> Images:
    """Return the open beam of each view; or the `mean` of them, if they hardly differ from it."""
    # Single pixels differ by their noise.
    block = [min(size, 16) for size in mean.shape]
    coarse = (bin_pixels(beams, *block) / bin_pixels(mean, *block)).reshape(len(beams), -1).astype(np.float64)
    changes = shares - shares.mean(axis=0)
    if ((changes @ (coarse @ coarse.T / coarse.shape[1])) * changes).sum(axis=1).max() < _STEADY**2:
        return mean

    def read(views: slice, *window: slice) -> NDArray:
        parts = (
            [np.float32(row[k]) * beams[k][window] for k in np.flatnonzero(row)] for row in shares[views]
        )
        return np.array([sum(part[1:], part[0]) for part in parts])

    return Stack((len(shares), *mean.shape), read, reads_whole_images=False)


def _find_dead(
    sample: _Sample, beam: NDArray, dark: NDArray, turning: bool
) -> tuple[NDArray[np.bool_], float]:
    """Return the dead pixels, and the open beam's usual level."""
    lit = np.isfinite(beam) & (beam > 0) & np.isfinite(dark)
    if not lit.any():
        raise ContractError(
            "the open beam is no brighter than the dark field: a blank image, or flat and dark swapped?"
        )
    usual = float(np.percentile(beam[lit], 75, overwrite_input=True))
    dead = ~lit | (beam < _DEAD * usual)
    if turning and sample.count >= VIEWS_TO_JUDGE:
        dead |= sample.zero_counts == sample.count
    if dead.all():
        raise ContractError("no pixel is brighter than the dark field")
    return dead, usual


def _report_starvation(counts: Stack) -> Stack:
    """Return counts that warn, once, when a pixel without any is read."""
    reported = False

    def read(views: slice, rows: slice, columns: slice) -> NDArray:
        nonlocal reported
        block = counts.read(views, rows, columns)
        if not reported and block.min() <= 0:
            reported, view = True, range(len(counts))[views][block.min(axis=(1, 2)).argmin()]
            warn(InputNotice(f"view {view} has pixels with no counts, whose depth is capped"))
        return block

    return replace(counts, read=read)


def convert(
    values: Images,
    pixels: str | None,
    flat: Reference | None,
    dark: NDArray | None,
    *,
    doses: NDArray | None = None,
    bad_pixels: NDArray[np.bool_] | None = None,
    shuttered: NDArray[np.bool_] | None = None,
    weights: Images | None = None,
    sampled: NDArray | None = None,
    every: int = 1,
    binning: tuple[int, int] = (1, 1),
) -> Scan:
    """Return stored values as a scan that is read on demand, and has no views yet.

    Args:
        values: (images, rows, columns).
        pixels: What the values are, or None to tell from them.
        flat: By default the brightest level.
        dark: One number or one image. By default zero.
        doses: What each image was exposed to.
        bad_pixels: (rows, columns), True at those that are to be taken for dead.
        shuttered: Likewise, those that their reader has filled in.
        weights: Shaped like `values`, which need not be finite where these are 0.
        sampled: For an object that turns, the indices of the images that the decisions rest on. A pixel that
            never counts is then dead, and not just collimated.
        every: Keep every so many images.
        binning: How many (rows, columns) of stored pixels make one pixel of the result.
    """
    if flat is not None or dark is not None:
        if pixels not in (None, "counts"):
            raise ContractError(
                f"flat and dark fields correct counts, but the values are {pixels!r}; check `pixels`"
            )
        pixels = "counts"
    if bad_pixels is not None and weights is None:
        weights = np.broadcast_to(~bad_pixels, values.shape)
    stored, turning = require_finite(Stack.of(values), weights, _NOT_FINITE), sampled is not None
    offset = broadcast_reference("dark", dark, stored.shape[1:])
    with np.errstate(invalid="ignore", over="ignore"):
        sample = _Sample(stored if sampled is None else stored.select(sampled), offset)
        pixels = pixels or _assume_pixels(stored, sample, turning)
        images = replace(stored, fingerprint=f"{stored.fingerprint} {pixels} {sample.digest.hexdigest()}")
        images = images.select(slice(None, None, every))
        if pixels != "counts":
            filled = images if bad_pixels is None else _DeadPixels(bad_pixels).fill(images, offset)
            depths = _scale(filled.bin(*binning), pixels, sample)
            return Scan(depths, (), mask=_mask(binning, len(depths), bad_pixels, shuttered))
        beams, shares = _find_beams(sample, flat, offset, len(stored), doses)
        shares = shares[::every]
        beam = np.tensordot(shares.mean(axis=0), beams, 1).astype(np.float32)
        dead, usual = _find_dead(sample, beam, offset, turning)
        dead |= bad_pixels is not None and bad_pixels
        levels = beams.mean(axis=(1, 2), where=~dead, dtype=np.float64)
        beam[dead], beams[:, dead] = usual, (usual * levels / (shares.mean(axis=0) @ levels))[:, None]
    floor = float(default_floor(usual))
    # A binned pixel counts the photons of all its parts. Transmission has none, and stays near 1.
    add = floor == default_floor(math.inf)
    lazy = _DeadPixels(dead).fill(images, offset, beam, floor).bin(*binning, add=add)
    beams = bin_pixels(np.maximum(beams, 1e-3 * _DEAD * usual), *binning, add=add)
    open_beam = _follow_beam(beams, shares, bin_pixels(beam, *binning, add=add))
    if starved := int(sample.zero_counts.sum(where=~dead, dtype=np.int64)):
        where = "" if sample.count == len(stored) else f" in a sample of {sample.count} views"
        cap = np.log(usual / floor)
        note(f"{starved:,} values{where} have no counts; their depth is capped at about {cap:.1f}")
    if dead.any():
        note(f"{np.count_nonzero(dead):,} dead pixels were filled in from their neighbours")

    def to_depths(counts: NDArray, beams: NDArray) -> NDArray:
        if stored.dtype.kind == "f":
            return counts_to_depths(counts, beams if open_beam.ndim == 3 else beams[0], floor=floor)
        # A fraction of a count is only what an averaged dark field leaves over. Nothing can overflow.
        raised = np.maximum(counts, np.float32(floor))
        return np.log(np.divide(beams, raised, out=raised), out=raised)

    counts = lazy if starved else _report_starvation(lazy)
    depths = map_images(
        to_depths, counts, open_beam if open_beam.ndim == 3 else np.broadcast_to(open_beam, lazy.shape)
    )
    if isinstance(open_beam, Stack):
        open_beam = replace(open_beam, fingerprint=f"open beam of {counts.fingerprint}")
    return Scan(
        replace(depths, fingerprint=f"depths of {counts.fingerprint}"),
        (),
        counts,
        open_beam,
        dark=None if dark is None else bin_pixels(offset, *binning, add=add),
        mask=_mask(binning, len(counts), dead, shuttered),
    )


def _mask(binning: tuple[int, int], count: int, *kinds: NDArray[np.bool_] | None) -> NDArray | None:
    """Return a scan's mask for the stored pixels that were filled in. A bin is measured if most of it was."""
    filled = np.any([pixels for pixels in kinds if pixels is not None], axis=0)
    if not filled.any():
        return None
    measured = bin_pixels(filled, *binning) < 0.5
    return np.broadcast_to(measured, (count, *measured.shape))


def convert_to_depths(
    values: NDArray, pixels: str | None, flat: NDArray | None, dark: NDArray | None
) -> NDArray:
    """Convert the (frames, rows, columns) of a radiograph, as `convert` does."""
    return convert(values, pixels, Reference.of(flat), dark).depths[:]


def _scale(images: Stack, pixels: str, sample: _Sample) -> Stack:
    if pixels == "depth":
        return images
    note("the values give optical depth only up to a scale and an offset; it was scaled from 0 to 1")
    low, high = np.float32(sample.lowest), np.float32(sample.highest)
    span = high - low or np.float32(1)
    scaled = map_images(
        lambda block: (high - block if pixels == "log_counts" else block - low) / span, images
    )
    return replace(scaled, fingerprint=images.fingerprint)
