"""From a detector's values to optical depth, a block at a time.

What holds for all the images is decided once, from a sample of them. A depth then depends only on its own
pixel and, if that is dead, on its neighbours, so it is the same however the images are cut into blocks.
"""

from __future__ import annotations

import math
import warnings
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from dpt._counts import counts_to_depths, default_floor
from dpt.contracts import ContractError
from dpt.io._images.image_stacks import ImageStack, Indices

Images = NDArray[np.float32]

# No detector measures a beam weakened by e^30, so larger values are not depths.
_DEEPEST = 30.0
# A pixel is dead if its signal in the open beam is less than this share of the usual one.
_DEAD = 0.01
# Fewer views could all be blocked at one pixel by the object itself.
VIEWS_TO_JUDGE = 8
_SAMPLED_VALUES = 2**20


def _read_finite(images: ImageStack, indices: Indices, rows: slice) -> NDArray:
    values, largest = images.read(indices, rows), float(np.finfo(np.float32).max)
    if values.dtype.kind == "f" and not -largest <= float(values.min()) <= float(values.max()) <= largest:
        image, row, column = np.argwhere(~(np.abs(values, dtype=np.float64) <= largest))[0]
        raise ContractError(
            f"view {indices[image]} holds {values[image, row, column]} at row {rows.start + row}, "
            f"column {column}; finite values are needed"
        )
    return values


def _broadcast_reference(name: str, image: NDArray, size: tuple[int, ...]) -> Images:
    if image.ndim and image.shape != size:
        raise ContractError(f"{name} has images of {image.shape}, but the projections have {size}")
    return np.broadcast_to(image.astype(np.float32, copy=False), size)


