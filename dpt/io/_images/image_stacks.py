"""Stacks of images that stay in their files until some of their rows are asked for."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from io import BufferedIOBase
from itertools import groupby
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dpt.contracts import ContractError
from dpt.io._common.reading import reading

Indices = NDArray[np.intp]

# Work is done on blocks of about this many pixels, which bounds the memory that it takes.
_BLOCK_PIXELS = 2**21


@dataclass(frozen=True)
class ImageStack:
    """Images of one size.

    Attributes:
        shape: (images, rows, columns).
        dtype: That of the values that `read` returns, in either byte order.
        read: Takes image indices and a slice of rows, with its start and stop set and a step of 1, and
            returns (indices, rows, columns). The caller must not write to the result.
        reads_whole_images: Whether one row of an image costs as much as all of them.
        images_per_chunk: How many images are stored together, and so are best read together.
        in_memory: Whether the images are held in memory after all.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[Indices, slice], NDArray]
    reads_whole_images: bool = False
    images_per_chunk: int = 1
    in_memory: bool = False

    def __len__(self) -> int:
        return self.shape[0]

    def split(self, count: int, rows: int, *, pixels_per_row: int = 0) -> Iterator[tuple[slice, slice]]:
        """Cut a request for `rows` rows of `count` images into blocks, as slices of the two."""
        row_budget = max(_BLOCK_PIXELS // (pixels_per_row or self.shape[2]), 1)
        images = max(row_budget // rows, min(self.images_per_chunk, count))
        height = rows if self.reads_whole_images else max(row_budget // images, 1)
        for first in range(0, count, images):
            for top in range(0, rows, height):
                yield slice(first, min(first + images, count)), slice(top, min(top + height, rows))

    def select(self, indices: Indices) -> ImageStack:
        """Return the stack of the images at `indices`."""
        return replace(
            self,
            shape=(len(indices), *self.shape[1:]),
            read=lambda chosen, rows: self.read(indices[chosen], rows),
        )

    def transpose(self) -> ImageStack:
        """Return the stack whose rows are the columns of this one."""
        count, height, width = self.shape

        def read(indices: Indices, rows: slice) -> NDArray:
            values = np.empty((len(indices), rows.stop - rows.start, height), self.dtype)
            for chosen, stored_rows in self.split(len(indices), height):
                block = self.read(indices[chosen], stored_rows)
                values[chosen, :, stored_rows] = block[..., rows].swapaxes(1, 2)
            return values

        return ImageStack((count, width, height), self.dtype, read, reads_whole_images=True)

    def read_all(self) -> NDArray:
        return self.read(np.arange(len(self)), slice(0, self.shape[1]))

    def average(self) -> NDArray[np.float32]:
        """Return the mean image, or zeros. Images of zeros are left out: writers use them as placeholders."""
        total, used = np.zeros(self.shape[1:]), np.zeros(len(self), bool)
        for chosen, rows in self.split(len(self), self.shape[1]):
            block = self.read(np.arange(chosen.start, chosen.stop), rows)
            total[rows] += block.sum(axis=0, dtype=np.float64)
            used[chosen] |= block.any(axis=(1, 2))
        total /= max(int(used.sum()), 1)
        return total.astype(np.float32)


def stack_array(values: NDArray) -> ImageStack:
    """Wrap (images, rows, columns). A memory map is read as a file, so its pages do not stay resident."""
    if isinstance(values, np.memmap) and values.flags.c_contiguous and values.filename:
        offsets = values.offset + values[0].nbytes * np.arange(len(values))
        return stack_raw_images(Path(values.filename), offsets.tolist(), values.shape[1:], values.dtype)
    return ImageStack(values.shape, values.dtype, lambda indices, rows: values[indices, rows], in_memory=True)


def read_exactly(file: BufferedIOBase, offset: int, target: NDArray) -> None:
    """Fill a contiguous array with the bytes of a binary file from `offset` on."""
    file.seek(offset)
    if file.readinto(target.reshape(-1).view(np.uint8).data) != target.nbytes:
        raise ContractError("it is truncated; has it changed since it was opened?")


def stack_raw_images(
    path: Path, offsets: Sequence[int], size: tuple[int, ...], dtype: np.dtype
) -> ImageStack:
    """Return the uncompressed images of `size` (rows, columns) that start at `offsets` in a file."""
    row_bytes, absolute = size[1] * dtype.itemsize, path.absolute()
    needed, available = max(offsets) + size[0] * row_bytes, path.stat().st_size
    if needed > available:
        raise ContractError(f"it is truncated: its images end at byte {needed:,}, and it has {available:,}")

    def read(indices: Indices, rows: slice) -> NDArray:
        values = np.empty((len(indices), rows.stop - rows.start, size[1]), dtype)
        with reading(path, "an image"), absolute.open("rb") as file:
            for index, image in zip(indices, values, strict=True):
                read_exactly(file, offsets[index] + rows.start * row_bytes, image)
        return values

    return ImageStack((len(offsets), *size), dtype, read)


def join_stacks(stacks: Sequence[ImageStack]) -> ImageStack:
    """Return stacks of one image size, one after another."""
    if len(stacks) == 1:
        return stacks[0]
    starts = np.cumsum([0, *map(len, stacks)])
    dtype = np.result_type(*{stack.dtype for stack in stacks})

    def read(indices: Indices, rows: slice) -> NDArray:
        owners = np.searchsorted(starts, indices, side="right") - 1
        parts = [
            stacks[owner].read(np.array([index for _, index in group]) - starts[owner], rows)
            for owner, group in groupby(zip(owners, indices, strict=True), key=lambda pair: pair[0])
        ]
        return np.concatenate(parts, dtype=dtype)

    whole = any(stack.reads_whole_images for stack in stacks)
    return ImageStack((int(starts[-1]), *stacks[0].shape[1:]), dtype, read, whole)
