"""Stacks of images that are in memory, or are read on demand by views, rows and columns."""

import mmap
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpt._arguments import real_array
from dpt.contracts import ContractError
from dpt.geometry import View

_LARGEST = float(np.finfo(np.float32).max)
# The pixels that are read at a time.
BLOCK_PIXELS = 1 << 21


class LazyImages:
    """A stack of shape (V, rows, columns) that is indexed by slices, and holds no pixels.

    Args:
        read: Takes slices of views, rows and columns, and returns those pixels. Threads may share it.
        fingerprint: Stands for the contents, if the source offers that without being read.
    """

    ndim = 3

    def __init__(
        self,
        shape: tuple[int, ...],
        read: Callable[[slice, slice, slice], NDArray],
        fingerprint: str | None = None,
    ) -> None:
        self.shape, self._read, self.fingerprint = shape, read, fingerprint

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: slice | tuple[slice, ...]) -> NDArray:
        given = index if isinstance(index, tuple) else (index,)
        parts = (*given, *[slice(None)] * (3 - len(given)))
        return self._read(*(slice(*part.indices(size)) for part, size in zip(parts, self.shape, strict=True)))


Images = NDArray | LazyImages


def map_images(function: Callable[..., NDArray], *stacks: Images) -> LazyImages:
    """Return the stack of a function of each pixel of some stacks, which is computed as it is read."""
    return LazyImages(stacks[0].shape, lambda *index: function(*(stack[index] for stack in stacks)))


def split_views(views: range, pixels: int) -> list[slice]:
    """Cut views of so many pixels each into blocks that are small enough to read at once."""
    count = max(BLOCK_PIXELS // pixels, 1)
    blocks = (views[first : first + count] for first in range(0, len(views), count))
    return [slice(block.start, block[-1] + 1, block.step) for block in blocks]


def is_masked(values: object) -> bool:
    return any(map(np.ma.is_masked, values if isinstance(values, list | tuple) else [values]))


def check_real(name: str, values: ArrayLike | None) -> NDArray:
    if is_masked(values):
        raise ContractError(
            f"{name} has masked values, which cannot be left out here; fill them first, as with "
            "numpy.ma.filled. The iterative methods do leave out masked depths and counts"
        )
    return real_array(name, values)


def _check_finite(name: str, block: NDArray, views: range, rows: range, columns: range) -> None:
    for view, image in zip(views, block if block.dtype.kind == "f" else (), strict=False):
        if not (float(image.min()) >= -_LARGEST and float(image.max()) <= _LARGEST):
            row, column = np.argwhere(~(np.abs(image, dtype=np.float64) <= _LARGEST))[0]
            raise ContractError(
                f"{name} holds {image[row, column]} in view {view}, at row {rows[row]} and column "
                f"{columns[column]}; finite numbers are needed"
            )


def is_on_demand(images: Any) -> bool:
    """Whether `images` is a stack on disk: an open scan's, a memory map, or an array of h5py or zarr."""
    in_memory = isinstance(images, np.ndarray) and not isinstance(images, np.memmap)
    dtype = getattr(images, "dtype", None)
    is_stack = isinstance(dtype, np.dtype) and dtype.kind in "iuf" and len(getattr(images, "shape", ())) == 3
    return is_stack and not in_memory and hasattr(images, "__getitem__")


def read_on_demand(name: str, source: Any) -> LazyImages:
    # Pages of a file that stay mapped would count as memory that the process holds.
    mapping = getattr(source, "_mmap", None) if getattr(source, "mode", "c") != "c" else None

    def read(*index: slice) -> NDArray:
        block = check_real(name, source[index])
        if mapping is not None and hasattr(mmap, "MADV_DONTNEED"):
            block = block.copy()
            mapping.madvise(mmap.MADV_DONTNEED)
        return block

    return LazyImages(tuple(source.shape), read, getattr(source, "fingerprint", None))


def check_images(
    name: str, images: ArrayLike | LazyImages | None, views: Sequence[View], weights: Images | None = None
) -> Images:
    """Return (V, rows, columns) finite numbers, one image per view, without copying them.

    A stack on disk is not read now. Its values are checked whenever they are. Pixels of
    no weight are read as 0, whatever they hold.
    """
    shape = views[0].shape
    stack: Images
    if isinstance(images, LazyImages):
        stack = images
    elif is_on_demand(images):
        stack = read_on_demand(name, images)
    else:
        stack = check_real(name, images)
        if stack.shape == shape and len(views) == 1:
            stack = stack[None]
        elif stack.ndim == 2 and shape[0] == 1:
            stack = stack[:, None]
    if stack.ndim != 3:
        raise ContractError(f"{name} has shape {stack.shape}; (views, rows, columns) is needed")
    if len(stack) != len(views):
        raise ContractError(f"{name} holds {len(stack)} images, but the geometry has {len(views)} views")
    if stack.shape[1:] != shape:
        raise ContractError(f"{name} holds images of shape {stack.shape[1:]}, but the views have {shape}")
    if isinstance(stack, np.ndarray) and weights is None:
        _check_finite(name, stack, *map(range, stack.shape))
        return stack

    def read(*index: slice) -> NDArray:
        block = stack[index] if weights is None else np.where(weights[index] > 0, stack[index], 0)
        _check_finite(name, block, *(range(part.start, part.stop, part.step) for part in index))
        return block

    return LazyImages(stack.shape, read, getattr(stack, "fingerprint", None))