class _Sample:
    """What one pass over some of the images shows.

    Attributes:
        values: About a million values, less the dark field.
        sides: Those of the first and the last column.
        zero_counts: (rows, columns), in how many images each pixel is no brighter than the dark field.
    """

    def __init__(self, images: ImageStack, indices: Indices, dark: Images) -> None:
        stride = (len(indices) * math.prod(images.shape[1:]) // _SAMPLED_VALUES) | 1
        self.count, self.lowest, self.highest = len(indices), math.inf, -math.inf
        self.zero_counts = np.zeros(images.shape[1:], np.min_scalar_type(len(indices)))
        values, sides = [], []
        for chosen, rows in images.split(len(indices), images.shape[1]):
            block = np.subtract(_read_finite(images, indices[chosen], rows), dark[rows], dtype=np.float32)
            values.append(block.reshape(-1)[::stride].copy())
            sides.append(block[..., (0, -1)].ravel())
            self.zero_counts[rows] += (block <= 0).sum(axis=0, dtype=self.zero_counts.dtype)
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

    def _find(self, rows: slice) -> tuple[NDArray, NDArray, NDArray]:
        first, last = np.searchsorted(self._targets, (rows.start * self._width, rows.stop * self._width))
        starts = self._starts[first : last + 1]
        return self._targets[first:last], self._sources[starts[0] : starts[-1]], starts - starts[0]

    def widen(self, rows: slice) -> slice:
        """Return `rows` together with those that their dead pixels are filled from."""
        source_rows = self._find(rows)[1] // self._width
        first, last = source_rows.min(initial=rows.start), source_rows.max(initial=rows.stop - 1)
        return slice(int(first), int(last) + 1)

    def fill(self, counts: Images, rows: slice, open_beam: Images, floor: float) -> None:
        """Fill the dead pixels of `rows`, in `counts` that hold `widen(rows)`."""
        targets, sources, starts = self._find(rows)
        if not targets.size:
            return
        first, beam = self.widen(rows).start * self._width, open_beam.reshape(-1)
        for image in counts.reshape(len(counts), -1):
            depths = counts_to_depths(image[sources - first], beam[sources], floor=floor)
            means = np.add.reduceat(depths, starts[:-1], dtype=np.float64) / np.diff(starts)
            image[targets - first] = beam[targets] * np.exp(-means)


class Conversion:
    """Reads images as optical depth.

    Args:
        images: The stored values.
        sampled: The indices of the images that the decisions rest on.
        pixels: What the values are, or None to tell from them.
        flat: One number or one image. By default the brightest level.
        dark: Likewise. By default zero.
        notices: Gains what was assumed.
        turning: Whether the object turns, so that a pixel that never counts is dead and not just collimated.
        binning: How many (rows, columns) of stored pixels make one pixel of the result.

    Attributes:
        size: The result's (rows, columns).
        open_beam: The flat field less the dark field, of that size; None if the values are not counts.
    """

    def __init__(
        self,
        images: ImageStack,
        sampled: Indices,
        pixels: str | None,
        flat: NDArray | None,
        dark: NDArray | None,
        notices: list[str],
        *,
        turning: bool = False,
        binning: tuple[int, int] = (1, 1),
    ) -> None:
        stored_size = images.shape[1:]
        self.images, self.binning = images, binning
        self.size = (stored_size[0] // binning[0], stored_size[1] // binning[1])
        self.open_beam: Images | None = None
        if flat is not None or dark is not None:
            if pixels not in (None, "counts"):
                raise ContractError(
                    f"flat and dark fields correct counts, but the values are {pixels!r}; check `pixels`"
                )
            pixels = "counts"
        self._dark = _broadcast_reference("dark", np.zeros(()) if dark is None else dark, stored_size)
        with np.errstate(invalid="ignore", over="ignore"):
            sample = _Sample(images, sampled, self._dark)
            self._pixels = pixels or self._assume_pixels(sample, turning, notices)
            if self._pixels == "counts":
                self._find_open_beam(sample, flat, turning, notices)
        self._range = np.float32(sample.lowest), np.float32(sample.highest)
        if self._pixels in ("log_counts", "scaled_depth"):
            notices.append(
                "the values give optical depth only up to a scale and an offset; it was scaled from 0 to 1"
            )

    def _assume_pixels(self, sample: _Sample, turning: bool, notices: list[str]) -> str:
        if self.images.dtype.kind != "f" or np.percentile(sample.values, 99) > _DEEPEST:
            notices.append("the values are read as counts, with bone dark; if they are not, give `pixels`")
            return "counts"
        if turning and self.images.shape[2] >= 8 and sample.looks_like_transmission():
            raise ContractError(
                "its values are near 1 at the sides and lower between, like transmission; give `flat` as 1 "
                "if so, or else `pixels` as 'depth'"
            )
        notices.append(
            "the values are read as optical depth, with bone bright; if they are not, give `pixels`"
        )
        return "depth"

    def _find_open_beam(
        self, sample: _Sample, flat: NDArray | None, turning: bool, notices: list[str]
    ) -> None:
        if flat is None:
            # A few hot pixels should not set the level.
            level = float(np.nanpercentile(sample.values, 99.9, method="higher"))
            notices.append(
                f"the open beam is taken to be {level:g}, the brightest level; if not, give `flat`"
            )
            beam = np.full(self._dark.shape, level, np.float32)
        else:
            beam = np.subtract(_broadcast_reference("flat", flat, self._dark.shape), self._dark, order="C")
        lit = np.isfinite(beam) & (beam > 0) & np.isfinite(self._dark)
        if not lit.any():
            raise ContractError(
                "the open beam is no brighter than the dark field: a blank image, or flat and dark swapped?"
            )
        usual = float(np.percentile(beam[lit], 75, overwrite_input=True))
        self._dead = ~lit | (beam < _DEAD * usual)
        if turning and sample.count >= VIEWS_TO_JUDGE:
            self._dead |= sample.zero_counts == sample.count
        if self._dead.all():
            raise ContractError("no pixel is brighter than the dark field")
        beam[self._dead] = usual
        self._floor = float(default_floor(usual))
        # A binned pixel counts the photons of all its parts. Transmission has none, and stays near 1.
        self._bins_add = self._floor == default_floor(math.inf)
        self._stored_beam, self.open_beam = beam, self._bin(beam[None], self._bins_add)[0]

        starved = int(sample.zero_counts.sum(where=~self._dead, dtype=np.int64))
        self._starvation_reported = starved > 0
        if starved:
            where = "" if sample.count == len(self.images) else f" in a sample of {sample.count} views"
            cap = np.log(usual / self._floor)
            notices.append(
                f"{starved:,} values{where} have no counts; their depth is capped at about {cap:.1f}"
            )
        if dead_count := np.count_nonzero(self._dead):
            notices.append(f"{dead_count:,} dead pixels were filled in from their neighbours")

    @cached_property
    def _dead_pixels(self) -> _DeadPixels:
        return _DeadPixels(self._dead)

    def _bin(self, values: Images, add: bool) -> Images:
        """Add or average the pixels of each bin, in an order that does not depend on the block's shape."""
        down, across = self.binning
        if self.binning == (1, 1):
            return values
        values = values[:, : values.shape[1] // down * down, : self.size[1] * across]
        for axis, factor in ((1, down), (2, across)):
            parts = [values.swapaxes(0, axis)[first::factor].swapaxes(0, axis) for first in range(factor)]
            values = parts[0].copy()
            for part in parts[1:]:
                values += part
        return values if add else values / np.float32(down * across)

    def _stored_rows(self, rows: slice) -> slice:
        return slice(rows.start * self.binning[0], rows.stop * self.binning[0])

    def read_counts(self, indices: Indices, rows: slice) -> Images:
        """Return a block of the values less the dark field, none negative. They must be counts."""
        wanted = self._stored_rows(rows)
        needed = self._dead_pixels.widen(wanted)
        values = _read_finite(self.images, indices, needed)
        with np.errstate(invalid="ignore"):
            counts = np.subtract(values, self._dark[needed], dtype=np.float32, order="C")
        self._dead_pixels.fill(counts, wanted, self._stored_beam, self._floor)
        counts = self._bin(
            counts[:, wanted.start - needed.start : wanted.stop - needed.start], self._bins_add
        )
        if not self._starvation_reported and counts.min() <= 0:
            self._starvation_reported = True
            view = indices[counts.min(axis=(1, 2)).argmin()]
            warnings.warn(f"view {view} has pixels with no counts, whose depth is capped", stacklevel=2)
        return np.maximum(counts, 0, out=counts)

    def convert_counts(self, counts: Images, rows: slice) -> Images:
        """Turn a block from `read_counts` into depths, in place."""
        assert self.open_beam is not None
        if self.images.dtype.kind != "f":
            # A fraction of a count is only what an averaged dark field leaves over.
            np.maximum(counts, self._floor, out=counts)
        return counts_to_depths(counts, self.open_beam[rows], floor=self._floor, out=counts)

    def read_depths(self, indices: Indices, rows: slice) -> Images:
        """Return a block of optical depths. `rows` counts binned rows, and has its start and stop set."""
        if self.open_beam is not None:
            return self.convert_counts(self.read_counts(indices, rows), rows)
        values = _read_finite(self.images, indices, self._stored_rows(rows))
        depths = self._bin(values.astype(np.float32, copy=False), add=False)
        if self._pixels == "depth":
            return depths
        low, high = self._range
        shifted = high - depths if self._pixels == "log_counts" else depths - low
        return shifted / (high - low or np.float32(1))
