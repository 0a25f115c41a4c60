"""What the volume formats have in common: units, rescaling and placement."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from dpt._arguments import Floats
from dpt._whole_files import MARK
from dpt.io._volumes.segments import Segment
from dpt.volumes import GridSpec

UNIT_NAMES = {"hu": "HU", "per_mm": "1/mm"}


@dataclass
class StoredVolume:
    """What a file holds, before the caller's spacing and units are applied.

    Attributes:
        values: (nz, ny, nx).
        affine: From (ix, iy, iz, 1) to LPS in mm, or None if the file gives no voxel size.
        units: As in `Volume`.
        notices: As in `Volume`.
        segments: The structures that a label map names itself.
    """

    values: NDArray
    affine: Floats | None
    units: str = "unknown"
    notices: list[str] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)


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


def rescale(values: NDArray, slope: float, intercept: float) -> NDArray:
    """Return `slope * values + intercept`, in FP32 unless it changes nothing or the values are FP64."""
    if (slope, intercept) == (1, 0):
        return values
    result: NDArray = values.astype(np.float64 if values.dtype == np.float64 else np.float32)
    result *= slope
    result += intercept
    return result


def is_sheared(affine: Floats) -> bool:
    """Whether the grid's axes are off square by more than the rounding in a header."""
    axes = affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0)
    return not np.allclose(axes.T @ axes, np.eye(3), atol=1e-4)
