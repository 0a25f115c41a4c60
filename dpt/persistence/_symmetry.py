"""The line between asymmetry at rounding level and real asymmetry.

Distances are often roots of |x|^2 + |y|^2 - 2 x.y, whose rounding error is a share of the largest square
and not of the entry itself. So the test is |a^2 - b^2| <= tolerance * largest^2.
"""

import math

import numpy as np
from numpy.typing import NDArray

from dpt._reference.persistence import asymmetry
from dpt.contracts import ContractError

# About 800 units in the last place of FP32. The 16-bit types hold FP32 results rounded once or twice more.
TOLERANCE = {"float64": 1e-10, "float32": 1e-4, "float16": 2.0**-8, "bfloat16": 2.0**-5}


def find_suspects(asymmetries: NDArray, rounding: str) -> list[int]:
    """Return the matrices that are not cleared by the ratios, (B,), of the kernels' two measures."""
    return (asymmetries > math.sqrt(TOLERANCE[rounding])).nonzero()[0].tolist()


def require_symmetric(name: str, item: int, matrix: NDArray, rounding: str) -> None:
    """Raise `ContractError` for the first NaN off the diagonal, or for the worst pair if it is too far."""
    values = matrix.copy()
    np.fill_diagonal(values, 0)
    if np.isnan(values).any():
        i, j = np.argwhere(np.isnan(values))[0]
        raise ContractError(f"{name}[{item}, {i}, {j}] is NaN; numbers or infinities are needed")
    with np.errstate(over="ignore"):
        if rounding == "float64" and np.array_equal(values, values.astype(np.float32)):
            rounding = "float32"  # computed in FP32, then widened
    gaps = asymmetry(values)
    largest = np.abs(values[np.isfinite(values)]).max()
    if gaps.max() > math.sqrt(TOLERANCE[rounding]) * float(largest):
        i, j = np.unravel_index(gaps.argmax(), gaps.shape)
        raise ContractError(
            f"{name}[{item}, {i}, {j}] is {values[i, j]!s} but {name}[{item}, {j}, {i}] is {values[j, i]!s}, "
            "an asymmetry beyond rounding; a symmetric matrix is needed, such as (D + D.mT) / 2"
        )
