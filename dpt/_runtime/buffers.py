"""The checks on caller-owned buffers that every call makes before it writes anything."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import warp as wp
from numpy.typing import NDArray

from dpt._arguments import instance_of
from dpt.backends import Precision
from dpt.contracts import ContractError

STORAGE: dict[str, type] = {Precision.FLOAT32: wp.float32, Precision.FLOAT64: wp.float64}


class Buffer(NamedTuple):
    """An argument, with the type and the shapes that it may have."""

    name: str
    array: Any
    dtype: type
    shapes: Sequence[tuple[int, ...]]
    setting: str = ""  # the flag of the spec that makes it active
    signed: bool = True  # whether a checked call accepts negative values
    optional: bool = False  # whether it may be None


class Output(NamedTuple):
    """A buffer, the status for its faults, and whether to add to it. Kernels take them in this order."""

    values: wp.array
    status: wp.array
    accumulate: bool = False


def check_buffers(device: wp.Device, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
    """Check type, dtype, shape, device and contiguity, and that no output overlaps another buffer."""
    for name, array, dtype, shapes, _, _, optional in (*inputs, *outputs):
        if optional and array is None:
            continue
        instance_of(name, array, wp.array, "wp.array")
        if array.dtype is not dtype:
            raise ContractError(f"{name} has dtype {array.dtype.__name__}; {dtype.__name__} is needed")
        if array.shape not in shapes:
            needed = " or ".join(map(str, dict.fromkeys(shapes)))
            raise ContractError(f"{name} has shape {array.shape}; shape {needed} is needed")
        if array.device != device:
            raise ContractError(f"{name} is on device {array.device}; the workspace needs {device}")
        if not array.is_contiguous:
            raise ContractError(f"{name} has strides {array.strides}; a contiguous array is needed")
    for index, output in enumerate(outputs):
        for other in (*inputs, *outputs[index + 1 :]):
            if _overlap(output.array, other.array):
                raise ContractError(f"{output.name} overlaps {other.name}; separate memory is needed")


def byte_size(array: wp.array) -> int:
    return array.size * wp.types.type_size_in_bytes(array.dtype)


def _overlap(first: wp.array | None, second: wp.array | None) -> bool:
    if first is None or second is None or not first.size or not second.size:
        return False
    return first.ptr < second.ptr + byte_size(second) and second.ptr < first.ptr + byte_size(first)


def flat(array: wp.array) -> wp.array:
    """Return a contiguous array as one dimension, sharing its memory."""
    return array if array.ndim == 1 else array.flatten()


def to_device(values: NDArray, device: wp.Device) -> wp.array:
    """Return a flat Warp array of a NumPy array's values. On the CPU it may share their memory."""
    host = np.ascontiguousarray(values)
    # Given the array itself, Warp takes several times as long to work out its layout.
    shared = wp.array(
        ptr=host.ctypes.data, shape=host.size, dtype=wp.dtype_from_numpy(host.dtype), device="cpu"
    )
    shared._ref = host
    if device.is_cpu:
        return shared
    array = allocate(host.size, shared.dtype, device)
    wp.copy(array, shared)
    return array


def allocate(
    shape: int | tuple[int, ...], dtype: type, device: wp.Device, *, zeroed: bool = False
) -> wp.array:
    """Return a new array, or raise `MemoryError` where Warp would raise `RuntimeError`."""
    try:
        return (wp.zeros if zeroed else wp.empty)(shape, dtype=dtype, device=device)
    except RuntimeError as error:
        if "Failed to allocate" not in str(error) or "graph capture" in str(error):
            raise
        size = np.prod(shape, dtype=float) * wp.types.type_size_in_bytes(dtype)
        remedy = "use a smaller problem" if device.is_cpu else "use a smaller problem, or the CPU"
        raise MemoryError(f"{device} has no room for {size / 2**20:,.1f} MiB more; {remedy}") from error
