"""Stacks of images that are read, or computed, when they are indexed."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from dpt.contracts import ContractError

# Work is done on blocks of about this many pixels, which bounds the memory that it takes.
BLOCK_PIXELS = 1 << 21
ALL = slice(None)


def _as_slice(indices: range) -> slice:
    return slice(indices.start, indices[-1] + 1, indices.step)


def split_views(views: range, pixels: int) -> list[slice]:
    """Cut views of so many pixels each into blocks that are small enough to read at once."""
    count = max(BLOCK_PIXELS // pixels, 1)
    return [_as_slice(views[first : first + count]) for first in range(0, len(views), count)]


def _split_runs(indices: range | NDArray) -> list[range]:
    """Cut indices into rising runs of one step, which files give far faster than a list."""
    if isinstance(indices, range) and indices.step > 0:
        return [indices]
    steps = np.diff(indices)
    step = max(int(np.median(steps)), 1) if steps.size else 1
    return [range(run[0], run[-1] + 1, step) for run in np.split(indices, np.flatnonzero(steps != step) + 1)]


def bin_pixels(
    images: NDArray, down: int, across: int, *, add: bool = False, by: np.ufunc = np.add
) -> NDArray[np.float32]:
    """Average, or add, blocks of pixels of (..., rows, columns). Those that fill no block are dropped.

    The order of the sums does not depend on the array's shape, so a part gives the same values as the whole.
    With `add`, another function than the sum may combine them, such as `numpy.minimum`.
    """
    images = images[..., : images.shape[-2] // down * down, : images.shape[-1] // across * across]
    bands = images[..., ::down, :].astype(np.float32)
    for row in range(1, down):
        by(bands, images[..., row::down, :], out=bands)
    sums = np.ascontiguousarray(bands[..., ::across])
    for column in range(1, across):
        by(sums, bands[..., column::across], out=sums)
    return sums if add else np.divide(sums, down * across, out=sums)


class ScanArray(ABC):
    """(views, rows, columns) values that are read from their files, or computed, when they are indexed.

    It has a `shape` and a `dtype`. It takes integers, slices and at most one list, and returns a new NumPy
    array. A value is the same however it is asked for. Threads may share it. `numpy.asarray` reads it all.
    """

    shape: tuple[int, ...]
    dtype: np.dtype = np.dtype(np.float32)
    ndim = 3

    @abstractmethod
    def __getitem__(self, key: Any) -> NDArray: ...

    @property
    def size(self) -> int:
        """The number of values."""
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[NDArray]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return f"ScanArray(shape={self.shape}, dtype={self.dtype})"

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray:
        if copy is False:
            raise ValueError("a stack is read when it is indexed, which always makes a copy")
        return np.asarray(self[:], dtype)


@dataclass(frozen=True, eq=False, repr=False)
class Stack(ScanArray):
    """A `ScanArray`, with what dpt's own code needs to make one and to derive others from it.

    Attributes:
        read: Takes three rising slices that are not empty and have all their numbers, and returns that block.
        fingerprint: Stands for the contents, if the source offers that without being read.
        reads_whole_images: Whether one row of an image may cost as much as all of them.
        images_per_chunk: How many images are stored together, and so are best read together.
        cost: How many pixels `read` holds for each that it returns.
        function_of: The arguments of `map_images`, if that made it.
    """

    shape: tuple[int, ...]
    read: Callable[[slice, slice, slice], NDArray]
    fingerprint: str | None = None
    dtype: np.dtype = np.dtype(np.float32)  # noqa: RUF009
    _: KW_ONLY
    reads_whole_images: bool = True
    images_per_chunk: int = 1
    cost: int = 1
    function_of: tuple[Callable[..., NDArray], tuple[Images, ...]] | None = None

    @staticmethod
    def of(images: Images) -> Stack:
        """Return an array as a stack, without copying it. A stack is returned as it is."""
        if isinstance(images, Stack):
            return images
        return Stack(images.shape, lambda *index: images[index], None, images.dtype, reads_whole_images=False)

    def __getitem__(self, key: Any) -> NDArray:
        keys = list(key) if isinstance(key, tuple) else [key]
        dots = next((place for place, part in enumerate(keys) if part is Ellipsis), len(keys))
        keys[dots : dots + 1] = [ALL] * (3 - len(keys) + (dots < len(keys)))
        ranks = [None if isinstance(part, slice) else 2 if part is None else np.ndim(part) for part in keys]
        if len(keys) != 3 or sum(filter(None, ranks)) > 1:
            raise IndexError("a stack is indexed by [views, rows, columns]: integers, slices, or one list")
        chosen = [
            range(size)[part] if isinstance(part, slice) else np.atleast_1d(np.arange(size)[part])
            for size, part in zip(self.shape, keys, strict=True)
        ]
        values = self._gather(*chosen)
        values = values if values.flags.owndata and values.flags.c_contiguous else values.copy()
        return values[tuple(0 if rank == 0 else ALL for rank in ranks)] if 0 in ranks else values

    def _gather(self, views: range | NDArray, rows: range | NDArray, columns: range | NDArray) -> NDArray:
        """Return any views, rows and columns, having read them in blocks. It may not be written to."""
        shape = (len(views), len(rows), len(columns))
        if 0 in shape:
            return np.empty(shape, self.dtype)
        if not (isinstance(columns, range) and columns.step > 0):
            return self._gather(views, rows, range(self.shape[2]))[..., columns]
        row_budget = max(BLOCK_PIXELS // (self.cost * self.shape[2]), 1)
        if self.reads_whole_images and not (isinstance(rows, range) and rows.step > 0):
            return self._gather(views, range(min(rows), max(rows) + 1), columns)[:, rows - np.min(rows)]
        spanned = min(len(rows) * getattr(rows, "step", 1), self.shape[1])
        count = max(row_budget // abs(spanned), min(self.images_per_chunk, len(views)))
        height = len(rows) if self.reads_whole_images else max(row_budget // count, 1)
        view_parts, row_parts = (
            [run[first : first + most] for run in _split_runs(indices) for first in range(0, len(run), most)]
            for indices, most in ((views, count), (rows, height))
        )
        if len(view_parts) == len(row_parts) == 1:
            block = self.read(*map(_as_slice, (*view_parts, *row_parts, columns)))
            return block.astype(self.dtype, copy=False)
        values, first = np.empty(shape, self.dtype), 0
        for some in view_parts:
            top = 0
            for band in row_parts:
                block = self.read(*map(_as_slice, (some, band, columns)))
                values[first : first + len(some), top : top + len(band)] = block
                top += len(band)
            first += len(some)
        return values

    def part(self, *index: slice) -> NDArray:
        """Return what three slices choose, without the copy that would let the caller write to it."""
        return self._gather(*(range(size)[part] for size, part in zip(self.shape, index, strict=True)))

    def _derive(self, shape: tuple[int, ...], read: Callable, how: str = "", **changes: Any) -> Stack:
        """Return a stack that is read from this one. It has a fingerprint if `how` says all that it does."""
        fingerprint = f"{self.fingerprint} {how}" if self.fingerprint and how else None
        return replace(self, shape=shape, read=read, fingerprint=fingerprint, function_of=None, **changes)

    def blocks(self) -> Iterator[tuple[slice, NDArray]]:
        """Yield the images a few at a time, each block after the slice of its views."""
        for views in split_views(range(len(self)), math.prod(self.shape[1:])):
            yield views, self[views]

    def load(self) -> NDArray:
        """Read everything, if it fits in memory."""
        import psutil

        needed = self.size * self.dtype.itemsize
        if needed > (room := psutil.virtual_memory().available + psutil.swap_memory().free):
            raise ContractError(
                f"the images need {needed / 1e9:.3g} GB of memory, and {room / 1e9:.3g} GB is free; read "
                "them on demand with dpt.io.open_scan, or give `binning` or `every`"
            )
        return self[:]

    def select(self, views: slice | NDArray = ALL, rows: slice = ALL, columns: slice = ALL) -> Stack:
        """Return the stack of some views, given as a slice or as indices, and some rows and columns."""
        chosen = range(len(self))[views] if isinstance(views, slice) else np.arange(len(self))[views]
        kept = (chosen, range(self.shape[1])[rows], range(self.shape[2])[columns])

        def read(*index: slice) -> NDArray:
            return self._gather(*(indices[part] for indices, part in zip(kept, index, strict=True)))

        return self._derive(
            tuple(map(len, kept)),
            read,
            str([part.tolist() if isinstance(part, np.ndarray) else part for part in kept]),
        )

    def bin(self, down: int, across: int, *, add: bool = False, by: np.ufunc = np.add) -> Stack:
        """Return the FP32 stack of `bin_pixels`."""
        if down == across == 1:
            return replace(
                self, dtype=np.dtype(np.float32), read=lambda *at: np.asarray(self.read(*at), "f4")
            )

        def read(views: slice, rows: slice, columns: slice) -> NDArray:
            window = (slice(part.start * n, part.stop * n) for part, n in ((rows, down), (columns, across)))
            binned = bin_pixels(self.part(views, *window), down, across, add=add, by=by)
            return take(binned, slice(0, None, rows.step), slice(0, None, columns.step))

        shape = (len(self), self.shape[1] // down, self.shape[2] // across)
        changes = {"dtype": np.dtype(np.float32), "cost": self.cost * down * across}
        return self._derive(shape, read, f"bin {down} {across} {add} {by}", **changes)

    def transpose(self) -> Stack:
        """Return the stack whose rows are the columns of this one."""
        count, height, width = self.shape

        def read(views: slice, rows: slice, columns: slice) -> NDArray:
            return self.part(views, columns, rows).swapaxes(1, 2)

        return self._derive((count, width, height), read, "transposed", reads_whole_images=True)

    def map_rows(
        self, change: Callable[[NDArray, slice, slice], NDArray], *, halo: int = 0, widening: int = 0
    ) -> Stack:
        """Return the FP32 stack of `change(block, views, rows)`.

        The block is an FP32 copy that may be overwritten. It has whole rows, and `halo` more of them on each
        side. The result has `widening` more columns. It must not depend on how the stack is cut into blocks.
        """
        count, height, width = self.shape

        def read(views: slice, rows: slice, columns: slice) -> NDArray:
            band = slice(max(rows.start - halo, 0), min(rows.stop + halo, height))
            changed = change(
                np.require(self.part(views, band, ALL), np.float32, ["C", "O", "W"]), views, band
            )
            return take(changed, slice(rows.start - band.start, rows.stop - band.start, rows.step), columns)

        # A change holds a few copies of its block.
        changes = {"dtype": np.dtype(np.float32), "cost": max(self.cost, 4)}
        whole = self.reads_whole_images or halo > 0
        return self._derive((count, height, width + widening), read, "", reads_whole_images=whole, **changes)


Images = NDArray | Stack


def take(block: NDArray, rows: slice, columns: slice) -> NDArray:
    """Return part of a block; or the block itself, so that whoever gets it need not copy it."""
    part = block[:, rows, columns]
    return block if part.shape == block.shape else part


def map_images(function: Callable[..., NDArray], *stacks: Images) -> Stack:
    """Return the FP32 stack of a function of each pixel of some stacks. It must not change its arguments."""
    lazy = [Stack.of(stack) for stack in stacks]

    def read(*index: slice) -> NDArray:
        return function(*(stack.part(*index) for stack in lazy))

    mapped = lazy[0]._derive(lazy[0].shape, read, dtype=np.dtype(np.float32))
    return replace(mapped, function_of=(function, stacks))
