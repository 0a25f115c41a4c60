"""The projections of an open scan, as an array that is read when it is indexed."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from dpt.io._images.conversion import Conversion, Images
from dpt.io._images.image_stacks import Indices


class ScanArray:
    """(views, rows, columns) FP32 values that are read from their files when they are indexed.

    It takes integers, slices and at most one list, and returns a new NumPy array. A value is the same
    however it is asked for. Threads may share it. `numpy.asarray` reads everything.

    Attributes:
        shape: (views, rows, columns).
        fingerprint: Text that changes with the files' names, sizes and times, and with the options.
    """

    dtype = np.dtype(np.float32)
    ndim = 3

    def __init__(
        self,
        conversion: Conversion,
        read_block: Callable[[Indices, slice], Images],
        views: Indices,
        fingerprint: str,
    ) -> None:
        self._conversion, self._read_block, self._views = conversion, read_block, views
        self.shape = (len(views), *conversion.size)
        self.fingerprint = fingerprint

    @property
    def size(self) -> int:
        """The number of values."""
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Images]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return f"ScanArray(shape={self.shape}, dtype=float32)"

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray:
        if copy is False:
            raise ValueError("a scan is read from its files, which always makes a copy")
        return np.asarray(self[:], dtype)

    def _expand(self, key: Any) -> list[NDArray]:
        """Return the indices along each axis, with no dimension for an integer."""
        keys = list(key) if isinstance(key, tuple) else [key]
        dots = next((place for place, part in enumerate(keys) if part is Ellipsis), len(keys))
        keys[dots : dots + 1] = [slice(None)] * (3 - len(keys) + (dots < len(keys)))
        lists = [part for part in keys if not isinstance(part, slice) and np.ndim(part)]
        if len(keys) != 3 or len(lists) > 1 or any(part is None or np.ndim(part) > 1 for part in keys):
            raise IndexError("a scan is indexed by [views, rows, columns]: integers, slices, or one list")
        return [np.asarray(np.arange(size)[part]) for size, part in zip(self.shape, keys, strict=True)]

    def __getitem__(self, key: Any) -> Images:
        expanded = self._expand(key)
        views, rows, columns = (np.atleast_1d(indices) for indices in expanded)
        values = np.empty((len(views), len(rows), len(columns)), np.float32)
        if values.size:
            images, top = self._conversion.images, int(rows.min())
            # A slice is copied several times faster than a list of the same columns.
            consecutive = (np.diff(columns) == 1).all()
            across = slice(columns[0], columns[-1] + 1) if consecutive else columns
            row_pixels = images.shape[2] * self._conversion.binning[0]
            for chosen, band in images.split(
                len(views), int(rows.max()) + 1 - top, pixels_per_row=row_pixels
            ):
                inside = np.flatnonzero((rows >= top + band.start) & (rows < top + band.stop))
                if inside.size:
                    first, last = int(rows[inside].min()), int(rows[inside].max())
                    block = self._read_block(self._views[views[chosen]], slice(first, last + 1))[..., across]
                    if (np.diff(rows) == 1).all():
                        values[chosen, first - top : last + 1 - top] = block
                    else:
                        values[chosen, inside] = block[:, rows[inside] - first]
        return values.reshape([size for indices in expanded for size in indices.shape])[()]
