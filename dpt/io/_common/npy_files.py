"""NumPy's .npy, whose header is checked before memory is taken. Nothing is unpickled."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from dpt.contracts import ContractError
from dpt.io._common.voxel_bytes import read_voxels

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


def read_npy(path: Path, notices: list[str], checked: Callable[[_Shape], _Shape] = tuple) -> NDArray:
    """Return a file's real numbers. `checked` may refuse their shape, or add and drop axes of length one."""
    with path.open("rb") as file:
        sizes, fortran_order, dtype = npy_header(file)
        if dtype.kind not in "biuf":
            raise ContractError(f"its values have type {dtype}; real numbers are needed")
        shape = checked(sizes)
        values = read_voxels(file, dtype, math.prod(shape), "raw", notices)
    return values.reshape(shape, order="F" if fortran_order else "C")
