"""The sizes that files claim, checked against dpt's limits before memory is taken."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from dpt._arguments import checked_shape
from dpt._limits import Limit
from dpt.contracts import ContractError

# An editor or a transfer may add a line end.
HARMLESS_SURPLUS = 2


def check_byte_count(found: int, needed: int, notices: list[str]) -> None:
    """Refuse fewer bytes of voxels than a header describes, and add a notice if there are more."""
    if found < needed:
        raise ContractError(
            f"it is truncated: the header describes {needed:,} bytes of voxels, and {max(found, 0):,} follow"
        )
    surplus = "more bytes follow the voxels than the header describes; check its sizes and type"
    if found > needed + HARMLESS_SURPLUS and surplus not in notices:
        notices.append(surplus)


def without_spare_axes(sizes: tuple[int, ...]) -> tuple[int, ...]:
    """Drop axes of length one, the slowest first, until three are left."""
    while len(sizes) > 3 and 1 in sizes:
        sizes = sizes[: sizes.index(1)] + sizes[sizes.index(1) + 1 :]
    return sizes


def volume_shape(sizes: Sequence[int], *, limited: bool = True) -> tuple[int, ...]:
    """Return (nz, ny, nx) from a header's sizes, fastest axis first. Axes after the third must be 1.

    Data that are read piece by piece need not be `limited` to 2^31 - 1 values.
    """
    sizes = [int(size) for size in sizes]
    if len(sizes) < 3 or any(size != 1 for size in sizes[3:]):
        listed = " x ".join(map(str, sizes)) or "one number"
        raise ContractError(f"it holds {len(sizes)}D data ({listed}); a 3D volume is needed")
    Limit.SIDE.check(max(sizes), "it")
    if not limited and min(sizes) > 0:
        return tuple(sizes[2::-1])
    return checked_shape("its shape", sizes[2::-1], ("nz", "ny", "nx"), "voxels")


def stack_axes(sizes: tuple[int, ...], dtype: DTypeLike) -> tuple[int, ...]:
    """Return (frames, rows, columns), of any size, from the shape of an array of real numbers."""
    if np.dtype(dtype).kind not in "iuf":
        raise ContractError(f"its values have type {np.dtype(dtype)}; real numbers are needed")
    sizes = without_spare_axes(sizes)
    if len(sizes) not in (2, 3):
        raise ContractError(f"it has shape {sizes}; (rows, columns) or (frames, rows, columns) is needed")
    Limit.SIDE.check(max(sizes[-2:]), "it")
    return (1, *sizes)[-3:]


def stack_shape(sizes: tuple[int, ...], dtype: DTypeLike = np.float32) -> tuple[int, ...]:
    """Return the `stack_axes` of images that are read whole."""
    return checked_shape("its shape", stack_axes(sizes, dtype), ("frames", "rows", "columns"), "pixels")


def check_view_count(count: int) -> None:
    if not 1 <= count <= Limit.VIEWS.most:
        raise ContractError(f"it has {count:,} views; from 1 to {Limit.VIEWS.most:,} are needed")
