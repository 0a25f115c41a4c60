"""NumPy's .npy, whose header is checked before memory is taken. Nothing is unpickled."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from dpt.contracts import ContractError
from dpt.io._common.shapes import check_byte_count

_Shape = tuple[int, ...]


def npy_header(file: IO[bytes]) -> tuple[_Shape, bool, np.dtype]:
    """Return the shape, whether it is in Fortran's order, and the type."""
    first_version = np.lib.format.read_magic(file) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if first_version else np.lib.format.read_array_header_2_0
    try:
        return read(file)
    except ValueError as error:
        raise ContractError("its .npy header is truncated or damaged") from error


def npy_shape(path: Path) -> _Shape:
    with path.open("rb") as file:
        return npy_header(file)[0]


def map_npy(path: Path, notices: list[str], checked: Callable[[_Shape], _Shape] = tuple) -> NDArray:
    """Map a file's real numbers, read-only. `checked` may refuse their shape, or change axes of length 1."""
    with path.open("rb") as file:
        sizes, _, dtype = npy_header(file)
        if dtype.kind not in "biuf":
            raise ContractError(f"its values have type {dtype}; real numbers are needed")
        shape = checked(sizes)
        check_byte_count(path.stat().st_size - file.tell(), math.prod(shape) * dtype.itemsize, notices)
    return np.load(path, mmap_mode="r").reshape(shape)


def read_npy(path: Path, notices: list[str], checked: Callable[[_Shape], _Shape] = tuple) -> NDArray:
    """Return a copy of what `map_npy` maps, in this machine's byte order."""
    mapped = map_npy(path, notices, checked)
    return np.array(mapped, mapped.dtype.newbyteorder("="))
