"""Stacks of images that stay in their files until some of their rows are asked for."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from io import BufferedIOBase
from itertools import groupby
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from dpt._scan.stack import Images, Stack, take
from dpt.contracts import ContractError
from dpt.io._common.reading import reading
from dpt.io._common.shapes import stack_shape

# A virtual dataset may have thousands of files. Looking at more than these takes a twentieth of the time.
_FEW_FILES = 16
_Images = TypeVar("_Images", bound=NDArray | Stack)


def stack_rows(
    shape: tuple[int, ...],
    dtype: DTypeLike,
    read_rows: Callable[[range, slice], NDArray],
    *,
    whole: bool = False,
) -> Stack:
    """Return the stack of a reader that takes images and consecutive rows, and gives all their columns.

    `whole` says that it decodes whole images, however few rows are wanted.
    """

    def read(views: slice, rows: slice, columns: slice) -> NDArray:
        block = read_rows(range(shape[0])[views], slice(rows.start, rows.stop, 1))
        return take(block, slice(0, None, rows.step), columns)

    return Stack(shape, read, None, np.dtype(dtype), reads_whole_images=whole)


def stamp(files: Sequence[Path]) -> list[tuple[int, int]]:
    """Return the size of each file and the time of its last change."""
    return [(status.st_size, status.st_mtime_ns) for status in map(os.stat, files)]


def watch(images: _Images, files: Sequence[Path]) -> _Images:
    """Return a stack that refuses to be read once its files have changed. An array is returned as it is."""
    if not isinstance(images, Stack):
        return images
    paths = [path.absolute() for path in files]
    stamps, due = stamp(paths), 0.0

    def read(*index: slice) -> NDArray:
        nonlocal due
        block, start = images.read(*index), time.perf_counter()
        if len(paths) > _FEW_FILES and start < due:
            return block
        for path, then, now in zip(files, stamps, stamp(paths), strict=True):
            if then != now:
                raise ContractError(
                    f"{path} changed while the scan was open; start again once it is complete"
                )
        due = start + 20 * (time.perf_counter() - start)
        return block

    return replace(images, read=read)


def unmap(values: NDArray) -> Images:
    """Return images as (images, rows, columns): a map as a stack, so that its pages do not stay resident."""
    values = values.reshape(stack_shape(values.shape, values.dtype))
    if isinstance(values, np.memmap) and values.flags.c_contiguous and values.filename:
        offsets = values.offset + values[0].nbytes * np.arange(len(values))
        return stack_raw_images(Path(values.filename), offsets.tolist(), values.shape[1:], values.dtype)
    return values


def read_exactly(file: BufferedIOBase, offset: int, target: NDArray) -> None:
    """Fill a contiguous array with the bytes of a binary file from `offset` on."""
    file.seek(offset)
    if file.readinto(target.reshape(-1).view(np.uint8).data) != target.nbytes:
        raise ContractError("it is truncated; has it changed since it was opened?")


def stack_raw_images(path: Path, offsets: Sequence[int], size: tuple[int, ...], dtype: np.dtype) -> Stack:
    """Return the uncompressed images of `size` (rows, columns) that start at `offsets` in a file."""
    row_bytes, absolute = size[1] * dtype.itemsize, path.absolute()
    needed, available = max(offsets) + size[0] * row_bytes, path.stat().st_size
    if needed > available:
        raise ContractError(f"it is truncated: its images end at byte {needed:,}, and it has {available:,}")

    def read(indices: range, rows: slice) -> NDArray:
        values = np.empty((len(indices), rows.stop - rows.start, size[1]), dtype)
        with reading(path, "an image"), absolute.open("rb") as file:
            for index, image in zip(indices, values, strict=True):
                read_exactly(file, offsets[index] + rows.start * row_bytes, image)
        return values

    return stack_rows((len(offsets), *size), dtype, read)


def join_stacks(parts: Sequence[Images]) -> Images:
    """Return stacks of one image size, one after another."""
    if len(parts) == 1:
        return parts[0]
    stacks, starts = [Stack.of(part) for part in parts], np.cumsum([0, *map(len, parts)])
    dtype = np.result_type(*{stack.dtype for stack in stacks})

    def read(indices: range, rows: slice) -> NDArray:
        blocks, owners = [], np.searchsorted(starts, indices, side="right") - 1
        for owner, group in groupby(zip(owners, indices, strict=True), key=lambda pair: pair[0]):
            own = [int(index - starts[owner]) for _, index in group]
            blocks.append(stacks[owner].read(slice(own[0], own[-1] + 1, indices.step), rows, columns))
        return np.concatenate(blocks, dtype=dtype)

    whole, columns = any(stack.reads_whole_images for stack in stacks), slice(0, stacks[0].shape[2], 1)
    return stack_rows((int(starts[-1]), *stacks[0].shape[1:]), dtype, read, whole=whole)
