"""Choosing the labels that get images. Kernels read one byte for each voxel."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from dpt._arguments import whole_number
from dpt.contracts import ContractError

_BYTE_VALUES = 256


def checked_ids(ids: int | Iterable[int]) -> list[int]:
    listed = ids if isinstance(ids, Iterable) and not isinstance(ids, str) else [ids]
    chosen = [whole_number("an id in `label_ids`", one, least=-(2**31), most=2**31 - 1) for one in listed]
    if not 0 < len(set(chosen)) == len(chosen) < _BYTE_VALUES:
        raise ContractError(f"`label_ids` has {len(chosen)} ids; 1 to 255 different ones are needed")
    return chosen


def fit_bytes(ids: Sequence[int]) -> bool:
    return all(0 <= one < _BYTE_VALUES for one in ids)


def channel_table(ids: Sequence[int]) -> NDArray[np.int32]:
    """Return `Task.channels` for labels that are bytes."""
    table = np.full(_BYTE_VALUES, -1, np.int32)
    table[list(ids)] = range(len(ids))
    return table


def as_bytes(labels: NDArray, ids: Sequence[int]) -> tuple[NDArray, Sequence[int]]:
    """Return uint8 labels and the ids among them: the given ones, or else the chosen ones numbered from 1."""
    if labels.dtype in (np.uint8, np.bool_) and fit_bytes(ids):
        return labels.view(np.uint8), ids
    numbers = np.zeros(labels.shape, np.uint8)
    for plane, out in zip(labels, numbers, strict=True):
        if labels.dtype.kind == "f" and (plane != np.floor(plane)).any():
            raise ContractError("`labels` holds fractions or NaN; whole numbers are needed")
        for number, one in enumerate(ids, 1):
            out |= (plane == one) * np.uint8(number)
    return numbers, range(1, len(ids) + 1)
