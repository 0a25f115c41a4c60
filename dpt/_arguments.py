"""Checks that turn a caller's numbers into plain values, or say what is wrong with them."""

import math
import reprlib
from collections.abc import Iterable
from numbers import Integral
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpt._limits import MAX_ELEMENTS
from dpt.contracts import ContractError

Floats = NDArray[np.float64]
_Kind = TypeVar("_Kind")
_Option = TypeVar("_Option", bound=str)


def ceil_div(count: int, size: int) -> int:
    """Return how many groups of `size` it takes to hold `count` items."""
    return (count + size - 1) // size


def real_array(name: str, value: object, *, booleans: bool = False) -> NDArray:
    """Return `value` as an array of its own integer or float type, or of `booleans` where they count."""
    try:
        array = np.asarray(value)
    # torch raises RuntimeError for a tensor that requires a gradient.
    except (TypeError, ValueError, RuntimeError) as error:
        fault = f"is a {type(value).__name__} that NumPy cannot convert"
        raise ContractError(f"{name} {fault}; an array of real numbers is needed") from error
    if array.dtype.kind not in ("biuf" if booleans else "iuf"):
        fault = f"has type {array.dtype}" if isinstance(value, np.ndarray) else f"is {reprlib.repr(value)}"
        raise ContractError(f"{name} {fault}; real numbers are needed")
    return array


def finite_array(name: str, value: ArrayLike, *shapes: tuple[int, ...]) -> Floats:
    """Return `value` as an FP64 array of one of `shapes` (any shape when none is given)."""
    array = real_array(name, value).astype(np.float64)
    if shapes and array.shape not in shapes:
        needed = " or ".join(f"shape {shape}" if shape else "one number" for shape in shapes)
        raise ContractError(f"{name} has shape {array.shape}; {needed} is needed")
    if not np.isfinite(array).all():
        raise ContractError(f"{name} holds {array[~np.isfinite(array)][0]}; finite numbers are needed")
    return array


def finite_tuple(name: str, value: ArrayLike, length: int) -> tuple[float, ...]:
    return tuple(finite_array(name, value, (length,)).tolist())


def positive_tuple(name: str, value: ArrayLike, length: int) -> tuple[float, ...]:
    numbers = finite_tuple(name, value, length)
    if min(numbers) <= 0:
        raise ContractError(f"{name} is {numbers}; positive numbers are needed")
    return numbers


def finite_number(name: str, value: float) -> float:
    return float(finite_array(name, value, ()))


def positive_number(name: str, value: float) -> float:
    if finite_number(name, value) <= 0:
        raise ContractError(f"{name} is {value}; a positive number is needed")
    return float(value)


def whole_number(name: str, value: object, *, least: int = 1, most: int = MAX_ELEMENTS) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        raise ContractError(f"{name} is {value!r}; a whole number from {least} to {most:,} is needed")
    return int(value)


def checked_shape(name: str, value: Iterable[int], axes: tuple[str, ...], elements: str) -> tuple[int, ...]:
    """Return a shape with one positive size for each of `axes`, whose product kernels can index."""
    sizes = tuple(value) if isinstance(value, Iterable) else ()
    if len(sizes) != len(axes):
        raise ContractError(f"{name} is {value!r}; ({', '.join(axes)}) is needed")
    shape = tuple(whole_number(f"{axis} in {name}", size) for axis, size in zip(axes, sizes, strict=True))
    if math.prod(shape) > MAX_ELEMENTS:
        raise ContractError(
            f"{name} is {shape}, which makes {math.prod(shape):,} {elements}; the limit is {MAX_ELEMENTS:,}"
        )
    return shape


def one_of(name: str, value: object, options: Iterable[_Option]) -> _Option:
    """Return the option that equals `value`; `options` may be a string enumeration."""
    known = list(options)
    for option in known:
        if isinstance(value, str) and option == value:
            return option
    raise ContractError(f"{name} is {value!r}; one of {', '.join(repr(str(o)) for o in known)} is needed")


def instance_of(name: str, value: object, kind: type[_Kind], needed: str = "") -> _Kind:
    """Return `value` if it is a `kind`. `needed` is what the message calls that, by default its name."""
    if not isinstance(value, kind):
        raise ContractError(f"{name} is a {type(value).__name__}; a {needed or kind.__name__} is needed")
    return value


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ContractError(f"{name} is {value!r}; True or False is needed")
    return bool(value)
