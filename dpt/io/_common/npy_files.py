"""NumPy's .npy, whose header is checked before memory is taken. Nothing is unpickled."""

import math
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from dpt.contracts import ContractError
from dpt.io._common.shapes import check_byte_count


def npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Return the shape, whether it is in Fortran's order, and the type."""
    first_version = np.lib.format.read_magic(file) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if first_version else np.lib.format.read_array_header_2_0
    try:
        return read(file)
    except ValueError as error:
        raise ContractError("its .npy header is truncated or damaged") from error


def npy_shape(path: Path) -> tuple[int, ...]:
    with path.open("rb") as file:
        return npy_header(file)[0]


def map_npy(path: Path) -> NDArray:
    """Map a file's real numbers, read-only."""
    with path.open("rb") as file:
        shape, _, dtype = npy_header(file)
        if dtype.kind not in "biuf":
            raise ContractError(f"its values have type {dtype}; real numbers are needed")
        check_byte_count(path.stat().st_size - file.tell(), math.prod(shape) * dtype.itemsize)
    return np.load(path, mmap_mode="r")
