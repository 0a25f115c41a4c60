"""The sizes that files claim, checked against dpt's limits before memory is taken."""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import DTypeLike, NDArray

from dpt._arguments import checked_shape
from dpt._limits import Limit
from dpt.contracts import ContractError
from dpt.io._common.reading import note

# An editor or a transfer may add a line end.
HARMLESS_SURPLUS = 2


def check_byte_count(found: int, needed: int) -> None:
    """Refuse fewer bytes of voxels than a header describes, and note if there are more."""
    if found < needed:
        raise ContractError(
            f"it is truncated: the header describes {needed:,} bytes of voxels, and {max(found, 0):,} follow"
        )
    if found > needed + HARMLESS_SURPLUS:
        note("more bytes follow the voxels than the header describes; check its sizes and type")


def without_spare_axes(sizes: tuple[int, ...]) -> tuple[int, ...]:
    """Drop axes of length one, the slowest first, until three are left."""
    while len(sizes) > 3 and 1 in sizes:
        sizes = sizes[: sizes.index(1)] + sizes[sizes.index(1) + 1 :]
    return sizes


def volume_shape(sizes: Iterable[float]) -> tuple[int, ...]:
    """Return (nz, ny, nx), of any product, from a header's sizes, fastest first. Later axes must be 1."""
    sizes = [int(size) if size % 1 == 0 else 0 for size in sizes]
    listed = " x ".join(map(str, sizes)) or "one number"
    if len(sizes) < 3 or set(sizes[3:]) - {1} or min(sizes) < 1:
        raise ContractError(f"it holds {len(sizes)}D data ({listed}); a 3D volume is needed")
    return tuple(Limit.SIDE.check(int(size), "it") for size in sizes[2::-1])


def stack_shape(sizes: tuple[int, ...], dtype: DTypeLike = np.float32) -> tuple[int, ...]:
    """Return (images, rows, columns) from an array's shape. Only each image must keep within the limit."""
    if np.dtype(dtype).kind not in "iuf":
        raise ContractError(f"its values have type {np.dtype(dtype)}; real numbers are needed")
    if len(sizes := without_spare_axes(sizes)) not in (2, 3):
        raise ContractError(f"it has shape {sizes}; (rows, columns) or (frames, rows, columns) is needed")
    count, *size = (1, *sizes)[-3:]
    check_view_count(count)
    Limit.SIDE.check(max(size), "it")
    return (count, *checked_shape("its images' shape", size, ("rows", "columns"), "pixels"))


def turn_upright(images: NDArray, orientation: int) -> NDArray:
    """Return (..., rows, columns) as they are shown, given the Orientation of TIFF 6 and Exif, 1 to 8."""
    if not 2 <= orientation <= 8:
        return images
    note(f"it was turned or flipped as its Orientation tag, {orientation}, says")
    down, across = ((1, 1), (1, -1), (-1, -1), (-1, 1))[(orientation - 1) % 4]
    return (images.swapaxes(-1, -2) if orientation > 4 else images)[..., ::down, ::across]


def check_fits(shape: Iterable[int]) -> None:
    """Refuse values that are too many to be read whole."""
    Limit.VOXELS.check(math.prod(shape), "it")


def check_view_count(count: int) -> None:
    if not 1 <= count <= Limit.VIEWS.most:
        raise ContractError(f"it has {count:,} views; from 1 to {Limit.VIEWS.most:,} are needed")
