"""What the volume formats have in common: units, rescaling and placement."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpt._arguments import Floats, finite_tuple
from dpt._whole_files import MARK
from dpt.io._volumes.segments import Segment
from dpt.volumes import GridSpec

UNIT_NAMES = {"hu": "HU", "per_mm": "1/mm"}


@dataclass
class StoredVolume:
    """What a file holds, before the caller's spacing and units are applied.

    Attributes:
        shape: (nz, ny, nx).
        read: Takes n, and returns the stored values of every nth plane, which may be a map of the file.
        affine: From (ix, iy, iz, 1) to LPS in mm, or None if the file gives no voxel size.
        units: As in `Volume`.
        line: (slope, intercept) from the stored values to those in `units`.
        segments: The structures that a label map names itself.
    """

    shape: tuple[int, ...]
    read: Callable[[int], NDArray]
    affine: Floats | None
    units: str = "unknown"
    line: Sequence[float] = (1, 0)
    segments: Sequence[Segment] = ()

    @staticmethod
    def of(values: NDArray, *description: Any) -> "StoredVolume":
        return StoredVolume(values.shape, lambda step: values[::step], *description)

    def load(self, step: int = 1) -> NDArray:
        """Return every `step`th plane. If the line changes them they are FP32, unless they were FP64."""
        values, (slope, intercept) = self.read(step), finite_tuple("its slope and intercept", self.line, 2)
        if (slope, intercept) != (1, 0):
            values = np.multiply(values, slope, dtype="f8" if values.dtype.str[1:] == "f8" else "f4")
            values += intercept
        return values


@dataclass(frozen=True)
class VolumeHeader:
    """What a writer records.

    Attributes:
        dtype: That of the stored voxels, little-endian.
        line: (slope, intercept) from stored whole numbers to values in `units`; None if they are the values.
        comment: One line of ASCII, under 80 characters, that begins with the mark of dpt's outputs.
    """

    grid: GridSpec
    units: str
    dtype: np.dtype
    line: tuple[float, float] | None = None
    comment: str = MARK


def parse_units(text: str) -> str:
    """Return the `Volume` units that a header's words for its values stand for."""
    words = text.strip().strip('"').casefold()
    if words == "hu" or words.startswith("hounsfield"):
        return "hu"
    return "per_mm" if words in ("1/mm", "/mm", "mm^-1", "mm-1", "per_mm") else "unknown"


def make_affine(steps: ArrayLike, origin: ArrayLike = ()) -> Floats:
    """Return the 4x4 matrix of a grid whose `steps` have a row for each axis. An image has only two."""
    rows, first, affine = np.asarray(steps)[:3, :3], np.asarray(origin)[:3], np.eye(4)
    affine[: rows.shape[1], : len(rows)], affine[: len(first), 3] = rows.T, first
    return affine


def is_sheared(affine: Floats) -> bool:
    """Whether the grid's axes are off square by more than the rounding in a header."""
    axes = affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0)
    return not np.allclose(axes.T @ axes, np.eye(3), atol=1e-4)
