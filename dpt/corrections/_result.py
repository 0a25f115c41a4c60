"""A corrected scan."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from dpt._reconstruction.field_of_view import grid_for
from dpt._reconstruction.images import Images, split_views
from dpt.corrections._stage import Finding, Stage
from dpt.geometry import View
from dpt.volumes import GridSpec

# A corrected geometry sets the grid only if it widens the field of view by more than this.
_WIDER_FIELD = 1.15
# Each correction copies its block, so a block is kept this many times smaller than the reader's.
_COPIES = 4


class CorrectedDepths:
    """(views, rows, columns) FP32 depths that are read and corrected when they are indexed.

    It takes integers and slices, and returns a new NumPy array. A value is the same however it is asked for.
    Threads may share it. `numpy.asarray` reads everything.
    """

    dtype = np.dtype(np.float32)
    ndim = 3

    def __init__(self, images: Images, fingerprint: str | None = None) -> None:
        self._images, self.shape, self.fingerprint = images, images.shape, fingerprint

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[NDArray]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return f"CorrectedDepths(shape={self.shape}, dtype=float32)"

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray:
        if copy is False:
            raise ValueError("corrected depths are computed when they are read, which always makes a copy")
        return np.asarray(self[:], dtype)

    def __getitem__(self, key: Any) -> NDArray:
        keys = list(key) if isinstance(key, tuple) else [key]
        dots = next((place for place, part in enumerate(keys) if part is Ellipsis), len(keys))
        keys[dots : dots + 1] = [slice(None)] * (3 - len(keys) + (dots < len(keys)))
        if len(keys) != 3 or not all(isinstance(part, slice | int | np.integer) for part in keys):
            raise IndexError("corrected depths take three integers or slices; for more, use numpy.asarray")
        chosen = [range(size)[part] for size, part in zip(self.shape, keys, strict=True)]
        spans = [part if isinstance(part, range) else range(part, part + 1) for part in chosen]
        values = np.empty([len(span) for span in spans], np.float32)
        if values.size:
            signs = tuple(slice(None, None, 1 if span.step > 0 else -1) for span in spans)
            views, *pixels = (span[sign] for span, sign in zip(spans, signs, strict=True))
            rows, columns = (slice(span.start, span[-1] + 1, span.step) for span in pixels)
            for block in split_views(views, _COPIES * (rows.stop - rows.start) * self.shape[2]):
                read, first = self._images[block, rows, columns], views.index(block.start)
                values[signs][first : first + len(read)] = read
        return values[tuple(slice(None) if isinstance(part, range) else 0 for part in chosen)]


@dataclass(frozen=True, eq=False)
class CorrectedScan:
    """A scan with its corrections, ready for `dpt.reconstruct`. Printing it lists the findings.

    Attributes:
        depths: (views, rows, columns), corrected when they are indexed, so an open scan must stay open.
            `numpy.asarray` reads them all. They have more columns if the object was wider than the detector.
        views: One for each image of `depths`.
        measured_views: The geometry that was found, for the images as they were measured.
        padding: What was added to the three axes of the depths, as `numpy.pad` takes it, such as for weights.
        findings: One for each flaw that was looked for.
    """

    depths: CorrectedDepths
    views: tuple[View, ...] = field(repr=False)
    measured_views: tuple[View, ...] = field(repr=False)
    padding: tuple[tuple[int, int], ...]
    findings: tuple[Finding, ...]
    _original: Stage = field(repr=False)

    def __str__(self) -> str:
        return "\n".join(map(str, self.findings))

    def choose_grid(
        self,
        *,
        voxel_mm: float | None = None,
        sizes: Sequence[int] | None = None,
        centre_mm: ArrayLike | None = None,
    ) -> GridSpec:
        """Return the grid that `dpt.grid_for` chooses for the scan as it was given, with the same options.

        It leaves out what only the added columns see. If the axis was found so far off centre that the field
        of view is much wider than was stated, the grid holds that field.
        """
        given, found = (
            grid_for(views, voxel_mm=voxel_mm, sizes=sizes, centre_mm=centre_mm)
            for views in (self._original.views, self.measured_views)
        )
        return found if found.voxels > _WIDER_FIELD**2 * given.voxels else given
